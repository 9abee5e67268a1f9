"""What a layer does, as data: the value of its `op`.

Receptive fields, masks, checks before training, weight conversion and fusion all read it. A layer
with none is opaque, and what depends on it is left blank or refused.

`Pointwise`, `Elementwise`, `Windowed`, `Global`, `Augmentation` and `MovesPixels` each promise one
property, and suit your own layers. The others promise exactly the arithmetic and the weights of a
built-in layer, whose code may then run in the layer's place.

Example:
    >>> blur = jc.elementwise(lambda x: x, op=jc.ops.Windowed(jc.ops.window(5)))
    >>> jc.summary(jc.serial(blur, jc.conv(1, 3)), (1, 9, 9, 1)).rows[-1].receptive_field
    (7, 7)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.geometry import Geometry, Padding, Size, as_size

Merge = Literal["concat", "sum", "product", "dict"] | None


def window(
    size: Size, *, stride: Size = 1, padding: Padding = "same", dilation: Size = 1
) -> Geometry:
    """A sliding window, from settings as `jc.conv` takes them."""
    return Geometry.of(as_size("size", size), stride, dilation, padding, causal=True)


@dataclass(frozen=True)
class Op:
    """The base of every description."""


# Properties.


@dataclass(frozen=True)
class Pointwise(Op):
    """In eval mode, each position's output depends on that position alone. Channels may mix."""


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """In eval mode, each output value depends on the same input value alone."""


@dataclass(frozen=True)
class Windowed(Op):
    """Each position's output depends on one window of the input."""

    window: Geometry


@dataclass(frozen=True)
class Global(Op):
    """An output may depend on every position of its sample."""


@dataclass(frozen=True)
class Augmentation(Elementwise):
    """The identity in eval mode. In training it leaves each pixel in place, unless it says so."""


@dataclass(frozen=True)
class MovesPixels(Augmentation):
    """In training it copies or interpolates pixels, in the same way for any number of channels.

    Where they go depends on the key and the image's size, and not on its values.
    """

    #: Whether pixels can come from outside the image. They are zero.
    fills: bool = True
    #: For a layer that also changes colours: `moves(key, x)`, which is the movement alone.
    moves: Callable[[Array, Array], Array] | None = None


# Layers that hold others.


@dataclass(frozen=True)
class Serial(Op):
    """Its children, one after another."""


@dataclass(frozen=True)
class Residual(Op):
    """The child `body`, plus the child `shortcut` or else the input."""


@dataclass(frozen=True)
class Parallel(Op):
    """Every child on the same input, and their outputs merged."""

    merge: Merge


@dataclass(frozen=True)
class Branches(Op):
    """Every child on the same input, and their outputs given to a function that may do anything."""

    merge: Callable[..., Any]


@dataclass(frozen=True)
class Module(Op):
    """Its children, called by a function that may do anything between the calls."""

    forward: Callable[..., Any]


@dataclass(frozen=True)
class Features(Op):
    """The outputs of the wrapped layer's layers at `paths`, as a dict."""

    paths: tuple[str, ...]


@dataclass(frozen=True)
class Frozen(Op):
    """The wrapped layer in eval mode, with all its weights in state."""


@dataclass(frozen=True)
class Remat(Op):
    """The wrapped layer, recomputed in the backward pass."""


@dataclass(frozen=True)
class Shared(Op):
    """The wrapped layer on each input of a tuple."""


# Layers with a kernel.


@dataclass(frozen=True)
class Conv(Windowed):
    """A convolution. Params: `kernel`, and `bias` with `use_bias`."""

    #: `None` means one group for each input channel.
    groups: int | None = 1
    padding_mode: str = "zeros"
    use_bias: bool = True


@dataclass(frozen=True)
class ConvTranspose(Op):
    """The adjoint of a convolution with this window. Params: as for `Conv`."""

    window: Geometry
    output_padding: tuple[int, ...]
    groups: int = 1
    use_bias: bool = True


@dataclass(frozen=True)
class Dense(Op):
    """A matmul on the last axis, and an activation. Params: as for `Conv`."""

    #: `Identity()` if there is none, and `None` if it is opaque.
    activation: Op | None
    use_bias: bool = True


@dataclass(frozen=True)
class SpectralNorm(Op):
    """`layer`, its kernel divided by `v @ kernel.reshape(-1, features) @ u`. State: `u`, `v`."""

    layer: Conv | ConvTranspose | Dense


@dataclass(frozen=True)
class Embedding(Op):
    """For each integer, that row of the param `table`."""


@dataclass(frozen=True)
class Attention(Global):
    """Self-attention among all positions. Params: the dense layers `qkv` and `output`."""

    heads: int


