"""Pooling over whole feature maps, and to a given size."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.kernels.window import is_fixed


@jax.custom_jvp
def first_max(x: Array) -> Array:
    """The maximum of `(N, positions, C)` over positions. The first of a tie gets the gradient."""
    return x.max(1)


@first_max.defjvp
def _first_max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    position = jax.lax.broadcasted_iota(jnp.int32, x.shape, 1)
    winner = x.argmax(1, keepdims=True).astype(jnp.int32)
    return first_max(x), jnp.where(position == winner, dx, 0).sum(1)


def average_cells(x: Array, axis: int, cells: int) -> Array:
    """Average `axis` into `cells` ranges of near-equal length, which overlap if they must."""
    length = x.shape[axis]
    if length % cells == 0:
        split = (*x.shape[:axis], cells, length // cells, *x.shape[axis + 1 :])
        return x.reshape(split).mean(axis + 1)
    edges = np.arange(cells + 1)[:, None] * length
    starts, stops = edges[:-1] // cells, (edges[1:] + cells - 1) // cells
    if not is_fixed(length):
        covered = (starts <= jnp.arange(length)[None]) & (jnp.arange(length)[None] < stops)
        shares = covered.astype(x.dtype) / (stops - starts).astype(x.dtype)
        return jnp.moveaxis(jnp.tensordot(x, shares, (axis, 1)), -1, axis)
    # Every cell reads as many positions as the longest does, and skips those past its end.
    positions = starts + np.arange((stops - starts).max())
    inside = (positions < stops).reshape(*(1,) * axis, cells, -1, *(1,) * (x.ndim - axis - 1))
    values = jnp.take(x, np.minimum(positions, length - 1), axis, mode="clip")
    return values.mean(axis + 1, where=inside)
