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
from jaxcnn.kernels.sums import in_slabs


def output(x: Array, w: Array, conv: Convolution) -> Array:
    views = conv.window.views(_padded(x, conv))
    weights = w.reshape(-1, *(1,) * (x.ndim - 1), conv.outputs)
    return functools.reduce(jnp.add, [view * weights[tap] for tap, view in enumerate(views)])


def kernel_grad(x: Array, y: Array, conv: Convolution) -> Array:
    window, last = conv.window, conv.window.rank - 1
    # A loop takes the kernel's rows, which keeps the program short. Their taps are written out.
    rows = np.array(list(np.ndindex(*window.size[:-1], 1))) * np.array([window.dilation])
    starts = np.pad(rows, ((0, 0), (1, 1))).astype(np.int32)
    extent = (*window.mirrored().input_size[:-1], window.covering(y.shape[1:-1]).padded_size[-1])

    def correlate(x: Array, y: Array) -> Array:
        padded, y = _padded(x, conv), lax.optimization_barrier(y)

        def one_row(start: Array) -> Array:
            view = lax.dynamic_slice(padded, start, (len(y), *extent, conv.outputs))
            view = lax.slice(view, (0,) * y.ndim, view.shape, (1, *window.stride[:-1], 1, 1))
            # XLA does not vectorise products that are fused with a dynamic slice.
            taps = window.along(lax.optimization_barrier(view), last, 1 + last)
            return jnp.stack([in_slabs(tap * y, tuple(range(y.ndim - 1))) for tap in taps])

        return lax.map(one_row, starts)

    size = chunk_size(x.shape[0], math.prod(window.padded_size) * conv.outputs)
    return sum_chunks(correlate, len(x) if conv.sharded else size, x, y).reshape(conv.kernel_shape)


def _padded(x: Array, conv: Convolution) -> Array:
    x = jnp.repeat(x, conv.outputs // conv.inputs, axis=-1)
    return lax.optimization_barrier(conv.window.pad(x))
