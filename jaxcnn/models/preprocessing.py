"""Pictures resized and cropped as timm does for evaluation."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcnn import extras
from jaxcnn.core.settings import require_choice, require_int, require_number
from jaxcnn.data.images import MOST_PIXELS, open_picture
from jaxcnn.data.viewing import as_shown

CROP_MODES = ("center", "squash")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
_PICTURE_MODES = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class ResizeAndCrop:
    """A function from a Pillow image, or its file, to uint8. The settings are `Pretrained`'s."""

    size: int
    crop_share: float
    interpolation: str
    crop_mode: str
    channels: int

    def __post_init__(self) -> None:
        require_int("size", self.size)
        require_number("crop_share", self.crop_share, self.size / math.sqrt(MOST_PIXELS))
        require_choice("interpolation", self.interpolation, INTERPOLATIONS)
        require_choice("crop_mode", self.crop_mode, CROP_MODES)
        require_int("channels", self.channels)
        if self.size**2 > MOST_PIXELS:
            raise ValueError(f"A size of {self.size} is past {MOST_PIXELS:,} pixels.")

    def __call__(self, image: Any) -> np.ndarray:
        pillow = extras.require("PIL.Image", "data")
        if isinstance(image, str | os.PathLike):
            with open_picture(image, page=None) as opened:
                return self(opened)
        if not isinstance(image, pillow.Image):
            raise TypeError(
                f"Expected a Pillow image, but got a {type(image).__name__}. See Image.fromarray."
            )
        if self.channels not in _PICTURE_MODES:
            raise ValueError(
                f"Pictures are grey or RGB, but the model takes {self.channels} channels. Give it "
                f"arrays of your own, with values from 0 to 255."
            )
        image = as_shown(image, _PICTURE_MODES[self.channels])
        shorter = int(self.size / self.crop_share)
        if self.crop_mode == "squash":
            sides = [shorter, shorter]
        else:
            sides = [int(shorter * side / min(image.size)) for side in image.size]
        resized = image.resize(sides, pillow.Resampling[self.interpolation.upper()])
        left, top = (round((side - self.size) / 2) for side in sides)
        return np.atleast_3d(np.array(resized.crop((left, top, left + self.size, top + self.size))))
