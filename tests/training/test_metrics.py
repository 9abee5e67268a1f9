import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import jaxcnn as jc
from jaxcnn.training import programs
from jaxcnn.training.accumulation import Accumulator
from tests.helpers import KEY, assert_close, linear_model, normal
from tests.training.common import (
    DATA,
    HELD_OUT,
    assert_equals_fit,
    fit,
    interrupt_after,
    linear,
    sweep,
)

M, BINARY = jc.metrics, jc.losses.binary_cross_entropy
PEERS = {
    "f1": sk.f1_score,
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "iou": sk.jaccard_score,
}
RANDOM = np.random.default_rng(0)
# Class 3 is only predicted, class 4 is only true, and class 5 is neither.
LOGITS = np.float32(RANDOM.normal(size=(24, 6)) - [0, 0, 0, 0, 50, 50])
LABELS = RANDOM.choice([0, 1, 2, 4], 24, p=[0.5, 0.2, 0.2, 0.1])
# The last label is never true and never predicted.
TAGS = (RANDOM.random((24, 6)) < [0.5, 0.3, 0.2, 0.5, 0.3, 0]).astype(np.uint8)


def evaluate(outputs, targets, metrics, batch_size=7, **options):
    data = outputs, targets
    return jc.evaluate(
        jc.identity(), {}, {}, data, metrics=metrics, batch_size=batch_size, **options
    )


def ignoring(label, loss=jc.losses.cross_entropy):
    return functools.partial(loss, ignore=label)


VOID = np.arange(24) % 5 == 0
CLASSES, GUESSES = (LABELS, LOGITS.argmax(1)), (TAGS[:, 0], LOGITS[:, 0] > 0)
#: The outputs, the targets, the loss, and the truth and predictions that they stand for.
CASES = {
    "classes": (LOGITS, LABELS, jc.losses.cross_entropy, CLASSES),
    "soft": (LOGITS, 0.4 * np.eye(6)[LABELS] + 0.1, jc.losses.focal, CLASSES),
    "one logit": (LOGITS[:, :1], TAGS[:, 0], BINARY, GUESSES),
    "multi-label": (LOGITS, TAGS, BINARY, (TAGS, LOGITS > 0)),
    "pixels": (
        LOGITS.reshape(4, 3, 2, 6),
        np.where(VOID, 255, LABELS).astype(np.uint8).reshape(4, 3, 2),
        ignoring(255),
        [values[~VOID] for values in CLASSES],
    ),
    "binary pixels": (
        LOGITS[:, 0].reshape(4, 3, 2, 1),
        np.where(VOID, 255, TAGS[:, 0]).reshape(4, 3, 2),
        ignoring(255, BINARY),
        [values[~VOID] for values in GUESSES],
    ),
}


@pytest.mark.parametrize(("outputs", "targets", "loss", "plain"), CASES.values(), ids=CASES)
def test_counted_scores_agree_with_scikit_learn(outputs, targets, loss, plain):
    averages = ["macro", "weighted", "micro"] + ["binary"] * (outputs.shape[-1] == 1)
    metrics = {f"{name} {a}": getattr(M, name)(a) for name in PEERS for a in averages}
    scores = evaluate(outputs, targets, metrics, len(outputs) - 1, loss=loss)
    for key in metrics:
        name, average = key.split()
        assert scores[key] == pytest.approx(PEERS[name](*plain, average=average, zero_division=0))


def test_a_metric_can_be_called_on_arrays():
    assert M.f1()(LOGITS, LABELS) == pytest.approx(sk.f1_score(*CLASSES, average="macro"))
    assert M.iou("micro")(LOGITS, TAGS) == sk.jaccard_score(TAGS, LOGITS > 0, average="micro")


def test_an_ignored_class_is_left_out_of_the_average():
    kept = LABELS != 0
    expected = sk.f1_score(LABELS[kept], CLASSES[1][kept], labels=[1, 2, 3, 4], average="macro")
    assert evaluate(LOGITS, LABELS, [M.f1()], loss=ignoring(0))["f1"] == pytest.approx(expected)


