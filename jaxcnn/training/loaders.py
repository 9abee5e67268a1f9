"""What loaders can be told and asked besides their batches: the epoch, and their classes."""

import copy
import importlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

# Where a PyTorch `DataLoader` keeps the objects that shuffle for it.
_LOADER_PARTS = ("sampler", "batch_sampler", "dataset")
_BATCHES_TO_COMPARE = 4


def at_epoch(source: Iterable[Any], epoch: int) -> Iterable[Any]:
    """`source`, set to give the order and the augmentations of `epoch`, counted from 0."""
    for part in epoch_setters(source):
        part.set_epoch(epoch)
    if epoch and _is_from_grain(source, "MapDataset", "IterDataset"):
        return _grain_at_epoch(source, epoch)
    return source


def epoch_setters(source: Any) -> list[Any]:
    """`source` if it has `set_epoch`, and else those of its samplers and data sets that do."""
    if hasattr(source, "set_epoch"):
        return [source]
    found: dict[int, Any] = {}
    for name in _LOADER_PARTS:
        part = getattr(source, name, source)
        if part is not source:
            found |= {id(setter): setter for setter in epoch_setters(part)}
    return list(found.values())


def require_new_epochs(source: Any) -> None:
    """Refuse a loader that is known to repeat itself, and that cannot be told the epoch."""
    if _is_from_grain(source, "DataLoader"):
        raise ValueError(
            "A grain.DataLoader gives the same order and augmentations in every epoch. Pass a "
            "pipeline such as grain.MapDataset.source(...).shuffle(seed).batch(size), or give the "
            "loader's sampler num_epochs and train with epochs=1."
        )
    if _shuffles_in_windows(source) and _begins_alike(source, _grain_at_epoch(source, 1)):
        raise ValueError(
            "This Grain pipeline shuffles its windows alike in every epoch. Shuffle a MapDataset "
            "before them, or put .repeat() before them and pass steps_per_epoch."
        )


def require_same_classes(data: Any, validation: Any) -> None:
    """Refuse streams, or arrays of labels, in which one number names two classes."""
    first, second = _class_names(data), _class_names(validation)
    if first is None or second is None:
        return
    # A list that only lacks the other's last classes still gives each number the same meaning.
    for number, (name, other) in enumerate(zip(first, second, strict=False)):
        if name != other:
            raise ValueError(
                f"Class {number} is {name!r} in the data, but {other!r} in the validation data. "
                f"Number both alike, as in image_folder(..., classes=train.classes)."
            )


def _class_names(source: Any) -> list[Any] | None:
    """The `classes` of `source`, or of the data set behind a PyTorch loader or subset."""
    if source is None:
        return None
    classes = getattr(source, "classes", None)
    if isinstance(classes, list | tuple | np.ndarray):
        return list(classes)
    return _class_names(getattr(source, "dataset", None))


def _is_from_grain(source: Any, *class_names: str) -> bool:
    grain = sys.modules.get("grain")
    return grain is not None and isinstance(source, tuple(getattr(grain, n) for n in class_names))


def _shuffles_in_windows(pipeline: Any) -> bool:
    """Whether a Grain pipeline has the one shuffle that cannot be moved on to another epoch."""
    if not _is_from_grain(pipeline, "IterDataset"):
        return False
    shuffle = importlib.import_module("grain.experimental").WindowShuffleIterDataset
    return isinstance(pipeline, shuffle) or any(map(_shuffles_in_windows, pipeline.parents))


def _begins_alike(first: Iterable[Any], second: Iterable[Any]) -> bool:
    starts = (list(itertools.islice(one, _BATCHES_TO_COMPARE)) for one in (first, second))
    return all(map(np.array_equal, *map(jax.tree.leaves, starts)))


def _grain_at_epoch(pipeline: Any, epoch: int) -> Any:
    """A copy of `pipeline` that reads each `MapDataset`'s later epoch, for which Grain reseeds."""
    later = {}
    for dataset in _last_map_datasets(pipeline):
        size = len(dataset)
        has_epochs = 0 < size < sys.maxsize
        later[id(dataset)] = dataset.repeat(epoch + 1)[epoch * size :] if has_epochs else dataset
    if not later:
        return pipeline
    # `deepcopy` puts what its memo holds in the place of the originals, so no data is copied.
    return copy.deepcopy(pipeline, later)


def _last_map_datasets(pipeline: Any) -> Iterator[Any]:
    if _is_from_grain(pipeline, "MapDataset"):
        yield pipeline
    else:
        for parent in pipeline.parents:
            yield from _last_map_datasets(parent)
