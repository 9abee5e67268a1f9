"""Values that leave the range of their dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import calls, loss_scaling
from jaxcnn.training.carry import float_vectors
from tests.helpers import KEY, assert_close, linear_model, normal
from tests.training.common import DATA, SGD, X, fit


def keeping(start, update):
    """A linear model that also keeps `update(value, x)` in its state."""
    keeper = jc.Layer(
        lambda key, x: ({}, {"value": start}),
        lambda params, state, x, mode: (x, {"value": update(state["value"], x)}),
    )
    return jc.serial(linear_model(), keeper=keeper)


def test_divergence_names_its_step_and_keeps_the_last_epoch():
    rate = optax.piecewise_constant_schedule(0.1, {5: 1e30, 6: 1e30})
    with pytest.raises(jc.DivergenceError, match="step 8, in epoch 2") as caught:
        fit(optimizer=optax.sgd(rate), epochs=3)
    assert_close(caught.value.run.params, fit().params)
    with pytest.raises(jc.DivergenceError, match="step 1,"):
        fit(optimizer=optax.sgd(np.inf), batch_size=64)


@pytest.mark.parametrize("seconds", [0, 1e9])
def test_state_that_overflows_is_divergence_at_its_own_step(seconds, monkeypatch):
    monkeypatch.setattr(calls, "_SECONDS_PER_CALL", seconds)
    with pytest.raises(jc.DivergenceError, match="step 7, in epoch 2") as caught:
        fit(keeping(jnp.ones(()), lambda value, x: value * 1e6), epochs=3)
    assert caught.value.run.state["keeper"]["value"] == pytest.approx(1e24)


def test_an_optimizers_moments_that_overflow_are_divergence():
    def steep(outputs, targets):
        return 1e30 * jc.losses.cross_entropy(outputs, targets)

    with pytest.raises(jc.DivergenceError, match="step 1,"):
        fit(optimizer=optax.adam(0.1), loss=steep)


def test_state_may_hold_infinity_from_the_start():
    least = keeping(jnp.full(2, jnp.inf), lambda value, x: value.at[0].min(x.min()))
    assert np.isfinite(fit(least).state["keeper"]["value"]).tolist() == [True, False]


def test_state_that_starts_as_an_integer_takes_float_values():
    model = keeping(0, lambda value, x: value + 0.25)
    given = {"params": model.init(KEY, X)[0], "state": {"keeper": {"value": 0}}}
    for run in (fit(model), fit(model, **given)):
        assert run.state["keeper"]["value"] == 1


def test_an_example_of_one_sample_starts_a_model_that_needs_more():
    init, step = jc.trainer(jc.serial(keeping(0.0, lambda n, x: n + 1), jc.batch_norm()), SGD)
    carry, _ = jax.jit(step)(init(KEY, X[:1]), DATA, KEY)
    assert carry.state["serial_0"]["keeper"]["value"] == 1


def test_an_optimizers_state_that_starts_as_an_integer_takes_float_values():
    def update(updates, state, params):
        return updates, {"total": state["total"] + jnp.full(2, 0.25), "count": state["count"] + 1}

    summing = optax.GradientTransformation(lambda params: {"total": 0, "count": 0}, update)
    state = fit(optimizer=optax.chain(summing, optax.sgd(0.1))).opt_state[0]
    assert (state["total"].tolist(), state["count"].dtype) == ([1, 1], np.int32)


@pytest.mark.parametrize("size", [1e-9, 1e4], ids=["would vanish", "would overflow"])
def test_float16_gradients_are_scaled_into_range_with_no_step_lost(size):
    def change(dtype):
        model = jc.serial(jc.cast(dtype), jc.dense(8), jc.dense(3))
        options = {"data": (100 * normal(64, 4), DATA[1]), "batch_size": 64}
        run = fit(
            model, optax.sgd(1e-3 / size), loss=lambda y, t: size * y[:, 0] * (1 + t), **options
        )
        return optax.tree.sub(run.params, model.init(KEY, (1, 4))[0])

    assert_close(change(jnp.float16), change(jnp.float32), 5e-3)


def test_the_loss_scale_grows_again(monkeypatch):
    monkeypatch.setattr(loss_scaling, "_STEPS_BEFORE_DOUBLING", 2)
    model = jc.serial(jc.cast(jnp.float16), jc.dense(1))
    init, step = jc.trainer(model, optax.sgd(0.0), loss=lambda y, size: size * y[:, 0])
    x, step = np.ones((1, 1), np.float32), jax.jit(step)
    carry, scales = init(KEY, x), []
    for size in (8, 1, 1, 1, 1):
        carry, _ = step(carry, (x, np.float32([size])), KEY)
        scales.append(int(np.log2(carry.loss_scale.scale)))
    assert scales == [12, 12, 13, 13, 14]


def test_every_float_is_watched_whatever_its_size_or_dtype():
    tree = [np.ones(3, "float32"), np.ones((2, 2), "float16"), np.ones(2**16 + 1, "float32")]
    assert sum(vector.size for vector in float_vectors([*tree, np.arange(5)])) == 2**16 + 8
    for leaf in tree:
        leaf.flat[-1] = np.inf
        assert not all(np.isfinite(vector).all() for vector in float_vectors(tree))
        leaf.flat[-1] = 1
