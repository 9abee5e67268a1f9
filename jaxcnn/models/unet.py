"""U-Net (Ronneberger et al., 2015), with padded convolutions and batch norm."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxcnn.core.combinators import parallel, serial
from jaxcnn.core.layer import Layer
from jaxcnn.core.module import Children, module
from jaxcnn.core.settings import require_int
from jaxcnn.layers.activations import relu
from jaxcnn.layers.conv import conv, conv_transpose
from jaxcnn.layers.pool import max_pool
from jaxcnn.layers.resizing import resized
from jaxcnn.layers.shaping import identity
from jaxcnn.models.backbone import backbone, feature_paths, require_fine_to_coarse
from jaxcnn.models.blocks import conv_norm_relu, conv_unit


def unet(classes: int = 2, *, width: int = 64, depth: int = 4) -> Layer:
    """Logits for every pixel. The image's sides must be multiples of `2 ** depth`."""

    def level(channels: int, below: int) -> Layer:
        twice = serial(*conv_norm_relu(channels, 3) * 2)
        if not below:
            return twice
        deeper = serial(
            down=max_pool(2),
            level=level(2 * channels, below - 1),
            up=conv_transpose(channels, 2, stride=2),
        )
        return serial(encode=twice, join=parallel(skip=identity(), deeper=deeper), decode=twice)

    return serial(body=level(width, require_int("depth", depth, 0)), head=conv(classes, 1))


def encoder_unet(
    encoder: Layer, classes: int = 2, *, paths: Sequence[str] | None = None, width: int = 16
) -> Layer:
    """Logits for every pixel of an image of any size, from the feature maps of a classifier.

    `paths` go from fine to coarse, and default to `feature_paths(encoder)`. The decoder has a block
    for each. The last has `width` channels, and each one before it twice as many.

    Example:
        >>> model = jc.models.encoder_unet(jc.models.resnet(depths=(1, 1)), classes=3)
        >>> list(model.children)
        ['encoder', 'levels', 'decoder', 'head']
        >>> jc.summary(model, (1, 37, 50, 3)).output.shape
        (1, 37, 50, 3)
    """

    def block(channels: int) -> Layer:
        return serial(join=conv_unit(channels, 3, relu()), refine=conv_unit(channels, 3, relu()))

    trunk, levels = backbone(encoder, feature_paths(encoder) if paths is None else paths)
    blocks = [block(width * 2**level) for level in reversed(range(len(levels.children)))]
    decoder = module(decode_levels, up=blocks)
    return module(segment, encoder=trunk, levels=levels, decoder=decoder, head=conv(classes, 1))


def segment(m: Children, image: Array) -> Array:
    maps = m.levels(m.encoder(image))
    return m.head(m.decoder((image, maps)))


def decode_levels(m: Children, inputs: tuple[Array, Sequence[Array]]) -> Array:
    image, maps = inputs
    require_fine_to_coarse(maps)
    *skips, y = maps
    *joins, last = m.up
    for join, skip in zip(joins, reversed(skips), strict=True):
        y = join(jnp.concatenate([resized(y, skip.shape[1:-1]), skip], -1))
    return last(resized(y, image.shape[1:-1]))
