import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import jaxcnn as jc
from jaxcnn.training.augment import _draw_partners
from jaxcnn.training.ignored import is_ignored
from tests.helpers import KEY, assert_close, assert_same, blobs, linear_model, quickly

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


#: Classes 1 and 2 only, so that a 0 can only have come from outside.
MASKS = np.random.default_rng(0).integers(1, 3, (6, 12, 12), dtype=np.int32)
PAINTED = MASKS[..., None].astype(np.float32)
ENCODINGS = {
    "int32": lambda masks: masks,
    "uint8": lambda masks: masks.astype(np.uint8),
    "channel": lambda masks: masks[..., None],
    "bool": lambda masks: masks == 1,
    "float": lambda masks: masks.astype(np.float32) / 4,
    "one-hot": lambda masks: np.eye(3, dtype=np.float32)[masks],
    "one-hot uint8": lambda masks: np.eye(3, dtype=np.uint8)[masks],
}
ENCODED = {name: encode(MASKS) for name, encode in ENCODINGS.items()}


def own_layer(fn, op=None):
    return jc.Layer(lambda key, x: ({}, {}), lambda p, s, x, mode: (fn(x), {}), op=op)


def test_masks_move_with_their_images_and_outside_is_ignored_in_any_encoding():
    turn = jc.remat(jc.serial(jc.random_affine(rotate=40, method="nearest")))
    moves = jc.augment.together(jc.random_flip(), jc.random_crop(2), turn, jc.pad(1))
    x, y = quickly(moves, KEY, PAINTED, ENCODED | {"label": LABELS[:6]})
    shown = x[..., 0].astype(np.int32)
    outside = shown == 0
    assert 0 < outside[:, 1:-1, 1:-1].mean() < 0.5
    assert_same(y["label"], LABELS[:6].astype(np.int32))
    for name, encode in ENCODINGS.items():
        assert is_ignored(y[name][outside]).all(), name
        np.testing.assert_array_equal(y[name][~outside], encode(shown)[~outside], name)


def test_masks_are_never_blended():
    def moved(method, *more):
        turn = jc.random_affine(rotate=40, method=method)
        return quickly(jc.augment.together(turn, *more), KEY, PAINTED, MASKS)

    (_, nearest), (blended, y) = moved("nearest"), moved("linear", jc.random_erase(1.0))
    kept = ~is_ignored(y)
    assert len(np.unique(blended)) > 3
    assert_same(y[kept], nearest[kept])
    assert 0.99 < kept.sum() / (~is_ignored(nearest)).sum() <= 1


def test_masks_keep_their_dtype_where_nothing_comes_from_outside():
    crop = jc.random_crop(2, padding_mode="reflect")
    moves = jc.augment.together(jc.random_flip(), crop, jc.upsample(2), jc.residual(jc.relu()))
    x, y = quickly(moves, KEY, PAINTED, ENCODED["uint8"])
    assert_same(y, x[..., 0].astype(np.uint8) // 2)


def test_own_layers_say_whether_they_move_pixels():
    def turn(x):
        return jnp.rot90(x, 1, (1, 2))

    brighten = own_layer(lambda x: x + 1, jc.ops.Augmentation())
    x, y = jc.augment.together(own_layer(turn, jc.ops.MovesPixels()), brighten)(KEY, PAINTED, MASKS)
    assert_same((x, y), (turn(PAINTED) + 1, turn(MASKS)))
    for unknown in (own_layer(turn), jc.residual(jc.random_flip()), jc.max_pool(2)):
        with pytest.raises(jc.LayerError, match=r"'layer_0|residual_0|max_pool_0'.*MovesPixels"):
            jc.augment.together(unknown)(KEY, PAINTED, MASKS)
    assert_same(jc.augment.together(own_layer(turn))(KEY, PAINTED, LABELS[:6])[0], turn(PAINTED))


def test_cutmix_pastes_the_same_box_into_masks():
    x, y = quickly(jc.augment.cutmix(3), KEY, PAINTED, ENCODED)
    shown = x[..., 0].astype(np.int32)
    assert (shown != MASKS).any()
    assert_same(y, {name: encode(shown) for name, encode in ENCODINGS.items()})
    with pytest.raises(ValueError, match="do not match the pixels"):
        jc.augment.cutmix(3)(KEY, PAINTED, MASKS[:, ::2, ::2])


def test_mixup_blends_masks_and_keeps_ignored_pixels_out():
    both = jc.augment.chain(jc.augment.together(jc.random_crop(2)), jc.augment.mixup(3, 1.0))
    x, y = quickly(both, KEY, PAINTED, {name: ENCODED[name] for name in ("int32", "one-hot")})
    assert_same(y["int32"], y["one-hot"])
    kept = ~is_ignored(y["int32"]).any(-1)
    assert 0.5 < kept.mean() < 1
    assert len(np.unique(y["int32"][kept])) > 4
    assert_close(y["int32"][kept] @ np.arange(3), x[kept][:, 0])


def test_mixup_does_not_blend_the_label_to_ignore():
    masks = MASKS.copy()
    masks[:, 0] = 255
    _, y = quickly(jc.augment.mixup(3, ignore=255), KEY, PAINTED, masks)
    assert_same(is_ignored(y).all(-1), masks == 255)


def test_pixels_from_outside_teach_nothing():
    # A model that sees nothing learns the classes' frequencies, and class 0 never occurs.
    model, shift = jc.serial(jc.rescale(0.0), jc.dense(2)), jc.random_crop(6)
    data, options = (PAINTED, np.ones_like(MASKS)), {"key": KEY, "epochs": 2, "batch_size": 6}
    plain = jc.fit(model, optax.sgd(1.0), data, **options)
    shifted = jc.fit(model, optax.sgd(1.0), data, augment=jc.augment.together(shift), **options)
    assert_close(shifted.params, plain.params)


def test_an_augmentation_may_make_the_labels_but_not_hide_bad_ones():
    x, y = blobs()
    options = {"model": linear_model(), "optimizer": optax.sgd(0.1), "key": KEY}
    shifted = jc.fit(data=(x, y + 1), augment=lambda key, x, y: (x, y - 1), **options)
    assert_close(shifted.params, jc.fit(data=(x, y), **options).params)
    with pytest.raises(ValueError, match="from 0 to 2"):
        jc.fit(data=(x, y[:, None] + 1), augment=jc.augment.mixup(3), **options)


@pytest.mark.parametrize("alpha", [0.05, 0.2, 1.0, 8.0])
def test_shares_follow_the_beta_distribution(alpha):
    count = 20_000
    partner, share = quickly(lambda key, alpha: _draw_partners(key, count, alpha), KEY, alpha)
    assert sorted(partner.tolist()) == list(range(count))
    assert abs(np.corrcoef(partner, np.arange(count))[0, 1]) < 0.03
    places = np.array([1e-4, 0.01, 0.1, 0.3, 0.45, 0.5, 0.7, 0.99])
    below = (np.asarray(share)[:, None] <= places).mean(0)
    np.testing.assert_allclose(below, scipy.special.betainc(alpha, alpha, places), atol=0.012)
