import colorsys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxcnn as jc
from jaxcnn.kernels.resize import sample
from tests.helpers import KEY, assert_close, assert_same, normal, run

TRAIN = jc.train_mode(KEY)
IMAGE = np.random.default_rng(0).integers(1, 256, (7, 9, 3), dtype=np.uint8)
COPIES = np.stack([IMAGE] * 200)


def distinct(images):
    return {np.asarray(image).tobytes() for image in images}


@pytest.mark.parametrize(
    "layer",
    [
        jc.random_flip(),
        jc.random_crop(1),
        jc.random_affine(rotate=30),
        jc.random_erase(),
        jc.color_jitter(0.5),
    ],
)
def test_each_sample_draws_its_own_and_eval_draws_none(layer):
    changed = run(layer, COPIES, TRAIN)
    assert (changed.shape, changed.dtype) == (COPIES.shape, np.uint8)
    assert len(distinct(changed)) > 1
    assert_same(run(layer, COPIES), COPIES)


@pytest.mark.parametrize(
    "layer",
    [
        jc.random_flip(probability=0),
        jc.random_crop(0),
        jc.random_affine(),
        jc.random_erase(0),
        jc.color_jitter(),
    ],
)
def test_no_strength_is_no_change(layer):
    assert_same(run(layer, COPIES, TRAIN), COPIES)


def test_flips_mirror_the_right_axis():
    assert distinct(run(jc.random_flip(), COPIES, TRAIN)) == distinct([IMAGE, IMAGE[:, ::-1]])
    assert distinct(run(jc.random_flip("vertical", 1), COPIES, TRAIN)) == distinct([IMAGE[::-1]])


def test_crops_are_exactly_the_nine_shifts():
    padded = np.pad(IMAGE, ((1, 1), (1, 1), (0, 0)))
    shifts = [padded[i : i + 7, j : j + 9] for i in range(3) for j in range(3)]
    assert distinct(run(jc.random_crop(1), COPIES, TRAIN)) == distinct(shifts)


def test_sampling_interpolates_and_is_zero_outside():
    x, rows, columns = (
        jnp.array([[1.0, 2], [3, 4]]).reshape(1, 2, 2, 1),
        [0.5, 0, -0.75],
        [0.5, 0.75, 0],
    )
    at = (jnp.array([[rows]]), jnp.array([[columns]]))
    assert sample(x, *at, linear=True).ravel().tolist() == [2.5, 1.75, 0.25]
    assert sample(x, *at, linear=False).ravel().tolist()[1:] == [2, 0]


@pytest.mark.parametrize("linear", [True, False])
def test_sampling_matches_scipy_near_the_edges_and_far_beyond(linear):
    rng = np.random.default_rng(0)
    x = rng.random((2, 4, 6, 1), np.float32)
    rows, columns = rng.uniform(-5, 11, (2, 2, 20, 20)).astype(np.float32)
    rows[:, 0, :2] = 1e12, -1e12
    near = np.clip(rows, -9, 99)
    expected = [
        scipy.ndimage.map_coordinates(image[..., 0], at, order=int(linear), mode="grid-constant")
        for image, *at in zip(x, near, columns, strict=True)
    ]
    got = jax.jit(sample, static_argnames="linear")(x, rows, columns, linear=linear)
    np.testing.assert_allclose(got[..., 0], expected, atol=1e-6)


def test_affine_moves_stay_in_their_ranges():
    x = np.zeros((300, 41, 41, 1), np.float32)
    x[:, 20, 30] = 1

    def spots(**settings):
        y = np.asarray(run(jc.random_affine(**settings), x, TRAIN))[..., 0]
        return [(y * (grid - 20)).sum((1, 2)) / y.sum((1, 2)) for grid in np.indices((41, 41))]

    down, across = spots(rotate=30)
    assert_close(np.hypot(down, across), np.full(300, 10), 0.02)
    assert 28 < abs(np.degrees(np.arctan2(down, across))).max() < 31
    assert 3.8 < abs(spots(translate=0.1)[0]).max() <= 4.1
    assert 1.8 < abs(spots(scale=0.2)[1] - 10).max() < 2.2


def test_erasing_fills_one_box_in_about_half():
    erased = (
        np.asarray(run(jc.random_erase(), np.ones((200, 30, 30, 1), np.float32), TRAIN))[..., 0]
        == 0
    )
    areas = erased.sum((1, 2))
    assert (areas == erased.any(1).sum(1) * erased.any(2).sum(1)).all()
    assert 80 < (areas > 0).sum() < 120
    assert 0.28 < areas.max() / 900 < 0.36


@pytest.mark.parametrize(
    ("dtype", "white"), [("f4", 1), ("f4", 255), ("f4", 65535), ("i4", 255), ("u2", 65535)]
)
def test_jitter_gives_the_same_picture_on_any_scale(dtype, white):
    jitter = jc.color_jitter(0.8, 0.8, 0.8, 0.3)
    expected = run(jitter, COPIES, TRAIN)
    assert {0, 255} <= set(np.unique(expected))
    got = run(jitter, (COPIES * np.float64(white) / 255).astype(dtype), TRAIN)
    assert abs(np.float64(got) * 255 / white - np.float64(expected)).max() <= 1


def test_jitter_takes_a_white_level_and_cuts_off_no_value_of_the_input():
    x = np.full((200, 1, 1, 1), 4000, np.uint16)
    assert run(jc.color_jitter(0.5, white=4095), x, TRAIN).max() == 4095
    x = normal(4, 3, 3, 3)
    assert_close(run(jc.color_jitter(), x, TRAIN), x)


def test_jitter_changes_only_what_it_names():
    x = np.tile(np.array([0.6, 0.4, 0.3], np.float32), (200, 1, 1, 1))
    gains = np.asarray(run(jc.color_jitter(brightness=0.2), x, TRAIN) / x)
    assert np.ptp(gains, -1).max() < 1e-5
    assert 0.19 < abs(gains - 1).max() <= 0.2
    turned = np.asarray(run(jc.color_jitter(saturation=0.5, hue=0.5), x, TRAIN)).reshape(-1, 3)
    assert np.ptp(turned @ [0.299, 0.587, 0.114]) < 1e-5
    assert np.ptp([colorsys.rgb_to_hsv(*pixel)[0] for pixel in turned]) > 0.9
