import functools

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn import models
from jaxcnn.core.paths import walk
from tests.helpers import KEY, normal


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("vgg11", 132_863_336),
        ("vgg13", 133_047_848),
        ("vgg16", 138_357_544),
        ("vgg19", 143_667_240),
        ("googlenet", 6_624_904),
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("convnext_atto", 3_695_520),
    ],
)
def test_published_parameter_counts(name, count):
    model = getattr(models, name)(classes=1000)
    params, _ = jax.eval_shape(lambda: model.init(KEY, (1, 224, 224, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    assert list(model.children)[-1] == "head"


REDUCED = {
    "mlp": functools.partial(models.mlp, widths=[16]),
    "lenet": models.lenet,
    "convnet": functools.partial(models.convnet, widths=(4, 8), hidden=32, rate=0.1, norm=True),
    "vgg": functools.partial(models.vgg11, width=4, rate=0.0),
    "googlenet": functools.partial(models.googlenet, width=4, rate=0.0),
    "resnet": functools.partial(models.resnet, depths=(1, 1), width=4, small_images=True),
    "bottleneck resnet": functools.partial(models.resnet, depths=(2, 1), width=4, bottleneck=True),
    "convnext": functools.partial(models.convnext, depths=(1, 1), width=8, rate=0.1),
    "unet": functools.partial(models.unet, width=4, depth=1),
}


@pytest.mark.parametrize("name", REDUCED)
def test_each_overfits_a_batch_and_lowers_to_xlas_convolution(name):
    model, x = REDUCED[name](4), normal(8, 32, 32, 3)
    y = x.argmax(-1) if name == "unet" else np.arange(8) % 4
    init, step = jc.trainer(model, optax.adam(1e-3 if name == "vgg" else 1e-2))
    # Compiling is most of the cost, and one trace serves all three platforms.
    rough = {"xla_backend_optimization_level": 0}
    carry = jax.jit(init, compiler_options=rough)(KEY, x)
    traced = jax.jit(step).trace(carry, (x, y), KEY)

    convolutions = sum(
        isinstance(layer.op, jc.ops.Conv | jc.ops.ConvTranspose) for _, layer in walk(model)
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
