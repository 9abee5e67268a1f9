"""ConvNeXt (Liu et al., 2022)."""

from collections.abc import Sequence

from jax.typing import ArrayLike

from jaxcnn.core.combinators import residual, serial
from jaxcnn.core.layer import Layer
from jaxcnn.layers.activations import gelu
from jaxcnn.layers.conv import conv, depthwise_conv
from jaxcnn.layers.dense import dense
from jaxcnn.layers.dropout import drop_path
from jaxcnn.layers.norm import layer_norm, layer_scale
from jaxcnn.layers.pool import global_avg_pool
from jaxcnn.models.blocks import checked_depths, classifier, numbered


def convnext(
    classes: int = 1000,
    *,
    depths: Sequence[int] = (3, 3, 9, 3),
    width: int = 96,
    rate: ArrayLike | None = None,
) -> Layer:
    """Stages of `depths` blocks, doubling from `width`. Stochastic depth rises to `rate`."""
    norm = layer_norm(1e-6)

    def block(features: int, number: int) -> Layer:
        mix = [
            depthwise_conv(7),
            norm,
            dense(4 * features),
            gelu(),
            dense(features),
            layer_scale(1e-6),
        ]
        drop = [] if rate is None else [drop_path(rate * (number / max(1, sum(depths) - 1)))]
        return residual(serial(*mix, *drop))

    def stage(index: int, depth: int) -> Layer:
        features = width * 2**index
        halve = [norm, conv(features, 2, stride=2, padding="valid")] if index else []
        return serial(*halve, *(block(features, sum(depths[:index]) + n) for n in range(depth)))

    stem = serial(conv(width, 4, stride=4, padding="valid"), norm)
    depths = checked_depths(depths)
    stages = numbered("stage", (stage(index, depth) for index, depth in enumerate(depths)))
    return classifier(serial(stem=stem, **stages, pool=global_avg_pool(), norm=norm), classes)


def convnext_atto(classes: int = 1000, *, width: int = 40, rate: ArrayLike | None = None) -> Layer:
    """ConvNeXt-Atto, with 3.7 million parameters. Stochastic depth rises to `rate`."""
    return convnext(classes, depths=(2, 2, 6, 2), width=width, rate=rate)


def convnext_tiny(classes: int = 1000, *, width: int = 96, rate: ArrayLike | None = None) -> Layer:
    """ConvNeXt-Tiny, with 29 million parameters. Stochastic depth rises to `rate`."""
    return convnext(classes, depths=(3, 3, 9, 3), width=width, rate=rate)
