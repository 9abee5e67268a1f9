"""The one cache of compiled programs: bounded, shared between threads, and never stale.

`jax.jit` remembers a function by its address. It therefore misses a change in what the function
reads, and compiles again for an equal function made anew. Here a function is traced again, and its
program is looked up by what the trace computes.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxcnn.core.layer import afresh
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.training.traces import count_operations, has_constants, trace_key, with_own_constants

# A program holds memory and memory mappings roughly in proportion to its operations, and Linux
# allows a process about 65,000 mappings. A ResNet-18's step needs about 500, for 3,000 operations.
MAX_PROGRAMS = 64
MAX_OPERATIONS = 100_000

# With these, JAX runs the function itself, an operation at a time.
_DEBUGGING_FLAGS = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")


class _Entry(NamedTuple):
    program: jax.stages.Compiled
    operations: int


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
_lock = threading.Lock()


class Function:
    """What `jit` gives. It traces once for each kind of arguments, and keeps those programs."""

    def __init__(
        self, fn: Callable[..., PyTree], identity: Hashable | None, options: dict[str, Any]
    ) -> None:
        self._context: Callable[[], Any] = contextlib.nullcontext
        if "mesh" in options:
            self._context = functools.partial(jax.set_mesh, options.pop("mesh"))
        self._fn, self._identity, self._options = fn, identity, options
        # To find a NaN, JAX runs the function again on the same arguments.
        undonated: dict[str, Any] = options | {"donate_argnums": ()}
        self._for_debugging = jax.jit(afresh(fn), **undonated)
        self._programs: dict[Hashable, jax.stages.Compiled] = {}

    def __call__(self, *args: PyTree) -> PyTree:
        return self.bind(*args)()

    def bind(self, *args: PyTree) -> Callable[[], PyTree]:
        """The call, compiled but not yet made. Unless `is_debugging`, any thread may make it."""
        program = self._for_debugging if is_debugging() else self._program(args)
        # Each thread has its own setting, and it decides how NumPy's arrays are converted.
        has_x64 = jax.enable_x64.value

        def call() -> PyTree:
            with self._context(), jax.enable_x64(has_x64):
                return program(*args)

        return call

    def output_shape(self, *args: PyTree) -> PyTree:
        """The shapes and dtypes of the result. The program is compiled, but not run."""
        return abstract(self._program(args).out_info)

    def planned_bytes(self, *args: PyTree) -> int:
        """The memory that a call needs on each device, with its arguments and results."""
        plan: Any = self._program(args).memory_analysis()
        held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return held + plan.temp_size_in_bytes

    def _program(self, args: tuple[PyTree, ...]) -> jax.stages.Compiled:
        leaves, structure = jax.tree.flatten(args)
        signature = structure, tuple(map(_argument_key, leaves))
        program = self._programs.get(signature)
        if program is None:
            with self._context():
                program = self._programs[signature] = self._find_or_compile(signature, args)
        return program

    def _find_or_compile(self, signature: Hashable, args: Any) -> jax.stages.Compiled:
        traced = self._jit(self._fn).trace(*args) if self._identity is None else None
        computation = self._identity if traced is None else trace_key(traced)
        context = tuple(jax.config.values.items()), jax.sharding.get_mesh()
        key = computation, signature, tuple(sorted(self._options.items())), context
        with _lock:
            entry = _entries.get(key)
        if entry is None:
            # Compiling takes seconds, so it holds no lock. Two threads may then compile the same.
            traced = traced or self._jit(self._fn).trace(*args)
            if has_constants(traced.jaxpr):
                traced = self._jit(with_own_constants(traced)).trace(*args)
            entry = _Entry(traced.lower().compile(), count_operations(traced.jaxpr.jaxpr))
        _remember(key, entry)
        return entry.program

    def _jit(self, fn: Callable[..., PyTree]) -> jax.stages.Wrapped:
        # JAX has no trace of a new function, and drops all that it keeps for one when it is freed.
        return jax.jit(afresh(fn), **self._options)


def jit(fn: Callable[..., PyTree], identity: Hashable | None = None, **options: Any) -> Function:
    """Like `jax.jit(fn, **options)`, for one job such as a call of `fit`; drop it afterwards.

    The result takes trees of arrays, by position. It cannot be called inside another trace.

    Args:
        fn: The function to compile.
        identity: A value that decides all that `fn` computes, if there is one. A program of that
            identity is then used without tracing `fn`.
        **options: Hashable options of `jax.jit`, such as `out_shardings` and `donate_argnums`.
            With `mesh`, it is traced and run inside `jax.set_mesh(mesh)`.
    """
    return Function(fn, identity, options)


def is_debugging() -> bool:
    return any(getattr(jax.config, flag) for flag in _DEBUGGING_FLAGS)


def clear() -> None:
    """Forget every program."""
    with _lock:
        _entries.clear()


def _remember(key: Hashable, entry: _Entry) -> None:
    """Put `entry` last, and make room by dropping those that were used longest ago."""
    with _lock:
        _entries[key] = entry
        _entries.move_to_end(key)
        while len(_entries) > 1 and _is_over_budget():
            _entries.popitem(last=False)


def _is_over_budget() -> bool:
    operations = sum(entry.operations for entry in _entries.values())
    return len(_entries) > MAX_PROGRAMS or operations > MAX_OPERATIONS


def _argument_key(leaf: Any) -> Hashable:
    """An argument's type and, if it is tied to devices, its place on them."""
    is_placed = isinstance(leaf, jax.Array) and leaf.committed
    return jax.typeof(leaf), leaf.sharding if is_placed else None
