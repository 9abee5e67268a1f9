"""From a picture as people keep it to uint8 pixels."""

import os
from typing import Any

import numpy as np

from jaxcnn import extras

#: Larger pictures are refused from their header, before they are decoded.
MOST_PIXELS = 80_000_000

Size = int | tuple[int, int]


def read_image(
    path: str | os.PathLike[str], size: Size, *, grey: bool = False, crop: bool = True
) -> np.ndarray:
    """One picture as uint8 `(height, width, 3)`, or with `grey` `(height, width, 1)`.

    It is turned upright by its EXIF tag, laid on white if it is transparent, and scaled to cover
    `size`. `crop` then keeps the middle; without it, the picture is stretched to fit.
    """
    pillow, operations = extras.require("PIL.Image", "data"), extras.require("PIL.ImageOps", "data")
    height, width = as_height_and_width(size)
    try:
        with pillow.open(path) as opened:
            if opened.width * opened.height > MOST_PIXELS:
                raise ValueError(f"{opened.width}×{opened.height} is past {MOST_PIXELS:,} pixels")
            # A large JPEG decodes faster at a fraction of its size; twice the target is ample.
            opened.draft(None, (2 * max(height, width),) * 2)
            image = upright(opened, "L" if grey else "RGB")
            resize = operations.fit if crop else pillow.Image.resize
            if image.size != (width, height):
                image = resize(image, (width, height), pillow.Resampling.BILINEAR)
            return np.array(image).reshape(height, width, -1)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def upright(image: Any, mode: str) -> Any:
    """A Pillow image as a viewer would show it, in `mode`: `"RGB"` or `"L"`."""
    pillow, operations = extras.require("PIL.Image", "data"), extras.require("PIL.ImageOps", "data")
    image.load()
    # PNG and PGM hold at most 16 bits, though Pillow may widen them.
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError("its 32-bit values have no known white level; convert it to 8 or 16 bits")
    if image.getexif().get(0x0112, 1) != 1:  # The orientation tag. Without it this only copies.
        image = operations.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16 bits at 255.
        image = pillow.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    elif image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def as_height_and_width(size: Size) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in sides):
        raise ValueError(f"size must be a positive integer or (height, width), but got {size!r}.")
    return int(sides[0]), int(sides[1])
