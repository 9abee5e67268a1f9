import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import KEY, assert_close, assert_same, blobs, linear_model

LABELS = np.arange(40) % 2
#: Each image is as bright as its label, so any mixture must be too.
IMAGES = np.broadcast_to(200 * LABELS[:, None, None, None], (40, 8, 8, 1)).astype(np.uint8)


@pytest.mark.parametrize("make", [jc.augment.mixup, jc.augment.cutmix])
def test_labels_are_mixed_as_the_images_are(make):
    x, y = make(2, 1.0)(KEY, IMAGES, LABELS)
    assert_close(np.mean(x, (1, 2, 3)) / 200, y[:, 1])
    assert_close(y.sum(1), np.ones(40))
    assert len(np.unique(y)) > 10
    assert_close(make(2, 0.0)(KEY, IMAGES, LABELS), (IMAGES, np.eye(2)[LABELS]), 0)


def test_a_chain_trains():
    both = jc.augment.chain(jc.augment.cutmix(3, 0.2), jc.augment.mixup(3))
    run = jc.fit(
        linear_model(),
        optax.sgd(0.3),
        blobs(),
        key=KEY,
        epochs=20,
        augment=both,
        validation=blobs(),
    )
    assert run.history["val_accuracy"][-1] == 1


def test_masks_move_with_their_images_and_are_never_blended():
    masks = np.random.default_rng(0).choice([0, 7], (9, 12, 12)).astype(np.int32)
    images = masks[..., None].astype(np.float32)
    moves = jc.random_flip(), jc.random_crop(2), jc.random_affine(rotate=40, method="nearest")
    x, y = jc.augment.together(*moves)(KEY, images, {"mask": masks, "label": LABELS[:9]})
    assert_close(x[..., 0], y["mask"], 0)
    assert (y["mask"] != masks).any()
    assert_same(y["label"], LABELS[:9])

    smooth = jc.augment.together(*moves[:2], jc.random_affine(rotate=40), jc.random_erase(1.0))
    blended, same = smooth(KEY, images, masks)
    assert_same(same, y["mask"])
    assert len(np.unique(blended)) > 2


def test_an_augmentation_may_make_the_labels_but_not_hide_bad_ones():
    x, y = blobs()
    options = {"model": linear_model(), "optimizer": optax.sgd(0.1), "key": KEY}
    shifted = jc.fit(data=(x, y + 1), augment=lambda key, x, y: (x, y - 1), **options)
    assert_close(shifted.params, jc.fit(data=(x, y), **options).params)
    with pytest.raises(ValueError, match="from 0 to 2"):
        jc.fit(data=(x, y[:, None] + 1), augment=jc.augment.mixup(3), **options)
