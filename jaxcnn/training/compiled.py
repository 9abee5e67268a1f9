"""The one cache of compiled programs: bounded, shared between threads, and never stale.

`jax.jit` remembers a function by its address. It therefore misses a change in what the function
reads, and compiles again for an equal function made anew. Here a function is traced again, and its
program is looked up by what the trace computes.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxcnn.core.shapes import PyTree
from jaxcnn.training.traces import Constants, count_operations, trace_key

# A program holds memory and memory mappings roughly in proportion to its operations, and Linux
# allows a process about 65,000 mappings.
MAX_PROGRAMS = 64
MAX_OPERATIONS = 40_000


class _Entry(NamedTuple):
    program: jax.stages.Compiled
    constants: Constants
    operations: int


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
_lock = threading.Lock()


def jit(
    fn: Callable[..., PyTree], identity: Hashable | None = None, **options: Any
) -> Callable[..., PyTree]:
    """Like `jax.jit(fn, **options)`, for one job such as a call of `fit`; drop it afterwards.

    The result traces `fn` once for each kind of arguments, which are trees of arrays given by
    position, and keeps those programs alive. It cannot be called inside another trace.

    Args:
        fn: The function to compile.
        identity: A value that decides all that `fn` computes, if there is one. A program of that
            identity is then used without tracing `fn`.
        **options: Hashable options of `jax.jit`, such as `out_shardings` and `donate_argnums`.
    """
    programs: dict[Hashable, Callable[..., PyTree]] = {}

    def call(*args: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        signature = structure, tuple(map(_argument_key, leaves))
        program = programs.get(signature)
        if program is None:
            program = programs[signature] = _find_program(fn, identity, options, signature, args)
        return program(*args)

    return call


def clear() -> None:
    """Forget every program."""
    with _lock:
        _entries.clear()


def _find_program(
    fn: Callable[..., PyTree],
    identity: Hashable | None,
    options: dict[str, Any],
    signature: Hashable,
    args: tuple[PyTree, ...],
) -> Callable[..., PyTree]:
    # JAX has no trace of a new function, and drops all that it keeps for one when it is freed.
    def program(*args: PyTree) -> PyTree:
        return fn(*args)

    jitted, config = jax.jit(program, **options), jax.config.values
    if config["jax_disable_jit"] or config["jax_debug_nans"] or config["jax_debug_infs"]:
        return jitted  # These run `fn` itself, one operation at a time.

    traced = jitted.trace(*args) if identity is None else None
    computation = identity if traced is None else trace_key(traced)
    context = tuple(config.items()), jax.sharding.get_mesh()
    key = computation, signature, tuple(sorted(options.items())), context
    with _lock:
        entry = _entries.get(key)
    if entry is None or not entry.constants.are_unchanged():
        # Compiling takes seconds, so it holds no lock. Two threads may then compile the same.
        traced = traced or jitted.trace(*args)
        entry = _Entry(traced.lower().compile(), Constants(traced), count_operations(traced))
    _remember(key, entry)
    return entry.program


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
