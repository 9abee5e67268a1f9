"""DenseNet (Huang et al., 2017)."""

from collections.abc import Sequence

from jaxcnn.core.combinators import parallel, serial
from jaxcnn.core.layer import Layer
from jaxcnn.layers.activations import relu
from jaxcnn.layers.conv import conv
from jaxcnn.layers.norm import batch_norm
from jaxcnn.layers.pool import avg_pool, global_avg_pool, max_pool
from jaxcnn.layers.shaping import identity
from jaxcnn.models.blocks import checked_depths, classifier, conv_unit, numbered


def densenet(classes: int = 1000, *, depths: Sequence[int], growth: int = 32) -> Layer:
    """Stages of `depths` layers, each of which adds `growth` channels to all those before it."""
    new_channels = serial(
        norm=batch_norm(),
        act=relu(),
        bottleneck=conv_unit(4 * growth, 1, relu()),
        conv=conv(growth, 3, use_bias=False),
    )
    layer = parallel(old=identity(), new=new_channels)

    channels = 2 * growth
    stem = serial(
        **conv_unit(channels, 7, relu(), stride=2).children, pool=max_pool(3, stride=2, padding=1)
    )
    stages: list[Layer] = []
    for depth in checked_depths(depths):
        parts = {}
        if stages:
            channels //= 2
            parts["transition"] = serial(conv=conv(channels, 1, use_bias=False), pool=avg_pool(2))
        parts |= numbered("layer", [layer] * depth)
        stages.append(serial(**parts, norm=batch_norm(), act=relu()))
        channels += depth * growth
    body = serial(stem=stem, **numbered("stage", stages), pool=global_avg_pool())
    return classifier(body, classes)


def densenet121(classes: int = 1000, *, growth: int = 32) -> Layer:
    """DenseNet-121, with 8.0 million parameters. Each layer adds `growth` channels."""
    return densenet(classes, depths=(6, 12, 24, 16), growth=growth)


def densenet161(classes: int = 1000, *, growth: int = 48) -> Layer:
    """DenseNet-161, with 29 million parameters. Each layer adds `growth` channels."""
    return densenet(classes, depths=(6, 12, 36, 24), growth=growth)


def densenet169(classes: int = 1000, *, growth: int = 32) -> Layer:
    """DenseNet-169, with 14 million parameters. Each layer adds `growth` channels."""
    return densenet(classes, depths=(6, 12, 32, 32), growth=growth)


def densenet201(classes: int = 1000, *, growth: int = 32) -> Layer:
    """DenseNet-201, with 20 million parameters. Each layer adds `growth` channels."""
    return densenet(classes, depths=(6, 12, 48, 32), growth=growth)
