import tracemalloc

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.data.rows import Rows
from tests.helpers import KEY, assert_close, assert_same, blobs, linear_model

RNG = np.random.default_rng(0)
COUNT = 1000
TARGETS = {
    "classes": RNG.integers(0, 7, COUNT),
    "many small classes": np.arange(COUNT) // 2,
    "prices": np.round(RNG.lognormal(6, 1.2, COUNT)),
    "counts": RNG.geometric(0.2, COUNT),
    "a column of ages": RNG.integers(0, 90, (COUNT, 1)),
    "all different": np.arange(COUNT),
    "measurements": RNG.normal(5, 1, COUNT),
    "multi-label": RNG.random((COUNT, 40)) < np.geomspace(0.5, 0.002, 40),
    "boxes": RNG.integers(0, 64, (COUNT, 4)),
    "masks": RNG.integers(0, 3, (COUNT, 2, 2)),
}


def held_rows(targets, share, seed=0):
    return jc.data.split((np.arange(len(targets)), targets), share, seed=seed)[1][0]


@pytest.mark.parametrize("name", TARGETS)
def test_the_share_is_exact_and_unbiased_and_each_seed_has_its_own(name):
    targets = TARGETS[name]
    for share in (0.001, 0.137, 0.5, 0.95):
        rest, held = jc.data.split((np.arange(COUNT), targets), share)
        assert len(held[0]) == round(share * COUNT)
        assert sorted([*rest[0], *held[0]]) == list(range(COUNT))
        assert_same(held[1], targets[held[0]])
    draws = [held_rows(targets, 0.1, seed) for seed in range(100)]
    assert len({rows.tobytes() for rows in draws}) == 100
    assert targets[np.concatenate(draws)].mean() == pytest.approx(targets.mean(), rel=0.04)


@pytest.mark.parametrize("name", ["classes", "many small classes", "counts"])
def test_each_class_gives_its_share_rounded_up_or_down(name):
    labels = TARGETS[name]
    sizes = np.bincount(labels)
    held = np.bincount(labels[held_rows(labels, 0.3)], minlength=len(sizes))
    assert abs(held - 0.3 * sizes).max() < 1


def test_a_rare_class_is_on_both_sides_and_a_lone_sample_is_trained_on():
    labels = np.repeat([0, 1, 2], [997, 2, 1])
    for seed in range(10):
        assert np.bincount(labels[held_rows(labels, 0.1, seed)]).tolist() == [99, 1]
        assert np.bincount(labels[held_rows(labels, 0.9, seed)]).tolist() == [899, 1]


def test_a_rare_label_among_several_gives_its_share():
    rows = np.stack([np.arange(200) % 2, np.arange(200) < 10], 1)
    assert {rows[held_rows(rows, 0.2, seed), 1].sum() for seed in range(10)} == {2}


def test_every_encoding_of_classes_gives_one_split():
    labels = np.arange(40) % 4 // 3
    names = np.array(["cat", "dog"])[labels]
    for classes in (np.eye(2)[labels], labels[:, None], 1.0 * labels, labels > 0, names):
        assert_same(held_rows(classes, 0.2), held_rows(labels, 0.2))
        assert_same(held_rows(classes.tolist(), 0.2), held_rows(labels, 0.2))


def test_trees_of_inputs_and_targets_stay_aligned():
    rows = np.arange(20)
    inputs = {"pair": (rows, np.stack([rows] * 3, 1)), "list": [rows, rows[:, None]]}
    _, (x, y) = jc.data.split((inputs, {"age": rows, "class": rows // 10}), 0.2)
    assert_same(x, jax.tree.map(lambda leaf: leaf[y["age"]], inputs))
    assert y["class"].tolist() == [0, 0, 1, 1]
    images = [np.full((2, 2), row) for row in rows]
    assert_same(jc.data.split((images, rows // 10), 0.2)[1][0][:, 0, 0], y["age"])


def test_the_test_digits_are_those_of_every_release():
    images, labels = jc.data.digits().test
    assert (images.astype(int).sum(), labels @ np.arange(len(labels))) == (1_783_506, 284_199)


def test_memory_mapped_arrays_stay_on_the_disk(tmp_path):
    images = np.memmap(tmp_path / "images", np.uint8, "w+", shape=(200, 256, 256))
    images[:, 0, 0] = np.arange(200)
    tracemalloc.start()
    rest, _ = jc.data.split((images, images), 0.25)
    _, (x, masks) = jc.data.split(rest, 0.2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 20

    rows = held_rows(np.zeros(200), 0.25)
    expected = np.delete(images, rows, 0)[held_rows(np.zeros(150), 0.2)]
    assert (x.shape, x.dtype, x.nbytes) == (expected.shape, expected.dtype, expected.nbytes)
    assert_same(np.asarray(masks), expected)
    assert_same(x / 2, expected / 2)
    for index in (3, np.s_[2:9:3], [4, 1], np.s_[:2, 0], np.s_[[4, 1], 0, 0], np.s_[..., 0]):
        assert_same(x[index], expected[index])


def test_a_memory_mapped_split_trains_like_one_in_memory(tmp_path, monkeypatch):
    images, labels = blobs(20)
    np.save(tmp_path / "images.npy", images)
    monkeypatch.setattr(Rows, "__array__", lambda *_, **__: pytest.fail("All rows were loaded."))

    def fit(images):
        train, held = jc.data.split((images, labels), 0.2)
        run = jc.fit(linear_model(), optax.sgd(0.1), train, validation=held, key=KEY, batch_size=4)
        return run.params, jc.predict(linear_model(), run.params, run.state, held[0])

    assert_close(fit(np.load(tmp_path / "images.npy", mmap_mode="r")), fit(images))


@pytest.mark.parametrize(
    ("data", "share", "message"),
    [
        ((np.zeros(4), np.zeros(5)), 0.5, "one label per image"),
        ((np.zeros(4), None), 0.5, "one label per image"),
        (([], []), 0.5, "one label per image"),
        ((np.zeros(1), np.zeros(1)), 0.5, "two samples"),
        ((np.zeros(2), [[0, 1], [2]]), 0.5, "rows of 0 and 1"),
        (np.zeros((2, 4)), 0.5, "a pair"),
        ((np.zeros(4), np.zeros(4)), 20, "between 0 and 1"),
    ],
)
def test_what_cannot_be_split(data, share, message):
    with pytest.raises(ValueError, match=message):
        jc.data.split(data, share)
