"""What happens when XLA calls a kernel: threads from its pool join the caller in the work.

The caller never waits for a thread that has not started, so a busy pool only makes a call slower.
Under `vmap` every buffer has leading axes of separate problems, which one call serves.

A call's one attribute is its table of sizes. That starts with the rank of the first result without
such axes, the most threads that one problem can use, and each buffer's bytes in one problem.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import Structure, c_int64, c_void_p

import jax

from jaxcnn.kernels.compiler import frame as ffi
from jaxcnn.kernels.compiler.control import as_long_as, loop, routine, trace_routine
from jaxcnn.kernels.compiler.frame import Record
from jaxcnn.kernels.compiler.function import Function, Module, compute, current, perform, tracing
from jaxcnn.kernels.compiler.memory import Pointer, Variable, local
from jaxcnn.kernels.compiler.processor import target
from jaxcnn.kernels.compiler.scalars import (
    Condition,
    Index,
    Size,
    Value,
    ceil_div,
    index,
    maximum,
    minimum,
    when,
)

#: Each thread keeps this much scratch memory from its first kernel to its end.
SCRATCH_BYTES = 2**23
MOST_BUFFERS = 32
#: The symbol whose address holds the key to each thread's scratch memory.
SCRATCH_KEY = "jaxcnn_scratch_key"

_RANK, _THREADS, _BUFFER_BYTES = range(3)
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_LEAST_ADVISED = 2**17
#: The size of each problem's counters, which start at zero.
COUNTER_BYTES = 1024
_CLOSED = 2**32


class _Job(Structure):
    """One call. Its problems' counters follow it in memory."""

    _fields_ = (
        ("frame", c_void_p),
        ("kernel", c_void_p),
        ("problems", c_int64),
        ("threads", c_int64),
        ("next_problem", c_int64),
        # How many helpers are at work, plus `_CLOSED` once the caller has run out of tasks.
        ("helpers", c_int64),
        # The last thread to let go frees the job. A helper may start long after the call's end.
        ("owners", c_int64),
        ("_padding", c_int64 * 9),
    )


def table_head(rank: int, threads: int, buffer_bytes: list[int]) -> list[int]:
    return [rank, threads, *buffer_bytes, *[0] * (MOST_BUFFERS - len(buffer_bytes))]


@functools.lru_cache(maxsize=1024)
def entry_point(label: str, kernel: Module) -> Module:
    """The handler for XLA to call. `kernel` takes buffers, sizes, counters and scratch memory."""
    function = Function(optimised=False)
    with tracing(function):
        error = local(1, "int64")
        error.write(0)
        _handle(Pointer("%frame"), Pointer(function.refer_to(kernel)), error)
        result = error.read_pointer()
    return function.finish(label, ["ptr %frame"], result.name)


def wait_until(counter: Pointer, done: Callable[[Index], Condition]) -> None:
    with as_long_as(lambda: ~done(counter.read_atomically())):
        _call("sched_yield")


@routine
def _handle(start: Pointer, kernel: Pointer, error: Pointer) -> None:
    frame = Record(ffi.CallFrame, start)
    extension = frame.follow("extension_start", ffi.MetadataExtension)
    kind = Variable(index(0))
    with when(~extension.start.is_null()):
        kind.value = extension["extension_base.type"].read()
    asks_for_version = kind.value.equals(ffi.METADATA_EXTENSION)
    with when(asks_for_version):
        metadata = extension.follow("metadata", ffi.Metadata)
        metadata["api_version.major_version"].write(ffi.API_VERSION[0])
        metadata["api_version.minor_version"].write(ffi.API_VERSION[1])
        metadata["traits"].write(0)
    with when(~asks_for_version):
        problems = Variable(index(1))
        for _, length in _problem_axes(frame):
            problems.value *= length
        size = ctypes.sizeof(_Job) + problems.value * COUNTER_BYTES
        scratch, memory = _scratch_memory(), _call("calloc", index(1), size)
        has_memory = ~scratch.is_null() & ~memory.is_null()
        with when(has_memory):
            job = Record(_Job, memory)
            job["frame"].write_pointer(start)
            job["kernel"].write_pointer(kernel)
            job["problems"].write(problems.value)
            _lead(frame, job, scratch)
        with when(~has_memory):
            _call("free", memory)
            error.write_pointer(_out_of_memory(frame))


