"""Users' data as batches: arrays in memory, memory-mapped arrays, and streams of batches.

For training, all three become blocks: a pool of samples in their stored dtype, and the indices of
each step's batch in it. One compiled loop therefore serves them all.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.training.step import Batch

#: Arrays up to this size stay on the device for a whole run.
RESIDENT_BYTES = 2**30
#: Other data is sent in blocks of about this size.
BLOCK_BYTES = 2**24
_MOST_BATCHES_A_BLOCK = 64

Check = Callable[[Batch], None]


class Block(NamedTuple):
    pool: Batch
    #: Indices into the pool: `(runs, room for steps, batch size)`.
    order: np.ndarray
    steps: int


class Arrays:
    """Arrays with one row per sample, which are shuffled and batched here."""

    def __init__(self, data: Batch, batch_size: int) -> None:
        self.data = _as_arrays(data)
        self.batch_size = min(require_int("batch_size", batch_size), count(self.data))
        self.steps: int | None = count(self.data) // self.batch_size
        self.example = _take(self.data, slice(self.batch_size))
        mapped = any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(self.data))
        self.resident = not mapped and _bytes(self.data) <= RESIDENT_BYTES

    @property
    def extent(self) -> str:
        return str(count(self.data))

    def rebatched(self, batch_size: int) -> "Arrays":
        return Arrays(self.data, batch_size)

    def check(self, check: Check) -> None:
        """Run `check` on all the data now."""
        check(self.data)

    def blocks(self, epoch: int, seeds: list[list[int]]) -> Iterator[Block]:
        """An epoch for runs that each shuffle by their own seed."""
        size, batch = count(self.data), self.batch_size
        steps = size // batch
        shuffles = [np.random.default_rng([*seed, epoch]).permutation(size) for seed in seeds]
        order = np.stack(shuffles)[:, : steps * batch].reshape(-1, steps, batch).astype(np.int32)
        if self.resident:
            yield Block(self.data, order, steps)
            return
        room = min(steps, _room(self.example, len(seeds)))
        for start in range(0, steps, room):
            rows = order.take(range(start, start + room), axis=1, mode="clip")
            local = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
            yield Block(_take(self.data, rows.ravel()), local, min(room, steps - start))

    def batches(self) -> Iterator[tuple[Batch, int]]:
        """Every sample once, in order: batches of one shape, with their counts of real ones."""
        for start in range(0, count(self.data), self.batch_size):
            yield _padded(_take(self.data, slice(start, start + self.batch_size)), self.batch_size)


class Stream:
    """Any iterable of batches, taken as they come. Its `set_epoch`, if it has one, is called."""

    resident = False

    def __init__(
        self, source: Iterable[Any], split: Callable[[Any], Batch], passes: int, requested: int
    ) -> None:
        if passes > 1 and isinstance(source, Iterator):
            raise ValueError(
                "The data is a generator or an iterator, which would be empty in the second epoch "
                "or trial. Pass something that can be iterated again, such as a list."
            )
        self.source, self.split, self.requested = source, split, requested
        self.checks: list[Check] = []
        self.steps = len(source) if _has_length(source) else None  # type: ignore[arg-type]
        self.extent = f"a stream of {self.steps or 'uncounted'} batches"
        opened = iter(source)
        first = list(itertools.islice(opened, 1))
        if not first:
            raise ValueError("The data is empty: it gave no batches.")
        self.example = jax.tree.map(np.array, _as_arrays(split(first[0])))
        self.batch_size = count(self.example)
        self._opened: Iterator[Any] | None = itertools.chain(first, opened)

    def rebatched(self, batch_size: int) -> "Stream":
        if batch_size != self.requested:
            raise ValueError("A stream keeps its own batches, so batch_size cannot be swept.")
        return self

    def check(self, check: Check) -> None:
        """Run `check` on the first batch now, and on each batch as it comes."""
        check(self.example)
        self.checks.append(check)

    def blocks(self, epoch: int, seeds: list[list[int]]) -> Iterator[Block]:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)
            self._opened = None
        for _, alike in itertools.groupby(self._read(), describe):
            for first in alike:
                room = min(_room(first, 1), _MOST_BATCHES_A_BLOCK)
                batches = [first, *itertools.islice(alike, room - 1)]  # noqa: B031
                # Every block has the same shape, so that all share one program.
                filled = batches + [first] * (room - len(batches))
                pool = jax.tree.map(lambda *parts: np.concatenate(parts), *filled)
                order = np.arange(count(pool), dtype=np.int32).reshape(1, room, -1)
                yield Block(pool, order.repeat(len(seeds), 0), len(batches))

    def batches(self) -> Iterator[tuple[Batch, int]]:
        return (_padded(batch, self.batch_size) for batch in self._read())

    def _read(self) -> Iterator[Batch]:
        opened, self._opened = self._opened or iter(self.source), None
        number = 0
        for number, raw in enumerate(opened, start=1):
            try:
                # A copy, since a loader may refill its buffers while the device still reads them.
                batch = jax.tree.map(np.array, _as_arrays(self.split(raw)))
                for check in self.checks:
                    check(batch)
            except ValueError as error:
                raise ValueError(f"In batch {number} of the stream: {error}") from error
            yield batch
        if not number:
            raise ValueError("The data was empty when iterated again. It must restart each epoch.")


Feed = Arrays | Stream


def open_feed(data: Any, batch_size: int, passes: int = 1) -> Feed:
    """A feed of `(inputs, targets)`: one tuple of arrays, or an iterable of such batches."""
    if isinstance(data, tuple) or (isinstance(data, list) and data and hasattr(data[0], "shape")):
        return Arrays(_as_pair(data), batch_size)
    if hasattr(data, "shape") or isinstance(data, Mapping | str) or not _is_iterable(data):
        raise TypeError(
            f"The data must be a tuple (inputs, targets), such as jc.data.digits().train, or an "
            f"iterable of such batches, but got a {type(data).__name__}."
        )
    return Stream(data, _as_pair, passes, batch_size)


def open_inputs(inputs: Any, batch_size: int) -> Feed:
    """A feed of inputs alone. A stream's targets, if it has them, are dropped."""
    if hasattr(inputs, "shape") or isinstance(inputs, tuple | Mapping) or not _is_iterable(inputs):
        return Arrays((inputs, None), batch_size)
    if isinstance(inputs, list) and all(hasattr(item, "shape") for item in inputs):
        raise TypeError(
            "A list of arrays could be samples or batches. Join them with np.stack or "
            "np.concatenate, or pass batches as iter(batches)."
        )

    def split(batch: Any) -> Batch:
        if isinstance(batch, Mapping) and "image" in batch:
            return batch["image"], None
        return batch[0] if isinstance(batch, tuple | list) else batch, None

    # Outputs come without their labels, so they are of use only in a known order.
    inputs = inputs.unshuffled() if hasattr(inputs, "unshuffled") else inputs
    return Stream(inputs, split, 1, batch_size)


