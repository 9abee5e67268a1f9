"""From a picture as people keep it to uint8 pixels."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxcnn import extras
from jaxcnn.data.depth import Range, require_range
from jaxcnn.data.viewing import as_shown, go_to_page, turn_of, turned_size
from jaxcnn.io.paths import PathLike, local_path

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


class Frame(NamedTuple):
    """How a picture stands before it is resized, which its mask must match."""

    #: `(width, height)` when upright.
    size: tuple[int, int]
    #: What makes the stored pixels upright, as Pillow names it.
    turn: str | None


@dataclass(frozen=True)
class ImageReader:
    """Gives a file's pixels, with `read_image`'s options."""

    height: int
    width: int
    grey: bool
    crop: bool
    value_range: Range | None
    page: int | None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 1 if self.grey else 3

    def __call__(self, picture: Any) -> np.ndarray:
        """The pixels of the file at a path, or of a Pillow image."""
        if not isinstance(picture, extras.require("PIL.Image", "data").Image):
            return self.with_frame(picture)[0]
        image = as_shown(picture, "L" if self.grey else "RGB", self.value_range)
        return np.array(self.resize(image, "BILINEAR")).reshape(self.shape)

    def with_frame(self, path: PathLike) -> tuple[np.ndarray, Frame]:
        with open_picture(path, self.page) as opened:
            # A large JPEG decodes faster at a fraction of its size; twice the target is ample.
            image, frame = self._decode(opened, 2 * max(self.height, self.width))
            return np.array(self.resize(image, "BILINEAR")).reshape(self.shape), frame

    def check(self, path: PathLike) -> Frame:
        """Raise what reading would. A JPEG is decoded to its end, but at its smallest scale."""
        with open_picture(path, self.page) as opened:
            return self._decode(opened, 1)[1]

    def resize(self, image: Any, method: str) -> Any:
        """A Pillow image at this size. Images and their masks both come through here."""
        size = self.width, self.height
        if image.size == size:
            return image
        resampling = extras.require("PIL.Image", "data").Resampling[method]
        if self.crop:
            return extras.require("PIL.ImageOps", "data").fit(image, size, resampling)
        return image.resize(size, resampling)

    def _decode(self, opened: Any, least_side: int) -> tuple[Any, Frame]:
        # Pillow turns a TIFF itself, and drops the tag as it loads.
        size, tiff_turn = opened.size, turn_of(opened) if opened.format == "TIFF" else None
        opened.draft(None, (least_side, least_side))
        image = as_shown(opened, "L" if self.grey else "RGB", self.value_range)
        turn = turn_of(opened)
        return image, Frame(turned_size(size, turn), turn or tiff_turn)


def image_reader(
    size: Size, *, grey: bool, crop: bool, value_range: Range | None, page: int | None
) -> ImageReader:
    """`read_image` with these options, which are checked now."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in sides):
        raise ValueError(f"size must be a positive integer or (height, width), but got {size!r}.")
    if page is not None and not (isinstance(page, int | np.integer) and page >= 0):
        raise ValueError(f"page must be an integer from 0, but got {page!r}.")
    require_range(value_range)
    height, width = map(int, sides)
    if height * width > MOST_PIXELS:
        raise ValueError(f"A size of {size!r} is past {MOST_PIXELS:,} pixels.")
    return ImageReader(height, width, grey, crop, value_range, page)


@contextlib.contextmanager
def open_picture(path: PathLike, page: int | None, role: str = "image") -> Iterator[Any]:
    """A file as a Pillow image, not yet decoded. Any error while it is open names the file."""
    pillow = extras.require("PIL.Image", "data")
    try:
        # Given a name, Pillow may map the file, and then scrambles a TIFF that is turned.
        with local_path(path).open("rb") as file, pillow.open(file) as opened:
            go_to_page(opened, page)
            if opened.width * opened.height > MOST_PIXELS:
                raise ValueError(f"{opened.width}×{opened.height} is past {MOST_PIXELS:,} pixels")
            yield opened
    except FileNotFoundError as error:
        raise ValueError(f"Cannot read the {role} {path}: the file is missing.") from error
    except pillow.UnidentifiedImageError as error:
        raise ValueError(f"Cannot read the {role} {path}: Pillow knows no such format.") from error
    except Exception as error:  # Pillow's decoders raise all sorts for a damaged file.
        raise ValueError(f"Cannot read the {role} {path}: {str(error).rstrip('.')}.") from error
