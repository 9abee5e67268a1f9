"""Time passes over a source that is as slow to read as the model is to compute.

The source sleeps, as one does that waits for a disk or for other processes. If reading and
computing overlap, a pass takes as long as the slower; if they take turns, twice that.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
import optax

import jaxcnn as jc
from benchmarks.networks import NETWORKS
from benchmarks.runners.jax_jobs import make_batch
from benchmarks.runners.jaxcnn_runner import build

KEY = jax.random.key(0)


@dataclass
class Source:
    batch: tuple[np.ndarray, np.ndarray]
    steps: int
    seconds_a_batch: float = 0

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(self.steps):
            time.sleep(self.seconds_a_batch)
            yield self.batch


def median_seconds(job: Callable[[], object], rounds: int) -> float:
    """Of `rounds` runs, after one that compiles."""
    ends = []
    for _ in range(rounds + 1):
        job()
        ends.append(time.perf_counter())
    return statistics.median(np.diff(ends))


def timers(model: jc.Layer, x: np.ndarray, rounds: int) -> dict[str, Callable[[Source], float]]:
    """For each job, a function that gives the seconds of a pass over a source."""
    weights, optimizer = model.init(KEY, x), optax.adam(1e-3)

    def epoch(train: Callable[..., object], *arguments: object) -> float:
        ends: list[float] = []
        options = {"key": KEY, "epochs": rounds + 1, "verbose": False}
        train(*arguments, callback=lambda run: ends.append(time.perf_counter()), **options)
        return statistics.median(np.diff(ends))

    return {
        "fit": lambda source: epoch(jc.fit, model, optimizer, source),
        "sweep": lambda source: epoch(jc.sweep, lambda: (model, optimizer), [{}], source),
        "evaluate": lambda source: median_seconds(
            lambda: jc.evaluate(model, *weights, source), rounds
        ),
        "predict": lambda source: median_seconds(
            lambda: jc.predict(model, *weights, source), rounds
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--network", choices=list(NETWORKS), default="small")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    network = NETWORKS[args.network]
    model, batch = build(network.ops, len(network.shape) - 2), make_batch(network)
    print(
        "| | computing (s) | reading (s) | both (s) | over the longer |\n|---|---:|---:|---:|---:|"
    )
    for name, seconds in timers(model, batch[0], args.rounds).items():
        computing = seconds(Source(batch, args.steps))
        slow = Source(batch, args.steps, computing / args.steps)
        reading, both = median_seconds(lambda slow=slow: list(slow), 1), seconds(slow)
        ratio = both / max(computing, reading)
        print(
            f"| {name} | {computing:.3f} | {reading:.3f} | {both:.3f} | {ratio:.2f}× |", flush=True
        )


if __name__ == "__main__":
    main()
