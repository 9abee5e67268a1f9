"""How much of a model's input each layer's outputs can see."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import jax

from jaxcnn.core.geometry import as_size, per_axis
from jaxcnn.core.layer import Layer
from jaxcnn.core.paths import join
from jaxcnn.core.shapes import PyTree

Shapes = Mapping[str, tuple[PyTree, PyTree]]

_SEE_ALL = ("global_avg_pool", "global_max_pool", "flatten", "reshape", "rnn", "lstm", "gru")


@dataclass(frozen=True)
class Field:
    """For each spatial axis, the extent that one output sees, and the step to its neighbour."""

    size: tuple[Fraction, ...]
    step: tuple[Fraction, ...]
    #: The size of the input that this is a field on.
    whole: tuple[Fraction, ...]


def receptive_fields(model: Layer, calls: Shapes, x: PyTree) -> dict[str, tuple[int, ...]]:
    """Each path's field on `x`, from its input and output shapes in `calls`. It may exceed `x`."""
    fields: dict[str, tuple[int, ...]] = {}

    def visit(layer: Layer, path: str, field: Field) -> Field:
        layer = layer.core
        if layer.kind == "serial":
            for name, child in layer.children.items():
                field = visit(child, join(path, name), field)
        elif layer.children:
            ends = [visit(child, join(path, name), field) for name, child in layer.children.items()]
            field = _pixels(())
            if len({end.whole for end in ends}) == 1:
                sizes, steps = (
                    zip(*(getattr(e, n) for e in ends), strict=True) for n in ("size", "step")
                )
                field = Field(tuple(map(max, sizes)), tuple(map(min, steps)), ends[0].whole)
        elif layer.kind == "select" and not field.size:
            field = _pixels(calls[path][1])
        elif layer.kind in _SEE_ALL:
            field = Field(tuple(map(max, field.size, field.whole)), field.whole, field.whole)
        elif path in calls:
            field = _through(layer, field, *calls[path])
        fields[path] = tuple(map(math.ceil, field.size))
        return field

    visit(model, "", _pixels(x))
    return fields


def _pixels(x: PyTree) -> Field:
    """The field of `x`'s own values. It is empty for inputs of several sizes."""
    sizes = {leaf.shape[1:-1] for leaf in jax.tree.leaves(x)}
    whole = tuple(map(Fraction, sizes.pop())) if len(sizes) == 1 else ()
    return Field((Fraction(1),) * len(whole), (Fraction(1),) * len(whole), whole)


def _through(layer: Layer, field: Field, x: PyTree, y: PyTree) -> Field:
    settings, rank = layer.settings, len(field.size)
    # A shared layer has several inputs and outputs.
    x, y = (next(iter(jax.tree.leaves(tree)), None) for tree in (x, y))
    if getattr(x, "ndim", 0) != rank + 2:
        return field
    if layer.kind == "adaptive_avg_pool":
        strides = [Fraction(n, m) for n, m in zip(x.shape[1:-1], y.shape[1:-1], strict=True)]
        spans = [math.ceil(stride) for stride in strides]
    elif layer.kind == "upsample":
        strides = [Fraction(1, n) for n in as_size("factor", settings["factor"])]
        spans = [1 if settings["method"] == "nearest" else 2] * rank
    elif size := settings.get("kernel_size", settings.get("window")):
        dilations = per_axis("dilation", settings.get("dilation", 1), rank)
        spans = [
            (n - 1) * d + 1 for n, d in zip(per_axis("size", size, rank), dilations, strict=True)
        ]
        strides = [Fraction(n) for n in per_axis("stride", settings.get("stride") or size, rank)]
        if layer.kind == "conv_transpose":
            spans = [math.ceil(span / stride) for span, stride in zip(spans, strides, strict=True)]
            strides = [1 / stride for stride in strides]
    else:
        return field
    axes = list(zip(field.size, field.step, spans, strides, strict=True))
    return Field(
        tuple(size + (span - 1) * step for size, step, span, _ in axes),
        tuple(step * stride for _, step, _, stride in axes),
        field.whole,
    )
