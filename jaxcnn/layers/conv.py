"""Convolutions in one, two and three dimensions."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, factory
from jaxcnn.core.settings import require_choice, require_int
from jaxcnn.kernels import conv as kernels
from jaxcnn.layers.base import (
    Initializer,
    Shape,
    Weight,
    add_bias,
    bias_weight,
    he_uniform,
    weighted,
    zeros,
)
from jaxcnn.layers.geometry import (
    Geometry,
    Padding,
    Size,
    as_size,
    per_axis,
    require_fit,
    spatial_size,
)

PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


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
    channels = _fixed_channels(features, groups)
    geometry = Geometry.of(
        as_size("kernel_size", kernel_size), stride, dilation, padding, causal=True
    )
    slide = _sliding(geometry, padding_mode)
    return _convolution(geometry, channels, slide, use_bias, kernel_init, bias_init)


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
    slide = _sliding(geometry, padding_mode)
    return _convolution(
        geometry,
        lambda inputs: (inputs * multiplier, inputs),
        slide,
        use_bias,
        kernel_init,
        bias_init,
    )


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
    channels = _fixed_channels(features, groups)
    geometry = Geometry.of(as_size("kernel_size", kernel_size), stride, dilation, padding)
    extra = per_axis("output_padding", output_padding, len(geometry.size), least=0)
    if any(
        n >= max(s, d) for n, s, d in zip(extra, geometry.stride, geometry.dilation, strict=True)
    ):
        raise LayerError(f"output_padding must be less than the stride, but got {output_padding}.")

    def spread(x: Array, kernel: Array, groups: int) -> Array:
        lengths = x.shape[1:-1]
        if geometry.padding is None:
            size = tuple(n * s for n, s in zip(lengths, geometry.stride, strict=True))
        else:
            axes = zip(lengths, geometry.stride, geometry.span, geometry.padding, strict=True)
            size = tuple((n - 1) * s + span - sum(pair) for n, s, span, pair in axes)
        grown = tuple(n + more for n, more in zip(size, extra, strict=True))
        if min(grown) < 1:
            raise LayerError(f"would leave nothing of input {x.shape}. Use less padding.")
        window = replace(geometry.on(size), input_size=grown).covering(lengths)
        swapped = kernel.reshape(*kernel.shape[:-1], groups, -1).swapaxes(-1, -3)
        return kernels.conv_transpose(x, swapped.reshape(*swapped.shape[:-2], -1), window, groups)

    return _convolution(geometry, channels, spread, use_bias, kernel_init, bias_init)


#: Gives `(features, groups)` from the number of input channels.
Channels = Callable[[int], tuple[int, int]]
Convolve = Callable[[Array, Array, int], Array]


def _fixed_channels(features: int, groups: int) -> Channels:
    if require_int("features", features) % require_int("groups", groups):
        raise LayerError(f"features ({features}) must be a multiple of groups ({groups}).")
    return lambda inputs: (features, groups)


def _sliding(geometry: Geometry, padding_mode: str) -> Convolve:
    require_choice("padding_mode", padding_mode, PADDING_MODES)

    def slide(x: Array, kernel: Array, groups: int) -> Array:
        window = require_fit(geometry.on(x.shape[1:-1]))
        if padding_mode != "zeros":
            x = jnp.pad(x, ((0, 0), *window.padding, (0, 0)), PADDING_MODES[padding_mode])
            window = replace(window, input_size=x.shape[1:-1], padding=((0, 0),) * window.rank)
        return kernels.conv(x, kernel, window, groups)

    return slide


def _convolution(
    geometry: Geometry,
    channels: Channels,
    convolve: Convolve,
    use_bias: bool,
    kernel_init: Initializer,
    bias_init: Initializer,
) -> Layer:
    def weights(shape: Shape) -> dict[str, Weight]:
        spatial_size(shape, len(geometry.size))
        features, groups = channels(shape[-1])
        if shape[-1] % groups:
            raise LayerError(f"cannot split {shape[-1]} input channels into {groups} groups.")
        kernel = Weight((*geometry.size, shape[-1] // groups, features), kernel_init)
        return {"kernel": kernel, **bias_weight(features, use_bias, bias_init)}

    def forward(params: Params, x: Array) -> Array:
        kernel = jnp.asarray(params["kernel"], x.dtype)
        return add_bias(params, convolve(x, kernel, channels(x.shape[-1])[1]))

    return weighted(weights, forward, (1, *geometry.size, channels(1)[1]))
