"""Layer norm with the activation that follows it. A pixel is read from memory once each way."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcnn.kernels.activations import ACTIVATIONS
from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Mask,
    Pointer,
    Vector,
    as_vector,
    lanes,
    launch,
    loop,
    routine,
    vector,
    vectors_in,
    where,
)
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.paired import Arrays, Shapes
from jaxcnn.kernels.stream.images import is_ragged
from jaxcnn.kernels.stream.partials import SHORT_SUM, Partials, Total, accumulate
from jaxcnn.kernels.stream.source import Runs

_PER_PIXEL = "x", "y", "d_x", "d_y"


@dataclass(frozen=True)
class LayerNorm:
    """Its operands are `x`, `scale`, `shift`, `epsilon` and any `parameter` of the activation."""

    activation: str | None = None
    differentiable = "x", "scale", "shift"
    hints = ()
    treats_samples_apart = True

    def plain(self, operands: Arrays) -> Arrays:
        x = widen(operands["x"])
        centred = x - x.mean(-1, keepdims=True)
        inverse = lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + operands["epsilon"])
        scale, shift = (
            lax.broadcast_to_rank(operands[name], x.ndim) for name in ("scale", "shift")
        )
        y = centred * inverse * scale + shift
        if self.activation:
            y = ACTIVATIONS[self.activation].plain(y, operands.get("parameter"))
        return {"y": y.astype(operands["x"].dtype)}

    def plain_saved(self, operands: Arrays) -> Arrays:
        return {}

    def shapes(self, x: Any, saving: bool) -> Shapes:
        return {"y": jax.ShapeDtypeStruct(x.shape, x.dtype)}

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        runs = Runs(math.prod(operands["x"].shape[:-1]), operands["x"].shape[-1])

        def body(buffers: Buffers) -> None:
            for _, box in runs.tasks():
                self._run(_forward, buffers, runs, box)

        return launch("layer_norm", body, operands, {"y": operands["x"]})

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        runs = Runs(math.prod(operands["x"].shape[:-1]), operands["x"].shape[-1])

        def body(buffers: Buffers) -> None:
            sums = Partials(runs.count, 2, runs.channels)
            for run, box in runs.tasks():
                d_scale, d_shift = sums.rows(run, 0)
                self._run(_backward, buffers | {"d_scale": d_scale, "d_shift": d_shift}, runs, box)
            sums.add_up_into(buffers["d_scale"], buffers["d_shift"])

        results = {f"d_{name}": operands[name] for name in self.differentiable}
        gradients = launch("layer_norm_gradient", body, operands, results)
        return {name: gradients[f"d_{name}"] for name in wanted}

    def _run(self, fn: Callable[..., None], buffers: Buffers, runs: Runs, box: Any) -> None:
        own = _moved(buffers, box.corner[-1] * runs.channels)
        fn(
            own,
            box.extent[-1],
            runs.channels,
            activation=self.activation,
            ragged=is_ragged(runs.channels),
            long=runs.channels > SHORT_SUM * lanes(),
        )


def _moved(buffers: Buffers, offset: Index) -> Buffers:
    return {name: at + offset if name in _PER_PIXEL else at for name, at in buffers.items()}


class _Pixel:
    """One pixel's channels, with their moments."""

    def __init__(
        self, buffers: Buffers, number: Index, width: Index, ragged: bool, long: bool
    ) -> None:
        self.buffers, self.width, self.ragged = _moved(buffers, number * width), width, ragged
        self.long = long
        self.share = 1 / as_vector(width)
        (self.mean,) = self.means(lambda channel, mask: [self.load("x", channel, mask)], 1)
        (var,) = self.means(self._square, 1)
        self.inverse = 1 / (var + buffers["epsilon"].broadcast()).sqrt()
        self.parameter = buffers["parameter"].broadcast() if "parameter" in buffers else None

    def at(self, name: str, channel: Index) -> Pointer:
        return self.buffers[name] + channel

    def load(self, name: str, channel: Index, mask: Mask | None) -> Vector:
        return self.at(name, channel).load(mask)

    def unit(self, channel: Index, mask: Mask | None) -> Vector:
        return (self.load("x", channel, mask) - self.mean) * self.inverse

    def output(self, channel: Index, mask: Mask | None) -> Vector:
        scale, shift = self.load("scale", channel, mask), self.load("shift", channel, mask)
        return self.unit(channel, mask) * scale + shift

    def means(
        self, terms: Callable[[Index, Mask | None], list[Vector]], count: int
    ) -> list[Vector]:
        totals = [Total(self.long) for _ in range(count)]
        for channel, mask in vectors_in(self.width, self.ragged):
            for total, term in zip(totals, terms(channel, mask), strict=True):
                total.add(term if mask is None else where(mask, term, 0))
        return [total.value.sum() * self.share for total in totals]

    def _square(self, channel: Index, mask: Mask | None) -> list[Vector]:
        centred = self.load("x", channel, mask) - self.mean
        return [centred * centred]


@routine
def _forward(
    buffers: Buffers,
    pixels: Index,
    width: Index,
    *,
    activation: str | None,
    ragged: bool,
    long: bool,
) -> None:
    for number in loop(pixels):
        pixel = _Pixel(buffers, number, width, ragged, long)
        for channel, mask in vectors_in(width, ragged):
            y = pixel.output(channel, mask)
            if activation:
                y = ACTIVATIONS[activation].forward(y, pixel.parameter)
            pixel.at("y", channel).store(y, mask)


@routine
def _backward(
    buffers: Buffers,
    pixels: Index,
    width: Index,
    *,
    activation: str | None,
    ragged: bool,
    long: bool,
) -> None:
    def one(pixel: _Pixel) -> None:
        def gradient(channel: Index, mask: Mask | None) -> Vector:
            g = pixel.load("d_y", channel, mask)
            if not activation:
                return g
            return ACTIVATIONS[activation].backward(g, pixel.output(channel, mask), pixel.parameter)

        def pulls(channel: Index, mask: Mask | None) -> list[Vector]:
            g, unit = gradient(channel, mask), pixel.unit(channel, mask)
            scaled = g * pixel.load("scale", channel, mask)
            # These two rows are padded to whole vectors.
            accumulate(pixel.at("d_scale", channel), g * unit, None)
            accumulate(pixel.at("d_shift", channel), g, None)
            return [scaled, scaled * unit]

        mean_pull, var_pull = pixel.means(pulls, 2)
        for channel, mask in vectors_in(width, ragged):
            scaled = gradient(channel, mask) * pixel.load("scale", channel, mask)
            d_unit = scaled - mean_pull - pixel.unit(channel, mask) * var_pull
            pixel.at("d_x", channel).store(d_unit * pixel.inverse, mask)

    for channel, _ in vectors_in(width, ragged=False):
        for name in ("d_scale", "d_shift"):
            (buffers[name] + channel).store(vector(0))
    for number in loop(pixels):
        one(_Pixel(buffers, number, width, ragged, long))
