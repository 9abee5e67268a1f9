"""What is timed against what."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.networks import LAYERS, NETWORKS
from benchmarks.runners import AUGMENTATIONS, MODELS, STEPS

#: What holds each library to an instruction set.
ENVIRONMENTS = {
    "native": {},
    "avx2": {
        "JAXCNN_MAX_CPU_ISA": "avx2",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
}


class Entrant(NamedTuple):
    library: str
    job: str
    dtype: str = "float32"


class Comparison(NamedTuple):
    title: str
    networks: Sequence[str]
    #: By the heading of each one's column. The first is set against the others.
    entrants: dict[str, Entrant]
    #: Each ratio takes the fastest of a group of entrants.
    peers: dict[str, tuple[str, ...]]
    environment: str = "native"


def _each(job: str, *libraries: str, dtype: str = "float32") -> dict[str, Entrant]:
    return {library: Entrant(library, job, dtype) for library in ("jaxcnn", *libraries)}


def _inference(title: str, job: str) -> Comparison:
    peers = ("onnxruntime", "torch")
    return Comparison(title, list(NETWORKS), _each(job, *peers), {"the faster": peers})


def _layers(size: str) -> Comparison:
    return Comparison(
        f"A {size} layer, forward and backward",
        [name for name in LAYERS if name.endswith(size)],
        _each("layer", "flax", "torch"),
        {"Flax": ("flax",), "PyTorch": ("torch",)},
    )


_JAX, _TORCH = ("flax", "equinox", "keras"), ("torch", "torch-compile")
_STEP = Entrant("jaxcnn", "step")

# The step comes first, so that its compile time owes nothing to another job's kernels.
COMPARISONS = {
    "step": Comparison(
        "A training step",
        list(NETWORKS),
        _each("step", *_JAX, *_TORCH),
        {"JAX": _JAX, "PyTorch": _TORCH},
    ),
    "infer": _inference("Inference on the batch", "infer"),
    "infer-1": _inference("Inference on one sample", "infer-1"),
    "bfloat16": Comparison(
        "A step in bfloat16",
        list(NETWORKS),
        {**_each("step", "torch", dtype="bfloat16"), "jaxcnn in float32": _STEP},
        {"PyTorch": ("torch",), "float32": ("jaxcnn in float32",)},
    ),
    "vmap": Comparison(
        f"A step of {MODELS} models under vmap, for each model",
        list(NETWORKS),
        {**_each("vmap"), "one alone": _STEP},
        {"one alone": ("one alone",)},
    ),
    "avx2": Comparison(
        "A step, both held to AVX2",
        ["small", "vgg", "resnet18-224", "separable"],
        _each("step", "torch"),
        {"PyTorch": ("torch",)},
        environment="avx2",
    ),
    "augment": Comparison(
        "A step on uint8 images, without and with augmentation",
        ["vgg", "separable"],
        {name: Entrant("jaxcnn", f"augment-{name}") for name in AUGMENTATIONS},
        {name: (name,) for name in AUGMENTATIONS[1:]},
    ),
    "layers": _layers("large"),
    "small-layers": _layers("small"),
    "loops": Comparison(
        f"A step in a loop of {STEPS}",
        ["small", "vgg"],
        {job: Entrant("jaxcnn", job) for job in ("fit", "scan", "step")},
        {"scan": ("scan",), "a lone step": ("step",)},
    ),
    "per-example": Comparison(
        "Every sample's gradient",
        ["small", "vgg", "lenet", "large-kernels", "1d"],
        _each("per-example", "flax"),
        {"Flax": ("flax",)},
    ),
}