def count(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def _as_pair(data: Any) -> Batch:
    if isinstance(data, Mapping) and {"image", "label"} <= set(data):
        return data["image"], data["label"]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(f"Expected a pair (inputs, targets), but got {describe(data):.200}.")
    return data[0], data[1]


def _as_arrays(data: Batch) -> Batch:
    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)[:1]))

    def convert(leaf: Any) -> np.ndarray:
        array = leaf if isinstance(leaf, np.memmap) else np.asarray(leaf)
        if array.ndim == 0 or array.dtype.kind not in "biufV":
            raise ValueError(
                f"The data must be arrays of numbers with one row per sample, but holds "
                f"{array.dtype} of shape {array.shape}. Turn class names into numbers from 0."
            )
        return array

    arrays = jax.tree.map(convert, data, is_leaf=is_numbers)
    counts = {len(leaf) for leaf in jax.tree.leaves(arrays)}
    if len(counts) > 1:
        raise ValueError(
            f"Inputs and targets differ in their number of samples: {describe(arrays)}."
        )
    if counts <= {0}:
        raise ValueError(f"The data is empty: {describe(arrays)}.")
    return arrays


def _take(data: Batch, rows: slice | np.ndarray) -> Batch:
    return jax.tree.map(lambda leaf: np.asarray(leaf[rows]), data)


def _padded(batch: Batch, size: int) -> tuple[Batch, int]:
    """A short batch filled up with repeats, so that it needs no program of its own."""
    real = count(batch)
    return (_take(batch, np.arange(size) % real) if real < size else batch), real


def _bytes(data: Batch) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(data))


def _room(batch: Batch, runs: int) -> int:
    return max(1, BLOCK_BYTES // max(1, runs * _bytes(batch)))


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _has_length(source: Any) -> bool:
    # A DataLoader over an iterable data set has `__len__`, but raises from it.
    try:
        return len(source) > 0
    except TypeError:
        return False
