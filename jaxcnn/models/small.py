"""Small networks."""

from collections.abc import Sequence

from jax.typing import ArrayLike

from jaxcnn.core.combinators import serial
from jaxcnn.core.layer import Layer
from jaxcnn.core.settings import require_int
from jaxcnn.layers.activations import relu, tanh
from jaxcnn.layers.conv import conv
from jaxcnn.layers.dense import dense
from jaxcnn.layers.dropout import dropout
from jaxcnn.layers.pool import avg_pool, max_pool
from jaxcnn.layers.shaping import flatten
from jaxcnn.models.blocks import classifier, conv_norm_relu


def mlp(classes: int = 10, *, widths: Sequence[int] = (256, 128)) -> Layer:
    """Dense layers with ReLU, on flattened input."""
    return classifier(serial(flatten(), *(dense(width, relu()) for width in widths)), classes)


def lenet(classes: int = 10) -> Layer:
    """LeNet-5, for images of 28×28."""
    body = serial(
        *(conv(6, 5), tanh(), avg_pool(2)),
        *(conv(16, 5, padding="valid"), tanh(), avg_pool(2)),
        *(flatten(), dense(120, tanh()), dense(84, tanh())),
    )
    return classifier(body, classes)


def convnet(
    classes: int = 10,
    *,
    widths: Sequence[int] = (32, 64),
    depth: int = 1,
    hidden: int = 128,
    rate: ArrayLike = 0.5,
    norm: bool = False,
) -> Layer:
    """For each width, `depth` 3×3 convolutions and a max pool; then a dense layer and dropout."""
    require_int("depth", depth, least=0)

    def stage(width: int) -> Layer:
        unit = conv_norm_relu(width, 3) if norm else [conv(width, 3), relu()]
        return serial(*unit * depth, max_pool(2))

    return classifier(
        serial(*map(stage, widths), flatten(), dense(hidden, relu()), dropout(rate)), classes
    )
