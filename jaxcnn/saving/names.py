"""All that a model file may name. Saved files depend on these names, so none may change or go."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxcnn.core import ops
from jaxcnn.core.combinators import parallel, residual, serial
from jaxcnn.core.features import features
from jaxcnn.core.layer import Layer, layer
from jaxcnn.core.module import module
from jaxcnn.core.wrappers import frozen, remat, shared
from jaxcnn.data.images import image_reader, read_image
from jaxcnn.layers import (
    activations,
    attention,
    augmentation,
    base,
    conv,
    dense,
    dropout,
    embedding,
    instance_norm,
    norm,
    patches,
    pool,
    recurrent,
    resized_crop,
    resizing,
    scaling,
    shaping,
    spectral_norm,
    structured,
    trivial_augment,
)
from jaxcnn.models.preprocessing import ResizeAndCrop
from jaxcnn.models.pyramid import top_down
from jaxcnn.models.unet import decode_levels, segment
from jaxcnn.models.vgg import enlarge


def _from(source: ModuleType, names: str, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: getattr(source, name) for name in names.split()}


#: Layers that are given children by keyword.
CONTAINERS: dict[str, Callable[..., Layer]] = {
    "serial": serial,
    "residual": residual,
    "parallel": parallel,
    "module": module,
}

LAYERS: dict[str, Callable[..., Layer]] = {
    **CONTAINERS,
    "features": features,
    "frozen": frozen,
    "remat": remat,
    "shared": shared,
    "layer": layer,
    "enlarge": enlarge,
    **_from(activations, "elementwise relu relu6 leaky_relu prelu elu gelu silu hard_silu"),
    **_from(activations, "sigmoid hard_sigmoid tanh softmax log_softmax threshold_relu"),
    **_from(attention, "attention squeeze_excite"),
    **_from(augmentation, "color_jitter random_affine random_crop random_erase random_flip"),
    **_from(conv, "conv conv_transpose depthwise_conv"),
    **_from(dense, "dense"),
    **_from(dropout, "channel_dropout drop_path dropout"),
    **_from(embedding, "embedding"),
    **_from(instance_norm, "instance_norm"),
    **_from(norm, "batch_norm group_norm layer_norm layer_scale"),
    **_from(patches, "patches"),
    **_from(pool, "adaptive_avg_pool avg_pool global_avg_pool global_max_pool max_pool"),
    **_from(recurrent, "gru lstm rnn"),
    **_from(resized_crop, "random_resized_crop"),
    **_from(resizing, "pixel_shuffle resize"),
    **_from(scaling, "cast normalize rescale"),
    **_from(shaping, "flatten identity pad reshape select upsample"),
    **_from(spectral_norm, "spectral_norm"),
    **_from(structured, "btt_dense low_rank_dense monarch_dense"),
    **_from(trivial_augment, "trivial_augment"),
}

_JAX_NN = """celu elu gelu glu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid
    log_softmax logsumexp mish one_hot relu relu6 selu sigmoid silu soft_sign softmax softplus
    sparse_plus sparse_sigmoid squareplus standardize"""
_JAX_NUMPY = """abs absolute add arccos arcsin arcsinh arctan arctan2 arctanh argmax argmin cbrt
    ceil clip cos cosh cumsum divide exp exp2 expand_dims expm1 flip floor hypot log log10 log1p
    log2 logaddexp matmul max maximum mean min minimum moveaxis multiply nan_to_num negative power
    reciprocal round sign sin sinh sqrt square squeeze std subtract sum swapaxes tan tanh
    transpose var"""

#: Functions that a setting may be. None of them reads or writes anything but arrays and pictures.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_from(jax.nn, _JAX_NN, "jax.nn."),
    **_from(jnp, _JAX_NUMPY, "jax.numpy."),
    **_from(jax.lax, "erf logistic rsqrt stop_gradient tanh", "jax.lax."),
    **_from(jax.nn.initializers, "ones zeros", "jax.nn.initializers."),
    **_from(jax.random, "normal uniform", "jax.random."),
    **_from(operator, "add matmul mul neg sub truediv", "operator."),
    **_from(base, "he_uniform lecun_uniform", "jaxcnn."),
    "jaxcnn.data.read_image": read_image,
    "jaxcnn.models.encoder_unet": segment,
    "jaxcnn.models.encoder_unet.decoder": decode_levels,
    "jaxcnn.models.feature_pyramid": top_down,
}

#: Functions that make initialisers. `he_normal` and its like are cases of `variance_scaling`.
INITIALIZERS: dict[str, Callable[..., Any]] = _from(
    jax.nn.initializers,
    "constant delta_orthogonal normal orthogonal truncated_normal uniform variance_scaling",
    "jax.nn.initializers.",
)

#: What makes each dataclass that a setting may be, from its fields.
RECORDS: dict[str, Callable[..., Any]] = {
    **_from(ops, "Pointwise Elementwise Global Augmentation Activation Softmax", "jaxcnn.ops."),
    "jaxcnn.data.image_reader": image_reader,
    "jaxcnn.models.resize_and_crop": ResizeAndCrop,
}

DTYPES: dict[str, Any] = {
    "bool": jnp.bool_,
    **_from(jnp, "int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128"),
    **_from(jnp, "float8_e4m3fn float8_e5m2 bfloat16 float16 float32 float64"),
}


def name_in(table: dict[str, Any], wanted: Any) -> str | None:
    return next((name for name, entry in table.items() if entry is wanted), None)
