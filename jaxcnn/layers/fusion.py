"""Joins a run of layers into one pass over memory.

Each layer still checks its input, draws its key and updates its state in turn. It only leaves its
arithmetic pending. When a step comes that cannot join those before it, they run as one block.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.deferred import Deferred, finish
from jaxcnn.core.layer import Layer, amend
from jaxcnn.kernels import paired
from jaxcnn.kernels.block import Block, Measure
from jaxcnn.kernels.chain import Chain, can_follow, join_operands
from jaxcnn.kernels.conv import Convolution
from jaxcnn.kernels.dtypes import wide_dtype
from jaxcnn.kernels.layer_norm import LayerNorm
from jaxcnn.kernels.masks import mask_seed
from jaxcnn.kernels.pool import Pool
from jaxcnn.kernels.stream.prologue import Prologue

#: What may come later in the same block as each step.
FOLLOWERS: dict[str, set[str]] = {
    "batch_norm": {"sum", "activation", "dropout", "window"},
    "group_norm": {"sum", "activation"},
    "layer_norm": {"activation"},
    "sum": {"activation", "dropout"},
    "activation": {"dropout", "window"},
    "dropout": {"window"},
    "window": set(),
}


def fusing(layer: Layer) -> Layer:
    """Say that `layer` takes deferred values."""
    return amend(layer, fuses=True)


def pending(x: Array | Deferred) -> "Pending":
    return x if isinstance(x, Pending) else Pending(finish(x))


@dataclass(frozen=True, eq=False)
class Pending(Deferred):
    steps: tuple[str, ...] = ()
    block: Block = field(default_factory=lambda: Block(Prologue()))
    operands: Mapping[str, Array] = field(default_factory=dict)
    #: A convolution that has not run, whose result these steps start from. `array` is its input.
    after: "Pending | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.block.output_shape(self.after.shape if self.after else self.array.shape)

    def measured(self) -> tuple["Pending", Array, Array]:
        """This value and each channel's mean and variance. A convolution sums them as it stores."""
        if isinstance(self.block.operation, Convolution):
            found = paired.call(replace(self.block, measures=True), self._all_operands())
        else:
            y = self.finish()
            found = {"y": y, **paired.call(Measure(), {"x": y})}
        return Pending(found["y"]), found["y_mean"], found["y_var"]

    def batch_norm(self, own_moments: bool, **settings: ArrayLike) -> "Pending":
        """The settings are `mean`, `var`, `scale`, `shift` and `epsilon`."""
        return self._then("batch_norm", settings, norm="batch" if own_moments else "given")

    def group_norm(self, group_size: int, **settings: ArrayLike) -> "Pending":
        return self._then("group_norm", settings, norm="batch", group_size=group_size)

    def layer_norm(self, **settings: ArrayLike) -> "Pending":
        return self._then("layer_norm", settings)

    def plus(self, other: Array) -> Deferred:
        if other.dtype != self.dtype:
            return super().plus(other)
        return self._then("sum", {}, skip=True)._with(skip=other)

    def activation(self, name: str, parameter: ArrayLike | None) -> "Pending":
        settings = {} if parameter is None else {"parameter": parameter}
        return self._then("activation", settings, activation=name)

    def prelu(self, slopes: ArrayLike) -> "Pending":
        start = self._closed() if "layer_norm" in self.steps else self
        return start._then("activation", {"slopes": slopes}, activation="prelu")

    def dropout(self, key: Array, rate: ArrayLike, boost: Array) -> "Pending":
        return self._then("dropout", {"boost": boost}, dropout=True)._with(
            seed=mask_seed(key, rate)
        )

    def window(self, operation: Convolution | Pool, **weights: ArrayLike) -> "Pending":
        is_maximum = isinstance(operation, Pool) and operation.reduction == "max"
        ends_in_relu = (
            self.steps[-1:] == ("activation",) and self.block.prologue.activation == "relu"
        )
        if is_maximum and ends_in_relu and self._takes("window"):
            # The two commute, in value and gradient, and ReLU has less to do after the pool.
            prologue = replace(self.block.prologue, activation=None)
            before = replace(self, steps=self.steps[:-1], block=Block(prologue))
            return before.window(operation).activation("relu", None)
        joined = self._then("window", weights)
        return replace(joined, block=replace(joined.block, operation=operation))

    def finish(self) -> Array:
        if not self.steps:
            return self._start()
        if self.after and self._is_chain:
            operands = join_operands(self.after._all_operands(), dict(self.operands))
            return paired.call(Chain(self.after.block, self.block), operands)["y"]
        operands, prologue = self._all_operands(), self.block.prologue
        if "layer_norm" in self.steps:
            return paired.call(LayerNorm(prologue.activation), operands)["y"]
        if "group_norm" in self.steps:
            return self._norm_each_sample(operands)
        if not (self.block.operation or prologue.norm or (prologue.activation and self.ndim > 2)):
            # XLA can fuse this much with whatever is next to it.
            return self.block.plain(operands)["y"]
        return paired.call(self.block, operands)["y"]

    def _norm_each_sample(self, operands: dict[str, Array]) -> Array:
        """A group norm is the batch norm of each sample alone, with its moments in groups."""

        def one(pixels: dict[str, Array]) -> Array:
            found = paired.call(Measure(self.block.prologue.group_size), {"x": pixels["x"]})
            moments = {"mean": found["y_mean"], "var": found["y_var"]}
            return paired.call(self.block, operands | pixels | moments)["y"]

        return jax.vmap(one)({name: operands[name] for name in ("x", "skip") if name in operands})

    def _takes(self, step: str) -> bool:
        return all(step in FOLLOWERS[earlier] for earlier in self.steps)

    def _then(self, step: str, settings: Mapping[str, ArrayLike], **parts: Any) -> "Pending":
        start = self if self._takes(step) else self._closed()
        block = Block(replace(start.block.prologue, **parts))
        wide = {
            name: jnp.asarray(value, wide_dtype(self.dtype)) for name, value in settings.items()
        }
        return replace(start, steps=(*start.steps, step), block=block)._with(**wide)

    @property
    def _is_chain(self) -> bool:
        if self.after is None or "layer_norm" in self.steps or "group_norm" in self.steps:
            return False
        return can_follow(self.after.block, self.block, self.after.array)

    def _closed(self) -> "Pending":
        """This value with no steps pending. A convolution waits, in case it can run with them."""
        if self._is_chain or not isinstance(self.block.operation, Convolution):
            return Pending(self.finish())
        start = self._start()
        return Pending(start, after=replace(self, array=start, after=None))

    def _start(self) -> Array:
        return self.after.finish() if self.after else self.array

    def _with(self, **operands: Array) -> "Pending":
        return replace(self, operands={**self.operands, **operands})

    def _all_operands(self) -> dict[str, Array]:
        return {"x": self._start(), **self.operands}
