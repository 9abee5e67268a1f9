"""Users' data as batches: arrays in memory, memory-mapped arrays, and streams of batches.

For training, all three become blocks: a pool of samples, and the indices of each step's batch in
it. One compiled loop therefore serves them all.
"""

import copy
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.training.arrays import (
    CHUNK_BYTES,
    aligned_empty,
    as_arrays,
    chunks,
    convert,
    count_bytes,
    count_samples,
    how_many_fit,
    is_list_of_numbers,
    is_on_disk,
    take_rows,
    working_dtype,
)
from jaxcnn.training.devices import Devices
from jaxcnn.training.loaders import at_epoch, epoch_setters, require_same_classes

#: On a CPU, arrays up to this size stay on the device for a whole run.
RESIDENT_BYTES = 2**30
#: Other data is sent in blocks of about this size.
BLOCK_BYTES = 2**24
# Nothing hides the reading of an epoch's first block, so it is a small part of the whole.
_BLOCKS_PER_EPOCH, _LEAST_STEPS_PER_BLOCK = 16, 4
#: A stream's block may go before it is full, once it has taken this long to read.
_SECONDS_PER_BLOCK = 0.04
_MAX_STEPS_PER_BLOCK, _STEPS_ACROSS_PROCESSES = 64, 8

Batch = tuple[PyTree, PyTree]
#: Raises if something is wrong with some samples. It is also told the number of the first.
Check = Callable[[Batch, int], None]


class Block(NamedTuple):
    pool: Batch
    #: Indices into the pool: `(runs, room for steps, batch size)`.
    order: np.ndarray
    steps: int
    #: If each process read its own share: how many samples of a batch each has.
    shares: tuple[int, ...] = ()

    def split(self, steps: int) -> "tuple[Block, Block | None]":
        """The first `steps`, and the rest if there are any."""
        rest = self._replace(order=np.roll(self.order, -steps, axis=1), steps=self.steps - steps)
        return self._replace(steps=steps), rest if rest.steps else None


