"""Pixels that have no target, such as those that an augmentation brings in from outside.

They are marked in the targets themselves, with a value that no real target has: the lowest int32
among integers, and minus infinity among floats. Losses and metrics skip them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.shapes import PyTree

IGNORED_LABEL = -(2**31)


def mark_ignored(targets: ArrayLike, where: ArrayLike) -> Array:
    """`targets`, marked `where` that is true. Booleans and narrow integers become int32."""
    targets = jnp.asarray(targets)
    if jnp.issubdtype(targets.dtype, jnp.floating):
        return jnp.where(where, -jnp.inf, targets)
    return jnp.where(where, IGNORED_LABEL, targets.astype(jnp.int32))


def is_ignored(targets: Any) -> Any:
    """Where `targets` are marked. A marked label stays so if it is turned into a float."""
    values = targets.astype("float32")
    return (values == IGNORED_LABEL) | (values == -jnp.inf)


def find_ignored_pixels(targets: PyTree) -> Array | None:
    """`(N, H, W)`, true where any per-pixel target is marked; `None` if there are no such."""
    maps = [leaf for leaf in jax.tree.leaves(targets) if leaf.ndim >= 3]
    if not maps:
        return None
    size = max((leaf.shape[:3] for leaf in maps), key=lambda shape: shape[1] * shape[2])
    marks = [is_ignored(leaf).all(range(3, leaf.ndim)) for leaf in maps if leaf.shape[:3] == size]
    return jnp.stack(marks).any(0)


def replace_ignored_pixels(tree: PyTree, ignored: Array) -> PyTree:
    """`tree`'s images, with a copy of another of their pixels in the place of each ignored one.

    A function that knows nothing of marks then sees real pixels alone, and in the proportions in
    which they occur. Images of another resolution go by the nearest pixel, and one that is
    ignored whole becomes zeros.
    """
    count, height, width = ignored.shape
    sources = jax.vmap(_source_pixels)(ignored.reshape(count, -1)).reshape(ignored.shape)

    def replace(leaf: Array) -> Array:
        is_image = leaf.shape[:3] == ignored.shape or (leaf.ndim == 4 and len(leaf) == count)
        if not is_image:
            return leaf
        own_height, own_width = leaf.shape[1:3]
        rows, columns = jnp.indices((own_height, own_width))
        nearest = (slice(None), rows * height // own_height, columns * width // own_width)
        source_rows, source_columns = jnp.divmod(sources[nearest], width)
        rows = jnp.where(ignored[nearest], source_rows * own_height // height, rows[None])
        columns = jnp.where(ignored[nearest], source_columns * own_width // width, columns[None])
        replaced = jnp.asarray(leaf)[jnp.arange(count)[:, None, None], rows, columns]
        is_empty = jnp.expand_dims(ignored.all((1, 2)), range(1, leaf.ndim))
        return jnp.where(is_empty, jnp.zeros_like(replaced), replaced)

    return jax.tree.map(replace, tree)


def _source_pixels(ignored: Array) -> Array:
    """For the ignored pixels of one flat image, the positions of kept ones at even intervals."""
    (kept,) = jnp.nonzero(~ignored, size=len(ignored))
    ignored_count = ignored.sum(dtype=jnp.float32)
    interval = (len(ignored) - ignored_count) / jnp.maximum(ignored_count, 1)
    return kept[((jnp.cumsum(ignored, dtype=jnp.float32) - 0.5) * interval).astype(jnp.int32)]
