"""TrivialAugment: for each image, one change of fourteen, at a random strength."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.settings import require_choice, require_number
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.kernels.resize import sample
from jaxcnn.layers.augmentation import black_and_white, in_dtype_of, on_images

MOVES = ("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate")
RECOLORINGS = (
    *("brightness", "saturation", "contrast", "sharpness"),
    *("posterize", "solarize", "auto_contrast", "equalize"),
)
CHANGES = MOVES + RECOLORINGS

#: The strongest of each, in the method's "wide" range: a share, pixels, degrees and bits.
_MOST_SHARE, _MOST_SHIFT, _MOST_ANGLE, _MOST_BITS = 0.99, 32, 135, 6
_LEVELS = 30
_PIXELS = (1, 2)


@factory
def trivial_augment(*, method: str = "linear", white: ArrayLike | None = None) -> Layer:
    """Give each image one random change at a random strength, with nothing to tune.

    The changes are none, shear and shift on either axis, rotation, brightness, saturation,
    contrast, sharpness, posterize, solarize, auto-contrast and equalize. `method` is as in
    `random_affine`, and the images and `white` as in `color_jitter`.
    """
    require_choice("method", method, ("linear", "nearest"))
    if white is not None:
        require_number("white", white, 0, above=True)

    def moves(key: Array, x: Array) -> Array:
        return move(x, *draw_changes(key, x.shape[0]), linear=method == "linear")

    def augment(key: Array, x: Array) -> Array:
        if x.shape[-1] not in (1, 3):
            raise LayerError(f"needs 1 or 3 channels, but got input {x.shape}.")
        # Without the barrier, XLA may recolour a pixel again for each corner that reads it.
        recolored = recolor(x, *draw_changes(key, x.shape[0]), white)
        return moves(key, lax.optimization_barrier(recolored))

    return on_images(ops.MovesPixels(moves=moves), augment)


def draw_changes(key: Array, count: int) -> tuple[Array, Array]:
    """For each image, an index into `CHANGES` and a strength from -1 to 1."""
    draws = jax.random.uniform(key, (2, count), jnp.float32)
    level = jnp.floor(draws[1] * (2 * _LEVELS + 1)) - _LEVELS
    return (draws[0] * len(CHANGES)).astype(jnp.int32), level / _LEVELS


def move(x: Array, change: Array, strength: Array, *, linear: bool) -> Array:
    """The images after those of their changes that are in `MOVES`, made about their centres."""

    def amount(name: str, most: float) -> Array:
        return jnp.where(change == CHANGES.index(name), most * strength, 0)[:, None, None]

    height, width = x.shape[1:3]
    rows, columns = np.indices((1, height, width), np.float32)[1:]
    down, across = rows - (height - 1) / 2, columns - (width - 1) / 2
    angle = jnp.deg2rad(amount("rotate", _MOST_ANGLE))
    cos, sin = jnp.cos(angle) - 1, jnp.sin(angle)
    # Only one of an image's amounts is not zero, so the offsets of all the moves can be added.
    from_rows = rows + cos * down + (sin + amount("shear_y", _MOST_SHARE)) * across
    from_columns = columns + cos * across + (amount("shear_x", _MOST_SHARE) - sin) * down
    from_rows += jnp.round(amount("translate_y", min(_MOST_SHIFT, height)))
    from_columns += jnp.round(amount("translate_x", min(_MOST_SHIFT, width)))
    return in_dtype_of(sample(x, from_rows, from_columns, linear=linear), x)


def recolor(x: Array, change: Array, strength: Array, white: ArrayLike | None = None) -> Array:
    """The images after those of their changes that are in `RECOLORINGS`."""
    change, strength = change[:, None, None, None], strength[:, None, None, None]
    black, top = black_and_white(x, white)
    step = jnp.subtract(top, black) / 255
    levels = (widen(as_float(x)) - black) / step
    grey = _grey(levels)

    def away_from(base: ArrayLike) -> Array:
        return levels + _MOST_SHARE * strength * (levels - base)

    band = 2 ** jnp.round(_MOST_BITS * abs(strength))
    results = {
        "brightness": away_from(0),
        "saturation": away_from(grey),
        "contrast": away_from(grey.mean(_PIXELS, keepdims=True)),
        "sharpness": away_from(_smoothed(levels)),
        "posterize": jnp.round(levels) // band * band,
        "solarize": jnp.where(jnp.round(levels) < 255 * (1 - abs(strength)), levels, 255 - levels),
        "auto_contrast": _stretched(levels),
        "equalize": _equalized(levels),
    }
    for name, result in results.items():
        levels = jnp.where(change == CHANGES.index(name), result, levels)
    return jnp.where(
        change < len(MOVES), x, in_dtype_of(jnp.clip(levels, 0, 255) * step + black, x)
    )


def _grey(levels: Array) -> Array:
    if levels.shape[-1] == 1:
        return levels
    red, green, blue = jnp.split(levels, 3, -1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _smoothed(levels: Array) -> Array:
    """A 3×3 blur in which the centre counts five times. The border stays as it is."""
    height, width = levels.shape[1:3]
    if min(height, width) < 3:
        return levels
    around = sum(levels[:, i : height - 2 + i, j : width - 2 + j] for i, j in np.ndindex(3, 3))
    return levels.at[:, 1:-1, 1:-1].set((around + 4 * levels[:, 1:-1, 1:-1]) / 13)


def _stretched(levels: Array) -> Array:
    """Each channel spread out from black to white, unless it is flat."""
    low, high = levels.min(_PIXELS, keepdims=True), levels.max(_PIXELS, keepdims=True)
    is_flat = high == low
    return jnp.where(is_flat, levels, (levels - low) * 255 / jnp.where(is_flat, 1, high - low))


def _equalized(levels: Array) -> Array:
    """Each channel with its levels replaced by their ranks, so that its histogram is flat."""

    def one(channel: Array) -> Array:
        bins = jnp.round(channel).astype(jnp.int32)
        counts = jnp.bincount(bins.ravel(), length=256)
        per_level = (bins.size - counts[bins.max()]) // 255
        darker = jnp.cumsum(counts) - counts
        table = (darker + per_level // 2) // jnp.maximum(per_level, 1)
        return jnp.where(per_level > 0, table[bins].astype(channel.dtype), channel)

    return jax.vmap(jax.vmap(one, -1, -1))(levels)
