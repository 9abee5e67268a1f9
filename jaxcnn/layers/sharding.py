"""Built-in layers on a mesh with explicit axes, where shardings are part of an array's type."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxcnn.core.deferred import Deferred, finish
from jaxcnn.core.layer import Apply, Params, State
from jaxcnn.core.mode import Mode
from jaxcnn.core.shapes import PyTree


def keep_batch_sharding(apply: Apply) -> Apply:
    """Leave the inside of a layer to the compiler, and shard its output's batch as its input's.

    Otherwise each reshape, gather and scan in a kernel would need its result's sharding spelt out.
    """

    def typed(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        start = x.array if isinstance(x, Deferred) else x
        leaves = [leaf for leaf in jax.tree.leaves((start, params)) if isinstance(leaf, jax.Array)]
        shardings = [jax.typeof(leaf).sharding for leaf in leaves]
        mesh = next((one.mesh for one in shardings if one.mesh.explicit_axes), None)
        if mesh is None:
            return apply(params, state, x, mode)
        x = finish(x)
        sharded_input = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
        batch = PartitionSpec(*shardings[0].spec[:1]) if sharded_input else PartitionSpec()
        results = NamedSharding(mesh, batch), NamedSharding(mesh, PartitionSpec())
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(apply, out_sharding=results)(params, state, x, mode)

    return typed
