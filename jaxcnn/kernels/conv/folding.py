"""Convolution of few channels, as one of many.

With one or three channels every copy moves scalars, and the matmul is too narrow to fill a vector.
In channels-last memory, though, neighbouring columns are just more channels. So a block of columns
is treated as one position, with a banded kernel that gives a block of outputs at once. The band's
zeros waste multiplications, which is cheaper than the copies that it saves.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.kernels.conv.problem import Convolution, Direction, Solver
from jaxcnn.kernels.window import Window


def folded(conv: Convolution, outputs: int) -> Convolution:
    """The problem in which each position gives `outputs` columns of `conv`'s output."""
    window = conv.window
    block = outputs * window.stride[-1]
    size = -(-(block - window.stride[-1] + window.span[-1]) // block)
    blocks = -(-window.output_size[-1] // outputs) + size - 1
    wide = Window(
        (*window.input_size[:-1], blocks),
        (*window.size[:-1], size),
        (*window.stride[:-1], 1),
        (*window.dilation[:-1], 1),
        (*window.padding[:-1], (0, 0)),
    )
    return replace(conv, window=wide, inputs=block * conv.inputs, outputs=outputs * conv.outputs)


def solve(
    a: Array, b: Array, direction: Direction, conv: Convolution, outputs: int, solver: Solver
) -> Array:
    """Fold the operands, let `solver` solve the wide problem, and unfold its result."""
    window, wide = conv.window, folded(conv, outputs)
    block = outputs * window.stride[-1]

    def fold_columns(v: Array, low: int, blocks: int, columns: int) -> Array:
        padding = [(0, 0, 0)] * v.ndim
        padding[-2] = (low, blocks * columns - low - v.shape[-2], 0)
        return lax.pad(v, jnp.zeros((), v.dtype), padding).reshape(*v.shape[:-2], blocks, -1)

    def fold_kernel(w: Array) -> Array:
        length, zero = wide.window.size[-1] * block, jnp.zeros((), w.dtype)
        shifted = []
        for start in range(0, block, window.stride[-1]):
            padding = [(0, 0, 0)] * w.ndim
            padding[-3] = (start, length - start - window.span[-1], window.dilation[-1] - 1)
            shifted.append(lax.pad(w, zero, padding))
        return jnp.stack(shifted, -2).reshape(wide.kernel_shape)

    folds = {
        Direction.INPUT: lambda x: fold_columns(
            x, window.padding[-1][0], wide.window.input_size[-1], block
        ),
        Direction.OUTPUT: lambda y: fold_columns(y, 0, wide.window.output_size[-1], outputs),
        Direction.KERNEL: fold_kernel,
    }
    first, second = direction.operands
    result = solver(folds[first](a), folds[second](b), direction, wide)
    # Each fold is linear, and its transpose is the way back.
    like = jnp.zeros_like(result, shape=conv.result_shape(direction, len(a)))
    return jax.linear_transpose(folds[direction], like)(result)[0]
