"""What timm's `config.json` says about a checkpoint, and the architectures that it may name."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jaxcnn.core.layer import Layer
from jaxcnn.models.convnext import convnext, convnext_atto, convnext_tiny
from jaxcnn.models.densenet import densenet121, densenet161, densenet169, densenet201
from jaxcnn.models.efficientnet import (
    efficientnet_b0,
    efficientnet_b1,
    efficientnet_b2,
    efficientnet_b3,
    efficientnet_b4,
)
from jaxcnn.models.mobilenet import mobilenet_v2, mobilenet_v3_large, mobilenet_v3_small
from jaxcnn.models.preprocessing import CROP_MODES, INTERPOLATIONS
from jaxcnn.models.regnet import X_DESIGNS, Y_DESIGNS, regnet_x, regnet_y
from jaxcnn.models.resnet import (
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    resnext50,
    resnext101,
    wide_resnet50,
    wide_resnet101,
)
from jaxcnn.models.vgg import vgg11, vgg13, vgg16, vgg19

_VGGS = {"vgg11": vgg11, "vgg13": vgg13, "vgg16": vgg16, "vgg19": vgg19}
#: By exact name. Variants such as `tf_efficientnet_b0` have weights of the same shapes, and
#: compute something else with them.
ARCHITECTURES: dict[str, Callable[..., Layer]] = {
    "resnet18": resnet18,
    "resnet34": resnet34,
    "resnet50": resnet50,
    "resnet101": resnet101,
    "resnet152": resnet152,
    "resnext50_32x4d": resnext50,
    **{f"resnext101_32x{n}d": partial(resnext101, group_width=n) for n in (4, 8, 16, 32)},
    "resnext101_64x4d": partial(resnext101, groups=64, group_width=4),
    "wide_resnet50_2": wide_resnet50,
    "wide_resnet101_2": wide_resnet101,
    **{name: partial(build, sliding=True) for name, build in _VGGS.items()},
    **{f"{name}_bn": partial(build, norm=True, sliding=True) for name, build in _VGGS.items()},
    "convnext_atto": convnext_atto,
    "convnext_femto": partial(convnext_atto, width=48),
    "convnext_pico": partial(convnext_atto, width=64),
    "convnext_nano": partial(convnext, depths=(2, 2, 8, 2), width=80),
    "convnext_tiny": convnext_tiny,
    "convnext_small": partial(convnext, depths=(3, 3, 27, 3)),
    "convnext_base": partial(convnext, depths=(3, 3, 27, 3), width=128),
    "densenet121": densenet121,
    "densenet161": densenet161,
    "densenet169": densenet169,
    "densenet201": densenet201,
    **{f"mobilenetv2_{n:03}": partial(mobilenet_v2, width=n / 100) for n in (50, 75, 100, 140)},
    **{
        f"mobilenetv3_small_{n:03}": partial(mobilenet_v3_small, width=n / 100)
        for n in (50, 75, 100)
    },
    **{f"mobilenetv3_large_{n:03}": partial(mobilenet_v3_large, width=n / 100) for n in (75, 100)},
    "efficientnet_b0": efficientnet_b0,
    "efficientnet_b1": efficientnet_b1,
    "efficientnet_b2": efficientnet_b2,
    "efficientnet_b3": efficientnet_b3,
    "efficientnet_b4": efficientnet_b4,
    **{f"regnetx_{round(10 * size):03}": partial(regnet_x, gflops=size) for size in X_DESIGNS},
    **{f"regnety_{round(10 * size):03}": partial(regnet_y, gflops=size) for size in Y_DESIGNS},
}

#: These `model_args` act only in training.
_REGULARISERS = ("drop_rate", "drop_path_rate", "drop_block_rate")


@dataclass(frozen=True)
class Config:
    architecture: str
    #: The head's outputs; 0 if there is no head.
    outputs: int
    class_names: list[str] | None
    channels: int
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_share: float
    crop_mode: str
    interpolation: str


def read_config(path: Path, name: str) -> Config:
    """The config of the checkpoint `name`, or an error if jaxcnn cannot compute what it asks."""
    try:
        given = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut off or damaged ({error}).") from error
    architecture = given.get("architecture") if isinstance(given, dict) else None
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ValueError(
            f"{name} has the architecture {architecture!r}, but jaxcnn knows timm's "
            f"{', '.join(ARCHITECTURES)}."
        )
    try:
        config = _parse(given)
        unsupported = _unsupported(given, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The config.json of {name} is not timm's: {error!r}.") from error
    if unsupported:
        raise ValueError(f"{name} needs {' and '.join(unsupported)}, which jaxcnn does not have.")
    return config


def _parse(given: Mapping[str, Any]) -> Config:
    settings, outputs = given["pretrained_cfg"], given["num_classes"]
    channels, size, _ = settings["input_size"]
    return Config(
        architecture=given["architecture"],
        outputs=outputs,
        class_names=_class_names(given.get("label_names") or settings.get("label_names"), outputs),
        channels=(given.get("model_args") or {}).get("in_chans", channels),
        size=size,
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
        crop_share=settings.get("crop_pct") or 0.875,
        crop_mode=settings.get("crop_mode") or "center",
        interpolation=settings["interpolation"],
    )


def _class_names(labels: list[str] | dict[str, str] | None, outputs: int) -> list[str] | None:
    """A name for each output. Names that were left over from another head are dropped."""
    if isinstance(labels, dict):  # By number, and maybe with gaps.
        if max(map(int, labels), default=outputs) >= outputs:
            return None
        labels = [labels.get(number, number) for number in map(str, range(outputs))]
    return [str(label) for label in labels] if labels and len(labels) == outputs else None


def _unsupported(given: Mapping[str, Any], config: Config) -> list[str]:
    found = []
    harmless = {"global_pool": "avg", "in_chans": config.channels, "num_classes": config.outputs}
    for argument, value in (given.get("model_args") or {}).items():
        if argument not in _REGULARISERS and (argument, value) not in harmless.items():
            found.append(f"model_args with {argument}={value!r}")
    if given.get("global_pool", "avg") != "avg":
        found.append(f"the global_pool {given['global_pool']!r}")
    _, height, width = given["pretrained_cfg"]["input_size"]
    if height != width:
        found.append(f"a crop of {height}×{width}")
    if config.crop_mode not in CROP_MODES:
        found.append(f"the crop_mode {config.crop_mode!r}")
    if config.interpolation not in INTERPOLATIONS:
        found.append(f"the interpolation {config.interpolation!r}")
    if not {len(config.mean), len(config.std)} <= {1, config.channels}:
        found.append(f"the mean {config.mean} and std {config.std} for {config.channels} channels")
    return found
