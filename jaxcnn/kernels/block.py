"""A run of layers as one pass over memory: a prologue, then a convolution, a pool or nothing."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxcnn.kernels.compiler import Buffers, launch
from jaxcnn.kernels.conv import Convolution, convolve, cpu
from jaxcnn.kernels.conv.stencil import Stencil
from jaxcnn.kernels.conv.weights import for_input_gradient
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.paired import Arrays, Shapes
from jaxcnn.kernels.pool import Pool, PoolGradient
from jaxcnn.kernels.pool import cpu as pooling
from jaxcnn.kernels.stream.images import Image, Ints, four_axes, is_ragged
from jaxcnn.kernels.stream.prologue import Prologue, plain_moments
from jaxcnn.kernels.stream.sinks import InputGradient, Output, measure
from jaxcnn.kernels.stream.source import Source

_PROLOGUES = "x", "skip", "scale", "shift", "slopes"
WEIGHTS = "kernel", "bias"


@dataclass(frozen=True)
class Block:
    """Its operands are `x`, the prologue's, and a convolution's `kernel` and optional `bias`."""

    prologue: Prologue
    operation: Convolution | Pool | None = None
    #: Whether it also gives `y_mean` and `y_var`, each channel's moments. It needs a convolution.
    measures: bool = False

    @property
    def differentiable(self) -> Collection[str]:
        return *_PROLOGUES, *WEIGHTS

    @property
    def hints(self) -> Collection[str]:
        return ("mean", "var") if self.prologue.norm == "batch" else ()

    @property
    def treats_samples_apart(self) -> bool:
        return not (self.measures or self.prologue.dropout or self.prologue.norm == "batch")

    @property
    def gradient_reads_x(self) -> bool:
        is_linear = self.prologue in (Prologue(), Prologue(skip=True))
        return isinstance(self.operation, Convolution) or not is_linear

    def plain(self, operands: Arrays) -> Arrays:
        dtype, y = operands["x"].dtype, self.prologue.plain(operands)
        if isinstance(self.operation, Convolution):
            y = widen(convolve(y.astype(dtype), operands["kernel"].astype(dtype), self.operation))
            if "bias" in operands:
                y += lax.broadcast_to_rank(operands["bias"], y.ndim)
        elif self.operation:
            y = self.operation.plain(y)
        results = {"y": y.astype(dtype)}
        if self.measures:
            results["y_mean"], results["y_var"] = plain_moments(widen(results["y"]))
        return results

    def shapes(self, x: Any, saving: bool) -> Shapes:
        y = jax.ShapeDtypeStruct(self.output_shape(x.shape), x.dtype)
        shapes = {"y": y, **(_moment_shapes(y) if self.measures else {})}
        if saving and isinstance(self.operation, Pool) and self.operation.reduction == "max":
            shapes["winners"] = jax.ShapeDtypeStruct(y.shape, self.operation.label_dtype)
        return shapes

    def plain_saved(self, operands: Arrays) -> Arrays:
        if not (isinstance(self.operation, Pool) and self.operation.reduction == "max"):
            return {}
        return {"winners": self.operation.plain_winners(self.prologue.plain(operands))}

    def output_shape(self, shape: Ints) -> Ints:
        if isinstance(self.operation, Convolution):
            return (shape[0], *self.operation.output_size, self.operation.outputs)
        if self.operation:
            return (shape[0], *self.operation.window.output_size, shape[-1])
        return shape

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        shape, operation = operands["x"].shape, self.operation
        channels = self.output_shape(shape)[-1]

        def body(buffers: Buffers) -> None:
            source = self.source(buffers, shape)
            if isinstance(operation, Convolution):
                stencil = Stencil.of(operation, shape[0])
                output = Output(buffers, stencil.target_size, channels)
                cpu.gather(stencil, source, buffers["kernel"], output)
            elif operation:
                pooling.forward(operation, source, buffers)
            else:
                y = Image(buffers["y"], source.image.steps)
                for _, box in source.runs().tasks():
                    source.load(box.within(y), box, is_ragged(channels))

        return launch(self._name, body, operands, self.shapes(operands["x"], saving))

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        gradients: Arrays = {}
        if any(name in WEIGHTS for name in wanted):
            gradients |= self.weight_gradients(operands)
        if any(name not in WEIGHTS for name in wanted):
            gradients |= self._input_gradients(operands)
        return {name: gradients[f"d_{name}"] for name in wanted}

    def weight_gradients(self, operands: Arrays, pool: Pool | None = None) -> Arrays:
        """With a tiled `pool`, `d_y` and any `winners` are those of that pool of `y`."""
        assert isinstance(self.operation, Convolution)
        shape = operands["x"].shape
        stencil = Stencil.of(self.operation, shape[0], unit=pool.size if pool else (1,) * 4)
        size, channels = stencil.target_size, self.operation.outputs

        def body(buffers: Buffers) -> None:
            gradient = (
                PoolGradient(pool, buffers, size, channels)
                if pool
                else Source(buffers, "d_y", size, channels)
            )
            cpu.correlate(stencil, self.source(buffers, shape), gradient, buffers)

        results = {f"d_{name}": operands[name] for name in WEIGHTS if name in operands}
        read = {name: array for name, array in operands.items() if name not in WEIGHTS}
        return launch("conv_kernel_gradient", body, read, results)

    def _input_gradients(self, operands: Arrays) -> Arrays:
        shape, operation = operands["x"].shape, self.operation
        if self == Block(Prologue(skip=True)):
            return dict.fromkeys(("d_x", "d_skip"), operands["d_y"])
        if isinstance(operation, Convolution):
            stencil = Stencil.of(operation, shape[0], backward=True)
            operands = operands | {"kernel": for_input_gradient(operands["kernel"], stencil)}

        def body(buffers: Buffers) -> None:
            source = self.source(buffers, shape)
            sink = InputGradient(buffers, source)
            if isinstance(operation, Convolution):
                gradient = Source(buffers, "d_y", stencil.source_size, operation.outputs)
                cpu.gather(stencil, gradient, buffers["kernel"], sink)
            elif operation:
                pooling.backward(operation, source, sink, buffers)
            else:
                runs, d_y = source.runs(), Image(buffers["d_y"], source.image.steps)
                sink.drain(
                    runs.count, lambda: ((box.within(d_y), box, run) for run, box in runs.tasks())
                )

        names = (name for name in _PROLOGUES if name in operands)
        results = {f"d_{name}": operands[name] for name in names}
        if self.prologue == Prologue():
            # XLA need not keep it until now.
            operands = operands | {"x": operands["d_y"]}
        return launch(f"{self._name}_gradient", body, operands, results)

    def source(self, buffers: Buffers, shape: Ints) -> Source:
        size: Ints = (1, 1, 1, math.prod(shape[:-1]))
        if isinstance(self.operation, Convolution):
            size = Stencil.of(self.operation, shape[0]).source_size
        elif self.operation:
            size = four_axes(shape[:-1])
        return Source(buffers, "x", size, shape[-1], self.prologue)

    @property
    def _name(self) -> str:
        """What a profile calls the kernel."""
        if isinstance(self.operation, Pool):
            return f"{self.operation.reduction}_pool"
        return "conv" if self.operation else "elementwise"


@dataclass(frozen=True)
class Measure:
    """Gives the moments of `x` as `y_mean` and `y_var`."""

    group_size: int = 1
    differentiable = hints = ()
    treats_samples_apart = False

    def plain(self, operands: Arrays) -> Arrays:
        mean, var = plain_moments(widen(operands["x"]), self.group_size)
        return {"y_mean": mean, "y_var": var}

    def plain_saved(self, operands: Arrays) -> Arrays:
        return {}

    def shapes(self, x: Any, saving: bool) -> Shapes:
        return _moment_shapes(x)

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        *size, channels = operands["x"].shape

        def body(buffers: Buffers) -> None:
            measure(buffers, math.prod(size), channels, self.group_size)

        return launch("moments", body, operands, _moment_shapes(operands["x"]))

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        raise AssertionError("Moments have only plain derivatives.")


def _moment_shapes(x: Any) -> Shapes:
    return dict.fromkeys(("y_mean", "y_var"), jax.ShapeDtypeStruct(x.shape[-1:], jnp.float32))
