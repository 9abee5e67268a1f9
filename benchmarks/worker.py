"""One library, in a process of its own. It answers each line on its input with a line of JSON."""

import importlib
import json
import os
import resource
import statistics
import sys
import time

from benchmarks.networks import LAYERS, NETWORKS
from benchmarks.runners import Unsupported

_SECONDS_A_ROUND = 0.25


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def main(library: str, network: str, job: str, dtype: str) -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The runners share one accelerator.
    name, _, variant = library.partition("-")
    runner = importlib.import_module(f"benchmarks.runners.{name}_runner")
    imported = peak_megabytes()
    try:
        options = {variant: True} if variant else {}
        prepared = runner.prepare((NETWORKS | LAYERS)[network], job, dtype, **options)
    except Unsupported:
        print(json.dumps({"skipped": "unsupported"}), flush=True)
        return
    calls = []
    for _ in range(2):
        began = time.perf_counter()
        prepared.run()
        calls.append(time.perf_counter() - began)
    facts = {name: getattr(prepared, name) for name in ("parameters", "version", "device")}
    print(json.dumps({**facts, "compile_seconds": max(0, calls[0] - calls[1])}), flush=True)

    for _ in sys.stdin:
        seconds, began = [], time.perf_counter()
        while time.perf_counter() - began < _SECONDS_A_ROUND:
            seconds.append(prepared.run())
        report = {"seconds": statistics.median(seconds), "megabytes": peak_megabytes() - imported}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
