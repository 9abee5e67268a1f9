"""From the window settings that users write to a `Window` on an input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxcnn.core.errors import LayerError
from jaxcnn.core.settings import require_choice, require_int
from jaxcnn.kernels.window import Ints, Pairs, Window

Size = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]

_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def as_size(name: str, value: Any) -> Ints:
    """A size that sets the rank: an integer means 2-D."""
    rank = len(value) if isinstance(value, tuple | list) else 2
    if rank not in _AXES:
        raise LayerError(f"{name} must have 1, 2 or 3 axes, but got {value!r}.")
    return per_axis(name, value, rank)


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> Ints:
    values = value if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        raise LayerError(f"{name} needs one value for each of {rank} axes, but got {value!r}.")
    return tuple(require_int(name, n, least) for n in values)


def as_pairs(padding: Any, rank: int) -> Pairs:
    """An integer, or one integer or `(low, high)` pair per axis, as pairs."""
    entries = padding if isinstance(padding, tuple | list) else (padding,) * rank
    if len(entries) != rank:
        raise LayerError(
            f"padding needs one (low, high) pair for each of {rank} axes, such as "
            f"{((1, 2),) * rank}, but got {padding!r}."
        )
    return tuple((low, high) for low, high in (per_axis("padding", e, 2, 0) for e in entries))


def spatial_size(shape: Ints, rank: int) -> Ints:
    """The spatial axes of a batch, which must have `rank` of them."""
    if len(shape) != rank + 2:
        fix = "A size such as 3 means 2-D; (3,) is 1-D and (3, 3, 3) is 3-D."
        if len(shape) == rank + 1:
            fix = f"Add the missing axis: x[..., None] for channels, x[None] for a batch. {fix}"
        raise LayerError(f"needs input (batch, {_AXES[rank]}, channels), but got {shape}. {fix}")
    return shape[1:-1]


@dataclass(frozen=True)
class Geometry:
    """Checked window settings, ready to be placed on an input of any size."""

    size: Ints
    stride: Ints
    dilation: Ints
    #: `None` means "same", which depends on the input.
    padding: Pairs | None

    @classmethod
    def of(
        cls, size: Ints, stride: Any, dilation: Any, padding: Any, *, causal: bool = False
    ) -> "Geometry":
        """Check the settings; `causal` says whether the layer allows that padding."""
        rank = len(size)
        strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        if not isinstance(padding, str):
            return cls(size, strides, dilations, as_pairs(padding, rank))
        named: dict[str, Pairs | None] = {"same": None, "valid": ((0, 0),) * rank}
        if causal and rank == 1:
            named["causal"] = (((size[0] - 1) * dilations[0], 0),)
        require_choice("padding", padding, named)
        return cls(size, strides, dilations, named[padding])

    @property
    def span(self) -> Ints:
        return Window((), self.size, self.stride, self.dilation, ()).span

    def on(self, input_size: Ints) -> Window:
        """The window on an input of `input_size`, whether or not it fits."""
        padding = self.padding
        if padding is None:
            totals = map(_same_padding, input_size, self.span, self.stride)
            padding = tuple((total // 2, total - total // 2) for total in totals)
        return Window(input_size, self.size, self.stride, self.dilation, padding)


def _same_padding(length: int, span: int, stride: int) -> int:
    """Both sides' padding together. An export's free `length` stays as simple as it can."""
    if span == 1:
        return 0
    total = (ceil_div(length, stride) - 1) * stride + span - length
    return total if span >= stride else jax.core.max_dim(0, total)


def require_fit(window: Window) -> Window:
    if any(length < 1 for length in window.output_size + window.input_size):
        raise LayerError(
            f"has a window of {window.span}, larger than its input of {window.input_size} with "
            f"padding {window.padding}. Use larger images, fewer pools or strides, or more padding."
        )
    return window
