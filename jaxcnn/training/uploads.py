"""Sending a group's data to its devices: once if it can stay there, and else block by block."""

from collections.abc import Hashable, Iterator
from typing import Any

import jax

from jaxcnn.training import pools, shares
from jaxcnn.training.arrays import count_samples
from jaxcnn.training.batches import Arrays, Batch, Batches, Block, Stream, padded_to_multiple
from jaxcnn.training.calls import Calls
from jaxcnn.training.programs import Order, Programs, Upload

#: Data on the devices, which one group leaves there for the next.
ResidentData = dict[Hashable, Any]


class Uploader:
    """Making one frees all of `resident` that its group does not use."""

    def __init__(self, programs: Programs, resident: ResidentData) -> None:
        self.programs, self.group, self.devices = programs, programs.group, programs.devices
        self._resident = resident
        self._train_key = self._key(self.group.train)
        self._validation_key = self._key(self.group.validation, by_batch=True)
        for key in resident.keys() - {self._train_key, self._validation_key}:
            del resident[key]

    def training(self, blocks: Iterator[Block], calls: Calls | None = None) -> Iterator[Upload]:
        """`blocks` on the devices, which meanwhile run `calls`."""
        train = self.group.train
        if train.is_share:
            wait = calls.wait if calls else lambda: None
            blocks = shares.blocks_in_step(blocks, train.example, self.devices, wait)
        if not (calls and isinstance(train, Stream)):
            yield from map(self._upload, blocks)
            return
        train.devices_are_busy = calls.are_running
        try:
            yield from map(self._upload, blocks)
        finally:
            train.devices_are_busy = None  # It would keep the state of training alive.

    def validation(self) -> Iterator[tuple[Batch, int]]:
        """The batches with their counts of real samples. A short batch's targets are not sent."""
        batches = self.group.validation
        assert batches is not None
        if self._validation_key is None:
            return self._validation_batches(batches)
        if self._validation_key not in self._resident:
            self._resident[self._validation_key] = list(self._validation_batches(batches))
        return iter(self._resident[self._validation_key])

    def _upload(self, block: Block) -> Upload:
        programs, devices = self.programs, self.devices
        pool: Any = None
        orders, own_pools = list(block.order), None
        if self._train_key is not None:
            pool = self._resident_pool(block.pool)
        elif block.shares or (devices.count > 1 and not self.group.is_swept):
            pool, order = pools.split_batches(block.pool, orders[0], devices, block.shares)
            orders = [order]
        elif devices.count > 1 and isinstance(self.group.train, Arrays):
            # The block has a stretch for each trial, which only that trial's device needs.
            each = count_samples(block.pool) // len(orders)
            stretches = [slice(i * each, (i + 1) * each) for i in range(len(orders))]
            parts = [jax.tree.map(lambda a, rows=rows: a[rows], block.pool) for rows in stretches]
            orders, own_pools = list(block.order % each), programs.stack(parts)
        else:
            pool = devices.put(block.pool)
        size = orders[0].shape[1]
        batch = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype), block.pool
        )
        return Upload(Order(programs.stack(orders), own_pools), pool, block.steps, batch)

    def _resident_pool(self, samples: Batch) -> pools.Pool:
        if self._train_key not in self._resident:
            is_split = self.devices.count > 1 and not self.group.is_swept
            pool = (
                pools.split_rows(samples, self.devices) if is_split else self.devices.put(samples)
            )
            self._resident[self._train_key] = pool
        return self._resident[self._train_key]

    def _validation_batches(self, batches: Batches) -> Iterator[tuple[Batch, int]]:
        source = batches.batches()
        if isinstance(batches, Stream) and batches.is_share:
            source = shares.batches_of_all(batches, self.devices)
        if not self.group.is_swept:
            source = padded_to_multiple(source, self.devices.count)
        for (x, y), real in source:
            # Scoring may cut the padding off the targets, which on a device would need a program.
            is_full = real == count_samples(x)
            yield (self.programs.put_batch(x), self.programs.put_batch(y) if is_full else y), real

    def _key(self, batches: Batches | None, *, by_batch: bool = False) -> Hashable | None:
        """What tells resident data apart; `None` for other data."""
        if not (isinstance(batches, Arrays) and batches.resident):
            return None
        batching = (batches.batch_size, batches.padded_batch_size) if by_batch else None
        return id(batches.data), batches.padded_samples, batching, self.devices.mesh
