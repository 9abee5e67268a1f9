import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxcnn as jc
from jaxcnn.training.objective import Objective
from tests.helpers import KEY, assert_close, normal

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


MAPS, MASKS = normal(5, 2, 4, 3), np.random.default_rng(0).choice([0, 1, 2, 255], (5, 2, 4))
MASKS[3] = 255
WEIGHTS = [0.5, 2.0, 3.0]


def evaluate(outputs, targets, **options):
    return jc.evaluate(jc.identity(), {}, {}, (outputs, targets), **options)


def surprise(logits, labels):
    """In NumPy, for class numbers."""
    chosen = np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return np.log(np.exp(logits).sum(-1)) - chosen


@pytest.mark.parametrize("batch_size", [2, 5])
def test_weighted_and_ignored_labels_are_exact_over_the_data_set(batch_size):
    kept = MASKS != 255
    logits, labels = MAPS[kept], MASKS[kept]
    hits = np.mean(logits.argmax(-1) == labels)
    expected = {
        "loss": np.average(surprise(logits, labels), weights=np.take(WEIGHTS, labels)),
        "accuracy": hits,
        "listed": hits,
        "own": hits,
    }
    loss = functools.partial(jc.losses.cross_entropy, weights=WEIGHTS, ignore=255)
    metrics = {"listed": jc.losses.accuracy, "own": lambda y, t: y.argmax(-1) == t}
    assert_close(evaluate(MAPS, MASKS, loss=loss, metrics=metrics, batch_size=batch_size), expected)
    assert_close(loss(MAPS, MASKS).mean(), expected["loss"])


@pytest.mark.parametrize("rows", [False, True])
def test_weights_smoothing_and_ignoring_match_pytorch(rows):
    torch = pytest.importorskip("torch")
    targets, ignore = (np.asarray(jax.nn.softmax(-MAPS)), None) if rows else (MASKS, 255)
    theirs = torch.nn.functional.cross_entropy(
        torch.tensor(MAPS).movedim(-1, 1),
        torch.tensor(targets).movedim(-1, 1) if rows else torch.tensor(targets),
        weight=torch.tensor(WEIGHTS),
        ignore_index=ignore or -100,
        label_smoothing=0.2,
    )
    assert_close(jc.losses.cross_entropy(MAPS, targets, 0.2, WEIGHTS, ignore).mean(), theirs.item())


def test_an_ignored_class_is_skipped_in_rows_too():
    expected = surprise(LOGITS, LABELS)[LABELS != 0].mean()
    for targets in (LABELS, ROWS):
        assert_close(jc.losses.cross_entropy(LOGITS, targets, ignore=0).mean(), expected)


