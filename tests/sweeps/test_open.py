"""A sweep opened from its folder is the sweep that ran there."""

import math
import shutil

import jax
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.training import checkpoint_file
from tests.helpers import KEY, ROOT, assert_same, blobs, small_model
from tests.training.common import X, interrupt_after, linear, outcome, sweep

FIXTURES = ROOT / "tests/fixtures"
SPACE = jc.grid(lr=[0.3, 1e-4, np.inf, 0.03, 3e-4], seed=[1, 0])
OPTIONS = {"epochs": 4, "halving": 2, "patience": 2, "ema": 0.5, "log_every": 2}
OPTIONS |= {"metrics": [jc.metrics.f1()], "monitor": "val_f1"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return sweep(linear, [*SPACE, SPACE[0]], checkpoint=folder, **OPTIONS), folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "copy")


def assert_same_sweep(opened, found):
    assert str(opened) == str(found)
    assert str(opened.records()) == str(found.records())
    assert str(opened.over_seeds()) == str(found.over_seeds())
    assert [t.config for t in opened.ranking] == [t.config for t in found.ranking]


def test_it_ranks_and_plots_as_the_sweep_did(finished, copy):
    found, before = finished[0], {path: path.read_bytes() for path in copy.iterdir()}
    assert {trial.status for trial in found.trials} == {"stopped", "diverged"}
    opened = jc.Sweep.open(copy)
    assert_same_sweep(opened, found)
    assert (opened.monitor, len(opened.dropped)) == (found.monitor, len(found.dropped))
    assert opened.trials[0] is opened.trials[-1]
    for trial, twin in zip(opened.trials, found.trials, strict=True):
        assert_same(outcome(trial), outcome(twin))
        assert (str(trial.steps), trial.key) == (str(twin.steps), twin.key)
    drawn = [jc.plot.scores(one).axes[0].lines[0].get_xydata() for one in (opened, found)]
    assert_same(*drawn)
    assert before == {path: path.read_bytes() for path in copy.iterdir()}
    with pytest.raises(ValueError, match="has no models"):
        opened.predict(X)


def test_it_ranks_by_any_score_and_knows_which_way(copy):
    for name, maximize in (("f1", True), ("val_loss", False)):
        opened = jc.Sweep.open(copy, monitor=name)
        assert (opened.monitor.name, opened.monitor.maximize) == (name, maximize)
        assert opened.over_seeds()[0]["mean"] == opened.over_seeds()[0][f"{name}_mean"]
    with pytest.raises(ValueError, match="monitor must be one of"):
        jc.Sweep.open(copy, monitor="val_iou")


def test_weights_are_read_when_asked_for_and_only_if_they_are_those_scored(copy, monkeypatch):
    opened, reads, read = jc.Sweep.open(copy), [], checkpoint_file.read
    monkeypatch.setattr(checkpoint_file, "read", lambda path: reads.append(path) or read(path))
    assert str(opened) and not reads
    assert opened.best.params and opened.best.state == {}
    assert len(reads) == 1
    dropped = next(trial for trial in opened.trials if trial in opened.dropped and trial.epochs)
    sweep(linear, [dropped.config], checkpoint=copy, resume=True, **OPTIONS)
    with pytest.raises(ValueError, match="has changed since"):
        _ = dropped.params
    later = jc.Sweep.open(copy)
    assert [trial.config for trial in later.trials] == [dropped.config]
    assert "Left out: 9 of the folder's files" in str(later)


def test_an_unfinished_sweep_says_so(tmp_path):
    options = {"checkpoint": tmp_path, "resume": True, **OPTIONS}
    for epochs in (1, 2):
        with pytest.raises(KeyboardInterrupt) as caught:
            sweep(linear, SPACE, callback=interrupt_after(epochs), **options)
        assert_same_sweep(jc.Sweep.open(tmp_path), caught.value.sweep)
        assert "unfinished" in str(jc.Sweep.open(tmp_path))


