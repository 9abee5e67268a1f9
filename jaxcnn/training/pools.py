"""A block's samples on the devices, and how a program takes a batch from them.

A device gets only the samples that it needs. A plain batch of arrays is whole on each device.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.shapes import PyTree
from jaxcnn.training.batches import Batch
from jaxcnn.training.devices import Devices


class SplitRows(NamedTuple):
    """A data set of which each device holds a stretch. Any batch may draw on them all."""

    samples: Batch


class SplitBatches(NamedTuple):
    """Arrays of `(steps, samples, ...)`, in which each device holds its part of every batch."""

    batches: Batch


Pool = Batch | SplitRows | SplitBatches


def split_rows(samples: Batch, devices: Devices) -> SplitRows:
    def split(array: np.ndarray) -> Array:
        each = ceil_div(len(array), devices.count)

        def stretch(index: Any) -> np.ndarray:
            part = array[index]
            return part if len(part) == each else np.resize(part, (each, *array.shape[1:]))

        shape = each * devices.count, *array.shape[1:]
        return jax.make_array_from_callback(shape, devices.split, stretch)

    return SplitRows(jax.tree.map(split, samples))


def split_batches(
    samples: Batch, order: np.ndarray, devices: Devices, shares: tuple[int, ...] = ()
) -> tuple[SplitBatches, np.ndarray]:
    """The batches that `order`'s rows choose, with the order that finds them on the devices.

    With `shares`, each process has given so many samples of each batch, and the batch is them all.
    """
    places = list(devices.places.values()) if shares else [list(range(devices.count))]
    sizes = shares or order.shape[1:]
    each = max(ceil_div(size, len(own)) for size, own in zip(sizes, places, strict=True))
    width = each * devices.count
    own_width = each * len(devices.places[jax.process_index()]) if shares else width
    rows = order[:, np.arange(own_width) % order.shape[1]]

    def split(array: np.ndarray) -> Array:
        shape = len(order), width, *array.shape[1:]
        return jax.make_array_from_process_local_data(devices.split_second_axis, array[rows], shape)

    by_device = np.arange(width, dtype=np.int32).reshape(devices.count, each)
    columns = [by_device[own].ravel()[:size] for size, own in zip(sizes, places, strict=True)]
    starts = width * np.arange(len(order), dtype=np.int32)
    return SplitBatches(jax.tree.map(split, samples)), starts[:, None] + np.concatenate(columns)


def take(pool: Pool, rows: Array, devices: Devices) -> Batch:
    """Inside a program: the batch at `rows`."""

    def from_batches(array: Array) -> Array:
        width = array.shape[1]
        batch = array[rows[0] // width]
        return batch if len(rows) == width else batch[rows % width]

    def from_stretches(stretches: PyTree, rows: Array) -> PyTree:
        def own_rows(stretch: Array) -> Array:
            own = rows - lax.axis_index(devices.mesh.axis_names) * len(stretch)
            return stretch.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)

        # Each sample is on one device, and the others give zeros in its place.
        parts = jax.tree.map(own_rows, stretches)
        sums = lax.psum(parts, devices.mesh.axis_names)
        return jax.tree.map(lambda total, part: jnp.astype(total, part.dtype), sums, parts)

    if isinstance(pool, SplitBatches):
        return jax.tree.map(from_batches, pool.batches)
    if isinstance(pool, SplitRows):
        return devices.map_shards(from_stretches, devices.whole)(pool.samples, rows)
    return jax.tree.map(lambda array: array.at[rows].get(mode="promise_in_bounds"), pool)
