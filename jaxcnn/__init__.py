"""Convolutional networks for JAX, as pure `init`/`apply` pairs."""

from jaxcnn.core.combinators import parallel, residual, serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, layer
from jaxcnn.core.mode import Mode, eval_mode, train_mode
from jaxcnn.core.stateless import stateless
from jaxcnn.layers.activations import (
    elementwise,
    elu,
    gelu,
    hard_sigmoid,
    hard_silu,
    leaky_relu,
    log_softmax,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    tanh,
    threshold_relu,
)
from jaxcnn.layers.conv import conv, conv_transpose, depthwise_conv
from jaxcnn.layers.dense import dense
from jaxcnn.layers.dropout import channel_dropout, drop_path, dropout
from jaxcnn.layers.norm import batch_norm, group_norm, layer_norm, layer_scale
from jaxcnn.layers.pool import (
    adaptive_avg_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
)
from jaxcnn.layers.scaling import cast, normalize, rescale
from jaxcnn.layers.shaping import flatten, identity, pad, reshape, select, upsample

__all__ = [
    "Layer",
    "LayerError",
    "Mode",
    "adaptive_avg_pool",
    "avg_pool",
    "batch_norm",
    "cast",
    "channel_dropout",
    "conv",
    "conv_transpose",
    "dense",
    "depthwise_conv",
    "drop_path",
    "dropout",
    "elementwise",
    "elu",
    "eval_mode",
    "flatten",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "hard_sigmoid",
    "hard_silu",
    "identity",
    "layer",
    "layer_norm",
    "layer_scale",
    "leaky_relu",
    "log_softmax",
    "max_pool",
    "normalize",
    "pad",
    "parallel",
    "prelu",
    "relu",
    "relu6",
    "rescale",
    "reshape",
    "residual",
    "select",
    "serial",
    "sigmoid",
    "silu",
    "softmax",
    "stateless",
    "tanh",
    "threshold_relu",
    "train_mode",
    "upsample",
]