def test_ranked_scores_agree_with_scikit_learn_where_outputs_tie():
    tied, present = LOGITS.round(), [0, 1, 2, 4]
    scores = evaluate(tied, LABELS, {"a": M.auroc(), "w": M.auroc("weighted"), "k": M.top_k(2)})
    chances = softmax(np.float64(tied), 1)
    areas = [sk.roc_auc_score(c == LABELS, chances[:, c]) for c in present]
    assert scores["a"] == pytest.approx(np.mean(areas))
    assert scores["w"] == pytest.approx(np.average(areas, weights=np.bincount(LABELS)[present]))
    assert scores["k"] == sk.top_k_accuracy_score(LABELS, tied, k=2, labels=range(6))
    tags = evaluate(tied, TAGS, [M.auroc()], loss=BINARY)["auroc"]
    assert tags == pytest.approx(sk.roc_auc_score(TAGS[:, :5], tied[:, :5]))
    # A sigmoid would round these to 0 and 1.
    single = M.auroc()(100 * tied[:, 0], TAGS[:, 0])
    assert single == pytest.approx(sk.roc_auc_score(TAGS[:, 0], tied[:, 0]))
    assert np.isnan(M.auroc()(tied[:, 0], TAGS[:, 5]))


def test_counts_stay_exact_past_float32_and_int32():
    metric, pixels = M.recall("binary"), 2**24 + 1
    shapes = jax.ShapeDtypeStruct((1, pixels, 1), "float32")
    counts = jax.eval_shape(metric.statistics, shapes, shapes)
    assert {leaf.dtype for leaf in counts} == {np.dtype("int32")}
    accumulator, batch = Accumulator(metric), np.int32([2**31 - 1])
    for hits in (batch, batch, batch - 1):
        accumulator.add(counts._make([hits, batch, batch, batch]))
    assert accumulator.result() == (3 * (2**31 - 1) - 1) / (3 * (2**31 - 1))


def squares(outputs, targets, kept):
    return ((outputs[..., 0] - targets) ** 2).sum(where=kept), kept.sum()


def rmse(power=0.5):
    return M.Metric("rmse", squares, lambda sums: (sums[0] / sums[1]) ** power, maximize=False)


def test_a_users_metrics_skip_padding_and_ignored_pixels():
    def errors(outputs, targets, kept):
        return jnp.where(kept, abs(outputs[..., 0] - targets), jnp.nan)

    outputs, targets, loss, _ = CASES["pixels"]
    median = M.Metric("median", errors, np.nanmedian, gather=True)
    scores = evaluate(outputs, targets, [rmse(), median], 3, loss=loss)
    error = (LOGITS[:, 0] - LABELS)[~VOID]
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))
    assert scores["median"] == pytest.approx(np.median(abs(error)))


def test_a_users_metric_sees_todays_values():
    def measure(outputs, targets, kept):
        return (outputs > threshold).sum()

    above = M.Metric("above", measure, float)
    for threshold in (0.0, 1.0):
        assert evaluate(LOGITS, LABELS, [above], 24)["above"] == (threshold < LOGITS).sum()


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (LABELS, {"metrics": [M.f1]}, r"jc.metrics.f1\(...\)"),
        (LABELS, {"metrics": [], "loss": M.f1()}, "no gradient"),
        (LABELS, {"metrics": [M.f1(), M.f1("micro")]}, "in a dict"),
        (LABELS, {"metrics": [M.f1("binary")]}, "there are 6 classes"),
        (LABELS, {"metrics": [M.Metric("m", lambda y, t, kept: t, sum)]}, "sums over the batch"),
        (LABELS + 3, {"metrics": [M.f1()], "loss": lambda y, t: y[:, 0]}, "from 0 to 5"),
        (TAGS, {"metrics": [M.f1()], "loss": lambda y, t: y[:, 0]}, "multilabel=True or"),
    ],
)
def test_misuse_is_named(targets, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(LOGITS, targets, **options)


def test_training_scores_are_over_the_whole_epoch(monkeypatch):
    monkeypatch.setattr(programs, "_TABLE_BYTES", 1)  # Each call then has room for one step.
    metrics, data = [M.f1(), M.auroc()], jax.tree.map(lambda a: a[:48], DATA)
    options = {"metrics": metrics, "validation": HELD_OUT, "devices": jax.devices("cpu")}
    run = fit(optimizer=optax.sgd(0.0), data=data, **options)
    assert list(run.history)[:4] == ["loss", "accuracy", "f1", "auroc"]
    for prefix, (x, y) in (("", data), ("val_", HELD_OUT)):
        logits = jc.predict(linear_model(), run.params, run.state, x)
        for metric in metrics:
            assert run.scores[prefix + metric.name] == pytest.approx(metric(logits, y))


def test_pixels_from_outside_the_image_are_not_counted():
    data = np.zeros((4, 4, 4, 1), np.float32), np.zeros((4, 4, 4), np.uint8)
    pixels = M.Metric("pixels", lambda y, t, kept: kept.sum(), float)
    options = {"augment": jc.augment.together(jc.pad(1)), "metrics": [M.iou(), pixels]}
    scores = fit(jc.dense(2), data=data, **options).scores
    assert (scores["iou"], scores["pixels"]) == (1, 64)


def test_a_metric_knows_which_way_is_better():
    options = {"metrics": {"hit_error": M.f1(), "rmse": rmse()}, "epochs": 3, "patience": 3}
    for name, best in (("hit_error", np.argmax), ("rmse", np.argmin)):
        run = fit(optimizer=optax.sgd(0.01), monitor=name, **options)
        assert np.argmax(run.history[name]) != np.argmin(run.history[name])
        assert run.epoch == 1 + best(run.history[name])


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.thorough)])
def test_a_vmapped_sweep_is_ranked_and_halved_by_a_metric(devices):
    options = {"metrics": [M.f1(), M.auroc()], "log_every": 2}
    layout = {"group_size": 3, "devices": jax.devices("cpu")[:devices]}
    space = jc.grid(lr=[1e-6, 0.3, 1e38])
    found = sweep(linear, space, monitor="val_f1", halving=2, **layout, **options)
    assert [trial.status for trial in found.trials] == ["stopped", "completed", "diverged"]
    assert found.best.config == {"lr": 0.3}
    assert_equals_fit(found.best, linear(0.3), **options)
    alone = fit(*linear(0.3), key=found.best.key, epochs=2, **options)
    assert_close(found.best.steps, alone.steps, 1e-4)


