"""The elementwise work that a kernel does on its input as it loads it.

It is `dropout(activation(norm(x) + skip))`, with any part left out. The result is never stored:
the backward pass works it out from `x` again.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.kernels.activations import ACTIVATIONS
from jaxcnn.kernels.compiler import Index, Mask, Pointer, Vector, counting_from, where
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.masks import is_kept, mask_from_seed


class Settings(NamedTuple):
    """What a prologue reads besides the pixels. Those that it has no use for are `None`."""

    #: For each channel, `norm(x) = (x - mean) * gain + shift`.
    mean: Pointer | None = None
    gain: Pointer | None = None
    shift: Pointer | None = None
    #: The activation's parameter: one for each channel, or one for all.
    slopes: Pointer | None = None
    parameter: Pointer | None = None
    #: Dropout's seed, its factor for what it keeps, and the start of `x` to count positions from.
    seed: Pointer | None = None
    boost: Pointer | None = None
    start: Pointer | None = None

    def from_channel(self, channel: Index | int) -> "Settings":
        rows = {name: getattr(self, name) for name in ("mean", "gain", "shift", "slopes")}
        return self._replace(
            **{name: row + channel for name, row in rows.items() if row is not None}
        )


@dataclass(frozen=True)
class Prologue:
    """Its operands, besides `x`, are named here for each part."""

    #: `scale`, `shift`, `epsilon`, `mean` and `var`. For a `"batch"` norm the last two must be the
    #: moments of `x`, and derivatives pass through them.
    norm: Literal["batch", "given"] | None = None
    #: How many neighbouring channels share their moments.
    group_size: int = 1
    #: `skip`.
    skip: bool = False
    #: `parameter`, if the activation has one. For `"prelu"` it is `slopes`, which are learned.
    activation: str | None = None
    #: `seed` and `boost`.
    dropout: bool = False

    @property
    def is_per_channel(self) -> bool:
        """Whether it must know which channel a value is in."""
        return bool(self.norm) or self.activation == "prelu"

    def plain(self, operands: Mapping[str, Array]) -> Array:
        """The result, in at least float32."""
        x = widen(operands["x"])
        if self.norm:
            mean, var = operands["mean"], operands["var"]
            if self.norm == "batch":
                mean, var = plain_moments(x, self.group_size)
            gain = operands["scale"] * lax.rsqrt(var + operands["epsilon"])
            mean, gain, shift = (
                lax.broadcast_to_rank(row, x.ndim) for row in (mean, gain, operands["shift"])
            )
            x = (x - mean) * gain + shift
        if self.skip:
            x += widen(operands["skip"])
        if self.activation:
            parameter = operands.get("parameter")
            if self.activation == "prelu":
                parameter = lax.broadcast_to_rank(operands["slopes"], x.ndim)
            x = ACTIVATIONS[self.activation].plain(x, parameter)
        if self.dropout:
            x = jnp.where(mask_from_seed(operands["seed"], x.shape), x * operands["boost"], 0)
        return x


def plain_moments(x: Array, group_size: int = 1) -> tuple[Array, Array]:
    """Each channel's mean and variance. A large mean costs the variance no precision."""

    def average(values: Array) -> Array:
        means = values.mean(tuple(range(x.ndim - 1)))
        return means.reshape(-1, group_size).mean(-1).repeat(group_size)

    mean = average(x)
    return mean, average(jnp.square(x - lax.broadcast_to_rank(mean, x.ndim)))


class Formula:
    """A prologue on one vector of channels. It keeps their settings for any number of pixels."""

    def __init__(
        self, prologue: Prologue, settings: Settings, channel: Index, mask: Mask | None
    ) -> None:
        self.prologue, self.mask, self._start = prologue, mask, settings.start
        if settings.mean is not None and settings.gain is not None and settings.shift is not None:
            rows = settings.mean, settings.gain, settings.shift
            self.mean, self.gain, self.shift = ((row + channel).load(mask) for row in rows)
        self.parameter = None if settings.parameter is None else settings.parameter.broadcast()
        if settings.slopes is not None:
            self.parameter = (settings.slopes + channel).load(mask)
        if settings.seed is not None and settings.boost is not None:
            words = settings.seed.viewed_as("float32")
            self.seed = [(words + number).broadcast().bits() for number in range(3)]
            self.boost = settings.boost.broadcast()

    def forward(self, x: Pointer, skip: Pointer | None = None) -> Vector:
        y = self._before_activation(x, skip)
        if self.prologue.activation:
            y = ACTIVATIONS[self.prologue.activation].forward(y, self.parameter)
        return self._dropped(y, x)

    def backward(self, gradient: Vector, x: Pointer, skip: Pointer | None) -> Vector:
        """From the gradient of the result to that of the norm's output, which is `skip`'s too."""
        gradient = self._dropped(gradient, x)
        if not self.prologue.activation:
            return gradient
        before = self._before_activation(x, skip)
        return ACTIVATIONS[self.prologue.activation].backward(gradient, before, self.parameter)

    def slope_gradient(self, gradient: Vector, x: Pointer, skip: Pointer | None) -> Vector:
        before = self._before_activation(x, skip)
        return where(before < 0, self._dropped(gradient, x) * before, 0)

    def centred(self, x: Pointer) -> Vector:
        return x.load(self.mask) - self.mean

    def _before_activation(self, x: Pointer, skip: Pointer | None) -> Vector:
        y = self.centred(x) * self.gain + self.shift if self.prologue.norm else x.load(self.mask)
        return y if skip is None else y + skip.load(self.mask)

    def _dropped(self, values: Vector, x: Pointer) -> Vector:
        if self._start is None:
            return values
        position = (x.address() - self._start.address()) // jnp.dtype(x.dtype).itemsize
        return where(is_kept(counting_from(position), *self.seed), values * self.boost, 0)
