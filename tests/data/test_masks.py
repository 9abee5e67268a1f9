import functools
import struct
import zlib

import numpy as np
import optax
import pytest
from PIL import Image, ImageOps

import jaxcnn as jc
from tests.helpers import KEY, assert_same

#: Blocks of 8 pixels, in a layout that no turn or flip leaves as it is.
CLASSES = np.kron([[0, 1, 2], [3, 3, 1]], np.ones((8, 8))).astype(np.uint8)
VOID = np.where(CLASSES == 3, 255, CLASSES).astype(np.uint8)
COLORS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0), (224, 224, 192)], np.uint8)


def put(path, image, orientation=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(path, **options)
    return path


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    return image


def read(folder, size=CLASSES.shape, **options):
    return jc.data.mask_folder(folder / "images", folder / "masks", size, **options).arrays()


@pytest.mark.parametrize(
    ("name", "mask", "options", "values"),
    [
        ("a.png", with_palette(VOID), {}, VOID),
        ("a.png", with_palette(VOID), {"transparency": 0}, VOID),
        ("a.png", with_palette(CLASSES), {"bits": 2}, CLASSES),
        ("a.bmp", with_palette(VOID), {}, VOID),
        ("a.PNG", VOID, {}, VOID),
        ("a.png", VOID * np.uint16(257), {}, VOID * np.uint16(257)),
        ("a.png", CLASSES.astype(np.uint16), {}, CLASSES),
        ("a.tif", (CLASSES * np.uint16(300)).astype(">u2"), {}, CLASSES * np.uint16(300)),
        ("a.tif", CLASSES - np.int32(1), {}, CLASSES - np.int32(1)),
        ("a.tif", VOID.astype(np.float32), {}, VOID),
        ("a.png", CLASSES == 1, {}, CLASSES == 1),
        ("a.png", np.dstack([VOID] * 3), {}, VOID),
        ("a.png", np.dstack([VOID] * 3 + [(VOID > 0) * np.uint8(255)]), {}, VOID),
    ],
)
def test_masks_keep_their_values_at_any_size(tmp_path, name, mask, options, values):
    put(tmp_path / "images/a.jpg", CLASSES)
    put(tmp_path / "masks" / name, mask, **options)
    expected = values.astype(np.int32)[None]
    assert_same(read(tmp_path)[1], expected)
    assert_same(read(tmp_path, (2, 3))[1], expected[:, ::8, ::8])
    assert np.unique(read(tmp_path, 37)[1]).tolist() == np.unique(expected).tolist()


def test_shallow_greys_are_not_stretched(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    header = b"IHDR" + struct.pack(">IIBBBBB", 4, 1, 2, 0, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(b"\0\x1b"), b"IEND"
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    (tmp_path / "masks/b.pgm").write_bytes(b"P5 4 1 3\n\0\1\2\3")
    for name in "ab":
        put(tmp_path / f"images/{name}.png", Image.new("L", (4, 1)))
    assert read(tmp_path, (1, 4))[1].tolist() == [[[0, 1, 2, 3]]] * 2


def test_colours_become_classes_when_they_are_listed(tmp_path):
    for name in "abc":
        put(tmp_path / f"images/{name}.png", CLASSES)
    put(tmp_path / "masks/a.png", COLORS[CLASSES])
    put(tmp_path / "masks/b.png", Image.fromarray(COLORS[CLASSES]).quantize(4))
    put(tmp_path / "masks/c.jpg", COLORS[CLASSES], subsampling=0)
    with pytest.raises(ValueError, match=r"(?s)a\.png: it holds colours.*c\.jpg: JPEG.*colors="):
        read(tmp_path)
    with pytest.raises(ValueError, match=r"colour \(224, 224, 192\) is not among"):
        read(tmp_path, colors=COLORS[:3])
    assert (read(tmp_path, colors=COLORS)[1] == CLASSES).all()
    numbers = {0: 0, (128, 0, 0): 1, (0, 128, 0): 2, (224, 224, 192): 255}
    assert (read(tmp_path, colors=numbers)[1] == VOID).all()
    for colors in (["red"], [(1, 2)], [0, 0], [256], [0.5], [], 3):
        with pytest.raises(ValueError, match="colors must"):
            read(tmp_path, colors=colors)


@pytest.mark.parametrize("crop", [True, False])
@pytest.mark.parametrize("size", [(20, 20), (10, 60), (200, 130)])
def test_a_mask_is_cropped_and_resized_as_its_image_is(tmp_path, size, crop):
    for name, ramp in zip("ab", np.indices((101, 150), np.uint8), strict=True):
        put(tmp_path / f"images/{name}.png", ramp)
        put(tmp_path / f"masks/{name}.png", ramp)
    images, masks = read(tmp_path, size, crop=crop, grey=True)
    assert abs(images[..., 0] - masks).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
def test_a_mask_stands_as_its_image_does(tmp_path, orientation, ending):
    tagged = put(tmp_path / "masks/a.png", CLASSES, orientation)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tagged)))
    put(tmp_path / f"images/a.{ending}", 80 * CLASSES, orientation)

    def lines_up(**options):
        images, masks = read(tmp_path, upright.shape, grey=True, **options)
        return (masks == upright).all() and (np.round(images[..., 0] / 80) == upright).all()

    assert lines_up()
    for drawn_on, mask in (("upright", upright), ("stored", CLASSES)):
        put(tagged, mask)
        assert lines_up(drawn_on=drawn_on)
        if orientation in (2, 3, 4):
            with pytest.raises(ValueError, match="fits either way"):
                lines_up()
        else:
            assert lines_up()