def test_resuming_notices_another_metric(tmp_path):
    def train(f1="macro", power=0.5, **options):
        metrics = [M.f1(f1), rmse(power)]
        return fit(metrics=metrics, epochs=2, checkpoint=tmp_path, resume=True, **options)

    with pytest.raises(KeyboardInterrupt):
        train(callback=interrupt_after(1))
    with pytest.raises(ValueError, match="metric f1's definition"):
        train(f1="weighted")
    with pytest.raises(ValueError, match="metric rmse's score"):
        train(power=1)
    assert train().history == fit(metrics=[M.f1(), rmse()], epochs=2).history


def test_a_step_of_your_own_loop_gives_the_batchs_score():
    init, step = jc.trainer(jc.layer_scale(1.0), optax.sgd(0.0), metrics=[M.f1()])
    _, scores = jax.jit(step)(init(KEY, LOGITS), (LOGITS, LABELS), KEY)
    assert scores["f1"] == pytest.approx(sk.f1_score(*CLASSES, average="macro"))


def test_outputs_that_are_nan_are_wrong():
    outputs = np.full_like(normal(24, 6), np.nan)
    assert [M.f1()(outputs, LABELS), M.top_k(5)(outputs, LABELS)] == [0, 0]
    assert np.isnan(M.auroc()(outputs, LABELS))


def test_probabilities_are_not_taken_for_logits():
    logits, labels = 3 * normal(40, 3), np.arange(40) % 3
    chances, answers = np.asarray(jax.nn.sigmoid(logits)), normal(40, 3, seed=1) > 0
    for score in jc.metrics.f1(), jc.report:
        for outputs, targets in (chances, answers), (chances[:, 0], answers[:, 0]):
            with pytest.raises(ValueError, match="look like probabilities"):
                score(outputs, targets)
    with pytest.raises(ValueError, match="look like probabilities"):
        jc.metrics.auroc()(softmax(logits, -1), labels)

    # Where they give the same score, they are as good as logits.
    assert jc.metrics.f1()(chances > 0.5, answers) == jc.metrics.f1()(logits, answers)
    assert jc.metrics.f1()(softmax(logits, -1), labels) == jc.metrics.f1()(logits, labels)
    assert_close(jc.metrics.auroc()(chances, answers), sk.roc_auc_score(answers, chances))


@pytest.mark.parametrize(
    ("head", "metric"),
    [
        (jc.sigmoid(), jc.metrics.f1(multilabel=True)),
        (jc.sigmoid(), jc.losses.binary_accuracy),
        (jc.softmax(), jc.metrics.auroc(multilabel=False)),
    ],
)
def test_a_metric_refuses_a_model_that_ends_in_probabilities(head, metric):
    data = normal(3, 3), np.eye(3)
    with pytest.raises(ValueError, match="from the model into your loss"):
        jc.evaluate(head, {}, {}, data, loss=jc.losses.squared_error, metrics=[metric])


def test_a_monitor_that_is_never_defined_stops_nothing():
    x, labels = normal(8, 3), np.arange(8) % 2
    options = {"metrics": [jc.metrics.auroc()], "monitor": "val_auroc", "patience": 1, "epochs": 3}
    one_class = x, 0 * labels
    run = jc.fit(jc.dense(2), optax.sgd(0.1), (x, labels), key=KEY, validation=one_class, **options)
    assert np.isnan(run.history["val_auroc"]).all()
    assert (run.status, run.epoch) == ("completed", 3)
