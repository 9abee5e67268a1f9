import contextlib
import csv
import functools
import io
import os
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import compiled
from jaxcnn.training.devices import Devices
from jaxcnn.training.progress import LiveTable
from tests.compiles import counting_compiles
from tests.helpers import KEY, assert_close, assert_same, jiggled, linear_model, small_model
from tests.training.common import (
    DATA,
    X,
    Y,
    assert_equals_fit,
    interrupt_after,
    linear,
    outcome,
    sweep,
)


def test_trials_equal_their_lone_fits_in_turn_and_under_vmap():
    def build(lr, rate):
        return small_model(rate), optax.sgd(lr)

    space = jc.grid(lr=[0.01, 0.1, 0.3], rate=[0, 0.1, 0.5])
    one_by_one, vmapped = (sweep(build, space, group_size=size) for size in (None, 5))
    for trial, twin in zip(one_by_one.trials, vmapped.trials, strict=True):
        assert_close(outcome(twin), outcome(trial), 1e-4)
    for trial in one_by_one.trials[::8]:
        assert_equals_fit(trial, build(**trial.config))


def test_everything_can_be_swept():
    unit = optax.warmup_cosine_decay_schedule(0, 1, 2, 8)

    def build(peak, smoothing, alpha, decay, width, batch_size):
        return {
            "model": jc.serial(linear_model(width), jc.dense(3)),
            "optimizer": optax.sgd(lambda step: peak * unit(step)),
            "loss": functools.partial(jc.losses.cross_entropy, smoothing=smoothing),
            "augment": jc.augment.mixup(3, alpha),
            "ema": decay,
            "batch_size": batch_size,
        }

    first = {"peak": 0.1, "smoothing": 0.1, "alpha": 0.5, "decay": 0.9, "width": 4, "batch_size": 8}
    second = {"peak": 0.3, "smoothing": 0, "alpha": 1, "decay": None, "width": 5, "batch_size": 32}
    for trial in sweep(build, [first, second]).trials:
        assert_equals_fit(trial, build(**trial.config))


def test_build_may_give_any_option(tmp_path):
    def build(fold):
        seen[fold] = []
        rows = np.arange(64) % 2 == fold
        params, state = linear_model().init(jax.random.key(fold), X)
        return {
            "model": linear_model(),
            "optimizer": optax.sgd(0.1),
            "data": (X[rows], Y[rows]),
            "validation": (X[~rows], (Y[~rows] + fold) % 3),
            "key": jax.random.key(7),
            "epochs": 3 + 2 * fold,
            "steps_per_epoch": 3 - fold,
            "params": params,
            "state": state,
            "patience": 2,
            "monitor": "val_loss",
            "callback": lambda run: seen[fold].append(run.epochs),
            "checkpoint": tmp_path / str(fold),
            "devices": [jax.devices()[fold]],
        }

    seen = {}
    found = jc.sweep(build, jc.grid(fold=[0, 1]), key=KEY, batch_size=16)
    assert [trial.status for trial in found.trials] == ["completed", "stopped"]
    assert seen == {0: [1, 2, 3], 1: [1, 2, 3]}
    assert (found.monitor.name, len(list(tmp_path.glob("*/run-*")))) == ("val_loss", 2)
    for trial in found.trials:
        assert_same(jax.random.key_data(trial.key), jax.random.key_data(jax.random.key(7)))
        assert_equals_fit(trial, build(**trial.config) | {"checkpoint": None})


def test_patience_watches_what_it_does_in_fit():
    found = sweep(linear, jc.grid(lr=[1.0]), epochs=8, patience=2)
    accuracies = found.best.history["val_accuracy"]
    assert found.best.epoch > accuracies.index(max(accuracies)) + 1
    assert_equals_fit(found.best, linear(1.0), epochs=8, patience=2)


