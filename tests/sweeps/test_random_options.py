"""Under any mix of options a trial equals its lone fit, and a resumed run an unbroken one."""

import contextlib
import os
import random

import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training.epoch import EpochRunner
from tests.helpers import KEY, assert_same, jiggled
from tests.training.common import DATA, HELD_OUT, X, Y, assert_equals_fit, fit, outcome, sweep

#: Set it to 100 for the long form.
CASES = int(os.environ.get("JAXCNN_TEST_CASES", "5"))
QUICK_CASES = 1

OPTIMIZERS = [
    lambda lr: optax.sgd(lr, 0.5),
    lambda lr: optax.lookahead(optax.sgd(lr), 3, 0.5),
    lambda lr: optax.contrib.schedule_free_sgd(lr),
    lambda lr: optax.chain(optax.sgd(lr), optax.contrib.reduce_on_plateau(patience=1, rtol=0.2)),
    lambda lr: optax.MultiSteps(optax.sgd(lr), 3),
]


class Shuffling:
    """A stream with a new order in each epoch, and a short last batch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(40)
        return ((X[rows], Y[rows]) for rows in np.split(order, [16, 32]))


def model(rate):
    return jc.serial(
        jc.rescale(1 / 255), jc.flatten(), jc.batch_norm(), jc.dropout(rate), jc.dense(3)
    )


def choices():
    params, state = jiggled(model(0.0).init(KEY, X))
    return [
        [{}, {"ema": 0.8}],
        [{}, {"patience": 1}, {"patience": 2, "monitor": "accuracy"}],
        [{}, {"augment": jc.augment.mixup(3)}],
        [{}, {"params": params, "state": state}],
        [{"data": DATA}, {"data": Shuffling()}, {"data": [(X[:16], Y[:16]), (X[16:32], Y[16:32])]}],
        [{"validation": (HELD_OUT[0], (HELD_OUT[1] + shift) % 3)} for shift in (0, 1)]
        + [{"validation": None}],
        [{}, {"steps_per_epoch": 5}],
        [{}, {"callback": lambda run: run.epochs == 3}],
    ]


def draw(case, axes):
    """One value of each axis. Each is dealt from a shuffled deck, so a few cases see them all."""
    drawn = []
    for number, values in enumerate(axes):
        deck, place = divmod(case, len(values))
        drawn.append(random.Random(f"{number} {deck}").sample(values, len(values))[place])
    return drawn


def with_kills(job, rng, monkeypatch):
    """Run `job` again and again, ending it within an epoch at random, until it finishes."""
    original = EpochRunner.run

    def run(*arguments):
        outcomes = original(*arguments)
        if next(lives) == 0:
            raise KeyboardInterrupt
        return outcomes

    with monkeypatch.context() as patch:
        patch.setattr(EpochRunner, "run", run)
        for _ in range(2):
            lives = iter(range(rng.randrange(3), -1, -1))
            with contextlib.suppress(KeyboardInterrupt):
                job()
    return job()


@pytest.mark.parametrize(
    "case",
    [pytest.param(n, marks=[pytest.mark.thorough] * (n >= QUICK_CASES)) for n in range(CASES)],
)
def test_random_options(case, tmp_path, monkeypatch):
    *parts, optimizer, halving, group_size = draw(
        case, [*choices(), OPTIMIZERS, [False, 2], [1, 2]]
    )
    options = {"epochs": 4} | {name: value for part in parts for name, value in part.items()}
    rng, space = random.Random(case), jc.grid(lr=[0.03, 0.2], seed=[0, 1])

    def build(lr):
        return model(lr), optimizer(lr)

    def search(**more):
        return sweep(build, space, halving=halving, group_size=group_size, **options, **more)

    unbroken = search()
    resumed = with_kills(lambda: search(checkpoint=tmp_path / "a", resume=True), rng, monkeypatch)
    assert resumed.records() == unbroken.records()
    for trial, twin in zip(resumed.trials, unbroken.trials, strict=True):
        assert_same((outcome(trial), trial.opt_state), (outcome(twin), twin.opt_state))

    best = unbroken.best
    assert_equals_fit(best, build(best.config["lr"]), **options)

    def train(**more):
        return fit(*build(best.config["lr"]), key=best.key, **options, **more)

    alone = with_kills(lambda: train(checkpoint=tmp_path / "b", resume=True), rng, monkeypatch)
    assert alone.status == best.status
    assert_same(outcome(alone), outcome(train()))