def _lead(frame: Record, job: Record, scratch: Pointer) -> None:
    problems = job["problems"].read()
    first_result = frame["args.size"].read()
    for number in loop(frame["rets.size"].read()):
        size = (_sizes(frame) + _BUFFER_BYTES + first_result + number).read() * problems
        _ask_for_huge_pages(_buffer(frame, "rets", number)["data"].read_pointer(), size)

    # Without a pool, as when XLA folds constants, the count is left alone.
    pool_size, ask = local(1, "int64"), Record.on_stack(ffi.NumThreadsArgs)
    pool_size.write(1)
    wanted = (_sizes(frame) + _THREADS).read() * problems
    with when(wanted > 1):
        ask["ctx"].write_pointer(frame["ctx"].read_pointer())
        ask["num_threads"].write_pointer(pool_size)
        _try_xla(frame, "XLA_FFI_ThreadPool_NumThreads", ask)
    threads = maximum(1, minimum(pool_size.read(), wanted))
    job["threads"].write(threads)
    job["owners"].write(threads)

    schedule = Record.on_stack(ffi.ScheduleArgs)
    helper = trace_routine(_help, target(), jax.tree.structure((0,)), ("uint8",), ())
    schedule["ctx"].write_pointer(frame["ctx"].read_pointer())
    schedule["task"].write_pointer(Pointer(current().refer_to(helper)))
    schedule["data"].write_pointer(job.start)
    for _ in loop(threads - 1):
        with when(~_try_xla(frame, "XLA_FFI_ThreadPool_Schedule", schedule)):
            job["owners"].add_atomically(-1)

    _work(job.start, scratch)
    job["helpers"].add_atomically(_CLOSED)
    wait_until(job["helpers"], lambda helpers: helpers.equals(_CLOSED))
    _let_go(job)


def _help(start: Pointer) -> None:
    job = Record(_Job, start)
    with when(job["helpers"].add_atomically(1) < _CLOSED):
        scratch = _scratch_memory()
        with when(~scratch.is_null()):
            _work(start, scratch)
    job["helpers"].add_atomically(-1)
    _let_go(job)


def _let_go(job: Record) -> None:
    with when(job["owners"].add_atomically(-1).equals(1)):
        _call("free", job.start)


@routine
def _work(start: Pointer, scratch: Pointer) -> None:
    """Take whole problems while there are some, and then join in those that are still running."""
    job = Record(_Job, start)
    problems = job["problems"].read()
    problem = Variable(job["next_problem"].add_atomically(1))
    with as_long_as(lambda: problem.value < problems):
        _solve(start, problem.value, scratch)
        problem.value = job["next_problem"].add_atomically(1)
    for last in loop(problems, start=maximum(0, problems - job["threads"].read())):
        _solve(start, last, scratch)


@routine
def _solve(start: Pointer, problem: Index, scratch: Pointer) -> None:
    job = Record(_Job, start)
    frame = job.follow("frame", ffi.CallFrame)
    sizes, buffers, count = _sizes(frame), local(MOST_BUFFERS, "int64"), Variable(index(0))
    for side in ("args", "rets"):
        for number in loop(frame[f"{side}.size"].read()):
            buffer = _buffer(frame, side, number)
            skipped = _problems_before(job, buffer, problem)
            offset = skipped * (sizes + _BUFFER_BYTES + count.value).read()
            (buffers + count.value).write_pointer(buffer["data"].read_pointer() + offset)
            count.value += 1
    counters = job.start + ctypes.sizeof(_Job) + problem * COUNTER_BYTES
    own_sizes = sizes + _BUFFER_BYTES + MOST_BUFFERS
    kernel = job["kernel"].read_pointer()
    perform(f"call void {kernel.name}({buffers}, {own_sizes}, {counters}, {scratch})")


