"""Reading images at fractional positions."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.dtypes import as_float, widen

# With this many zeros around an image, a position outside it is held to the border and reads only
# those, so no pixel needs a test of its own.
_BORDER = 2


def sample(x: Array, rows: Array, columns: Array, *, linear: bool) -> Array:
    """Each image of `(N, H, W, C)` at its own fractional positions `(N, h, w)`; zero outside it."""
    batch, height, width, channels = x.shape
    pitch, sides = width + 2 * _BORDER, (_BORDER, _BORDER)
    framed = jnp.pad(x, ((0, 0), sides, sides, (0, 0)))
    flat = framed.reshape(batch, (height + 2 * _BORDER) * pitch, channels)

    def in_frame(place: Array, length: int) -> Array:
        return jnp.clip(place.astype(jnp.int32), -_BORDER, length) + _BORDER

    def read(image: Array, index: Array) -> Array:
        return image.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    top, left = map(jnp.floor if linear else jnp.round, (rows, columns))
    corner = in_frame(top, height) * pitch + in_frame(left, width)
    if not linear:
        return jax.vmap(read)(flat, corner)

    def blend(first: Array, second: Array, share: Array) -> Array:
        weight = share[..., None].astype(first.dtype)
        return first * (1 - weight) + second * weight

    def along_row(start: Array) -> Array:
        first, second = (widen(as_float(jax.vmap(read)(flat, start + i))) for i in (0, 1))
        return blend(first, second, columns - left)

    return blend(along_row(corner), along_row(corner + pitch), rows - top)
