import functools
import inspect
import json
import math
import zlib

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn import models
from jaxcnn.core import ops
from jaxcnn.core.paths import walk
from jaxcnn.layers.patches import Patches
from jaxcnn.models.inverted_residual import Stage, inverted_residual_stages
from jaxcnn.models.timm_config import ARCHITECTURES
from tests.helpers import KEY, ROOT, normal

#: `tests/fixtures/timm_logits.py` made this with timm itself.
TIMM = json.loads((ROOT / "tests/fixtures/timm_architectures.json").read_text())


class Reading:
    """A classifier's parameters and operations, read off its layers. Tracing would take seconds."""

    def __init__(self, model):
        self.parameters, self.operations = 0, []
        self.read(model, 3)

    def read(self, layer, channels):
        """Gives the channels of the layer's output."""
        children = layer.children.values()
        match op := layer.op:
            case ops.Serial():
                return functools.reduce(lambda c, child: self.read(child, c), children, channels)
            case ops.Residual():
                return max(self.read(child, channels) for child in children)
            case ops.Parallel(merge="concat"):
                return sum(self.read(child, channels) for child in children)
            case ops.Conv():
                features = layer.settings.get("features", channels)
                return self.conv(channels, features, op.window, op.groups or channels, op.use_bias)
            case ops.Dense():
                return self.dense(channels, layer.settings["features"], op.activation)
            case ops.SqueezeExcite():
                hidden = self.dense(channels, layer.settings["features"], op.activation)
                return self.dense(hidden, channels, op.gate)
            case ops.AdaptiveAvgPool() | Patches():
                return channels * 7 * 7
            case ops.BatchNorm() | ops.LayerNorm():
                self.parameters += 2 * channels
                self.operations.append(("norm", op.epsilon))
            case ops.LayerScale():
                self.parameters += channels
            case ops.MaxPool() | ops.AvgPool():
                self.operations.append((type(op).__name__, *size_stride_padding(op.window)))
            case ops.Activation():
                self.operations.append(op.name)
        return channels

    def conv(self, channels, features, window, groups=1, use_bias=True):
        self.parameters += features * (math.prod(window.size) * channels // groups + use_bias)
        self.operations.append(("conv", *size_stride_padding(window), groups, features))
        return features

    def dense(self, channels, features, activation):
        # timm's VGG has a 7×7 convolution where ours has patches and a dense layer.
        side = 7 if channels == 512 * 7 * 7 else 1
        self.conv(channels // side**2, features, ops.window(side, padding="valid"))
        if isinstance(activation, ops.Activation):
            self.operations.append(activation.name)
        return features


def size_stride_padding(window):
    if window.padding is None:
        assert window.stride[0] == 1, "With a stride, PyTorch's padding is not 'same'."
    padding = window.size[0] // 2 if window.padding is None else window.padding[0][0]
    return window.size[0], window.stride[0], padding


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_parameters_and_operations_are_timms(name):
    found = Reading(ARCHITECTURES[name]())
    assert found.parameters == TIMM[name]["parameters"]
    assert zlib.crc32(repr(found.operations).encode()) == TIMM[name]["operations"]


def test_parameters_are_torchvisions():
    assert Reading(models.googlenet()).parameters == 6_624_904
    assert Reading(models.vgg16()).parameters == 138_357_544


@pytest.mark.parametrize("name", sorted(set(models.__all__) - {"Pretrained"}))
def test_each_name_is_a_function_with_its_own_docstring(name):
    function = getattr(models, name)
    assert inspect.isfunction(function)
    assert function.__name__ == name
    assert function.__doc__


@pytest.mark.parametrize(
    ("name", "path"),
    [
        # Weights have been saved under the first four.
        ("resnet50", "body/stage_2/residual_0/shortcut/conv_0"),
        ("vgg16", "body/stage_5/conv_2"),
        ("convnext_tiny", "body/stage_3/residual_8/body/dense_1"),
        ("unet", "body/join/deeper/level/encode/conv_1"),
        ("mobilenet_v2", "body/stage_2/block_2/body/depthwise/conv"),
        ("mobilenet_v3_small", "body/stage_3/block_1/gate"),
        ("efficientnet_b0", "body/neck/expand/norm"),
        ("densenet121", "body/stage_3/layer_24/new/bottleneck/conv"),
        ("regnet_y", "body/stage_4/block_1/shortcut/conv"),
    ],
)
def test_paths(name, path):
    model = getattr(models, name)()
    assert list(model.children) == ["body", "head"]
    assert model[path].weight_shapes


def test_skips_and_stochastic_depth():
    layers = dict(walk(models.efficientnet_b0(path_rate=0.16)))
    rates = [layer.op.rate for path, layer in layers.items() if path.endswith("body/drop")]
    assert rates == pytest.approx(np.array([2, 4, 6, 7, 9, 10, 12, 13, 14]) / 100)
    assert models.mobilenet_v3_large()["body/stage_1/block_1"].op == ops.Residual()
    assert models.mobilenet_v3_small()["body/stage_1/block_1"].op == ops.Serial()


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.resnet(depths=(1, 0)),
        lambda: models.regnet(depths=(0,), widths=(8,), group_width=8),
        lambda: models.convnext(depths=(-1,)),
        lambda: models.densenet(depths=(-1,)),
        lambda: models.vgg(depths=(1.5,)),
        lambda: models.convnet(depth=-1),
    ],
)
def test_a_depth_that_cannot_be_built_is_refused(build):
    with pytest.raises(jc.LayerError, match=r"depths? must be an integer"):
        build()


