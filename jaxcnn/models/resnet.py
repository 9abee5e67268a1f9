"""ResNet (He et al., 2015), with a bottleneck's stride on its 3×3 convolution."""

from collections.abc import Sequence
from functools import partial

from jaxcnn.core.combinators import residual, serial
from jaxcnn.core.layer import Layer
from jaxcnn.layers.activations import relu
from jaxcnn.layers.pool import global_avg_pool, max_pool
from jaxcnn.models.blocks import classifier, conv_norm, conv_norm_relu


def resnet(
    classes: int = 1000,
    *,
    depths: Sequence[int],
    bottleneck: bool = False,
    width: int = 64,
    small_images: bool = False,
) -> Layer:
    """Stages of `depths` residual blocks. `small_images` takes a stem that keeps 32×32 whole."""

    def block(features: int, stride: int, projects: bool) -> Layer:
        outputs = 4 * features if bottleneck else features
        if bottleneck:
            body = [
                *conv_norm_relu(features, 1),
                *conv_norm_relu(features, 3, stride),
                *conv_norm(outputs, 1),
            ]
        else:
            body = [*conv_norm_relu(features, 3, stride), *conv_norm(outputs, 3)]
        return residual(serial(*body), serial(*conv_norm(outputs, 1, stride)) if projects else None)

    def stage(index: int, depth: int) -> Layer:
        features = width * 2**index
        first = block(features, 2 if index else 1, projects=index > 0 or bottleneck)
        return serial(first, relu(), *[block(features, 1, projects=False), relu()] * (depth - 1))

    if small_images:
        stem = serial(*conv_norm_relu(width, 3))
    else:
        stem = serial(*conv_norm_relu(width, 7, 2), max_pool(3, stride=2, padding=1))
    stages = {f"stage_{index + 1}": stage(index, depth) for index, depth in enumerate(depths)}
    return classifier(serial(stem=stem, **stages, pool=global_avg_pool()), classes)


resnet18 = partial(resnet, depths=(2, 2, 2, 2))
resnet34 = partial(resnet, depths=(3, 4, 6, 3))
resnet50 = partial(resnet, depths=(3, 4, 6, 3), bottleneck=True)
resnet101 = partial(resnet, depths=(3, 4, 23, 3), bottleneck=True)
