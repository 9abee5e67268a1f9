"""A factor for each channel of each sample. Both gradients take one pass over memory."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels import paired
from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Pointer,
    launch,
    minimum,
    routine,
    tasks,
    unravel,
    where,
)
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.paired import Arrays, Shapes
from jaxcnn.kernels.stream.images import Image, is_ragged, strips
from jaxcnn.kernels.stream.partials import Partials, adding_to, clear
from jaxcnn.kernels.stream.source import Runs


def gated(x: Array, gate: Array, *, drops: bool = False) -> Array:
    """`x * gate`, for `(N, *size, C)` and `(N, 1, ..., C)`."""
    operands = {"x": x, "gate": widen(gate)}
    # With no pixels to share a factor, XLA can fuse this with whatever is next to it.
    call = Gate.plain if x.shape == gate.shape else paired.call
    return call(Gate(drops), operands)["y"]


@dataclass(frozen=True)
class Gate:
    """Its operands are `x` and `gate`."""

    #: Whether a factor of zero gives zero even for a value that is not finite.
    drops: bool = False
    hints = ()
    treats_samples_apart = False

    @property
    def differentiable(self) -> Collection[str]:
        return ("x",) if self.drops else ("x", "gate")

    def plain(self, operands: Arrays) -> Arrays:
        x, gate = operands["x"], operands["gate"]
        y = widen(x) * gate
        return {"y": (jnp.where(gate == 0, 0, y) if self.drops else y).astype(x.dtype)}

    def plain_saved(self, operands: Arrays) -> Arrays:
        return {}

    def shapes(self, x: Any, saving: bool) -> Shapes:
        return {"y": jax.ShapeDtypeStruct(x.shape, x.dtype)}

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        samples = _Samples(operands["x"].shape)

        def body(buffers: Buffers) -> None:
            for _, row, count, (y, x) in samples.tasks(buffers, "y", "x"):
                self._scale(y, x, buffers["gate"] + row, None, count, samples.channels)

        return launch("gate", body, operands, {"y": operands["x"]})

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        if "gate" not in wanted:
            return {"x": self.forward({"x": operands["d_y"], "gate": operands["gate"]}, False)["y"]}
        samples = _Samples(operands["x"].shape)

        def body(buffers: Buffers) -> None:
            sums = Partials(samples.runs.count, 1, samples.count * samples.channels)
            for run, row, count, (d_x, d_y, x) in samples.tasks(buffers, "d_x", "d_y", "x"):
                products = x, sums.rows(run, row)[0]
                self._scale(d_x, d_y, buffers["gate"] + row, products, count, samples.channels)
            sums.add_up_into(buffers["d_gate"])

        results = {f"d_{name}": operands[name] for name in self.differentiable}
        gradients = launch("gate_gradient", body, operands, results)
        return {name: gradients[f"d_{name}"] for name in wanted}

    def _scale(self, *arguments: Any) -> None:
        _scale(*arguments, drops=self.drops, ragged=is_ragged(arguments[-1]))


class _Samples:
    """An array cut into runs of pixels, each within one sample."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.channels = shape[0], shape[-1]
        self.runs = Runs(math.prod(shape[1:-1]), self.channels)

    def tasks(self, buffers: Buffers, *names: str) -> Iterator[tuple[Index, Index, Index, list]]:
        """Gives a run's number, where its gates start, its length, and its place in each buffer."""
        runs = self.runs
        for task in tasks(self.count * runs.count):
            sample, run = unravel(task, (self.count, runs.count))
            first = run * runs.length
            start = (sample * runs.pixels + first) * self.channels
            images = [Image(buffers[name] + start, (0, 0, 0, self.channels)) for name in names]
            yield run, sample * self.channels, minimum(runs.length, runs.pixels - first), images


@routine
def _scale(
    target: Image,
    values: Image,
    gates: Pointer,
    products: tuple[Image, Pointer] | None,
    pixels: Index,
    width: Index,
    *,
    drops: bool,
    ragged: bool,
) -> None:
    """`products` is another image, and a row for the sums of its products with `values`."""
    others, *rows = products or (None,)
    clear(rows, width, ragged)
    for strip, channel, mask in strips((target, values, others), (1, 1, 1, pixels), width, ragged):
        gate = (gates + channel).load(mask)
        with adding_to(rows, channel, mask) as totals:
            for to, value, other in strip:
                given = value.load(mask)
                to.store(where(gate.equals(0), 0, given * gate) if drops else given * gate, mask)
                for total in totals:
                    total.value += given * other.load(mask)