def test_trials_start_from_given_weights():
    model = jc.serial(linear_model(), jc.batch_norm(), jc.dense(3))
    params, state = jiggled(model.init(KEY, X))
    pretrained, space = jc.with_weights(model, params, state), jc.grid(lr=[0.0, 0.1])
    for found in (
        sweep(lambda lr: (pretrained, optax.sgd(lr)), space),
        sweep(lambda lr: (model, optax.sgd(lr)), space, params=params, state=state),
    ):
        assert_same(found.trials[0].params, params)
        assert_equals_fit(found.trials[1], (model, optax.sgd(0.1)), params=params, state=state)


def test_a_callback_stops_only_its_own_trial():
    found = sweep(
        linear, jc.grid(lr=[0.01, 0.1]), callback=lambda run: run.config["lr"] < 0.05, group_size=2
    )
    assert [(t.epochs, t.status) for t in found.trials] == [(1, "stopped"), (2, "completed")]


def test_an_interrupt_carries_the_sweep_so_far():
    def callback(run):
        return interrupt_after(1)(run) if run.config["lr"] == 0.01 else None

    space = jc.grid(lr=[0.1, 0.01, 0.3])
    with pytest.raises(KeyboardInterrupt, match=r"exception's \.sweep") as caught:
        sweep(linear, space, callback=callback)
    found = caught.value.sweep
    assert [(t.epochs, t.status) for t in found.ranking] == [
        (2, "completed"),
        (1, "interrupted"),
        (0, "interrupted"),
    ]
    assert_same(outcome(found.best), outcome(sweep(linear, space).trials[0]))
    assert [row["diverged"] for row in found.over_seeds()] == [0, 0, 0]
    assert "interrupted" in str(found)


def test_a_sweep_keeps_the_models_that_it_trained():
    def build(lr):
        return jc.serial(linear_model(), activation()), optax.sgd(lr)

    activation = jc.relu
    found = sweep(build, jc.grid(lr=[0.01, 0.1]))
    outputs, activation = found.predict(X), jc.tanh
    assert "relu_0" in found.model().children
    assert_same(found.predict(X), outputs)


def test_the_seed_alone_decides_the_key():
    found = sweep(linear, jc.grid(lr=[0.01, 0.1], seed=[0, 1, 2]))
    keys = [jax.random.key_data(trial.key).tobytes() for trial in found.trials]
    assert (keys[:3], len(set(keys))) == (keys[3:], 3)
    scores = [trial.history["val_accuracy"][-1] for trial in found.trials[3:]]
    expected = {
        "mean": pytest.approx(np.mean(scores)),
        "std": pytest.approx(np.std(scores, ddof=1)),
    }
    expected |= {"config": {"lr": 0.1}, "seeds": 3, "diverged": 0}
    assert {name: found.over_seeds()[0][name] for name in expected} == expected


@pytest.mark.parametrize("group_size", [1, 3])
def test_a_diverged_trial_is_marked_and_disturbs_no_other(group_size):
    found, calm = (
        sweep(linear, jc.grid(lr=[0.01, lr, 0.1]), group_size=group_size) for lr in (np.inf, 0.0)
    )
    assert [trial.status for trial in found.ranking] == ["completed", "completed", "diverged"]
    assert found.best is found.trials[2]
    assert_same(found.best.params, calm.trials[2].params)


def test_it_says_when_all_diverge():
    with pytest.warns(UserWarning, match="All 2 trials diverged"):
        found = sweep(linear, jc.grid(lr=[np.inf, np.nan]))
    assert "All trials diverged" in str(found)
    with pytest.raises(jc.DivergenceError, match="All 2"):
        _ = found.best


def test_records_ranking_and_ensemble(capsys):
    space = jc.grid(lr=[0.001, 0.3, 0.1], loss=["[red]a"])
    found = sweep(lambda lr, loss: linear(lr), space, verbose=True)
    assert "[red]a" in capsys.readouterr().out
    assert [line.split()[1:3] for line in str(found).splitlines()[2:]] == [
        [lr, "[red]a"] for lr in ("0.3", "0.1", "0.001")
    ]
    text, records = io.StringIO(), found.records()
    csv.DictWriter(text, records[0]).writerows(records)
    assert text.getvalue().startswith("0,0.001,[red]a,completed,2,")

    members = [
        jax.nn.softmax(jc.predict(found.model(t), t.params, t.state, DATA[0]))
        for t in found.trials[1:]
    ]
    assert_close(np.exp(found.predict(DATA[0], top=2)), np.mean(members, 0))


