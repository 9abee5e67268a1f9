import numpy as np
import pytest
from PIL import Image

import jaxcnn as jc
from jaxcnn.training.batches import open_training_data


def lay_out(root, splits):
    """Write one picture for each class of each split, and read the splits."""
    for split, classes in splits.items():
        for name in classes.split():
            (root / split / name).mkdir(parents=True)
            Image.new("L", (1, 1)).save(root / split / name / "0.png")
    return [jc.data.image_folder(root / split, 1) for split in splits]


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "cat dog", "val": "cat", "test": "ant dog"},
        {"train": "cat dog", "val": "ant"},
        {"train": "cat", "val": "dog", "test": "ant"},
        {"Training": "ant cat dog", "eval": "dog", "hold-out": "cat"},
        {"TrainSet": "ant cat dog", "test_data": "dog", "val": "cat"},
        {"seg_train_2": "ant cat dog", "Seg_Test_2": "dog"},
        {"train/images": "ant cat dog", "val/images": "dog"},
        {"seg_train/seg_train": "ant cat dog", "seg_test/seg_test": "dog"},
    ],
    ids=" ".join,
)
def test_a_number_means_one_class_in_every_split(tmp_path, splits):
    for folder, names in zip(lay_out(tmp_path, splits), splits.values(), strict=True):
        assert folder.classes == folder.stream(1).classes == ("ant", "cat", "dog")
        assert [folder.classes[label] for label in folder.labels] == names.split()


def test_splits_are_found_through_links_and_relative_paths(tmp_path, monkeypatch):
    lay_out(tmp_path, {"disk/a": "ant cat", "disk/b": "cat", "train": "bee cat", "val": "cat"})
    (tmp_path / "data").mkdir()
    for link, target in {"data/train": "disk/a", "data/val": "disk/b", "mine": "val"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert jc.data.image_folder(tmp_path / "data/val", 1).classes == ("ant", "cat")
    assert jc.data.image_folder(tmp_path / "mine", 1).classes == ("bee", "cat")
    monkeypatch.chdir(tmp_path / "val")
    assert jc.data.image_folder(".", 1).classes == ("bee", "cat")


def test_other_data_sets_and_unlabelled_splits_add_no_class(tmp_path):
    splits = {"train": "cat dog", "val": "images", "test": "test", "cars_train": "van"}
    train, unlabelled, _, cars = lay_out(tmp_path, splits)
    assert (train.classes, cars.classes) == (("cat", "dog"), ("van",))
    assert (unlabelled.classes, unlabelled.labels.tolist()) == (("cat", "dog", "images"), [2])


def test_spellings_of_one_name(tmp_path):
    train, validation = lay_out(tmp_path / "a", {"train": "ant e\u0301land", "val": "\u00e9land"})
    assert train.classes == validation.classes == ("ant", "\u00e9land")
    with pytest.raises(ValueError, match=r"\['Cat', 'cat'\]"):
        lay_out(tmp_path / "b", {"train": "Cat dog", "val": "cat dog"})


def test_classes_given_by_the_user(tmp_path):
    lay_out(tmp_path, {"other": "10 2"})
    assert jc.data.image_folder(tmp_path / "other", 1, classes=range(12)).labels.tolist() == [10, 2]
    with pytest.raises(ValueError, match="not among"):
        jc.data.image_folder(tmp_path / "other", 1, classes=["2"])
    for classes in (["2", "10", "2"], {"2", "10"}, "210"):
        with pytest.raises(ValueError, match="each name once, in order"):
            jc.data.image_folder(tmp_path / "other", 1, classes=classes)


def test_training_refuses_folders_that_number_their_classes_apart(tmp_path):
    monday, friday = lay_out(tmp_path, {"monday": "ant cat", "friday": "cat"})
    for train in (monday.stream(2), monday.arrays()):
        for validation in (friday.stream(2), friday.arrays()):
            with pytest.raises(ValueError, match="classes="):
                open_training_data(train, validation, batch_size=2, passes=1)


def test_labels_carry_their_classes_until_they_become_something_else(tmp_path):
    images, labels = lay_out(tmp_path, {"all": "ant cat"})[0].arrays()
    assert labels.classes == jc.data.split((images, labels), 0.5)[1][1].classes == ("ant", "cat")
    assert (type(labels + 1), type(labels.max())) == (np.ndarray, np.int32)
