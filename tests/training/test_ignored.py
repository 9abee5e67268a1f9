import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training.ignored import mark_ignored, replace_ignored_pixels
from jaxcnn.training.objective import Objective
from tests.helpers import KEY, assert_close, normal

LOGITS = normal(3, 2, 4, 2)
LABELS = (normal(3, 2, 4) > 0).astype(np.uint8)
# Half of one image, all of the next, and none of the last.
OUTSIDE = np.zeros((3, 2, 4), bool)
OUTSIDE[0, :, :2] = OUTSIDE[1] = True

CASES = {
    "numbers": (jc.losses.cross_entropy, LOGITS, LABELS),
    "a column": (jc.losses.cross_entropy, LOGITS, LABELS[..., None]),
    "floats": (jc.losses.cross_entropy, LOGITS, np.float32(LABELS)),
    "integer rows": (jc.losses.cross_entropy, LOGITS, np.eye(2, dtype=np.uint8)[LABELS]),
    "smoothed and weighted": (
        functools.partial(jc.losses.cross_entropy, smoothing=0.2, weights=[1, 3]),
        LOGITS,
        LABELS,
    ),
    "optax": (optax.softmax_cross_entropy_with_integer_labels, LOGITS, LABELS),
    "booleans": (jc.losses.binary_cross_entropy, LOGITS[..., :1], LABELS > 0),
    "depths": (jc.losses.squared_error, LOGITS, normal(3, 2, 4, 2, seed=1)),
    "own, per pixel": (lambda y, t: (y - t) ** 2, LOGITS, normal(3, 2, 4, 2, seed=1)),
    "own, of booleans": (lambda y, t: y[..., 0] * ~t, LOGITS, LABELS > 0),
}


def marked(targets):
    return mark_ignored(targets, OUTSIDE.reshape(OUTSIDE.shape + (1,) * (targets.ndim - 3)))


@pytest.mark.parametrize(("loss", "outputs", "targets"), CASES.values(), ids=CASES)
def test_marked_pixels_count_for_nothing(loss, outputs, targets):
    objective = Objective.of(loss, ())

    def with_marks(outputs):
        return objective.measure(outputs, marked(targets), before_augment=targets)

    def kept_alone(outputs):
        return objective.measure(outputs[~OUTSIDE], targets[~OUTSIDE])

    def scores_and_gradient(measure):
        gradient = jax.grad(lambda y: measure(y)["loss"].mean())
        return jax.jit(lambda y: (jax.tree.map(jnp.mean, measure(y)), gradient(y)))(outputs)

    assert_close(scores_and_gradient(with_marks), scores_and_gradient(kept_alone))


def test_a_loss_of_whole_images_sees_only_real_pixels():
    def dice(logits, masks):
        guess = jax.nn.sigmoid(logits[..., 0])
        return 1 - 2 * (guess * masks).sum((1, 2)) / (guess + masks).sum((1, 2))

    measure = jax.jit(Objective.of(dice, ()).measure)
    half, whole = dice(LOGITS[:1, :, 2:], LABELS[:1, :, 2:]), dice(LOGITS[2:], LABELS[2:])
    assert_close(measure(LOGITS, marked(LABELS), LABELS)["loss"].mean(), (half + whole)[0] / 2)


def test_outputs_of_a_lower_resolution_are_replaced_alike():
    small = np.arange(6.0).reshape(3, 1, 2, 1)
    replaced = jax.jit(replace_ignored_pixels)(small, OUTSIDE)
    assert replaced.ravel().tolist() == [1, 1, 0, 0, 4, 5]


def own_cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean((1, 2))


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [(jc.losses.cross_entropy, 2), (jc.losses.binary_cross_entropy, 1), (own_cross_entropy, 2)],
)
def test_fit_learns_nothing_from_outside_the_image(loss, outputs):
    data = np.zeros((4, 4, 4, 1), np.float32), np.ones((4, 4, 4), np.uint8)
    plain, cropped = (
        jc.fit(jc.dense(outputs), optax.sgd(1.0), data, key=KEY, loss=loss, augment=augment)
        for augment in (None, jc.augment.together(jc.random_crop(2)))
    )
    assert_close((cropped.params, cropped.history), (plain.params, plain.history))


def test_an_infinity_in_the_data_is_no_mark():
    depths = np.ones((2, 4, 4, 1), np.float32)
    depths[1, 0, 0] = -np.inf
    options = {"loss": jc.losses.squared_error, "augment": jc.augment.together(jc.random_crop(1))}
    with pytest.raises(ValueError, match="infinity, first in sample 1"):
        jc.fit(jc.dense(1), optax.sgd(1.0), (np.ones_like(depths), depths), key=KEY, **options)
