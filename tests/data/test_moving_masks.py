import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxcnn as jc
from jaxcnn.training.ignored import IGNORED_LABEL
from tests.helpers import KEY, quickly

LABELS = np.array([0, 1, 7, 255], np.int32)
COLORS = np.array([(200, 40, 90), (30, 160, 220), (120, 230, 20), (250, 100, 160)], np.uint8)
#: Blocks of 12 pixels, in a layout of each sample's own.
LAYOUTS = np.random.default_rng(0).integers(4, size=(64, 3, 4)).repeat(12, 1).repeat(12, 2)
#: How far from a label's edge colours may be blended.
REACH = 2


@pytest.mark.parametrize(
    ("layer", "fills"),
    [(jc.random_resized_crop((30, 40), scale=(0.3, 1)), False), (jc.trivial_augment(), True)],
    ids=["random_resized_crop", "trivial_augment"],
)
def test_each_label_still_lies_on_one_colour(layer, fills):
    images, masks = quickly(jc.augment.together(layer), KEY, COLORS[LAYOUTS], LABELS[LAYOUTS])
    assert set(np.unique(masks)) == {*LABELS, *[IGNORED_LABEL] * fills}
    windows = sliding_window_view(masks, (2 * REACH + 1,) * 2, (1, 2))
    inner = np.s_[:, REACH:-REACH, REACH:-REACH]
    is_clear = (windows == masks[inner][..., None, None]).all((3, 4))
    assert is_clear.mean() > 0.5
    for image, mask, clear in zip(images[inner], masks[inner], is_clear, strict=True):
        for label in np.unique(mask[clear]):
            colours = image[clear & (mask == label)]
            assert (colours == (0 if label == IGNORED_LABEL else colours[0])).all()
