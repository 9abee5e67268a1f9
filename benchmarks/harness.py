"""Running libraries side by side: a process each, taking turns."""

import argparse
import json
import os
import platform
import select
import signal
import statistics
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

#: A peer that is this many times slower than another of its group gets no more rounds.
HOPELESS = 1.3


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
    known = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
    vectors = sorted(known & set(facts.get("flags", "").split()))
    processor = facts.get("model name", platform.processor())
    return {"processor": processor, "cores": os.cpu_count(), "vectors": vectors}


class Worker:
    """A process that calls functions on request, and is started by the first.

    It is suspended between requests, so its threads may spin as they like in its own turn and take
    nothing from another's.
    """

    def __init__(self, python: str, patience: float, environment: Mapping[str, str] | None = None):
        self._command = [python, "-c", "from benchmarks.worker import main; main()"]
        self._environment = {**os.environ, **(environment or {})}
        self._patience = patience
        self._process: subprocess.Popen | None = None
        self._facts: dict[str, dict] = {}

    def call(self, function: str, *arguments: object, patience: float | None = None) -> dict:
        """The result of `"module:function"`, or `{"skipped": why}`."""
        patience = patience or self._patience
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(
                self._command, env=self._environment, text=True, **pipes
            )
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([function, *arguments]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], patience)[0]:
            self.close()
            return {"skipped": f"over {patience:.0f} s"}
        answer = self._process.stdout.readline()
        if not answer:
            self.close()
            return {"skipped": "failed"}
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def prepare(self, function: str, *arguments: object) -> "Contestant":
        """The job that `function` gives as a `Prepared`. It is compiled only the first time."""
        name = json.dumps([function, *arguments])
        if name not in self._facts:
            self._facts[name] = self.call("benchmarks.worker:prepare", name, function, arguments)
        return Contestant(self, name, self._facts[name])

    def forget(self) -> None:
        """Free the prepared jobs."""
        if self._facts and self._process:
            self.call("benchmarks.worker:forget")
        self._facts.clear()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process, self._facts = None, {}

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Contestant:
    """A job that is ready in a worker, and what has been measured of it."""

    def __init__(self, worker: Worker, name: str, facts: dict):
        self._worker, self._name = worker, name
        self.result = dict(facts)

    @property
    def seconds(self) -> float:
        return float("inf") if "skipped" in self.result else self.result["seconds"]

    def take_turn(self) -> None:
        if "skipped" not in self.result:
            self.result |= self._worker.call("benchmarks.worker:time_round", self._name)
        if "skipped" not in self.result:
            self.result.setdefault("rounds", []).append(self.result["seconds"])
            self.result["seconds"] = statistics.median(self.result["rounds"])


def race(
    contestants: Mapping[str, Contestant], rounds: int, groups: Collection[Sequence[str]] = ()
) -> dict[str, dict]:
    """Each contestant's result, whose `seconds` is its median round.

    Of each of `groups` only the fastest counts, so after two rounds the hopeless sit out.
    """
    running = dict(contestants)
    for finished in range(1, rounds + 1):
        for contestant in running.values():
            contestant.take_turn()
        if finished == 2:
            for group in groups:
                seconds = {name: running[name].seconds for name in group if name in running}
                for name in seconds:
                    if seconds[name] > HOPELESS * min(seconds.values()):
                        del running[name]
    return {name: contestant.result for name, contestant in contestants.items()}
