"""In a worker: the benchmarks' steps and sweeps, on made-up images."""

import importlib
import statistics
import time

import numpy as np

from benchmarks import networks, worker
from benchmarks.workloads import Search

_ROUNDS = 5
#: By name, in the full form and in the small. A `fit` is a search of one trial.
_JOBS = {
    "fit": (
        Search(networks.small, "made up", 51200, 2048, 5, 1, 1),
        Search(networks.tiny, "made up", 256, 64, 2, 1, 1),
    ),
    "sweep": (
        Search(networks.light, "made up", 25600, 2048, 3, 8, 4),
        Search(networks.tiny, "made up", 256, 64, 2, 2, 2),
    ),
}


def step(library: str, network: str, small: bool) -> dict:
    arguments = [library, network, "step", "float32"]
    facts = worker.prepare(network, "benchmarks.runners:prepare", arguments)
    rounds = [worker.time_round(network)["seconds"] for _ in range(_ROUNDS)]
    worker.forget()
    note = f"{library} {facts['version']} ran on {facts['device']}."
    return {"seconds": statistics.median(rounds), "note": note}


def whole_job(library: str, name: str, small: bool) -> dict:
    module = importlib.import_module(f"benchmarks.workloads.with_{library}")
    search = _JOBS[name][small]
    shape = search.network(0).shape[1:]
    data = made_up(search.samples, shape, seed=0), made_up(search.held_out, shape, seed=1)
    job = module.fit if (library, name) == ("jaxcnn", "fit") else module.sweep
    began = time.perf_counter()
    accuracy = job(search, *data)["accuracy"]
    note = (
        f"{name}, {library}: {len(search.space)} × {search.epochs} epochs of {search.samples:,} "
        f"images reached an accuracy of {accuracy:.3f}."
    )
    return {"seconds": time.perf_counter() - began, "note": note}


def made_up(count: int, shape: tuple[int, ...], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images of ten classes, each of which is a pattern under noise."""
    patterns = np.random.default_rng(0).integers(128, size=(10, *shape), dtype=np.uint8)
    rng = np.random.default_rng([1, seed])
    labels = rng.integers(10, size=count, dtype=np.int32)
    return patterns[labels] + rng.integers(128, size=(count, *shape), dtype=np.uint8), labels
