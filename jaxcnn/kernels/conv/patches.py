"""Convolution as one matmul with the matrix of patches, `(positions, taps * inputs)`.

It serves any stride and dilation at close to the matmul rate, in all three directions. Patches
are gathered one axis at a time, the last first, so that every copy moves whole rows of channels.
For a 1×1 kernel they are the input itself.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.kernels.conv.chunks import chunk_size, map_chunks, sum_chunks
from jaxcnn.kernels.conv.problem import Convolution
from jaxcnn.kernels.window import Window

_LEAST_PART = 512


def output(x: Array, w: Array, conv: Convolution) -> Array:
    def multiply(x: Array) -> Array:
        y = _patches(x, conv.window) @ w.reshape(-1, conv.outputs)
        return y.reshape(-1, *conv.window.output_size, conv.outputs)

    return map_chunks(multiply, _chunk_size(x, conv), x)


def input_grad(y: Array, w: Array, conv: Convolution) -> Array:
    transposed = w.reshape(-1, conv.outputs).T

    def scatter(y: Array) -> Array:
        x = jnp.zeros_like(y, shape=(y.shape[0], *conv.window.input_size, conv.inputs))
        add_back = jax.linear_transpose(lambda x: _patches(x, conv.window), x)
        return add_back(y.reshape(-1, conv.outputs) @ transposed)[0]

    return map_chunks(scatter, _chunk_size(y, conv), y)


def kernel_grad(x: Array, y: Array, conv: Convolution) -> Array:
    def correlate(x: Array, y: Array) -> Array:
        columns = _patches(x, conv.window)
        parts = 1 if conv.sharded else _parts(len(columns), min(columns.shape[1], conv.outputs))
        columns, y = (v.reshape(parts, -1, v.shape[-1]) for v in (columns, y))
        return lax.optimization_barrier(jnp.einsum("npk,npo->nko", columns, y)).sum(0)

    return sum_chunks(correlate, _chunk_size(x, conv), x, y).reshape(conv.kernel_shape)


def _patches(x: Array, window: Window) -> Array:
    channels = x.shape[-1]
    x = window.pad(x)
    for axis in reversed(range(window.rank)):
        x = jnp.stack(window.along(lax.optimization_barrier(x), axis, 1 + axis), 1 + window.rank)
    return lax.optimization_barrier(x.reshape(-1, window.taps * channels))


def _parts(positions: int, width: int) -> int:
    """XLA threads a matmul over its result, so a long sum into a small one is split into parts."""
    most = positions // max(_LEAST_PART, 2 * width)
    return max(n for n in range(1, max(1, most) + 1) if positions % n == 0)


def values_per_sample(conv: Convolution) -> int:
    """The size of one sample's patches and outputs."""
    window = conv.window
    return math.prod(window.output_size) * (window.taps * conv.inputs + conv.outputs)


def _chunk_size(batch: Array, conv: Convolution) -> int:
    if conv.sharded or (conv.window.taps == 1 and not conv.window.is_strided):
        return len(batch)
    return chunk_size(len(batch), values_per_sample(conv), math.prod(conv.kernel_shape))
