import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training.ignored import mark_ignored
from jaxcnn.training.objective import Objective
from tests.helpers import assert_close, normal, quickly
from tests.training.common import fit

L = jc.losses
LOGITS = normal(3, 2, 4, 3)
LABELS = normal(3, 2, 4, 3, seed=1).argmax(-1)
ROWS, WEIGHTS = np.eye(3, dtype=np.float32)[LABELS], np.float32([1, 2, 5])
# Three pixels of one image, all of the next, and none of the last.
VOID = np.zeros((3, 2, 4), bool)
VOID[0, 0, :3] = VOID[1] = True


def dice_of_kept_pixels(chances):
    def of_image(index):
        p, t = chances[index][~VOID[index]], ROWS[index][~VOID[index]]
        of_class = 1 - ((p * t).sum(0) + 1) / ((p + t).sum(0) / 2 + 1)
        return of_class @ WEIGHTS / WEIGHTS.sum()

    return (of_image(0) + of_image(2)) / 2


def focal_of_kept_pixels(logits):
    p, weights = (jax.nn.softmax(logits) * ROWS).sum(-1)[~VOID], WEIGHTS[LABELS[~VOID]]
    return -(weights * (1 - p) ** 2 * jnp.log(p)).sum() / weights.sum()


def weighted_binary(logits):
    p = jax.nn.sigmoid(logits)
    return -(WEIGHTS * ROWS * jnp.log(p) + (1 - ROWS) * jnp.log(1 - p))[~VOID].mean()


#: A loss, its settings, its targets, and its formula.
CASES = {
    "dice": (
        L.dice,
        {"weights": WEIGHTS},
        LABELS,
        lambda y: dice_of_kept_pixels(jax.nn.softmax(y)),
    ),
    "binary_dice": (
        L.binary_dice,
        {"weights": WEIGHTS},
        ROWS,
        lambda y: dice_of_kept_pixels(jax.nn.sigmoid(y)),
    ),
    "focal": (L.focal, {"weights": WEIGHTS}, LABELS, focal_of_kept_pixels),
    "binary_focal": (
        L.binary_focal,
        {"alpha": 0.25},
        ROWS,
        lambda y: optax.sigmoid_focal_loss(y, ROWS, alpha=0.25)[~VOID].mean(),
    ),
    "positive_weight": (
        L.binary_cross_entropy,
        {"positive_weight": WEIGHTS},
        ROWS,
        weighted_binary,
    ),
}


@pytest.mark.parametrize(("loss", "settings", "targets", "formula"), CASES.values(), ids=CASES)
def test_weights_and_an_ignored_label_are_exact(loss, settings, targets, formula):
    loss, targets = functools.partial(loss, ignore=255, **settings), targets.copy()
    targets[VOID] = 255
    expected = quickly(jax.value_and_grad(formula), LOGITS)
    assert_close(quickly(jax.value_and_grad(lambda y: loss(y, targets).mean()), LOGITS), expected)
    scores = jc.evaluate(jc.identity(), {}, {}, (LOGITS, targets), loss=loss, batch_size=2)
    right = LOGITS.argmax(-1) == LABELS if targets.ndim == 3 else (LOGITS > 0) == ROWS
    assert_close(scores, {"loss": expected[0], "accuracy": right[~VOID].mean()})


def test_a_certain_prediction_has_a_finite_gradient():
    def total(logits):
        of_classes = L.focal(logits, LABELS, gamma=0.5) + L.dice(logits, LABELS)
        return (of_classes + L.binary_focal(logits, ROWS, 0.5) + L.binary_dice(logits, ROWS)).sum()

    assert np.isfinite(quickly(jax.grad(total), 400 * ROWS - 200)).all()


def test_a_users_loss_that_asks_what_is_kept_is_exact():
    def own(logits, masks, kept):
        return jax.nn.sigmoid(logits[..., 0]).sum((1, 2), where=kept) ** 2

    measure = Objective.of(own, ()).measure
    scores = quickly(lambda y: measure(y, mark_ignored(LABELS, VOID), LABELS), LOGITS)
    assert_close(scores["loss"].mean(), own(LOGITS, LABELS, ~VOID)[::2].mean())


def test_each_term_of_a_sum_is_normalised_as_it_is_alone():
    focal = functools.partial(L.focal, weights=WEIGHTS)
    dice = functools.partial(L.dice, weights=WEIGHTS, ignore=255)
    loss = L.combine(focal, dice, factors=[1, 0.5])
    expected = quickly(
        lambda y: focal_of_kept_pixels(y) + dice_of_kept_pixels(jax.nn.softmax(y)) / 2, LOGITS
    )
    data = LOGITS, np.where(VOID, 255, LABELS)
    scores = jc.evaluate(jc.identity(), {}, {}, data, loss=loss, batch_size=2)
    right = LOGITS.argmax(-1) == LABELS
    assert_close(scores, {"loss": expected, "accuracy": right[~VOID].mean()})
    assert_close(quickly(loss, *data).mean(), expected)
    measure = Objective.of(loss, ()).measure
    in_training = quickly(lambda y: measure(y, mark_ignored(LABELS, VOID), LABELS), LOGITS)
    assert_close(in_training["loss"].mean(), expected)


def test_mixup_must_know_the_ignored_label():
    options = {"loss": functools.partial(L.focal, ignore=255), "augment": jc.augment.mixup(3)}
    with pytest.raises(ValueError, match="ignore=255 too"):
        fit(**options)
