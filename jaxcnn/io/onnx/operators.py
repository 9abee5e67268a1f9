"""ONNX's operators as a JAX primitive, so that a step's translation can be written in JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive

operator_p = Primitive("onnx")
operator_p.multiple_results = True

#: For each of JAX's primitives, a function of its operands, its params and its `result`'s type.
#: It computes the same from operators and simpler primitives, or raises `NotImplementedError`.
Expansions = dict[str, Callable[..., Any]]

#: Stands for an array among an operator's arguments.
OPERAND = object()


@dataclass(frozen=True)
class Axes:
    """One axis or several. An operator given these runs in whatever layout its operand has."""

    axes: int | tuple[int, ...]


def operator(kind: str, *arguments: Any, result: Any, **attributes: Any) -> Array:
    """The one result of `operators`."""
    return operators(kind, *arguments, results=[result], **attributes)[0]


def operators(
    kind: str, *arguments: Any, results: list[Any], channels_first: bool = False, **attributes: Any
) -> list[Array]:
    """Apply an operator, which gives arrays with the shapes and dtypes of `results`.

    An argument is an array, a tuple of sizes, `Axes`, or `None` if it is left out. With
    `channels_first`, the first argument and the results have channels last only in JAX.
    """
    is_array = [not isinstance(argument, tuple | Axes | None) for argument in arguments]
    return operator_p.bind(
        *(argument for argument, found in zip(arguments, is_array, strict=True) if found),
        kind=kind,
        arguments=tuple(OPERAND if a else b for a, b in zip(is_array, arguments, strict=True)),
        results=tuple((tuple(result.shape), result.dtype) for result in results),
        channels_first=channels_first,
        attributes=tuple(attributes.items()),
    )


def shaped(x: Any, lengths: dict[int, Any], dtype: Any = None) -> jax.ShapeDtypeStruct:
    """The type of `x`, with other `lengths` on some axes."""
    shape = tuple(lengths.get(axis, length) for axis, length in enumerate(x.shape))
    return jax.ShapeDtypeStruct(shape, dtype or x.dtype)


@operator_p.def_abstract_eval
def _result_types(*_: Any, results: tuple, **params: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in results]
