"""Pieces that several architectures share."""

from typing import Any

from jaxcnn.core.combinators import serial
from jaxcnn.core.layer import Layer
from jaxcnn.layers.activations import relu
from jaxcnn.layers.conv import conv
from jaxcnn.layers.dense import dense
from jaxcnn.layers.norm import batch_norm


def classifier(body: Layer, classes: int) -> Layer:
    return serial(body=body, head=dense(classes))


def conv_norm(features: int, size: int, stride: int = 1, **norm: Any) -> list[Layer]:
    """A convolution padded as in PyTorch, and batch norm, whose shift stands in for its bias."""
    return [
        conv(features, size, stride=stride, padding=size // 2, use_bias=False),
        batch_norm(**norm),
    ]


def conv_norm_relu(features: int, size: int, stride: int = 1, **norm: Any) -> list[Layer]:
    return [*conv_norm(features, size, stride, **norm), relu()]
