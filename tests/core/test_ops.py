"""What layers declare about themselves: ops, the shapes of their weights, and fingerprints."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.core.layer import init_shapes
from jaxcnn.core.paths import flatten_paths, walk
from jaxcnn.layers.base import he_uniform
from tests.helpers import KEY, assert_close, assert_same, normal, run, small_model
from tests.layers.catalogue import CATALOGUE

ops = jc.ops
X = normal(2, 3)
OWN = {"layer", "elementwise"}


def test_every_built_in_layer_says_what_it_is():
    models = {name: make(0.3) for name, (make, _) in CATALOGUE.items()}
    opaque = {name for name, model in models.items() if any(not one.op for _, one in walk(model))}
    assert opaque == OWN


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (
            jc.conv(4, 3, stride=2, groups=2, padding_mode="reflect", use_bias=False),
            ops.Conv(ops.window(3, stride=2), 2, "reflect", False),
        ),
        (jc.depthwise_conv((5,), padding=1), ops.Conv(ops.window((5,), padding=1), None)),
        (jc.max_pool(2, ceil_mode=True), ops.MaxPool(ops.window(2, stride=2, padding=0), True)),
        (jc.batch_norm(0.5, 0.25), ops.BatchNorm(epsilon=0.25, decay=0.5)),
        (jc.group_norm(2, 0.25), ops.GroupNorm(epsilon=0.25, groups=2)),
        (jc.leaky_relu(0.2), ops.Activation("leaky_relu", 0.2)),
        (jc.drop_path(0.2), ops.Dropout(0.2, "sample")),
        (jc.dense(2), ops.Dense(ops.Identity())),
        (jc.dense(2, jax.nn.softmax), ops.Dense(ops.Softmax())),
        (jc.dense(2, jnp.sin), ops.Dense(None)),
        (jc.parallel(jc.relu(), merge="sum"), ops.Parallel("sum")),
    ],
)
def test_ops_hold_the_settings(layer, op):
    assert layer.op == op


def test_a_known_function_has_the_op_of_the_layer_that_computes_the_same():
    names = "relu relu6 leaky_relu elu silu hard_silu sigmoid hard_sigmoid tanh softmax log_softmax"
    layers = {name: getattr(jc, name)() for name in names.split()}
    for name, layer in (layers | {"gelu": jc.gelu(approximate=True)}).items():
        wrapped = jc.elementwise(getattr(jax.nn, name))
        assert wrapped.op == layer.op, name
        assert_close(run(wrapped, X), run(layer, X))

    @functools.wraps(jax.nn.relu)
    def relu(x):
        return -x

    assert jc.elementwise(relu).op is None


def test_an_op_must_be_one():
    for wrong in ("pointwise", ops.Pointwise):
        with pytest.raises(TypeError, match=r"jc\.ops\.Pointwise\(\)"):
            jc.elementwise(jnp.sin, op=wrong)


def test_declared_shapes_are_those_of_the_weights():
    for name, (make, shape) in CATALOGUE.items():
        layer = make(0.3)
        if layer.children or layer.wrapped or name == "layer":
            continue
        weights = flatten_paths(
            dict(zip(("params", "state"), init_shapes(layer, shape), strict=True))
        )
        assert weights.keys() == layer.weight_shapes.keys(), name
        for path, sketch in layer.weight_shapes.items():
            assert all(n in (None, m) for n, m in zip(sketch, weights[path].shape, strict=True))
    assert jc.conv(8, 3).weight_shapes == {"params/kernel": (3, 3, None, 8), "params/bias": (8,)}


@pytest.mark.parametrize("original", [jc.relu(), jc.serial(jc.relu()), jc.remat(jc.relu())])
def test_a_copy_with_other_functions_inherits_no_claims(original):
    def negate(params, state, x, mode):
        return -x, {}

    copy = dataclasses.replace(original, apply=negate)
    assert (copy.op, copy.fingerprint, copy.wrapped, dict(copy.children)) == (None, None, None, {})
    assert_same(jc.activations(jc.serial(it=copy), {}, {}, X, "it"), -X)
    assert dataclasses.replace(original, init=lambda key, x: ({}, {})).fingerprint is None
    assert dataclasses.replace(original, op=ops.Global()).fingerprint is None
    assert dataclasses.replace(original, apply=negate, op=ops.Global()).op == ops.Global()


def test_a_kind_gives_a_name_and_nothing_else():
    renamed = dataclasses.replace(jc.conv(2, 3), kind="shared")
    assert (renamed.op, renamed.fingerprint) == (jc.conv(2, 3).op, jc.conv(2, 3).fingerprint)
    with pytest.raises(jc.LayerError, match=r"shared\(2, 3\) at 'shared_0'"):
        jc.serial(renamed).init(KEY, X)
    remat = dataclasses.replace(jc.remat(jc.dense(2)), kind="frozen")
    assert jc.summary(remat, X).trainable_params == 8
    remat = dataclasses.replace(jc.remat(jc.dropout(1.0)), kind="frozen")
    assert not jc.activations(remat, {}, {}, X, "", jc.train_mode(KEY)).any()


def distinct_models():
    dense = jc.dense(2)
    return [
        small_model(),
        small_model(rate=0.2000001),
        jc.remat(small_model()),
        jc.frozen(small_model()),
        jc.relu(),
        jc.tanh(),
        jc.serial(dense, jc.relu()),
        jc.serial(jc.relu(), dense),
        jc.serial(dense, last=jc.relu()),
        jc.parallel(dense, jc.relu()),
        jc.parallel(dense, jc.relu(), merge="sum"),
        jc.serial(body=dense),
        jc.residual(dense),
        dense,
        jc.dense(2, jc.relu()),
        jc.dense(2, jc.tanh()),
        jc.dense(2, jnp.sin),
        jc.dense(2, jnp.cos),
        jc.dense(2, kernel_init=he_uniform),
        jc.dense(2, kernel_init=jax.nn.initializers.ones),
        jc.with_weights(jc.layer_scale(), {"scale": np.ones(2, np.float32)}, {}),
        jc.with_weights(jc.layer_scale(), {"scale": np.zeros(2, np.float32)}, {}),
        jc.layer_scale(),
        *map(jc.rescale, (0.0, -0.0, 0.1, np.float32(0.1), jnp.array(0.2), jnp.array(0.3))),
        *map(jc.cast, (jnp.bfloat16, jnp.float16, np.float32, np.dtype("int32"), "uint8")),
        jc.normalize((1.0, 2.0), 1.0),
        jc.normalize((2.0, 1.0), 1.0),
        jc.select(0),
        jc.select("0"),
    ]


def test_fingerprints_are_equal_exactly_for_equal_models():
    first, again = ([model.fingerprint for model in distinct_models()] for _ in range(2))
    assert first == again
    assert len(set(first) - {None}) == len(first)


def test_what_could_change_has_no_fingerprint():
    def own_initialiser(key, shape, dtype):
        return jnp.zeros(shape, dtype)

    for layer in (
        jc.normalize([0.0], 1.0),
        jc.normalize(np.zeros(1), 1.0),
        jc.dropout(np.array(0.5)),
        jc.elementwise(lambda x: x),
        jc.elementwise(functools.wraps(he_uniform)(lambda x: x)),
        jc.dense(2, kernel_init=own_initialiser),
        jc.dense(2, jc.elementwise(lambda x: x)),
        jc.Layer(*jc.relu(), op=ops.Activation("relu")),
    ):
        assert jc.serial(jc.relu(), jc.frozen(jc.residual(layer))).fingerprint is None, layer

    def traced(value):
        assert jc.dropout(value).fingerprint is None
        assert jc.with_weights(jc.prelu(), {"slope": value[None]}, {}).fingerprint is None
        return value

    jax.eval_shape(traced, 0.5)
