import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

import jaxcnn as jc

GREY = np.kron(np.array([[0, 85], [170, 255]], np.uint8), np.ones((8, 16), np.uint8))
CLEAN = Image.fromarray(GREY).convert("RGB")
DEEP, DARK = GREY.astype(np.uint16) * 257, np.zeros(GREY.shape, np.uint16)
#: White is stored as a colour that is marked as clear.
KEYED = np.where(GREY == 255, 1000, DEEP)


@pytest.fixture
def read(tmp_path):
    def read(content, size=GREY.shape, **options):
        (tmp_path / "picture").write_bytes(content)
        return jc.data.read_image(tmp_path / "picture", size, **options)

    return read


def saved(image, kind, **options):
    image.copy().save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(*channels, **options):
    options.setdefault("photometric", "rgb" if len(channels) > 2 else "minisblack")
    tifffile.imwrite(file := io.BytesIO(), np.dstack(channels).squeeze(), **options)
    return file.getvalue()


def packed(values, bits):
    """The rows of `values`, at `bits` each."""
    digits = values[..., None].astype(int) >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(values), -1), axis=1)


def png(*channels, bits=16, clear=()):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[len(channels)]
    rows = b"".join(b"\0" + row.tobytes() for row in packed(np.dstack(channels), bits))
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", *channels[0].shape[::-1], bits, colour_type),
        *([b"tRNS" + np.array(clear, ">u2").tobytes()] if clear else []),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def tiff_of_12_bits(values):
    tags = {256: 32, 257: 16, 258: 12, 259: 1, 262: 1, 273: 110, 278: 16, 279: 768}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, 8) + entries + bytes(4) + packed(values, 12).tobytes()


def netpbm(white, *channels):
    header = b"P%d 32 16 %d\n" % (5 if len(channels) == 1 else 6, white)
    return header + np.dstack(channels).astype(">u2").tobytes()


