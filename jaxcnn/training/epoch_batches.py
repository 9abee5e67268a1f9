"""Epochs of a fixed number of steps, cut from one pass over the data after another."""

from collections.abc import Iterator

from jaxcnn.training.batches import Batches, Block


class EpochBatches:
    """The training batches of each epoch: one pass over the data, or the next `steps` of them."""

    def __init__(self, batches: Batches, steps: int | None, *, is_shared: bool) -> None:
        self.batches, self._fixed_steps = batches, steps
        # Validation on the same loader may restart the iterator that is open here.
        self._is_shared = is_shared
        # Where reading stopped, so that the next epoch need not start from the first batch.
        self._seeds: list[list[int]] | None = None
        self._position = 0
        self._blocks: Iterator[Block] = iter(())
        self._unread: Block | None = None

    @property
    def steps(self) -> int | None:
        return self._fixed_steps or self.batches.steps

    def blocks(self, epoch: int, seeds: list[list[int]]) -> Iterator[Block]:
        """An epoch for runs that each shuffle by their own seed."""
        if self._fixed_steps is None:
            yield from self.batches.blocks(epoch, seeds)
            return
        start = epoch * self._fixed_steps
        if self._is_shared or seeds != self._seeds or start < self._position:
            self._rewind(start, seeds)
        for _ in self._read_until(start):
            pass
        yield from self._read_until(start + self._fixed_steps)

    def _rewind(self, position: int, seeds: list[list[int]]) -> None:
        """Go to the start of the pass that holds `position`, or of the first if that is unknown."""
        length = self.batches.steps
        passes = position // length if length else 0
        self._seeds, self._position = seeds, passes * (length or 0)
        self._blocks, self._unread = self._passes_from(passes, seeds), None

    def _passes_from(self, number: int, seeds: list[list[int]]) -> Iterator[Block]:
        while True:
            yield from self.batches.blocks(number, seeds)
            number += 1

    def _read_until(self, position: int) -> Iterator[Block]:
        while self._position < position:
            available = self._unread or next(self._blocks)
            block, self._unread = available.split(min(available.steps, position - self._position))
            self._position += block.steps
            yield block
