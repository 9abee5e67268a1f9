import io

import numpy as np
import optax
import pandas as pd
import pytest
from PIL import Image

import jaxcnn as jc
from tests.helpers import KEY, assert_same, linear_model

NAMES = ["dog", "cat", "dog", "ant", "cat", "dog"]
NUMBERS = [2, 1, 2, 0, 1, 2]
ROWS = [[0, 1], [1, 1], [0, 0], [1, 0], [0, 1], [0, 1]]


def write(folder, count):
    """Pictures whose shade is their position, and whose names sort the other way."""
    paths = [folder / f"{900 - n}.png" for n in range(count)]
    for shade, path in enumerate(paths):
        Image.new("L", (4, 4), shade).save(path)
    return paths


@pytest.fixture
def paths(tmp_path):
    return write(tmp_path, 6)


def shades(batches):
    return [shade for images, _ in batches for shade in images[:, 0, 0, 0].tolist()]


@pytest.mark.parametrize("index", [[5, 4, 3, 2, 1, 0], list("abcdef"), [7] * 6])
def test_columns_are_read_by_position(paths, index):
    frame = pd.DataFrame({"file": [path.name for path in paths], "label": NAMES}, index=index)
    data = jc.data.image_files(frame.file, frame.label, 4, root=paths[0].parent)
    images, labels = data.arrays()
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([0, 1, 2, 3, 4, 5], NUMBERS)
    assert data.classes == labels.classes == ("ant", "cat", "dog")


@pytest.mark.parametrize(
    ("targets", "classes", "labels", "names"),
    [
        (np.array(NAMES), None, NUMBERS, "ant cat dog"),
        ([" dog", *NAMES[1:]], None, NUMBERS, "ant cat dog"),
        (pd.DataFrame({"label": NAMES}), None, NUMBERS, "ant cat dog"),
        (NAMES, ["dog", "cat", "ant"], [0, 1, 0, 2, 1, 0], "dog cat ant"),
        (pd.Categorical(NAMES, ["ant", "cat", "dog", "bee"]), None, NUMBERS, "ant cat dog bee"),
        (pd.Series([10 * n for n in NUMBERS], dtype="category"), None, NUMBERS, "0 10 20"),
        (pd.Series(NUMBERS, dtype="Int64"), None, NUMBERS, "0 1 2"),
        (NUMBERS, ["ant", "cat", "dog"], NUMBERS, "ant cat dog"),
        (np.array(NUMBERS) + 1.0, [1, 2, 3], NUMBERS, "1 2 3"),
        (["10", "2"] * 3, range(12), [10, 2] * 3, "0 1 2 3 4 5 6 7 8 9 10 11"),
        (["10", "2"] * 3, None, [0, 1] * 3, "10 2"),
        ([True, False] * 3, None, [1, 0] * 3, "0 1"),
        ([True, False] * 3, ["well", "ill"], [1, 0] * 3, "well ill"),
        ([61, 7] * 3, None, [61, 7] * 3, ""),
        ([0.5, -1] * 3, None, [0.5, -1.0] * 3, ""),
        ([3 * 10**9] * 6, None, [3e9] * 6, ""),
        (pd.DataFrame(ROWS, columns=["sky", "sea"]) > 0, None, 1.0 * np.array(ROWS), "sky sea"),
        (pd.Series(list(np.array(ROWS))), None, 1.0 * np.array(ROWS), ""),
        ([["b"], ["b", "a"], [], {"a"}, ("b",), ["b"]], None, 1.0 * np.array(ROWS), "a b"),
    ],
)
def test_forms_of_targets(paths, targets, classes, labels, names):
    data = jc.data.image_files(iter(paths), targets, 4, classes=classes)
    dtype = np.float32 if np.array(labels).dtype == float else np.int32
    np.testing.assert_array_equal(data.labels, np.array(labels, dtype), strict=True)
    assert data.classes == tuple(names.split())
    assert_same(next(iter(data.stream(6, shuffle=False)))[1], data.labels)


