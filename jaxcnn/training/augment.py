"""Augmentations that change targets too: `(key, x, y) -> (x, y)`, for `fit(augment=...)`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.combinators import serial
from jaxcnn.core.geometry import spatial_size
from jaxcnn.core.layer import Layer
from jaxcnn.core.mode import fold, train_mode
from jaxcnn.core.paths import rewrite
from jaxcnn.core.settings import require_int, require_number
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import as_float
from jaxcnn.layers import augmentation
from jaxcnn.layers.shaping import identity
from jaxcnn.training.losses import class_weights
from jaxcnn.training.step import Augment, Batch


def mixup(classes: int, alpha: ArrayLike = 0.2) -> Augment:
    """Blend each sample and its label with another's, by a share drawn from Beta(alpha, alpha).

    Images come back as floats on their old scale, and labels as rows of `classes` probabilities.
    """

    def blend(key: Array, x: Array, other: Array, share: Array) -> tuple[Array, Array]:
        weight = jnp.expand_dims(share, range(1, x.ndim))
        return (x * (1 - weight) + other * weight).astype(as_float(x).dtype), share

    return _mixing(classes, alpha, blend)


def cutmix(classes: int, alpha: ArrayLike = 1.0) -> Augment:
    """Paste a box from another image over each image, and mix their labels by the box's area."""

    def paste(key: Array, x: Array, other: Array, share: Array) -> tuple[Array, Array]:
        box = augmentation.random_boxes(
            key, spatial_size(x.shape, 2), jnp.sqrt(share), jnp.sqrt(share)
        )
        return jnp.where(box, other, x), box.mean((1, 2, 3), dtype=jnp.float32)

    return _mixing(classes, alpha, paste)


def together(*layers: Layer) -> Augment:
    """Apply random layers to the images, and move their per-pixel targets with them.

    Targets are never interpolated, and layers that do not move pixels leave them alone. Where
    `padding_mode="zeros"` brings in new pixels, their targets are 0.

    Example:
        >>> flip = jc.augment.together(jc.random_flip(probability=1.0))
        >>> x, mask = flip(jax.random.key(0), jnp.ones((1, 1, 2, 1)), jnp.array([[[0, 1]]]))
        >>> mask.tolist()
        [[[1, 0]]]
    """

    def for_targets(path: str, layer: Layer) -> Layer:
        if layer.kind == "random_affine":
            return augmentation.random_affine(**{**layer.settings, "method": "nearest"})
        return layer if layer.children or layer.kind in augmentation.MOVERS else identity()

    on_images = serial(*layers)
    on_targets = rewrite(on_images, for_targets)

    def augment(key: Array, x: Array, y: PyTree) -> Batch:
        def move(target: Array) -> Array:
            if target.ndim == 1:
                return target
            if target.shape[1:3] != x.shape[1:3]:
                raise ValueError(f"Targets {target.shape} do not match the pixels of {x.shape}.")
            maps = target[..., None] if target.ndim == 3 else target
            return on_targets.apply({}, {}, maps, train_mode(key))[0].reshape(target.shape)

        return on_images.apply({}, {}, x, train_mode(key))[0], jax.tree.map(move, y)

    return augment


def chain(*augments: Augment) -> Augment:
    """Apply augmentations one after another, each with a key of its own."""

    def augment(key: Array, x: PyTree, y: PyTree) -> Batch:
        for index, one in enumerate(augments):
            x, y = one(fold(key, index), x, y)
        return x, y

    return augment


def _mixing(
    classes: int, alpha: ArrayLike, mix: Callable[[Array, Array, Array, Array], tuple[Array, Array]]
) -> Augment:
    require_int("classes", classes, 2)
    require_number("alpha", alpha, 0)

    def augment(key: Array, x: Array, y: Array) -> Batch:
        x, count = jnp.asarray(x), len(x)
        rows = class_weights(jax.ShapeDtypeStruct((count, classes), jnp.float32), y)
        # As alpha nears 0 so does the mixing, but Beta(0, 0) itself is undefined.
        safe = jnp.maximum(alpha, 1e-6)
        share = jax.random.beta(fold(key, "share"), safe, safe, (count,), jnp.float32)
        share = jnp.where(jnp.asarray(alpha) > 0, share, 0)
        partner = jax.random.permutation(fold(key, "partner"), count)
        mixed, share = mix(fold(key, "place"), x, x[partner], share)
        return mixed, rows + share[:, None] * (rows[partner] - rows)

    return augment
