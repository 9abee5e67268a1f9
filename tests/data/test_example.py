import numpy as np
import pytest
from PIL import Image

import jaxcnn as jc
from examples import segment_folders

COLORS = np.array([(60, 60, 60), (220, 40, 40), (40, 40, 220)])


def write_scenes(folder, count):
    """Coloured boxes on grey, each of which the mask outlines as void."""
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number in range(count):
        classes, mask = np.zeros((2, 32, 40), np.uint8)
        for label in rng.permutation([1, 2]):
            top, left = rng.integers(1, 18), rng.integers(5, 22)
            mask[top - 1 : top + 14, left - 1 : left + 14] = 255
            for array in (classes, mask):
                array[top : top + 13, left : left + 13] = label
        pixels = rng.normal(COLORS[classes], 10).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{number}.jpg")
        palette = Image.fromarray(mask)
        palette.putpalette([*COLORS.ravel(), *[255] * 759])
        palette.save(folder / f"masks/{number}.png")
    return folder / "images", folder / "masks"


@pytest.mark.thorough
def test_segment_folders(tmp_path):
    folders, names = write_scenes(tmp_path, 111), ["background", "red", "blue"]
    run, report = segment_folders.main(*folders, names, size=16, width=4, depth=1, patience=3)
    assert run.epochs == np.argmax(run.history["val_iou"]) + 1 + 3
    assert [record["class"] for record in report.records()] == names
    assert min(record["iou"] for record in report.records()) > 0.8
    masks = jc.data.mask_folder(*folders, 16).split(0.15)[1].arrays()[1]
    assert report.confusion.sum() == (masks != 255).sum() < masks.size
