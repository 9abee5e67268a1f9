"""Resampling. Enlarging by whole factors is a broadcast: no gather, and a sum for its gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.dtypes import as_float, widen


def repeat(x: Array, factors: tuple[int, ...]) -> Array:
    """Repeat each position of `(N, *size, C)` `factors` times."""
    for axis, factor in enumerate(factors, start=1):
        x = jnp.repeat(x, factor, axis)
    return x


def interpolate(x: Array, factors: tuple[int, ...]) -> Array:
    """Interpolate `(N, *size, C)` linearly between pixel centres; edges repeat."""
    y = widen(x)
    for axis, factor in enumerate(factors, start=1):
        length = y.shape[axis]
        edged = jnp.pad(y, [(1, 1) if i == axis else (0, 0) for i in range(y.ndim)], "edge")
        offsets = (np.arange(factor) + 0.5) / factor - 0.5
        shape = [-1 if i == axis + 1 else 1 for i in range(y.ndim + 1)]
        blended = sum(
            jnp.expand_dims(
                lax.slice_in_dim(edged, 1 + step, 1 + step + length, axis=axis), axis + 1
            )
            * np.maximum(0, 1 - abs(offsets - step)).reshape(shape).astype(y.dtype)
            for step in (-1, 0, 1)
        )
        y = lax.optimization_barrier(lax.collapse(jnp.asarray(blended), axis, axis + 2))
    return y.astype(x.dtype)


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
