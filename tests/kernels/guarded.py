"""Runs kernels with all their memory between pages that cannot be touched.

A stray access ends the process, so this is a program: `python -m tests.kernels.guarded 20` takes
20 random cases of each kind at each width. It prints each case before it runs.
"""

import contextlib
import ctypes
import mmap
import os
import resource
import signal
import sys

import llvmlite.binding as llvm
import numpy as np

from jaxcnn.kernels.compiler import host, launch, machine, processor, runtime, scratch, tasks
from tests.helpers import assert_same
from tests.kernels import cases, frames, launches

_LIBC = ctypes.CDLL(None)
# Wide enough that a step of a whole row or image does not jump over it.
_GUARD = 2**26
#: As any of the floats, these bytes are a NaN.
_NAN = 0xFF


def guarded(like, at_end, fill):
    """An array that touches a guard at one end. All its pages start as the byte `fill`."""
    size = int(np.prod(like.shape)) * like.dtype.itemsize
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * _GUARD, flags=mmap.MAP_PRIVATE), np.uint8)
    memory[_GUARD:-_GUARD] = fill
    for guard in (memory[:_GUARD], memory[-_GUARD:]):
        assert _LIBC.mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(_GUARD), 0) == 0
    start = _GUARD + (pages - size if at_end else 0)
    return memory[start : start + size].view(like.dtype).reshape(like.shape)


@contextlib.contextmanager
def as_scratch(array):
    key = ctypes.c_int64.from_address(llvm.address_of_symbol(runtime.SCRATCH_KEY))
    _LIBC.pthread_setspecific(key, ctypes.c_void_p(array.ctypes.data))
    yield
    _LIBC.pthread_setspecific(key, None)


def run(caught, arrays, at_end, fill, problems=()):
    """The results, in memory that starts as `fill`. Each of `problems` has the same operands."""

    def placed(values):
        array = guarded(values, at_end, fill)
        array[...] = values
        return array

    # As under `vmap`, some operands are mapped and the others are shared.
    leading = problems, (1,) * len(problems)
    operands = [placed(np.broadcast_to(a, leading[n % 2] + a.shape)) for n, a in enumerate(arrays)]
    shapes = (like.update(shape=problems + like.shape) for like in caught.launch.results)
    results = [guarded(like, at_end, fill) for like in shapes]
    memory = guarded(np.empty(caught.scratch_values, np.float32), at_end, fill)
    handler = caught.launch.handler
    machine.address_of(handler)
    with as_scratch(memory):
        frames.call(handler, placed(caught.launch.sizes), operands, results, frames.ThreadPool())
    for operand, original in zip(operands, arrays, strict=True):
        assert (operand == original).all(), "An operand was changed."
    return results[:-1]


def check(caught):
    """No result may depend on what its memory, or any scratch memory, held before."""
    for spike in (False, True):
        arrays = caught.arrays(spike)
        clean = run(caught, arrays, at_end=False, fill=0)
        assert not any(np.isnan(result).any() for result in clean)
        assert_same(run(caught, arrays, at_end=True, fill=_NAN), clean)
        stacked = run(caught, arrays, at_end=spike, fill=0x7E, problems=(2,))
        assert_same(stacked, [np.stack([result] * 2) for result in clean])


def fate_of(body):
    """How a process ends that checks a kernel of `x` and `y`."""
    x = np.zeros(host().lanes, np.float32)
    (caught,) = launches.launches_of(lambda x: launch("control", body, {"x": x}, {"y": x}), x)
    machine.address_of(caught.launch.handler)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        check(caught)
    except AssertionError:
        os._exit(1)
    os._exit(0)


def check_that_faults_are_found():
    def copying(read=0, write=0, staged=0, stale=False):
        def body(buffers):
            memory = scratch(16) + (16 - host().lanes + staged)
            for _ in tasks(1):
                if not stale:
                    memory.store((buffers["x"] + read).load())
                (buffers["y"] + write).store(memory.load())

        return body

    assert fate_of(copying()) == 0
    assert fate_of(copying(stale=True)) == 1
    for fault in ({"read": 1}, {"write": 1}, {"staged": 1}, {"read": -1}, {"staged": -16}):
        assert fate_of(copying(**fault)) in (-signal.SIGSEGV, -signal.SIGBUS), fault


def descriptions():
    yield cases.described(16, 32)
    # Masks take other instructions under AVX2.
    is_x86 = host().triple.startswith("x86")
    yield processor.targeting(processor.AVX2) if is_x86 else cases.described(8, 16)
    yield cases.described(4, 32)


def main(count):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    check_that_faults_are_found()
    random = launches.random_cases(3 * count)
    for number, description in enumerate(descriptions()):
        with description:
            for case in launches.EACH_KIND + random[number::3]:
                print(processor.target().lanes, "lanes:", case, flush=True)
                for caught in case.launches():
                    check(caught)
    print("No faults.")


if __name__ == "__main__":
    main(int(sys.argv[1]))
