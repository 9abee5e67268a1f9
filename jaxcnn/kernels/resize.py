"""Enlarging by whole factors, as broadcasts: no gather, and a plain sum for the gradient."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.norm import widen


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