def test_files_are_paired_by_stem_in_any_layout(tmp_path):
    layouts = {
        "apart": ("images/{}.jpg", "masks/{}.png", "images", "masks", ""),
        "nested on one side": ("images/day {0}/{0}.jpg", "masks/{}.png", "images", "masks", ""),
        "repeated stems": ("images/{}/0.jpg", "masks/{}/0.png", "images", "masks", ""),
        "masks inside": ("{}.jpg", "masks/{}.png", "", "masks", ""),
        "one folder": ("{}.png", "{}_mask.png", "", "", "_mask"),
    }
    for layout, (image, mask, images, masks, suffix) in layouts.items():
        root = tmp_path / layout
        for value, stem in enumerate(["1", "1-1", "1.5", "10"]):
            put(root / image.format(stem), Image.new("L", (2, 2), value))
            put(root / mask.format(stem), Image.new("L", (2, 2), value))
        data = jc.data.mask_folder(root / images, root / masks, 2, suffix=suffix)
        assert len(data) == 4
        for part in (*data.split(0.5), *jc.data.folds(data, 2)[0]):
            ((x, y),) = part.stream(2)
            assert (x[..., 0] == y).all(), layout


def test_unpaired_and_unreadable_files_are_named_together(tmp_path):
    for name in ("good", "lone", "cut", "small", "twice", "soft", "clear"):
        put(tmp_path / f"images/{name}.png", CLASSES)
    put(tmp_path / "images/twice.jpg", CLASSES)
    for name in ("good", "spare", "cut", "twice"):
        put(tmp_path / f"masks/{name}.png", CLASSES)
    put(tmp_path / "masks/small.png", CLASSES[:8])
    put(tmp_path / "masks/soft.tif", CLASSES / np.float32(2))
    put(tmp_path / "masks/clear.png", np.dstack([0 * VOID, VOID]))
    for path in (tmp_path / "images/cut.png", tmp_path / "masks/cut.png"):
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(jc.data.BadFilesError, match="24×8, but its image is 24×16") as raised:
        read(tmp_path)
    assert {path.relative_to(tmp_path).as_posix() for path in raised.value.files} == {
        *("images/lone.png", "images/twice.png", "images/twice.jpg", "images/cut.png"),
        *("masks/spare.png", "masks/small.png", "masks/soft.tif", "masks/cut.png"),
        "masks/clear.png",
    }


def test_a_checkpoint_knows_the_masks(tmp_path):
    put(tmp_path / "images/a.png", CLASSES)

    def fit(mask):
        put(tmp_path / "masks/a.png", with_palette(mask))
        data = jc.data.mask_folder(tmp_path / "images", tmp_path / "masks", 4)
        loss = functools.partial(jc.losses.cross_entropy, ignore=255)
        options = {"key": KEY, "loss": loss, "checkpoint": tmp_path / "run", "resume": True}
        return jc.fit(jc.serial(jc.rescale(1 / 255), jc.dense(3)), optax.sgd(0.1), data, **options)

    assert_same(fit(VOID).params, fit(VOID).params)
    with pytest.raises(ValueError, match="data"):
        fit(VOID[::-1])
