"""VGG (Simonyan and Zisserman, 2014)."""

from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.combinators import serial
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.mode import Mode
from jaxcnn.layers.activations import relu
from jaxcnn.layers.base import plain
from jaxcnn.layers.conv import conv
from jaxcnn.layers.dense import dense
from jaxcnn.layers.dropout import dropout
from jaxcnn.layers.norm import batch_norm
from jaxcnn.layers.patches import patches
from jaxcnn.layers.pool import adaptive_avg_pool, global_avg_pool, max_pool
from jaxcnn.layers.shaping import flatten
from jaxcnn.models.blocks import checked_depths, classifier, numbered


def vgg(
    classes: int = 1000,
    *,
    depths: Sequence[int],
    width: int = 64,
    norm: bool = False,
    rate: ArrayLike = 0.5,
    sliding: bool = False,
) -> Layer:
    """Stages of `depths` 3×3 convolutions, from `width` channels to 8 times as many.

    The dense layers take 7×7 maps, which is what 224 pixels give. Larger maps are pooled to that
    size, as in torchvision. With `sliding`, as in timm, the dense layers see each 7×7 window, and
    their outputs are averaged.
    """

    def stage(index: int, depth: int) -> Layer:
        convolution = conv(width * min(2**index, 8), 3)
        unit = [convolution, batch_norm(), relu()] if norm else [convolution, relu()]
        return serial(*unit * depth, max_pool(2))

    depths = checked_depths(depths)
    stages = numbered("stage", (stage(index, depth) for index, depth in enumerate(depths)))
    hidden = [dense(64 * width), relu(), dropout(rate)]
    if sliding:
        neck = serial(enlarge(7), patches(7), *hidden * 2, global_avg_pool())
    else:
        neck = serial(adaptive_avg_pool(7), flatten(), *hidden * 2)
    return classifier(serial(**stages, neck=neck), classes)


@factory
def enlarge(size: int) -> Layer:
    """Stretch each side that is shorter than `size` to that, as an adaptive pool does."""

    def stretch(x: Array, mode: Mode) -> Array:
        if all(side >= size for side in x.shape[1:-1]):
            return x
        sides = tuple(max(size, side) for side in x.shape[1:-1])
        return adaptive_avg_pool(sides).apply({}, {}, x, mode)[0]

    return plain(stretch)


def vgg11(
    classes: int = 1000,
    *,
    width: int = 64,
    norm: bool = False,
    rate: ArrayLike = 0.5,
    sliding: bool = False,
) -> Layer:
    """VGG-11, with 133 million parameters. `norm` adds batch norm; see `vgg` for the rest."""
    return vgg(classes, depths=(1, 1, 2, 2, 2), width=width, norm=norm, rate=rate, sliding=sliding)


def vgg13(
    classes: int = 1000,
    *,
    width: int = 64,
    norm: bool = False,
    rate: ArrayLike = 0.5,
    sliding: bool = False,
) -> Layer:
    """VGG-13, with 133 million parameters. `norm` adds batch norm; see `vgg` for the rest."""
    return vgg(classes, depths=(2, 2, 2, 2, 2), width=width, norm=norm, rate=rate, sliding=sliding)


def vgg16(
    classes: int = 1000,
    *,
    width: int = 64,
    norm: bool = False,
    rate: ArrayLike = 0.5,
    sliding: bool = False,
) -> Layer:
    """VGG-16, with 138 million parameters. `norm` adds batch norm; see `vgg` for the rest."""
    return vgg(classes, depths=(2, 2, 3, 3, 3), width=width, norm=norm, rate=rate, sliding=sliding)


def vgg19(
    classes: int = 1000,
    *,
    width: int = 64,
    norm: bool = False,
    rate: ArrayLike = 0.5,
    sliding: bool = False,
) -> Layer:
    """VGG-19, with 144 million parameters. `norm` adds batch norm; see `vgg` for the rest."""
    return vgg(classes, depths=(2, 2, 4, 4, 4), width=width, norm=norm, rate=rate, sliding=sliding)
