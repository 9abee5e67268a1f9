"""Optimizers as optax describes them, and the weights that they mean."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxcnn as jc
from tests.helpers import KEY, assert_close, assert_same, linear_model, normal, small_model
from tests.training.common import DATA, HELD_OUT, SGD, X, Y, fit

CLIP = optax.clip_by_global_norm(10.0)
ONE_BATCH = {"batch_size": 64}


def needs_value(updates, state, params, *, value):
    return jax.tree.map(lambda update: -0.1 * value * update, updates), state


OPTIMIZERS = {
    "lbfgs": optax.lbfgs(),
    "polyak": optax.polyak_sgd(0.5),
    "backtracking": optax.chain(optax.sgd(0.5), optax.scale_by_backtracking_linesearch(5)),
    "chained sam": optax.chain(CLIP, contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True)),
    "chained sophia": optax.chain(CLIP, contrib.sophia(0.02), contrib.reduce_on_plateau()),
    "multi-step": optax.MultiSteps(SGD, 2),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1),
    "noisy": optax.noisy_sgd(0.1, 1e-6, key=0),
    "own": optax.GradientTransformationExtraArgs(lambda params: (), needs_value),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_trains_and_resumes(name, tmp_path):
    for epochs in (2, 4):
        run = fit(optimizer=OPTIMIZERS[name], epochs=epochs, checkpoint=tmp_path, resume=True)
    assert run.history["loss"][-1] < 0.8 * run.history["loss"][0]


def test_an_optimizer_of_per_example_gradients_is_refused():
    with pytest.raises(ValueError, match="a gradient for each sample"):
        fit(optimizer=optax.chain(CLIP, contrib.dpsgd(0.1, 1.0, 0.1, 0)))


def test_an_optimizers_own_error_is_not_swallowed():
    def update(updates, state, params, **extras):
        if "value" in extras:
            raise TypeError("a mistake of my own")
        return updates, state

    with pytest.raises(TypeError, match="my own"):
        fit(optimizer=optax.GradientTransformationExtraArgs(lambda params: (), update))


def by_hand(optimizer, steps, wrap=lambda params: params, unwrap=lambda params: params):
    """The params and the state after full batches in optax's own loop."""
    model = linear_model()
    params, _ = model.init(KEY, X)

    @jax.jit
    def step(params, opt_state):
        def loss(params):
            return jc.losses.cross_entropy(model.apply(params, {}, X, jc.eval_mode())[0], Y).mean()

        updates, opt_state = optimizer.update(jax.grad(loss)(unwrap(params)), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    carry = wrap(params), optimizer.init(params)
    for _ in range(steps):
        carry = step(*carry)
    return carry


def assert_scored(run, model):
    scores = jc.evaluate(model, run.params, run.state, HELD_OUT)
    assert scores["loss"] == pytest.approx(run.scores["val_loss"], rel=1e-5)


def test_lookahead_gives_its_slow_weights():
    optimizer = optax.chain(CLIP, optax.lookahead(SGD, 2, 0.5))
    run = fit(optimizer=optimizer, epochs=3, validation=HELD_OUT, **ONE_BATCH)
    pair, _ = by_hand(optimizer, 3, optax.LookaheadParams.init_synced, lambda pair: pair.fast)
    assert_close((run.params, run.last[0]), (pair.slow, pair.fast))
    assert_scored(run, linear_model())
    with pytest.raises(ValueError, match="inside the lookahead"):
        fit(optimizer=optax.chain(optax.add_decayed_weights(0.1), optimizer))


@pytest.mark.parametrize(("steps", "synced"), [(3, 2), (4, 4)])
def test_sam_never_gives_its_perturbed_weights(steps, synced):
    optimizer = contrib.sam(SGD, optax.chain(contrib.normalize(), optax.sgd(0.5)))
    run = fit(optimizer=optimizer, epochs=steps, validation=HELD_OUT, **ONE_BATCH)
    assert_close(run.params, by_hand(optimizer, synced)[0])
    assert_scored(run, linear_model())


def test_schedule_free_gives_its_point_of_evaluation():
    optimizer = contrib.schedule_free_sgd(0.5, b1=0.5)
    run = fit(optimizer=optimizer, epochs=4, validation=HELD_OUT, **ONE_BATCH)
    params, opt_state = by_hand(optimizer, 4)
    assert_close(run.params, contrib.schedule_free_eval_params(opt_state, params))
    assert_close(run.last[0], params)
    assert_scored(run, linear_model())
    assert_close(fit(optimizer=optax.flatten(optimizer), epochs=4, **ONE_BATCH).params, run.params)


def test_schedule_free_on_some_of_the_weights():
    labels = {"dense_0": {"kernel": "free", "bias": "plain"}}
    optimizer = optax.partition({"free": contrib.schedule_free_sgd(0.5), "plain": SGD}, labels)
    run = fit(optimizer=optimizer)
    result, last = run.params["dense_0"], run.last[0]["dense_0"]
    z = optax.tree.get(run.opt_state, "z")["dense_0"]["kernel"]
    assert_close(result, {"kernel": (last["kernel"] - 0.1 * z) / 0.9, "bias": last["bias"]})


def test_ema_is_the_weighted_mean_of_the_steps_and_the_result(tmp_path):
    steps = []
    options = {"validation": HELD_OUT, "callback": lambda run: steps.append(run.last[0])}
    run = fit(epochs=3, ema=0.5, checkpoint=tmp_path, **ONE_BATCH, **options)
    assert_close(run.params, jax.tree.map(lambda a, b, c: (a + 2 * b + 4 * c) / 7, *steps))
    assert_same(run.ema, run.params)
    assert_same(jc.load(tmp_path / "run-0000.safetensors"), (run.params, run.state))
    assert_scored(run, linear_model())


@pytest.mark.parametrize(
    ("decay", "options"),
    [
        (0.9, {"ema": 0.99}),
        (0.999, {"ema": 0.9}),
        (0.9, {"optimizer": contrib.schedule_free_sgd()}),
    ],
)
def test_the_result_has_statistics_that_fit_it(decay, options):
    counter = jc.Layer(
        lambda key, x: ({}, {"calls": jnp.zeros(()), "steps": jnp.int32(0)}),
        lambda params, state, x, mode: (x, {name: n + mode.training for name, n in state.items()}),
    )
    body = linear_model(5)
    model = jc.serial(body=body, norm=jc.batch_norm(decay), fixed=jc.frozen(jc.dense(3)), n=counter)
    run = fit(model, epochs=4, validation=HELD_OUT, **ONE_BATCH, **options)
    hidden = jc.predict(body, run.params["body"], {}, X)
    assert_close(run.state["norm"], {"mean": hidden.mean(0), "var": hidden.var(0, ddof=1)}, 0.02)
    assert_same([run.state["fixed"], run.state["n"]], [run.last[1]["fixed"], run.last[1]["n"]])
    assert_scored(run, model)


def test_averaging_does_not_disturb_training():
    plain, averaged = (fit(small_model(), epochs=2, ema=ema) for ema in (None, 0.9))
    assert_close(averaged.last, (plain.params, plain.state))


def scales_by_epoch(optimizer, **options):
    scales = []
    fit(
        optimizer=optimizer,
        callback=lambda run: scales.append(float(optax.tree.get(run.opt_state, "scale"))),
        **options,
    )
    return scales


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: optax.MultiSteps(inner, 3)])
def test_reduce_on_plateau_counts_epochs_of_validation_loss(wrap):
    optimizer = wrap(optax.chain(SGD, contrib.reduce_on_plateau(0.5, patience=2)))
    worsening = (X, (Y + 1) % 3)
    assert scales_by_epoch(optimizer, epochs=5, validation=worsening) == [1, 1, 0.5, 0.5, 0.25]
    assert scales_by_epoch(optimizer, epochs=5) == [1] * 5


