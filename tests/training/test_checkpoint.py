import errno
import os
import random
import shutil
import time

import numpy as np
import optax
import pytest

import jaxcnn as jc
from tests.helpers import (
    KEY,
    ROOT,
    assert_close,
    assert_same,
    blobs,
    linear_model,
    python,
    small_model,
    start_python,
)
from tests.training import job

#: Set it to 20 for the long form of the kill test.
KILLS = int(os.environ.get("JAXCNN_TEST_KILLS", "2"))
VERSION_1 = ROOT / "tests/fixtures/version-1"


def fit(folder, model=None, optimizer=None, count=64, **options):
    options = {"key": KEY, "epochs": 2, "batch_size": 16, "checkpoint": folder, **options}
    return jc.fit(model or small_model(), optimizer or optax.adam(0.01), blobs(count), **options)


@pytest.mark.parametrize("kind", ["fit", "sweep"])
def test_killed_and_resumed_equals_unbroken(kind, tmp_path):
    epochs, rng = 60 * KILLS, random.Random(0)
    command = job.__file__, kind, tmp_path, "--epochs", epochs

    def written():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("checkpoint/run-*")}

    for _ in range(KILLS):
        before = written()
        with start_python(*command) as process:
            while written() == before and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
        assert process.returncode < 0
    python(*command)
    assert_same(dict(np.load(tmp_path / "0.npz")), job.train(kind, epochs=epochs))


def test_ctrl_c_loses_no_finished_epoch(tmp_path):
    def interrupt(run):
        raise KeyboardInterrupt

    noisy, epochs = optax.noisy_sgd(0.1, key=KEY), []
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, optimizer=noisy, callback=interrupt)
    resumed = fit(
        tmp_path, optimizer=noisy, resume=True, callback=lambda run: epochs.append(run.epoch)
    )
    assert epochs == [2]
    assert_same(resumed.params, fit(None, optimizer=noisy).params)
    assert_same(jc.load(tmp_path / "run-0000.safetensors"), (resumed.params, resumed.state))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"run-0000.*No space left"):
        fit(tmp_path, callback=lambda run: monkeypatch.setattr(os, "fsync", full))
    assert [path.name for path in tmp_path.iterdir()] == ["run-0000.safetensors"]
    assert fit(tmp_path, epochs=1, resume=True).epochs == 1


def test_another_run_is_never_overwritten_or_continued(tmp_path):
    fit(tmp_path)
    before = (tmp_path / "run-0000.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        fit(tmp_path)
    changes = {
        "layers": {"model": linear_model()},
        "features": {"model": small_model(width=5)},
        "rate": {"model": small_model(rate=0.3)},
        "optimizer": {"optimizer": optax.sgd(0.1, 0.9)},
        "has no opt_state": {"optimizer": optax.sgd(0.1)},
        "activation": {"model": jc.replace(small_model(), "head", lambda _: jc.dense(3, abs))},
        "validation": {"validation": [blobs()]},
        "number of samples": {"count": 65},
        "batch": {"batch_size": 8},
        "key": {"key": np.ones(2, np.uint32)},
        "2 epochs": {"epochs": 1},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=f"Cannot resume.*{message}"):
            fit(tmp_path, resume=True, **{"epochs": 3, **change})
    assert (tmp_path / "run-0000.safetensors").read_bytes() == before
    with pytest.raises(ValueError, match="checkpoint=path"):
        fit(None, resume=True)


def test_another_search_space_is_refused(tmp_path):
    def sweep(rates, **options):
        build, space = lambda lr: (linear_model(), optax.sgd(lr)), jc.grid(lr=rates)
        return jc.sweep(build, space, blobs(), key=KEY, checkpoint=tmp_path, **options)

    sweep([0.1, np.inf])
    assert [trial.status for trial in sweep([0.1, np.inf], resume=True).trials] == [
        "completed",
        "diverged",
    ]
    with pytest.raises(FileExistsError):
        sweep([0.1, np.inf])
    for rates in ([0.1, 0.2], [0.1]):
        with pytest.raises(ValueError, match="search space"):
            sweep(rates, resume=True)


@pytest.mark.parametrize("kind", ["fit", "sweep"])
def test_version_1_checkpoints_resume(kind, tmp_path):
    folder = shutil.copytree(VERSION_1 / kind, tmp_path / kind)
    resumed = job.train(kind, adam=False, checkpoint=folder, resume=True)
    assert_close(resumed, job.train(kind, adam=False), 1e-4)
