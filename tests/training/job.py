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
    if joined:
        address = f"127.0.0.1:{args.port}"
        jax.distributed.initialize(address, 2, args.process, coordinator_bind_address=address)
    options = {"checkpoint": args.out / "checkpoint", "resume": True, "verbose": joined}
    arrays = train(args.kind, adam=not joined, epochs=args.epochs, **options)
    np.savez(args.out / f"{args.process or 0}.npz", **arrays)
    if joined and args.kind == "fit":
        disagree(args.process)
