"""Enlarging by whole factors, and its gradient.

Either way a result's pixel is a weighted sum of a few of the source's, so one routine does both.
Linear interpolation repeats the edges. That is the same as mirroring the source about them, in the
gradient too, so no pixel is a special case.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Pointer,
    Variable,
    Vector,
    as_vector,
    ceil_div,
    first_lanes,
    lanes,
    launch,
    loop,
    maximum,
    minimum,
    routine,
    tasks,
    unravel,
    vector,
)
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.paired import Arrays, Shapes
from jaxcnn.kernels.stream.images import Image, Ints, box_counts, fit_box

_VALUES_IN_A_TASK = 2**14
#: How many vectors of channels share the work of finding a tap.
_MOST_VECTORS = 4


@dataclass(frozen=True)
class Upsample:
    """Its one operand is `x`, of `(N, *size, C)`. Interpolation is between pixel centres."""

    factors: Ints
    linear: bool
    differentiable = ("x",)
    hints = ()
    treats_samples_apart = True

    def plain(self, operands: Arrays) -> Arrays:
        x = operands["x"]
        # The gradient is a sum, which half precision would round at every term.
        y = widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        for axis, factor in enumerate(self.factors, start=1):
            y = (_interpolate if self.linear else jnp.repeat)(y, factor, axis)
        return {"y": y.astype(x.dtype)}

    def plain_saved(self, operands: Arrays) -> Arrays:
        return {}

    def shapes(self, x: Any, saving: bool) -> Shapes:
        size = (n * factor for n, factor in zip(x.shape[1:-1], self.factors, strict=True))
        return {"y": jax.ShapeDtypeStruct((x.shape[0], *size, x.shape[-1]), x.dtype)}

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        y = self.shapes(operands["x"], saving)["y"]
        return {"y": self._resample("upsample", operands["x"], y, enlarges=True)}

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        d_y, x = operands["d_y"], operands["x"]
        return {"x": self._resample("upsample_gradient", d_y, x, enlarges=False)}

    def _resample(self, name: str, array: Array, like: Any, *, enlarges: bool) -> Array:
        size, channels = like.shape[:-1], like.shape[-1]
        reads = 1 if enlarges else math.prod(self.factors)
        box = fit_box(size, _VALUES_IN_A_TASK // (channels * reads))
        counts = box_counts(size, box)
        vectors = min(_MOST_VECTORS, ceil_div(channels, lanes()))

        def body(buffers: Buffers) -> None:
            source = Image.dense(buffers["source"], array.shape[:-1], channels)
            target = Image.dense(buffers["target"], size, channels)
            axes = tuple(map(_Axis, array.shape[1:-1], self.factors, source.steps[1:]))
            for task in tasks(math.prod(counts)):
                places = zip(unravel(task, counts), box, size, strict=True)
                ranges = [(i * most, minimum((i + 1) * most, n)) for i, most, n in places]
                _resample_box(
                    target,
                    source,
                    ranges,
                    axes,
                    channels,
                    method=_Method(self.linear, enlarges),
                    vectors=vectors,
                    ragged=channels % (vectors * lanes()) > 0,
                )

        return launch(name, body, {"source": array}, {"target": like})["target"]


def _interpolate(x: Array, factor: int, axis: int) -> Array:
    """Each pixel gives `factor` results, which lean towards the pixel before it or after it."""
    length = x.shape[axis]
    edged = jnp.pad(x, [(1, 1) if i == axis else (0, 0) for i in range(x.ndim)], "edge")
    before, after = (lax.slice_in_dim(edged, i, i + length, axis=axis) for i in (0, 2))
    phases = [
        x * (1 - abs(offset)) + (before if offset < 0 else after) * abs(offset) if offset else x
        for offset in ((np.arange(factor) + 0.5) / factor - 0.5).tolist()
    ]
    return lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)


class _Axis(NamedTuple):
    """One spatial axis of the source."""

    length: Any
    factor: Any
    step: Any


class _Method(NamedTuple):
    linear: bool
    #: If not, the source is the large image's gradient.
    enlarges: bool

    def reach(self, place: Index, factor: Index) -> tuple[Index, Index]:
        """The range of the source's places that count towards the result at `place`."""
        if not self.enlarges:
            margin = factor // 2 if self.linear else 0
            return place * factor - margin, (place + 1) * factor + margin
        if not self.linear:
            return place // factor, place // factor + 1
        # Counted from one pixel before the first, so that nothing negative is divided.
        centre, pixel = 2 * place + 1 + factor, 2 * factor
        return centre // pixel - 1, centre // pixel + (centre % pixel > 0).choose(1, 0)

    def taps(
        self, pixel: Pointer, axes: list[tuple[_Axis, Index, tuple[Index, Index]]]
    ) -> Iterator[tuple[Pointer, Vector]]:
        """A loop over the source's pixels for one result, with their weights."""
        if not axes:
            yield pixel, vector(1)
            return
        (axis, place, (start, stop)), *others = axes
        for tap in loop(stop, start=start):
            inside, weight = tap, vector(1)
            if self.linear:
                inside = minimum(maximum(tap, -1 - tap), 2 * axis.length - 1 - tap)
                small, large = (tap, place) if self.enlarges else (place, tap)
                distance = as_vector(2 * large + 1 - axis.factor * (2 * small + 1))
                weight = 1 - abs(distance) * (0.5 / as_vector(axis.factor))
            for at, inner_weight in self.taps(pixel + inside * axis.step, others):
                yield at, weight * inner_weight


@routine
def _resample_box(
    target: Image,
    source: Image,
    ranges: list[tuple[Index, Index]],
    axes: tuple[_Axis, ...],
    width: Index,
    *,
    method: _Method,
    vectors: int,
    ragged: bool,
) -> None:
    def pixels(outer: list) -> Iterator[list]:
        """Nested loops over the box. They give each axis with its place and its reach."""
        axis, (start, stop) = axes[len(outer)], ranges[1 + len(outer)]
        for place in loop(stop, start=start):
            found = [*outer, (axis, place, method.reach(place, axis.factor))]
            yield from [found] if len(found) == len(axes) else pixels(found)

    offsets = range(0, vectors * lanes(), lanes())
    for sample in loop(ranges[0][1], start=ranges[0][0]):
        for along in pixels([]):
            result = target.at((sample, *(place for _, place, _ in along)))
            for channel in loop(width, step=vectors * lanes()):
                masks = [first_lanes(width - channel - c) if ragged else None for c in offsets]
                totals = [Variable(vector(0)) for _ in offsets]
                image = source.data + sample * source.steps[0] + channel
                for at, weight in method.taps(image, along):
                    for total, offset, mask in zip(totals, offsets, masks, strict=True):
                        total.value += (at + offset).load(mask) * weight
                for total, offset, mask in zip(totals, offsets, masks, strict=True):
                    (result + channel + offset).store(total.value, mask)
