"""A picture as a viewer shows it: upright, in sRGB, and on white."""

import contextlib
import functools
import io
from typing import Any

from jaxcnn import extras
from jaxcnn.data.depth import Range, shallow_white, to_8_bits

_ORIENTATION = 0x0112
#: What undoes each EXIF orientation.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_QUARTER_TURNS = ("TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_NEW_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101
#: Their further frames are previews, depth maps or layers of the first.
_ONE_PICTURE_FORMATS = ("MPO", "PSD")


def as_shown(image: Any, mode: str, value_range: Range | None = None) -> Any:
    """A Pillow image as a viewer would show it, in `mode`: `"RGB"` or `"L"`."""
    pillow = extras.require("PIL.Image", "data")
    _scale_transparent_grey(image)
    shown = to_8_bits(image, value_range)
    image.load()
    shown, alpha = _without_alpha(shown)
    shown = _in_srgb(shown, image.info.get("icc_profile"))
    if alpha is not None:
        shown = pillow.composite(shown, pillow.new(shown.mode, shown.size, "white"), alpha)
    shown = turned(shown, turn_of(image))
    return shown if shown.mode == mode else shown.convert(mode)


def go_to_page(image: Any, page: int | None) -> None:
    """Seek to `page` of an open file. `None` is for a file that holds only one picture."""
    frames = 1 if image.format in _ONE_PICTURE_FORMATS else getattr(image, "n_frames", 1)
    pages = [frame for frame in range(frames) if frames == 1 or _is_page(image, frame)] or [0]
    if page is None and len(pages) > 1:
        raise ValueError(f"it has {len(pages)} pages or frames. Choose one, as with page=0")
    if (page or 0) >= len(pages):
        raise ValueError(f"it has no page {page}, since its last is page {len(pages) - 1}")
    if frames > 1:
        image.seek(pages[page or 0])


def _is_page(image: Any, frame: int) -> bool:
    if image.format != "TIFF":
        return True
    image.seek(frame)
    return not image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK


def _scale_transparent_grey(image: Any) -> None:
    """Pillow stretches 2-bit and 4-bit greys to 255, but in older releases not the clear one."""
    white = shallow_white(image)
    if white and image.info.get("transparency", 255) <= white:
        image.info["transparency"] *= 255 // white


def _without_alpha(image: Any) -> tuple[Any, Any]:
    """The colours, and the alpha channel or `None`."""
    if not image.has_transparency_data:
        return image, None
    colours = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    image = image.convert(colours + "A")
    return image.convert(colours), image.getchannel("A")


def _in_srgb(image: Any, profile: Any) -> Any:
    """The image as `L` or `RGB`, through its colour profile if it has one."""
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    if isinstance(profile, bytes) and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> Any:
    """From `profile` to sRGB. Like viewers, we pass over one that is damaged or does not fit."""
    colour = extras.require("PIL.ImageCms", "data")
    with contextlib.suppress(OSError, colour.PyCMSError):
        source = colour.ImageCmsProfile(io.BytesIO(profile))
        if not colour.getProfileDescription(source).startswith("sRGB"):
            # Without its cache of the last pixel, threads can share the transform.
            srgb, flags = colour.createProfile("sRGB"), colour.Flags.NOCACHE
            return colour.buildTransform(source, srgb, mode, "RGB", flags=flags)
    return None


def turned(image: Any, turn: str | None) -> Any:
    return image.transpose(extras.require("PIL.Image", "data").Transpose[turn]) if turn else image


def turned_size(size: tuple[int, int], turn: str | None) -> tuple[int, int]:
    return (size[1], size[0]) if turn in _QUARTER_TURNS else size


def turn_of(image: Any) -> str | None:
    """What makes `image` upright, by its EXIF tag."""
    # Pillow's `exif_transpose` would also write the other tags back, and fail on a bad one.
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except Exception:  # Damaged EXIF raises all sorts. A viewer shows the pixels as stored.
        return None
