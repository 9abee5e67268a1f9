"""The checkpoint folder, and going on from it."""

import errno
import os
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.io import files
from tests.helpers import KEY, ROOT, assert_close, assert_same, blobs, small_model
from tests.training import job
from tests.training.common import X, Y, fit, interrupt_after, outcome

FIXTURES = ROOT / "tests/fixtures"
FILE = "run-0000.safetensors"
WORSENING = (X, (Y + 1) % 3)


@pytest.fixture
def resume(tmp_path):
    return lambda **options: fit(**{"checkpoint": tmp_path, "resume": True, **options})


def test_ctrl_c_loses_no_finished_epoch(resume, tmp_path):
    noisy, epochs = optax.noisy_sgd(0.1, key=KEY), []
    with pytest.raises(KeyboardInterrupt):
        resume(optimizer=noisy, epochs=2, callback=interrupt_after(1))
    resumed = resume(optimizer=noisy, epochs=2, callback=lambda run: epochs.append(run.epoch))
    assert epochs == [2]
    assert_same(resumed.params, fit(optimizer=noisy, epochs=2).params)
    assert_same(jc.load(tmp_path / FILE), (resumed.params, resumed.state))


def test_a_full_disk_leaves_the_last_checkpoint_whole(resume, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"run-0000.*No space left") as caught:
        resume(epochs=3, callback=lambda run: monkeypatch.setattr(os, "fsync", full))
    assert caught.value.run.epochs == 2
    assert {path.name for path in tmp_path.iterdir()} - {".jaxcnn.lock"} == {FILE}
    assert resume(epochs=1).epochs == 1


def test_a_folder_with_a_run_needs_resume(resume):
    resume(epochs=2)
    with pytest.raises(FileExistsError, match="resume=True"):
        resume(resume=False)
    with pytest.raises(ValueError, match="has had 2 epochs"):
        resume(epochs=1)


def test_one_live_run_to_a_folder(resume, tmp_path):
    def meanwhile(run):
        (tmp_path / "link").symlink_to(tmp_path)
        with pytest.raises(BlockingIOError, match="still going"):
            resume(epochs=3, checkpoint=tmp_path / "link")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resume(callback=meanwhile)
    assert resume(epochs=2).epochs == 2


