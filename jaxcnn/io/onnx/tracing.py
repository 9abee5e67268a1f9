"""Tracing a model with its batch size, and on request its images' size, left free."""

import bisect
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxcnn.core.shapes import PyTree

_SIZE_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


@dataclass(frozen=True)
class FreeSize:
    """A length that some axes of the inputs share. It is any `multiple` from `least` up."""

    name: str
    example: int
    #: Each is the number of an input, and one of its axes.
    places: tuple[tuple[int, int], ...]
    multiple: int = 1
    least: int = 1

    @property
    def rule(self) -> str:
        """What the model asks of it, if anything."""
        needs = [f"a multiple of {self.multiple}"] if self.multiple > 1 else []
        if self.least > self.multiple:
            needs.append(f"at least {self.least}")
        return f"{self.name} must be {' and '.join(needs)}" if needs else ""


@dataclass(frozen=True)
class Traced:
    jaxpr: Any
    #: The types of the inputs, as a list, and of the outputs, as a tree.
    inputs: list[jax.ShapeDtypeStruct]
    outputs: PyTree
    sizes: Sequence[FreeSize]


def trace_model(
    forward: Callable[[PyTree, PyTree], PyTree], weights: PyTree, x: PyTree, free_size: bool
) -> Traced:
    """Trace `forward(weights, x)`, for the most sizes that it is sure to work on."""
    examples, structure = jax.tree.flatten(x)

    def trace(sizes: Sequence[FreeSize]) -> Traced:
        inputs = _with_free_sizes(examples, sizes)
        # A new function each time, or JAX would reuse a trace.
        traced = jax.make_jaxpr(lambda *trees: forward(*trees), return_shape=True)
        jaxpr, outputs = traced(weights, jax.tree.unflatten(structure, inputs))
        return Traced(jaxpr, inputs, outputs, sizes)

    batches = _share([{0: "batch"} if one.ndim else {} for one in examples], examples)
    try:
        traced = trace(batches)
    except Exception as error:
        trace([])  # An error that the example itself causes says more without symbols.
        error.add_note(
            "The model works on the example, but an export is traced for any batch size. Write "
            "x.shape[0] for len(x), and do not loop or branch on it in Python."
        )
        raise
    if not free_size:
        return traced

    sizes = _share([_size_names(one) for one in examples], examples)
    if not sizes:
        raise ValueError(
            f"free_size needs images or sequences, but the inputs have the shapes "
            f"{[one.shape for one in examples]}."
        )
    with contextlib.suppress(Exception):
        return trace([*batches, *sizes])
    sizes = [_widest(size, lambda one: trace([*batches, one])) for size in sizes]
    try:
        return trace([*batches, *sizes])
    except Exception as error:
        raise _not_free(" and ".join(size.name for size in sizes), error) from error


def _not_free(names: str, error: Exception) -> ValueError:
    reason = str(error).partition("\n")[0]
    return ValueError(
        f"free_size needs a model that JAX can trace at any {names}, such as one with "
        f"jc.global_avg_pool in place of jc.flatten. This one gave: {reason}"
    )


def _size_names(x: Any) -> dict[int, str]:
    is_tokens = x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer)
    return dict(enumerate(_SIZE_NAMES.get(1 if is_tokens else x.ndim - 2, ()), start=1))


def _share(names: list[dict[int, str]], examples: list[Any]) -> list[FreeSize]:
    """One free size for all the axes that have the same name, and length in the example."""
    places: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for number, (axes, example) in enumerate(zip(names, examples, strict=True)):
        for axis, name in axes.items():
            places.setdefault((name, example.shape[axis]), []).append((number, axis))
    sizes: list[FreeSize] = []
    for (name, length), found in places.items():
        earlier = sum(size.name.startswith(name) for size in sizes)
        sizes.append(FreeSize(f"{name}_{earlier}" if earlier else name, length, tuple(found)))
    return sizes


def _with_free_sizes(examples: list[Any], sizes: Sequence[FreeSize]) -> list[jax.ShapeDtypeStruct]:
    bounds = [f"{s.name} >= {s.least // s.multiple}" for s in sizes if s.least > s.multiple]
    scope = jax.export.SymbolicScope(bounds)
    shapes = [list(example.shape) for example in examples]
    for size in sizes:
        (variable,) = jax.export.symbolic_shape(size.name, scope=scope)
        for number, axis in size.places:
            shapes[number][axis] = size.multiple * variable
    pairs = zip(shapes, examples, strict=True)
    return [jax.ShapeDtypeStruct(tuple(shape), example.dtype) for shape, example in pairs]


def _widest(size: FreeSize, trace: Callable[[FreeSize], Traced]) -> FreeSize:
    """`size` with the least multiple, and then the least length, for which the model traces."""
    errors: list[Exception] = []

    def works(multiple: int, least: int) -> bool:
        try:
            trace(replace(size, multiple=multiple, least=least))
        except Exception as error:
            errors.append(error)
            return False
        return True

    divisors = (n for n in range(1, size.example + 1) if size.example % n == 0)
    multiple = next((n for n in divisors if works(n, size.example)), None)
    if multiple is None:
        raise _not_free(size.name, errors[0]) from errors[0]
    lengths = range(multiple, size.example, multiple)
    if not lengths or works(multiple, multiple):
        return replace(size, multiple=multiple, least=multiple)
    too_short = bisect.bisect_left(lengths, True, lo=1, key=lambda n: works(multiple, n))
    return replace(size, multiple=multiple, least=(too_short + 1) * multiple)
