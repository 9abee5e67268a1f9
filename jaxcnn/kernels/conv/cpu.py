"""Convolution on a CPU: reduce each case to one that an algorithm handles, then ask the rule."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.kernels.conv import folding, patches
from jaxcnn.kernels.conv.chunks import chunk_size, map_chunks
from jaxcnn.kernels.conv.problem import Convolution, Direction
from jaxcnn.kernels.conv.rule import choose, columns_to_fold
from jaxcnn.kernels.dtypes import widen


def convolve(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    """Compute `direction` from its operands, which may share leading axes of separate problems."""
    stack = a.shape[: -conv.window.rank - 2]
    # XLA starts each operation as soon as it can. Tied to the samples, a kernel is not transformed
    # at the program's start and then held, and no later operation repeats this one to fuse it.
    a, b = lax.optimization_barrier((a, b))
    wide_a, wide_b = (widen(v).reshape(-1, *v.shape[len(stack) :]) for v in (a, b))
    result = _grouped(wide_a, wide_b, direction, conv)
    return lax.optimization_barrier(result.reshape(*stack, *result.shape[1:]).astype(a.dtype))


def _grouped(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    """Groups are separate problems, so they join the stack. Depthwise has its own algorithm."""
    groups = conv.groups
    if groups in (1, conv.inputs):
        return _stacked(a, b, direction, conv)

    def split(v: Array) -> Array:
        return jnp.moveaxis(v.reshape(*v.shape[:-1], groups, -1), -2, 0).reshape(
            groups * len(v), *v.shape[1:-1], -1
        )

    one = replace(conv, inputs=conv.inputs // groups, outputs=conv.outputs // groups, groups=1)
    result = _stacked(split(a), split(b), direction, one)
    result = jnp.moveaxis(result.reshape(groups, -1, *result.shape[1:]), 0, -2)
    return result.reshape(*result.shape[:-2], -1)


def _stacked(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    """Large problems run one after another, each in the cache; small ones as batched matmuls."""
    size = chunk_size(len(a), a.shape[1] * patches.values_per_sample(conv))
    solve = functools.partial(_folded, direction=direction, conv=conv, vmapped=size > 1)
    if size == 1:
        return map_chunks(lambda a, b: solve(a[0], b[0])[None], 1, a, b)
    return map_chunks(jax.vmap(solve), size, a, b)


def _folded(a: Array, b: Array, direction: Direction, conv: Convolution, vmapped: bool) -> Array:
    solve, columns = functools.partial(_single, vmapped=vmapped), columns_to_fold(conv, len(a))
    if columns > 1:
        return folding.solve(a, b, direction, conv, columns, solve)
    return solve(a, b, direction, conv)


def _single(a: Array, b: Array, direction: Direction, conv: Convolution, vmapped: bool) -> Array:
    if algorithm := choose(direction, conv, len(a), vmapped):
        return algorithm(a, b, conv)

    # The mirror image leads from the output, spread by the stride, to the input. Its kernel is
    # this one reversed, so its output is this input gradient.
    window, axes = conv.window, range(conv.window.rank)
    mirror = replace(conv, window=window.mirrored(), inputs=conv.outputs, outputs=conv.inputs)
    if direction is Direction.KERNEL:
        return jnp.flip(_single(b, a, direction, mirror, vmapped), axes).swapaxes(-1, -2)
    gaps = [(0, 0, stride - 1) for stride in (1, *window.stride, 1)]
    y, w = lax.pad(a, jnp.zeros((), a.dtype), gaps), jnp.flip(b, axes)
    if conv.groups == 1:
        return _single(y, w.swapaxes(-1, -2), Direction.OUTPUT, mirror, vmapped)
    mirror = replace(mirror, outputs=conv.outputs, groups=conv.outputs)
    x = _single(y, w, Direction.OUTPUT, mirror, vmapped)
    return x.reshape(*x.shape[:-1], conv.inputs, -1).sum(-1)
