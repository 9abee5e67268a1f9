"""A kernel: the function that every thread runs, and its launch from a JAX program.

A kernel shares out tasks and calls routines, which do the arithmetic. Its integers are not
constants in its code: they travel with each call, in a table. So one compiled kernel serves every
shape that takes the same branches in Python, and new shapes soon need no new machine code.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcnn.kernels.compiler import machine, runtime
from jaxcnn.kernels.compiler.control import as_long_as, routine
from jaxcnn.kernels.compiler.function import Function, Module, current, tracing
from jaxcnn.kernels.compiler.memory import Pointer, Variable, local
from jaxcnn.kernels.compiler.scalars import Condition, Index, round_up

#: A kernel's buffers by name.
Buffers = dict[str, Pointer]

# In float32 values, a cache line.
_ALIGNMENT = 16
# A loop's tasks are cut into this many ranges, each with a counter. The first counters are these.
_RANGES = 16
_TICKETS, _FINISHED, _THREADS = range(3)
# Less work than this, about 10 µs of it, does not repay waking a thread.
_BYTES_FOR_A_THREAD, _MULTIPLICATIONS_FOR_A_THREAD = 2**18, 2**20


class _Kernel(Function):
    def __init__(self) -> None:
        super().__init__(optimised=False)
        self.sizes: list[int] = []
        self.tables: list[tuple[int, Sequence[int]]] = []
        self.scratch_values = self.shared_values = 0
        self.loops = self.tasks = self.most_tasks = self.multiplications = 0
        self.shared = Pointer("null")
        with tracing(self):
            self.counters = Pointer("%counters", "int64")
            #: Gives this thread the right to one task. Tickets are counted through all the loops.
            self.ticket = Variable((self.counters + _TICKETS).add_atomically(1))
            # Threads start as far apart as they can, however many there turn out to be.
            homes = [int(f"{number:04b}"[::-1], 2) for number in range(_RANGES)]
            self.home = (
                table(homes) + (self.counters + _THREADS).add_atomically(1) % _RANGES
            ).read()

    def integer(self, value: int) -> str:
        address = self.compute(f"getelementptr i64, ptr %sizes, i64 {len(self.sizes)}")
        self.sizes.append(value)
        return self.compute(f"load i64, ptr {address}")


def tasks(count: int, multiplications: int = 0) -> Iterator[Index]:
    """A loop that the threads share. No task starts until those of earlier loops are done.

    A thread takes consecutive tasks for as long as it can, which keeps its memory its own.
    `multiplications` is the loop's arithmetic in all, if that outweighs its memory.
    """
    kernel = _kernel()
    first, finished = kernel.tasks, kernel.counters + _FINISHED
    kernel.tasks += count
    kernel.most_tasks = max(kernel.most_tasks, count)
    kernel.multiplications += multiplications
    kernel.loops += 1
    assert 8 * _RANGES * (kernel.loops + 1) <= runtime.COUNTER_BYTES
    taken, cursor = kernel.counters + _RANGES * kernel.loops, local(2, "int64")
    cursor.write(kernel.home)
    with as_long_as(lambda: kernel.ticket.value < first + count):
        runtime.wait_until(finished, lambda done: done > first - 1)
        _take_task(cursor, taken, count)
        yield (cursor + 1).read()
        finished.add_atomically(1)
        kernel.ticket.value = (kernel.counters + _TICKETS).add_atomically(1)


@routine
def _take_task(cursor: Pointer, taken: Pointer, count: Index) -> None:
    """Move the cursor, a range and a task, on to a free task. A ticket means that there is one."""

    def is_used_up() -> Condition:
        number = cursor.read() % _RANGES
        task = number * count // _RANGES + (taken + number).add_atomically(1)
        (cursor + 1).write(task)
        return ~(task < (number + 1) * count // _RANGES)

    with as_long_as(is_used_up):
        cursor.write(cursor.read() + 1)


def scratch(count: int, dtype: str = "float32") -> Pointer:
    """Memory of this thread's own, for 4-byte values. It lasts from one task to the next."""
    kernel = _kernel()
    start = kernel.scratch_values
    kernel.scratch_values += round_up(count, _ALIGNMENT)
    if 4 * kernel.scratch_values > runtime.SCRATCH_BYTES:
        raise MemoryError(f"A kernel asked for {4 * kernel.scratch_values} bytes of scratch.")
    return (Pointer("%scratch", "float32") + start).viewed_as(dtype)


def shared(count: int) -> Pointer:
    """Floats that all threads see, to carry results from one loop of tasks to a later one."""
    kernel = _kernel()
    start = kernel.shared_values
    kernel.shared_values += round_up(count, _ALIGNMENT)
    return kernel.shared + start


def table(values: Sequence[int]) -> Pointer:
    """Integers for the kernel to look up."""
    kernel = _kernel()
    kernel.tables.append((len(kernel.sizes), values))
    return Pointer("%sizes", "int64") + Index(kernel.integer(0))


@dataclass(frozen=True)
class Launch:
    """A traced kernel, with all that a call to it needs."""

    handler: Module
    sizes: np.ndarray
    #: The named results, and then the memory that the threads share.
    results: tuple[jax.ShapeDtypeStruct, ...]


def trace(
    name: str, body: Callable[[Buffers], None], operands: dict[str, Any], results: dict[str, Any]
) -> Launch:
    """Trace `body` for buffers with the shapes and dtypes of `operands` and `results`."""
    kernel, arrays = _Kernel(), [*operands.values(), *results.values()]
    with tracing(kernel):
        addresses = Pointer("%buffers", "int64")
        dtypes = [array.dtype.name for array in arrays] + ["float32"]
        *pointers, kernel.shared = (
            (addresses + Index(str(number))).read_pointer(dtype)
            for number, dtype in enumerate(dtypes)
        )
        body(dict(zip([*operands, *results], pointers, strict=True)))
    module = kernel.finish(name, ["ptr %buffers", "ptr %sizes", "ptr %counters", "ptr %scratch"])
    for slot, values in kernel.tables:
        kernel.sizes[slot] = len(kernel.sizes)
        kernel.sizes += values

    outputs = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results.values()]
    outputs.append(jax.ShapeDtypeStruct((max(1, kernel.shared_values),), np.float32))
    byte_counts = [math.prod(a.shape) * a.dtype.itemsize for a in (*operands.values(), *outputs)]
    shares = sum(byte_counts) // _BYTES_FOR_A_THREAD
    shares += kernel.multiplications // _MULTIPLICATIONS_FOR_A_THREAD
    threads = max(1, min(kernel.most_tasks, shares))
    head = runtime.table_head(outputs[0].ndim, threads, byte_counts)
    sizes = np.array(head + kernel.sizes, np.int64)
    return Launch(runtime.entry_point(name, module), sizes, tuple(outputs))


def launch(
    name: str, body: Callable[[Buffers], None], operands: dict[str, Array], results: dict[str, Any]
) -> dict[str, Array]:
    """Run `body` on XLA's threads. It must write every value of `results`, given as shapes."""
    traced = trace(name, body, operands, results)
    machine.register(traced.handler)
    call = jax.ffi.ffi_call(traced.handler.name, traced.results, vmap_method="expand_dims")
    *arrays, _ = call(*operands.values(), sizes=traced.sizes)
    return dict(zip(results, arrays, strict=True))


def _kernel() -> _Kernel:
    function = current()
    assert isinstance(function, _Kernel), "Only a kernel can ask for this, not a routine."
    return function
