"""The kernels on other processors and systems than this one."""

import ctypes
import dataclasses
import io
import os
import re
import shutil
import subprocess
from pathlib import Path

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest

from jaxcnn.kernels.compiler import frame, machine, processor, runtime
from tests.helpers import ROOT, assert_close
from tests.kernels import frames, launches
from tests.kernels.cases import described, needs_kernels

pytestmark = needs_kernels
ARM_COMPILER, EMULATOR, NM = "aarch64-linux-gnu-gcc", "qemu-aarch64", "llvm-nm"
C_LIBRARY = {
    *("calloc", "free", "posix_memalign", "madvise", "memcpy", "memset", "bzero"),
    *("pthread_getspecific", "pthread_setspecific", "sched_yield"),
}
TARGETS = {
    "AVX512": dataclasses.replace(processor.AVX512, features="+avx512bf16"),
    "AVX2": processor.AVX2,
    "NEON": processor.NEON,
    "APPLE_NEON": processor.APPLE_NEON,
}
SAMPLE_OR_ALL = pytest.mark.parametrize(
    "everything", [False, pytest.param(True, marks=pytest.mark.thorough)]
)


def needs(*programs):
    """In CI, a missing program fails the test instead."""
    missing = not all(map(shutil.which, programs)) and not os.environ.get("CI")
    return pytest.mark.skipif(missing, reason=f"It needs {' and '.join(programs)}.")


def launches_in(cases):
    return [caught for case in cases for caught in case.launches()]


def chosen_cases(everything):
    if everything:
        return launches.EACH_KIND + launches.EACH_ACTIVATION + launches.random_cases(5)
    return launches.EACH_KIND


def write_objects(caught, target, folder):
    modules = launches.modules_of(caught)
    assert {module.processor for module in modules.values()} == {target}
    for name, module in modules.items():
        (folder / f"{name}.o").write_bytes(machine.object_code(module))
    return [folder / f"{name}.o" for name in modules]


def test_the_cases_reach_every_routine():
    sources = "".join(p.read_text("utf-8") for p in (ROOT / "jaxcnn/kernels").rglob("*.py"))
    written = {name.strip("_") for name in re.findall(r"@routine\ndef (\w+)", sources)}
    modules = launches.modules_of(launches_in(launches.EACH_KIND))
    reached = {name.removeprefix("jaxcnn_").rpartition("_")[0] for name in modules}
    assert written
    if not processor.target().pair_product:
        written.remove("pair_up")
    assert written - reached == set(), "Add a case to `launches.EACH_KIND`."


@needs(NM)
@SAMPLE_OR_ALL
@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile_and_call_only_the_c_library(name, everything, tmp_path):
    target = TARGETS[name]
    with processor.targeting(target):
        objects = write_objects(launches_in(chosen_cases(everything)), target, tmp_path)
    command = [NM, "--undefined-only", "--format=just-symbols", *objects]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()
    # Apple's names start with an underscore.
    called = {line.removeprefix("_" * (name == "APPLE_NEON")) for line in lines if "/" not in line}
    foreign = called - {path.stem for path in objects} - {runtime.SCRATCH_KEY}
    assert "sched_yield" in foreign
    assert foreign <= C_LIBRARY


def as_message(number, caught):
    """A call, as `driver.c` reads it."""

    def integers(*values):
        return np.int64(values).tobytes()

    def buffers(arrays):
        described = (integers(a.ndim, *a.shape, a.nbytes) + a.tobytes() for a in arrays)
        return integers(len(arrays)) + b"".join(described)

    sizes = caught.launch.sizes
    results = [np.full(like.shape, 99, like.dtype) for like in caught.launch.results]
    return integers(number, len(sizes), *sizes) + buffers(caught.arrays()) + buffers(results)


@needs(ARM_COMPILER, EMULATOR)
@SAMPLE_OR_ALL
def test_arm64_code_gives_this_machines_results(everything, tmp_path):
    target, cases = processor.NEON, chosen_cases(everything)
    with processor.targeting(target):
        foreign = launches_in(cases)
    with described(target.lanes, target.registers):
        native = launches_in(cases)

    names = ", ".join(caught.launch.handler.name for caught in foreign)
    listing = f"XLA_FFI_Handler {names};\nXLA_FFI_Handler *handlers[] = {{{names}}};\n"
    (tmp_path / "handlers.h").write_text(listing)
    sources = Path(__file__).with_name("driver.c"), *write_objects(foreign, target, tmp_path)
    options = "-static", "-pthread", f"-I{jax.ffi.include_dir()}", f"-I{tmp_path}"
    subprocess.run([ARM_COMPILER, *options, *sources, "-o", tmp_path / "driver"], check=True)
    calls = b"".join(as_message(*pair) for pair in enumerate(foreign))
    output = io.BytesIO(subprocess.check_output([EMULATOR, tmp_path / "driver"], input=calls))

    for caught in native:
        *results, _ = (
            np.frombuffer(output.read(a.size * a.dtype.itemsize), a.dtype).reshape(a.shape)
            for a in caught.launch.results
        )
        for got, expected in zip(results, frames.run(caught), strict=True):
            # The two may fuse other products into sums, and so round a half the other way.
            is_half = got.dtype.itemsize == 2
            assert_close(got, expected, float(jax.numpy.finfo(got.dtype).eps) if is_half else 2e-5)
    assert not output.read()


