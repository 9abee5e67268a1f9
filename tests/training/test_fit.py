import functools
import gc
import inspect
import itertools
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import calls, compiled
from jaxcnn.training.options import OPTION_NAMES
from tests.compiles import counting_compiles
from tests.helpers import (
    KEY,
    assert_close,
    assert_same,
    blobs,
    jiggled,
    linear_model,
    normal,
    small_model,
)
from tests.training.common import DATA, HELD_OUT, X, Y, fit, interrupt_after, outcome

BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 40, 8)]


def test_fit_and_sweep_take_the_same_options():
    of_fit, of_sweep = (inspect.signature(fn).parameters for fn in (jc.fit, jc.sweep))
    assert list(of_fit) == list(OPTION_NAMES)
    assert all(of_sweep[name].default == of_fit[name].default for name in OPTION_NAMES[3:])


def test_it_learns_and_reports():
    def confidence(outputs, targets):
        return jax.nn.softmax(outputs).max(-1)

    held_out, model = blobs(30, seed=1), small_model()
    run = fit(model, epochs=8, validation=held_out, metrics=[confidence])
    names = ["loss", "accuracy", "confidence"]
    assert list(run.history) == names + [f"val_{name}" for name in names]
    assert (run.status, run.epoch, run.history["val_accuracy"][-1]) == ("completed", 8, 1)
    assert_close(
        jc.evaluate(model, run.params, run.state, held_out)["loss"], run.history["val_loss"][-1]
    )


def test_the_key_decides_the_run_however_calls_are_cut(monkeypatch):
    first = fit(small_model(), epochs=2)
    monkeypatch.setattr(calls, "_SECONDS_PER_CALL", 0)
    again, other = (fit(small_model(), epochs=2, key=key) for key in (KEY, jax.random.key(1)))
    assert_same(
        (again.params, again.state, again.history), (first.params, first.state, first.history)
    )
    assert other.history != first.history


def test_an_epoch_is_whole_batches_of_a_fresh_shuffle_kept_as_uint8():
    seen, noise = [], []

    def watch(key, x, y):
        assert x.dtype == np.uint8
        jax.debug.callback(
            lambda ids, n: (seen.append(ids), noise.append(float(n))),
            x[:, 0],
            jax.random.normal(key),
        )
        return x, y

    fit(
        data=(np.arange(22, dtype=np.uint8)[:, None], Y[:22]), batch_size=5, epochs=2, augment=watch
    )
    first, second = np.reshape(seen, (2, 20)).tolist()
    assert (len(set(first)), len(set(second)), len(set(noise))) == (20, 20, 8)
    assert first != second


def test_data_smaller_than_a_batch_is_one_step_of_plain_descent():
    model = linear_model()
    params, state = model.init(KEY, X)
    loss, grads = jax.value_and_grad(
        lambda p: jc.losses.cross_entropy(model.apply(p, state, X, jc.eval_mode())[0], Y).mean()
    )(params)
    run = fit(batch_size=1000)
    assert_close(
        (run.params, run.history["loss"]),
        (jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), [loss]),
    )


def test_the_step_is_traced_once_for_all_epochs():
    once = chex.assert_max_traces(lambda o, t: jc.losses.cross_entropy(o, t), 1)
    assert fit(optimizer=optax.adam(0.01), epochs=4, loss=once).epochs == 4


def test_a_second_fit_compiles_nothing_and_is_never_stale():
    def train(key):
        scaled = jc.serial(small_model(), jc.elementwise(lambda y: gain * y))
        return fit(scaled, optax.adam(0.01), key=key, validation=HELD_OUT, ema=0.9)

    compiled.clear()
    gain = 1.0
    with counting_compiles() as at_first:
        first = train(KEY)
    with counting_compiles() as again:
        train(jax.random.key(1))
    assert at_first
    assert not again
    gain = 0.0
    assert train(KEY).scores["val_loss"] == pytest.approx(np.log(3)) != first.scores["val_loss"]


def test_nothing_keeps_a_model_alive():
    model = linear_model()
    run = fit(model, validation=DATA)
    jc.evaluate(model, run.params, run.state, DATA)
    alive = weakref.ref(model)
    del model
    for _ in range(3):
        gc.collect()
    assert alive() is None


