"""One runner for each library. Its `prepare(network, job, dtype)` gives a `Prepared`."""

from collections.abc import Callable
from typing import NamedTuple

#: Steps in one call of the `scan` and `fit` jobs, and models in the `vmap` job.
STEPS = 8
MODELS = 8

JOBS = {
    "step": "a jitted Adam step",
    "scan": f"{STEPS} steps in one scan, per step",
    "fit": f"the library's own loop over {STEPS} batches, per step",
    "infer-1": "inference on one sample",
    "infer": "inference on the batch",
    "vmap": f"a step of {MODELS} models under vmap, per model",
    "per-example": "every sample's gradient, in eval mode",
    "layer": "forward and backward, for the input and the weights",
}


class Prepared(NamedTuple):
    #: Does the job once, waits for the device, and gives the seconds for one step or model.
    run: Callable[[], float]
    parameters: int
    version: str
    device: str


class Unsupported(Exception):
    """The library has no such layer or job."""