@dataclass(frozen=True)
class SqueezeExcite(Global):
    """The input times a gate for each channel. Params: the dense layers `reduce` and `expand`."""

    #: What follows each of the two, as in `Dense`.
    activation: Op | None
    gate: Op | None


@dataclass(frozen=True)
class Recurrent(Global):
    """A scan over the time axis."""

    cell: Literal["rnn", "lstm", "gru"]
    reverse: bool = False


# Normalisation. Params: `scale`, and `bias` with `use_bias`.


@dataclass(frozen=True)
class BatchNorm(Elementwise):
    """Batch normalisation. State: `mean` and `var`."""

    epsilon: ArrayLike
    decay: ArrayLike
    use_bias: bool = True


@dataclass(frozen=True)
class LayerNorm(Pointwise):
    """Standardisation over the last axis."""

    epsilon: ArrayLike
    use_bias: bool = True


@dataclass(frozen=True)
class GroupNorm(Global):
    """Standardisation over a sample's positions and each group of channels."""

    epsilon: ArrayLike
    groups: int
    use_bias: bool = True


@dataclass(frozen=True)
class InstanceNorm(Global):
    """Standardisation over a sample's positions, for each channel. Params only with `affine`."""

    epsilon: ArrayLike
    affine: bool = False


@dataclass(frozen=True)
class Rescale(Elementwise):
    """`x * factor + offset`. No params."""

    factor: ArrayLike
    offset: ArrayLike = 0.0


@dataclass(frozen=True)
class Normalize(Elementwise):
    """`(x - mean) / std`, each one number or one for each channel. No params."""

    mean: ArrayLike | Sequence[float]
    std: ArrayLike | Sequence[float]


@dataclass(frozen=True)
class LayerScale(Elementwise):
    """A learned factor for each channel."""


# Activations and dropout.


@dataclass(frozen=True)
class Activation(Elementwise):
    """The built-in activation `name`, such as `"relu"`. `"gelu_tanh"` is the approximate GELU."""

    name: str
    #: The slope of `leaky_relu`, the alpha of `elu` or the threshold of `threshold_relu`.
    parameter: ArrayLike | None = None


@dataclass(frozen=True)
class Softmax(Pointwise):
    """Probabilities over the last axis, or their logarithms."""

    log: bool = False


@dataclass(frozen=True)
class Dropout(Elementwise):
    """In training, zeros at `rate` and the rest scaled up."""

    rate: ArrayLike
    #: What is dropped as a whole.
    unit: Literal["value", "channel", "sample"] = "value"


# Pooling and resizing.


@dataclass(frozen=True)
class MaxPool(Windowed):
    """Each window's maximum."""

    ceil_mode: bool = False


@dataclass(frozen=True)
class AvgPool(Windowed):
    """Each window's mean."""

    ceil_mode: bool = False
    count_padding: bool = False


@dataclass(frozen=True)
class AdaptiveAvgPool(Op):
    """Means of as many windows as `size` has positions."""

    size: tuple[int, ...]


@dataclass(frozen=True)
class GlobalPool(Global):
    """Each channel's mean or maximum over all positions."""

    reduction: Literal["mean", "max"]
    keep_axes: bool = False


@dataclass(frozen=True)
class Upsample(Op):
    """Each spatial axis enlarged by a whole factor."""

    factors: tuple[int, ...]
    method: str = "nearest"


@dataclass(frozen=True)
class Resize(Op):
    """In eval mode, the spatial axes resampled to `size`."""

    size: tuple[int, ...]
    method: str = "linear"
    antialias: bool = False


@dataclass(frozen=True)
class RandomResizedCrop(Resize):
    """In training, it resamples a random box of each image, as `MovesPixels(fills=False)` may."""


@dataclass(frozen=True)
class PixelShuffle(Op):
    """Each position's channels spread over a block of `factors` positions, in PyTorch's order."""

    factors: tuple[int, ...]


# Shapes and dtypes.


@dataclass(frozen=True)
class Identity(Elementwise):
    """The input."""


@dataclass(frozen=True)
class Cast(Elementwise):
    """The input in another dtype."""

    dtype: np.dtype


@dataclass(frozen=True)
class Pad(Op):
    """The input with a `(low, high)` margin on each spatial axis."""

    padding: tuple[tuple[int, int], ...]
    mode: str = "zeros"


@dataclass(frozen=True)
class Flatten(Global):
    """Each sample in one row."""


@dataclass(frozen=True)
class Reshape(Global):
    """Each sample in another shape."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Select(Op):
    """One entry of a tuple or dict of inputs."""

    index: int | str
