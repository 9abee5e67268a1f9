"""Attention, embeddings, and instance and spectral norm."""

import jax
import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, assert_same, jiggled, normal, quickly

EVAL, TRAIN = jc.eval_mode(), jc.train_mode()


def weights_and_output(layer, x):
    params = jiggled(quickly(lambda: layer.init(KEY, x))[0])
    return params, quickly(lambda params, x: layer.apply(params, {}, x, EVAL)[0], params, x)


def affine(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def test_attention():
    x = normal(1, 2, 3, 4)
    params, y = weights_and_output(jc.attention(2), x)
    query, key, value = np.split(affine(params["qkv"], x.reshape(6, 4)), 3, -1)
    heads = []
    for head in slice(0, 2), slice(2, 4):
        weights = np.exp(query[:, head] @ key[:, head].T / np.sqrt(2))
        heads.append(weights / weights.sum(1, keepdims=True) @ value[:, head])
    assert_close(y, affine(params["output"], np.hstack(heads)).reshape(x.shape))


def test_squeeze_excite():
    x = normal(2, 5, 4)
    params, y = weights_and_output(jc.squeeze_excite(2, gate=jc.tanh()), x)
    hidden = np.maximum(affine(params["reduce"], x.mean(1, keepdims=True)), 0)
    assert_close(y, x * np.tanh(affine(params["expand"], hidden)))


def test_an_index_outside_the_table_never_gives_a_row():
    layer = jc.embedding(3, 2)
    params, state = layer.init(KEY, np.array([0]))
    y, _ = quickly(layer.apply, params, state, np.array([2, 3, -1]), EVAL)
    assert_same(y[0], params["table"][2])
    assert np.isnan(y[1:]).all()
    with pytest.raises(jc.LayerError, match="from 0 to 2, but got -1"):
        layer.apply(params, state, np.array([2, -1]), EVAL)


def test_spectral_norm_follows_a_kernel_that_starts_at_zero():
    layer, x = jc.spectral_norm(jc.dense(3, kernel_init=jax.nn.initializers.zeros)), np.eye(4)
    params, state = layer.init(KEY, x)
    step = jax.jit(layer.apply)
    y, state = step(params, state, x, TRAIN)
    assert not y.any()
    params["kernel"] = 10 * normal(4, 3)
    for _ in range(30):
        y, state = step(params, state, x, TRAIN)
    assert_close(y, params["kernel"] / np.linalg.norm(params["kernel"], 2), 1e-4)
    assert_same(step(jiggled(params), state, x, EVAL)[1], state)


def test_spectral_norm_of_a_model_keeps_its_paths_fields_and_given_weights():
    model, shape = jc.serial(jc.conv(2, 3), jc.relu(), jc.frozen(jc.dense(2))), (1, 4, 4, 1)
    params, state = jiggled(quickly(lambda: model.init(KEY, shape)))
    normalized = jc.spectral_norm(jc.with_weights(model, params, state))
    got, vectors = quickly(lambda: normalized.init(KEY, shape))
    assert_same(got, params)
    assert {name: sorted(tree) for name, tree in vectors.items()} == {
        "conv_0": ["u", "v"],
        "dense_0": ["bias", "kernel", "u", "v"],
    }
    assert jc.summary(normalized, shape).rows[-1].receptive_field == (3, 3)
    drawn, _ = jc.transfer(normalized, KEY, shape, got, vectors, fresh="conv_0")
    assert not drawn["conv_0"]["bias"].any()


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (lambda: jc.attention(3), (1, 2, 4), "4 channels into 3 heads"),
        (lambda: jc.attention(2), (1, 4), "spatial axes"),
        (lambda: jc.squeeze_excite(0), (1, 2, 4), "squeeze_excite.*features must be"),
        (lambda: jc.embedding(3, 2), (1,), "needs integers"),
        (lambda: jc.instance_norm(), (1, 4), "more than one position"),
        (lambda: jc.spectral_norm(jc.relu()), (1, 4), "convolution or a dense layer"),
    ],
)
def test_mistakes_are_named(build, shape, message):
    with pytest.raises(jc.LayerError, match=message):
        jc.summary(build(), shape)
