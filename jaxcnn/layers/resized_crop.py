"""The random crop and resize that ImageNet models are trained with."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import Size, per_axis, spatial_size
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_number
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.layers.augmentation import in_dtype_of
from jaxcnn.layers.base import plain, require_array
from jaxcnn.layers.resizing import resized

Range = tuple[float | Array, float | Array]

#: Boxes drawn for each image, of which the first that fits is used.
_ATTEMPTS = 10


@factory
def random_resized_crop(
    size: Size, *, scale: Range = (0.08, 1.0), ratio: Range = (3 / 4, 4 / 3)
) -> Layer:
    """Cut a random box from each image, and resize it to `size`. Eval mode resizes all of it.

    `scale` is the range of the box's share of the area, and `ratio` that of its width over its
    height. Interpolation is linear and antialiased, and the dtype is kept.

    Example:
        >>> x = jnp.zeros((2, 40, 60, 3), jnp.uint8)
        >>> jc.random_resized_crop(32).apply({}, {}, x, jc.train_mode(jax.random.key(0)))[0].shape
        (2, 32, 32, 3)
    """
    height, width = per_axis("size", size, 2)
    _require_range("scale", scale, 1)
    _require_range("ratio", ratio, np.inf)

    def crop(x: PyTree, mode: Mode) -> Array:
        x = jnp.asarray(require_array(x))
        lengths, floats = spatial_size(x.shape, 2), widen(as_float(x))
        if not mode.training:
            return in_dtype_of(resized(floats, (height, width), antialias=True), x)
        corners, sides = draw_boxes(mode.require_key(), x.shape[0], lengths, scale, ratio)
        rows = _resampling(corners[:, 0], sides[:, 0], lengths[0], height)
        columns = _resampling(corners[:, 1], sides[:, 1], lengths[1], width)
        y = jnp.einsum("nih,nhwc->niwc", rows, floats, precision="highest")
        return in_dtype_of(jnp.einsum("njw,niwc->nijc", columns, y, precision="highest"), x)

    op = ops.RandomResizedCrop((height, width), "linear", antialias=True)
    return plain(crop, op=op, by_sample=True)


def draw_boxes(
    key: Array, count: int, size: tuple[int, ...], scale: Range, ratio: Range
) -> tuple[Array, Array]:
    """The first corners and the sides of boxes in an image of `size`, each `(count, 2)`."""
    whole = np.array([size], np.float32)
    draws = jax.random.uniform(key, (3, count, _ATTEMPTS), jnp.float32)
    area = whole.prod() * (scale[0] + draws[0] * (scale[1] - scale[0]))
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[1]
    sides = jnp.round(jnp.sqrt(jnp.stack([area / aspect, area * aspect], -1)))
    fits = ((sides >= 1) & (sides <= whole[None])).all(-1)
    first = jnp.take_along_axis(sides, fits.argmax(1)[:, None, None], 1)[:, 0]

    # Where none fits, take the largest box whose ratio is allowed.
    allowed = jnp.clip(size[1] / size[0], *ratio)
    largest = jnp.round(jnp.stack([size[1] / allowed, size[0] * allowed]))[None].clip(1, whole)
    sides = jnp.where(fits.any(1, keepdims=True), first, largest)
    return jnp.floor(draws[2, :, :2] * (whole - sides + 1)), sides


def _resampling(start: Array, side: Array, length: int, outputs: int) -> Array:
    """Along one axis, the weight of each pixel in each output: `(N, outputs, length)`."""
    start, side = start[:, None, None], side[:, None, None]
    pixels = np.arange(length, dtype=np.float32)[None, None] + 0.5 - start
    centres = (np.arange(outputs, dtype=np.float32)[None, :, None] + 0.5) * side / outputs
    reach = jnp.maximum(side / outputs, 1)
    weights = jnp.maximum(1 - abs(pixels - centres) / reach, 0) * ((pixels > 0) & (pixels < side))
    return weights / weights.sum(-1, keepdims=True)


def _require_range(name: str, bounds: Range, most: float) -> None:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise LayerError(f"{name} must be a pair (least, most), but got {bounds!r}.")
    for bound in bounds:
        require_number(name, bound, 0, most, above=True)
    if not any(isinstance(bound, jax.core.Tracer) for bound in bounds) and bounds[0] > bounds[1]:
        raise LayerError(f"{name} must be a pair (least, most), but got {bounds!r}.")
