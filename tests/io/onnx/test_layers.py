"""Every layer and architecture, in ONNX Runtime."""

import jax
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn import models
from jaxcnn.models.timm_config import ARCHITECTURES
from tests.helpers import normal
from tests.io.onnx.common import Exported
from tests.layers.catalogue import CATALOGUE

thorough = pytest.mark.thorough


def side_by_side(layers):
    """One model, so that one compilation serves all the layers."""
    return jc.parallel(**layers, merge="dict")


@pytest.mark.parametrize("shape", sorted({shape for _, shape in CATALOGUE.values()}), ids=str)
def test_every_layer_at_another_batch_size(shape):
    layers = {name: make(0.3) for name, (make, its) in CATALOGUE.items() if its == shape}
    Exported(side_by_side(layers), (1, *shape[1:])).check(normal(*shape))


@thorough
def test_every_layer_after_a_convolution():
    """There the graph has the channels first."""
    shape = CATALOGUE["conv"][1]
    layers = {name: make(0.3) for name, (make, its) in CATALOGUE.items() if len(its) in (2, 4)}
    layers["monarch_dense"] = jc.serial(jc.conv(4, 1), layers["monarch_dense"])
    model = jc.serial(jc.conv(3, 3), side_by_side(layers))
    Exported(model, shape).check(normal(3, *shape[1:]))


def test_recurrent_layers_with_a_carry():
    layers = {
        "rnn": jc.rnn(3, activation=jax.nn.relu, carry=True),
        "own": jc.rnn(3, activation=jax.numpy.sin, reverse=True, carry=True),
        "gru": jc.gru(3, reverse=True, use_bias=False, carry=True),
        "lstm": jc.module(
            lambda m, x: m.cell((x[0], (x[1], -x[1]))), cell=jc.lstm(3, reverse=True, carry=True)
        ),
    }
    exported = Exported(side_by_side(layers), ((1, 4, 2), (1, 3)), free_size=True)
    exported.check((normal(2, 6, 2), normal(2, 3)))
    assert [exported.counts[kind] for kind in ("RNN", "GRU", "LSTM", "Loop")] == [1, 1, 1, 1]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=thorough) for seed in range(1, 7))])
def test_random_models(seed):
    rng = np.random.default_rng(seed)
    wrappers = jc.serial, jc.remat, jc.frozen, lambda one: jc.parallel(one, one, merge="sum")
    layers = []
    for name in rng.choice(sorted(CATALOGUE), 3):
        make, shape = CATALOGUE[name]
        layers += [jc.flatten(), jc.dense(int(np.prod(shape[1:]))), jc.reshape(shape[1:])]
        if len(shape) > 2:  # This leaves the channels first in the graph.
            layers += [jc.conv(shape[-1], (2,) * (len(shape) - 2)), jc.batch_norm()]
        layers.append(wrappers[rng.integers(4)](make(0.3)))
    Exported(jc.serial(*layers), (1, 5)).check(normal(int(rng.integers(2, 6)), 5))


SMALL = {
    "resnet": lambda: models.resnet(4, depths=(1, 1), width=8),
    "convnext": lambda: models.convnext(4, depths=(1, 1), width=8),
    "pointwise": lambda: jc.serial(jc.depthwise_conv(3, stride=16), jc.relu(), jc.conv(4, 1)),
}
FAMILIES = {
    "mlp": models.mlp,
    "lenet": models.lenet,
    "convnet": models.convnet,
    "googlenet": lambda: at_every_depth(models.googlenet()),
    "unet": lambda: models.unet(width=4, depth=2),
    "encoder_unet": lambda: models.encoder_unet(SMALL["resnet"]()),
    "feature_pyramid": lambda: models.feature_pyramid(SMALL["convnext"](), width=8),
    "vgg": lambda: models.vgg(4, depths=(1, 1), width=1),
    "sliding_vgg": lambda: models.vgg(4, depths=(1, 1), width=1, sliding=True),
    "densenet": lambda: models.densenet(4, depths=(2, 2)),
    "mobilenet_v3": lambda: at_every_depth(models.mobilenet_v3_small()),
    "efficientnet": lambda: at_every_depth(models.efficientnet_b0()),
    "regnet": lambda: at_every_depth(ARCHITECTURES["regnety_002"]()),
}


def at_every_depth(model):
    """With random weights, little of the input reaches the logits of a deep model."""
    return jc.features(model, [*models.feature_paths(model), "head"])


@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(n, marks=thorough) for n in FAMILIES)])
def test_architectures(name):
    exported = Exported((SMALL | FAMILIES)[name](), (1, 32, 32, 3)).check(normal(2, 32, 32, 3))
    if "LayerNormalization" not in exported.operators:
        # One brings the channels first, and one may take them back for each output.
        assert exported.counts["Transpose"] <= 1 + len(exported.graph.output)
