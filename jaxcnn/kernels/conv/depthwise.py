"""Depthwise convolution as a sum of shifted products.

With one input channel per group there is nothing to contract, so each tap is a product along the
channels, which vectorises. XLA's grouped convolution on a CPU is tens of times slower.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.conv.chunks import chunk_size, sum_chunks
from jaxcnn.kernels.conv.problem import Convolution

# How many rows of products are added up inside one loop before anything is stored.
_ROWS_AT_ONCE = 16


def output(x: Array, w: Array, conv: Convolution) -> Array:
    views = conv.window.views(_padded(x, conv))
    weights = w.reshape(-1, *(1,) * (x.ndim - 1), conv.outputs)
    return functools.reduce(jnp.add, [view * weights[tap] for tap, view in enumerate(views)])


def kernel_grad(x: Array, y: Array, conv: Convolution) -> Array:
    window = conv.window
    offsets = np.indices(window.size).reshape(window.rank, -1).T * np.array([window.dilation])
    starts = np.pad(offsets, ((0, 0), (1, 1))).astype(np.int32)
    extent = window.mirrored().input_size

    def correlate(x: Array, y: Array) -> Array:
        padded, y = _padded(x, conv), lax.optimization_barrier(y)

        def one_tap(start: Array) -> Array:
            view = lax.dynamic_slice(padded, start, (len(y), *extent, conv.outputs))
            view = lax.slice(view, (0,) * view.ndim, view.shape, (1, *window.stride, 1))
            return _sum_positions(view * y)

        return lax.map(one_tap, starts)

    size = chunk_size(x.shape[0], 4 * math.prod(window.padded_size) * conv.outputs)
    return sum_chunks(correlate, len(x) if conv.sharded else size, x, y).reshape(conv.kernel_shape)


def _padded(x: Array, conv: Convolution) -> Array:
    x = jnp.repeat(x, conv.outputs // conv.inputs, axis=-1)
    return lax.optimization_barrier(conv.window.pad(x))


def _sum_positions(products: Array) -> Array:
    """Sum all axes but the last. A plain reduction would make XLA store `products` first."""
    rows = products.shape[1]
    blocks = max(n for n in range(1, _ROWS_AT_ONCE + 1) if rows % n == 0)
    partial = functools.reduce(jnp.add, jnp.split(products, blocks, axis=1))
    return lax.optimization_barrier(partial).sum(range(products.ndim - 1))
