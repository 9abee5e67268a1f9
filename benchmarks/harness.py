"""Running libraries side by side: a process each, taking turns."""

import argparse
import contextlib
import json
import os
import platform
import select
import statistics
import subprocess
import sys
from pathlib import Path


def add_interpreter_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        nargs="+",
        default=[],
        type=lambda text: tuple(text.split("=", 1)),
        metavar="LIBRARY=PATH",
        help="another interpreter for a library, such as torch=.venv-torch/bin/python",
    )


def interpreter(library: str, chosen: list[tuple[str, str]]) -> str:
    return dict(chosen).get(library.partition("-")[0], sys.executable)


def hardware() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
    }
    vectors = sorted({"avx2", "avx512f", "amx_bf16"} & set(facts.get("flags", "").split()))
    processor = facts.get("model name", platform.processor())
    return {"processor": processor, "cores": os.cpu_count(), "vectors": vectors}


def measure(
    pythons: dict[str, str], network: str, job: str, dtype: str, rounds: int, patience: float
) -> list[dict]:
    """One result for each library. One that takes over `patience` seconds to answer is dropped."""
    with contextlib.ExitStack() as stack:
        workers, results = {}, {}
        for library, python in pythons.items():
            command = [python, "-m", "benchmarks.worker", library, network, job, dtype]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
            case = {"library": library, "network": network, "job": job, "dtype": dtype}
            results[library], workers[library] = case | _answer(worker, patience), worker

        for _ in range(rounds):
            for library, result in results.items():
                if "skipped" not in result:
                    print(file=workers[library].stdin, flush=True)
                    result |= _answer(workers[library], patience)
                    result.setdefault("rounds", []).append(result.get("seconds"))

    finished = [result for result in results.values() if "skipped" not in result]
    for result in finished:
        result["seconds"] = statistics.median(result["rounds"])
    counts = {result["library"]: result["parameters"] for result in finished}
    # Recurrent layers have one or two bias vectors, depending on the library.
    if job != "layer" and len(set(counts.values())) > 1:
        raise SystemExit(f"The libraries built different networks for {network}: {counts}")
    return list(results.values())


def _answer(worker: subprocess.Popen, patience: float) -> dict:
    if not select.select([worker.stdout], [], [], patience)[0]:
        worker.kill()
        return {"skipped": f"over {patience:.0f} s"}
    return json.loads(worker.stdout.readline() or '{"skipped": "failed"}')
