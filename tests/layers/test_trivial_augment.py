import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import jaxcnn as jc
from jaxcnn.layers.trivial_augment import CHANGES, MOVES, draw_changes, move, recolor
from tests.helpers import KEY, quickly

IMAGE = (np.random.default_rng(0).beta(2, 4, (33, 33, 3)) * 230).astype(np.uint8)
STRENGTHS = (-0.5, 0.5)


def affine(image, *matrix):
    return image.transform(image.size, Image.AFFINE, matrix)


#: Each change at a strength `s`, by Pillow, with which the method was published.
BY_PILLOW = {
    "identity": lambda image, s: image,
    "shear_x": lambda image, s: affine(image, 1, 0.99 * s, -16.5 * 0.99 * s, 0, 1, 0),
    "shear_y": lambda image, s: affine(image, 1, 0, 0, 0.99 * s, 1, -16.5 * 0.99 * s),
    "translate_x": lambda image, s: affine(image, 1, 0, 32 * s, 0, 1, 0),
    "translate_y": lambda image, s: affine(image, 1, 0, 0, 0, 1, 32 * s),
    "rotate": lambda image, s: image.rotate(135 * s),
    "brightness": lambda image, s: ImageEnhance.Brightness(image).enhance(1 + 0.99 * s),
    "saturation": lambda image, s: ImageEnhance.Color(image).enhance(1 + 0.99 * s),
    "contrast": lambda image, s: ImageEnhance.Contrast(image).enhance(1 + 0.99 * s),
    "sharpness": lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + 0.99 * s),
    "posterize": lambda image, s: ImageOps.posterize(image, 5),
    "solarize": lambda image, s: ImageOps.solarize(image, 128),
    "auto_contrast": lambda image, s: ImageOps.autocontrast(image),
    "equalize": lambda image, s: ImageOps.equalize(image),
}


@pytest.fixture(scope="module")
def changed():
    """By change and strength, the image as uint8, and as floats from 0 to 1."""
    change, strength = np.arange(len(CHANGES)).repeat(2), np.tile(np.float32(STRENGTHS), 14)

    def each(x):
        y = move(recolor(x, change, strength), change, strength, linear=False)
        return y.reshape(len(CHANGES), 2, *IMAGE.shape)

    images = np.stack([IMAGE] * len(change))
    return quickly(lambda *both: list(map(each, both)), images, images / np.float32(255))


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_is_pillows(name, changed):
    for images, scale in zip(changed, (1, 255), strict=True):
        for got, strength in zip(images[CHANGES.index(name)], STRENGTHS, strict=True):
            expected = np.asarray(BY_PILLOW[name](Image.fromarray(IMAGE), strength), float)
            # Pillow rounds down, and rounds its grey and its blur too.
            assert abs(got * float(scale) - expected).max() <= (1e-3 if name in MOVES else 1.5)


def test_changes_and_strengths_are_uniform():
    change, strength = quickly(lambda: draw_changes(KEY, 14_000))
    assert abs(np.bincount(change) - 1000).max() < 120
    assert (strength.min(), strength.max(), round(abs(strength).mean(), 1)) == (-1, 1, 0.5)


def test_masks_follow_the_moves_and_nothing_else():
    mask = np.random.default_rng(0).integers(1, 5, (64, 8, 8), np.int32)
    augment = jc.augment.together(jc.trivial_augment(method="nearest"))
    images, moved = quickly(augment, KEY, (50 * mask[..., None]).astype(np.uint8), mask)
    stayed = (moved == mask).all((1, 2))
    agree = (images[..., 0] == 50 * np.where(np.isin(moved, range(1, 5)), moved, 0)).all((1, 2))
    assert (stayed | agree).all()
    assert min((~stayed).sum(), (~agree).sum()) > 10


def test_eval_mode_and_bad_input():
    layer = jc.trivial_augment()
    assert (layer.apply({}, {}, IMAGE[None], jc.eval_mode())[0] == IMAGE).all()
    with pytest.raises(jc.LayerError, match="1 or 3 channels"):
        jax.eval_shape(layer.apply, {}, {}, IMAGE[None, ..., :2], jc.train_mode(KEY))