@pytest.mark.parametrize(
    "targets",
    [
        [1.0, np.nan, 2, 3, np.nan, 4],
        ["a", None, "b", "a", " ", "b"],
        ["a", np.nan, "b", "a", np.nan, "b"],
        pd.Series(["a", None, "b", "a", None, "b"], dtype="category"),
        pd.Series([1, None, 2, 3, None, 4], dtype="Int64"),
        pd.Series([True, None, True, False, None, True], dtype="boolean"),
        np.ma.masked_equal([1, 0, 2, 3, 0, 4], 0),
        pd.DataFrame({"a": [0] * 6, "b": [1, None, 0, 1, None, 0]}),
        [1, np.inf, 2, 3, 1e300, 4],
    ],
)
def test_files_without_a_target_are_named(paths, targets):
    with pytest.raises(ValueError, match=r"2 of the files .*899\.png, \S*896\.png\."):
        jc.data.image_files(paths, targets, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": NAMES[:5]}, "5 entries, but there are 6"),
        ({"targets": "abcdef"}, "a sequence"),
        ({"targets": [1, 2, 3, 4, 5, "n/a"]}, "1 beside 'n/a'"),
        ({"targets": ["61", "7", "#DIV/0!"] * 2}, "as text, except #DIV/0!"),
        ({"targets": ["1,5", "2"] * 3}, "numbers written as text"),
        ({"targets": ["Dog", *NAMES[1:]]}, "Dog, dog differ only in case"),
        ({"targets": [[0, 2], [1]] * 3}, "same count"),
        ({"targets": [[0, 1], 1] * 3}, "one form"),
        ({"classes": ["cat", "dog"]}, "ant are not among"),
        ({"targets": NUMBERS, "classes": ["cat", "dog"]}, "2 are not among"),
        ({"targets": ROWS, "classes": ["cat"]}, "1 classes for rows of 2"),
        ({"paths": "pictures"}, "a sequence"),
        ({"paths": []}, "no paths"),
        ({"paths": ["a.png", np.nan, 7]}, "positions 1, 2"),
    ],
)
def test_wrong_columns(paths, change, message):
    with pytest.raises(ValueError, match=message):
        jc.data.image_files(**{"paths": paths, "targets": NAMES, "size": 4} | change)


def test_all_bad_files_are_named_at_once(paths):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype="uint8"))
    for path, kind in zip(paths[:2], ("JPEG", "PNG"), strict=True):
        noise.save(content := io.BytesIO(), kind)
        path.write_bytes(content.getvalue()[:-200])
    paths[2].write_text("<html>Not found</html>")
    paths[4].unlink()
    bad = [*paths[:3], paths[4]]
    with pytest.raises(jc.data.BadFilesError, match=r"(?s)truncated.*format.*missing") as raised:
        jc.data.image_files(paths, NAMES, 4)
    assert list(raised.value.files) == [path for path in paths if path.name in str(raised.value)]
    assert list(raised.value.files) == bad
    with pytest.raises(jc.data.BadFilesError) as raised:
        jc.data.image_files(paths, NAMES, 4, check=False)
    assert list(raised.value.files) == [paths[4]]


def test_a_long_list_of_bad_files_is_cut_short_only_in_the_message(tmp_path):
    with pytest.raises(jc.data.BadFilesError, match="other 150") as raised:
        jc.data.image_files([f"{n}.png" for n in range(250)], None, 4, root=tmp_path)
    assert len(raised.value.files) == 250


def test_pictures_without_labels_are_predicted_in_order(paths):
    listed, flat = jc.data.image_files(paths, None, 4), jc.data.image_folder(paths[0].parent, 4)
    for data, expected in ((listed, [0, 1, 2, 3, 4, 5]), (flat, [5, 4, 3, 2, 1, 0])):
        assert data.arrays()[1] is data.labels is None
        for source in (data, data.stream(4), data.arrays()[0]):
            assert jc.predict(jc.identity(), {}, {}, source)[:, 0, 0, 0].tolist() == expected
    assert list(map(len, flat.split(0.5))) == [3, 3]
    with pytest.raises(ValueError, match="no targets"):
        jc.fit(linear_model(), optax.sgd(1), flat.stream(4), key=KEY)


