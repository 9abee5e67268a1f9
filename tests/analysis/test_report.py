import numpy as np
import pytest
from sklearn import metrics as sk

import jaxcnn as jc
from jaxcnn.training import decisions
from tests.helpers import normal

LOGITS = normal(4, 3, 5, 4) - np.float32([0, 0, 0, 50])
MASKS = np.uint8([0, 1, 2, 255])[normal(4, 3, 5, 4, seed=1).argmax(-1)]
TRUTH, GUESSES = MASKS[MASKS != 255], LOGITS.argmax(-1)[MASKS != 255]


def columns(found):
    names = "precision", "recall", "f1", "support"
    return [[record[name] for record in found.records()] for name in names]


def test_a_report_of_pixels_agrees_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(decisions, "_VALUES_PER_BLOCK", 120)
    found = jc.report(LOGITS, MASKS, ["[b]", "road", "car", "absent"], ignore=255)
    options = {"y_true": TRUTH, "y_pred": GUESSES, "labels": range(4)}
    assert found.confusion.tolist() == sk.confusion_matrix(**options).tolist()
    expected = sk.precision_recall_fscore_support(**options, average=None, zero_division=0)
    np.testing.assert_allclose(columns(found), expected)
    rows = {line.split()[0]: line.split()[-5:] for line in str(found).splitlines() if line}
    assert rows["absent"] == ["-", "-", "-", "-", "0"]
    assert rows["[b]"][3] == f"{found.records()[0]['iou']:.4f}"
    assert rows["macro"][3] == f"{sk.jaccard_score(TRUTH, GUESSES, average='macro'):.4f}"


def test_independent_labels_and_a_single_logit():
    logits, tags = normal(20, 3), normal(20, 3, seed=1) > 0
    found = jc.report(logits, tags)
    assert found.confusion.tolist() == sk.multilabel_confusion_matrix(tags, logits > 0).tolist()
    expected = sk.precision_recall_fscore_support(tags, logits > 0, average=None)
    np.testing.assert_allclose(columns(found), expected)
    single = jc.report(logits[:, :1], tags[:, 0], ["no", "yes"])
    assert single.confusion.tolist() == found.confusion[0].tolist()
    with pytest.raises(ValueError, match="Independent labels"):
        jc.plot.confusion_matrix(logits, tags)


def test_the_plot_of_pixels_shows_percentages():
    (axes,) = jc.plot.confusion_matrix(LOGITS, MASKS, ignore=255).axes
    shares = sk.confusion_matrix(TRUTH, GUESSES, labels=range(4), normalize="true")
    np.testing.assert_allclose(axes.images[0].get_array(), shares)
    assert axes.texts[0].get_text() == f"{100 * shares[0, 0]:.0f}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LOGITS, MASKS), "has 255"),
        ((LOGITS, MASKS[:3]), "4 samples, but labels has 3"),
        ((LOGITS[:0], MASKS[:0]), "numbers for each sample"),
        ((LOGITS[:, 0, 0], ["a", "b", "a", "b"]), "numbers for each sample"),
        ((GUESSES, TRUTH), "Pass the logits"),
        ((LOGITS * np.nan, MASKS % 3), "NaN"),
        ((LOGITS, MASKS % 3, "abc"), "3 class names for 4"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jc.report(*arguments)


@pytest.mark.parametrize("classes", [{"cat": 1, "dog": 0}, {"cat", "dog"}, 2])
def test_class_names_need_an_order(classes):
    for show in jc.report, jc.plot.confusion_matrix:
        with pytest.raises(ValueError, match="names in order"):
            show(np.eye(2), np.arange(2), classes)
