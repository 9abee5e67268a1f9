"""Pictures with more than 8 bits a channel, brought to 8 without losing what they show."""

import io
import re
import sys
from typing import Any

import numpy as np

from jaxcnn import extras

#: The stored values that become 0 and 255.
Range = tuple[float, float]

_BITS_PER_SAMPLE, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339  # TIFF's tags
_WHITE_IS_ZERO, _SEPARATE_PLANES, _SIGNED = 0, 2, 2
_DEEP_COLOUR = re.compile(r"(RGB[AaX]?|CMYK|LA);16([BLN])")
#: By the start of Pillow's raw mode.
_SHALLOW_WHITES = {"L;2": 3, "L;4": 15}
#: A picture that stays below this level of 255 is too dark to have been meant so.
_DARK = 32
_FEW_LEVELS = 128


def to_8_bits(image: Any, value_range: Range | None) -> Any:
    """A Pillow image, which is best not yet loaded, with 8 bits a channel."""
    pillow = extras.require("PIL.Image", "data")
    white = netpbm_white(image) or 2 ** (_tag(image, _BITS_PER_SAMPLE) or 16) - 1
    values = _deep_colour(image) if has_deep_colour(image) else _deep_grey(image, white)
    if values is None:
        return image
    mode = {1: "L", 2: "LA"}.get(values.shape[-1], image.mode)
    colours, alpha = (values[..., :-1], values[..., -1]) if mode[-1] == "A" else (values, None)
    if np.isnan(colours).any():
        raise ValueError("some of its values are NaN")
    if value_range is None:
        pixels = _by_bit_depth(colours, white)
    else:
        pixels = _scaled(colours, *value_range)
    if _tag(image, _PHOTOMETRIC) == _WHITE_IS_ZERO:
        pixels = 255 - pixels
    if alpha is not None:
        pixels = np.dstack([pixels, _scaled(alpha, 0, 2**16 - 1)])
    elif "transparency" in image.info:
        opaque = (colours != image.info["transparency"]).any(-1)
        pixels, mode = np.dstack([pixels, opaque * np.uint8(255)]), mode + "A"
    return pillow.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())


def require_range(value_range: Any) -> None:
    if value_range is not None and not (
        np.shape(value_range) == (2,) and -np.inf < value_range[0] < value_range[1] < np.inf
    ):
        raise ValueError(f"value_range must be (lowest, highest), but got {value_range!r}.")


def unpacker(image: Any) -> str:
    """How a file that is not yet loaded packs its pixels: Pillow's raw mode, such as `L;4`."""
    arguments = image.tile[0].args if getattr(image, "tile", None) else ""
    return str(arguments[0] if arguments and isinstance(arguments, tuple) else arguments)


def shallow_white(image: Any) -> int | None:
    """The highest value of a file of 2-bit or 4-bit greys, which Pillow stretches to 255."""
    return _SHALLOW_WHITES.get(unpacker(image)[:3])


def _by_bit_depth(values: np.ndarray, white: int) -> np.ndarray:
    """Scaled from the file's full range, as viewers do, unless that loses the picture."""
    if values.dtype.kind != "u" or values.itemsize > 2:
        raise _needs_range(values, "signed, float or 32-bit values have no agreed white")
    stored = np.flatnonzero(np.bincount(values.ravel()))
    shown = _scaled(stored, 0, white)
    levels, exact = len(np.unique(shown)), (stored * 255 % white == 0).all()
    if not exact and (shown.max() < _DARK or levels < min(_FEW_LEVELS, len(stored) / 2 + 1)):
        raise _needs_range(values, f"scaled from 0–{white:,} they fill {levels} of 256 levels")
    return _scaled(values, 0, white)


def _needs_range(values: np.ndarray, reason: str) -> ValueError:
    return ValueError(
        f"its values run from {values.min()} to {values.max()}, and {reason}. Pass "
        f"value_range=(lowest, highest), the values that become 0 and 255 in every such picture"
    )


def _scaled(values: np.ndarray, low: float, high: float) -> np.ndarray:
    share = (values - np.float64(low)) / (float(high) - float(low))
    return np.round(255 * share.clip(0, 1)).astype(np.uint8)


def _deep_grey(image: Any, white: int) -> np.ndarray | None:
    """The values `(height, width, 1)`, in the type that the file means, if it is not uint8."""
    signed = _tag(image, _SAMPLE_FORMAT) == _SIGNED
    if image.mode[0] not in "IF" and not signed:
        return None
    values = np.asarray(image)[..., None]
    # Pillow has no mode for int8 or uint32, and stretches a PGM's white to 65,535.
    if image.mode == "L":
        return values.view(np.int8)
    if image.mode == "I" and image.format == "TIFF" and not signed:
        return values.view(np.uint32)
    if image.mode == "I" and image.format in ("PNG", "PPM"):
        return np.round(values * (white / (2**16 - 1))).astype(np.uint16)
    return values


def has_deep_colour(image: Any) -> bool:
    if len(image.getbands()) == 1 or not getattr(image, "tile", None):
        return False
    if image.format == "PPM":
        return image.tile[0].codec_name == "ppm" and (netpbm_white(image) or 0) > 255
    return _tag(image, _BITS_PER_SAMPLE) == 16 or bool(_DEEP_COLOUR.fullmatch(unpacker(image)))


def _deep_colour(image: Any) -> np.ndarray:
    """All 16 bits of each channel. Pillow keeps one byte, so each byte takes a decoding."""
    pillow = extras.require("PIL.Image", "data")
    packing = _DEEP_COLOUR.fullmatch("RGB;16B" if image.format == "PPM" else unpacker(image))
    if not packing or _tag(image, _PLANAR) == _SEPARATE_PLANES:
        raise ValueError("Pillow cannot read 16-bit colour in separate planes; save it interleaved")
    image.fp.seek(0)
    content, (channels, byte_order) = image.fp.read(), packing.groups()

    def decode(raw_mode: str) -> np.ndarray:
        def unpacking(tile: Any) -> Any:
            if tile.codec_name == "ppm":
                return tile._replace(codec_name="raw", args=raw_mode)
            rest = tile.args[1:] if isinstance(tile.args, tuple) else ()
            return tile._replace(args=(raw_mode, *rest))

        with pillow.open(io.BytesIO(content)) as copy:
            copy.seek(image.tell())
            copy.tile = [unpacking(tile) for tile in copy.tile]
            return np.asarray(copy)

    if channels == "LA":
        return decode("RGBA").view(">u2")
    first, second = (decode(f"{channels.upper()};16{order}") for order in "BL")
    big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    high, low = (first, second) if big_endian else (second, first)
    values = high.astype(np.uint16) << 8 | low
    if channels == "RGBa":  # The colours were multiplied by alpha.
        straight = values[..., :3] / np.maximum(values[..., 3:], 1)
        values[..., :3] = np.round(straight.clip(0, 1) * (2**16 - 1))
    return values


def netpbm_white(image: Any) -> int | None:
    """The largest value that the header of a PGM or PPM allows, if Pillow would rescale it."""
    arguments = image.tile[0].args if image.format == "PPM" and image.tile else None
    return arguments[1] if isinstance(arguments, tuple) and len(arguments) == 2 else None


def _tag(image: Any, number: int) -> int | None:
    """A TIFF's tag, for its first channel."""
    value = image.tag_v2.get(number) if image.format == "TIFF" else None
    return value[0] if isinstance(value, tuple) else value
