"""From a mask as people keep it to class numbers that line up with its image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcnn.data.depth import has_deep_colour, netpbm_white, shallow_white
from jaxcnn.data.images import Frame, ImageReader, open_picture
from jaxcnn.data.viewing import turn_of, turned, turned_size
from jaxcnn.io.paths import PathLike

Color = int | Sequence[int]
#: The colour of each class in turn, or the class number of each colour.
Colors = Sequence[Color] | Mapping[Any, int]

_LOSSY_FORMATS = ("JPEG", "MPO")


@dataclass(frozen=True, eq=False)
class MaskReader:
    """Gives a mask's values as int32 `(height, width)`, cropped and resized as `images` does."""

    images: ImageReader
    #: A row of red, green, blue and class number for each colour, if colours tell the classes.
    colors: np.ndarray | None
    drawn_on: str | None

    def __call__(self, path: PathLike, frame: Frame | None) -> np.ndarray:
        """`frame` is that of the mask's image, or `None` if that cannot be read."""
        with open_picture(path, self.images.page, "mask") as opened:
            is_lossy = opened.format in _LOSSY_FORMATS
            if is_lossy and self.colors is None:
                raise ValueError(
                    "JPEG has blurred its values. Pass colors=, such as [0, 255] for black and "
                    "white, and each pixel gets the class of the nearest"
                )
            if has_deep_colour(opened):
                raise ValueError("it has 16-bit colour. Save it with one channel")
            white = shallow_white(opened) or netpbm_white(opened)
            mask = self.images.resize(self._upright(opened, frame), "NEAREST")
            if self.colors is None:
                return _values(mask, white)
            return _classes_by_color(mask, self.colors, is_lossy)

    def _upright(self, mask: Any, frame: Frame | None) -> Any:
        tiff_turn = turn_of(mask) if mask.format == "TIFF" else None  # Pillow makes it on loading.
        mask.load()
        turn = turn_of(mask)
        if frame is None:
            return mask
        if frame.turn and not (turn or tiff_turn) and self._is_on_stored_pixels(mask.size, frame):
            turn = frame.turn
        if (size := turned_size(mask.size, turn)) != frame.size:
            raise ValueError(
                f"it is {size[0]}×{size[1]}, but its image is {frame.size[0]}×{frame.size[1]}"
            )
        return turned(mask, turn)

    def _is_on_stored_pixels(self, size: tuple[int, int], frame: Frame) -> bool:
        """Whether a mask with no EXIF tag needs the turn that its image's tag asks for."""
        stored_size = turned_size(frame.size, frame.turn)
        if size != stored_size or stored_size != frame.size:
            return size == stored_size
        if self.drawn_on is None:
            raise ValueError(
                "its image is turned by an EXIF tag, and it fits either way. Pass "
                'drawn_on="upright" if it was drawn on what a viewer shows, or drawn_on="stored"'
            )
        return self.drawn_on == "stored"


def mask_reader(images: ImageReader, colors: Colors | None, drawn_on: str | None) -> MaskReader:
    if drawn_on not in (None, "upright", "stored"):
        raise ValueError(f'drawn_on must be "upright" or "stored", but got {drawn_on!r}.')
    return MaskReader(images, None if colors is None else _color_table(colors), drawn_on)


def _color_table(colors: Colors) -> np.ndarray:
    wrong = ValueError(
        f"colors must list a different grey or (red, green, blue), from 0 to 255, for each class, "
        f"or map those to class numbers, but got {colors!r:.200}."
    )
    try:
        numbers = colors.values() if isinstance(colors, Mapping) else range(len(colors))
        rows = zip(colors, numbers, strict=True)
        table = np.array([[*np.broadcast_to(color, 3), number] for color, number in rows])
    except (TypeError, ValueError):
        raise wrong from None
    if table.dtype.kind not in "iu" or isinstance(colors, set | frozenset):
        raise wrong
    if len(np.unique(table[:, :3], axis=0)) < len(table) or (table[:, :3] >> 8).any():
        raise wrong
    return table.astype(np.int32)


def _values(mask: Any, white: int | None) -> np.ndarray:
    """The numbers that the file stores: a palette's indices, or greys."""
    values = np.asarray(mask)
    if values.ndim == 3:
        values = _without_alpha(values, mask.mode)
        if (values != values[..., :1]).any():
            raise ValueError(
                "it holds colours, not class numbers. Pass colors=, with each class's "
                "(red, green, blue)"
            )
        values = values[..., 0]
    if white:
        values = np.round(values * (white / (2**16 - 1 if mask.mode == "I" else 255)))
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise ValueError("its values are not all whole numbers")
    return (values != 0 if values.dtype == bool else values).astype(np.int32)


def _without_alpha(values: np.ndarray, mode: str) -> np.ndarray:
    if mode[-1] != "A":
        return values
    colours, alpha = values[..., :-1], values[..., -1]
    if np.ptp(alpha) and not np.ptp(colours, axis=(0, 1)).any():
        raise ValueError("only its alpha channel varies. Save that channel as the mask")
    return colours


def _classes_by_color(mask: Any, table: np.ndarray, is_lossy: bool) -> np.ndarray:
    if mask.mode[0] in "IF":
        raise ValueError("colors= is for masks of 8 bits a channel, and it has more")
    pixels = _without_alpha(np.asarray(mask.convert("RGBA")), "RGBA").astype(np.int32)
    codes = pixels[..., 0] << 16 | pixels[..., 1] << 8 | pixels[..., 2]
    _, firsts, positions = np.unique(codes, return_index=True, return_inverse=True)
    found = pixels.reshape(-1, 3)[firsts]
    distances = ((found[:, None] - table[None, :, :3]) ** 2).sum(-1)
    if not is_lossy and distances.min(1).any():
        unknown = tuple(found[distances.min(1).argmax()].tolist())
        raise ValueError(f"its colour {unknown} is not among colors=")
    return table[distances.argmin(1), 3][positions].reshape(codes.shape)
