import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.layers.resized_crop import draw_boxes
from tests.helpers import KEY, line, quickly, run


def test_pixel_shuffle_takes_each_channels_block_in_turn():
    x = np.arange(8).reshape(1, 2, 4)
    assert run(jc.pixel_shuffle((2,)), x)[0].T.tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_the_two_nearest_methods():
    assert run(jc.resize((2,), "nearest"), line(1, 2, 3)).ravel().tolist() == [1, 2]
    assert run(jc.resize((2,), "nearest-exact"), line(1, 2, 3)).ravel().tolist() == [1, 3]


def test_receptive_fields():
    model = jc.serial(jc.resize(4), jc.conv(4, 3), jc.pixel_shuffle(2), jc.conv(1, 3))
    rows = jc.summary(model, (1, 8, 8, 1)).rows
    assert [row.receptive_field[0] for row in rows] == [2, 6, 6, 8]


def test_boxes_keep_to_their_ranges_and_reach_every_edge():
    corners, sides = quickly(lambda: draw_boxes(KEY, 2000, (100, 150), (0.2, 0.5), (0.5, 2)))
    assert (corners.min(0).tolist(), (corners + sides).max(0).tolist()) == ([0, 0], [100, 150])
    area, ratio = sides.prod(1) / 15_000, sides[:, 1] / sides[:, 0]
    assert (area.min(), area.max()) == pytest.approx((0.2, 0.5), abs=0.01)
    assert (ratio.min(), ratio.max()) == pytest.approx((0.5, 2), abs=0.04)


def test_where_no_box_fits_the_largest_allowed_is_taken():
    _, sides = quickly(lambda: draw_boxes(KEY, 2, (10, 100), (0.9, 1), (0.5, 2)))
    assert sides.tolist() == [[10, 20]] * 2


@pytest.mark.parametrize("layer", [jc.random_resized_crop((9, 14)), jc.resize((9, 14))], ids=repr)
def test_masks_follow(layer):
    rows, columns = np.indices((12, 12))
    x = np.stack([np.stack([rows, columns], -1)] * 8).astype(np.float32)
    y, mask = quickly(jc.augment.together(layer), KEY, x, np.stack([12 * rows + columns] * 8))
    assert abs(y - np.stack(np.divmod(mask, 12), -1)).max() <= 0.501


def test_a_crop_keeps_the_dtype_and_resizes_in_eval_mode():
    x = np.full((2, 7, 9, 3), 255, np.uint8)
    for mode in jc.eval_mode(), jc.train_mode(KEY):
        y = quickly(lambda x, mode: run(jc.random_resized_crop(4), x, mode), x, mode)
        np.testing.assert_array_equal(y, x[:, :4, :4], strict=True)


def test_a_crop_in_a_model_with_masks_is_refused():
    data = np.ones((2, 4, 4, 1), np.float32), np.zeros((2, 4, 4), np.int32)
    with pytest.raises(ValueError, match=r"random_resized_crop.*together"):
        jc.fit(jc.serial(jc.random_resized_crop(4), jc.dense(2)), optax.sgd(1), data, key=KEY)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jc.resize(2, "cubic"), "method must be"),
        (lambda: jc.resize(2, "nearest", antialias=True), "antialias needs"),
        (lambda: jc.pixel_shuffle(2), "multiple of 4 channels"),
        (lambda: jc.random_resized_crop(2, scale=0.5), "pair"),
        (lambda: jc.random_resized_crop(2, scale=(0.5, 2)), "at most 1"),
        (lambda: jc.random_resized_crop(2, ratio=(2, 1)), r"\(least, most\)"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(jc.LayerError, match=message):
        jc.summary(build(), (1, 4, 4, 3))
