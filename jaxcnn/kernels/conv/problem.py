"""What a convolution is asked to do."""

import enum
import math
from dataclasses import dataclass

from jaxcnn.kernels.window import Ints, Window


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
    #: A transposed convolution leads from the window's output to its input.
    transposed: bool = False
    #: JAX's default matmul precision, as it was when the convolution was traced.
    precision: str | None = None
    #: A dense layer has a window of one pixel, and its plain form is a matmul.
    is_dense: bool = False

    @classmethod
    def dense(cls, shape: Ints, outputs: int, precision: str | None) -> "Convolution":
        size = shape[1:-1]
        ones, padding = (1,) * len(size), ((0, 0),) * len(size)
        window = Window(size, ones, ones, ones, padding)
        return cls(window, shape[-1], outputs, precision=precision, is_dense=True)

    @property
    def input_size(self) -> Ints:
        return self.window.output_size if self.transposed else self.window.input_size

    @property
    def output_size(self) -> Ints:
        return self.window.input_size if self.transposed else self.window.output_size

    @property
    def kernel_shape(self) -> Ints:
        return (*self.window.size, self.inputs // self.groups, self.outputs)

    @property
    def multiplications(self) -> int:
        """For one sample, by the direct method."""
        return math.prod(self.window.output_size) * math.prod(self.kernel_shape)

    def result_shape(self, direction: Direction, batch: int) -> Ints:
        if direction is Direction.OUTPUT:
            return (batch, *self.output_size, self.outputs)
        if direction is Direction.INPUT:
            return (batch, *self.input_size, self.inputs)
        return self.kernel_shape
