import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import assert_close, normal

LOGITS, LABELS = normal(5, 3), np.array([0, 2, 1, 1, 0])
ROWS = np.eye(3)[LABELS]


@pytest.mark.parametrize(
    "targets", [LABELS, LABELS[:, None], LABELS.astype(float), ROWS, ROWS.astype(np.uint8)]
)
def test_every_form_of_label_gives_the_same(targets):
    assert_close(
        jc.losses.cross_entropy(LOGITS, targets), optax.softmax_cross_entropy(LOGITS, ROWS)
    )
    assert_close(jc.losses.accuracy(LOGITS, targets), LOGITS.argmax(1) == LABELS)


def test_smoothing_and_soft_labels():
    soft = optax.smooth_labels(ROWS, 0.3)
    expected = optax.softmax_cross_entropy(LOGITS, soft)
    assert_close(jc.losses.cross_entropy(LOGITS, LABELS, smoothing=0.3), expected)
    assert_close(jc.losses.cross_entropy(LOGITS, soft), expected)


def test_pixels_are_averaged_within_a_sample():
    logits = normal(2, 4, 5, 3)
    labels = logits.argmax(-1)
    labels[0, 0] = (labels[0, 0] + 1) % 3
    assert jc.losses.accuracy(logits, labels).tolist() == [0.75, 1]


def test_a_bad_label_or_output_never_scores_under_jit():
    assert np.isnan(jax.jit(jc.losses.cross_entropy)(LOGITS[:2], jnp.array([-1, 3]))).all()
    assert jc.losses.accuracy(jnp.full((1, 2), np.nan), jnp.array([0])) == 0
    assert jc.losses.cross_entropy(jnp.array([[0, -np.inf]]), jnp.array([0])) == 0


def test_a_column_against_a_vector_does_not_broadcast():
    outputs, targets = np.array([[1.0], [-3.0]]), np.array([0.0, 0.0])
    assert jc.losses.squared_error(outputs, targets).tolist() == [1, 9]
    assert jc.losses.absolute_error(outputs, targets).tolist() == [1, 3]
    assert jc.losses.binary_accuracy(outputs, targets).tolist() == [0, 1]
    assert_close(jc.losses.binary_cross_entropy(outputs, targets), np.log1p(np.exp([1, -3])))
    with pytest.raises(ValueError, match="do not fit"):
        jc.losses.squared_error(LOGITS, LABELS)