def test_a_batch_with_nothing_to_score():
    loss = functools.partial(jc.losses.cross_entropy, smoothing=0.1, ignore=255)
    value, gradient = jax.value_and_grad(lambda y: loss(y, MASKS[3:4]).mean())(MAPS[3:4])
    assert value == 0 and not gradient.any()
    with pytest.raises(ValueError, match="nothing to score"):
        evaluate(MAPS[3:4], MASKS[3:4], loss=loss)
    with pytest.raises(ValueError, match="nothing to score"):
        jc.fit(
            jc.dense(MAPS.shape[-1]), optax.sgd(0.1), (MAPS[3:4], MASKS[3:4]), key=KEY, loss=loss
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1, 2]}, "each of the 3 classes"),
        ({"weights": [1, -1, 1]}, "not negative"),
        ({"ignore": 0.5}, "ignore must be an integer"),
        ({"ignore": 254}, "has 255.*ignore=label"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jc.losses.cross_entropy(MAPS, MASKS, **{"ignore": 255} | settings)


def test_a_users_function_does_not_see_the_padding():
    def centred(outputs, targets):
        return (targets - targets.mean()) ** 2

    targets = np.float32([0, 0, 0, 0, 1, 3, 8])
    assert_close(evaluate(normal(7, 2), targets, loss=centred, batch_size=4)["loss"], 26 / 7)


def weighted_rows(logits, rows):
    return -(np.float32(WEIGHTS)[None] * rows * jax.nn.log_softmax(logits)).sum(-1)


def weighted_labels(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.reshape(-1))
    return losses * jnp.array(WEIGHTS)[labels]


BROADCASTS = {
    "a column as rows": (weighted_rows, LOGITS, LABELS[:, None]),
    "a column of floats as rows": (weighted_rows, LOGITS, np.float32(LABELS[:, None])),
    "a column inside optax": (
        lambda y, t: optax.losses.safe_softmax_cross_entropy(y, t.astype(float)),
        LOGITS,
        LABELS[:, None],
    ),
    "a map of columns as rows": (
        lambda y, t: optax.softmax_cross_entropy(y, t),
        MAPS,
        MASKS[..., None] % 3,
    ),
    "as many samples as classes": (weighted_rows, LOGITS[:3], LABELS[:3]),
    "a column of class weights": (weighted_labels, LOGITS, LABELS[:, None]),
    "one-hot of a column": (
        lambda y, t: optax.softmax_cross_entropy(y, jax.nn.one_hot(t, 3)).mean(-1),
        LOGITS,
        LABELS[:, None],
    ),
    "a column of outputs": (lambda y, t: jnp.abs(y - t).mean(-1), LOGITS[:, :1], LOGITS[:, 0]),
    "one of two targets": (
        lambda y, t: jax.jit(lambda a, b: (a - b).mean(-1))(y[:, 0], t[0]) + t[1][:, 0],
        LOGITS,
        (LOGITS[:, :1], LOGITS[:, 1:2]),
    ),
    "square masks": (lambda y, t: (y - t).mean((1, 2, 3)), normal(2, 2, 2, 1), normal(2, 2, 2)),
}


@pytest.mark.parametrize(("loss", "outputs", "targets"), BROADCASTS.values(), ids=BROADCASTS)
def test_a_silent_broadcast_is_refused(loss, outputs, targets):
    assert len(jax.eval_shape(loss, outputs, targets)) == len(outputs)  # JAX alone allows it.
    with pytest.raises(ValueError, match="The loss broadcasts"):
        jax.eval_shape(Objective.of(loss, ()).measure, outputs, targets)


DELIBERATE = {
    "rows, with as many samples as classes": (weighted_rows, LOGITS[:3], ROWS[:3]),
    "labels, with as many samples as classes": (weighted_labels, LOGITS[:3], LABELS[:3]),
    "a column made one-hot": (
        lambda y, t: weighted_rows(y, t == np.arange(3)[None]),
        LOGITS,
        LABELS[:, None],
    ),
    "quantiles": (lambda y, t: jnp.maximum(t - y, 0.1 * (y - t)), LOGITS, LOGITS[:, :1]),
    "contrastive": (lambda y, t: ((y @ y.T) * (t == t.T)).mean(-1), LOGITS, LABELS[:, None]),
    "ranking": (lambda y, t: ((y - y.T) * (t[:, None] > t[None])).mean(-1), LOGITS[:, :1], LABELS),
    "a fixed batch size": (lambda y, t: y.reshape(5) - t, LOGITS[:, :1], LOGITS[:, 0]),
}


@pytest.mark.parametrize(("loss", "outputs", "targets"), DELIBERATE.values(), ids=DELIBERATE)
def test_a_deliberate_broadcast_is_allowed(loss, outputs, targets):
    scores = jax.eval_shape(Objective.of(loss, ()).measure, outputs, targets)
    assert scores["loss"].shape == (len(outputs),)


@pytest.mark.parametrize("labels", [LABELS[:, None], LABELS[:3]], ids=["column", "square"])
def test_optaxs_cross_entropy_takes_class_numbers(labels):
    logits = LOGITS[: len(labels)]
    scores = evaluate(logits, labels, loss=optax.softmax_cross_entropy)
    assert_close(scores["loss"], surprise(logits, labels.ravel()).mean())


@pytest.mark.parametrize(
    "weights",
    [
        {2: 3, 0: 1, 1: 2},
        pd.Series([2, 2, 2, 1, 1, 0]).value_counts(),
        pd.Series(list("cccbba")).value_counts().sort_index(),
        pd.Series(pd.Categorical(list("aaabbc"), list("cba"))).value_counts().sort_index(),
    ],
)
def test_weights_with_keys_go_to_their_classes(weights):
    each = optax.softmax_cross_entropy_with_integer_labels(LOGITS, LABELS)
    found = jc.losses.cross_entropy(LOGITS, LABELS, weights=weights).mean()
    assert_close(found, np.average(each, weights=LABELS + 1))


@pytest.mark.parametrize(
    "weights", [pd.Series(list("cccbba")).value_counts(), {"a": 1, "b": 2, "c": 3}, {1: 5}]
)
def test_weights_in_an_unknown_order_are_refused(weights):
    with pytest.raises(ValueError, match="in the classes' order"):
        jc.losses.cross_entropy(LOGITS, LABELS, weights=weights)
    with pytest.raises(ValueError, match="in the classes' order"):
        jc.losses.binary_cross_entropy(LOGITS, ROWS, positive_weight=weights)


def test_positive_weights_follow_a_frames_columns():
    counts = pd.DataFrame(ROWS, columns=list("zxy")).sum()
    found = jc.losses.binary_cross_entropy(LOGITS, ROWS, positive_weight=counts)
    assert_close(found, jc.losses.binary_cross_entropy(LOGITS, ROWS, positive_weight=[2, 2, 1]))


def test_series_that_differ_only_in_their_keys_share_no_program():
    for keys in [0, 1, 2], [2, 1, 0]:
        weights = pd.Series([1.0, 2, 3], keys)
        loss = functools.partial(jc.losses.cross_entropy, weights=weights)
        found = jc.evaluate(jc.identity(), {}, {}, (LOGITS, LABELS), loss=loss)["loss"]
        assert_close(found, loss(LOGITS, LABELS).mean())


@pytest.mark.parametrize("name", ["binary_cross_entropy", "binary_focal", "binary_dice"])
def test_a_binary_loss_refuses_a_black_and_white_mask(name):
    with pytest.raises(ValueError, match="from 0 to 1, but sample 0 has 255"):
        getattr(jc.losses, name)(LOGITS[None], 255 * ROWS[None])


def test_a_metrics_measure_must_take_the_mask():
    with pytest.raises(TypeError, match="outputs, targets, kept"):
        jc.metrics.Metric("mine", lambda outputs, targets: outputs, float)
