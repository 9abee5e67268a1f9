"""MobileNetV2 (Sandler et al., 2018) and MobileNetV3 (Howard et al., 2019)."""

from collections.abc import Sequence

from jax.typing import ArrayLike

from jaxcnn.core.layer import Layer
from jaxcnn.layers.activations import hard_sigmoid, hard_silu, relu, relu6
from jaxcnn.layers.attention import squeeze_excite
from jaxcnn.models.blocks import classifier
from jaxcnn.models.inverted_residual import Stage, mobile_body, round_channels, scale_channels


def mobilenet_v2(classes: int = 1000, *, width: float = 1.0, rate: ArrayLike = 0.2) -> Layer:
    """MobileNetV2, with 3.5 million parameters. `width` multiplies its channels."""
    stages = [
        Stage(16, 3, 1, [1], relu6()),
        Stage(24, 3, 2, [6] * 2, relu6()),
        Stage(32, 3, 2, [6] * 3, relu6()),
        Stage(64, 3, 2, [6] * 4, relu6()),
        Stage(96, 3, 1, [6] * 3, relu6()),
        Stage(160, 3, 2, [6] * 3, relu6()),
        Stage(320, 3, 1, [6], relu6()),
    ]
    stem, neck = scale_channels(32, width), scale_channels(1280, max(1, width))
    body = mobile_body(stages, width, stem=stem, neck=neck, activation=relu6(), rate=rate)
    return classifier(body, classes)


def mobilenet_v3_small(
    classes: int = 1000, *, width: float = 1.0, rate: ArrayLike = 0.2, epsilon: float = 1e-5
) -> Layer:
    """MobileNetV3-Small, with 2.5 million parameters. `width` multiplies its channels.

    The batch norms' `epsilon` is 1e-5 in timm, and 1e-3 in torchvision.
    """
    stages = [
        Stage(16, 3, 2, [1], relu(), _gate),
        Stage(24, 3, 2, [4.5, 3.67], relu()),
        Stage(40, 5, 2, [4, 6, 6], hard_silu(), _gate),
        Stage(48, 5, 1, [3, 3], hard_silu(), _gate),
        Stage(96, 5, 2, [6, 6, 6], hard_silu(), _gate),
    ]
    return classifier(_v3_body(stages, width, hidden=1024, rate=rate, epsilon=epsilon), classes)


def mobilenet_v3_large(
    classes: int = 1000, *, width: float = 1.0, rate: ArrayLike = 0.2, epsilon: float = 1e-5
) -> Layer:
    """MobileNetV3-Large, with 5.5 million parameters. `width` multiplies its channels.

    The batch norms' `epsilon` is 1e-5 in timm, and 1e-3 in torchvision.
    """
    stages = [
        Stage(16, 3, 1, [1], relu()),
        Stage(24, 3, 2, [4, 3], relu()),
        Stage(40, 5, 2, [3, 3, 3], relu(), _gate),
        Stage(80, 3, 2, [6, 2.5, 2.3, 2.3], hard_silu()),
        Stage(112, 3, 1, [6, 6], hard_silu(), _gate),
        Stage(160, 5, 2, [6, 6, 6], hard_silu(), _gate),
    ]
    return classifier(_v3_body(stages, width, hidden=1280, rate=rate, epsilon=epsilon), classes)


def _v3_body(
    stages: Sequence[Stage], width: float, hidden: int, rate: ArrayLike, epsilon: float
) -> Layer:
    return mobile_body(
        stages,
        width,
        stem=max(16, scale_channels(16, width)),
        neck=scale_channels(6 * stages[-1].features, width),
        activation=hard_silu(),
        rate=rate,
        hidden=hidden,
        epsilon=epsilon,
    )


def _gate(inputs: int, inner: int) -> Layer:
    return squeeze_excite(round_channels(inner / 4), gate=hard_sigmoid())
