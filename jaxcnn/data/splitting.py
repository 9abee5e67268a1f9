"""Splits and folds of a data set: a pair of arrays, or picture files."""

from typing import Any, TypeVar

import jax
import numpy as np

from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.data.collection import ImageFolder
from jaxcnn.data.partition import fold_numbers, hold_out
from jaxcnn.data.rows import Rows

Pair = tuple[PyTree, PyTree]
Data = TypeVar("Data", Pair, ImageFolder)


def split(
    data: Data, share: float, seed: int = 0, *, groups: Any = None, stratify: Any = True
) -> tuple[Data, Data]:
    """`(rest, held out)`, where `share` of the samples, to the nearest one, are held out.

    Memory-mapped images and masks stay on the disk.

    Args:
        data: `(inputs, targets)`, each an array or a tuple or dict of arrays; or what
            `image_folder`, `image_files` or `mask_folder` gives.
        share: Between 0 and 1.
        seed: Decides which samples.
        groups: A value for each sample, such as its patient. No group is on both sides, so the
            shares are only as exact as whole groups allow.
        stratify: By default each class, or each value of a regression target, gives its own
            share, and multi-label rows count as their rarest label. Pass a value for each sample
            to go by those instead, or `False` for a uniform sample.

    Example:
        >>> train, validation = jc.data.split((np.zeros((10, 4)), np.arange(10) % 2), 0.2)
        >>> validation[1].tolist()
        [0, 1]
    """
    samples, targets, total = _open(data)
    return _sides(samples, hold_out(targets, total, share, seed, groups, stratify))


def folds(
    data: Data, k: int, groups: Any = None, seed: int = 0, *, stratify: Any = True
) -> list[tuple[Data, Data]]:
    """`k` pairs of `(train, validation)`, in which each sample is validated on once.

    The other arguments are `split`'s.

    Example:
        >>> patients = np.array([7, 7, 8, 8, 9, 9])
        >>> pairs = jc.data.folds((patients, np.arange(6) % 2), 3, groups=patients)
        >>> sorted(validation[0].tolist() for _, validation in pairs)
        [[7, 7], [8, 8], [9, 9]]
    """
    samples, targets, total = _open(data)
    numbers = fold_numbers(targets, total, k, seed, groups, stratify)
    return [_sides(samples, numbers == number) for number in range(k)]


def _open(data: Any) -> tuple[Any, PyTree, int]:
    """The data in a form that can be indexed, its targets, and its number of samples."""
    if isinstance(data, ImageFolder):
        return data, data.labels, len(data)
    pair = _as_arrays(data)
    return pair, pair[1], len(jax.tree.leaves(pair)[0])


def _sides(samples: Any, held: np.ndarray) -> tuple[Any, Any]:
    def take(rows: np.ndarray) -> Any:
        if isinstance(samples, ImageFolder):
            return samples.subset(rows)
        return jax.tree.map(lambda leaf: _rows(leaf, rows), samples)

    return take(np.flatnonzero(~held)), take(np.flatnonzero(held))


def _rows(array: np.ndarray | Rows, indices: np.ndarray) -> np.ndarray | Rows:
    # One number a sample takes no more memory than the indices would.
    if isinstance(array, np.memmap | Rows) and array.size > len(array):
        return Rows(array, indices)
    return array[indices]


def _as_arrays(data: Any) -> Pair:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(
            f"Expected a pair (inputs, targets), or pictures such as jc.data.image_folder gives, "
            f"but got a {type(data).__name__}."
        )
    targets = _tree_of_arrays(data[1], None)
    counts = {leaf.shape[:1] for leaf in jax.tree.leaves(targets)}
    inputs = _tree_of_arrays(data[0], min(counts, default=None))
    if len(counts) != 1 or counts & {(), (0,)}:
        raise ValueError(f"Expected one label per image, but got the labels {describe(targets)}.")
    if counts != {leaf.shape[:1] for leaf in jax.tree.leaves(inputs)}:
        raise ValueError(
            f"Expected one label per image, but got {describe(targets):.200} for "
            f"{describe(inputs):.200}."
        )
    return inputs, targets


def _tree_of_arrays(tree: Any, samples: tuple[int, ...] | None) -> PyTree:
    def lists_samples(node: Any) -> bool:
        """Whether `node` has an item for each sample, and not one for each of several arrays."""
        if not isinstance(node, list | tuple) or any(isinstance(item, dict) for item in node):
            return False
        if not node or not getattr(node[0], "shape", ()):
            return True
        if samples is None:
            return isinstance(node, list)
        return any(np.shape(item)[:1] != samples for item in node) or (len(node),) == samples

    def convert(leaf: Any) -> np.ndarray | Rows:
        try:
            return leaf if isinstance(leaf, Rows) else np.asanyarray(leaf)
        except ValueError as error:
            raise ValueError(
                "The samples differ in shape. Give images one size, and multi-label targets as "
                "rows of 0 and 1."
            ) from error

    return jax.tree.map(convert, tree, is_leaf=lists_samples)
