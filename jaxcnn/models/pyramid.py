"""The feature pyramid network (Lin et al., 2017)."""

from collections.abc import Sequence

from jax import Array

from jaxcnn.core.combinators import serial
from jaxcnn.core.layer import Layer
from jaxcnn.core.module import Children, module
from jaxcnn.layers.base import lecun_uniform
from jaxcnn.layers.conv import conv
from jaxcnn.layers.resizing import resized
from jaxcnn.models.backbone import backbone, feature_paths, require_fine_to_coarse


def feature_pyramid(
    encoder: Layer, paths: Sequence[str] | None = None, *, width: int = 256
) -> Layer:
    """A tuple of maps of `width` channels, one for each of `encoder`'s `paths`, fine to coarse.

    Each also draws on all the coarser ones. `paths` defaults to the last four `feature_paths`.

    Example:
        >>> pyramid = jc.models.feature_pyramid(jc.models.resnet(depths=(1, 1)), width=8)
        >>> [level.shape for level in jc.summary(pyramid, (1, 50, 50, 3)).output]
        [(1, 25, 25, 8), (1, 13, 13, 8), (1, 7, 7, 8)]
    """
    trunk, levels = backbone(encoder, feature_paths(encoder)[-4:] if paths is None else paths)
    count = len(levels.children)
    pyramid = module(
        top_down,
        lateral=[conv(width, 1, kernel_init=lecun_uniform)] * count,
        smooth=[conv(width, 3, kernel_init=lecun_uniform)] * count,
    )
    return serial(encoder=trunk, levels=levels, pyramid=pyramid)


def top_down(m: Children, maps: Sequence[Array]) -> tuple[Array, ...]:
    require_fine_to_coarse(maps)
    sums = [lateral(one) for lateral, one in zip(m.lateral, maps, strict=True)]
    for level in reversed(range(len(sums) - 1)):
        sums[level] += resized(sums[level + 1], sums[level].shape[1:-1], "nearest")
    return tuple(smooth(one) for smooth, one in zip(m.smooth, sums, strict=True))
