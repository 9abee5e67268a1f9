"""Networks that are built on a classifier's feature maps."""

import jax
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn import models
from jaxcnn.core.layer import init_shapes, output_shape
from jaxcnn.core.paths import flatten_paths
from tests.helpers import KEY, assert_close, jiggled, normal, quickly

# Out of alphabetical order, into which JAX puts a dict.
ENCODER = jc.serial(
    low=jc.conv(2, 3, stride=2),
    middle=jc.conv(3, 3, stride=2),
    high=jc.conv(4, 3, stride=2),
    pool=jc.global_avg_pool(),
    head=jc.dense(5),
)


@pytest.mark.parametrize(
    ("model", "paths"),
    [
        (models.resnet50, "stem/relu_0 stage_1 stage_2 stage_3 stage_4"),
        (models.densenet121, "stem/act stage_1 stage_2 stage_3 stage_4"),
        (models.regnet_y, "stem stage_1 stage_2 stage_3 stage_4"),
        (models.convnext_atto, "stage_1 stage_2 stage_3 stage_4"),
        (models.efficientnet_b0, "stage_1 stage_2 stage_3 stage_5 stage_7"),
        (models.mobilenet_v3_small, "stem stage_1 stage_2 stage_4 stage_5"),
        (
            lambda: models.vgg(depths=(1, 2), sliding=True),
            "stage_1/relu_0 stage_2/relu_1 stage_2",
        ),
        (
            lambda: jc.replace(models.resnet(depths=(1, 1), small_images=True), "body", jc.frozen),
            "stage_1 stage_2",
        ),
    ],
)
def test_feature_paths(model, paths):
    with_scale = jc.serial(jc.rescale(1 / 255), **model().children)
    assert models.feature_paths(with_scale) == [f"body/{path}" for path in paths.split()]


def test_a_pyramid_adds_each_level_to_the_finer_ones():
    pyramid, x = models.feature_pyramid(jc.frozen(ENCODER), width=2), normal(1, 12, 10, 1)
    params, state = jiggled(quickly(pyramid.init, KEY, x))
    got = quickly(lambda: pyramid.apply(params, state, x, jc.eval_mode())[0])

    def conv(weights, x, stride=1):
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(
            x, weights["kernel"], (stride, stride), "SAME", dimension_numbers=layout
        )
        return y + weights["bias"]

    def expected():
        low = conv(state["encoder"]["low"], x, 2)
        middle = conv(state["encoder"]["middle"], low, 2)
        high = conv(state["encoder"]["high"], middle, 2)
        weights = params["pyramid"]
        top = conv(weights["lateral_2"], high)
        between = conv(weights["lateral_1"], middle) + top[:, [0, 0, 1]][:, :, [0, 0, 1]]
        repeated = between[:, [0, 0, 1, 1, 2, 2]][:, :, [0, 0, 1, 1, 2]]
        sums = conv(weights["lateral_0"], low) + repeated, between, top
        return tuple(conv(weights[f"smooth_{level}"], y) for level, y in enumerate(sums))

    assert_close(got, quickly(expected))


def test_a_unet_takes_any_size_with_one_set_of_weights():
    model = models.encoder_unet(ENCODER, 3, width=2)
    weights = init_shapes(model, (1, 16, 16, 1))
    for size in ((1, 1), (13, 22)):
        assert output_shape(model, *weights, (2, *size, 1)).shape == (2, *size, 3)
    shapes = {path: leaf.shape[2:] for path, leaf in flatten_paths(weights[0]).items()}
    joins = [shapes[f"decoder/up_{level}/join/conv/kernel"] for level in range(3)]
    assert joins == [(4 + 3, 8), (8 + 2, 4), (4, 2)]
    assert sorted(weights[0]["encoder"]) == ["high", "low", "middle"]
    assert model.fingerprint == models.encoder_unet(ENCODER, 3, width=2).fingerprint is not None


def test_the_encoder_keeps_its_weights_when_frozen():
    weights = jax.tree.map(lambda leaf: np.ones(leaf.shape), init_shapes(ENCODER, (1, 4, 4, 1)))
    model = models.encoder_unet(jc.with_weights(ENCODER, *weights), paths="low", width=2)
    params, state = quickly(jc.replace(model, "encoder", jc.frozen).init, KEY, normal(1, 4, 4, 1))
    assert sorted(params) == ["decoder", "head"]
    assert (state["encoder"]["low"]["kernel"] == 1).all()


@pytest.mark.parametrize("build", [models.feature_pyramid, models.encoder_unet])
def test_paths_that_are_not_maps_from_fine_to_coarse_are_refused(build):
    for paths, message in ((["high", "low"], "fine to coarse"), (["low", "pool"], "maps, but")):
        with pytest.raises(jc.LayerError, match=message):
            init_shapes(build(ENCODER, paths=paths), (1, 8, 8, 1))
    with pytest.raises(jc.LayerError, match="no feature maps"):
        build(models.mlp())
