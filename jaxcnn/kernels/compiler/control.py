"""Loops, conditions and calls. The body of a `for` or a `with` is traced, not run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxcnn.kernels.compiler.function import Function, Module, compute, current, perform, tracing
from jaxcnn.kernels.compiler.memory import Pointer, Variable
from jaxcnn.kernels.compiler.processor import Processor, target
from jaxcnn.kernels.compiler.scalars import Condition, Index, Size, index, when
from jaxcnn.kernels.compiler.vectors import Mask, Tail, lanes


@contextlib.contextmanager
def as_long_as(test: Callable[[], Condition]) -> Iterator[None]:
    with when(test()):
        top, after = current().new_name(), current().new_name()
        perform(f"br label %{top}", f"{top}:")
        yield
        perform(f"br {test()}, label %{top}, label %{after}", f"{after}:")


def loop(stop: Size, start: Size = 0, step: Size = 1) -> Iterator[Index]:
    """A loop over `range(start, stop, step)`, whose body is traced once."""
    counter, stop, step = Variable(index(start)), index(stop), index(step)
    with as_long_as(lambda: counter.value < stop):
        now = counter.value
        yield now
        counter.value = now + step


def grid(counts: Sequence[Size]) -> Iterator[tuple[Index, ...]]:
    """Nested loops, the last of them innermost."""
    if not counts:
        yield ()
        return
    for first in loop(counts[0]):
        for rest in grid(counts[1:]):
            yield (first, *rest)


def vectors_in(width: Index, ragged: bool) -> Iterator[tuple[Index, Mask | None]]:
    """A loop over `width` values, a vector at a time. If `ragged`, a masked tail may follow."""
    whole = width // lanes() * lanes() if ragged else width
    for start in loop(whole, step=lanes()):
        yield start, None
    if ragged:
        with when(whole < width):
            yield whole, Tail(width - whole)


def changed(key: Index) -> Condition:
    """Whether this thread last came by here with another key, or has not come by yet."""
    function = current()
    last = function.compute("alloca i64", at_entry=True)
    function.entry.append(f"store i64 -1, ptr {last}")
    before = Index(compute(f"load i64, ptr {last}"))
    perform(f"store {key}, ptr {last}")
    return ~before.equals(key)


def routine(fn: Callable[..., None]) -> Callable[..., None]:
    """Compile `fn` once for every kernel that calls it.

    Positional arguments are trees of pointers and sizes, given when it runs. Keyword arguments
    are fixed when it is traced, and each new combination of them is another function.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> None:
        leaves, structure = jax.tree.flatten(args)
        values = [leaf if isinstance(leaf, Pointer) else index(leaf) for leaf in leaves]
        dtypes = tuple(value.dtype if isinstance(value, Pointer) else None for value in values)
        callee = trace_routine(fn, target(), structure, dtypes, tuple(kwargs.items()))
        perform(f"call void {current().refer_to(callee)}({', '.join(map(str, values))})")

    return call


@functools.lru_cache(maxsize=4096)
def trace_routine(
    fn: Callable[..., None],
    processor: Processor,
    structure: Any,
    dtypes: tuple[str | None, ...],
    fixed: tuple[tuple[str, Any], ...],
) -> Module:
    function = Function(optimised=True)
    parameters = [
        Pointer(f"%p{number}", dtype) if dtype else Index(f"%p{number}")
        for number, dtype in enumerate(dtypes)
    ]
    with tracing(function):
        fn(*structure.unflatten(parameters), **dict(fixed))
    return function.finish(fn.__name__, list(map(str, parameters)))
