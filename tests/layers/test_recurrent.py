import jax
import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, jiggled, normal, run

KINDS = ["rnn", "lstm", "gru"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_the_equations(kind, p, x):
    h = c = np.zeros((len(x), len(p["recurrent_kernel"])))
    for step in x.swapaxes(0, 1):
        given, recalled = (
            step @ p["kernel"] + p["bias"],
            h @ p["recurrent_kernel"] + p.get("recurrent_bias", 0),
        )
        if kind == "rnn":
            h = np.tanh(given + recalled)
        elif kind == "lstm":
            i, f, g, o = np.split(given + recalled, 4, 1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        else:
            r, z, _ = np.split(sigmoid(given + recalled), 3, 1)
            n = np.tanh(np.split(given, 3, 1)[2] + r * np.split(recalled, 3, 1)[2])
            h = (1 - z) * n + z * h
        yield h


@pytest.mark.parametrize("kind", KINDS)
def test_equations_last_step_and_reverse(kind):
    make, x = getattr(jc, kind), normal(2, 6, 3)
    params = jiggled(make(4).init(KEY, x)[0])
    expected = np.stack(list(by_the_equations(kind, params, x)), 1)
    assert_close(run(make(4), x, **params), expected)
    assert_close(run(make(4, last=True), x, **params), expected[:, -1])
    assert_close(run(make(4, reverse=True), x[:, ::-1], **params), expected[:, ::-1])


@pytest.mark.parametrize("kind", KINDS)
def test_two_halves_equal_the_whole(kind):
    layer, x = getattr(jc, kind)(4, carry=True), normal(2, 6, 3)
    whole, end = run(layer, (x, None))
    first, middle = run(layer, (x[:, :3], None))
    second, carry = run(layer, (x[:, 3:], middle))
    assert_close((np.concatenate([first, second], 1), carry), (whole, end))
    with pytest.raises(jc.LayerError, match="needs a carry of"):
        run(layer, (x, jax.tree.map(lambda a: a[:1], middle)))


def test_it_can_follow_a_convolution():
    assert run(jc.serial(jc.conv(5, (3,), stride=2), jc.gru(4)), normal(2, 8, 3)).shape == (2, 4, 4)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.soft_sign])
def test_an_rnn_applies_the_activation_that_it_is_given(activation):
    layer, x = jc.rnn(4, activation=activation, use_bias=False, last=True), normal(2, 2, 3)
    params = layer.init(KEY, x)[0]
    first, second = (x @ params["kernel"]).swapaxes(0, 1)
    expected = activation(second + activation(first) @ params["recurrent_kernel"])
    assert_close(run(layer, x, **params), expected)
