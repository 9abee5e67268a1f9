"""Augmentations that change targets too: `(key, x, y) -> (x, y)`, for `fit(augment=...)`."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.combinators import serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import spatial_size
from jaxcnn.core.layer import Layer
from jaxcnn.core.mode import Mode, fold, train_mode
from jaxcnn.core.paths import join
from jaxcnn.core.settings import require_int, require_number
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import as_float
from jaxcnn.kernels.resize import sample
from jaxcnn.layers.augmentation import random_boxes
from jaxcnn.layers.base import random, require_array
from jaxcnn.training.ignored import mark_ignored
from jaxcnn.training.labels import as_probabilities
from jaxcnn.training.step import Augment, Batch


def mixup(classes: int, alpha: ArrayLike = 0.2, *, ignore: int | None = None) -> Augment:
    """Blend each sample and its label with another's, by a share drawn from Beta(alpha, alpha).

    Images come back as floats on their old scale, and labels or masks as rows of `classes`
    probabilities. Where either label is `ignore`, or is marked as ignored, so is the blend.
    """
    _require_mixing_settings(classes, alpha)

    def augment(key: Array, x: Array, y: PyTree) -> Batch:
        x = jnp.asarray(x)
        partner, share = _draw_partners(key, len(x), alpha)

        def mix(target: Array) -> Array:
            positions = x.shape[1:-1] if _is_mask(target, x) else ()
            return _mix_labels(target, (len(x), *positions, classes), partner, share, ignore)

        return _blend(x, x[partner], share).astype(as_float(x).dtype), jax.tree.map(mix, y)

    return augment


def cutmix(classes: int, alpha: ArrayLike = 1.0, *, ignore: int | None = None) -> Augment:
    """Paste a box from another image over each image, and mix their labels by the box's area.

    A mask gets the same box from the other's mask, and keeps its encoding. `ignore` is as in
    `mixup`.
    """
    _require_mixing_settings(classes, alpha)

    def augment(key: Array, x: Array, y: PyTree) -> Batch:
        x = jnp.asarray(x)
        partner, share = _draw_partners(key, len(x), alpha)
        side = jnp.sqrt(share)
        box = random_boxes(fold(key, "place"), spatial_size(x.shape, 2), side, side)

        def paste(maps: Array) -> Array:
            return jnp.where(box, maps[partner], maps)

        def mix(target: Array) -> Array:
            if _is_mask(target, x):
                return _on_maps(paste, target)
            area = box.mean((1, 2, 3), dtype=jnp.float32)
            return _mix_labels(target, (len(x), classes), partner, area, ignore)

        return paste(x), jax.tree.map(mix, y)

    return augment


def together(*layers: Layer) -> Augment:
    """Apply random layers to the images, and move their per-pixel targets with them.

    Targets are never interpolated, and layers that do not move pixels leave them alone. Pixels
    from outside the image are marked, so that losses and metrics ignore them. A layer of your own
    must say which sort it is: `op=jc.ops.MovesPixels()` or `op=jc.ops.Augmentation()`.

    Example:
        >>> flip = jc.augment.together(jc.random_flip(probability=1.0))
        >>> x, mask = flip(jax.random.key(0), jnp.ones((1, 1, 2, 1)), jnp.array([[[0, 1]]]))
        >>> mask.tolist()
        [[[1, 0]]]
    """
    on_images = serial(*layers)

    def augment(key: Array, x: Array, y: PyTree) -> Batch:
        mode = train_mode(key)

        def follow(maps: Array) -> Array:
            for layer, layer_mode, fills in _moves(on_images, "", mode):
                maps = _move_targets(maps, layer, layer_mode, fills)
            return maps

        def move(target: Array) -> Array:
            if target.ndim == 1:
                return target
            _require_pixels_match(target, x)
            return _on_maps(follow, target)

        return on_images.apply({}, {}, x, mode)[0], jax.tree.map(move, y)

    return augment


def chain(*augments: Augment) -> Augment:
    """Apply augmentations one after another, each with a key of its own."""

    def augment(key: Array, x: PyTree, y: PyTree) -> Batch:
        for index, one in enumerate(augments):
            x, y = one(fold(key, index), x, y)
        return x, y

    return augment


def _require_mixing_settings(classes: int, alpha: ArrayLike) -> None:
    require_int("classes", classes, 2)
    require_number("alpha", alpha, 0)


def _draw_partners(key: Array, count: int, alpha: ArrayLike) -> tuple[Array, Array]:
    """For each sample, the index of another, and the share that that one gets."""
    order, radius, turn = jax.random.uniform(key, (3, count), jnp.float32)
    # As alpha nears 0 so does the mixing, but Beta(0, 0) itself is undefined.
    share = _symmetric_beta(jnp.maximum(jnp.asarray(alpha, jnp.float32), 1e-6), radius, turn)
    return jnp.argsort(order), jnp.where(jnp.asarray(alpha) > 0, share, 0)


def _symmetric_beta(alpha: Array, radius: Array, turn: Array) -> Array:
    """Beta(alpha, alpha) from two uniform draws; `jax.random.beta` takes seconds to compile.

    The polar method gives Student's t of `2 * alpha` degrees, here over the root of that number.
    """
    slope = jnp.sqrt(jnp.expm1(-jnp.log1p(-radius) / alpha)) * jnp.cos(2 * jnp.pi * turn)
    return (1 + jnp.sin(jnp.arctan(slope))) / 2


def _blend(first: Array, second: Array, share: Array) -> Array:
    weight = jnp.expand_dims(share, range(1, first.ndim))
    return first * (1 - weight) + second * weight


def _mix_labels(
    labels: Array, shape: tuple[int, ...], partner: Array, share: Array, ignore: int | None
) -> Array:
    """Rows of probabilities, of `shape`, that blend each sample's labels with its partner's."""
    rows = as_probabilities(jax.ShapeDtypeStruct(shape, jnp.float32), labels, ignore)
    ignored = (rows == 0).all(-1, keepdims=True)
    return mark_ignored(_blend(rows, rows[partner], share), ignored | ignored[partner])


def _is_mask(target: Array, x: Array) -> bool:
    """Whether `target` is per pixel, rather than a class number or a row for each sample."""
    if target.ndim < 3:
        return False
    _require_pixels_match(target, x)
    return True


def _require_pixels_match(target: Array, x: Array) -> None:
    if target.shape[: x.ndim - 1] != x.shape[:-1] or target.ndim > x.ndim:
        raise ValueError(f"Targets {target.shape} do not match the pixels of {x.shape}.")


def _on_maps(fn: Callable[[Array], Array], mask: Array) -> Array:
    """`fn`, which takes `(N, height, width, channels)`, on a mask that may have no channel axis."""
    mask = jnp.asarray(mask)
    return fn(mask[..., None])[..., 0] if mask.ndim == 3 else fn(mask)


def _moves(layer: Layer, path: str, mode: Mode) -> Iterator[tuple[Layer, Mode, bool]]:
    """Each layer that moves pixels, the mode that it gets, and whether it brings in new ones."""
    match layer.op:
        case ops.Serial():
            for name, child in layer.children.items():
                yield from _moves(child, join(path, name), mode.fold(name))
        case ops.Remat() if layer.wrapped:
            yield from _moves(layer.wrapped, path, mode)
        case ops.MovesPixels(fills, moves):
            yield layer if moves is None else random(moves, check=require_array), mode, fills
        case ops.Pad(mode=padding_mode):
            yield layer, mode, padding_mode == "zeros"
        case ops.Upsample() | ops.Resize():
            yield layer, mode, False
        case _ if not _leaves_pixels_in_place(layer):
            raise LayerError(
                "may move pixels in a way that targets cannot follow. If it is your own layer, "
                "give it op=jc.ops.MovesPixels(), or op=jc.ops.Augmentation() if it moves none.",
                layer.kind,
                path,
            )


def _leaves_pixels_in_place(layer: Layer) -> bool:
    match layer.core.op:
        case ops.Serial() | ops.Residual() | ops.Parallel():
            return all(map(_leaves_pixels_in_place, layer.children.values()))
        case ops.Windowed(window):
            return window.padding is None and max(window.stride) == 1
        case ops.MovesPixels():
            return False
    return isinstance(layer.core.op, ops.Pointwise)


def _move_targets(maps: Array, layer: Layer, mode: Mode, fills: bool) -> Array:
    """`maps`, with each pixel from the one nearest to where `layer` takes the image's."""
    # The layer moves a picture of coordinates, since it may interpolate and targets must not be.
    rows, columns = jnp.indices(maps.shape[1:3], jnp.float32)
    picture = jnp.stack([rows, columns, jnp.ones_like(rows)], -1)
    moved, _ = layer.apply({}, {}, jnp.broadcast_to(picture, (len(maps), *picture.shape)), mode)
    # At the border they are blended with the zeros outside, to the share that the ones show.
    rows, columns, inside = jnp.unstack(moved, axis=-1)
    outside = inside <= 0.5
    inside = jnp.where(outside, 1, inside)
    maps = sample(maps, rows / inside, columns / inside, linear=False)
    return mark_ignored(maps, outside[..., None]) if fills else maps
