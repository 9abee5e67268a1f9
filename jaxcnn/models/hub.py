"""timm's published ImageNet weights, from the Hugging Face hub or from a folder."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxcnn import extras
from jaxcnn.core.combinators import serial
from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.core.matching import with_weights
from jaxcnn.data.viewing import as_shown
from jaxcnn.io.paths import local_path
from jaxcnn.io.pytorch import from_torch
from jaxcnn.layers.scaling import normalize, rescale
from jaxcnn.models.convnext import convnext, convnext_atto, convnext_tiny
from jaxcnn.models.resnet import resnet18, resnet34, resnet50, resnet101
from jaxcnn.models.vgg import vgg11, vgg13, vgg16, vgg19

_VGGS = {"vgg11": vgg11, "vgg13": vgg13, "vgg16": vgg16, "vgg19": vgg19}
ARCHITECTURES: dict[str, Callable[..., Layer]] = {
    "resnet18": resnet18,
    "resnet34": resnet34,
    "resnet50": resnet50,
    "resnet101": resnet101,
    **{name: partial(build, sliding=True) for name, build in _VGGS.items()},
    **{f"{name}_bn": partial(build, norm=True, sliding=True) for name, build in _VGGS.items()},
    "convnext_atto": convnext_atto,
    "convnext_femto": partial(convnext_atto, width=48),
    "convnext_pico": partial(convnext_atto, width=64),
    "convnext_nano": partial(convnext, depths=(2, 2, 8, 2), width=80),
    "convnext_tiny": convnext_tiny,
    "convnext_small": partial(convnext, depths=(3, 3, 27, 3)),
    "convnext_base": partial(convnext, depths=(3, 3, 27, 3), width=128),
}


@dataclass(frozen=True, repr=False)
class Pretrained:
    """A model with its weights. It takes 0–255 images, through `scale`, `body` and `head`."""

    #: Its `init` gives the published weights, so `fit` and `sweep` start from them.
    model: Layer
    params: Params
    state: State
    #: The side of the square images that it was trained on.
    size: int
    #: The share of the resized picture's shorter side that the crop keeps.
    crop_share: float
    interpolation: str

    def preprocess(self, image: Any) -> np.ndarray:
        """A Pillow image, resized and centre-cropped as the model's config says: uint8 RGB."""
        pillow = extras.require("PIL.Image", "data")
        if not isinstance(image, pillow.Image):
            raise TypeError(
                f"Expected a Pillow image, but got a {type(image).__name__}. See Image.fromarray."
            )
        image, shorter = as_shown(image, "RGB"), int(self.size / self.crop_share)
        sides = [int(shorter * side / min(image.size)) for side in image.size]
        resized = image.resize(sides, pillow.Resampling[self.interpolation.upper()])
        left, top = (round((side - self.size) / 2) for side in sides)
        return np.array(resized.crop((left, top, left + self.size, top + self.size)))

    def __repr__(self) -> str:
        return f"Pretrained(size={self.size}, head={self.model.children['head']})"


def pretrained(name: str | os.PathLike[str]) -> Pretrained:
    """A timm model by its name on the hub, such as `"timm/resnet18.a1_in1k"`, or from a folder.

    A folder holds the hub's `config.json` and `model.safetensors`.
    """
    config = json.loads(_fetch(name, "config.json").read_bytes())
    architecture = config.get("architecture") if isinstance(config, dict) else None
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ValueError(
            f"{name} has the architecture {architecture!r}, but jaxcnn knows timm's "
            f"{', '.join(ARCHITECTURES)}."
        )
    try:
        settings = config["pretrained_cfg"]
        mean, std, (channels, height, width) = (settings[k] for k in ("mean", "std", "input_size"))
        crop = settings.get("crop_pct") or 0.875, settings["interpolation"]
        classes = config["num_classes"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The config.json of {name} is not timm's: {error!r}.") from error
    if (
        height != width
        or settings.get("crop_mode", "center") != "center"
        or config.get("model_args")
    ):
        raise ValueError(f"{name} needs preprocessing or model_args that jaxcnn does not have.")

    scale = serial(rescale(1 / 255), normalize(tuple(mean), tuple(std)))
    model = serial(scale=scale, **ARCHITECTURES[architecture](classes).children)
    weights = _fetch(name, "model.safetensors")
    try:
        tensors = safetensors.numpy.load_file(weights)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{weights} is cut off or damaged ({error}).") from error
    params, state = from_torch(model, (1, height, width, channels), tensors)
    return Pretrained(with_weights(model, params, state), params, state, height, *crop)


def _fetch(name: str | os.PathLike[str], file: str) -> Path:
    folder = local_path(name)
    if folder.is_dir() or not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        if not (folder / file).is_file():
            raise FileNotFoundError(
                f"There is no {folder / file}. A name on the hub is like 'timm/resnet18.a1_in1k'."
            )
        return folder / file
    return Path(extras.require("huggingface_hub", "hub").hf_hub_download(name, file))