def test_a_balanced_stream_draws_each_class_equally_in_every_batch(tmp_path):
    labels = np.repeat(np.int32([0, 1, 3]), [50, 8, 2])
    data = jc.data.image_files(write(tmp_path, 60), labels, 4)
    stream = data.stream(12, balanced=True)
    batches = list(stream)
    assert [np.bincount(y).tolist() for _, y in batches] == [[4, 4, 0, 4]] * len(stream)
    assert_same(labels[shades(batches)], np.concatenate([y for _, y in batches]))
    draws = np.bincount(shades(batches), minlength=60)
    assert (set(draws[:50]), set(draws[50:58]), set(draws[58:])) == ({0, 1}, {2, 3}, {10})
    assert shades(batches) == shades(data.stream(12, balanced=True)) != shades(stream)
    assert shades(batches) != shades(data.stream(12, balanced=True, seed=1))
    assert jc.predict(jc.identity(), {}, {}, stream)[:, 0, 0, 0].tolist() == list(range(60))


def test_a_stream_needs_a_seed_and_a_subset_needs_rows(paths):
    data = jc.data.image_files(paths, range(len(paths)), 4)
    with pytest.raises(ValueError, match="seed must be an integer"):
        data.stream(2, seed=None)
    with pytest.raises(ValueError, match="no pictures"):
        data.subset([])


def test_multi_label_rows_are_balanced_by_their_rarest_label(paths):
    data = jc.data.image_files(paths, [[1, 0]] * 5 + [[1, 1]], 4)
    assert shades(data.stream(6, balanced=True)).count(5) == 3
    for targets in (None, np.linspace(0, 1, 6)):
        with pytest.raises(ValueError, match="needs classes"):
            jc.data.image_files(paths, targets, 4).stream(2, balanced=True)
    with pytest.raises(ValueError, match="shuffle=True"):
        data.stream(2, balanced=True, shuffle=False)


def test_a_balanced_run_resumes_and_is_not_taken_for_a_plain_one(paths, tmp_path):
    data = jc.data.image_files(paths, NAMES, 4)

    def fit(epochs, balanced=True, **options):
        stream = data.stream(3, balanced=balanced)
        return jc.fit(linear_model(3), optax.sgd(1.0), stream, key=KEY, epochs=epochs, **options)

    fit(1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="data"):
        fit(2, balanced=False, checkpoint=tmp_path / "run", resume=True)
    assert_same(fit(2, checkpoint=tmp_path / "run", resume=True).params, fit(2).params)


def test_splits_and_folds_of_files_keep_each_target_and_row(tmp_path):
    frame = pd.DataFrame({"file": write(tmp_path, 24), "label": NAMES * 4}, index=range(24, 0, -1))
    frame["patient"] = [f"p{n // 2}" for n in range(24)]
    data = jc.data.image_files(frame.file, frame.label, 4)
    rest, test = jc.data.split(data, 0.25, groups=frame.patient)
    assert test.files == data.split(0.25, groups=frame.patient)[1].files
    for train, validation in jc.data.folds(rest, 3, groups=frame.patient.iloc[rest.rows]):
        parts = train, validation, test
        assert sum(frame.patient.iloc[part.rows].nunique() for part in parts) == 12
        for part in parts:
            images, labels = part.arrays()
            assert images[:, 0, 0, 0].tolist() == part.rows.tolist()
            assert [part.classes[n] for n in labels] == frame.label.iloc[part.rows].tolist()


@pytest.mark.parametrize("classes", [{"dog": 2, "cat": 1, "ant": 0}, 3])
def test_class_names_need_an_order(paths, classes):
    with pytest.raises(ValueError, match="each name once, in order"):
        jc.data.image_files(paths, NAMES, 2, classes=classes)


@pytest.mark.parametrize("seed", [KEY, None, -1])
def test_a_seed_is_an_integer(paths, seed):
    data = jc.data.image_files(paths, NAMES, 2)
    with pytest.raises(ValueError, match="seed must be an integer"):
        data.split(0.5, seed)
    with pytest.raises(ValueError, match="seed must be an integer"):
        jc.data.folds(data, 2, None, seed)
    with pytest.raises(ValueError, match="seed must be an integer"):
        data.stream(2, True, seed=seed)


def test_data_that_cannot_be_trained_on(paths):
    model = jc.serial(jc.rescale(1 / 255), jc.flatten(), jc.dense(3))
    unlabelled = jc.data.image_files(paths, None, 2)
    for data, message in (unlabelled, "no targets"), (unlabelled.split(0.5), "pass one part"):
        with pytest.raises(ValueError, match=message):
            jc.fit(model, optax.sgd(0.1), data, key=KEY)
