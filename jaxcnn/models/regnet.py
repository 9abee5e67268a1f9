"""RegNet (Radosavovic et al., 2020)."""

from collections.abc import Sequence

from jaxcnn.core.combinators import residual, serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer
from jaxcnn.core.settings import is_in_order
from jaxcnn.layers.activations import relu
from jaxcnn.layers.attention import squeeze_excite
from jaxcnn.layers.pool import global_avg_pool
from jaxcnn.models.blocks import checked_depths, classifier, conv_unit, numbered

#: Each stage's blocks, each stage's channels, and the channels in a group.
Design = tuple[Sequence[int], Sequence[int], int]

#: By the billions of multiply-adds for an image of 224 pixels, which is how the paper names them.
X_DESIGNS: dict[float, Design] = {
    0.2: ((1, 1, 4, 7), (24, 56, 152, 368), 8),
    0.4: ((1, 2, 7, 12), (32, 64, 160, 384), 16),
    0.6: ((1, 3, 5, 7), (48, 96, 240, 528), 24),
    0.8: ((1, 3, 7, 5), (64, 128, 288, 672), 16),
    1.6: ((2, 4, 10, 2), (72, 168, 408, 912), 24),
    3.2: ((2, 6, 15, 2), (96, 192, 432, 1008), 48),
    4: ((2, 5, 14, 2), (80, 240, 560, 1360), 40),
    6.4: ((2, 4, 10, 1), (168, 392, 784, 1624), 56),
    8: ((2, 5, 15, 1), (80, 240, 720, 1920), 120),
    12: ((2, 5, 11, 1), (224, 448, 896, 2240), 112),
    16: ((2, 6, 13, 1), (256, 512, 896, 2048), 128),
    32: ((2, 7, 13, 1), (336, 672, 1344, 2520), 168),
}
Y_DESIGNS: dict[float, Design] = {
    0.2: ((1, 1, 4, 7), (24, 56, 152, 368), 8),
    0.4: ((1, 3, 6, 6), (48, 104, 208, 440), 8),
    0.6: ((1, 3, 7, 4), (48, 112, 256, 608), 16),
    0.8: ((1, 3, 8, 2), (64, 128, 320, 768), 16),
    1.6: ((2, 6, 17, 2), (48, 120, 336, 888), 24),
    3.2: ((2, 5, 13, 1), (72, 216, 576, 1512), 24),
    4: ((2, 6, 12, 2), (128, 192, 512, 1088), 64),
    6.4: ((2, 7, 14, 2), (144, 288, 576, 1296), 72),
    8: ((2, 4, 10, 1), (168, 448, 896, 2016), 56),
    12: ((2, 5, 11, 1), (224, 448, 896, 2240), 112),
    16: ((2, 4, 11, 1), (224, 448, 1232, 3024), 112),
    32: ((2, 5, 12, 1), (232, 696, 1392, 3712), 232),
}


def regnet(
    classes: int = 1000,
    *,
    depths: Sequence[int],
    widths: Sequence[int],
    group_width: int,
    gated: bool = False,
) -> Layer:
    """Stages of `depths` blocks of `widths` channels. `gated` adds squeeze-and-excitation."""

    def block(inputs: int, features: int, stride: int) -> Layer:
        groups = max(1, features // group_width)
        parts = {
            "mix": conv_unit(features, 1, relu()),
            "grouped": conv_unit(features, 3, relu(), stride=stride, groups=groups),
        }
        if gated:
            parts["gate"] = squeeze_excite(round(inputs / 4))
        body = serial(**parts, project=conv_unit(features, 1, None))
        return residual(body, conv_unit(features, 1, None, stride=stride) if stride > 1 else None)

    def stage(inputs: int, features: int, depth: int) -> Layer:
        parts = {"block_1": block(inputs, features, 2), "act_1": relu()}
        for number in range(2, depth + 1):
            parts |= {f"block_{number}": block(features, features, 1), f"act_{number}": relu()}
        return serial(**parts)

    stem, depths = 32, checked_depths(depths, least=1)
    if not is_in_order(widths) or len(widths) != len(depths):
        raise LayerError(f"widths must have one number for each of depths, but got {widths!r}.")
    stages = [stage(*sizes) for sizes in zip([stem, *widths[:-1]], widths, depths, strict=True)]
    body = serial(
        stem=conv_unit(stem, 3, relu(), stride=2),
        **numbered("stage", stages),
        pool=global_avg_pool(),
    )
    return classifier(body, classes)


def regnet_x(classes: int = 1000, *, gflops: float = 0.2) -> Layer:
    """RegNetX of one of the paper's twelve sizes, from 0.2 to 32 `gflops`."""
    return _published(classes, X_DESIGNS, gflops, gated=False)


def regnet_y(classes: int = 1000, *, gflops: float = 0.2) -> Layer:
    """RegNetY, which has squeeze-and-excitation, of a size from 0.2 to 32 `gflops`."""
    return _published(classes, Y_DESIGNS, gflops, gated=True)


def _published(classes: int, designs: dict[float, Design], gflops: float, gated: bool) -> Layer:
    if gflops not in designs:
        raise LayerError(f"gflops must be one of {list(designs)}, but got {gflops!r}.")
    depths, widths, group_width = designs[gflops]
    return regnet(classes, depths=depths, widths=widths, group_width=group_width, gated=gated)
