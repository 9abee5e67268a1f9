"""Batches of picture files, decoded in threads while the model works on earlier ones."""

import collections
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcnn.data.strata import are_label_rows, members_of, strata_of

if TYPE_CHECKING:
    from jaxcnn.data.collection import ImageFolder

#: Images, and their labels, their masks or `None`.
Batch = tuple[np.ndarray, Any]

# `fit` takes up to 16 MiB or 64 batches at once, and the next such block is decoded meanwhile.
_BYTES_AHEAD, _MOST_BATCHES_AHEAD, _LEAST_BATCHES_AHEAD = 2**24, 64, 2


@dataclass(repr=False, eq=False)
class ImageStream:
    """Batches of an `ImageFolder`. Each pass has its own order, decided by the seed and `epoch`."""

    folder: "ImageFolder"
    batch_size: int
    seed: int | None
    workers: int
    #: In a balanced stream, the samples of each class.
    members: list[np.ndarray] | None = None
    epoch: int = 0

    @property
    def classes(self) -> tuple[str, ...]:
        """What the labels mean. `fit` compares those of its data and its validation data."""
        return self.folder.classes

    def __len__(self) -> int:
        return len(self._cuts()) + 1

    def unshuffled(self) -> "ImageStream":
        """This stream with each picture once, in the folder's own order. `predict` calls this."""
        return replace(self, seed=None, members=None)

    def describe_files(self) -> str:
        """Each file's name, size and target. A checkpoint knows the data by it, wherever it is."""
        folder = self.folder
        columns = [[f"{file.name} {file.stat().st_size}" for file in folder.files]]
        if folder.labels is not None:
            columns.append([str(label) for label in folder.labels.tolist()])
        if folder.masks:
            columns.append([f"{mask.name} {mask.stat().st_size}" for mask in folder.masks])
        return "\n".join(map(" ".join, zip(*columns, strict=True)))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. `fit` calls this, so that a resumed run agrees."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Batch]:
        order = self._order()
        self.epoch += 1
        return self._decode(np.split(order, self._cuts()))

    def _order(self) -> np.ndarray:
        total = len(self.folder)
        if self.seed is None:
            return np.arange(total)
        rng = np.random.default_rng([self.seed, self.epoch])
        if self.members is None:
            return rng.permutation(total)
        # Rounds of one sample from each class. None comes again before the rest of its class has.
        rounds = total // len(self.members) + 1
        draws = [np.resize(rng.permutation(samples), rounds) for samples in self.members]
        return rng.permuted(np.stack(draws, 1), axis=1).ravel()[:total]

    def _cuts(self) -> range:
        """A last image would be a batch that batch norm cannot train on, so it joins the others."""
        spare = self.seed is not None and self.batch_size > 1
        return range(self.batch_size, len(self.folder) - spare, self.batch_size)

    def _decode(self, batches: list[np.ndarray]) -> Iterator[Batch]:
        folder = self.folder
        ahead: collections.deque[tuple[Batch, list[Future]]] = collections.deque()

        def fill(batch: Batch, rows: np.ndarray, positions: np.ndarray) -> None:
            for position in positions:
                folder.decode(rows[position], batch, position)

        def finish() -> Batch:
            batch, tasks = ahead.popleft()
            for task in tasks:
                task.result()
            return batch

        pool = ThreadPoolExecutor(self.workers)
        try:
            for rows in batches:
                batch = folder.blank(rows)
                parts = np.array_split(np.arange(len(rows)), min(self.workers, len(rows)))
                ahead.append((batch, [pool.submit(fill, batch, rows, part) for part in parts]))
                most_ahead = min(_BYTES_AHEAD // batch[0].nbytes, _MOST_BATCHES_AHEAD)
                if len(ahead) > max(most_ahead, _LEAST_BATCHES_AHEAD):
                    yield finish()
            while ahead:
                yield finish()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def balanced_members(labels: np.ndarray | None) -> list[np.ndarray]:
    """The samples of each class. A multi-label row counts under its rarest label."""
    if labels is not None:
        are_numbers = labels.size == len(labels) and (labels % 1 == 0).all()
        if are_numbers or are_label_rows(labels):
            return members_of(strata_of(labels))
    raise ValueError(
        "balanced=True needs classes or multi-label rows, but these targets are measurements, "
        "masks or None. For masks, weight the classes in the loss."
    )