def test_regression_and_per_pixel_targets():
    x = normal(64, 2)
    run = fit(jc.dense(1), data=(x, x @ [2, -1] + 3), loss=jc.losses.squared_error, epochs=20)
    assert list(run.history) == ["loss"]
    assert_close(run.params, {"kernel": np.array([[2], [-1]]), "bias": np.array([3])}, 1e-3)
    pixels = jc.serial(jc.rescale(1 / 64, -2.0), jc.conv(2, 1))
    assert fit(pixels, optax.sgd(1.0), (X, X[..., 0] > 125), epochs=5).history["accuracy"][-1] == 1


def test_bfloat16_trains_float32_weights():
    run = fit(jc.serial(jc.cast(jnp.bfloat16), small_model()), epochs=5)
    assert {leaf.dtype for leaf in jax.tree.leaves((run.params, run.state))} == {
        np.dtype("float32")
    }
    assert run.history["accuracy"][-1] > 0.9


def test_starting_weights_are_used_and_left_usable():
    first = fit(epochs=3)
    before = jax.tree.map(np.array, first.params)
    second = fit(params=first.params, state=first.state)
    assert second.history["loss"][0] < first.history["loss"][-1]
    assert_same(first.params, before)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_weights_stored_in_half_precision_train_as_in_float32(dtype):
    model = jc.serial(linear_model(), jc.batch_norm())
    halved = jax.tree.map(lambda leaf: np.asarray(leaf, dtype), jiggled(model.init(KEY, X)))
    widened = jax.tree.map(np.float32, halved)
    runs = [fit(model, params=params, state=state) for params, state in (halved, widened)]
    assert_same(*map(outcome, runs))
    assert_close(*(jc.predict(model, *weights, X) for weights in (halved, widened)))


def test_early_stopping_returns_the_best_epoch():
    snapshots, wrong = [], (X, (Y + 1) % 3)
    run = fit(epochs=20, validation=wrong, patience=2, callback=snapshots.append)
    assert (run.status, run.epoch, len(run.history["loss"])) == ("stopped", 1, 3)
    assert_same((run.params, run.last[0]), (snapshots[0].params, snapshots[2].params))
    assert fit(epochs=4, validation=wrong, patience=2, monitor="val_loss", maximize=True).epoch == 4


def test_only_true_from_a_callback_stops():
    assert fit(epochs=5, callback=lambda run: run.epoch == 2).epochs == 2
    assert fit(epochs=3, callback=lambda run: 17).epochs == 3


def test_an_interrupt_carries_the_finished_epochs():
    options = {"validation": (X, (Y + 1) % 3), "patience": 5}
    with pytest.raises(KeyboardInterrupt, match=r"exception's \.run") as caught:
        fit(epochs=9, callback=interrupt_after(3), **options)
    assert caught.value.run.status == "interrupted"
    assert_same(outcome(caught.value.run), outcome(fit(epochs=3, **options)))


def test_a_loaders_error_carries_the_finished_epochs():
    class Failing(list):
        def set_epoch(self, epoch):
            if epoch == 2:
                raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk is gone") as caught:
        fit(data=Failing(BATCHES), epochs=3)
    assert_same(outcome(caught.value.run), outcome(fit(data=BATCHES, epochs=2)))


@pytest.mark.parametrize("source", [lambda: itertools.cycle(BATCHES), lambda: BATCHES])
def test_steps_per_epoch_reads_on_where_the_last_epoch_stopped(source, tmp_path):
    whole = fit(data=BATCHES * 2 + BATCHES[:2])
    cut = fit(data=source(), epochs=4, steps_per_epoch=3)
    assert_same(cut.params, whole.params)
    assert np.mean(cut.history["loss"]) == pytest.approx(whole.history["loss"][0])
    for epochs in (2, 4):
        options = {"steps_per_epoch": 3, "checkpoint": tmp_path, "resume": True}
        resumed = fit(data=source(), epochs=epochs, **options)
    assert_same(outcome(resumed), outcome(cut))


def test_steps_per_epoch_cuts_the_shuffles_of_arrays():
    assert_same(fit(epochs=4, steps_per_epoch=3).params, fit(epochs=3).params)
    assert_same(fit(epochs=2, steps_per_epoch=6).params, fit(epochs=3).params)


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    fit()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fit(metrics={"[bold]hits": jc.losses.accuracy})
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("epoch 1/1", "images/s", "left", "[bold]hits"))


def test_the_public_step_can_be_vmapped():
    def train(rate, dropped):
        init, step = jc.trainer(small_model(dropped), optax.sgd(rate))
        return jax.lax.scan(lambda carry, _: step(carry, DATA, KEY), init(KEY, X), length=3)[1][
            "loss"
        ]

    together = jax.jit(jax.vmap(train))(jnp.array([0.1, 0.01]), jnp.array([0.2, 0.5]))
    assert_close(together[1], jax.jit(functools.partial(train, 0.01, 0.5))())


