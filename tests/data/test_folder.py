import threading

import numpy as np
import optax
import pytest
from PIL import Image

import jaxcnn as jc
from jaxcnn.data import images
from jaxcnn.training.batches import open_batches
from tests.helpers import KEY, assert_same, linear_model

GREY = np.kron(np.array([[0, 60], [130, 255]], np.uint8), np.ones((8, 16), np.uint8))
CLEAN = Image.fromarray(GREY).convert("RGB")


def put(path, image=CLEAN, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def shades(folder, count=12):
    for n in range(count):
        put(folder / "ab"[n % 3 > 0] / f"{n:02}.png", Image.new("L", (4, 4), n))
    return jc.data.image_folder(folder, 4)


def test_any_name_and_depth_of_folder(tmp_path):
    for name in ("a.PNG", "b.Tiff", "really a png.jpg", "nested/deep/café [1] (copy).bmp"):
        put(tmp_path / "a [b]" / name, format="PNG")
    assert_same(jc.data.image_folder(tmp_path, (16, 32)).arrays()[0], np.stack([CLEAN] * 4))


def test_clutter_is_passed_over_and_order_is_sorted(tmp_path):
    expected = shades(tmp_path).arrays()
    for name in (
        "a/._00.png",
        "a/.DS_Store",
        "a/Thumbs.db",
        "b/notes.txt",
        ".git/x.png",
        "__MACOSX/a/1.png",
        "b/@eaDir/1.jpg",
        "README",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("not a picture")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    folder = jc.data.image_folder(tmp_path, 4)
    assert_same(folder.arrays(), expected)
    assert (folder.classes, expected[0][:5, 0, 0, 0].tolist()) == (("a", "b"), [0, 3, 6, 9, 1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a/1.png", "2.png"], "2.png has no class"),
        ([], "no pictures"),
        (["train/a/1.png", "test/a/1.png"], "splits"),
    ],
)
def test_wrong_layouts(tmp_path, files, message):
    for name in files:
        put(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        jc.data.image_folder(tmp_path, 4)


def test_broken_and_oversized_files_are_named(tmp_path, monkeypatch):
    shades(tmp_path)
    path = put(tmp_path / "b" / "broken.jpg")
    for content in (path.read_bytes()[:-30], b""):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"broken\.jpg"):
            jc.data.image_folder(tmp_path, 4).arrays()
    monkeypatch.setattr(images, "MOST_PIXELS", 500)
    with pytest.raises(ValueError, match="32×16 is past 500 pixels"):
        jc.data.read_image(put(tmp_path / "big.png"), 4)


def test_a_split_is_seeded_stratified_and_whole(tmp_path):
    folder = shades(tmp_path)
    rest, held = folder.split(0.25)
    assert (held.labels.tolist(), sorted(rest.files + held.files)) == (
        [0, 1, 1],
        list(folder.files),
    )
    assert held.files == folder.split(0.25)[1].files != folder.split(0.25, seed=1)[1].files


def test_a_stream_reshuffles_and_resumes(tmp_path):
    folder = shades(tmp_path / "pictures")
    stream = folder.stream(5)
    passes = [
        [(int(x[0, 0, 0]), y) for batch in stream for x, y in zip(*batch, strict=True)]
        for _ in range(2)
    ]
    assert passes[0] != passes[1]
    assert sorted(passes[0]) == sorted(passes[1]) == [(n, n % 3 > 0) for n in range(12)]

    def fit(epochs, **options):
        return jc.fit(
            linear_model(2), optax.sgd(1.0), folder.stream(5), key=KEY, epochs=epochs, **options
        )

    fit(1, checkpoint=tmp_path / "run")
    assert_same(fit(2, checkpoint=tmp_path / "run", resume=True).params, fit(2).params)


def test_predictions_follow_the_folder_and_no_batch_is_one_image(tmp_path):
    folder = shades(tmp_path, count=11)
    assert_same(jc.predict(jc.identity(), {}, {}, folder.stream(5)), folder.arrays()[0])
    assert [len(labels) for _, labels in folder.stream(5)] == [5, 6]


def test_training_starts_after_one_batch_while_later_ones_are_decoded(tmp_path, monkeypatch):
    folder, reached_the_end = shades(tmp_path), threading.Event()
    decode = type(folder).decode

    def watched(self, row, *place):
        decode(self, row, *place)
        if row == len(folder) - 1:
            reached_the_end.set()

    batches = open_batches(folder.stream(1, shuffle=False, workers=1), 1)
    monkeypatch.setattr(type(folder), "decode", watched)
    monkeypatch.setattr("jaxcnn.training.batches._SECONDS_PER_BLOCK", 0)
    blocks = batches.blocks(0, [[0]])
    assert next(blocks).steps == 1
    assert reached_the_end.wait(60)
    assert sum(block.steps for block in blocks) == 11
