"""What is run, and how it is kept to its time."""

import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import harness

MACHINE, LAYERS, TRAINING = "Machine", "Layers against the CPU", "Training"
STEPS, JOBS = "A training step (ms)", "Whole jobs, compilation included (s)"
OUT_OF_TIME = "out of time"
#: The layers are checked in this many batches, so that one failure hides few others.
LAYER_BATCHES = 10

_FOUR_CPUS = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "CUDA_VISIBLE_DEVICES": ""}


class Part(NamedTuple):
    title: str
    library: str
    #: It is called with the library, each row's name, and whether this is the small form.
    function: str
    rows: list[str]
    #: Of the time, relative to the other parts.
    share: float


def plan(peers: list[str], small: bool) -> list[Part]:
    """jaxcnn is timed last, so that it gets the time that the peers do not need."""
    layers = [f"batch {number + 1}" for number in range(1 if small else LAYER_BATCHES)]
    networks = ["lenet"] if small else ["small", "vgg", "resnet18-224"]
    checks = ["learns", "resumes", "streams", "sweeps"]
    timings = [
        Part(title, library, function, rows, share)
        for library in [*peers, "jaxcnn"]
        for title, function, rows, share in (
            (STEPS, "timings:step", networks, 35),
            (JOBS, "timings:whole_job", ["fit"], 20),
            (JOBS, "timings:whole_job", ["sweep"], 40),
        )
    ]
    return [
        Part(MACHINE, "jaxcnn", "checks:machine", ["devices"], 20),
        Part(LAYERS, "jaxcnn", "checks:layers", layers, 30 if small else 100),
        Part(TRAINING, "jaxcnn", "checks:training", checks, 80),
        *timings,
    ]


def run(part: Part, deadline: float, small: bool) -> Iterator[tuple[str, dict]]:
    """Each row with its result, which is `{"skipped": why}` if it has none."""
    with harness.Worker(sys.executable, 0, _FOUR_CPUS if small else None) as worker:
        for row in part.rows:
            result = {"skipped": OUT_OF_TIME}
            if (seconds := deadline - time.monotonic()) > 0:
                arguments = f"benchmarks.accelerator.{part.function}", part.library, row, small
                result = worker.call(f"{__name__}:attempt", *arguments, patience=seconds)
            is_late = result.get("skipped", "").startswith("over ")
            yield row, {"skipped": OUT_OF_TIME} if is_late else result


def attempt(function: str, *arguments: object) -> dict:
    """In a worker: the result of `function`, or its error for the report."""
    try:
        return pkgutil.resolve_name(function)(*arguments)
    except Exception:
        return {"skipped": "failed", "error": traceback.format_exc()}
