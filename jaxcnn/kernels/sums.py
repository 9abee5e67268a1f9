"""Sums over a batch's positions or channels, and their transpose, in forms that suit a CPU.

XLA's CPU reductions are library calls, which need their input in memory: summing `(x - mean) * g`
stores a temporary as large as the batch. Adding a few slabs of rows first is elementwise work,
which fuses with whatever produces the values, and leaves the library a small array.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Axes = tuple[int, ...]

_MOST_SLABS = 8
# Smaller arrays stay in the cache, and are not worth the extra operations to compile.
_LEAST_VALUES = 2**18


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def total(x: Array, axes: Axes) -> Array:
    """`x.sum(axes, keepdims=True)`."""
    return _by_platform(x, axes)


@total.defjvp
def _total_jvp(axes: Axes, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return total(primals[0], axes), tangents[0].sum(axes, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def spread(small: Array, shape: tuple[int, ...]) -> Array:
    """`small` broadcast to `shape`, which has its rank. The gradient is summed as in `total`."""
    return jnp.broadcast_to(small, shape)


@spread.defjvp
def _spread_jvp(
    shape: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y = spread(primals[0], shape)
    axes = tuple(axis for axis, n in enumerate(primals[0].shape) if n != shape[axis])
    return y, jax.linear_transpose(lambda x: _by_platform(x, axes), y)(tangents[0])[0]


def in_slabs(x: Array, axes: Axes) -> Array:
    """`total` as a CPU computes it. `axes` must include a spatial one."""
    # Neither the batch axis, which may be sharded, nor the channels, which make the vectors.
    rows = [axis for axis in axes if 0 < axis < x.ndim - 1]
    splits = ((n, a) for a in rows for n in range(1, _MOST_SLABS + 1) if x.shape[a] % n == 0)
    slabs, axis = max(splits, key=lambda split: split[0])
    partial = functools.reduce(jnp.add, jnp.split(x, slabs, axis))
    return lax.optimization_barrier(partial).sum(axes, keepdims=True)


def _by_platform(x: Array, axes: Axes) -> Array:
    def plain(x: Array) -> Array:
        return x.sum(axes, keepdims=True)

    def by_matmul(x: Array) -> Array:
        # The library's reduction would draw in its neighbours, and store each one's broadcast.
        ones = np.ones((x.shape[-1], 1), x.dtype)
        return jnp.matmul(lax.optimization_barrier(x), ones, precision="highest")

    if axes == (x.ndim - 1,):
        return lax.platform_dependent(x, cpu=by_matmul, default=plain)
    spatial = any(0 < axis < x.ndim - 1 for axis in axes)
    if not spatial or not isinstance(x.size, int) or x.size < _LEAST_VALUES:
        return plain(x)
    return lax.platform_dependent(x, cpu=lambda x: in_slabs(x, axes), default=plain)
