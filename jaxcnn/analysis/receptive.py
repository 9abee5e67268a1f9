"""How much of a model's input each layer's outputs can see."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import jax

from jaxcnn.core import ops
from jaxcnn.core.flow import trace_flow
from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.layer import Layer
from jaxcnn.core.paths import join
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.taps import Calls, core_inputs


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
    """Each leaf's field on `x`, which may exceed `x`. An unknown one is empty or missing."""
    found: dict[str, tuple[int, ...]] = {}
    outputs: dict[str, PyTree] = {}
    inputs = {
        path: itertools.cycle(core_inputs(model[path], [x for x, _ in seen]))
        for path, seen in calls.items()
    }

    def visit(layer: Layer, path: str, fields: PyTree) -> PyTree:
        """The fields of `layer`'s outputs from those of its inputs, both as trees like the data."""
        outputs[path] = follow(layer, path, fields)
        return outputs[path]

    def follow(layer: Layer, path: str, fields: PyTree) -> PyTree:
        def child(name: str, given: PyTree) -> PyTree:
            return visit(layer.children[name], join(path, name), given)

        match layer.op:
            case ops.Frozen() | ops.Remat() if layer.wrapped:
                return visit(layer.wrapped, path, fields)
            case ops.Shared() if layer.wrapped and isinstance(fields, tuple | list):
                return tuple(visit(layer.wrapped, path, one) for one in fields)
            case ops.Features(paths) if layer.wrapped:
                visit(layer.wrapped, path, fields)
                return {at: outputs.get(join(path, at), UNKNOWN) for at in paths}
            case ops.Module():
                return trace_flow(layer, next(inputs[path])).follow(fields, child, UNKNOWN)[0]
            case ops.Branches():
                for name in layer.children:
                    child(name, fields)
                return UNKNOWN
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

        fields = _through(layer.op, fields, next(inputs[path]))
        found.setdefault(path, tuple(map(math.ceil, _widest(fields).size)))
        return fields

    visit(model, "", jax.tree.map(_single_pixel, x))
    return found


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


def _through(op: ops.Op | None, fields: PyTree, x: PyTree) -> PyTree:
    """`fields` after a leaf whose input is `x`."""
    field = _widest(fields)
    match op:
        case ops.Identity() | ops.Cast():
            return fields
        case ops.Select(index):
            return field if isinstance(fields, Field) else fields[index]
        case ops.Pointwise() | ops.Pad():
            return field
        case ops.Dense(inner) | ops.SpectralNorm(inner):
            return _through(inner, field, x)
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
        case ops.PixelShuffle(factors):
            return _slide(field, (1,) * len(factors), (Fraction(1, n) for n in factors))
        case ops.Resize(size, method, antialias):
            strides: tuple[Fraction, ...] = tuple(map(Fraction, x.shape[1:-1], size))
            spans = (2 if method == "linear" else 1,) * len(size)
            if antialias:
                spans = tuple(math.ceil(2 * max(stride, Fraction(1))) for stride in strides)
            return field if x.shape[1:-1] == size else _slide(field, spans, strides)
        case ops.AdaptiveAvgPool(cells):
            lengths = x.shape[1:-1]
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
