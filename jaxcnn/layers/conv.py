"""Convolutions in one, two and three dimensions."""

from collections.abc import Callable
from dataclasses import replace

import jax
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.deferred import finish
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import (
    Geometry,
    Padding,
    Size,
    as_size,
    per_axis,
    require_fit,
    spatial_size,
)
from jaxcnn.core.layer import Layer, Params, Sketch, factory
from jaxcnn.core.settings import require_choice, require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.conv import Convolution
from jaxcnn.kernels.window import Window
from jaxcnn.layers.base import (
    Initializer,
    Shape,
    Weight,
    bias_weight,
    he_uniform,
    weighted,
    zeros,
)
from jaxcnn.layers.fusion import fusing, pending
from jaxcnn.layers.padding import PADDING_MODES, pad_positions


@factory
def conv(
    features: int,
    kernel_size: Size,
    *,
    stride: Size = 1,
    padding: Padding = "same",
    dilation: Size = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    use_bias: bool = True,
    kernel_init: Initializer = he_uniform,
    bias_init: Initializer = zeros,
) -> Layer:
    """Slide `features` filters over channels-last input.

    An integer `kernel_size` means 2-D; `(5,)` is 1-D and `(3, 3, 3)` is 3-D. `padding` is `"same"`,
    `"valid"`, an integer, one `(low, high)` pair per axis or, in 1-D, `"causal"`. `padding_mode` is
    `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.

    Params: `kernel (*kernel_size, in / groups, features)` and `bias`.

    Example:
        >>> jc.summary(jc.conv(16, 3, stride=2), (1, 28, 28, 1)).output.shape
        (1, 14, 14, 16)
    """
    _require_whole_groups(features, groups)
    geometry = Geometry.of(
        as_size("kernel_size", kernel_size), stride, dilation, padding, causal=True
    )
    op = ops.Conv(geometry, groups, padding_mode, use_bias)
    return _convolution(op, features, _sliding(op), kernel_init, bias_init)


@factory
def depthwise_conv(
    kernel_size: Size,
    *,
    multiplier: int = 1,
    stride: Size = 1,
    padding: Padding = "same",
    dilation: Size = 1,
    padding_mode: str = "zeros",
    use_bias: bool = True,
    kernel_init: Initializer = he_uniform,
    bias_init: Initializer = zeros,
) -> Layer:
    """Filter each channel on its own, `multiplier` times. The other settings are as in `conv`.

    Params: `kernel (*kernel_size, 1, in * multiplier)` and `bias`.

    Example:
        >>> jc.summary(jc.depthwise_conv(3), (1, 8, 8, 16)).total_params
        160
    """
    require_int("multiplier", multiplier)
    geometry = Geometry.of(
        as_size("kernel_size", kernel_size), stride, dilation, padding, causal=True
    )
    op = ops.Conv(geometry, None, padding_mode, use_bias)
    return _convolution(op, multiplier, _sliding(op), kernel_init, bias_init)


@factory
def conv_transpose(
    features: int,
    kernel_size: Size,
    *,
    stride: Size = 1,
    padding: Padding = "same",
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    use_bias: bool = True,
    kernel_init: Initializer = he_uniform,
    bias_init: Initializer = zeros,
) -> Layer:
    """The adjoint of a `conv` with these settings and the kernel's last two axes swapped.

    With `"same"` padding each axis grows by its stride. Otherwise a length `n` becomes
    `(n - 1) * stride + span - padding`, as in PyTorch. `output_padding` adds to the high end.

    Params: `kernel (*kernel_size, in / groups, features)` and `bias`.

    Example:
        >>> jc.summary(jc.conv_transpose(8, 3, stride=2), (1, 7, 7, 16)).output.shape
        (1, 14, 14, 8)
    """
    _require_whole_groups(features, groups)
    geometry = Geometry.of(as_size("kernel_size", kernel_size), stride, dilation, padding)
    extra = per_axis("output_padding", output_padding, len(geometry.size), least=0)
    axes = zip(extra, geometry.stride, geometry.dilation, strict=True)
    if any(more >= max(stride, dilation) for more, stride, dilation in axes):
        raise LayerError(f"output_padding must be less than the stride, but got {output_padding}.")

    def place(x: Array) -> tuple[Array, Window]:
        lengths = x.shape[1:-1]
        if geometry.padding is None:
            size = tuple(n * s for n, s in zip(lengths, geometry.stride, strict=True))
        else:
            axes = zip(lengths, geometry.stride, geometry.span, geometry.padding, strict=True)
            size = tuple((n - 1) * s + span - sum(pair) for n, s, span, pair in axes)
        grown = tuple(n + more for n, more in zip(size, extra, strict=True))
        if any(length < 1 for length in grown):
            raise LayerError(f"would leave nothing of input {x.shape}. Use less padding.")
        return x, replace(geometry.on(size), input_size=grown).covering(lengths)

    op = ops.ConvTranspose(geometry, extra, groups, use_bias)
    return _convolution(op, features, place, kernel_init, bias_init)


#: Gives the window on an input, and that input with any padding that is not zeros.
Place = Callable[[Array], tuple[Array, Window]]


def _require_whole_groups(features: int, groups: int) -> None:
    if require_int("features", features) % require_int("groups", groups):
        raise LayerError(f"features ({features}) must be a multiple of groups ({groups}).")


def _sliding(op: ops.Conv) -> Place:
    require_choice("padding_mode", op.padding_mode, PADDING_MODES)

    def place(x: Array) -> tuple[Array, Window]:
        window = require_fit(op.window.on(x.shape[1:-1]))
        if op.padding_mode != "zeros":
            x = pad_positions(finish(x), window.padding, op.padding_mode)
            window = replace(window, input_size=x.shape[1:-1], padding=((0, 0),) * window.rank)
        return x, window

    return place


def _convolution(
    op: ops.Conv | ops.ConvTranspose,
    outputs: int,
    place: Place,
    kernel_init: Initializer,
    bias_init: Initializer,
) -> Layer:
    """`outputs` counts the filters: in all or, with a group for each channel, in each group."""
    groups = op.groups

    def weights(shape: Sketch) -> dict[str, Weight]:
        inputs = shape[-1]
        per_group: int | None
        if groups is None:
            per_group, features = 1, None if inputs is None else inputs * outputs
        else:
            per_group, features = None if inputs is None else inputs // groups, outputs
        kernel = Weight((*op.window.size, per_group, features), kernel_init)
        return {"kernel": kernel, **bias_weight(features, op.use_bias, bias_init)}

    def check(shape: Shape) -> None:
        spatial_size(shape, len(op.window.size))
        if groups is not None and shape[-1] % groups:
            raise LayerError(f"cannot split {shape[-1]} input channels into {groups} groups.")

    def forward(params: Params, x: Array) -> PyTree:
        x, window = place(x)
        inputs, features = x.shape[-1], params["kernel"].shape[-1]
        transposed = isinstance(op, ops.ConvTranspose)
        precision = jax.config.jax_default_matmul_precision
        convolution = Convolution(window, inputs, features, groups or inputs, transposed, precision)
        return pending(x).window(convolution, **params)

    return fusing(weighted(weights, forward, op=op, check=check))
