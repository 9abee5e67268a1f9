import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries import stax

import jaxcnn as jc
from jaxcnn.core.printing import format_setting, format_settings
from tests.helpers import KEY, assert_same, blobs, normal, run, small_model

X = normal(2, 3)


def test_a_layer_is_an_immutable_pair():
    layer = jc.dense(4, use_bias=False)
    init, apply = layer
    assert (init, apply, layer.kind, layer.settings["features"]) == (
        layer.init,
        layer.apply,
        "dense",
        4,
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.kind = "other"
    with pytest.raises(TypeError):
        layer.settings["features"] = 5


def test_init_takes_a_batch_or_a_shape_and_either_kind_of_key():
    expected = jc.dense(2).init(KEY, X)
    assert_same(jc.dense(2).init(jax.random.PRNGKey(0), (7, 3)), expected)
    with pytest.raises(jc.LayerError, match="tuple of integers"):
        jc.dense(2).init(KEY, [2, 3])
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        jc.dense(2).init(0, X)


def test_the_mode_is_required_and_needs_no_static_argument():
    apply = jax.jit(jc.dropout(0.5).apply)
    assert_same(apply({}, {}, X, jc.eval_mode())[0], X)
    assert (apply({}, {}, X, jc.train_mode(KEY))[0] != X).all()
    with pytest.raises(jc.LayerError, match=r"no key.*train_mode\(key\)"):
        apply({}, {}, X, jc.train_mode())
    with pytest.raises(TypeError, match="train_mode"):
        apply({}, {}, X, True)


def test_own_layers_with_and_without_state():
    gain = jc.layer(lambda p, x: p["gain"] * x, lambda key, x: {"gain": jnp.full(x.shape[-1], 2.0)})
    count = (
        lambda key, x: ({}, {"n": jnp.zeros(())}),
        lambda p, s, x, mode: (x, {"n": s["n"] + 1}),
    )
    model = jc.serial(gain, count)
    y, state = model.apply(*model.init(KEY, X), X, jc.eval_mode())
    assert_same((y, state), (2 * X, {"layer_1": {"n": np.float32(1)}}))


@pytest.mark.parametrize(
    ("child", "message"),
    [
        (jc.relu, r"jc\.relu\(\)"),
        (jc.conv, r"jc\.conv\(features, kernel_size\)"),
        (jax.nn.relu, r"jc\.elementwise\(jax\.nn\.relu\)"),
        ([jc.relu()], r"\*layers"),
        (stax.Dense(3), "stax"),
        (stax.Relu, "stax"),
        (None, "Expected a layer"),
    ],
)
def test_what_is_not_a_layer_is_told_what_to_write(child, message):
    with pytest.raises(TypeError, match=message):
        jc.serial(child)


def test_own_layers_must_keep_the_contract():
    for params in (X, {"pair": (X, X)}, {"a/b": X}):
        with pytest.raises(jc.LayerError, match="as dicts"):
            jc.layer(lambda p, x: x, lambda key, x, params=params: params).init(KEY, X)
    with pytest.raises(jc.LayerError, match=r"\(y, state\)"):
        run(jc.Layer(lambda key, x: ({}, {}), lambda p, s, x, mode: x), X)


def test_errors_carry_the_path():
    with pytest.raises(jc.LayerError, match=r"conv\(2, 3\) at 'body/conv_0'") as caught:
        jc.serial(body=jc.serial(jc.flatten(), jc.conv(2, 3))).init(KEY, X)
    assert caught.value.path == "body/conv_0"
    with pytest.raises(ZeroDivisionError, match="at body/elementwise_0"):
        jc.serial(body=jc.serial(jc.elementwise(lambda x: 1 / 0))).init(KEY, X)


def test_wrong_trees_are_refused_with_the_path():
    model, x = small_model(), blobs(2)[0]
    params, state = model.init(KEY, x)
    wrong = {
        "conv_0": [(state, params), small_model(width=5).init(KEY, x)],
        "batch_norm_0": [(params, {})],
        "relu_0": [(params | {"relu_0": {"w": X}}, state)],
        "dense_7": [(params | {"dense_7": {"w": X}}, state)],
        "tuple": [((params, state), state)],
    }
    for place, cases in wrong.items():
        for trees in cases:
            with pytest.raises(jc.LayerError, match=f"{place}.*swapped, or from another model"):
                model.apply(*trees, x, jc.eval_mode())


def test_a_model_prints_as_its_code():
    model = jc.serial(
        jc.cast(jnp.bfloat16),
        jc.conv(8, (3, 5), stride=2, kernel_init=jax.nn.initializers.ones),
        jc.residual(
            jc.remat(jc.parallel(jc.conv(8, 1), gate=jc.elementwise(jnp.sin), merge="sum"))
        ),
        jc.frozen(jc.normalize(np.zeros(8), 2.0)),
        **{"the head": jc.dense(2, jax.nn.relu, bias_init=jax.nn.initializers.ones)},
    )
    again, x = eval(repr(model), {**vars(jc), "jax": jax}), normal(1, 4, 4, 1)
    assert repr(again) == repr(model)
    assert_same(run(again, x), run(model, x))
    assert repr(jc.serial(jc.conv(8, 3), jc.dropout(0.5))) == "serial(conv(8, 3), dropout(0.5))"


def test_different_settings_print_differently():
    close = [0.99999, 0.999999, 1.0, 1, 0.1 + 0.2, 0.3, np.float32(0.3), (8,) * 30, (8,) * 31]
    assert len(set(map(format_setting, close))) == len(close)
    assert len(set(format_settings([*close, "1"]))) == len(close) + 1
    assert format_settings([0.99999, 0.999999, 1 / 3, 1 / 3]) == [
        "0.99999",
        "0.999999",
        "0.3333",
        "0.3333",
    ]
    first, second = jax.nn.initializers.he_normal(), jax.nn.initializers.lecun_normal()
    labels = format_settings([first, second, first])
    assert labels[0] == labels[2] != labels[1]


@pytest.mark.parametrize("zero", [0, np.int32(0), np.zeros((), np.int32)])
def test_state_that_starts_as_an_integer_takes_the_dtype_that_training_gives_it(zero):
    def apply(params, state, x, mode):
        if not mode.training:
            return x, state
        return x, {"mean": 0.5 * state["mean"] + 0.5 * x.mean(), "calls": state["calls"] + 1}

    model = jc.serial(jc.Layer(lambda key, x: ({}, {"mean": zero, "calls": zero}), apply))
    _, state = model.init(KEY, X.astype(jnp.bfloat16))
    dtypes = {name: jnp.result_type(leaf) for name, leaf in state["layer_0"].items()}
    assert dtypes == {"mean": jnp.float32, "calls": jnp.int32}
    trained = model.apply(*model.init(KEY, X), jnp.ones((2, 3)), jc.train_mode())[1]
    assert jc.transfer(model, KEY, X, {}, trained)[1] == {"layer_0": {"mean": 0.5, "calls": 1}}


def test_stateless():
    init, apply = jc.stateless(jc.dense(2))
    assert_same(apply(init(KEY, X), X), run(jc.dense(2), X))
    with pytest.raises(jc.LayerError, match="batch_norm_0/mean"):
        jc.stateless(jc.serial(jc.batch_norm())).init(KEY, X)
    _, apply = jc.stateless(jc.dropout(0.5))
    with pytest.raises(jc.LayerError, match="no key"):
        apply({}, X)
    assert_same(apply({}, X, jc.eval_mode()), X)


def test_a_wrapper_around_a_layers_apply_is_kept():
    @functools.wraps(jc.relu().apply)
    def doubled(params, state, x, mode):
        return 2 * x, state

    assert_same(run(jc.Layer(jc.relu().init, doubled), X), 2 * X)


def test_habits_from_keras_and_stax_get_their_answers():
    for batch in (None, -1):
        with pytest.raises(jc.LayerError, match="For the batch, 1 will do"):
            jc.dense(2).init(KEY, (batch, 3))
    with pytest.raises(jc.LayerError, match="not the name 'relu'"):
        jc.dense(2, "relu")
