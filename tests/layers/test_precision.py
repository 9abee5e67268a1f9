"""In bfloat16, a sum of ones stalls at 256. No gradient may be summed that way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import KEY, jiggled, normal, quickly
from tests.layers.catalogue import CATALOGUE

GATE = jc.serial(jc.global_avg_pool(keep_axes=True), jc.sigmoid())
#: Layers in which one value of the input reaches far more than 256 of the output.
FANNING_OUT = {
    "gate": (jc.parallel(jc.identity(), GATE, merge="product"), (1, 48, 48, 2)),
    "nearest": (jc.upsample((1500,)), (1, 2, 2)),
    "linear": (jc.upsample((1500,), "linear"), (1, 2, 2)),
    "replicate": (jc.pad(40, "replicate"), (1, 2, 2, 2)),
    "conv replicate": (jc.conv(1, 1, padding=40, padding_mode="replicate"), (1, 2, 2, 2)),
    "conv": (jc.conv(300, 3), (1, 3, 3, 1)),
    "conv_transpose": (jc.conv_transpose(300, 3), (1, 3, 3, 1)),
    "crop": (jc.random_crop(400, padding_mode="replicate"), (1, 40, 40, 1)),
    "max_pool": (jc.max_pool((1500,), stride=1, padding="same"), (1, 1500, 1)),
    "avg_pool": (jc.avg_pool((1500,), stride=1, padding="same"), (1, 1500, 1)),
    "adaptive_avg_pool": (jc.adaptive_avg_pool((600,)), (1, 2, 1)),
    "long rnn": (jc.rnn(2), (1, 1500, 2)),
    "long lstm": (jc.lstm(2), (1, 1500, 2)),
    "long gru": (jc.gru(2), (1, 1500, 2)),
}


def half_and_full(layer, x):
    """The gradients for params and input of the sum of the outputs, in bfloat16 and in float32."""

    def total(params, x, state, dtype):
        y, _ = layer.apply(params, state, x.astype(dtype), jc.train_mode(KEY))
        return y.astype(jnp.float32).sum()

    def both(params, state):
        return [jax.grad(total, (0, 1))(params, x, state, d) for d in (jnp.bfloat16, jnp.float32)]

    # Positive weights, so that the terms of a sum do not cancel.
    shapes = jax.eval_shape(layer.init, KEY, x)
    return quickly(both, *jiggled(jax.tree.map(lambda a: np.full(a.shape, 0.1, a.dtype), shapes)))


def assert_agree(half, full):
    for got, expected in zip(jax.tree.leaves(half), jax.tree.leaves(full), strict=True):
        assert abs(got - expected).max() <= 0.02 * max(abs(expected).max(), 1)


def exact_in_bfloat16(x):
    return x.astype(jnp.bfloat16).astype(np.float32)


def has_params(name):
    make, shape = CATALOGUE[name]
    return bool(jax.eval_shape(lambda: make(0.3).init(KEY, shape))[0])


@pytest.mark.parametrize("name", [name for name in CATALOGUE if has_params(name)])
def test_weights_gradients_sum_over_the_batch_in_float32(name):
    make, shape = CATALOGUE[name]
    x = exact_in_bfloat16(0.2 * normal(3000, *shape[1:]) + (-1 if name == "prelu" else 0.5))
    half, full = half_and_full(make(0.3), x)
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(full[0])) > 1000
    assert_agree(half[0], full[0])


@pytest.mark.parametrize("name", FANNING_OUT)
def test_gradients_sum_over_positions_in_float32(name):
    layer, shape = FANNING_OUT[name]
    assert_agree(*half_and_full(layer, exact_in_bfloat16(0.5 + 0.2 * normal(*shape))))
