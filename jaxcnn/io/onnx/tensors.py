"""Where each value is in the graph, and in what layout.

A transpose, a broadcast or a new axis only changes how a tensor is read. Its numbers are moved when
an operator needs another layout, so channels stay first from one convolution to the next.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxcnn.io.onnx.graph import Graph
from jaxcnn.io.onnx.values import Value
from jaxcnn.kernels.window import is_fixed

#: Every axis of a value, in the order in which a tensor has them.
Order = tuple[int, ...]
#: For each axis of a tensor, the value's axis that it holds, or `None` if it has length 1. The
#: value is the same all along any axis that is not there.
Layout = tuple[int | None, ...]

#: A constant that is broadcast to more numbers than this is expanded in the graph.
_MOST_REPEATED = 2**12


class Tensor(NamedTuple):
    name: str
    layout: Layout


def channels_first(ndim: int) -> Order:
    return (0, ndim - 1, *range(1, ndim - 1))


class Tensors:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tensors: dict[Value, Tensor] = {}

    def __getitem__(self, value: Value) -> Tensor:
        if value.constant is None:
            return self._tensors[value]
        return Tensor(self._graph.constant(value.constant, value.label), self.layout(value))

    def layout(self, value: Value) -> Layout:
        if value.constant is None:
            return self._tensors[value].layout
        return tuple(None if n == 1 else axis for axis, n in enumerate(value.constant.shape))

    def put(self, value: Value, name: str, layout: Sequence[int | None] | None = None) -> None:
        """Say that `name` holds `value`: by default with the axes in their own order."""
        axes = range(value.ndim) if layout is None else layout
        held = (None if axis is None or value.shape[axis] == 1 else axis for axis in axes)
        self._tensors[value] = Tensor(name, tuple(held))

    def share(self, value: Value, source: Value) -> None:
        value.constant, value.label = source.constant, source.label
        if source.constant is None:
            self._tensors[value] = self._tensors[source]

    def relabel(self, value: Value, source: Value, axes: Mapping[int, int]) -> None:
        """Say that `value` is `source`, each of whose axes is now the one in `axes`."""
        name, layout = self[source]
        self.put(value, name, [None if axis is None else axes[axis] for axis in layout])

    def order(self, values: Sequence[Value], ndim: int) -> Order:
        """The order that moves the least. In a tie it is the one that a convolution left."""

        def merit(layout: Layout) -> tuple[int, bool]:
            return len(_held(layout)), _held(layout) != sorted(_held(layout))

        layouts = [self.layout(value) for value in values if value.constant is None]
        layout = max(layouts, key=merit, default=())
        missing = [axis for axis in range(ndim) if axis not in layout]
        if len(layout) == ndim:
            return tuple(missing.pop(0) if axis is None else axis for axis in layout)
        return (*_held(layout), *missing) if merit(layout)[1] else tuple(range(ndim))

    def broadcastable(self, value: Value, order: Order) -> str:
        """`value` with its axes in `order`. Those along which it repeats may have length 1."""
        if value.constant is not None:
            shape = value.constant.shape or (1,) * len(order)
            return self._graph.constant(value.constant.reshape(shape).transpose(order), value.label)
        name, layout = self[value]
        return self._move(name, layout, tuple(axis if axis in layout else None for axis in order))

    def whole(self, value: Value, order: Order | None = None) -> str:
        """All of `value`, with its axes in `order`: by default their own."""
        order = tuple(range(value.ndim)) if order is None else order
        layout = self.layout(value)
        lengths = [1 if axis in layout else value.shape[axis] for axis in order]
        if all(length == 1 for length in lengths):
            return self.broadcastable(value, order)
        is_small = is_fixed(value.shape) and math.prod(value.shape) <= _MOST_REPEATED
        if value.constant is not None and is_small:
            repeated = np.broadcast_to(value.constant, value.shape)
            return self._graph.constant(repeated.transpose(order), value.label)
        small = self.broadcastable(value, order)
        return self._graph.add("Expand", small, self._graph.sizes(lengths))

    def _move(self, name: str, source: Layout, target: Layout) -> str:
        if source == target:
            return name
        graph = self._graph
        if len(source) == len(target):
            spare = _unit_places(source)
            places = [spare.pop(0) if axis is None else source.index(axis) for axis in target]
            return graph.add("Transpose", name, perm=places)
        if None in source:
            name = graph.add("Squeeze", name, graph.sizes(_unit_places(source)))
        name = self._move(name, tuple(_held(source)), tuple(_held(target)))
        if None in target:
            name = graph.add("Unsqueeze", name, graph.sizes(_unit_places(target)))
        return name


def _held(layout: Layout) -> list[int]:
    return [axis for axis in layout if axis is not None]


def _unit_places(layout: Layout) -> list[int]:
    return [place for place, axis in enumerate(layout) if axis is None]
