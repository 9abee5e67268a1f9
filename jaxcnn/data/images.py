"""From a picture as people keep it to uint8 pixels."""

import functools
import os
from collections.abc import Callable

import numpy as np

from jaxcnn import extras
from jaxcnn.data.depth import Range, require_range
from jaxcnn.data.viewing import as_shown, go_to_page
from jaxcnn.io.paths import local_path

#: Larger pictures are refused from their header, before they are decoded.
MOST_PIXELS = 80_000_000

Size = int | tuple[int, int]


def read_image(
    path: str | os.PathLike[str],
    size: Size,
    *,
    grey: bool = False,
    crop: bool = True,
    value_range: Range | None = None,
    page: int | None = None,
) -> np.ndarray:
    """One picture as uint8 `(height, width, 3)`, or with `grey` `(height, width, 1)`.

    It is what a viewer shows: upright, in sRGB and on white. It is scaled to cover `size`, and
    `crop` then keeps the middle; without it, the picture is stretched to fit.

    In a picture of more than 8 bits, `value_range` gives the values that become 0 and 255. By
    default they are the ends of its bit depth, and it is an error if that loses the picture.
    `page`, from 0, is needed for a file of several pages or frames.
    """
    return image_reader(size, grey=grey, crop=crop, value_range=value_range, page=page)(path)


def image_reader(
    size: Size, *, grey: bool, crop: bool, value_range: Range | None, page: int | None
) -> Callable[[str | os.PathLike[str]], np.ndarray]:
    """`read_image` with these options, which are checked now."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in sides):
        raise ValueError(f"size must be a positive integer or (height, width), but got {size!r}.")
    if page is not None and not (isinstance(page, int | np.integer) and page >= 0):
        raise ValueError(f"page must be an integer from 0, but got {page!r}.")
    require_range(value_range)
    height, width = map(int, sides)
    return functools.partial(_read, height, width, grey, crop, value_range, page)


def _read(
    height: int,
    width: int,
    grey: bool,
    crop: bool,
    value_range: Range | None,
    page: int | None,
    path: str | os.PathLike[str],
) -> np.ndarray:
    pillow, operations = extras.require("PIL.Image", "data"), extras.require("PIL.ImageOps", "data")
    try:
        # Given a name, Pillow may map the file, and then scrambles a TIFF that is turned.
        with local_path(path).open("rb") as file, pillow.open(file) as opened:
            go_to_page(opened, page)
            if opened.width * opened.height > MOST_PIXELS:
                raise ValueError(f"{opened.width}×{opened.height} is past {MOST_PIXELS:,} pixels")
            # A large JPEG decodes faster at a fraction of its size; twice the target is ample.
            opened.draft(None, (2 * max(height, width),) * 2)
            image = as_shown(opened, "L" if grey else "RGB", value_range)
            resize = operations.fit if crop else pillow.Image.resize
            if image.size != (width, height):
                image = resize(image, (width, height), pillow.Resampling.BILINEAR)
            return np.array(image).reshape(height, width, -1)
    except pillow.UnidentifiedImageError as error:
        raise ValueError(f"Cannot read the image {path}: Pillow knows no such format.") from error
    except Exception as error:  # Pillow's decoders raise all sorts for a damaged file.
        raise ValueError(f"Cannot read the image {path}: {str(error).rstrip('.')}.") from error
