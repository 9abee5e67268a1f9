"""One runner for each library. Its `prepare(network, job, dtype)` gives a `Prepared`.

The jobs:
    step: a jitted Adam step.
    scan, fit: `STEPS` steps in one scan, or in the library's own loop.
    infer, infer-1: inference on the batch, or on one sample.
    vmap: a step of `MODELS` models under vmap.
    per-example: every sample's gradient, in eval mode.
    augment-NAME: a step on uint8 images, with one of `AUGMENTATIONS`.
    layer: forward and backward, for the input and the weights.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.networks import LAYERS, NETWORKS

STEPS = 8
MODELS = 8
AUGMENTATIONS = ("none", "flip and crop", "affine", "erase", "jitter", "mixup", "cutmix")


class Prepared(NamedTuple):
    #: Does the job once, waits for the device, and gives the seconds for one step or model.
    run: Callable[[], float]
    parameters: int
    version: str
    device: str
    #: Gives the size of the temporaries that the compiler planned, if it tells.
    planned_bytes: Callable[[], int] | None = None


class Unsupported(Exception):
    """The library has no such layer or job."""


def prepare(library: str, network: str, job: str, dtype: str) -> Prepared:
    name, _, variant = library.partition("-")
    runner = importlib.import_module(f"benchmarks.runners.{name}_runner")
    options = {variant: True} if variant else {}
    return runner.prepare((NETWORKS | LAYERS)[network], job, dtype, **options)
