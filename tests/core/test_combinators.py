import dataclasses
import re

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, assert_same, blobs, normal, run, small_model
from tests.kernels.cases import needs_kernels

X = normal(2, 3)
DOUBLE, TRAIN = jc.rescale(2.0), jc.train_mode(KEY)


def test_names_and_initial_values_survive_an_insertion():
    dense = jc.dense(3)
    params, state = jc.serial(dense, dense, head=dense).init(KEY, X)
    assert (list(params), state) == (["dense_0", "dense_1", "head"], {})
    assert (params["dense_0"]["kernel"] != params["dense_1"]["kernel"]).all()
    assert_same(jc.serial(jc.tanh(), dense, jc.relu(), dense, head=dense).init(KEY, X)[0], params)


@pytest.mark.parametrize("name", ["relu_0", "a/b", ""])
def test_bad_names(name):
    with pytest.raises(jc.LayerError, match="cannot name"):
        jc.serial(jc.relu(), **{name: jc.relu()})


def test_residual_and_parallel_values():
    assert_close(run(jc.residual(DOUBLE), X), 3 * X)
    assert_close(run(jc.residual(DOUBLE, DOUBLE), X), 4 * X)
    expected = {
        "concat": np.hstack([2 * X, X]),
        "sum": 3 * X,
        "product": 2 * X * X,
        "dict": {"rescale_0": 2 * X, "a": X},
        None: (2 * X, X),
    }
    for merge, value in expected.items():
        assert_close(run(jc.parallel(DOUBLE, a=jc.identity(), merge=merge), X), value)


@pytest.mark.parametrize(
    "layer",
    [
        jc.residual(jc.dense(1)),
        jc.parallel(jc.dense(1), jc.identity(), merge="sum"),
        jc.parallel(jc.dense(2), jc.identity(), merge="product"),
        jc.parallel(jc.reshape((1, 3)), jc.identity()),
    ],
)
def test_merges_never_broadcast_by_accident(layer):
    with pytest.raises(jc.LayerError, match=r"'block'.*\(2, 3\)"):
        jc.serial(block=layer).init(KEY, X)


POOL = jc.max_pool(3, stride=2, padding=1)


def test_pooling_ahead_of_relu_changes_no_value_or_gradient():
    x = np.round(normal(3, 6, 6, 2))

    def both(model):
        gradient = jax.value_and_grad(lambda x: (run(model, x) ** 2 + 1).prod(-1).sum())
        return jax.jit(gradient)(x)

    for activation in (jc.relu(), jc.gelu()):
        as_written = jc.serial(jc.Layer(*activation), jc.Layer(*POOL))
        assert_close(both(jc.serial(activation, POOL)), both(as_written), 1e-6)


@needs_kernels
def test_only_a_relu_moves_behind_only_a_max_pool():
    def keeps_its_input(activation, pool):
        model, x = jc.serial(activation, pool), normal(1, 6, 6, 1)
        gradient = jax.jit(jax.grad(lambda x: model.apply({}, {}, x, TRAIN)[0].sum()))
        readers = re.findall(r"custom_call @jaxcnn_(\w+)_\w+\(%arg0", gradient.lower(x).as_text())
        return any(name.endswith("gradient") for name in readers)

    assert not keeps_its_input(jc.relu(), POOL)
    assert not keeps_its_input(jc.relu(), dataclasses.replace(POOL, kind="mine"))
    assert keeps_its_input(jc.gelu(), POOL)
    assert keeps_its_input(jc.relu(), jc.avg_pool(2))


@pytest.mark.parametrize("wrap", [jc.remat, jc.frozen])
def test_wrappers_keep_names_and_keys(wrap):
    model, x = small_model(), blobs(4)[0]
    params, state = model.init(KEY, x)
    for wrapped in (
        wrap(model),
        jc.replace(model, "conv_0", wrap),
        jc.replace(wrap(model), "head", wrap),
    ):
        assert_same(jc.transfer(model, KEY, x, *wrapped.init(KEY, x)), (params, state))
    assert list(jc.serial(jc.remat(jc.dense(2)), jc.dense(2)).init(KEY, X)[0]) == [
        "dense_0",
        "dense_1",
    ]
    assert_same(run(wrap(model), x, TRAIN), run(model, x, TRAIN if wrap is jc.remat else None))