def test_no_step_is_slowed_before_a_plateau():
    watched = optax.chain(SGD, contrib.reduce_on_plateau(patience=1))
    assert_close(fit(optimizer=watched, epochs=3).params, fit(epochs=3).params)


def test_reduce_on_plateau_that_accumulates_gets_each_batchs_loss():
    plateau = contrib.reduce_on_plateau(0.5, patience=1, accumulation_size=2)
    assert scales_by_epoch(optax.chain(optax.sgd(0.0), plateau), data=[DATA] * 4, epochs=2) == [
        0.5,
        0.125,
    ]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(SGD, 1),
        optax.MultiSteps(SGD, 1, should_skip_update_fn=optax.skip_not_finite),
        optax.chain(optax.zero_nans(), SGD),
    ],
    ids=["apply_if_finite", "skip_not_finite", "zero_nans"],
)
def test_an_optimizer_that_skips_bad_batches_goes_on(optimizer):
    model = jc.serial(jc.elementwise(jnp.log), jc.batch_norm(), jc.dense(3))
    good, bad = (abs(normal(8, 2)) + 0.1, Y[:8]), (-np.ones((8, 2), np.float32), Y[:8])
    run, clean = fit(model, optimizer, [good, bad, good]), fit(model, SGD, [good, good])
    assert_close((run.params, run.state, run.history), (clean.params, clean.state, clean.history))
    averaged = fit(model, optimizer, [good, bad, good], ema=0.5)
    assert_close(averaged.state["batch_norm_0"]["mean"], np.log(good[0]).mean(0), 1e-3)


def test_apply_if_finite_gives_up_as_told():
    model, bad = jc.serial(jc.elementwise(jnp.log), jc.dense(3)), (-np.ones((8, 2)), Y[:8])
    with pytest.raises(jc.DivergenceError, match="step 3,"):
        fit(model, optax.apply_if_finite(SGD, 2), [bad] * 5)
