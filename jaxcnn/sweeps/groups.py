"""Sorting the trials of a sweep into groups that share compiled programs."""

import numbers
from collections.abc import Hashable, Iterator
from typing import Any

from jaxcnn.core.shapes import abstract
from jaxcnn.sweeps.building import Build
from jaxcnn.sweeps.space import hashable, partition, without_seed
from jaxcnn.sweeps.tracing import first_untraceable
from jaxcnn.training.batches import Batch, Batches
from jaxcnn.training.trial import Group, Trial


def form_groups(
    build: Build, trials: list[Trial], static: list[str], size: int | None
) -> list[Group]:
    """A setting with a float among its values is traced, unless that would change a trial."""
    settings = [item for trial in trials for item in without_seed(trial.run.config).items()]
    names = {name for trial in trials for name in trial.run.config} - {"seed"}
    if unknown := set(static) - names:
        raise ValueError(f"static names {sorted(unknown)}, but the settings are {sorted(names)}.")
    floats = {name for name, value in settings if isinstance(value, float)} - set(static)

    groups = []
    for same_data in partition(trials, lambda t: (id(t.options.data), id(t.options.validation))):
        longest = max(same_data, key=lambda trial: trial.options.epochs)
        all_train, all_validation = longest.options.open_data(len(same_data))
        for same_batches in partition(same_data, _batching):
            batch_size = same_batches[0].options.batch_size
            train = all_train.rebatched(batch_size)
            validation = all_validation and all_validation.rebatched(batch_size)
            for members, traced in _sharing(build, same_batches, floats, abstract(train.example)):
                groups.append(_group(build, members, traced, train, validation, size))
    return groups


def _batching(trial: Trial) -> Hashable:
    options = trial.options
    return options.batch_size, options.steps_per_epoch, hashable(options.devices), options.memory


def _sharing(
    build: Build, trials: list[Trial], floats: set[str], batch: Batch
) -> Iterator[tuple[list[Trial], list[str]]]:
    """Lists of trials that can share programs, each with the names of the settings to trace."""

    def fixed_settings(trial: Trial) -> Hashable:
        return frozenset(
            (name, "traced" if name in floats and _is_number(value) else hashable(value))
            for name, value in without_seed(trial.run.config).items()
        )

    for alike in partition(trials, fixed_settings):
        traced = [
            name
            for name in sorted(floats)
            if len({hashable(trial.run.config.get(name)) for trial in alike}) > 1
        ]
        configurations = partition(alike, lambda trial: hashable(without_seed(trial.run.config)))
        one_of_each = [seeds[0] for seeds in configurations]
        failed = first_untraceable(build, one_of_each, traced, batch) if traced else None
        if failed is None:
            yield alike, traced
            continue
        at_fault = [name for name in traced if first_untraceable(build, [failed], [name], batch)]
        yield from _sharing(build, alike, floats - set(at_fault or traced), batch)


def _group(
    build: Build,
    trials: list[Trial],
    traced: list[str],
    train: Batches,
    validation: Batches | None,
    size: int | None,
) -> Group:
    group = Group(trials, train, validation, traced, size=size)
    if traced:
        settings = without_seed(trials[0].run.config)
        group.build = lambda values: build.trainer(settings | values)
    return group


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
