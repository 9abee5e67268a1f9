"""Attention over channels and over positions."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.combinators import serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, Sketch, State, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import wide_dtype
from jaxcnn.kernels.gate import gated
from jaxcnn.layers.base import on_array, require_float, require_rank
from jaxcnn.layers.dense import contract, dense
from jaxcnn.layers.pool import global_avg_pool
from jaxcnn.layers.sharding import keep_batch_sharding

Activation = Callable[[Array], Array] | Layer


@factory
def squeeze_excite(
    features: int, *, activation: Activation = jax.nn.relu, gate: Activation = jax.nn.sigmoid
) -> Layer:
    """Scale each channel by a gate, which two dense layers work out from the channels' means.

    The first has `features` outputs and `activation`; the second has one for each channel, and
    `gate`. Params: `reduce` and `expand`, each with a `kernel` and a `bias`.

    Example:
        >>> jc.summary(jc.squeeze_excite(4), (1, 8, 8, 16)).total_params
        148
    """
    reduce = dense(require_int("features", features), activation)

    def build(channels: int) -> Layer:
        gates = serial(global_avg_pool(keep_axes=True), reduce=reduce, expand=dense(channels, gate))

        def apply(params: Params, state: State, x: Array, mode: Mode) -> tuple[Array, State]:
            return gated(jnp.asarray(x), gates.apply(params, state, x, mode)[0]), {}

        return Layer(gates.init, apply, "squeeze_excite")

    op = ops.SqueezeExcite(_activation_of(reduce), _activation_of(dense(1, gate)))
    return _sized(build, op, {"reduce": (None, features), "expand": (features, None)})


@factory
def attention(heads: int) -> Layer:
    """Multi-head self-attention among all positions of a sequence, an image or a volume.

    The output has the input's shape. It adds no positional encoding, norm or residual.

    Params: `qkv` and `output`, each with a `kernel` and a `bias`.

    Example:
        >>> block = jc.residual(jc.serial(jc.layer_norm(), jc.attention(4)))
        >>> jc.summary(block, (1, 7, 7, 32)).output.shape
        (1, 7, 7, 32)
    """
    require_int("heads", heads)

    def build(channels: int) -> Layer:
        if channels % heads:
            raise LayerError(f"cannot split {channels} channels into {heads} heads.")
        mix = on_array(lambda qkv: _attend(qkv, heads))
        return serial(qkv=dense(3 * channels), mix=mix, output=dense(channels))

    return _sized(build, ops.Attention(heads), {"qkv": (None, None), "output": (None, None)})


def _attend(qkv: Array, heads: int) -> Array:
    """From queries, keys and values, `(N, *size, 3 * channels)`, to `(N, *size, channels)`."""
    batch, *size, width = qkv.shape
    depth = width // (3 * heads)
    query, key, value = jnp.unstack(qkv.reshape(batch, math.prod(size), 3, heads, depth), axis=2)
    scores = jnp.einsum("nqhd,nkhd->nhqk", query, key, preferred_element_type=wide_dtype(qkv.dtype))
    weights = jax.nn.softmax(scores / math.sqrt(depth))
    return contract("nkhd,nhqk->nqhd", value, weights).reshape(batch, *size, width // 3)


def _activation_of(layer: Layer) -> ops.Op | None:
    assert isinstance(layer.op, ops.Dense)
    return layer.op.activation


def _sized(build: Callable[[int], Layer], op: ops.Op, kernels: Mapping[str, Sketch]) -> Layer:
    """The layer `build(channels)`, as one leaf. It holds dense layers with these `kernels`."""

    def built_for(x: PyTree) -> Layer:
        require_rank(require_float(x).shape, 3, "(batch, *spatial axes, channels)")
        return build(x.shape[-1])

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        return built_for(x).apply(params, state, x, mode)

    shapes = {f"params/{name}/kernel": shape for name, shape in kernels.items()}
    shapes |= {f"params/{name}/bias": shape[1:] for name, shape in kernels.items()}
    return Layer(
        lambda key, x: built_for(x).init(key, x),
        keep_batch_sharding(apply),
        op=op,
        weight_shapes=shapes,
    )