def test_epsilon_reaches_every_norm():
    layers = walk(models.mobilenet_v3_large(epsilon=1e-3))
    assert {layer.op.epsilon for _, layer in layers if layer.kind == "batch_norm"} == {1e-3}


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (models.mobilenet_v2, {"width": 0}),
        (models.efficientnet, {"depth": -1}),
        (models.regnet_y, {"gflops": 200}),
        (functools.partial(models.resnet, depths=(1,)), {"groups": 2}),
    ],
)
def test_bad_settings_are_named(build, settings):
    with pytest.raises(jc.LayerError, match=next(iter(settings))):
        build(**settings)


def inverted_residual(classes):
    gated = Stage(8, 3, 1, [2], jc.hard_silu(), lambda inputs, inner: jc.squeeze_excite(4))
    stages = inverted_residual_stages([gated], 8, 1.0, path_rate=0.1)
    return jc.serial(jc.conv(8, 4, stride=4), jc.serial(**stages), jc.flatten(), jc.dense(classes))


REDUCED = {
    "mlp": functools.partial(models.mlp, widths=[16]),
    "lenet": models.lenet,
    "convnet": functools.partial(models.convnet, widths=(4, 8), hidden=32, rate=0.1, norm=True),
    "vgg": functools.partial(models.vgg, depths=(1, 2), width=4, rate=0.0),
    "googlenet": functools.partial(models.googlenet, width=4, rate=0.0),
    "resnet": functools.partial(models.resnet, depths=(1, 1), width=4, small_images=True),
    "resnext": functools.partial(models.resnet, depths=(2,), width=4, bottleneck=True, groups=2),
    "convnext": functools.partial(models.convnext, depths=(1, 1), width=8, rate=0.1),
    "unet": functools.partial(models.unet, width=4, depth=1),
    "inverted residual": inverted_residual,
    "densenet": functools.partial(models.densenet, depths=(1, 1), growth=4),
    "regnet": functools.partial(models.regnet, depths=[1], widths=[8], group_width=4, gated=True),
}
#: The others have all the kinds of layer that these have.
THOROUGH = {"googlenet", "regnet"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n in THOROUGH)) for n in REDUCED]
)
def test_each_overfits_a_batch_and_lowers_to_xlas_convolution(name):
    model, x = REDUCED[name](4), normal(8, 32, 32, 3)
    y = x.argmax(-1) if name == "unet" else np.arange(8) % 4
    init, step = jc.trainer(model, optax.adam(1e-3 if name == "vgg" else 1e-2))
    # Compiling is most of the cost, and one trace serves all three platforms.
    rough = {"xla_backend_optimization_level": 0}
    carry = jax.jit(init, compiler_options=rough)(KEY, x)
    traced = jax.jit(step).trace(carry, (x, y), KEY)

    convolutions = sum(
        isinstance(layer.op, ops.Conv | ops.ConvTranspose) for _, layer in walk(model)
    )
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert text.count("stablehlo.convolution") == max(0, 3 * convolutions - 1)
        assert "optimization_barrier" not in text

    compiled = traced.lower().compile(rough)
    for _ in range(150):
        carry, scores = compiled(carry, (x, y), KEY)
        if scores["loss"] < 0.2:
            break
    assert scores["loss"] < 0.2
    assert scores["accuracy"] > 0.7  # Each mistake costs at least log 2.


@pytest.mark.parametrize("name", ["resnext", "convnext", "densenet", "regnet"])
def test_a_reading_counts_what_init_makes(name):
    model = REDUCED[name](4)
    params, _ = jax.eval_shape(lambda: model.init(KEY, (1, 32, 32, 3)))
    assert Reading(model).parameters == sum(leaf.size for leaf in jax.tree.leaves(params))


def test_errors_in_building_name_their_cause():
    with pytest.raises(jc.LayerError, match="depths must list"):
        jc.models.densenet(depths=3)
    with pytest.raises(jc.LayerError, match="one number for each of depths"):
        jc.models.regnet(depths=(1, 1), widths=(8,), group_width=8)
    with pytest.raises(TypeError, match=r"Call it: jc\.models\.resnet18\(\)"):
        jc.models.encoder_unet(jc.models.resnet18)
