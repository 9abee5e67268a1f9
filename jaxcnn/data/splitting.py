"""Holding out a share of a data set."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.data.rows import Rows

Pair = tuple[PyTree, PyTree]

#: A class is rare if its share comes to less than one sample. Up to this many are rounded up.
#: More look like the tail of a count or a price, and rounding them all up would bias the split.
_MOST_RARE_CLASSES = 2
_BLOCK_VALUES = 2**20


def split(data: Pair, share: float, *, seed: int = 0) -> tuple[Pair, Pair]:
    """`(rest, held out)`, where `share` of the samples, to the nearest one, are held out.

    Inputs and targets are arrays, or tuples and dicts of them. Each class, or each value of a
    regression target, gives its own share; multi-label rows count as their rarest label.
    Memory-mapped images and masks stay on the disk.

    Example:
        >>> train, validation = jc.data.split((np.zeros((10, 4)), np.arange(10) % 2), 0.2)
        >>> validation[1].tolist()
        [0, 1]
    """
    pair = _as_arrays(data)
    held = hold_out(_strata(pair[1]), share, seed)

    def take(mask: np.ndarray) -> Pair:
        return jax.tree.map(lambda leaf: _rows(leaf, np.flatnonzero(mask)), pair)

    return take(~held), take(held)


def hold_out(strata: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask over `share` of the samples, to which each stratum gives its share, rounded."""
    if not (isinstance(share, float | np.floating) and 0 < share < 1):
        raise ValueError(f"share must be a number between 0 and 1, but got {share!r}.")
    if len(strata) < 2:
        raise ValueError(f"A split needs two samples or more, but got {len(strata)}.")
    count = min(max(1, round(share * len(strata))), len(strata) - 1)
    _, strata, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    rng, held = np.random.default_rng(seed), np.zeros(len(strata), bool)
    if (share * sizes < 1).sum() <= _MOST_RARE_CLASSES:
        held[_by_largest_remainder(strata, sizes, share, rng)[:count]] = True
    else:
        held[_systematic_sample(strata, count, rng)] = True
    return held


def _by_largest_remainder(
    strata: np.ndarray, sizes: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """The samples in the order to hold them out, which puts each class on both sides if it can."""
    surplus = np.empty(len(strata))
    for members in np.split(np.argsort(strata, kind="stable"), sizes.cumsum()[:-1]):
        shuffled = rng.permutation(members)
        surplus[shuffled] = np.arange(len(members)) - share * len(members)
        surplus[shuffled[0]] = -np.inf
        surplus[shuffled[-1]] = np.inf
    return np.lexsort((rng.random(len(strata)), surplus))


def _systematic_sample(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Evenly spaced samples of the shuffled strata, end to end. All have the same chance."""
    total = len(strata)
    order = np.lexsort((rng.random(total), rng.permutation(total)[strata]))
    return order[(np.arange(count) * total + rng.integers(total)) // count]


def _strata(targets: PyTree) -> np.ndarray:
    """A number for each sample's kind of target. Of several targets, the coarsest decides."""
    candidates = [_strata_of_array(leaf) for leaf in jax.tree.leaves(targets)]
    return min(candidates, key=lambda strata: strata.max() or np.inf)


def _strata_of_array(targets: np.ndarray | Rows) -> np.ndarray:
    if targets.size == len(targets):
        values = np.asarray(targets).ravel()
    elif targets.ndim == 2 and all(np.isin(block, (0, 1)).all() for block in _blocks(targets)):
        values = _rarest_labels(targets)
    else:
        values = np.zeros(len(targets))
    return np.unique(values, return_inverse=True)[1]


def _rarest_labels(targets: np.ndarray | Rows) -> np.ndarray:
    """For rows of 0 and 1, the rarest label that each has, or -1 if it has none."""
    counts = sum(np.count_nonzero(block, axis=0) for block in _blocks(targets))
    rarest = [
        np.where(block.any(1), np.where(block, counts, np.inf).argmin(1), -1)
        for block in _blocks(targets)
    ]
    return np.concatenate(rarest)


def _blocks(targets: np.ndarray | Rows) -> Iterator[np.ndarray]:
    step = max(1, _BLOCK_VALUES // targets.shape[1])
    return (targets[start : start + step] for start in range(0, len(targets), step))


def _rows(array: np.ndarray | Rows, indices: np.ndarray) -> np.ndarray | Rows:
    # One number a sample takes no more memory than the indices would.
    if isinstance(array, np.memmap | Rows) and array.size > len(array):
        return Rows(array, indices)
    return array[indices]


def _as_arrays(data: Any) -> Pair:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(f"Expected a pair (inputs, targets), but got a {type(data).__name__}.")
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
