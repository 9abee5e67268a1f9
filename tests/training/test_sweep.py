import csv
import functools
import io
import types

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.sweeps.groups import most_at_once
from tests.helpers import KEY, assert_close, assert_same, blobs, linear_model, small_model

DATA = blobs()
OPTIONS = {"epochs": 2, "batch_size": 16, "validation": blobs(20, seed=1)}


def sweep(build, space, **options):
    return jc.sweep(build, space, DATA, **{"key": KEY, **OPTIONS, **options})


def linear(lr):
    return linear_model(), optax.sgd(lr)


def assert_equals_fit(trial, **recipe):
    alone = jc.fit(data=DATA, key=trial.key, **OPTIONS | recipe)
    assert_close(
        (trial.params, trial.state, trial.ema, trial.history),
        (alone.params, alone.state, alone.ema, alone.history),
        1e-4,
    )


def test_sixteen_trials_equal_their_lone_fits_and_trace_once():
    traces = []

    def build(lr, rate):
        count = optax.stateless(lambda updates, params: traces.append(1) or updates)
        return small_model(rate), optax.chain(count, optax.sgd(lr))

    space = jc.grid(lr=[0.01, 0.03, 0.1, 0.3], rate=[0, 0.1, 0.3, 0.5])
    one_by_one, vmapped = sweep(build, space), sweep(build, space, group_size=6)
    assert len(traces) == 2
    for trial, twin in zip(one_by_one.trials, vmapped.trials, strict=True):
        assert_equals_fit(
            trial, model=small_model(trial.config["rate"]), optimizer=optax.sgd(trial.config["lr"])
        )
        assert_close((twin.params, twin.history), (trial.params, trial.history), 1e-4)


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
        assert_equals_fit(trial, **build(**trial.config))


def test_the_seed_alone_decides_the_key():
    built = []
    found = sweep(
        lambda lr: built.append(lr) or linear(lr), jc.grid(lr=[0.01, 0.1], seed=[0, 1, 2])
    )
    keys = [jax.random.key_data(trial.key).tobytes() for trial in found.trials]
    assert (keys[:3], len(set(keys))) == (keys[3:], 3)
    assert (
        sum(isinstance(lr, jax.core.Tracer) for lr in built) == 3
    )  # To start, to step and to score.
    scores = [trial.history["val_accuracy"][-1] for trial in found.trials[3:]]
    expected = {
        "mean": pytest.approx(np.mean(scores)),
        "std": pytest.approx(np.std(scores, ddof=1)),
    }
    assert found.over_seeds()[0] == {"config": {"lr": 0.1}, "seeds": 3, "diverged": 0, **expected}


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


def test_halving_spends_nothing_on_stopped_trials():
    steps = []

    def watch(key, x, y):
        jax.debug.callback(lambda: steps.append(1))
        return x, y

    space, options = jc.grid(lr=np.geomspace(1e-3, 0.3, 9)), {"epochs": 5, "monitor": "val_loss"}
    found = sweep(linear, space, halving=3, augment=watch, **options)
    assert [trial.epochs for trial in found.ranking] == [5, 3, 3, 1, 1, 1, 1, 1, 1]
    assert [trial.status for trial in found.ranking] == ["completed"] + ["stopped"] * 8
    assert len(steps) == 4 * 17
    assert_same(found.best.params, sweep(linear, space, **options).best.params)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("scale", lambda lr, scale: (small_model(width=int(4 * scale)), optax.sgd(lr))),
        ("scale", lambda lr, scale: (small_model(width=scale), optax.sgd(lr))),
        (
            "lr",
            lambda lr, scale: (
                linear_model(),
                optax.sgd(optax.warmup_cosine_decay_schedule(0, lr, 1, 8)),
            ),
        ),
    ],
)
def test_a_traced_shape_or_branch_names_its_setting(name, build):
    with pytest.raises(ValueError, match=rf"static=\['{name}'\]"):
        sweep(build, jc.grid(lr=[0.1], scale=[1.0, 2.0]))


def test_static_floats_may_decide_shapes():
    found = sweep(
        lambda s: (small_model(width=int(4 * s)), optax.sgd(0.1)),
        jc.grid(s=[0.5, 1.0]),
        static=["s"],
    )
    assert [trial.params["conv_0"]["bias"].size for trial in found.trials] == [2, 4]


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


def test_groups_are_sized_to_an_accelerators_memory():
    recipe = jc.trainer(small_model(), optax.adam(0.1))
    shapes = jax.eval_shape(recipe.init, KEY, DATA[0])
    devices = (types.SimpleNamespace(memory=lambda n=n: n) for n in (1, 2**26, 2**27))
    none, some, twice = (most_at_once(recipe, DATA[0], shapes, one, 2) for one in devices)
    assert (none, twice // 2) == (1, some)
    assert 50 < some < 1000
    cpu = types.SimpleNamespace(memory=lambda: None)
    few, many = (most_at_once(recipe, DATA[0], shapes, cpu, trials) for trials in (31, 32))
    assert few == 1 < many < some


def test_a_trials_place_in_its_group_changes_no_bit():
    """A resumed sweep may group its trials differently."""
    found = sweep(lambda lr: (small_model(), optax.adam(lr)), [{"lr": 0.01}] * 37)
    for trial in found.trials:
        assert_same(trial.latest, found.trials[0].latest)


def test_random_search_is_seeded_and_in_range():
    settings = {"lr": jc.log_uniform(1e-4, 1), "rate": jc.uniform(0.2, 0.4)}
    space = jc.random_search(400, **settings)
    more = jc.random_search(500, width=jc.choice([8, 16]), **settings)
    assert [config["lr"] for config in more[:400]] == [config["lr"] for config in space]
    assert space != jc.random_search(400, 1, **settings)
    assert 160 < sum(config["lr"] < 1e-2 for config in space) < 240
    assert all(0.2 <= config["rate"] <= 0.4 and 1e-4 <= config["lr"] <= 1 for config in space)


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
