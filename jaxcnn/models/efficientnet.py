"""EfficientNet (Tan and Le, 2019), with PyTorch's padding and epsilon."""

import math

from jax.typing import ArrayLike

from jaxcnn.core.layer import Layer
from jaxcnn.core.settings import require_number
from jaxcnn.layers.activations import silu
from jaxcnn.layers.attention import squeeze_excite
from jaxcnn.models.blocks import classifier
from jaxcnn.models.inverted_residual import Stage, mobile_body, scale_channels


def efficientnet(
    classes: int = 1000,
    *,
    width: float = 1.0,
    depth: float = 1.0,
    rate: ArrayLike = 0.2,
    path_rate: ArrayLike | None = None,
) -> Layer:
    """B0 with its channels multiplied by `width`, and each stage's blocks by `depth`.

    `rate` is the dropout before the head. Stochastic depth rises to `path_rate`.
    """
    require_number("depth", depth, 0, above=True)

    def stage(features: int, kernel_size: int, stride: int, expansion: int, blocks: int) -> Stage:
        expansions = [expansion] * math.ceil(blocks * depth)
        return Stage(features, kernel_size, stride, expansions, silu(), _gate)

    stages = [
        stage(16, 3, stride=1, expansion=1, blocks=1),
        stage(24, 3, stride=2, expansion=6, blocks=2),
        stage(40, 5, stride=2, expansion=6, blocks=2),
        stage(80, 3, stride=2, expansion=6, blocks=3),
        stage(112, 5, stride=1, expansion=6, blocks=3),
        stage(192, 5, stride=2, expansion=6, blocks=4),
        stage(320, 3, stride=1, expansion=6, blocks=1),
    ]
    stem, neck = scale_channels(32, width), scale_channels(1280, width)
    body = mobile_body(
        stages, width, stem=stem, neck=neck, activation=silu(), rate=rate, path_rate=path_rate
    )
    return classifier(body, classes)


def efficientnet_b0(
    classes: int = 1000, *, rate: ArrayLike = 0.2, path_rate: ArrayLike | None = None
) -> Layer:
    """EfficientNet-B0, with 5.3 million parameters, designed for 224 pixels. See `efficientnet`."""
    return efficientnet(classes, width=1.0, depth=1.0, rate=rate, path_rate=path_rate)


def efficientnet_b1(
    classes: int = 1000, *, rate: ArrayLike = 0.2, path_rate: ArrayLike | None = None
) -> Layer:
    """EfficientNet-B1, with 7.8 million parameters, designed for 240 pixels. See `efficientnet`."""
    return efficientnet(classes, width=1.0, depth=1.1, rate=rate, path_rate=path_rate)


def efficientnet_b2(
    classes: int = 1000, *, rate: ArrayLike = 0.3, path_rate: ArrayLike | None = None
) -> Layer:
    """EfficientNet-B2, with 9.1 million parameters, designed for 260 pixels. See `efficientnet`."""
    return efficientnet(classes, width=1.1, depth=1.2, rate=rate, path_rate=path_rate)


def efficientnet_b3(
    classes: int = 1000, *, rate: ArrayLike = 0.3, path_rate: ArrayLike | None = None
) -> Layer:
    """EfficientNet-B3, with 12 million parameters, designed for 300 pixels. See `efficientnet`."""
    return efficientnet(classes, width=1.2, depth=1.4, rate=rate, path_rate=path_rate)


def efficientnet_b4(
    classes: int = 1000, *, rate: ArrayLike = 0.4, path_rate: ArrayLike | None = None
) -> Layer:
    """EfficientNet-B4, with 19 million parameters, designed for 380 pixels. See `efficientnet`."""
    return efficientnet(classes, width=1.4, depth=1.8, rate=rate, path_rate=path_rate)


def _gate(inputs: int, inner: int) -> Layer:
    return squeeze_excite(inputs // 4, activation=silu())
