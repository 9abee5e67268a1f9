"""Pieces that several architectures share."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxcnn.core.combinators import serial
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer
from jaxcnn.core.settings import is_in_order, require_int
from jaxcnn.layers.activations import relu
from jaxcnn.layers.conv import conv
from jaxcnn.layers.dense import dense
from jaxcnn.layers.norm import batch_norm


def classifier(body: Layer, classes: int) -> Layer:
    return serial(body=body, head=dense(classes))


def numbered(name: str, layers: Iterable[Layer]) -> dict[str, Layer]:
    """The layers as `name_1`, `name_2` and so on."""
    return {f"{name}_{number}": layer for number, layer in enumerate(layers, start=1)}


def checked_depths(depths: Sequence[int], least: int = 0) -> list[int]:
    """Each stage's number of blocks."""
    if not is_in_order(depths):
        raise LayerError(f"depths must list each stage's number of blocks, but got {depths!r}.")
    return [require_int("Each of depths", depth, least) for depth in depths]


def conv_norm(
    features: int, size: int, stride: int = 1, *, groups: int = 1, **norm: Any
) -> list[Layer]:
    """A convolution padded as in PyTorch, and batch norm, whose shift stands in for its bias."""
    return [
        conv(features, size, stride=stride, padding=size // 2, groups=groups, use_bias=False),
        batch_norm(**norm),
    ]


def conv_norm_relu(features: int, size: int, stride: int = 1, **settings: Any) -> list[Layer]:
    return [*conv_norm(features, size, stride, **settings), relu()]


def conv_unit(features: int, size: int, activation: Layer | None, **settings: Any) -> Layer:
    """`conv_norm` and an activation as one layer, with the parts `conv`, `norm` and `act`."""
    convolution, norm = conv_norm(features, size, **settings)
    if activation is None:
        return serial(conv=convolution, norm=norm)
    return serial(conv=convolution, norm=norm, act=activation)
