"""In bfloat16, a sum of ones stalls at 256. No gradient may be summed that way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_same, jiggled, normal, quickly
from tests.layers.catalogue import CATALOGUE

#: By the rank of the input. XLA adds up to 32 values of each axis in a row, so a sum stalls only
#: where it runs over several axes.
MANY_POSITIONS = {2: (4, 32, 32), 3: (1024, 32), 4: (4, 32, 32), 5: (4, 8, 8, 8)}

GATED = jc.parallel(jc.identity(), jc.global_avg_pool(keep_axes=True), merge="product")
#: Layers in which one value reaches far more than 256 of the output.
FANNING_OUT = {
    "gate": (GATED, (1, 32, 32, 2)),
    "linear": (jc.upsample(32, "linear"), (1, 2, 2, 2)),
    "conv": (jc.conv(300, 3), (1, 3, 3, 1)),
    "conv_transpose": (jc.conv_transpose(300, 3), (1, 3, 3, 1)),
    "max_pool": (jc.max_pool((1500,), stride=1, padding="same"), (1, 1500, 1)),
    "avg_pool": (jc.avg_pool((1500,), stride=1, padding="same"), (1, 1500, 1)),
    "adaptive_avg_pool": (jc.adaptive_avg_pool((600,)), (1, 2, 1)),
    "long rnn": (jc.rnn(2), (1, 1500, 2)),
    "long lstm": (jc.lstm(2), (1, 1500, 2)),
    "long gru": (jc.gru(2), (1, 1500, 2)),
}
#: Layers that only copy values, some of them many times.
COPYING = {
    "nearest": jc.upsample(16),
    "replicate": jc.pad(16, "replicate"),
    "reflect": jc.pad(16, "reflect"),
    "circular": jc.pad(16, "circular"),
    "crop": jc.random_crop(16, padding_mode="replicate"),
    "overlapping pool": jc.max_pool(5, stride=1, padding="same"),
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


@pytest.mark.parametrize(
    "name", [name for name in CATALOGUE if name != "layer" and has_params(name)]
)
def test_weights_gradients_sum_over_the_batch_in_float32(name):
    make, shape = CATALOGUE[name]
    x = exact_in_bfloat16(
        0.2 * normal(*MANY_POSITIONS[len(shape)], shape[-1]) + (-1 if name == "prelu" else 0.5)
    )
    half, full = half_and_full(make(0.3), x)
    assert max(abs(leaf).max() for leaf in jax.tree.leaves(full[0])) > 256
    assert_agree(half[0], full[0])


@pytest.mark.parametrize("name", FANNING_OUT)
def test_gradients_sum_over_positions_in_float32(name):
    layer, shape = FANNING_OUT[name]
    assert_agree(*half_and_full(layer, exact_in_bfloat16(0.5 + 0.2 * normal(*shape))))


@pytest.mark.parametrize("name", COPYING)
def test_the_gradient_of_a_copied_value_is_rounded_once(name):
    def gradient(x):
        y, pull = jax.vjp(lambda x: COPYING[name].apply({}, {}, x, jc.train_mode(KEY))[0], x)
        # Whole numbers, whose sums are exact in float32 in any order.
        return pull(np.round(30 * abs(normal(*y.shape))).astype(y.dtype))[0]

    x = exact_in_bfloat16(normal(4, 6, 6, 2))
    half, full = quickly(lambda x: (gradient(x.astype(jnp.bfloat16)), gradient(x)), x)
    assert full.max() > 256
    assert_same(half, full.astype(jnp.bfloat16))
