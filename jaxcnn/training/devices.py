"""Where the work goes: a batch is split over the devices, or whole trials are spread over them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxcnn.core.mode import is_key
from jaxcnn.core.shapes import PyTree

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
        self.first, self.count = chosen[0], len(chosen)
        self.mesh = Mesh(np.array(chosen), (_AXIS,), axis_types=(AxisType.Auto,))
        self.several_processes = len({device.process_index for device in chosen}) > 1
        #: Whether this is the process that prints and writes.
        self.leads = chosen[0].process_index == jax.process_index()
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.split = NamedSharding(self.mesh, PartitionSpec(_AXIS))

    def put(self, tree: PyTree, *, split: bool = False) -> PyTree:
        """`tree` whole on every device or, with `split`, divided along its first axis."""
        if self.count == 1:
            return jax.device_put(tree, self.first)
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

    def divide(self, batch: PyTree) -> PyTree:
        """Inside a program: divide a batch, whether or not its size is a multiple of the count."""
        return batch if self.count == 1 else jax.lax.with_sharding_constraint(batch, self.split)

    def spread(self, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Run `fn(own, shared)` on each device, which gets its part of `own`'s first axis."""
        if self.count == 1:
            return fn
        specs = (self.split.spec, self.whole.spec)
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=specs, out_specs=specs[0], check_vma=False
        )

    def jit(self, fn: Callable[..., PyTree], *, split: bool) -> Callable[..., PyTree]:
        """Compile `fn` so that every process can read its results."""
        if self.count == 1:
            return jax.jit(fn)
        keep_split = split and not self.several_processes
        return jax.jit(fn, out_shardings=self.split if keep_split else self.whole)

    def memory(self) -> int | None:
        """The bytes that one accelerator offers; `None` for a CPU."""
        local = next(d for d in self.mesh.devices if d.process_index == jax.process_index())
        return (local.memory_stats() or {}).get("bytes_limit")


def _default_devices() -> Sequence[Any]:
    """All devices, unless `jax.default_device` names one, or a platform."""
    named = jax.config.jax_default_device
    return [named] if isinstance(named, jax.Device) else jax.devices(named)