@pytest.mark.parametrize(
    ("memory", "trials", "widths"),
    [(1, 4, {1}), (2**30, 4, {4}), (None, 31, {1}), (None, 32, {32})],
)
def test_trials_run_together_as_far_as_memory_allows(memory, trials, widths, monkeypatch):
    seen = set()
    monkeypatch.setattr(Devices, "memory", lambda self: memory)
    monkeypatch.setattr(
        LiveTable,
        "epoch",
        lambda self, runs, steps: seen.add(len(runs)) or contextlib.nullcontext(lambda *_: None),
    )
    sweep(lambda: linear(0.1), jc.grid(seed=range(trials)), epochs=1, validation=None)
    assert seen == widths


def test_a_trials_place_in_its_group_changes_no_bit():
    """A resumed sweep may group its trials differently."""
    found = sweep(lambda unused: (small_model(), optax.adam(0.01)), jc.grid(unused=np.arange(37.0)))
    for trial in found.trials:
        assert_same(outcome(trial), outcome(found.trials[0]))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts Linux's memory mappings")
def test_many_architectures_run_in_flat_memory(monkeypatch):
    """Set JAXCNN_TEST_ARCHITECTURES=300 for the long form."""

    def count_mappings(run):
        mappings.append(len(Path("/proc/self/maps").read_text().splitlines()))

    def build(width):
        return jc.serial(linear_model(width), jc.dense(3)), optax.sgd(0.1)

    mappings, widths = [], range(2, 2 + int(os.environ.get("JAXCNN_TEST_ARCHITECTURES", "8")))
    monkeypatch.setattr(compiled, "MAX_PROGRAMS", 1)
    compiled.clear()
    sweep(build, jc.grid(width=widths[:1]), validation=None)
    with counting_compiles() as compiles:
        before = len(Path("/proc/self/maps").read_text().splitlines())
        sweep(build, jc.grid(width=widths), validation=None, callback=count_mappings)
    # Each architecture is compiled once to start and once to train, not in each epoch.
    assert len(compiles) == 2 * len(widths)
    assert max(mappings) - before < 60, mappings


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.grid(lr=0.1), "list of values"),
        (lambda: jc.grid(name="adam"), "list of values"),
        (lambda: jc.grid(lr=[]), "no values"),
        (lambda: jc.log_uniform(0, 1), "above 0"),
        (lambda: jc.random_search(3, lr=[0.1]), "jc.choice"),
        (lambda: sweep(linear, {"lr": [0.1]}), "list of dicts"),
        (lambda: sweep(linear, jc.grid(rate=[0.1])), r"settings \['rate'\]"),
        (lambda: sweep(lambda lr: linear_model(), jc.grid(lr=[0.1])), r"\(model, optimizer\)"),
        (lambda: sweep(linear, jc.grid(lr=[0.1]), static=["rl"]), "static names"),
        (lambda: sweep(linear, jc.grid(lr=[0.1]), None), "needs data"),
        (lambda: sweep(linear, jc.grid(lr=[0.1]), patience=1, maximize=True), "could mean"),
        (lambda: sweep(lambda: {"model": 1, "optimizer": 2, "epoch": 3}, [{}]), "'epoch'"),
        (lambda: sweep(linear, jc.grid(lr=[0.1]), halving=1), "at least 2"),
        (lambda: sweep(linear, jc.grid(lr=[0.1], seed=[0.5])), "seed must"),
        (
            lambda: sweep(lambda r: (small_model(r), optax.sgd(1)), jc.grid(r=[0.1, 1.5])),
            "at most 1",
        ),
    ],
)
def test_bad_sweeps_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
