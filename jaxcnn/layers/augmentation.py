"""Random changes to images, with a separate draw for each. In eval mode they do nothing.

They keep the input's dtype, so they can come before `rescale` and work on uint8.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import spatial_size
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.mode import fold
from jaxcnn.core.settings import require_choice, require_int, require_number
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.kernels.masks import keep_mask
from jaxcnn.kernels.resize import sample
from jaxcnn.layers.base import random
from jaxcnn.layers.padding import PADDING_MODES, pad_positions

# Luma and the two chroma axes, from RGB.
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


@factory
def random_flip(direction: str = "horizontal", probability: ArrayLike = 0.5) -> Layer:
    """Mirror each image with `probability`, in the `"horizontal"` or `"vertical"` direction."""
    axes = {"horizontal": 2, "vertical": 1}
    require_choice("direction", direction, axes)
    require_number("probability", probability, 0, 1)

    def flip(key: Array, x: Array) -> Array:
        stays = keep_mask(key, probability, (x.shape[0], 1, 1, 1))
        return jnp.where(stays, x, jnp.flip(x, axes[direction]))

    return on_images(ops.MovesPixels(fills=False), flip)


@factory
def random_crop(padding: int, *, padding_mode: str = "zeros") -> Layer:
    """Shift each image by up to `padding` pixels each way: pad it, and crop it back at random."""
    require_int("padding", padding, 0)
    require_choice("padding_mode", padding_mode, PADDING_MODES)

    def crop(key: Array, x: Array) -> Array:
        sides = (padding, padding)
        padded = pad_positions(x, (sides, sides), padding_mode)
        corners = jax.random.randint(key, (x.shape[0], 2), 0, 2 * padding + 1, jnp.int32)

        def cut(image: Array, corner: Array) -> Array:
            return lax.dynamic_slice(image, (corner[0], corner[1], np.int32(0)), x.shape[1:])

        return jax.vmap(cut)(padded, corners)

    return on_images(ops.MovesPixels(fills=padding_mode == "zeros"), crop)


@factory
def random_affine(
    *,
    rotate: ArrayLike = 0.0,
    translate: ArrayLike = 0.0,
    scale: ArrayLike = 0.0,
    shear: ArrayLike = 0.0,
    method: str = "linear",
) -> Layer:
    """Warp each image about its centre. Pixels from outside it are zero.

    Each setting is the most in either direction: `rotate` and `shear` in degrees, `translate` as a
    share of each side, and `scale` as a share of the size. `method` may also be `"nearest"`.
    """
    require_number("rotate", rotate, 0, 180)
    require_number("translate", translate, 0, 1)
    require_number("scale", scale, 0, 0.99)
    require_number("shear", shear, 0, 89)
    require_choice("method", method, ("linear", "nearest"))

    def warp(key: Array, x: Array) -> Array:
        height, width = x.shape[1:3]
        draws = _symmetric(key, 5, x.shape[0])[..., 0]
        angle, zoom = jnp.deg2rad(draws[0] * rotate), 1 + draws[1] * scale
        # For each output pixel, undo the move to find where it comes from.
        middle = (height - 1) / 2, (width - 1) / 2
        rows, columns = np.indices((1, height, width), np.float32)[1:]
        down = (rows - middle[0] - draws[2] * translate * height) / zoom
        across = (columns - middle[1] - draws[3] * translate * width) / zoom
        rows = jnp.cos(angle) * down - jnp.sin(angle) * across
        columns = jnp.sin(angle) * down + jnp.cos(angle) * across
        columns -= jnp.tan(jnp.deg2rad(draws[4] * shear)) * rows
        moved = sample(x, rows + middle[0], columns + middle[1], linear=method == "linear")
        return in_dtype_of(moved, x)

    return on_images(ops.MovesPixels(), warp)


@factory
def random_erase(
    probability: ArrayLike = 0.5, *, most: ArrayLike = 0.33, value: ArrayLike = 0
) -> Layer:
    """With `probability`, fill a box of up to the share `most` of the image with `value`."""
    require_number("probability", probability, 0, 1)
    require_number("most", most, 0, 1)
    require_number("value", value)

    def erase(key: Array, x: Array) -> Array:
        size, aspect = _symmetric(fold(key, "size"), 2, x.shape[0]).reshape(2, x.shape[0])
        side, stretch = jnp.sqrt(most * (0.53 + 0.47 * size)), 3 ** (aspect / 2)
        box = random_boxes(fold(key, "place"), x.shape[1:3], side * stretch, side / stretch)
        spared = keep_mask(key, probability, (x.shape[0], 1, 1, 1))
        return jnp.where(box & ~spared, in_dtype_of(jnp.asarray(value, float), x), x)

    return on_images(ops.Augmentation(), erase)


@factory
def color_jitter(
    brightness: ArrayLike = 0.0,
    contrast: ArrayLike = 0.0,
    saturation: ArrayLike = 0.0,
    hue: ArrayLike = 0.0,
    *,
    white: ArrayLike | None = None,
) -> Layer:
    """Change brightness, contrast and saturation by up to those shares, and hue by `hue` turns.

    Images are grey or RGB with black at zero, so it belongs before `normalize`. The result is
    clipped at black and at `white`, which by default is the largest uint8 or uint16. For other
    dtypes it is whichever of 1, 255 and 65535 fits the image's values.
    """
    for name, value in (
        ("brightness", brightness),
        ("contrast", contrast),
        ("saturation", saturation),
    ):
        require_number(name, value, 0, 1)
    require_number("hue", hue, 0, 0.5)
    if white is not None:
        require_number("white", white, 0, above=True)

    def jitter(key: Array, x: Array) -> Array:
        if x.shape[-1] not in (1, 3):
            raise LayerError(f"needs 1 or 3 channels, but got input {x.shape}.")
        draws = _symmetric(key, 4, x.shape[0])
        y = luma = widen(as_float(x))
        if x.shape[-1] == 3:
            luma, first, second = _mix_channels(_TO_YIQ, jnp.split(y, 3, -1))
            gain, angle = 1 + draws[2] * saturation, 2 * np.pi * draws[3] * hue
            cos, sin = gain * jnp.cos(angle), gain * jnp.sin(angle)
            turned = [luma, cos * first - sin * second, sin * first + cos * second]
            y = jnp.concatenate(_mix_channels(np.linalg.inv(_TO_YIQ), turned), -1)
        mean = luma.mean((1, 2, 3), keepdims=True)
        y = mean + (y - mean) * (1 + draws[1] * contrast)
        y = y * (1 + draws[0] * brightness)
        return in_dtype_of(jnp.clip(y, *black_and_white(x, white)), x)

    return on_images(ops.Augmentation(), jitter)


def random_boxes(key: Array, size: tuple[int, ...], heights: Array, widths: Array) -> Array:
    """Masks `(N, *size, 1)` of boxes inside the image, whose sides are those shares of its own."""
    places = jax.random.uniform(key, (2, heights.shape[0], 1), jnp.float32)
    inside = []
    for length, share, place in zip(size, (heights, widths), places, strict=True):
        extent = jnp.round(jnp.minimum(share, 1) * length)[:, None]
        start = jnp.floor(place * (length - extent + 1))
        offset = jnp.arange(length, dtype=jnp.float32)[None] - start
        inside.append((offset >= 0) & (offset < extent))
    return inside[0][:, :, None, None] & inside[1][:, None, :, None]


def black_and_white(x: Array, white: ArrayLike | None) -> tuple[ArrayLike, ArrayLike]:
    """The range of each image's scale, stretched to take in any of its values that lie outside."""
    if white is None and x.dtype in (jnp.uint8, jnp.uint16):
        return 0, jnp.iinfo(x.dtype).max
    values = widen(as_float(x))
    darkest = values.min((1, 2, 3), keepdims=True)
    brightest = values.max((1, 2, 3), keepdims=True)
    if white is None:
        # Noise or interpolation may overshoot a scale, while an image under twice the next smaller
        # scale's white is all but black.
        white = jnp.where(brightest < 2, 1.0, jnp.where(brightest < 2 * 255, 255.0, 65535.0))
    return jnp.minimum(darkest, 0), jnp.maximum(brightest, white)


def on_images(op: ops.Augmentation, fn: Callable[[Array, Array], Array]) -> Layer:
    return random(fn, op=op, check=lambda x: spatial_size(x.shape, 2))


def _symmetric(key: Array, draws: int, samples: int) -> Array:
    return jax.random.uniform(key, (draws, samples, 1, 1, 1), jnp.float32, -1, 1)


def _mix_channels(matrix: np.ndarray, channels: list[Array]) -> list[Array]:
    rows = (
        [weight * c for weight, c in zip(row, channels, strict=True)] for row in matrix.tolist()
    )
    return [functools.reduce(jnp.add, row) for row in rows]


def in_dtype_of(y: Array, x: Array) -> Array:
    """`y` as the nearest values that `x`'s dtype holds."""
    if x.dtype == bool:
        return y.astype(jnp.float32) > 0.5
    if jnp.issubdtype(x.dtype, jnp.integer) and y.dtype != x.dtype:
        y = jnp.clip(jnp.round(y), jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return y.astype(x.dtype)
