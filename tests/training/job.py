"""A `fit` or a `sweep` for other tests to run in a process: `job.py KIND OUT [options]`."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
import optax

import jaxcnn as jc
from jaxcnn.core.paths import flatten_paths


def train(kind, adam=True, **options):
    """All the arrays that the job ends with, by name."""
    from tests.helpers import blobs, small_model  # It starts JAX, so processes must join first.

    def build(lr):
        return small_model(), optax.adam(lr) if adam else optax.sgd(lr)

    options = {"key": jax.random.key(0), "epochs": 3, "batch_size": 10, "ema": 0.9, **options}
    options |= {"data": blobs(), "validation": blobs(21, seed=1), "patience": 100}
    if kind == "fit":
        runs = [jc.fit(*build(0.01), **options)]
    else:
        runs = jc.sweep(
            build, jc.grid(lr=[0.003, 0.01, 0.03], seed=[0, 1]), halving=2, **options
        ).trials
    return arrays_of(runs)


def arrays_of(runs):
    parts = [
        {
            "result": (run.params, run.state, run.opt_state),
            "last": run.last,
            "history": {name: np.array(values) for name, values in run.history.items()},
        }
        for run in runs
    ]
    return {name: np.asarray(leaf) for name, leaf in flatten_paths(parts).items()}


@functools.cache
def unbroken(kind):
    """The job with SGD, on one device and with no checkpoint, to compare others with."""
    return train(kind, adam=False)


def share_of_stream(rows):
    """Those `rows` of each batch. The halves of the fourth differ, and the last has only one."""
    from tests.training.common import X, Y

    cuts = [16, 32, 48, 59]
    batches = zip(np.split(X, cuts), np.split(Y, cuts), strict=True)
    return [(x[rows], y[rows]) for x, y in batches if len(y[rows])]


def train_on_shares(rows, folder=None):
    from tests.training.common import fit, linear, sweep

    data = share_of_stream(rows)
    options = {"data": data, "validation": data[1:], "checkpoint": folder, "resume": bool(folder)}
    fit(epochs=1, **options)
    found = sweep(linear, jc.grid(lr=[0.1, 0.2]), data[:2], validation=None)
    run = fit(epochs=2, **options)
    logits = jc.predict(linear(0)[0], run.params, run.state, share_of_stream(slice(None))[0][0])
    return arrays_of([run, *found.trials]) | {"logits": logits}


def misread_shares(rows, process, folder):
    """Print what comes of the second process's share changing, and of its failing."""
    from tests.training.common import fit

    def failing():
        yield from data[:2]
        if process == 1:
            raise OSError("gone")

    data = share_of_stream(rows)
    changed = [(x + process, y) for x, y in data]
    resume = {"validation": data[1:], "checkpoint": folder, "resume": True, "epochs": 2}
    for options in ({"data": changed, **resume}, {"data": failing()}):
        try:
            fit(**options)
        except (OSError, RuntimeError, ValueError) as error:
            print("failed:", error)


def disagree(process):
    """Print what comes of giving each process its own key, data, optimizer or callback."""
    from tests.training.common import X, Y, fit

    for options in (
        {"key": jax.random.key(process)},
        {"data": (X + process, Y)},
        {"optimizer": optax.sgd(0.1 + process)},
        {"callback": lambda run: process == 1},
    ):
        try:
            print("epochs:", fit(epochs=2, **options).epochs)
        except ValueError as error:
            print(error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--process", type=int)
    parser.add_argument("--port")
    args = parser.parse_args()
    jax.config.update("jax_disable_most_optimizations", True)  # As in conftest.py.
    joined = args.process is not None
    if args.kind == "shares":
        jax.config.update("jax_num_cpu_devices", 2)
    if joined:
        address = f"127.0.0.1:{args.port}"
        jax.distributed.initialize(address, 2, args.process, coordinator_bind_address=address)
    folder = args.out / "checkpoint"
    if args.kind == "shares":
        rows = slice(8 * args.process, 8 * args.process + 8)
        arrays = train_on_shares(rows, folder)
        misread_shares(rows, args.process, folder)
    else:
        options = {"checkpoint": folder, "resume": True, "verbose": joined}
        arrays = train(args.kind, adam=not joined, epochs=args.epochs, **options)
    np.savez(args.out / f"{args.process or 0}.npz", **arrays)
    if joined and args.kind == "fit":
        disagree(args.process)
