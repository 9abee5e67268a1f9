import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.core.matching import one_tree
from tests.helpers import KEY, assert_close, assert_same, jiggled, normal, run

X = normal(4, 3)
GAIN = jc.layer(lambda p, x: p["gain"] * x, lambda key, x: {"gain": jnp.ones(x.shape[-1])})
BODY = jc.serial(jc.remat(jc.dense(4)), jc.batch_norm(), jc.relu(), jc.residual(GAIN))
PLAIN = jc.serial(body=BODY, head=jc.dense(2))


@pytest.fixture(scope="module")
def weights():
    return jiggled(PLAIN.init(jax.random.key(1), X))


def test_it_is_the_same_layer_with_another_start(weights):
    model = jc.with_weights(PLAIN, *weights)
    assert repr(model) == repr(PLAIN)
    assert_same(model.init(KEY, X), weights)
    assert_same(jax.jit(model.init)(KEY, X), weights)
    assert_same(run(model, X), PLAIN.apply(*weights, X, jc.eval_mode())[0])
    assert jc.summary(model, X).rows == jc.summary(PLAIN, X).rows
    doubled = jax.tree.map(lambda leaf: 2 * leaf, weights)
    assert_same(jc.with_weights(model, *doubled).init(KEY, X), doubled)


def test_weights_hold_through_wrappers_surgery_and_nesting(weights):
    model = jc.with_weights(PLAIN, *weights)
    for changed in (
        jc.frozen(model),
        jc.remat(model),
        jc.replace(jc.remat(model), "body/dense_0", jc.frozen),
        jc.serial(first=jc.identity(), **model.children),
        jc.with_weights(jc.frozen(PLAIN), *weights),
    ):
        assert_same(one_tree(*changed.init(KEY, X)), one_tree(*weights))
    assert_same(jc.shared(model).init(KEY, (X, X)), weights)
    assert_same(jc.serial(inner=model).init(KEY, X), tuple({"inner": tree} for tree in weights))


def test_a_new_layer_and_what_transfer_calls_fresh_are_drawn(weights):
    model, drawn = jc.with_weights(PLAIN, *weights), PLAIN.init(KEY, X)[0]
    expected = weights[0] | {"head": drawn["head"]}, weights[1]
    assert_same(jc.replace(model, "head", lambda _: jc.dense(2)).init(KEY, X), expected)
    twice = jc.with_weights(model, *weights)
    assert_close(jc.transfer(twice, KEY, X, *weights, fresh="head"), expected, 1e-6)
    params, _ = jc.transfer(model, KEY, X, *weights, fresh="body/dense_0")
    assert_close(params["body"]["dense_0"], drawn["body"]["dense_0"], 1e-6)


def test_weights_of_another_model_are_refused(weights):
    params, state = weights
    cases = {
        r"head/bias has shape \(3,\), not \(2,\)": params | {"head": {"bias": np.ones(3)}},
        "head/kernel is missing": {"body": params["body"]},
        "tail/bias is left over": params | {"tail": {"bias": np.ones(3)}},
        "head is left over": params | {"head": np.ones(3)},
        "relu_0/slope is left over": params | {"body": params["body"] | {"relu_0": {"slope": X}}},
        "as dicts": weights,
    }
    for message, wrong in cases.items():
        with pytest.raises(jc.LayerError, match=message):
            jc.with_weights(PLAIN, wrong, state)
    with pytest.raises(jc.LayerError, match=r"'body/dense_0'.*\(3, 4\), not \(5, 4\)"):
        jc.with_weights(PLAIN, params, state).init(KEY, (1, 5))
    with pytest.raises(jc.LayerError, match="gain is missing"):
        jc.with_weights(GAIN, {}, {}).init(KEY, X)


def test_neither_the_given_arrays_nor_the_returned_ones_are_the_layers_own():
    for given in (np.ones(3, np.float32), jnp.ones(3)):
        layer = jc.with_weights(jc.layer_scale(), {"scale": given}, {})
        if isinstance(given, np.ndarray):
            given[:] = 5
        else:
            given.delete()
        layer.init(KEY, X)[0]["scale"].delete()
        assert layer.init(KEY, X)[0]["scale"].tolist() == [1, 1, 1]
