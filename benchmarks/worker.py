"""One library, in a process of its own. It answers each line of JSON on its input with another."""

import gc
import json
import os
import pkgutil
import resource
import statistics
import sys
import time
import traceback

from benchmarks.runners import Prepared, Unsupported

_SECONDS_A_ROUND = 0.15
_prepared: dict[str, Prepared] = {}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def prepare(name: str, function: str, arguments: list) -> dict:
    """Keep the `Prepared` that `function` gives under `name`, warm it up, and describe it."""
    job = _prepared[name] = pkgutil.resolve_name(function)(*arguments)
    calls = []
    for _ in range(2):
        began = time.perf_counter()
        job.run()
        calls.append(time.perf_counter() - began)
    facts = {"parameters": job.parameters, "version": job.version, "device": job.device}
    if job.planned_bytes:
        facts["planned_bytes"] = job.planned_bytes()
    return {**facts, "compile_seconds": max(0, calls[0] - calls[1])}


def time_round(name: str) -> dict:
    # After a pause, caches and freed pages are cold, as they never are in a training loop.
    _prepared[name].run()
    seconds, began = [], time.perf_counter()
    while time.perf_counter() - began < _SECONDS_A_ROUND:
        seconds.append(_prepared[name].run())
    return {"seconds": statistics.median(seconds)}


def forget() -> dict:
    _prepared.clear()
    gc.collect()
    return {}


def main() -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share one accelerator.
    # What libraries print must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            answer = pkgutil.resolve_name(function)(*arguments)
        except Unsupported:
            answer = {"skipped": "unsupported"}
        except Exception:
            traceback.print_exc()
            answer = {"skipped": "failed"}
        print(json.dumps(answer), file=answers, flush=True)
