"""Where the work goes: a batch is split over the devices, or whole trials are spread over them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.mode import is_key
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import compiled


class Devices:
    """One or more devices, of one or more processes.

    Their mesh has automatic axes, under the names that `jax.set_mesh` gave them, if it did.

    Args:
        devices: By default, those of the current mesh or default device, or else all.
        memory: The bytes to use on each, in place of what it reports.
    """

    def __init__(self, devices: Sequence[Any] | None, memory: int | None = None) -> None:
        chosen = _default_devices() if devices is None else devices
        if not (
            isinstance(chosen, Sequence)
            and chosen
            and all(isinstance(d, jax.Device) for d in chosen)
        ):
            raise TypeError(
                f"devices must be a list such as jax.devices(), but got {devices!r:.80}."
            )
        self.count, self._memory = len(chosen), memory
        #: The first that belongs to this process.
        self.local = next((d for d in chosen if d.process_index == jax.process_index()), chosen[0])
        self._users_mesh = jax.sharding.get_mesh()
        self.mesh = _automatic_mesh(chosen, self._users_mesh)
        #: For each process in turn, the places of its devices in the mesh.
        self.places: dict[int, list[int]] = {}
        for place, device in enumerate(self.mesh.devices.flat):
            self.places.setdefault(device.process_index, []).append(place)
        self.several_processes = len(self.places) > 1
        #: Whether this is the process that prints and writes.
        self.leads = chosen[0].process_index == jax.process_index()
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.split = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        self.split_second_axis = NamedSharding(self.mesh, PartitionSpec(None, self.mesh.axis_names))

    @classmethod
    def holding(cls, tree: PyTree) -> "Devices | None":
        """This process's part of the devices that each hold all of `tree`, if there are several."""
        arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
        shardings = [array.sharding for array in arrays if len(array.devices()) > 1]
        if not shardings or not all(sharding.is_fully_replicated for sharding in shardings):
            return None
        return cls(sorted(shardings[0].addressable_devices, key=lambda device: device.id))

    def put(self, tree: PyTree, sharding: NamedSharding | None = None) -> PyTree:
        """`tree` on the devices: by default, whole on each. Every process gives all of it."""
        if self.count == 1:
            return jax.device_put(_addressable(tree), self.local)
        return _put(tree, sharding or self.whole)

    def put_batch(self, batch: PyTree) -> PyTree:
        """`batch` split over the devices, if its size is a multiple of their count."""
        divides = all(len(leaf) % self.count == 0 for leaf in jax.tree.leaves(batch))
        return self.put(batch, self.split if divides else self.whole)

    def put_locally(self, tree: PyTree) -> PyTree:
        """`tree` where the caller's code can use it: on its mesh, or on one device of its own."""
        if self._users_mesh.empty:
            return jax.device_put(_addressable(tree), self.local)
        return self.hand_over(tree)

    def hand_over(self, tree: PyTree) -> PyTree:
        """`tree` on the caller's mesh, if there is one. Its axes may be explicit."""
        if self._users_mesh.empty:
            return tree
        return _put(tree, NamedSharding(self._users_mesh, PartitionSpec()))

    def copy(self, tree: PyTree) -> PyTree:
        """Arrays on the devices in new buffers, which a program may overwrite."""
        return jax.device_put(tree, jax.tree.map(lambda a: a.sharding, tree), may_alias=False)

    def fetch(self, tree: PyTree) -> PyTree:
        """All of `tree` on the host. Every process must call this."""
        if self.several_processes:
            tree = self.jit(lambda tree: tree, "gather", out_shardings=self.whole)(tree)
        return jax.device_get(tree)

    def gather(self, text: str) -> list[str]:
        """The `text` of each process. Every process must call this."""
        return [content.decode() for content in self.gather_bytes(text.encode())]

    def gather_bytes(self, content: bytes) -> list[bytes]:
        def rows(own: np.ndarray) -> np.ndarray:
            shape = self.count, own.shape[1]
            return self.fetch(jax.make_array_from_process_local_data(self.split, own, shape))

        if not self.several_processes:
            return [content]
        carriers = len(self.places[jax.process_index()])
        lengths = rows(np.full((carriers, 1), len(content), np.int32))[:, 0].tolist()
        widest = max(ceil_div(lengths[places[0]], len(places)) for places in self.places.values())
        width = 1 << widest.bit_length()  # A power of two, so that few programs serve all lengths.
        padded = np.frombuffer(content.ljust(carriers * width, b"\0"), np.uint8)
        table = rows(padded.reshape(carriers, width))
        return [table[places].tobytes()[: lengths[places[0]]] for places in self.places.values()]

    def split_batch(self, batch: PyTree) -> PyTree:
        """Inside a program: split a batch, whether or not its size is a multiple of the count."""
        return batch if self.count == 1 else jax.lax.with_sharding_constraint(batch, self.split)

    def map_shards(
        self, fn: Callable[[PyTree, PyTree], PyTree], result: NamedSharding
    ) -> Callable[[PyTree, PyTree], PyTree]:
        """Run `fn(own, shared)` on each device, which gets its part of `own`'s first axis."""
        if self.count == 1:
            return fn
        specs = (self.split.spec, self.whole.spec)
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=specs, out_specs=result.spec, check_vma=False
        )

    def jit(
        self, fn: Callable[..., PyTree], identity: Hashable | None = None, **options: Any
    ) -> compiled.Function:
        """`compiled.jit`, on these devices whatever mesh the caller has set."""
        if self.count == 1:
            options.pop("out_shardings", None)
        if not self._users_mesh.empty:
            options["mesh"] = None if self.count == 1 else self.mesh
        return compiled.jit(fn, identity, **options)

    def memory(self) -> int | None:
        """The bytes that one device offers; `None` for a CPU, unless they were stated."""
        return self._memory or (self.local.memory_stats() or {}).get("bytes_limit")


def _default_devices() -> Sequence[Any]:
    mesh, named = jax.sharding.get_mesh(), jax.config.jax_default_device
    if not mesh.empty:
        return list(mesh.devices.flat)
    return [named] if isinstance(named, jax.Device) else jax.devices(named)


def _automatic_mesh(devices: Sequence[Any], current: Mesh) -> Mesh:
    if current.empty or set(current.devices.flat) != set(devices):
        return Mesh(np.array(devices), ("devices",), axis_types=(AxisType.Auto,))
    names = current.axis_names
    return Mesh(current.devices, names, axis_types=(AxisType.Auto,) * len(names))


def _put(tree: PyTree, sharding: NamedSharding) -> PyTree:
    def from_this_process(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and leaf.devices() == sharding.device_set:
            return jax.device_put(leaf, sharding)
        if is_key(leaf):
            data = from_this_process(jax.random.key_data(leaf))
            with jax.set_mesh(cast(Mesh, sharding.mesh)):
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

    if sharding.is_fully_addressable:
        return jax.device_put(_addressable(tree), sharding)
    return jax.tree.map(from_this_process, tree)


def _addressable(tree: PyTree) -> PyTree:
    """`tree`, with this process's copy of each array that other processes hold too."""

    def own_copy(leaf: Any) -> Any:
        is_global = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        return leaf.addressable_data(0) if is_global and leaf.is_fully_replicated else leaf

    return jax.tree.map(own_copy, tree)