def test_frozen_layers_stay_bit_identical_under_weight_decay():
    body = jc.serial(jc.rescale(1 / 255), jc.conv(2, 3), jc.batch_norm(), jc.flatten())
    model, data = jc.serial(body=jc.frozen(body), head=jc.dense(3)), blobs(40)
    params, state = model.init(KEY, data[0])
    found = jc.fit(
        model, optax.adamw(0.01, weight_decay=0.5), data, key=KEY, epochs=10, batch_size=4
    )
    assert_same(found.state, state)
    assert (found.params["head"]["kernel"] != params["head"]["kernel"]).all()


def test_frozen_passes_gradients_on_but_has_no_backward_pass_of_its_own():
    def gradient(layer):
        return jax.grad(lambda x: run(layer, x).sum())(X)

    assert_same(gradient(jc.frozen(jc.dense(2))), gradient(jc.dense(2)))
    model, x = (
        jc.serial(jc.frozen(jc.serial(jc.conv(2, 3), jc.conv(2, 3))), jc.dense(1)),
        normal(1, 4, 4, 1),
    )
    step = jax.jit(jax.grad(lambda params, state: model.apply(params, state, x, TRAIN)[0].sum()))
    text = step.trace(*model.init(KEY, x)).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.convolution") == 2


def test_shared_has_one_set_of_weights_and_its_own_masks():
    tower = jc.serial(jc.dense(50), jc.batch_norm(decay=0.5), jc.dropout(0.5))
    params, state = jc.shared(tower).init(KEY, (X, X))
    assert_same((params, state), tower.init(KEY, X))
    assert_same(run(jc.shared(tower), (X, 2 * X)), (run(tower, X), run(tower, 2 * X)))
    (left, right), twice = jc.shared(tower).apply(params, state, (X, X), TRAIN)
    assert ((left == 0) != (right == 0)).any()
    assert_close(
        twice["batch_norm_0"]["mean"],
        1.5 * tower.apply(params, state, X, TRAIN)[1]["batch_norm_0"]["mean"],
    )


def test_replace_keeps_the_name_and_knows_wrong_paths():
    model = jc.replace(
        jc.serial(body=jc.serial(jc.dense(2), jc.dense(3))), "body/dense_0", lambda _: jc.prelu()
    )
    assert repr(model) == "serial(body=serial(dense_0=prelu(), dense_1=dense(3)))"
    with pytest.raises(jc.LayerError, match="body/dense_1"):
        jc.replace(model, "body/dense1", jc.frozen)


def test_transfer_initialises_only_what_is_fresh():
    old, new = (jc.serial(body=jc.dense(4), head=jc.dense(n)) for n in (5, 2))
    params, state = old.init(jax.random.key(1), X)
    moved, _ = jc.transfer(new, KEY, X, params, state, fresh="head")
    assert_same(moved["body"], params["body"])
    assert_close(moved["head"], new.init(KEY, X)[0]["head"], 1e-6)
    cases = {
        r"head/bias has shape \(5,\), not \(2,\)": (new, ()),
        "head/bias is left over": (jc.serial(body=jc.dense(4)), ()),
        "tail/bias is missing": (jc.serial(**old.children, tail=jc.dense(1)), ()),
        "fresh names 'hea'": (new, ["hea"]),
    }
    for message, (model, fresh) in cases.items():
        with pytest.raises(jc.LayerError, match=message):
            jc.transfer(model, KEY, X, params, state, fresh)


def test_remat_and_shapes_follow_what_a_users_function_reads_now():
    inner = jc.elementwise(lambda x: x[:, :width])
    model = jc.serial(jc.remat(inner), jc.dense(1))
    for width in (1, 2):
        assert run(jc.remat(inner), X).shape == (2, width)
        assert jc.summary(model, X).total_params == width + 1
        assert run(model, X).shape == (2, 1)


def test_remat_stores_less_for_the_backward_pass():
    def stored(model):
        params, state = model.init(KEY, X)
        _, pull = jax.vjp(lambda x: model.apply(params, state, x, TRAIN)[0], X)
        return sum(leaf.size for leaf in jax.tree.leaves(pull))

    deep = jc.serial(*[jc.tanh()] * 9)
    assert stored(jc.remat(deep)) == X.size < stored(deep)
