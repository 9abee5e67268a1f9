"""Every layer under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcnn as jc
from jaxcnn.core.layer import is_factory
from tests.helpers import KEY, assert_close, jiggled, normal
from tests.layers.catalogue import CATALOGUE

# These programs are tiny, so compiling is all their cost.
UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
ROWS = PartitionSpec("batch")


def quickly(fn, *args):
    return jax.device_get(jax.jit(fn, compiler_options=UNOPTIMISED)(*args))


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])


def test_the_catalogue_has_every_layer():
    factories = {name for name in jc.__all__ if is_factory(getattr(jc, name))}
    assert factories - {"serial", "replace", "with_weights"} <= set(CATALOGUE)


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_transformation(name):
    make, shape = CATALOGUE[name]
    layer, x, mode = make(0.3), normal(*shape), jc.train_mode(KEY)
    params, state = jiggled(quickly(lambda: layer.init(KEY, shape)))
    both, direction = (params, x), jax.tree.map(lambda a: normal(*a.shape, seed=1), (params, x))

    def forward(params, x, layer=layer):
        return layer.apply(params, state, x, mode)[0]

    def loss(both):
        return jnp.sin(forward(*both)).sum()

    def infer(x):
        return layer.apply(params, state, x, jc.eval_mode())[0]

    def along(step):
        return jax.tree.map(lambda a, d: a + step * d, both, direction)

    def dot(tree):
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, tree, direction)))

    def twice(tree):
        return jax.tree.map(lambda a: jnp.stack([a, a]), tree)

    gradient = jax.jit(jax.grad(loss))

    def everything():
        return {
            "jit": forward(params, x),
            "eval": infer(x),
            "grad": gradient(both),
            "jvp": jax.jvp(loss, (both,), (direction,))[1],
            "hessian": jax.hessian(lambda step: loss(along(step)))(0.0),
            "reverse twice": jax.grad(lambda step: dot(gradient(along(step))))(0.0),
            "checkpoint": jax.grad(jax.checkpoint(loss))(both),
            "scan": jax.lax.scan(lambda _, both: (None, gradient(both)), None, twice(both))[1],
            "vmap inputs": jax.vmap(forward, (None, 0))(params, twice(x)),
            "vmap params": jax.vmap(forward, (0, None), axis_size=2)(twice(params), x),
            "vmap both": jax.vmap(gradient)(twice(both)),
            "vmap setting": jax.vmap(lambda v: forward(params, x, make(v)))(jnp.array([0.3, 0.3])),
        }

    with jax.numpy_rank_promotion("raise"):
        got = quickly(everything)
    y, grads = got["jit"], got["grad"]
    assert_close(got["jvp"], dot(grads), 1e-4)
    assert_close(got["hessian"], got["reverse twice"], 1e-4)
    assert_close(got["checkpoint"], grads)
    for label in ("scan", "vmap both"):
        assert_close(got[label], twice(grads))
    for label in ("vmap inputs", "vmap params", "vmap setting"):
        assert_close(got[label], twice(y))

    # Half precision in and out, with float32 statistics and gradients, even for a traced setting.
    def halved(value, params):
        y, new_state = make(value).apply(params, state, x.astype(jnp.bfloat16), mode)
        return y.astype(jnp.float32).sum(), (y, new_state)

    half_grads, (half, new_state) = jax.eval_shape(
        jax.grad(halved, 1, has_aux=True), np.float32(0.3), params
    )
    assert half.dtype == (jnp.float32 if name == "cast" else jnp.bfloat16)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((half_grads, new_state)))

    sharded = jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), ROWS))
    assert_close(quickly(gradient, (params, sharded)), grads)
    explicit = mesh_of(AxisType.Explicit)
    with jax.set_mesh(explicit):
        traced = jax.jit(gradient).trace((params, jax.device_put(x, NamedSharding(explicit, ROWS))))
        assert jax.tree.map(np.shape, traced.lower().out_info) == jax.tree.map(np.shape, grads)
    manual = jax.shard_map(
        gradient,
        mesh=mesh_of(AxisType.Auto),
        in_specs=((PartitionSpec(), ROWS),),
        out_specs=(PartitionSpec(), ROWS),
    )
    assert jax.tree.map(np.shape, jax.jit(manual).lower(both).out_info) == jax.tree.map(
        np.shape, grads
    )

    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *shape[1:]), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: (infer(x), forward(params, x))))(any_batch)
    assert_close(quickly(exported.call, x), (got["eval"], y))

    for platform in ("cuda", "tpu"):
        text = jax.jit(gradient).trace(both).lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in text) == ("conv" in name)
        assert ("select_and_scatter" in text) == name.startswith("max_pool")
