"""Exports for images of any height and width."""

import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn import models
from tests.helpers import normal
from tests.io.onnx.common import Exported
from tests.layers.catalogue import CATALOGUE, IMAGES

thorough = pytest.mark.thorough


def images(*sizes):
    return [normal(2, *size, 3) for size in sizes]


def test_same_padding_with_strides_is_right_at_every_size():
    model = jc.parallel(
        jc.conv(2, 3, stride=2),
        jc.conv(2, (4, 2), stride=3),
        jc.conv(2, 3, stride=2, dilation=2),
        jc.max_pool(3, stride=2, padding="same"),
        jc.avg_pool(3, stride=2, padding="same"),
        merge=None,
    )
    exported = Exported(model, (1, 8, 8, 3), free_size=True)
    exported.check(*images((1, 6), (5, 4), (9, 2)))
    dims = exported.graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", "height", "width", 3]


@thorough
def test_every_layer_for_images():
    layers = {name: make(0.3) for name, (make, shape) in CATALOGUE.items() if shape == IMAGES}
    layers |= {
        "shortcut": jc.residual(jc.conv(2, 3, stride=2), jc.conv(2, 1, stride=2)),
        "ceil": jc.avg_pool(3, stride=2, padding=1, ceil_mode=True, count_padding=True),
        "ceil_same": jc.max_pool(3, stride=2, padding="same", ceil_mode=True),
        "transposed": jc.conv_transpose(3, (2, 4), stride=3, groups=3, output_padding=1),
        "cropped": jc.serial(
            jc.conv(4, 3, padding="valid"), jc.group_norm(2), jc.global_max_pool()
        ),
        "nearest": jc.resize(5, "nearest"),
        "antialias": jc.resize(5, antialias=True),
        "circular": jc.conv(2, 3, stride=2, padding_mode="circular"),
        "replicate": jc.conv(2, 4, stride=2, padding_mode="replicate"),
    }
    Exported(jc.parallel(**layers, merge="dict"), IMAGES, free_size=True).check(
        *images((4, 7), (9, 8))
    )


@thorough
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.resnet(4, depths=(1, 1, 1, 1), width=4),
        lambda: models.convnext(4, depths=(1, 1), width=4),
        lambda: models.vgg(4, depths=(1, 1), width=1),
        lambda: models.vgg(4, depths=(1, 1), width=1, sliding=True),
        lambda: models.encoder_unet(models.resnet(depths=(1, 1), width=4)),
        lambda: models.feature_pyramid(models.resnet(depths=(1, 1), width=4), width=4),
    ],
    ids=["resnet", "convnext", "vgg", "sliding_vgg", "encoder_unet", "feature_pyramid"],
)
def test_architectures(build):
    Exported(build(), (1, 32, 32, 3), free_size=True).check(*images((29, 48)))


def test_a_size_that_the_model_cannot_take_is_refused_by_name():
    halves = jc.serial(jc.max_pool((2, 1)), jc.upsample((2, 1)))
    by_width = jc.elementwise(lambda x: x if x.shape[2] >= 3 else -x)
    exported = Exported(jc.serial(jc.residual(halves), by_width), (1, 4, 6, 3), free_size=True)
    exported.check(*images((6, 3)))
    for size, rule in ((5, 3), "height must be a multiple of 2"), ((2, 2), "width .* at least 3"):
        with pytest.raises(Exception, match=rule):
            exported(*images(size))


def test_tokens_of_any_length():
    model = jc.serial(jc.embedding(5, 2), jc.conv(2, (3,), padding="causal"), jc.gru(2, last=True))
    tokens = np.arange(14, dtype=np.int32).reshape(2, 7) % 5
    Exported(model, tokens[:1, :3], free_size=True).check(tokens)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2, 2, 3), "at any height"), ((1, 3), "images or sequences")]
)
def test_a_model_with_no_free_size(shape, message):
    with pytest.raises(ValueError, match=message):
        Exported(jc.serial(jc.flatten(), jc.dense(2)), shape, free_size=True)