C_NAMES = {
    frame.Version: "Api_Version",
    frame.Metadata: "Metadata",
    frame.MetadataExtension: "Metadata_Extension",
    frame.Buffer: "Buffer",
    frame.ArrayAttribute: "Array",
    frame.CallFrame: "CallFrame",
    frame.Api: "Api",
    frame.ErrorCreateArgs: "Error_Create_Args",
    frame.ErrorDestroyArgs: "Error_Destroy_Args",
    frame.ScheduleArgs: "ThreadPool_Schedule_Args",
    frame.NumThreadsArgs: "ThreadPool_NumThreads_Args",
}


def fields_of(layout):
    """Each field's path, offset and size, through nested structs."""
    for name, kind in layout._fields_:
        offset = getattr(layout, name).offset
        if issubclass(kind, ctypes.Structure):
            yield from ((f"{name}.{path}", offset + at, size) for path, at, size in fields_of(kind))
        elif not name.startswith("_"):
            yield name, offset, ctypes.sizeof(kind)


@needs("cc")
def test_our_structs_are_laid_out_as_in_xlas_header():
    def complaints(claims):
        lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
        source = "\n".join(['#include "xla/ffi/api/c_api.h"', *lines])
        command = ["cc", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", "-xc", "-"]
        return subprocess.run(command, input=source, capture_output=True, text=True).stderr

    claims = [
        f"XLA_FFI_Extension_Metadata == {frame.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_RESOURCE_EXHAUSTED == {frame.RESOURCE_EXHAUSTED}",
        "XLA_FFI_API_MAJOR == {} && XLA_FFI_API_MINOR >= {}".format(*frame.API_VERSION),
    ]
    for layout, name in C_NAMES.items():
        for path, offset, size in fields_of(layout):
            claims.append(f"offsetof(XLA_FFI_{name}, {path}) == {offset}")
            claims.append(f"sizeof(((XLA_FFI_{name} *)0)->{path}) == {size}")
        if name.endswith("_Args"):
            claims.append(f"XLA_FFI_{name}_STRUCT_SIZE <= {ctypes.sizeof(layout)}")
    assert complaints(claims) == ""
    assert "error" in complaints(["offsetof(XLA_FFI_CallFrame, args) == 0"])


AVX2 = dict.fromkeys(("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"), True)
AVX512 = AVX2 | {f"avx512{part}": True for part in ("f", "bw", "cd", "dq", "vl")}


@pytest.mark.parametrize(
    ("triple", "features", "limit", "lanes"),
    [
        ("x86_64-unknown-linux-gnu", AVX512, None, 16),
        ("x86_64-unknown-linux-gnu", AVX512, "AVX2", 8),
        ("x86_64-unknown-linux-gnu", AVX512, "none", None),
        ("x86_64-unknown-linux-gnu", AVX512 | {"avx512bw": False}, None, 8),
        ("x86_64-apple-darwin22", AVX2, "avx512", 8),
        ("x86_64-unknown-linux-gnu", AVX2 | {"fma": False}, None, None),
        ("arm64-apple-darwin24", {}, "avx2", 4),
        ("aarch64-unknown-linux-gnu", {}, "none", None),
        ("powerpc64le-unknown-linux-gnu", {}, None, None),
    ],
)
def test_which_description_a_machine_gets(triple, features, limit, lanes, monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(os, "environ", {"JAXCNN_MAX_CPU_ISA": limit} if limit else {})
    found = processor.host.__wrapped__()
    assert (found and (found.triple, found.lanes)) == (lanes and (triple, lanes))


def test_an_unknown_limit_is_refused(monkeypatch):
    monkeypatch.setenv("JAXCNN_MAX_CPU_ISA", "sse2")
    with pytest.raises(ValueError, match=r"JAXCNN_MAX_CPU_ISA must be .*, but is 'sse2'"):
        processor.host.__wrapped__()
