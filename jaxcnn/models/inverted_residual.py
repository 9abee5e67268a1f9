"""The block of MobileNet and EfficientNet: expand, filter each channel, gate, and project."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.typing import ArrayLike

from jaxcnn.core.combinators import residual, serial
from jaxcnn.core.layer import Layer
from jaxcnn.core.settings import require_number
from jaxcnn.layers.dense import dense
from jaxcnn.layers.dropout import drop_path, dropout
from jaxcnn.layers.pool import global_avg_pool
from jaxcnn.models.blocks import conv_unit, numbered


class Stage(NamedTuple):
    """A row of the table that these networks' papers give."""

    features: int
    kernel_size: int
    #: That of the first block. The others have 1.
    stride: int
    #: For each block, its inner channels as a multiple of its input's.
    expansions: Sequence[float]
    activation: Layer
    #: Makes a block's squeeze-and-excitation layer from its input and inner channels.
    gate: Callable[[int, int], Layer] | None = None


def round_channels(channels: float) -> int:
    """The nearest multiple of 8 that loses at most a tenth."""
    nearest = 8 * int(channels / 8 + 0.5)
    return nearest if nearest >= 0.9 * channels else nearest + 8


def scale_channels(channels: int, width: float) -> int:
    require_number("width", width, 0, above=True)
    return round_channels(channels * width)


def mobile_body(
    stages: Sequence[Stage],
    width: float,
    *,
    stem: int,
    neck: int,
    activation: Layer,
    rate: ArrayLike,
    hidden: int | None = None,
    path_rate: ArrayLike | None = None,
    epsilon: float = 1e-5,
) -> Layer:
    """The stages, between a stem and a pooled neck with those numbers of channels."""
    return serial(
        stem=conv_unit(stem, 3, activation, stride=2, epsilon=epsilon),
        **inverted_residual_stages(stages, stem, width, path_rate=path_rate, epsilon=epsilon),
        neck=serial(
            expand=conv_unit(neck, 1, activation, epsilon=epsilon),
            pool=global_avg_pool(),
            **({"hidden": dense(hidden, activation)} if hidden else {}),
            drop=dropout(rate),
        ),
    )


def inverted_residual_stages(
    stages: Sequence[Stage],
    inputs: int,
    width: float,
    *,
    path_rate: ArrayLike | None = None,
    epsilon: float = 1e-5,
) -> dict[str, Layer]:
    """`stage_1` and so on, for `inputs` channels, with their features multiplied by `width`.

    Stochastic depth rises from block to block, towards `path_rate`.
    """
    unit = functools.partial(conv_unit, epsilon=epsilon)
    total, numbers = sum(len(stage.expansions) for stage in stages), itertools.count()

    def block(stage: Stage, inputs: int, expansion: float, features: int, stride: int) -> Layer:
        inner, depth, parts = round_channels(inputs * expansion), next(numbers) / total, {}
        if expansion != 1:
            parts["expand"] = unit(inner, 1, stage.activation)
        parts["depthwise"] = unit(
            inner, stage.kernel_size, stage.activation, stride=stride, groups=inner
        )
        if stage.gate:
            parts["gate"] = stage.gate(inputs, inner)
        parts["project"] = unit(features, 1, None)
        if stride > 1 or features != inputs:
            return serial(**parts)
        if path_rate is not None:
            parts["drop"] = drop_path(path_rate * depth)
        return residual(serial(**parts))

    built = []
    for stage in stages:
        features, stride, blocks = scale_channels(stage.features, width), stage.stride, []
        for expansion in stage.expansions:
            blocks.append(block(stage, inputs, expansion, features, stride))
            inputs, stride = features, 1
        built.append(serial(**numbered("block", blocks)))
    return numbered("stage", built)