def test_only_our_own_leftovers_are_deleted(resume, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ours, theirs = tmp_path / f".jaxcnn-{'0' * 16}.partial", tmp_path / ".notes.partial"
    ours.touch()
    theirs.touch()
    resume(checkpoint="~")
    assert [path.exists() for path in (ours, theirs, tmp_path / FILE)] == [False, True, True]


def test_a_damaged_file_is_refused_and_kept(resume, tmp_path):
    resume()
    damaged = (tmp_path / FILE).read_bytes()[:-40] + bytes(40)
    (tmp_path / FILE).write_bytes(damaged)
    with pytest.raises(ValueError, match="checksum"):
        resume(epochs=2)
    assert (tmp_path / FILE).read_bytes() == damaged


def test_more_patience_goes_on_and_less_is_refused(resume):
    options = {"epochs": 9, "validation": WORSENING}
    assert [resume(patience=1, **options).epochs for _ in range(2)] == [2, 2]
    longer = resume(patience=3, **options)
    assert (longer.epochs, longer.status) == (4, "stopped")
    assert_same(outcome(longer), outcome(fit(patience=3, **options)))
    with pytest.raises(ValueError, match="patience was 3"):
        resume(patience=2, **options)


def test_a_callbacks_stop_is_remembered(resume):
    resume(epochs=3, callback=lambda run: True)
    again = resume(epochs=3)
    assert (again.epochs, again.status) == (1, "stopped")
    assert resume(epochs=3, resume="changed").epochs == 3


@pytest.mark.parametrize(
    "sgd", [optax.sgd, optax.inject_hyperparams(optax.sgd)], ids=["plain", "injected"]
)
def test_a_changed_job_goes_on_with_the_change(sgd, resume):
    first, data = resume(optimizer=sgd(0.1)), [blobs(16, seed=2)]
    changed = {
        "optimizer": sgd(0.5),
        "data": data,
        "loss": lambda y, t: jc.losses.cross_entropy(y, t) / 2,
    }
    run = resume(epochs=2, resume="changed", **changed)
    assert_close(run.params, fit(params=first.params, state=first.state, **changed).params)
    assert run.history["accuracy"][0] == first.scores["accuracy"]
    assert np.isnan(run.history["accuracy"][1])
    assert resume(epochs=3, **changed).epochs == 3


def test_the_best_epoch_outlives_only_a_change_that_scores_alike(resume):
    options = {"patience": 9, "resume": "changed"}
    resume(epochs=2, validation=(X, Y), **options)
    assert resume(epochs=3, validation=(X, Y), optimizer=optax.sgd(-0.1), **options).epoch == 2
    assert resume(epochs=5, validation=WORSENING, **options).epoch == 4


def test_a_diverged_run_goes_on_only_with_a_change(resume):
    with pytest.raises(jc.DivergenceError, match="step 1,"):
        resume(optimizer=optax.sgd(np.inf), batch_size=64, resume=False)
    for _ in range(2):
        with pytest.raises(jc.DivergenceError, match="in epoch 2"):
            resume(optimizer=optax.sgd(lambda step: jnp.where(step < 4, 0.1, np.inf)), epochs=3)
    calm = resume(optimizer=optax.sgd(optax.constant_schedule(0.1)), epochs=3, resume="changed")
    assert_close(outcome(calm), outcome(fit(epochs=3)))


@pytest.mark.parametrize("kind", ["fit", "sweep"])
def test_version_2_checkpoints_resume(kind, tmp_path):
    folder, epochs = shutil.copytree(FIXTURES / "version-2" / kind, tmp_path / kind), set()
    options = {"checkpoint": folder, "resume": True, "callback": lambda run: epochs.add(run.epochs)}
    assert_close(job.train(kind, adam=False, **options), job.unbroken(kind), 1e-4)
    assert epochs == {3}


def test_a_version_1_fit_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1/fit", tmp_path / "fit")
    recorded = dict(files.read(folder / FILE)[1]["history"])
    # It holds no statistics for its averaged weights, so they are worked out.
    for epochs in (2, 3):
        resumed = job.train("fit", adam=False, checkpoint=folder, resume=True, epochs=epochs)
        fresh = job.train("fit", adam=False, epochs=epochs)
        for name, values in fresh.items():
            if "history/val_" not in name:
                assert_close(resumed[name], values, 1e-4)
    assert resumed["0/history/val_loss"][:2].tolist() == recorded["val_loss"]
    assert files.read(folder / FILE)[1]["version"] == 2


def test_a_version_1_sweep_resumes_and_takes_more_trials(tmp_path):
    folder, trained = shutil.copytree(FIXTURES / "version-1/sweep", tmp_path / "sweep"), []
    options = {"key": KEY, "epochs": 3, "batch_size": 10, "ema": 0.9, "patience": 100}

    def sweep(**more):
        space = jc.grid(lr=[0.1, 0.03, 0.01, 0.003], seed=[1, 0])
        build, validation = lambda lr: (small_model(), optax.sgd(lr)), blobs(21, seed=1)
        return jc.sweep(build, space, blobs(), validation=validation, **options, **more).trials

    saved_epochs = sum(len(files.read(path)[1]["history"][0][1]) for path in folder.iterdir())
    for _ in range(2):
        resumed = sweep(checkpoint=folder, resume=True, callback=trained.append)
    assert len(trained) == 8 * 3 - saved_epochs
    for trial, fresh in zip(resumed, sweep(), strict=True):
        assert_close(trial.last, fresh.last, 1e-4)
    assert [files.read(path)[1]["version"] for path in folder.glob("run-*")] == [2] * 8


def test_version_1_is_held_to_what_it_recorded(tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1/fit", tmp_path / "fit")
    options = {"epochs": 2, "batch_size": 10, "ema": 0.9, "patience": 1, "validation": blobs(21)}
    options |= {"checkpoint": folder, "resume": True, "model": jc.remat(small_model())}
    assert fit(**options).epochs == 2
    changes = {
        "rate": {"model": small_model(0.3)},
        "samples": {"data": blobs(65)},
        "ema": {"ema": 0.8},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=f"Cannot resume.*{message}"):
            fit(**options | change)
