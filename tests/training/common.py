"""Short calls of `fit` and `sweep` on tiny data."""

import optax

import jaxcnn as jc
from tests.helpers import KEY, assert_close, blobs, linear_model

DATA, HELD_OUT, SGD = blobs(), blobs(20, seed=1), optax.sgd(0.1)
X, Y = DATA
SWEEP_OPTIONS = {"epochs": 2, "batch_size": 16, "validation": HELD_OUT}


def fit(model=None, optimizer=SGD, data=DATA, **options):
    options = {"key": KEY, "batch_size": 16, **options}
    return jc.fit(model or linear_model(), optimizer, data, **options)


def sweep(build, space, data=DATA, **options):
    return jc.sweep(build, space, data, **{"key": KEY, **SWEEP_OPTIONS, **options})


def linear(lr):
    return linear_model(), optax.sgd(lr)


def outcome(run):
    """All the numbers that a run ends with."""
    return run.params, run.state, run.ema, run.last, run.history, run.epoch


def assert_equals_fit(trial, built, **options):
    """`built` is what `build` gives for the trial's settings."""
    if isinstance(built, tuple):
        built = {"model": built[0], "optimizer": built[1]}
    alone = fit(**SWEEP_OPTIONS | options | built | {"key": trial.key})
    assert trial.status == alone.status
    assert_close(outcome(trial), outcome(alone), 1e-4)


def interrupt_after(epochs):
    def callback(run):
        if run.epochs == epochs:
            raise KeyboardInterrupt

    return callback
