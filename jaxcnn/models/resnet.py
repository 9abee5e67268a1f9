"""ResNet (He et al., 2015), ResNeXt (Xie et al., 2017) and Wide ResNet (Zagoruyko et al., 2016).

A bottleneck's stride is on its 3×3 convolution.
"""

from collections.abc import Sequence

from jaxcnn.core.combinators import residual, serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer
from jaxcnn.layers.activations import relu
from jaxcnn.layers.pool import global_avg_pool, max_pool
from jaxcnn.models.blocks import checked_depths, classifier, conv_norm, conv_norm_relu, numbered


def resnet(
    classes: int = 1000,
    *,
    depths: Sequence[int],
    bottleneck: bool = False,
    width: int = 64,
    groups: int = 1,
    group_width: int | None = None,
    small_images: bool = False,
) -> Layer:
    """Stages of `depths` residual blocks. `small_images` takes a stem that keeps 32×32 whole.

    The 3×3 convolution of a bottleneck has `groups` groups. Each has `group_width` channels in the
    first stage, by default `width`, and twice as many in each next one.
    """
    if not bottleneck and (groups != 1 or group_width is not None):
        raise LayerError("groups and group_width need bottleneck=True.", "resnet")
    first_inner = groups * (width if group_width is None else group_width)

    def block(scale: int, stride: int, projects: bool) -> Layer:
        if bottleneck:
            inner, outputs = first_inner * scale, 4 * width * scale
            body = [
                *conv_norm_relu(inner, 1),
                *conv_norm_relu(inner, 3, stride, groups=groups),
                *conv_norm(outputs, 1),
            ]
        else:
            outputs = width * scale
            body = [*conv_norm_relu(outputs, 3, stride), *conv_norm(outputs, 3)]
        return residual(serial(*body), serial(*conv_norm(outputs, 1, stride)) if projects else None)

    def stage(index: int, depth: int) -> Layer:
        scale = 2**index
        first = block(scale, 2 if index else 1, projects=index > 0 or bottleneck)
        return serial(first, relu(), *[block(scale, 1, projects=False), relu()] * (depth - 1))

    if small_images:
        stem = serial(*conv_norm_relu(width, 3))
    else:
        stem = serial(*conv_norm_relu(width, 7, 2), max_pool(3, stride=2, padding=1))
    depths = checked_depths(depths, least=1)
    stages = numbered("stage", (stage(index, depth) for index, depth in enumerate(depths)))
    return classifier(serial(stem=stem, **stages, pool=global_avg_pool()), classes)


def resnet18(classes: int = 1000, *, width: int = 64, small_images: bool = False) -> Layer:
    """ResNet-18, with 12 million parameters. `small_images` keeps 32×32 whole in the stem."""
    return resnet(classes, depths=(2, 2, 2, 2), width=width, small_images=small_images)


def resnet34(classes: int = 1000, *, width: int = 64, small_images: bool = False) -> Layer:
    """ResNet-34, with 22 million parameters. `small_images` keeps 32×32 whole in the stem."""
    return resnet(classes, depths=(3, 4, 6, 3), width=width, small_images=small_images)


def resnet50(classes: int = 1000, *, width: int = 64, small_images: bool = False) -> Layer:
    """ResNet-50, with 26 million parameters. `small_images` keeps 32×32 whole in the stem."""
    return resnet(
        classes, depths=(3, 4, 6, 3), bottleneck=True, width=width, small_images=small_images
    )


def resnet101(classes: int = 1000, *, width: int = 64, small_images: bool = False) -> Layer:
    """ResNet-101, with 45 million parameters. `small_images` keeps 32×32 whole in the stem."""
    return resnet(
        classes, depths=(3, 4, 23, 3), bottleneck=True, width=width, small_images=small_images
    )


def resnet152(classes: int = 1000, *, width: int = 64, small_images: bool = False) -> Layer:
    """ResNet-152, with 60 million parameters. `small_images` keeps 32×32 whole in the stem."""
    return resnet(
        classes, depths=(3, 8, 36, 3), bottleneck=True, width=width, small_images=small_images
    )


def resnext50(classes: int = 1000, *, groups: int = 32, group_width: int = 4) -> Layer:
    """ResNeXt-50, by default 32×4d, with 25 million parameters."""
    return resnet(
        classes, depths=(3, 4, 6, 3), bottleneck=True, groups=groups, group_width=group_width
    )


def resnext101(classes: int = 1000, *, groups: int = 32, group_width: int = 8) -> Layer:
    """ResNeXt-101, by default 32×8d, with 89 million parameters."""
    return resnet(
        classes, depths=(3, 4, 23, 3), bottleneck=True, groups=groups, group_width=group_width
    )


def wide_resnet50(classes: int = 1000, *, factor: int = 2) -> Layer:
    """ResNet-50 with bottlenecks `factor` times as wide: by default 69 million parameters."""
    return resnet(classes, depths=(3, 4, 6, 3), bottleneck=True, group_width=64 * factor)


def wide_resnet101(classes: int = 1000, *, factor: int = 2) -> Layer:
    """ResNet-101 with bottlenecks `factor` times as wide: by default 127 million parameters."""
    return resnet(classes, depths=(3, 4, 23, 3), bottleneck=True, group_width=64 * factor)
