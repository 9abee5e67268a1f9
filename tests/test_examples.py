"""Each example at a small size, with its finding asserted."""

import dataclasses

import numpy as np
import pytest

import jaxcnn as jc
from examples import (
    beyond_classifiers,
    dense_layers,
    dropout,
    letter_r,
    memory,
    perceptron,
    segmentation,
    sweep,
    sweep_by_hand,
    sweep_optuna,
    train,
    why_convolution,
)

DIGITS = jc.data.digits()


def test_train():
    assert train.main("digits") >= 0.98


def test_perceptron():
    (on_and, on_xor, mlp), gap = (found := perceptron.main())[0].values(), found[1]
    assert on_and == mlp == 1
    assert on_xor <= 0.75
    assert gap < 1e-6


def test_dense_layers(tmp_path):
    formula_gap, count, collapse_gap, degree = dense_layers.main(tmp_path)
    assert max(formula_gap, collapse_gap) < 1e-5
    assert (count, degree) == (15, 4)


@pytest.mark.thorough
def test_memory():
    assert memory.main() == {
        "dense": pytest.approx([14.5, 14.5], abs=0.1),
        "recurrent": pytest.approx([9, 20], abs=0.1),
    }


def test_letter_r(tmp_path):
    taken = letter_r.main(tmp_path)
    assert [name for name in taken if not taken[name]] == ["R shifted 3", "R turned 90°", "T", "J"]


@pytest.mark.thorough
def test_dropout(tmp_path):
    found = dropout.main(DIGITS, samples=50, epochs=300, out=tmp_path)
    assert found[0.0]["loss"] < found[0.4]["loss"] < found[0.8]["loss"]
    gaps = {rate: scores["val_loss"] - scores["loss"] for rate, scores in found.items()}
    assert gaps[0.8] < gaps[0.0]


@pytest.mark.thorough
def test_why_convolution():
    """The digits at random places on a larger canvas, where it pays to share weights."""
    rng = np.random.default_rng(0)

    def scattered(images, labels):
        canvas = np.pad(images, ((0, 0), (0, 8), (0, 8), (0, 0)))
        return np.stack([np.roll(one, rng.integers(0, 9, 2), (0, 1)) for one in canvas]), labels

    data = dataclasses.replace(DIGITS, train=scattered(*DIGITS.train), test=scattered(*DIGITS.test))
    found = why_convolution.main(data, epochs=5)
    (mlp, _), (_, dense_size) = found["MLP"], found["CNN, dense head"]
    for name, (accuracy, size) in found.items():
        assert accuracy > mlp or "CNN" not in name
        assert size < dense_size / 3 or name in ("MLP", "CNN, dense head")


@pytest.mark.thorough
def test_segmentation(tmp_path):
    assert min(segmentation.main(count=512, epochs=6, out=tmp_path).values()) > 0.7


@pytest.mark.thorough
def test_beyond_classifiers():
    found = beyond_classifiers.main()
    assert found["siamese"]["accuracy"] > 0.85
    assert found["autoencoder"]["squared_error"] < np.var(DIGITS.test[0] / 255, 0).mean() / 2
    assert found["two_and_two"]["accuracy"] > 0.9
    assert found["two_and_two"]["sum_error"] < 1


@pytest.mark.thorough
def test_sweeps(tmp_path):
    assert sweep.main(tmp_path) > 0.95
    accuracies = sweep_by_hand.main()
    assert accuracies[4] > 0.93 > accuracies[0]
    assert sweep_optuna.main(batches=2, batch=4) > 0.9
