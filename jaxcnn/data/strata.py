"""Samples sorted into kinds, by their targets, so that each kind can be given its share."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxcnn.core.shapes import PyTree
from jaxcnn.data.rows import Rows

_BLOCK_VALUES = 2**20
_MOST_BINS = 10


def strata_of(targets: PyTree) -> np.ndarray:
    """A number for each sample's kind of target. Of several targets, the coarsest decides."""
    candidates = [_strata_of_array(leaf) for leaf in jax.tree.leaves(targets)]
    return min(candidates, key=lambda strata: strata.max() or np.inf)


def binned(strata: np.ndarray, least: int) -> np.ndarray:
    """`strata` or, if most samples are in ones of under `least`, as measurements are, quantiles."""
    sizes = np.bincount(strata)
    if 2 * sizes[sizes >= least].sum() >= len(strata):
        return strata
    bins = max(1, min(_MOST_BINS, len(strata) // least))
    ranks = np.argsort(np.argsort(strata, kind="stable"))
    return ranks * bins // len(strata)


def members_of(strata: np.ndarray) -> list[np.ndarray]:
    """The samples of each stratum."""
    return np.split(np.argsort(strata, kind="stable"), np.bincount(strata).cumsum()[:-1])


def are_label_rows(targets: np.ndarray | Rows) -> bool:
    return targets.ndim == 2 and all(np.isin(block, (0, 1)).all() for block in _blocks(targets))


def _strata_of_array(targets: np.ndarray | Rows) -> np.ndarray:
    if targets.size == len(targets):
        values = np.asarray(targets).ravel()
    elif are_label_rows(targets):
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
