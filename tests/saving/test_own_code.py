"""A user's code is refused when it is saved, unless a named factory made it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import jaxcnn as jc
from tests.helpers import KEY
from tests.saving.common import any_weights, round_trip

X = (2, 3)


@jc.factory
def swish(beta=1.0):
    return jc.elementwise(lambda x: x * jax.nn.sigmoid(beta * x))


@jc.factory
def block(width, /, *rates, after=None, **options):
    steps = [jc.serial(jc.dense(width, **options), swish(2.0), jc.dropout(rate)) for rate in rates]
    end = after or jc.identity()
    return jc.module(lambda m, x: m.end(sum(step(x) for step in m.steps)), steps=steps, end=end)


@jc.factory
def gain(start):
    own = jc.layer(lambda p, x: p["gain"] * x, lambda key, x: {"gain": jnp.asarray(start)})
    return jc.remat(own)


def shift(by=0.0, times=1):
    def apply(params, state, x, mode):
        return x + by * times, state

    return jc.Layer(lambda key, x: ({}, {}), apply, kind="shift", settings={"by": by})


def relu(x):
    return x


def doubled(params, state, x, mode):
    return 2 * x, state


@pytest.mark.parametrize(
    "layer",
    [
        jc.elementwise(relu),
        jc.layer(lambda params, x: x),
        jc.dense(2, lambda x: x),
        jc.dense(2, jc.elementwise(lambda x: x)),
        jc.dense(2, kernel_init=lambda key, shape, dtype: jnp.ones(shape)),
        jc.elementwise(functools.partial(relu)),
        jc.parallel(jc.relu(), merge=lambda x: x),
        jc.frozen(jc.module(lambda m, x: m.a(x), a=jc.relu())),
        jc.Layer(jc.relu().init, doubled),
        jc.Layer(jc.relu().init, doubled, kind="relu", op=jc.relu().op),
        jc.Layer(jc.relu().init, doubled, kind="doubled"),
        dataclasses.replace(jc.relu(), apply=doubled),
        dataclasses.replace(swish(), apply=doubled),
        dataclasses.replace(shift(), apply=doubled),
        swish(lambda: 1),
        swish(object()),
    ],
)
def test_code_is_refused_with_its_path_and_nothing_is_written(tmp_path, layer):
    model = jc.serial(body=jc.remat(jc.serial(jc.relu(), mine=layer)))
    with pytest.raises(jc.LayerError, match=r"at 'body/mine': cannot be saved.*jc\.factory"):
        jc.save(tmp_path / "model", {}, {}, model=model)
    assert not list(tmp_path.iterdir())


def test_a_factory_is_needed_by_name_and_not_those_that_it_calls(tmp_path):
    model = jc.serial(block(3, 0.1, 0.2, after=jc.dense(2), use_bias=False), g=gain(0.5))
    assert repr(round_trip(tmp_path, model, X, [block, gain]).model) == repr(model)
    with pytest.raises(jc.LayerError, match=r"first.* at 'g'.*layers=\{'gain'"):
        jc.load_model(tmp_path / "first", {"block": block})


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("steps_0/dense_0", jc.frozen),
        ("steps_0/dense_0", jc.spectral_norm),
        ("steps_0/swish_0", lambda old: jc.serial(old, jc.tanh())),
        ("steps_1", lambda old: jc.dense(3)),
        ("steps_1", lambda old: jc.remat(jc.replace(old, "dense_0", jc.frozen))),
        ("", jc.frozen),
    ],
)
def test_surgery_inside_a_factorys_layer(tmp_path, path, change):
    model = jc.replace(block(3, 0.1, 0.2), path, change)
    assert repr(round_trip(tmp_path, model, X, [block]).model) == repr(model)
    assert repr(model) != repr(block(3, 0.1, 0.2))


def test_any_function_may_stand_in_for_a_factory(tmp_path):
    layers = {"swish": lambda beta: jc.elementwise(lambda x: x * jax.nn.sigmoid(beta * x))}
    round_trip(tmp_path, jc.serial(swish(2.0), swish(3.0)), X, layers)


def test_a_loaded_layer_may_be_saved_beside_a_new_one_of_its_factory(tmp_path):
    loaded = round_trip(tmp_path, swish(2.0), X, [swish]).model
    round_trip(tmp_path, jc.serial(loaded, swish(3.0)), X, [swish])


def test_two_factories_of_one_name_are_refused(tmp_path):
    other = jc.factory(functools.wraps(relu)(lambda x: jc.tanh()))
    other.__name__ = "swish"
    with pytest.raises(jc.LayerError, match=r"at 'second'.*same name"):
        jc.save(tmp_path / "model", {}, {}, model=jc.serial(first=swish(), second=other(1)))


def test_a_layer_may_name_its_factory_and_settings_itself(tmp_path):
    model = jc.serial(shift(2.0, times=3))
    jc.save(tmp_path / "model", {}, {}, model=model)
    with pytest.raises(jc.LayerError, match="without its argument 'times'"):
        jc.load_model(tmp_path / "model", [shift])
    saved = jc.load_model(tmp_path / "model", {"shift": functools.partial(shift, times=3)})
    assert saved.model.apply({}, {}, jnp.zeros(1), jc.eval_mode())[0].tolist() == [6]


def test_a_factory_with_a_built_in_name_is_never_taken_for_that_layer(tmp_path):
    @jc.factory
    def tanh():
        return jc.relu()

    model = jc.serial(tanh(), jc.tanh())
    round_trip(tmp_path, model, X, [tanh])
    with pytest.raises(jc.LayerError, match="not jaxcnn's"):
        jc.load_model(tmp_path / "first")


HEAD = jc.serial(jc.frozen(jc.dense(3)), jc.softmax())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": jc.serial(jc.dense(3))}, "do not fit"),
        ({"classes": ["a", "b"]}, "2 names, but the model has 3"),
        ({"classes": "abc"}, "must list"),
        ({"classes": {"a", "b", "c"}}, "must list"),
        ({"classes": 3}, "must list"),
        ({"classes": ["a", None, "c"]}, "must list"),
        ({"preprocess": lambda image: image}, "preprocess holds a function of your own"),
        ({"preprocess": jc.dense(2)}, "preprocess has weights"),
        ({"model": None, "classes": ["a"]}, "model="),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jc.save(tmp_path / "model", *any_weights(HEAD, X), **{"model": HEAD} | options)
    assert not list(tmp_path.iterdir())


def test_weights_alone_are_no_model_and_a_layer_is_no_factory(tmp_path):
    jc.save(tmp_path / "weights", *jc.relu().init(KEY, X))
    with pytest.raises(ValueError, match=r"no model.*jc\.load"):
        jc.load_model(tmp_path / "weights")
    with pytest.raises(TypeError, match="functions that make"):
        jc.load_model(tmp_path / "weights", {"swish": swish()})
