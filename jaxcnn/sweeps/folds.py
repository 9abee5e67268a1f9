"""Folds of unequal size, made to share their compiled programs."""

import functools

from jaxcnn.sweeps.space import hashable, partition, without_repeats
from jaxcnn.training.batches import Arrays
from jaxcnn.training.trial import Group


def pad_folds(groups: list[Group]) -> None:
    """Give each fold's arrays the shapes of the largest fold's. No padding is trained on or scored.

    Data that other settings choose, as in a learning curve, may differ too much in size for that.
    """

    def configuration(group: Group) -> frozenset:
        return frozenset(hashable(without_repeats(trial.run.config)) for trial in group.trials)

    # Groups that shared their arrays must go on doing so, or each would hold a padded copy.
    shaped_like = functools.cache(Arrays.shaped_like)
    for folds in partition(groups, configuration):
        for role in ("train", "validation"):
            arrays = {group: getattr(group, role) for group in folds}
            arrays = {g: a for g, a in arrays.items() if isinstance(a, Arrays) and a.resident}
            largest = max(arrays.values(), key=lambda a: a.samples, default=None)
            for group, own in arrays.items():
                setattr(group, role, shaped_like(own, largest))
