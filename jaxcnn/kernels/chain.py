"""A convolution, and a block that follows it, with the values between them kept in the cache."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from jaxcnn.kernels import paired
from jaxcnn.kernels.block import WEIGHTS, Block
from jaxcnn.kernels.compiler import Buffers, Index, launch
from jaxcnn.kernels.conv import Convolution, cpu
from jaxcnn.kernels.conv.pointwise import Pointwise
from jaxcnn.kernels.conv.stencil import FEW_PIXELS, Stencil
from jaxcnn.kernels.paired import Arrays, Shapes
from jaxcnn.kernels.pool import Pool
from jaxcnn.kernels.pool.cpu import pool_box
from jaxcnn.kernels.stream.images import Box, Image, Ints, is_ragged
from jaxcnn.kernels.stream.sinks import Output, add_bias
from jaxcnn.kernels.stream.source import Source
from jaxcnn.kernels.window import is_fixed

_MOST_WEIGHTS, _MOST_CHANNELS = 140_000, 1024
_THEN = "then_"
#: Names that only the second block can have, and that need no prefix.
_SECONDS_OWN = "skip", "winners", "y", "d_y"


def can_follow(first: Block, second: Block, x: Any) -> bool:
    """Whether each box of the first's results is all that a box of the second's needs."""
    if not isinstance(first.operation, Convolution) or second.prologue.dropout:
        return False
    if isinstance(second.operation, Pool):
        conv = first.operation
        return second.operation.is_tiled and conv.window.taps > 1 and not conv.transposed
    if isinstance(second.operation, Convolution):
        pixels = math.prod(first.output_shape(x.shape)[:-1])
        repays_copying = is_fixed(pixels) and pixels > FEW_PIXELS
        return (
            repays_copying
            and x.dtype == jnp.float32
            and _both_fit(first.operation, second.operation)
        )
    return True


def _both_fit(first: Convolution, second: Convolution) -> bool:
    """Whether the second is pointwise, and one task can keep every weight of both in the cache."""
    window = second.window
    is_pointwise = (
        window.taps == 1
        and max(window.stride, default=1) == 1
        and not any(map(any, window.padding))
    )
    is_depthwise = first.groups == first.inputs == first.outputs
    is_simple = (
        (first.groups == 1 or is_depthwise)
        and second.groups == 1
        and not (first.transposed or second.transposed)
    )
    weights = math.prod(first.kernel_shape) + math.prod(second.kernel_shape)
    fits = weights <= _MOST_WEIGHTS and max(second.inputs, second.outputs) <= _MOST_CHANNELS
    return is_pointwise and is_simple and fits


def join_operands(first: Arrays, second: Arrays) -> Arrays:
    return first | {_joined(name): array for name, array in second.items() if name != "x"}


@dataclass(frozen=True)
class Chain:
    """Under differentiation it stays whole only if the second block is a bare pool or sum."""

    first: Block
    second: Block

    @property
    def differentiable(self) -> Collection[str]:
        return self.first.differentiable

    @property
    def has_own_gradient(self) -> bool:
        return not self.second.gradient_reads_x

    @property
    def hints(self) -> Collection[str]:
        return self.first.hints

    @property
    def treats_samples_apart(self) -> bool:
        return self.first.treats_samples_apart

    def apart(self, operands: Arrays) -> Arrays:
        middle = paired.call(self.first, _firsts(operands))["y"]
        return paired.call(self.second, _seconds(operands, middle))

    def plain(self, operands: Arrays) -> Arrays:
        middle, pool = self.first.plain(_firsts(operands))["y"], self.second.operation
        if isinstance(pool, Pool) and "winners" in operands:
            # Its derivative then has no need to convolve again.
            return {"y": pool.at_winners(middle, operands["winners"]).astype(middle.dtype)}
        return self.second.plain(_seconds(operands, middle))

    def plain_saved(self, operands: Arrays) -> Arrays:
        seconds = _seconds(operands, self.first.plain(_firsts(operands))["y"])
        return self.second.plain(seconds) | self.second.plain_saved(seconds)

    def shapes(self, x: Any, saving: bool) -> Shapes:
        return self.second.shapes(self.first.shapes(x, saving)["y"], saving)

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        shape = operands["x"].shape
        stencil = self._stencil(shape)

        def body(buffers: Buffers) -> None:
            source = self.first.source(_firsts(buffers), shape)
            sink = _Epilogue(self.second, buffers, stencil)
            cpu.gather(stencil, source, buffers["kernel"], sink)

        results = self.shapes(operands["x"], saving)
        return launch("conv_chain", body, operands, results)

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        pool = self.second.operation
        if isinstance(pool, Pool) and set(wanted) <= set(WEIGHTS):
            # As in a model's first layer, the gradient between the two has just one reader.
            gradients = self.first.weight_gradients(operands, pool)
            return {name: gradients[f"d_{name}"] for name in wanted}
        middle = self.first.shapes(operands["x"], saving=False)["y"]
        d_middle = self.second.backward(_seconds(operands, middle), ["x"])["x"]
        earlier = [name for name in wanted if name != "skip"]
        gradients = self.first.backward(_firsts(operands) | {"d_y": d_middle}, earlier)
        return gradients | ({"skip": operands["d_y"]} if "skip" in wanted else {})

    def _stencil(self, shape: Ints) -> Stencil:
        assert isinstance(self.first.operation, Convolution)
        then = self.second.operation
        stencil = Stencil.of(
            self.first.operation, shape[0], unit=then.size if isinstance(then, Pool) else (1,) * 4
        )
        return replace(stencil, then_targets=then.outputs if isinstance(then, Convolution) else 0)


class _Epilogue:
    """A sink that puts a convolution's sums through a block."""

    def __init__(self, block: Block, buffers: Buffers, stencil: Stencil) -> None:
        self.bias, self.operation = buffers.get("bias"), block.operation
        # The block's input is never in memory. Any pointer will do.
        self.buffers = _seconds(buffers, buffers["y"])
        channels = stencil.groups * stencil.targets
        self.source = Source(self.buffers, "x", stencil.target_size, channels, block.prologue)
        self.images = (
            [] if self.operation else [self.source.image, *filter(None, [self.source.skip])]
        )

    def begin(self, parts: int, size: Ints) -> None:
        if isinstance(conv := self.operation, Convolution):
            self.pointwise = Pointwise(size, self.buffers["kernel"], conv.inputs, conv.outputs)
            self.output = Output(self.buffers, self.source.size, conv.outputs)
            self.output.begin(parts, size)

    def write(self, values: Image, box: Box, part: Index, ragged: bool) -> None:
        if self.bias is not None:
            add_bias(values, self.bias + box.channel, box, ragged)
        if isinstance(self.operation, Pool):
            pool_box(self.operation, values, box, self.source, self.buffers, ragged)
        elif self.operation:
            self.source.load(values, box, ragged, instead=values)
            width = self.operation.outputs
            self.output.write(
                self.pointwise.of(values), box._replace(width=width), part, is_ragged(width)
            )
        else:
            self.source.load(box.within(self.source.image), box, ragged, instead=values)

    def finish(self) -> None:
        pass


def _joined(name: str) -> str:
    return name if name in _SECONDS_OWN else _THEN + name


def _firsts(named: dict[str, Any]) -> dict[str, Any]:
    return {
        n: value for n, value in named.items() if n not in _SECONDS_OWN and not n.startswith(_THEN)
    }


def _seconds(named: dict[str, Any], x: Any) -> dict[str, Any]:
    own = {n: value for n, value in named.items() if n in _SECONDS_OWN or n.startswith(_THEN)}
    return {"x": x} | {name.removeprefix(_THEN): value for name, value in own.items()}
