"""Reading images at fractional positions."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.dtypes import as_float, widen


def sample(x: Array, rows: Array, columns: Array, *, linear: bool) -> Array:
    """Each image of `(N, H, W, C)` at its own fractional positions `(N, h, w)`; zero outside it."""
    height, width, channels = x.shape[1:]
    flat = x.reshape(x.shape[0], height * width, channels)

    def at(row: Array, column: Array) -> Array:
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        index = jnp.where(inside, row.astype(jnp.int32) * width + column.astype(jnp.int32), 0)
        pixels = jax.vmap(lambda image, i: image.at[i].get(mode="promise_in_bounds"))(flat, index)
        return jnp.where(inside[..., None], pixels, jnp.zeros((), x.dtype))

    if not linear:
        return at(jnp.round(rows), jnp.round(columns))
    dtype = widen(as_float(x)).dtype
    corners = [(jnp.floor(rows) + i, jnp.floor(columns) + j) for i in (0, 1) for j in (0, 1)]
    weights = [((1 - abs(rows - r)) * (1 - abs(columns - c)))[..., None] for r, c in corners]
    terms = [at(*c).astype(dtype) * w.astype(dtype) for c, w in zip(corners, weights, strict=True)]
    return functools.reduce(jnp.add, terms)
