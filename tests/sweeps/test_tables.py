import math
import re

import numpy as np
import pandas as pd
import pytest

import jaxcnn as jc
from tests.sweeps.made_up import made_up


def cells(found):
    header, _, *rows = str(found).splitlines()
    return [re.split(r"\s{3,}(?![\s-]*-\s)", line.strip()) for line in (header, *rows)]


def test_with_seeds_a_row_is_a_configuration():
    losses = {0.1: [1.0, 2.0, 3.0], 0.2: [0.5, 0.7, math.inf], 0.3: [math.inf] * 3}
    found = made_up(jc.grid(lr=list(losses), seed=range(3)), lambda lr, seed: losses[lr][seed])
    assert cells(found) == [
        ["rank", "lr", "val_loss", "loss", "seeds", "epochs", "status"],
        ["1", "0.1", "2.0000 ± 1.0000", "4.0000 ± 2.0000", "3", "2", "completed"],
        ["2", "0.2", "0.6000 ± 0.1414", "1.2000 ± 0.2828", "3", "0–2", "2 completed, 1 diverged"],
        ["3", "0.3", "3", "0", "diverged"],
    ]


def test_with_one_seed_there_is_no_deviation():
    found = made_up(jc.grid(lr=[2e-7, 0.5], seed=[4]), lambda lr, seed: lr)
    assert cells(found)[1:] == [
        ["1", "2e-07", "4", "2.0e-07", "4.0e-07", "2", "completed"],
        ["2", "0.5", "4", "0.5000", "1.0000", "2", "completed"],
    ]


def test_over_seeds_is_what_pandas_makes_of_the_records():
    draws = np.random.default_rng(0)
    space = jc.grid(lr=[0.1, 0.2], kernel=[(3, 3), (1, 5)], seed=[0, 1], fold=["a", "b", "c"])
    found = made_up(space, lambda **_: draws.uniform(), monitor="val_f1")
    means = pd.DataFrame(found.over_seeds()).set_index(["lr", "kernel"])
    assert means["mean"].is_monotonic_decreasing
    assert means["mean"].equals(means["val_f1_mean"])
    assert means[["seeds", "folds", "trials", "diverged"]].values.tolist() == [[2, 3, 6, 0]] * 4
    for score in ("loss", "val_f1"):
        expected = (
            pd.DataFrame(found.records()).groupby(["lr", "kernel"])[score].agg(["mean", "std"])
        )
        np.testing.assert_allclose(means.sort_index()[[f"{score}_mean", f"{score}_std"]], expected)
    assert cells(found)[0][-4:] == ["seeds", "folds", "epochs", "status"]


def test_no_column_takes_the_place_of_another():
    config = {"loss": "a", "config_loss": "b", "mean": "c", "config": "d", "epochs": "e"}
    found = made_up([config], lambda **_: 0.5, monitor="status")
    for row in (found.records()[0], found.over_seeds()[0]):
        assert [value for value in row.values() if value in list("abcde")] == list("abcde")
        assert (row["epochs"], row["status"]) == (2, "completed")
    assert (found.records()[0]["score_status"], found.over_seeds()[0]["mean"]) == (0.5, 0.5)


def test_a_score_that_is_not_a_number_is_neither_averaged_nor_best():
    found = made_up(jc.grid(seed=[0, 1, 2]), lambda seed: [math.nan, 1.0, 2.0][seed])
    (row,) = found.over_seeds()
    assert (row["mean"], row["diverged"], row["status"]) == (1.5, 1, "2 completed, 1 unscored")
    with pytest.raises(jc.DivergenceError, match="No trial has a finite val_loss"):
        _ = made_up([{}], lambda: math.nan).best


def test_a_mean_over_some_folds_does_not_beat_one_over_all():
    found = made_up(jc.grid(lr=[1, 2], fold=[0, 1]), lambda lr, fold: lr + 10.0 * fold)
    hard = found.trials[1]
    assert found.best.config == {"lr": 1, "fold": 0}
    hard.history, hard.status, hard.latest = {}, "interrupted", None
    found.trials[0].history["val_loss"][-1] = 3.0
    assert found.best.config == {"lr": 2, "fold": 0}
    assert "unfinished: 1 of 4 trials" in str(found)
