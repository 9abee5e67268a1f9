"""What every convolution algorithm is asked to do."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

from jax import Array

from jaxcnn.kernels.window import Window


class Direction(enum.Enum):
    """Which of the input `x`, the kernel `w` and the output `y` is computed from the other two."""

    OUTPUT = "(x, w) -> y"
    INPUT = "(y, w) -> x"
    KERNEL = "(x, y) -> w"

    @property
    def operands(self) -> tuple["Direction", "Direction"]:
        """The other two, in the order in which they are given."""
        order = Direction.INPUT, Direction.OUTPUT, Direction.KERNEL
        first, second = (other for other in order if other is not self)
        return first, second


@dataclass(frozen=True)
class Convolution:
    """A convolution of `(N, *input_size, inputs)` with `(*size, inputs / groups, outputs)`."""

    window: Window
    inputs: int
    outputs: int
    groups: int = 1
    #: Whether samples may be on several devices, where a loop over them would gather them all.
    sharded: bool = False

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (*self.window.size, self.inputs // self.groups, self.outputs)

    @property
    def multiplications(self) -> int:
        """For one sample, by the direct method."""
        return math.prod(self.window.output_size) * math.prod(self.kernel_shape)

    def result_shape(self, direction: Direction, batch: int) -> tuple[int, ...]:
        if direction is Direction.OUTPUT:
            return (batch, *self.window.output_size, self.outputs)
        if direction is Direction.INPUT:
            return (batch, *self.window.input_size, self.inputs)
        return self.kernel_shape


Algorithm = Callable[[Array, Array, Convolution], Array]
Solver = Callable[[Array, Array, Direction, Convolution], Array]