class Arrays:
    """Arrays with one row per sample, which are shuffled and batched here."""

    is_share = False

    def __init__(self, data: Batch, batch_size: int) -> None:
        #: As stored. Rows are converted when they are taken.
        self.data = as_arrays(data)
        self.samples = count_samples(self.data)
        self.padded_samples = self.samples
        self._dtypes = jax.tree.map(working_dtype, self.data)
        self._sample_bytes = count_bytes(self._take(slice(1)))
        self.nbytes = self.samples * self._sample_bytes
        self.is_on_disk = any(map(is_on_disk, jax.tree.leaves(self.data)))
        #: Whether they stay on the devices for a whole run.
        self.resident = not self.is_on_disk and self.nbytes <= RESIDENT_BYTES
        self._set_batch_size(batch_size)

    @property
    def extent(self) -> str:
        return str(self.samples)

    def rebatched(self, batch_size: int) -> "Arrays":
        other = copy.copy(self)
        other._set_batch_size(batch_size)
        return other

    def shaped_like(self, larger: "Arrays") -> "Arrays":
        """The same batches, padded so that the programs compiled for `larger` serve them too."""
        other = copy.copy(self)
        other.padded_samples = larger.samples
        other.padded_batch_size = larger.batch_size
        vars(other).pop("_whole", None)
        return other

    def check(self, check: Check) -> None:
        """Run `check` on all the data now."""
        size = self.batch_size * how_many_fit(self.batch_size * self._sample_bytes, CHUNK_BYTES)
        for start in range(0, self.samples, size):
            check(self._take(slice(start, start + size)), start)

    def digest(self) -> str:
        """A SHA-256 of the values that the model gets, however they are stored."""
        digest = hashlib.sha256()
        for array, dtype in zip(*map(jax.tree.leaves, (self.data, self._dtypes)), strict=True):
            digest.update(f"{dtype.name} {array.shape}".encode())
            for chunk in chunks(array):
                digest.update(convert(chunk, dtype).tobytes())
        return digest.hexdigest()

    def blocks(self, epoch: int, seeds: list[list[int]]) -> Iterator[Block]:
        """An epoch for runs that each shuffle by their own seed."""
        size, steps = self.batch_size, self.samples // self.batch_size
        generators = [np.random.default_rng([*seed, epoch]) for seed in seeds]
        shuffles = np.stack([generator.permutation(self.samples) for generator in generators])
        order = shuffles[:, : steps * size].reshape(-1, steps, size).astype(np.int32)
        if self.resident:
            unused = self.padded_samples // size - steps
            yield Block(self._whole, np.pad(order, ((0, 0), (0, unused), (0, 0))), steps)
            return
        most = max(_LEAST_STEPS_PER_BLOCK, steps // _BLOCKS_PER_EPOCH)
        room = min(steps, most, how_many_fit(len(seeds) * size * self._sample_bytes, BLOCK_BYTES))
        for start in range(0, steps, room):
            rows = order.take(range(start, start + room), axis=1, mode="clip")
            local = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
            yield Block(self._take(rows.ravel()), local, min(room, steps - start))

    def batches(self) -> Iterator[tuple[Batch, int]]:
        """Every sample once, in order: batches of one shape, with their counts of real ones."""
        for start in range(0, self.samples, self.batch_size):
            batch = self._take(slice(start, start + self.batch_size))
            yield _padded(batch, self.padded_batch_size)

    @functools.cached_property
    def _whole(self) -> Batch:
        return _padded(self._take(slice(None)), self.padded_samples)[0]

    def _set_batch_size(self, batch_size: int) -> None:
        self.batch_size = min(require_int("batch_size", batch_size), self.samples)
        self.padded_batch_size = self.batch_size
        self.steps: int | None = self.samples // self.batch_size
        self.example = self._take(slice(self.batch_size))

    def _take(self, rows: slice | np.ndarray) -> Batch:
        return jax.tree.map(
            lambda leaf, dtype: convert(take_rows(leaf, rows), dtype), self.data, self._dtypes
        )


class Stream:
    """Any iterable of batches, taken as they come. It is told the epoch, if it can be.

    Args:
        source: The iterable.
        split: Makes `(inputs, targets)` of what it gives.
        requested: The `batch_size` that the caller gave, which a stream does not follow.
        read_once: Whether nothing reads `source` but one pass of this stream. That pass may then
            go on from the first batch, which is read now. Else each pass starts `source` anew,
            since a loader may have only one iterator for all who read it.
    """

    resident = False

    def __init__(
        self, source: Iterable[Any], split: Callable[[Any], Batch], requested: int, read_once: bool
    ) -> None:
        self.source, self._split, self._requested = source, split, requested
        self._checks: list[Check] = []
        #: The devices of the processes that read it, if there are several.
        self.readers: Devices | None = None
        #: Whether each of those reads other samples.
        self.is_share = False
        #: Says whether the devices have work, while an epoch reads it.
        self.devices_are_busy: Callable[[], bool] | None = None
        self.steps = _length(source)
        self.extent = f"a stream of {self.steps or 'uncounted'} batches"
        opened = iter(source)
        first = list(itertools.islice(opened, 1))
        if not first:
            raise ValueError("The data is empty: it gave no batches.")
        self.example = self._converted(first[0])
        self.batch_size = count_samples(self.example)
        goes_on = read_once or isinstance(source, Iterator)
        self._opened = itertools.chain(first, opened) if goes_on else None

    def rebatched(self, batch_size: int) -> "Stream":
        if batch_size != self._requested:
            raise ValueError("A stream keeps its own batches, so batch_size cannot be swept.")
        return self

    def check(self, check: Check) -> None:
        """Run `check` on the first batch now, and on each batch as it comes."""
        check(self.example, 0)
        if check not in self._checks:
            self._checks.append(check)

    def blocks(self, epoch: int, seeds: list[list[int]]) -> Iterator[Block]:
        if (epoch or epoch_setters(self.source)) and not isinstance(self.source, Iterator):
            self._opened = None  # It was opened before it knew the epoch.
        batches = self._read(at_epoch(self.source, epoch))
        began, last_steps = time.perf_counter(), 0
        for _, alike in itertools.groupby(batches, _shapes_and_dtypes):
            for first in alike:
                most = _STEPS_ACROSS_PROCESSES if self.readers else _MAX_STEPS_PER_BLOCK
                room = min(how_many_fit(count_bytes(first), BLOCK_BYTES), most)
                taken = []
                for batch in itertools.chain([first], itertools.islice(alike, room - 1)):
                    taken.append(batch)
                    if self._is_due(time.perf_counter() - began, len(taken) >= last_steps):
                        break
                yield _as_block(taken, room, len(seeds))
                began, last_steps = time.perf_counter(), len(taken)

    def batches(self) -> Iterator[tuple[Batch, int]]:
        return (_padded(batch, self.batch_size) for batch in self._read(self.source))

    def peek(self, count: int) -> Iterator[Batch]:
        """Up to `count` of the first batches, all of which the next pass still gives."""
        batches = map(self._converted, itertools.islice(self._opened or self.source, count))
        if self._opened is None:
            return batches
        taken = list(batches)
        self._opened = itertools.chain(taken, self._opened)
        return iter(taken)

    def _is_due(self, seconds: float, is_as_long_as_the_last: bool) -> bool:
        """Whether to send a block that is not full. A shorter one would only wait for the last."""
        # Processes must cut their blocks alike, and their clocks would disagree.
        if self.readers or seconds < _SECONDS_PER_BLOCK:
            return False
        return is_as_long_as_the_last or not (self.devices_are_busy and self.devices_are_busy())

    def _read(self, source: Iterable[Any]) -> Iterator[Batch]:
        opened, self._opened = self._opened or iter(source), None
        number = 0
        for number, raw in enumerate(opened, start=1):
            try:
                batch = self._converted(raw)
                for check in self._checks:
                    check(batch, 0)
            except ValueError as error:
                raise ValueError(f"In batch {number} of the stream: {error}") from error
            yield batch
        if not number:
            raise ValueError("The data was empty when iterated again. It must restart each epoch.")

    def _converted(self, raw: Any) -> Batch:
        # A copy, since a loader may refill its buffers while the device still reads them.
        arrays = jax.tree.map(np.asarray, as_arrays(self._split(raw)))
        return jax.tree.map(lambda leaf: convert(leaf, working_dtype(leaf), copy=True), arrays)


Batches = Arrays | Stream


def open_batches(data: Any, batch_size: int, *, read_once: bool = True) -> Batches:
    """Batches of `(inputs, targets)`: from one pair of arrays, or an iterable of such batches."""
    if _is_pair_of_arrays(data):
        return Arrays(_as_pair(data), batch_size)
    data = _as_stream(data, batch_size)
    if hasattr(data, "shape") or isinstance(data, Mapping | str) or not _is_iterable(data):
        raise TypeError(
            f"The data must be a tuple (inputs, targets), such as jc.data.digits().train, or an "
            f"iterable of such batches, but got a {type(data).__name__}."
        )
    return Stream(data, _as_pair, batch_size, read_once)


def open_training_data(
    data: Any, validation: Any, batch_size: int, passes: int
) -> tuple[Batches, Batches | None]:
    """The batches of `data` and of `validation`, if given. Each will be read `passes` times."""
    for source in (data, validation):
        if isinstance(source, Iterator) and (passes > 1 or data is validation):
            raise ValueError(
                "The data is a generator or an iterator, which would be empty in the second epoch "
                "or trial, or in validation. Pass something that can be iterated again, such as a "
                "list."
            )
    require_same_classes(*map(_labels_or_stream, (data, validation)))
    two_streams = not (validation is None or any(map(_is_pair_of_arrays, (data, validation))))
    read_once = passes == 1 and not two_streams
    train = open_batches(data, batch_size, read_once=read_once)
    if validation is None:
        return train, None
    return train, open_batches(validation, batch_size, read_once=read_once)


def open_inputs(inputs: Any, batch_size: int) -> Batches:
    """Batches of inputs alone. A stream's targets, if it has them, are dropped."""
    inputs = _as_stream(inputs, batch_size)
    is_tree = isinstance(inputs, tuple | Mapping) or is_list_of_numbers(inputs)
    if hasattr(inputs, "shape") or is_tree or not _is_iterable(inputs):
        return Arrays((inputs, None), batch_size)
    if isinstance(inputs, list) and all(hasattr(item, "shape") for item in inputs):
        raise TypeError(
            "A list of arrays could be samples or batches. Join them with np.stack or "
            "np.concatenate, or pass batches as iter(batches)."
        )

    def split(batch: Any) -> Batch:
        if isinstance(batch, Mapping) and "image" in batch:
            return batch["image"], None
        has_targets = isinstance(batch, tuple | list) and not is_list_of_numbers(batch)
        return batch[0] if has_targets else batch, None

    # Outputs come without their labels, so they are of use only in a known order.
    inputs = inputs.unshuffled() if hasattr(inputs, "unshuffled") else inputs
    return Stream(inputs, split, batch_size, read_once=True)


def padded_to_multiple(
    batches: Iterable[tuple[Batch, int]], multiple: int
) -> Iterator[tuple[Batch, int]]:
    """What `batches()` gives, filled up so that `multiple` devices can share each batch."""
    for batch, real in batches:
        yield _padded(batch, ceil_div(count_samples(batch), multiple) * multiple)[0], real


def _as_block(batches: list[Batch], room: int, runs: int) -> Block:
    """It has `room` steps however few batches there are, so that all share one program."""

    def join(*parts: np.ndarray) -> np.ndarray:
        size, *shape = parts[0].shape
        pool = aligned_empty((room * size, *shape), parts[0].dtype)
        np.concatenate(parts, out=pool[: len(parts) * size])
        return pool

    pool = batches[0] if room == 1 else jax.tree.map(join, *batches)
    order = np.arange(count_samples(pool), dtype=np.int32).reshape(1, room, -1)
    return Block(pool, order.repeat(runs, 0), len(batches))


def _as_stream(data: Any, batch_size: int) -> Any:
    """Picture files, such as `image_folder` gives, stand for their stream."""
    is_files = hasattr(data, "stream") and not _is_iterable(data)
    return data.stream(batch_size) if is_files else data


def _is_pair_of_arrays(data: Any) -> bool:
    if isinstance(data, list) and data:
        return hasattr(data[0], "shape") or (len(data) == 2 and is_list_of_numbers(data))
    return isinstance(data, tuple)


def _labels_or_stream(data: Any) -> Any:
    return _as_pair(data)[1] if _is_pair_of_arrays(data) else data


def _as_pair(data: Any) -> Batch:
    if isinstance(data, Mapping) and {"image", "label"} <= set(data):
        return data["image"], data["label"]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(f"Expected a pair (inputs, targets), but got {describe(data):.200}.")
    return data[0], data[1]


def _padded(batch: Batch, size: int) -> tuple[Batch, int]:
    """A short batch filled up with repeats, so that it needs no program of its own."""
    real = count_samples(batch)
    if real >= size:
        return batch, real
    return jax.tree.map(lambda leaf: leaf[np.arange(size) % real], batch), real


def _shapes_and_dtypes(batch: Batch) -> PyTree:
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), batch)


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _length(source: Any) -> int | None:
    # A DataLoader over an iterable data set has `__len__`, but raises from it.
    try:
        return len(source) or None
    except TypeError:
        return None
