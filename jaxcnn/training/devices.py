"""Where the work goes: a batch is split over the devices, or whole trials are spread over them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxcnn.core.mode import is_key
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import compiled

_AXIS = "devices"


class Devices:
    """One or more devices. With several processes, each must hold the same data and key."""

    def __init__(self, devices: Sequence[Any] | None) -> None:
        chosen = _default_devices() if devices is None else devices
        if not (
            isinstance(chosen, Sequence)
            and chosen
            and all(isinstance(d, jax.Device) for d in chosen)
        ):
            raise TypeError(
                f"devices must be a list such as jax.devices(), but got {devices!r:.80}."
            )
        self.count = len(chosen)
        #: The first that belongs to this process.
        self.local = next((d for d in chosen if d.process_index == jax.process_index()), chosen[0])
        self.mesh = Mesh(np.array(chosen), (_AXIS,), axis_types=(AxisType.Auto,))
        self.several_processes = len({device.process_index for device in chosen}) > 1
        #: Whether this is the process that prints and writes.
        self.leads = chosen[0].process_index == jax.process_index()
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.split = NamedSharding(self.mesh, PartitionSpec(_AXIS))

    def put(self, tree: PyTree, *, split: bool = False) -> PyTree:
        """`tree` whole on every device or, with `split`, divided along its first axis."""
        if self.count == 1:
            return jax.device_put(tree, self.local)
        sharding = self.split if split else self.whole
        if not self.several_processes:
            return jax.device_put(tree, sharding)

        def from_local(leaf: Any) -> Any:
            if is_key(leaf):
                data = from_local(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            return jax.make_array_from_callback(
                np.shape(leaf), sharding, np.asarray(leaf).__getitem__
            )

        return jax.tree.map(from_local, tree)

    def put_locally(self, tree: PyTree) -> PyTree:
        """`tree` on one device of this process."""
        return jax.device_put(jax.device_get(tree) if self.several_processes else tree, self.local)

    def gather(self, text: str) -> list[str]:
        """The `text` of each device's process. Every process must call this."""

        def rows(row: np.ndarray) -> np.ndarray:
            shape = (self.count, *row.shape)
            spread = jax.make_array_from_callback(shape, self.split, lambda _: row[None])
            return np.asarray(self.jit(lambda array: array, split=False)(spread))

        if not self.several_processes:
            return [text]
        content = text.encode()
        longest = rows(np.array([len(content)], np.int32)).max()
        padded = np.frombuffer(content.ljust(longest, b"\0"), np.uint8)
        return [row.tobytes().rstrip(b"\0").decode() for row in rows(padded)]

    def split_batch(self, batch: PyTree) -> PyTree:
        """Inside a program: split a batch, whether or not its size is a multiple of the count."""
        return batch if self.count == 1 else jax.lax.with_sharding_constraint(batch, self.split)

    def map_trials(self, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Run `fn(own, shared)` on each device, which gets its part of `own`'s first axis."""
        if self.count == 1:
            return fn
        specs = (self.split.spec, self.whole.spec)
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=specs, out_specs=specs[0], check_vma=False
        )

    def jit(
        self, fn: Callable[..., PyTree], identity: Hashable | None = None, *, split: bool
    ) -> Callable[..., PyTree]:
        """Compile `fn` so that every process can read its results."""
        if self.count == 1:
            return compiled.jit(fn, identity)
        keep_split = split and not self.several_processes
        return compiled.jit(fn, identity, out_shardings=self.split if keep_split else self.whole)

    def memory(self) -> int | None:
        """The bytes that one accelerator offers; `None` for a CPU."""
        return (self.local.memory_stats() or {}).get("bytes_limit")


def _default_devices() -> Sequence[Any]:
    """All devices, unless `jax.default_device` names one, or a platform."""
    named = jax.config.jax_default_device
    return [named] if isinstance(named, jax.Device) else jax.devices(named)
