"""A checkpoint in timm's form that needs no download."""

import json

import numpy as np
import safetensors.numpy

import jaxcnn as jc
from jaxcnn.models.timm_config import ARCHITECTURES
from tests.helpers import normal

SETTINGS = {
    "input_size": [3, 32, 32],
    "crop_pct": 0.5,
    "interpolation": "bicubic",
    "mean": [0.25, 0.5, 0.75],
    "std": [0.25] * 3,
}


def write_timm_folder(folder, monkeypatch, settings=(), **config):
    """A one-block ResNet under the name of a real one. The arguments change its config."""
    monkeypatch.setitem(
        ARCHITECTURES, "resnet18", lambda classes: jc.models.resnet(classes, depths=(1,), width=8)
    )
    config = {"architecture": "resnet18", "num_classes": 5} | config
    tensors = {"fc.weight": normal(5, 8), "fc.bias": normal(5)} if config["num_classes"] else {}
    shapes = {"conv1": (8, 3, 7, 7), "layer1.0.conv1": (8, 8, 3, 3), "layer1.0.conv2": (8, 8, 3, 3)}
    for seed, (conv, shape) in enumerate(shapes.items()):
        tensors[f"{conv}.weight"] = normal(*shape, seed=seed) / 8
        for name, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 2)):
            tensors[f"{conv.replace('conv', 'bn')}.{name}"] = np.full(8, value, np.float32)
    folder.mkdir(exist_ok=True)
    config["pretrained_cfg"] = SETTINGS | dict(settings)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return tensors
