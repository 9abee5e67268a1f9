"""How much of a model's input each layer's outputs can see."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import jax

from jaxcnn.core import ops
from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.layer import Layer
from jaxcnn.core.paths import join
from jaxcnn.core.shapes import PyTree

#: By path, the input and output shapes of each call of a layer.
Calls = Mapping[str, Sequence[tuple[PyTree, PyTree]]]


@dataclass(frozen=True)
class Field:
    """For each spatial axis, the extent that one output sees, and the step to its neighbour."""

    size: tuple[Fraction, ...]
    #: Zero once every output sees the whole input.
    step: tuple[Fraction, ...]
    #: The size of the input that this is a field on.
    whole: tuple[int, ...]


UNKNOWN = Field((), (), ())


def receptive_fields(model: Layer, calls: Calls, x: PyTree) -> dict[str, tuple[int, ...]]:
    """Each leaf's field on `x`, which may exceed `x`. It is empty if it cannot be known."""
    found: dict[str, tuple[int, ...]] = {}
    inputs = {path: iter(jax.tree.leaves([x for x, _ in seen])) for path, seen in calls.items()}

    def visit(layer: Layer, path: str, fields: PyTree) -> PyTree:
        """The fields of `layer`'s outputs from those of its inputs, both as trees like the data."""

        def child(name: str, given: PyTree) -> PyTree:
            return visit(layer.children[name], join(path, name), given)

        match layer.op:
            case ops.Frozen() | ops.Remat() if layer.wrapped:
                return visit(layer.wrapped, path, fields)
            case ops.Shared() if layer.wrapped and isinstance(fields, tuple | list):
                return tuple(visit(layer.wrapped, path, one) for one in fields)
            case ops.Serial():
                for name in layer.children:
                    fields = child(name, fields)
                return fields
            case ops.Residual():
                body = child("body", fields)
                skip = child("shortcut", fields) if "shortcut" in layer.children else fields
                return _widest((body, skip))
            case ops.Parallel(merge):
                branches = {name: child(name, fields) for name in layer.children}
                if merge is None:
                    return tuple(branches.values())
                return branches if merge == "dict" else _widest(branches)

        fields = _through(layer.op, fields, inputs.get(path, iter(())))
        found.setdefault(path, tuple(map(math.ceil, _widest(fields).size)))
        return fields

    visit(model, "", jax.tree.map(_single_pixel, x))
    return {path: found.get(path, ()) for path in calls}


def _single_pixel(x: jax.ShapeDtypeStruct) -> Field:
    whole = x.shape[1:-1]
    ones = (Fraction(1),) * len(whole)
    return Field(ones, ones, whole)


def _widest(tree: PyTree) -> Field:
    """One field that covers those in `tree`, if they are on inputs of one size."""
    fields = jax.tree.leaves(tree)
    if len({field.whole for field in fields}) != 1:
        return UNKNOWN
    sizes = zip(*(field.size for field in fields), strict=True)
    steps = zip(*(field.step for field in fields), strict=True)
    return Field(tuple(map(max, sizes)), tuple(map(min, steps)), fields[0].whole)


def _through(op: ops.Op | None, fields: PyTree, inputs: Iterator[jax.ShapeDtypeStruct]) -> PyTree:
    """`fields` after a leaf, whose calls take `inputs` in turn."""
    field = _widest(fields)
    match op:
        case ops.Identity() | ops.Cast():
            return fields
        case ops.Select(index):
            return field if isinstance(fields, Field) else fields[index]
        case ops.Pointwise() | ops.Pad():
            return field
        case ops.Dense(activation):
            return _through(activation, field, inputs)
        case ops.Global():
            size = tuple(map(max, field.size, map(Fraction, field.whole)))
            return Field(size, (Fraction(0),) * len(size), field.whole)
        case ops.Windowed(window):
            return _slide(field, window.span, map(Fraction, window.stride))
        case ops.ConvTranspose(window):
            spans = tuple(map(ceil_div, window.span, window.stride))
            return _slide(field, spans, (Fraction(1, n) for n in window.stride))
        case ops.Upsample(factors, method):
            spans = (1 if method == "nearest" else 2,) * len(factors)
            return _slide(field, spans, (Fraction(1, n) for n in factors))
        case ops.AdaptiveAvgPool(cells):
            lengths = next(inputs).shape[1:-1]
            spans = tuple(map(_longest_cell, lengths, cells))
            return _slide(field, spans, map(Fraction, lengths, cells))
    return UNKNOWN


def _slide(field: Field, spans: tuple[int, ...], strides: Iterable[Fraction]) -> Field:
    """`field` after a window that reads `spans` positions, and moves by `strides`."""
    if not any(field.step):
        return field
    if len(spans) != len(field.size):
        return UNKNOWN
    axes = list(zip(field.size, field.step, spans, strides, strict=True))
    return Field(
        tuple(size + (span - 1) * step for size, step, span, _ in axes),
        tuple(step * stride for _, step, _, stride in axes),
        field.whole,
    )


def _longest_cell(length: int, cells: int) -> int:
    return max(ceil_div((i + 1) * length, cells) - i * length // cells for i in range(cells))
