"""Every layer under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcnn as jc
from jaxcnn.core.layer import is_factory
from tests.helpers import KEY, assert_close, jiggled, normal, quickly
from tests.layers.catalogue import CATALOGUE

ROWS = PartitionSpec("batch")


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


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

    # Four cases: the params and the input above, or others.
    others = jax.tree.map(lambda a, d: a + 0.1 * d, both, direction)
    cases = [(p, v) for p in (params, others[0]) for v in (x, others[1])]
    gradient = jax.jit(jax.grad(loss))

    def one_by_one(_, case):
        return None, (forward(*case), gradient(case))

    def everything():
        return {
            "jit": forward(params, x),
            "eval": infer(x),
            "grad": gradient(both),
            "jvp": jax.jvp(loss, (both,), (direction,))[1],
            "hessian": jax.hessian(lambda step: loss(along(step)))(0.0),
            "reverse twice": jax.grad(lambda step: dot(gradient(along(step))))(0.0),
            "checkpoint": jax.grad(jax.checkpoint(loss))(both),
            "scan": jax.lax.scan(one_by_one, None, stack(cases))[1],
            "vmap inputs": jax.vmap(forward, (None, 0))(params, stack([x, others[1]])),
            "vmap params": jax.vmap(forward, (0, None), axis_size=2)(stack([params, others[0]]), x),
            "vmap both": jax.vmap(gradient)(stack(cases)),
            "vmap setting": jax.vmap(lambda v: forward(params, x, make(v)))(jnp.array([0.3, 0.2])),
            "other setting": forward(params, x, make(0.2)),
        }

    with jax.numpy_rank_promotion("raise"):
        got = quickly(everything)
    y, grads, (each_y, each_grads) = got["jit"], got["grad"], got["scan"]
    assert_close(got["jvp"], dot(grads), 1e-4)
    assert_close(got["hessian"], got["reverse twice"], 1e-4)
    assert_close(got["checkpoint"], grads)
    assert_close(jax.tree.map(lambda a: a[0], got["scan"]), (y, grads))
    assert (each_y[0] != each_y[1]).any()
    assert_close(got["vmap inputs"], each_y[:2])
    assert_close(got["vmap params"], each_y[::2])
    assert_close(got["vmap both"], each_grads)
    assert_close(got["vmap setting"], stack([y, got["other setting"]]))

    # Half precision in and out, with float32 statistics and gradients, even for a traced setting.
    def halved(value, params):
        y, new_state = make(value).apply(params, state, x.astype(jnp.bfloat16), mode)
        return y.astype(jnp.float32).sum(), (y, new_state)

    half_grads, (half, new_state) = jax.eval_shape(
        jax.grad(halved, 1, has_aux=True), np.float32(0.3), params
    )
    assert half.dtype == (jnp.float32 if name == "cast" else jnp.bfloat16)
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((half_grads, new_state)))

    auto, explicit = mesh_of(AxisType.Auto), mesh_of(AxisType.Explicit)
    specs = PartitionSpec(), ROWS
    manual = jax.shard_map(gradient, mesh=auto, in_specs=(specs,), out_specs=specs)
    # By hand, each device gets a whole batch: those of the first two cases.
    two_batches = np.concatenate([x, others[1]])
    sharded = jax.device_put((x, two_batches), NamedSharding(auto, ROWS))
    by_compiler, by_hand = quickly(
        lambda a, b: (gradient((params, a)), manual((params, b))), *sharded
    )
    assert_close(by_compiler, grads)
    summed = jax.tree.map(lambda a: a[0] + a[1], each_grads[0])
    assert_close(by_hand, (summed, np.concatenate(each_grads[1][:2])))
    with jax.set_mesh(explicit):
        typed = jax.device_put(x, NamedSharding(explicit, ROWS))
        assert_close(quickly(gradient, (params, typed)), grads)

    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *shape[1:]), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: (infer(x), forward(params, x))))(any_batch)
    assert_close(quickly(exported.call, x), (got["eval"], y))

    for platform in ("cuda", "tpu"):
        text = jax.jit(gradient).trace(both).lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in text) == ("conv" in name)
        assert ("select_and_scatter" in text) == name.startswith("max_pool")
