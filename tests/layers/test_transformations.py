"""Every layer under every transformation."""

import collections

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
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])


def test_the_catalogue_has_every_layer():
    factories = {name for name in jc.__all__ if is_factory(getattr(jc, name))}
    assert factories - {"serial", "replace", "with_weights"} <= set(CATALOGUE)


def in_groups(most=8):
    """The layers' names, in groups that share an input and so the cost of compiling a program."""
    alike = collections.defaultdict(list)
    for name, (_, shape) in CATALOGUE.items():
        # These are told by their lowering, which must not be a neighbour's.
        is_alone = "conv" in name or name.startswith("max_pool")
        alike[name if is_alone else shape].append(name)
    return [names[i : i + most] for names in alike.values() for i in range(0, len(names), most)]


def side_by_side(names, value):
    """One pair of functions for the layers. Their weights and outputs are dicts by name."""
    layers = {name: CATALOGUE[name][0](value) for name in names}

    def unzip(pairs):
        return tuple(dict(zip(names, part, strict=True)) for part in zip(*pairs, strict=True))

    def init(key, x):
        return unzip(layer.init(key, x) for layer in layers.values())

    def apply(params, state, x, mode):
        return unzip(layers[name].apply(params[name], state[name], x, mode) for name in names)

    return init, apply


def total(fn, outputs):
    return sum(fn(y).sum() for y in outputs.values())


def pick(tree, index):
    return jax.tree.map(lambda a: a[index], tree)


@pytest.mark.parametrize("names", in_groups(), ids="-".join)
def test_every_transformation(names):
    (init, apply), shape = side_by_side(names, 0.3), CATALOGUE[names[0]][1]
    x, mode = normal(*shape), jc.train_mode(KEY)
    params, state = jiggled(quickly(lambda: init(KEY, shape)))
    both, direction = (params, x), jax.tree.map(lambda a: normal(*a.shape, seed=1), (params, x))

    @jax.jit
    def forward(params, x):
        return apply(params, state, x, mode)[0]

    def with_setting(value):
        return side_by_side(names, value)[1](params, state, x, mode)[0]

    def loss(both):
        return total(jnp.sin, forward(*both))

    def infer(x):
        return apply(params, state, x, jc.eval_mode())[0]

    def along(step):
        return jax.tree.map(lambda a, d: a + step * d, both, direction)

    def dot(tree):
        return sum(
            (a * d).sum() for a, d in zip(*map(jax.tree.leaves, (tree, direction)), strict=True)
        )

    # Four cases: the params and the input above, or others.
    others = jax.tree.map(lambda a, d: a + 0.1 * d, both, direction)
    cases = stack([(p, v) for p in (params, others[0]) for v in (x, others[1])])
    gradient = jax.jit(jax.grad(loss))

    def one_by_one(_, case):
        return None, (forward(*case), gradient(case))

    def everything():
        return {
            "scan": jax.lax.scan(one_by_one, None, cases)[1],
            "eval": infer(x),
            "jvp": jax.jvp(loss, (both,), (direction,))[1],
            "hessian": jax.hessian(lambda step: loss(along(step)))(0.0),
            "reverse twice": jax.grad(lambda step: dot(gradient(along(step))))(0.0),
            "checkpoint": jax.grad(jax.checkpoint(loss))(both),
            "vmap inputs": jax.vmap(forward, (None, 0))(params, stack([x, others[1]])),
            "vmap params": jax.vmap(forward, (0, None), axis_size=2)(stack([params, others[0]]), x),
            "vmap both": jax.vmap(gradient)(cases),
            "vmap setting": jax.vmap(with_setting)(np.float32([0.3, 0.2])),
            "other setting": with_setting(0.2),
        }

    with jax.numpy_rank_promotion("raise"):
        got = quickly(everything)
    # The scan's first case is the reference. It meets the plain function on the meshes below.
    (each_y, each_grads), (y, grads) = got["scan"], pick(got["scan"], 0)
    assert_close(got["jvp"], dot(grads), 1e-4)
    assert_close(got["hessian"], got["reverse twice"], 1e-4)
    assert_close(got["checkpoint"], grads)
    assert all((ys[0] != ys[1]).any() for ys in each_y.values())
    assert_close(got["vmap inputs"], pick(each_y, np.s_[:2]))
    assert_close(got["vmap params"], pick(each_y, np.s_[::2]))
    assert_close(got["vmap both"], each_grads)
    assert_close(got["vmap setting"], stack([y, got["other setting"]]))

    # Half precision in and out, with float32 statistics and gradients, even for a traced setting.
    def halved(value, params):
        y, new_state = side_by_side(names, value)[1](params, state, x.astype(jnp.bfloat16), mode)
        return total(jnp.float32, y), (y, new_state)

    half_grads, (half, new_state) = jax.eval_shape(
        jax.grad(halved, 1, has_aux=True), np.float32(0.3), params
    )
    for name in names:
        assert half[name].dtype == (jnp.float32 if name == "cast" else jnp.bfloat16), name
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

    traced = gradient.trace(both)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in text) == ("conv" in names[0])
        assert ("select_and_scatter" in text) == names[0].startswith("max_pool")
