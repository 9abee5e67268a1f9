"""Convolutional networks for JAX, as pure `init`/`apply` pairs."""

from jaxcnn import data
from jaxcnn.analysis.probe import activations
from jaxcnn.analysis.summary import summary
from jaxcnn.core.combinators import parallel, residual, serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, layer
from jaxcnn.core.matching import transfer
from jaxcnn.core.mode import Mode, eval_mode, train_mode
from jaxcnn.core.stateless import stateless
from jaxcnn.core.wrappers import frozen, remat, replace, shared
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
from jaxcnn.layers.recurrent import gru, lstm, rnn
from jaxcnn.layers.scaling import cast, normalize, rescale
from jaxcnn.layers.shaping import flatten, identity, pad, reshape, select, upsample
from jaxcnn.layers.structured import btt_dense, low_rank_dense, monarch_dense, scale_by_structure
from jaxcnn.training import losses
from jaxcnn.training.fit import DivergenceError, fit
from jaxcnn.training.inference import evaluate, predict
from jaxcnn.training.run import Run
from jaxcnn.training.saving import load, save
from jaxcnn.training.step import TrainState, trainer

__version__ = "0.1.0"

__all__ = [
    "DivergenceError",
    "Layer",
    "LayerError",
    "Mode",
    "Run",
    "TrainState",
    "activations",
    "adaptive_avg_pool",
    "avg_pool",
    "batch_norm",
    "btt_dense",
    "cast",
    "channel_dropout",
    "conv",
    "conv_transpose",
    "data",
    "dense",
    "depthwise_conv",
    "drop_path",
    "dropout",
    "elementwise",
    "elu",
    "eval_mode",
    "evaluate",
    "fit",
    "flatten",
    "frozen",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_silu",
    "identity",
    "layer",
    "layer_norm",
    "layer_scale",
    "leaky_relu",
    "load",
    "log_softmax",
    "losses",
    "low_rank_dense",
    "lstm",
    "max_pool",
    "monarch_dense",
    "normalize",
    "pad",
    "parallel",
    "predict",
    "prelu",
    "relu",
    "relu6",
    "remat",
    "replace",
    "rescale",
    "reshape",
    "residual",
    "rnn",
    "save",
    "scale_by_structure",
    "select",
    "serial",
    "shared",
    "sigmoid",
    "silu",
    "softmax",
    "stateless",
    "summary",
    "tanh",
    "threshold_relu",
    "train_mode",
    "trainer",
    "transfer",
    "upsample",
]
