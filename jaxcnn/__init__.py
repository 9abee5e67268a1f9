"""Convolutional networks for JAX, as pure `init`/`apply` pairs."""

from jaxcnn import data, models
from jaxcnn.analysis import plot
from jaxcnn.analysis.attribution import grad_cam, saliency
from jaxcnn.analysis.benchmark import benchmark
from jaxcnn.analysis.probe import activations
from jaxcnn.analysis.report import report
from jaxcnn.analysis.summary import summary
from jaxcnn.core import ops
from jaxcnn.core.combinators import parallel, residual, serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.features import features
from jaxcnn.core.layer import Layer, factory, layer
from jaxcnn.core.matching import transfer, with_weights
from jaxcnn.core.mode import Mode, eval_mode, train_mode
from jaxcnn.core.module import module
from jaxcnn.core.stateless import stateless
from jaxcnn.core.wrappers import frozen, remat, replace, shared
from jaxcnn.inference import evaluate, predict
from jaxcnn.io.export import export
from jaxcnn.io.weights import load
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
from jaxcnn.layers.attention import attention, squeeze_excite
from jaxcnn.layers.augmentation import (
    color_jitter,
    random_affine,
    random_crop,
    random_erase,
    random_flip,
)
from jaxcnn.layers.conv import conv, conv_transpose, depthwise_conv
from jaxcnn.layers.dense import dense
from jaxcnn.layers.dropout import channel_dropout, drop_path, dropout
from jaxcnn.layers.embedding import embedding
from jaxcnn.layers.instance_norm import instance_norm
from jaxcnn.layers.norm import batch_norm, group_norm, layer_norm, layer_scale
from jaxcnn.layers.pool import (
    adaptive_avg_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
)
from jaxcnn.layers.recurrent import gru, lstm, rnn
from jaxcnn.layers.resized_crop import random_resized_crop
from jaxcnn.layers.resizing import pixel_shuffle, resize
from jaxcnn.layers.scaling import cast, normalize, rescale
from jaxcnn.layers.shaping import flatten, identity, pad, reshape, select, upsample
from jaxcnn.layers.spectral_norm import spectral_norm
from jaxcnn.layers.structured import btt_dense, low_rank_dense, monarch_dense, scale_by_structure
from jaxcnn.layers.trivial_augment import trivial_augment
from jaxcnn.saving.model_file import SavedModel, load_model, save
from jaxcnn.sweeps.results import Sweep
from jaxcnn.sweeps.space import choice, grid, log_uniform, random_search, uniform
from jaxcnn.sweeps.sweep import sweep
from jaxcnn.training import augment, losses, metrics
from jaxcnn.training.fit import fit
from jaxcnn.training.run import DivergenceError, Run
from jaxcnn.training.step import TrainState, trainer

__version__ = "0.2.0"

__all__ = [
    "DivergenceError",
    "Layer",
    "LayerError",
    "Mode",
    "Run",
    "SavedModel",
    "Sweep",
    "TrainState",
    "activations",
    "adaptive_avg_pool",
    "attention",
    "augment",
    "avg_pool",
    "batch_norm",
    "benchmark",
    "btt_dense",
    "cast",
    "channel_dropout",
    "choice",
    "color_jitter",
    "conv",
    "conv_transpose",
    "data",
    "dense",
    "depthwise_conv",
    "drop_path",
    "dropout",
    "elementwise",
    "elu",
    "embedding",
    "eval_mode",
    "evaluate",
    "export",
    "factory",
    "features",
    "fit",
    "flatten",
    "frozen",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "grad_cam",
    "grid",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_silu",
    "identity",
    "instance_norm",
    "layer",
    "layer_norm",
    "layer_scale",
    "leaky_relu",
    "load",
    "load_model",
    "log_softmax",
    "log_uniform",
    "losses",
    "low_rank_dense",
    "lstm",
    "max_pool",
    "metrics",
    "models",
    "module",
    "monarch_dense",
    "normalize",
    "ops",
    "pad",
    "parallel",
    "pixel_shuffle",
    "plot",
    "predict",
    "prelu",
    "random_affine",
    "random_crop",
    "random_erase",
    "random_flip",
    "random_resized_crop",
    "random_search",
    "relu",
    "relu6",
    "remat",
    "replace",
    "report",
    "rescale",
    "reshape",
    "residual",
    "resize",
    "rnn",
    "saliency",
    "save",
    "scale_by_structure",
    "select",
    "serial",
    "shared",
    "sigmoid",
    "silu",
    "softmax",
    "spectral_norm",
    "squeeze_excite",
    "stateless",
    "summary",
    "sweep",
    "tanh",
    "threshold_relu",
    "train_mode",
    "trainer",
    "transfer",
    "trivial_augment",
    "uniform",
    "upsample",
    "with_weights",
]