@pytest.mark.thorough
def test_settings_come_back_as_they_were_or_as_distinct_text(tmp_path):
    plain = [(3, 3), [3, 3], {1: (None,)}, math.inf, True, 1, "<lambda>"]
    space = jc.grid(a=[*plain, lambda: 1, lambda: 2])
    found = sweep(lambda a: linear(0.1), space, epochs=1, static=["a"], checkpoint=tmp_path)
    values = [trial.config["a"] for trial in jc.Sweep.open(tmp_path).trials]
    assert repr(values[:7]) == repr(plain)
    assert len(set(values[6:])) == 3
    assert len(jc.Sweep.open(tmp_path).over_seeds()) == len(found.over_seeds()) == 9


def test_damaged_files_are_all_named_and_the_rest_can_be_opened(copy):
    first, second, *_ = sorted(copy.glob("run-*"))
    first.write_bytes(first.read_bytes()[:-4] + b"\1\2\3\4")
    second.write_bytes(second.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"(?s)2 of the sweep's 10 .*{first.name}") as caught:
        jc.Sweep.open(copy)
    assert second.name in str(caught.value)
    first.unlink(), second.unlink()
    assert "unfinished: 2 of 10" in str(jc.Sweep.open(copy))
    (copy / "sweep.jaxcnn").write_bytes(b"")
    with pytest.raises(ValueError, match=r"sweep\.jaxcnn is cut off"):
        jc.Sweep.open(copy)


def test_what_is_not_one_sweep_is_refused(copy, tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        jc.Sweep.open(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="holds no sweep"):
        jc.Sweep.open(tmp_path)
    with pytest.raises(ValueError, match="from a fit"):
        jc.Sweep.open(FIXTURES / "version-1/fit")
    options = OPTIONS | {"key": jax.random.key(5), "epochs": 1}
    sweep(linear, SPACE[:1], checkpoint=tmp_path / "other", **options)
    shutil.copy(next((tmp_path / "other").glob("run-*")), copy)
    with pytest.raises(ValueError, match="from another sweep"):
        jc.Sweep.open(copy)


def test_a_refused_resume_leaves_the_sweep_as_it_was(finished, copy):
    with pytest.raises(ValueError, match="another job"):
        sweep(linear, SPACE[:1], checkpoint=copy, resume=True, **OPTIONS | {"ema": 0.6})
    assert_same_sweep(jc.Sweep.open(copy), finished[0])


@pytest.mark.parametrize(("version", "halved", "mean"), [(1, 0.01, 41 / 42), (2, 0.003, 38 / 42)])
def test_folders_of_every_version_open(version, halved, mean):
    opened = jc.Sweep.open(FIXTURES / f"version-{version}/sweep")
    assert [trial.config for trial in opened.trials] == jc.grid(lr=[0.003, 0.01, 0.03], seed=[0, 1])
    rows = opened.over_seeds()
    assert [row["status"] for row in rows] == ["completed", "completed", "stopped"]
    assert (rows[0]["mean"], rows[2]["lr"]) == (pytest.approx(mean), halved)
    best = opened.best
    assert (best.config, best.key) == ({"lr": 0.03, "seed": 1}, jax.random.fold_in(KEY, 1))
    scores = jc.evaluate(small_model(), best.params, best.state, blobs(21, seed=1))
    assert scores["loss"] == pytest.approx(best.scores["val_loss"], 1e-4)


def test_a_version_1_folder_with_files_missing_or_mixed(tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1/sweep", tmp_path / "sweep")
    last = folder / "run-0005.safetensors"
    last.write_bytes(last.read_bytes().replace(b"6 trials, a4", b"6 trials, b5"))
    with pytest.raises(ValueError, match="mixes several sweeps"):
        jc.Sweep.open(folder)
    last.unlink()
    assert "unfinished: 1 of 6 trials" in str(jc.Sweep.open(folder))


def test_a_folder_without_its_manifest_opens_and_says_what_it_assumes(finished, copy):
    (copy / "sweep.jaxcnn").unlink()
    opened = jc.Sweep.open(copy, monitor="val_f1")
    assert opened.best.config == finished[0].best.config
    assert "has no sweep.jaxcnn" in str(opened)