def _problem_axes(frame: Record) -> Iterator[tuple[Index, Index]]:
    """A loop over the leading axes that `vmap` added, with their lengths."""
    result = _buffer(frame, "rets", 0)
    for axis in loop(result["rank"].read() - (_sizes(frame) + _RANK).read()):
        yield axis, (result["dims"].read_pointer("int64") + axis).read()


def _problems_before(job: Record, buffer: Record, problem: Index) -> Index:
    """Where a problem is in a buffer. Along an axis of length 1, all problems share one entry."""
    total, before = Variable(job["problems"].read()), Variable(index(0))
    for axis, length in _problem_axes(job.follow("frame", ffi.CallFrame)):
        total.value //= length
        own_length = (buffer["dims"].read_pointer("int64") + axis).read()
        before.value = before.value * own_length + problem // total.value % own_length
    return before.value


def _buffer(frame: Record, side: str, number: Size) -> Record:
    buffers = frame[f"{side}.{side}"].read_pointer("int64")
    return Record(ffi.Buffer, (buffers + number).read_pointer())


def _sizes(frame: Record) -> Pointer:
    attribute = frame["attrs.attrs"].read_pointer().read_pointer()
    return Record(ffi.ArrayAttribute, attribute)["data"].read_pointer("int64")


def _scratch_memory() -> Pointer:
    """This thread's scratch memory, or null if there is none to be had."""
    current().declarations[f"@{SCRATCH_KEY} = external global i64"] = None
    key, found = Pointer(f"@{SCRATCH_KEY}", "int64").read(), local(1, "int64")
    found.write_pointer(_call("pthread_getspecific", key))
    with when(found.read_pointer().is_null()):
        _call("posix_memalign", found, index(_HUGE_PAGE), index(SCRATCH_BYTES))
        with when(~found.read_pointer().is_null()):
            _ask_for_huge_pages(found.read_pointer(), index(SCRATCH_BYTES))
            _call("pthread_setspecific", key, found.read_pointer())
    return found.read_pointer()


def _ask_for_huge_pages(start: Pointer, size: Index) -> None:
    """XLA's buffers are often fresh memory, which otherwise costs a page fault for every 4 kB."""
    if target().has_huge_pages:
        with when(size > _LEAST_ADVISED):
            # A huge page is given only if all of it is advised before any of it is touched.
            first = start.address() // _HUGE_PAGE * _HUGE_PAGE
            stop = ceil_div(start.address() + size, _HUGE_PAGE) * _HUGE_PAGE
            _call("madvise", first, stop - first, index(_MADV_HUGEPAGE))


def _out_of_memory(frame: Record) -> Pointer:
    message = "jaxcnn could not allocate a kernel's working memory."
    constant = f'@message = private constant [{len(message) + 1} x i8] c"{message}\\00"'
    current().declarations[constant] = None
    error = Record.on_stack(ffi.ErrorCreateArgs)
    error["message"].write_pointer(Pointer("@message"))
    error["errc"].write(ffi.RESOURCE_EXHAUSTED)
    return _call_xla(frame, "XLA_FFI_Error_Create", error)


def _try_xla(frame: Record, name: str, arguments: Record) -> Condition:
    """Whether the call succeeds. Its error, if it gives one, is ours to free."""
    error = _call_xla(frame, name, arguments)
    with when(~error.is_null()):
        destroy = Record.on_stack(ffi.ErrorDestroyArgs)
        destroy["error"].write_pointer(error)
        _call_xla(frame, "XLA_FFI_Error_Destroy", destroy)
    return error.is_null()


def _call_xla(frame: Record, name: str, arguments: Record) -> Pointer:
    function = frame.follow("api", ffi.Api)[name].read_pointer()
    return Pointer(compute(f"call ptr {function.name}({arguments.start})"))


def _call(name: str, *arguments: Value) -> Pointer:
    """Call the C library. The result has a meaning only if the function returns a pointer."""
    types = ", ".join(argument.type for argument in arguments)
    current().declarations[f"declare ptr @{name}({types}) nobuiltin"] = None
    return Pointer(compute(f"call ptr @{name}({', '.join(map(str, arguments))})"))
