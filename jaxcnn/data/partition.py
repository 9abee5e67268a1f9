"""Choosing which samples to hold out: a share of them, or each fold in turn."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxcnn import extras
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.data.columns import as_codes, as_list
from jaxcnn.data.strata import are_label_rows, binned, members_of, strata_of

#: A class is rare if its share comes to less than one sample. Up to this many are rounded up.
#: More look like the tail of a count or a price, and rounding them all up would bias the split.
_MOST_RARE_CLASSES = 2
#: Random choices of groups, of which the one nearest to the share is held out.
_ATTEMPTS = 32
#: How much more the share of all samples counts, in that choice, than those of the classes.
_WEIGHT_OF_TOTAL = 4


def hold_out(
    targets: PyTree, total: int, share: float, seed: int, groups: Any, stratify: Any
) -> np.ndarray:
    """A mask over `share` of `total` samples, to which each stratum gives its share, rounded."""
    if not (isinstance(share, float | np.floating) and 0 < share < 1):
        raise ValueError(f"share must be a number between 0 and 1, but got {share!r}.")
    if total < 2:
        raise ValueError(f"A split needs two samples or more, but got {total}.")
    require_int("seed", seed, least=0)
    strata, rng = _strata(targets, total, stratify), np.random.default_rng(seed)
    if groups is not None:
        return _hold_out_groups(binned(strata, 2), _groups(groups, total, 2), share, rng)
    count, held = min(max(1, round(share * total)), total - 1), np.zeros(total, bool)
    if (share * np.bincount(strata) < 1).sum() <= _MOST_RARE_CLASSES:
        held[_by_largest_remainder(strata, share, rng)[:count]] = True
    else:
        held[_systematic_sample(strata, count, rng)] = True
    return held


def fold_numbers(
    targets: PyTree, total: int, k: int, seed: int, groups: Any, stratify: Any
) -> np.ndarray:
    """For each of `total` samples, the fold that holds it out."""
    if not (isinstance(k, int | np.integer) and 2 <= k <= total):
        raise ValueError(f"k must be an integer from 2 to the {total} samples, but got {k!r}.")
    require_int("seed", seed, least=0)
    splitters = extras.require("sklearn.model_selection", "data")
    strata, rng = binned(_strata(targets, total, stratify), k), np.random.default_rng(seed)
    if groups is None:
        splitter = splitters.StratifiedKFold(k, shuffle=True, random_state=rng.integers(2**32))
    else:
        # Its own shuffle spoils the stratification before scikit-learn 1.8.
        splitter, groups = splitters.StratifiedGroupKFold(k), _groups(groups, total, k)
        groups = rng.permutation(groups.max() + 1)[groups]
    numbers = np.empty(total, int)
    with warnings.catch_warnings():
        # A class of fewer than k samples is still spread over as many folds as it can be.
        warnings.filterwarnings("ignore", "The least populated class")
        for number, (_, held) in enumerate(splitter.split(strata, strata, groups)):
            numbers[held] = number
    return numbers


def _strata(targets: PyTree, total: int, stratify: Any) -> np.ndarray:
    if stratify is None or isinstance(stratify, bool | np.bool_):
        by_targets = (stratify is None or stratify) and jax.tree.leaves(targets)
        return strata_of(targets) if by_targets else np.zeros(total, int)
    values = as_list("stratify", stratify)
    codes, table = as_codes("stratify", values, total), np.array(values, object)
    return strata_of(table.astype(bool)) if are_label_rows(table) else codes


def _groups(groups: Any, total: int, least: int) -> np.ndarray:
    codes = as_codes("groups", groups, total)
    if codes.max() + 1 < least:
        raise ValueError(f"{least} parts need {least} groups or more, but got {codes.max() + 1}.")
    return codes


def _hold_out_groups(
    strata: np.ndarray, groups: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """A mask over whole groups. scikit-learn's splitter counts groups, and does not stratify."""
    class_sizes, group_sizes = np.bincount(strata), np.bincount(groups)
    # A group counts under its rarest class, which is assigned last.
    kinds, commonest_first = np.empty_like(group_sizes), np.argsort(-class_sizes[strata])
    kinds[groups[commonest_first]] = strata[commonest_first]
    kind_sizes = np.bincount(kinds)
    kind_starts = kind_sizes.cumsum() - kind_sizes

    def draw() -> np.ndarray:
        """The first groups of a random order in which each kind is evenly spread."""
        ranks = np.argsort(np.lexsort((rng.random(len(kinds)), kinds))) - kind_starts[kinds]
        order = np.argsort((ranks + rng.random(len(kinds))) / kind_sizes[kinds])
        count = 1 + abs(group_sizes[order].cumsum()[:-1] - share * len(groups)).argmin()
        return np.isin(groups, order[:count])

    def error(held: np.ndarray) -> float:
        shares = np.bincount(strata, held) / class_sizes
        on_one_side = (shares == 0) | (shares == 1)
        in_classes = (abs(shares - share) + on_one_side).mean()
        return _WEIGHT_OF_TOTAL * abs(held.mean() - share) + in_classes

    return min((draw() for _ in range(_ATTEMPTS)), key=error)


def _by_largest_remainder(strata: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """The samples in the order to hold them out, which puts each class on both sides if it can."""
    surplus = np.empty(len(strata))
    for members in members_of(strata):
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
