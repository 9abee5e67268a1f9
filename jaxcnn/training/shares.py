"""Streams of which each process reads its own share.

Every process must call each function here, and go through all that it gives.
"""

import contextlib
import io
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcnn.training.batches import Batch, Batches, Block, Stream
from jaxcnn.training.devices import Devices
from jaxcnn.training.digests import digest_arrays


def detect_shares(batches: Batches | None, devices: Devices) -> None:
    """Streams that begin with different batches are shares. Else each process has all the data."""
    if isinstance(batches, Stream) and devices.several_processes and batches.readers is None:
        batches.readers = devices
        batches.is_share = len(set(devices.gather(digest_arrays(batches.example)))) > 1


def of_all_shares(batches: Batches | None, fact: str) -> str:
    """A `fact` about this process's data, as one about the data of all."""
    if isinstance(batches, Stream) and batches.readers and batches.is_share:
        return " and ".join(batches.readers.gather(fact))
    return fact


def blocks_in_step(
    blocks: Iterator[Block], example: Batch, devices: Devices, wait: Callable[[], object]
) -> Iterator[Block]:
    """`blocks`, cut to the same steps in each process, until the longest share ends.

    `wait` returns once the devices are free, since an exchange must not overtake a step's own.
    """
    unread: Block | None = None
    while True:
        with _failing_together(devices, wait):
            unread = unread or next(blocks, None)
        layouts = [json.loads(text) for text in devices.gather(json.dumps(_layout(unread)))]
        going = list(filter(None, layouts))
        if not going:
            return
        samples = going[0]["samples"]
        if unlike := [layout["samples"] for layout in going if layout["samples"] != samples]:
            raise ValueError(
                f"The processes' shares of a batch must have samples of one shape and dtype, but "
                f"one has {samples} and another {unlike[0]}."
            )
        steps, room = (min(layout[name] for layout in going) for name in ("steps", "room"))
        if unread:
            block, unread = unread.split(steps)
        else:
            blank = [np.zeros((1, *shape), dtype) for shape, dtype in samples]
            pool = jax.tree.unflatten(jax.tree.structure(example), blank)
            block = Block(pool, np.zeros((1, room, 1), np.int32), steps)
        shares = tuple(layout["size"] if layout else 0 for layout in layouts)
        yield block._replace(order=block.order[:, :room], shares=shares)


def batches_of_all(stream: Stream, devices: Devices) -> Iterator[tuple[Batch, int]]:
    """Like `stream.batches()`, with every process's batches in each process."""
    own, structure = stream.batches(), jax.tree.structure(stream.example)
    while True:
        file = io.BytesIO()
        with _failing_together(devices):
            if found := next(own, None):
                np.savez(file, found[1], *jax.tree.leaves(found[0]))
        contents = list(filter(None, devices.gather_bytes(file.getvalue())))
        if not contents:
            return
        for content in contents:
            real, *leaves = np.load(io.BytesIO(content)).values()
            yield jax.tree.unflatten(structure, leaves), int(real)


def _layout(block: Block | None) -> dict[str, Any] | None:
    if block is None:
        return None
    _, room, size = block.order.shape
    samples = [(leaf.shape[1:], leaf.dtype.name) for leaf in jax.tree.leaves(block.pool)]
    return {"steps": block.steps, "room": room, "size": size, "samples": samples}


@contextlib.contextmanager
def _failing_together(
    devices: Devices, wait: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Raise in every process if reading fails in one, so that none is left waiting for it."""
    try:
        yield
    except Exception as error:
        wait()
        devices.gather(repr(error))
        raise
    wait()
    if errors := list(filter(None, devices.gather(""))):
        raise RuntimeError(f"Another process could not read its share of the data: {errors[0]}")
