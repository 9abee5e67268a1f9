"""timm's published ImageNet weights, from the Hugging Face hub or from a folder."""

import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxcnn import extras
from jaxcnn.core import ops
from jaxcnn.core.combinators import serial
from jaxcnn.core.layer import Layer, Params, State, output_shape
from jaxcnn.core.matching import with_weights
from jaxcnn.core.paths import flatten_paths, join, unflatten_paths, walk
from jaxcnn.core.settings import require_int
from jaxcnn.io.paths import local_path
from jaxcnn.io.pytorch import from_torch
from jaxcnn.layers.dense import dense
from jaxcnn.layers.scaling import normalize, rescale
from jaxcnn.layers.shaping import identity
from jaxcnn.models.preprocessing import ResizeAndCrop
from jaxcnn.models.timm_config import ARCHITECTURES, Config, read_config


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
    #: `"center"` keeps a picture's proportions, and `"squash"` makes it square before the crop.
    crop_mode: str = "center"
    channels: int = 3
    #: A name for each of the head's outputs, if they are known.
    classes: list[str] | None = None

    @property
    def preprocess(self) -> ResizeAndCrop:
        """The function from a Pillow image to uint8 pixels, resized and cropped as in training."""
        crop = self.size, self.crop_share, self.interpolation, self.crop_mode
        return ResizeAndCrop(*crop, self.channels)

    def __repr__(self) -> str:
        return f"Pretrained(size={self.size}, head={self.model.children['head']})"


def pretrained(
    name: str | os.PathLike[str], classes: int | Sequence[str] | None = None, channels: int = 3
) -> Pretrained:
    """A timm model by its name on the hub, such as `"timm/resnet18.a1_in1k"`, or from a folder.

    Args:
        name: On the hub, or a folder that holds the hub's `config.json` and `model.safetensors`.
        classes: The number of classes, or their names, for a new head that `fit` draws from its
            key. With 0 there is no head, and the model gives the pooled features.
        channels: Those of your images. The first convolution's filters are summed for one channel,
            and else repeated in turn and scaled to keep the size of their response.
    """
    require_int("channels", channels)
    outputs, class_names = (None, None) if classes is None else _count_and_names(classes)
    config = read_config(_fetch(name, "config.json"), os.fspath(name))
    body = ARCHITECTURES[config.architecture](1).children["body"]
    params, state = _load(_fetch(name, "model.safetensors"), config, body)
    if channels != config.channels:
        params = _with_channels(body, params, channels)

    scale = serial(rescale(1 / 255), normalize(*_statistics(config, channels)))
    if outputs is None:
        head, class_names = _head(config.outputs), config.class_names
        model = with_weights(serial(scale=scale, body=body, head=head), params, state)
    else:
        params.pop("head", None)
        trunk, head = with_weights(serial(scale=scale, body=body), params, state), _head(outputs)
        model = serial(**trunk.children, head=head)
        if outputs:
            pooled = output_shape(trunk, params, state, (1, config.size, config.size, channels))
            params["head"], _ = head.init(jax.random.key(0), pooled)
    crop = config.size, config.crop_share, config.interpolation, config.crop_mode
    return Pretrained(model, params, state, *crop, channels, class_names)


def _count_and_names(classes: int | Sequence[str]) -> tuple[int, list[str] | None]:
    if np.ndim(classes) != 1 or not np.size(classes):
        return require_int("classes", classes, least=0), None
    names = [str(name) for name in np.asarray(classes)]
    return len(names), names


def _head(outputs: int) -> Layer:
    return dense(outputs) if outputs else identity()


def _load(path: Path, config: Config, body: Layer) -> tuple[Params, State]:
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged ({error}).") from error
    tensors = {_in_series(name): tensor for name, tensor in tensors.items()}
    model = serial(body=body, head=_head(config.outputs))
    try:
        return from_torch(model, (1, config.size, config.size, config.channels), tensors)
    except ValueError as error:
        raise ValueError(f"{path} does not hold timm's {config.architecture}. {error}") from error


def _in_series(name: str) -> str:
    """The file is sorted, and DenseNet's last norm has the shape of the third transition's."""
    return name.replace("features.norm5.", "features.transition4.norm.")


def _with_channels(body: Layer, params: Params, channels: int) -> Params:
    first = next(path for path, layer in walk(body, "body") if isinstance(layer.op, ops.Conv))
    leaves, path = flatten_paths(params), join(first, "kernel")
    kernel = leaves[path]
    published = kernel.shape[-2]
    if channels == 1:
        leaves[path] = kernel.sum(-2, keepdims=True)
    else:
        leaves[path] = kernel[..., jnp.arange(channels) % published, :] * (published / channels)
    return unflatten_paths(leaves)


def _statistics(config: Config, channels: int) -> list[tuple[float, ...]]:
    """The mean and the deviation of each channel, paired up as `_with_channels` pairs filters."""
    if channels == 1:
        return [(statistics.fmean(values),) for values in (config.mean, config.std)]
    return [
        tuple(values[channel % len(values)] for channel in range(channels))
        for values in (config.mean, config.std)
    ]


def _fetch(name: str | os.PathLike[str], file: str) -> Path:
    folder = local_path(name)
    if folder.is_dir() or not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        if not (folder / file).is_file():
            raise FileNotFoundError(
                f"There is no {folder / file}. A name on the hub is like 'timm/resnet18.a1_in1k'."
            )
        return folder / file
    return Path(extras.require("huggingface_hub", "hub").hf_hub_download(name, file))