def test_evaluation_counts_every_sample():
    outputs, labels = np.eye(2, dtype=np.float32)[[0] * 10], np.array([0] * 8 + [1] * 2)
    assert jc.evaluate(jc.identity(), {}, {}, (outputs, labels), batch_size=4)["accuracy"] == 0.8
    ramp = normal(10, 2)
    assert_same(jc.predict(jc.identity(), {}, {}, {"a": ramp}, batch_size=4), {"a": ramp})


def with_value(array, value):
    changed = array.astype(np.float32 if isinstance(value, float) else array.dtype)
    changed[-1] = value
    return changed


ONE_OUTPUT = linear_model(1)
BAD = {
    "sample 63 has 3": {"data": (X, with_value(Y, 3))},
    "sample 63 has -1": {"data": (X, with_value(Y, -1))},
    "whole numbers.*squared_error": {"data": (X, with_value(Y, 0.5))},
    "has 7": {"validation": (X, with_value(Y, 7))},
    "has 4": {"data": (X, with_value(Y, 4)), "augment": jc.augment.mixup(3)},
    "has 5": {
        "data": (X, with_value(Y, 5)),
        "loss": optax.softmax_cross_entropy_with_integer_labels,
    },
    "sum to 1": {"data": (X, np.ones((64, 3)))},
    "number of samples": {"data": (X, Y[:-1])},
    "class names": {"data": (X, Y.astype(str))},
    "empty": {"data": (X[:0], Y[:0])},
    "NaN or infinity, first in sample 63": {"data": (with_value(X, np.nan), Y)},
    "targets hold NaN": {
        "model": ONE_OUTPUT,
        "loss": jc.losses.squared_error,
        "data": (X, with_value(Y, np.nan)),
    },
    "from 0 to 1": {"model": ONE_OUTPUT, "loss": jc.losses.binary_cross_entropy},
    r"tuple \(inputs, targets\)": {"data": X},
    r"transpose\(0, 2, 3, 1\)": {
        "model": small_model(),
        "data": (np.zeros((64, 3, 32, 32), np.uint8), Y),
    },
    "ends in softmax": {"model": jc.serial(linear_model(), jc.softmax())},
    "ends in sigmoid": {"model": jc.serial(linear_model(), jc.dense(3, jax.nn.sigmoid))},
    "one output per class": {"model": ONE_OUTPUT},
    "global_avg_pool": {"model": jc.serial(jc.rescale(1.0), jc.conv(3, 1))},
    "one value per sample": {"loss": lambda o, t: o.mean()},
    "broadcasts": {"model": ONE_OUTPUT, "loss": lambda o, t: ((o - t) ** 2).mean(-1)},
    "augment=": {
        "model": jc.serial(jc.random_flip(), jc.rescale(1.0), jc.conv(2, 1)),
        "data": (X, X[..., 0] > 9),
    },
    "must give \\(x, y\\)": {"augment": lambda key, x, y: x},
    "together": {"params": {}},
    "dense_0": {"params": linear_model(4).init(KEY, X[:, :2])[0], "state": {}},
    "needs params": {"validation": (X[:, :2], Y)},
    "optax optimizer": {"optimizer": optax.adam},
    "steps_per_epoch must": {"steps_per_epoch": 0},
    "patience must": {"patience": 0},
    "callback must": {"callback": 3},
    "resume must": {"resume": "yes"},
    "checkpoint=path": {"resume": True},
    "is a URL": {"checkpoint": "gs://bucket/run"},
    "function of \\(outputs, targets\\)": {"metrics": ["accuracy"]},
    "names of their own": {"metrics": {"loss": jc.losses.accuracy}},
    "monitor must be": {"patience": 1, "monitor": "val_loss"},
    "need patience": {"monitor": "loss"},
    "epochs must": {"epochs": 0},
    "batch_size must": {"batch_size": 0.5},
    "ema must": {"ema": 1.0},
    "random key": {"key": 0},
    "jax.devices": {"devices": 2},
    "epoch'": {"epoch": 3},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_any_step(message):
    steps = []

    def watch(updates, params):
        jax.debug.callback(lambda: steps.append(1))
        return updates

    with pytest.raises((TypeError, ValueError), match=message):
        fit(**{"optimizer": optax.stateless(watch), **BAD[message]})
    assert not steps
