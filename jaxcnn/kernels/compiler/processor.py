"""The one description of a processor. Nothing else names an instruction set."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

LIMIT_VARIABLE = "JAXCNN_MAX_CPU_ISA"


@dataclass(frozen=True)
class Processor:
    """What LLVM compiles for, and what kernels block their work by."""

    triple: str
    model: str
    features: str
    #: How many float32 values a vector holds.
    lanes: int
    #: How many vector registers there are.
    registers: int
    #: How many float32 values a task may work on. Wide vectors need them in the core's own cache.
    #: Narrower ones use them slowly enough to draw on its share of the next.
    cache: int = 500_000

    @property
    def pair_product(self) -> str | None:
        """The intrinsic that multiplies pairs of bfloat16 values and adds both to a float32."""
        has_one = "+avx512bf16" in self.features and self.lanes == 16
        return "llvm.x86.avx512bf16.dpbf16ps.512" if has_one else None

    @property
    def has_masked_stores(self) -> bool:
        """Whether they are quick. AVX2 has them, but some processors take 20 cycles for one."""
        return self.lanes == 16

    @property
    def has_huge_pages(self) -> bool:
        return "linux" in self.triple


AVX512 = Processor(
    "x86_64-unknown-linux-gnu", "x86-64-v4", "", lanes=16, registers=32, cache=240_000
)
AVX2 = Processor("x86_64-unknown-linux-gnu", "x86-64-v3", "", lanes=8, registers=16)
NEON = Processor("aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, registers=32)
APPLE_NEON = replace(NEON, triple="arm64-apple-macosx11.0.0", model="apple-m1")

_AVX2_NEEDS = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512_NEEDS = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

_chosen: contextvars.ContextVar[Processor | None] = contextvars.ContextVar("chosen", default=None)


@functools.cache
def host() -> Processor | None:
    """This machine's processor, or `None` if there are no kernels for it."""
    limit = os.environ.get(LIMIT_VARIABLE, "avx512").lower()
    if limit not in ("avx512", "avx2", "none"):
        raise ValueError(f"{LIMIT_VARIABLE} must be avx512, avx2 or none, but is {limit!r}.")
    if limit == "none" or os.name != "posix":
        return None

    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64-", "arm64-")):
        return replace(APPLE_NEON if "apple" in triple else NEON, triple=triple)
    if not triple.startswith("x86_64-"):
        return None
    features = llvm.get_host_cpu_features()
    if limit == "avx512" and all(map(features.get, _AVX2_NEEDS + _AVX512_NEEDS)):
        return replace(
            AVX512, triple=triple, features="+avx512bf16" if features.get("avx512bf16") else ""
        )
    return replace(AVX2, triple=triple) if all(map(features.get, _AVX2_NEEDS)) else None


def target() -> Processor:
    """The processor that kernels are being traced for."""
    processor = _chosen.get() or host()
    assert processor is not None
    return processor


@contextlib.contextmanager
def targeting(processor: Processor) -> Iterator[None]:
    """Trace kernels for another processor than this machine's."""
    token = _chosen.set(processor)
    try:
        yield
    finally:
        _chosen.reset(token)