def clear_palette():
    image = Image.fromarray(GREY // 85)
    image.putpalette([0, 0, 0, 85, 85, 85, 170, 170, 170, 255, 0, 0])
    return image


FORMS = {
    "palette": saved(CLEAN.quantize(4), "GIF"),
    "clear colour in a GIF": saved(clear_palette(), "GIF", transparency=3),
    "clear colour in a palette": saved(clear_palette(), "PNG", transparency=3),
    "2 bits, one clear": png(np.where(GREY == 255, 3, GREY // 85), bits=2, clear=[3]),
    "4 bits, one clear": png(np.where(GREY == 255, 1, GREY // 17), bits=4, clear=[1]),
    "grey and alpha": png(DARK, 255 - GREY, bits=8),
    "colour and alpha": png(DARK, DARK, DARK, 255 - GREY, bits=8),
    "premultiplied": tiff(*[0 * GREY] * 3, 255 - GREY, extrasamples=["assocalpha"]),
    "white is zero": tiff(255 - GREY, photometric="miniswhite"),
    "CMYK": saved(CLEAN.convert("CMYK"), "TIFF"),
    "CMYK JPEG": saved(CLEAN.convert("CMYK"), "JPEG", quality=100),
    "Lab": saved(CLEAN.convert("LAB"), "TIFF"),
    "10-bit PGM": netpbm(1023, GREY.astype(int) * 1023 // 255),
    "10-bit PPM": netpbm(1023, *[GREY.astype(int) * 1023 // 255] * 3),
    "12 bits": tiff_of_12_bits(GREY.astype(int) * 4095 // 255),
    "16-bit JPEG 2000": saved(Image.fromarray(DEEP), "JPEG2000"),
    "16 bits, white is zero": tiff(65535 - DEEP, photometric="miniswhite"),
    "16-bit grey, one clear": png(KEYED, clear=[1000]),
    "16-bit colour, one clear": png(KEYED, KEYED, KEYED, clear=[1000] * 3),
    "16-bit grey and alpha": png(DARK, 65535 - DEEP),
    "16-bit colour and alpha": png(DARK, DARK, DARK, 65535 - DEEP),
    "16 bits, premultiplied": tiff(
        *[DEEP // 3] * 3, 65535 - DEEP // 3 * 2, extrasamples=["assocalpha"]
    ),
    "16-bit CMYK": tiff(DARK, DARK, DARK, 65535 - DEEP, photometric="separated"),
    "damaged profile": saved(CLEAN, "PNG", icc_profile=b"not a profile"),
    "damaged EXIF": saved(CLEAN, "PNG", exif=b"Exif\0\0not EXIF"),
    "JPEG with a preview": saved(
        CLEAN, "MPO", save_all=True, append_images=[CLEAN.resize((4, 2))], quality=100
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_what_a_viewer_shows(read, name):
    colour, grey = read(FORMS[name]), read(FORMS[name], grey=True)
    assert (colour.dtype, colour.shape, grey.shape) == (np.uint8, (16, 32, 3), (16, 32, 1))
    assert abs(np.dstack([colour, grey]) - GREY[..., None].astype(int)).max() <= (name == "Lab")


DEEP_FORMS = {
    "PNG": png,
    "colour PNG": lambda values: png(*[values] * 3),
    "PNG with alpha": lambda values: png(values, DARK + 65535),
    "TIFF": tiff,
    "big-endian TIFF": lambda values: tiff(values, byteorder=">"),
    "colour TIFF": lambda values: tiff(*[values] * 3),
    "big-endian colour TIFF": lambda values: tiff(*[values] * 3, byteorder=">"),
    "zipped colour TIFF": lambda values: tiff(*[values] * 3, byteorder=">", compression="zlib"),
    "tiled colour TIFF": lambda values: tiff(*[values] * 3, tile=(16, 16)),
    "PGM": lambda values: netpbm(65535, values),
    "PPM": lambda values: netpbm(65535, *[values] * 3),
}


@pytest.mark.parametrize("name", DEEP_FORMS)
def test_16_bits_are_scaled_unless_that_loses_the_picture(read, name):
    write, ramp = DEEP_FORMS[name], np.arange(512, dtype=np.uint16).reshape(16, 32)
    np.testing.assert_array_equal(read(write(ramp * 128))[..., 0], np.round(ramp * 128.0 / 257))
    for low in (0, 300, 30_000):
        content = write(low + ramp // 2)
        with pytest.raises(ValueError, match=rf"picture: .* {low} to {low + 255}.*value_range="):
            read(content)
        np.testing.assert_array_equal(
            read(content, value_range=(low, low + 255))[..., 0], ramp // 2
        )


@pytest.mark.parametrize(
    "content",
    [tiff_of_12_bits(DEEP // 257), netpbm(4095, GREY), netpbm(4095, GREY, GREY, GREY)],
    ids=["TIFF", "PGM", "PPM"],
)
def test_a_range_is_in_the_values_that_the_file_stores(read, content):
    np.testing.assert_array_equal(read(content, value_range=(0, 255)), CLEAN)


def test_a_dark_deep_picture_needs_a_range_though_it_has_few_values(read):
    with pytest.raises(ValueError, match="value_range="):
        read(png(DEEP // 16))


@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [("i1", -128, 1), ("i2", -1000, 8), ("i4", -9, 2**20), ("u4", 0, 2**24), ("f4", 0, 1 / 255)],
)
def test_signed_float_and_32_bit_pictures_need_a_range(read, dtype, low, step):
    content = tiff((low + step * GREY.astype(float)).astype(dtype))
    with pytest.raises(ValueError, match="no agreed white"):
        read(content)
    np.testing.assert_array_equal(read(content, value_range=(low, low + 255 * step))[..., 0], GREY)


def test_a_range_clips_deep_pictures_and_leaves_the_others(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/deep.png").write_bytes(png(GREY.astype(int) * 3 + 745))
    CLEAN.save(tmp_path / "a/plain.png")
    deep, plain = jc.data.image_folder(tmp_path, (16, 32), value_range=(1000, 1255)).arrays()[0]
    np.testing.assert_array_equal(deep[..., 0], 255 * (GREY > 85))
    np.testing.assert_array_equal(plain, CLEAN)


def test_deep_pictures_that_cannot_be_shown(read):
    with pytest.raises(ValueError, match="NaN"):
        read(tiff(np.full((2, 2), np.nan, "f4")), value_range=(0, 1))
    tifffile.imwrite(
        file := io.BytesIO(), np.stack([DEEP] * 3), photometric="rgb", planarconfig="separate"
    )
    with pytest.raises(ValueError, match="separate planes"):
        read(file.getvalue())


#: How each EXIF orientation stores an upright picture.
STORED = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1]]
STORED += [GREY.T, GREY.T[::-1], GREY.T[::-1, ::-1], GREY.T[:, ::-1]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(read, orientation):
    stored, exif = STORED[orientation - 1], Image.Exif()
    exif[0x0112] = orientation
    image, deep = Image.fromarray(stored), stored.astype(np.uint16) * 257
    tags = [(0x0112, "H", 1, orientation)]
    for content in (
        *(saved(image, kind, exif=exif, quality=100) for kind in ("JPEG", "PNG")),
        saved(image, "WEBP", exif=exif, lossless=True),
        saved(Image.fromarray(deep), "PNG", exif=exif),
        tiff(stored, extratags=tags),
        tiff(deep, extratags=tags),
        tiff(deep, deep, deep, extratags=tags, compression="zlib"),
    ):
        np.testing.assert_array_equal(read(content)[..., 0], GREY)


def test_a_mistyped_exif_tag_does_not_stop_the_turn(read):
    turned, dpi_as_text = struct.pack("<HHII", 0x112, 3, 1, 6), (0x11A, 2, 3, b"72")
    exif = (
        b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + struct.pack("<HHI4s", *dpi_as_text)
    )
    content = saved(Image.fromarray(STORED[5]), "JPEG", exif=exif + bytes(4), quality=100)
    np.testing.assert_array_equal(read(content)[..., 0], GREY)


def test_a_colour_profile_is_applied(read):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With the names of two primaries exchanged, the first channel is blue.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, expected in ((srgb, [200, 0, 0]), (swapped, [0, 0, 200])):
        for mode in ("RGB", "RGBA"):
            content = saved(Image.new(mode, (1, 1), (200, 0, 0)), "PNG", icc_profile=profile)
            assert read(content, 1).ravel().tolist() == expected


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_of_several_pages_needs_a_choice(read, kind):
    black = Image.new("RGB", CLEAN.size)
    content = saved(black, kind, save_all=True, append_images=[CLEAN.copy()], lossless=True)
    with pytest.raises(ValueError, match=r"picture: it has 2 pages.*page=0"):
        read(content)
    assert read(content, page=0).max() == 0
    np.testing.assert_array_equal(read(content, page=1), CLEAN)
    with pytest.raises(ValueError, match="no page 2"):
        read(content, page=2)


def test_a_thumbnail_is_no_page(read):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(np.zeros((2, 2), np.uint8), subfiletype=1)
        writer.write(np.dstack([DEEP] * 3), photometric="rgb")
    np.testing.assert_array_equal(read(file.getvalue()), CLEAN)


def test_sizes_are_cropped_or_stretched_to_fit(read):
    content = png(np.kron([[0, 200, 200, 0]], np.ones((32, 16))), bits=8)
    assert read(content, 32, grey=True).min() == 200
    assert read(content, 8, crop=False)[0, [0, 4], 0].tolist() == [0, 200]


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_named(read):
    rng, refused = np.random.default_rng(0), []
    for content in [*FORMS.values()] * 5:
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(0, 100, 2) % len(content)] = rng.integers(0, 256, 2)
        try:
            assert read(damaged.tobytes()).shape == (16, 32, 3)
        except ValueError as error:
            refused.append(str(error))
    assert len(refused) > 20
    assert all("picture: " in message for message in refused)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"page": -1}, {"value_range": 4095}, {"value_range": (5, 5)}]
)
def test_bad_options_are_refused_before_any_file_is_read(tmp_path, options):
    with pytest.raises(ValueError, match=f"{min(options)} must be"):
        jc.data.image_folder(tmp_path, **{"size": 4} | options)
