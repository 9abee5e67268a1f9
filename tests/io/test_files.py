import errno
import os
import stat
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.io import atomic, files
from tests.helpers import ROOT, assert_same

PARAMS = {"kernel": np.float32([[1, 2], [3, 4]]), "bias": np.float32([5, 6])}
WRITERS = {
    "save": lambda path: jc.save(path, PARAMS, {}),
    "export": lambda path: jc.export(path, jc.dense(2), PARAMS, {}, (1, 2), platforms=["cpu"]),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def test_no_changed_byte_goes_unnoticed():
    files.write("whole", "weights", PARAMS, epoch=1)
    whole = Path("whole").read_bytes()
    for position in range(len(whole)):
        for flip in (1, 3):  # The second turns version 2 into 1.
            damaged = bytearray(whole)
            damaged[position] ^= flip
            Path("damaged").write_bytes(damaged)
            with pytest.raises(ValueError, match=r"^damaged (is|has)"):
                files.read("damaged")


@pytest.mark.parametrize(("old", "new"), [(b"F32", b"I32"), (b"[2,2]", b"[1,4]")])
def test_the_checksum_covers_dtypes_and_shapes(old, new):
    jc.save("model", PARAMS, {})
    Path("model").write_bytes(Path("model").read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="checksum"):
        jc.load("model")


def test_empty_and_big_endian_arrays_match_their_checksum():
    files.write("odd", "weights", {"empty": np.zeros((0, 2)), "big": np.arange(3, dtype=">f4")})
    assert_same(files.read("odd")[0], {"empty": np.zeros((0, 2)), "big": np.float32([0, 1, 2])})


@pytest.mark.parametrize("version", [1, 2])
def test_weights_of_each_version_open(version):
    arrays, details = files.read(ROOT / f"tests/fixtures/version-{version}/weights.safetensors")
    assert details["version"] == version
    assert arrays["state/batch_norm_0/var"].tolist() == [1, 1, 1, 1]


@each_writer
def test_a_tilde_is_the_home_folder(write):
    write("~/models/one")
    assert os.listdir() == ["home"]
    assert os.listdir("home/models") == ["one"]


def test_a_tilde_is_the_home_folder_when_loading():
    jc.save("home/one", PARAMS, {})
    assert_same(jc.load(Path("~/one")), (PARAMS, {}))


@pytest.mark.parametrize("use", [*WRITERS.values(), jc.load], ids=[*WRITERS, "load"])
@pytest.mark.parametrize("url", ["gs://bucket/model", Path("s3://bucket/model"), "file:///model"])
def test_a_url_is_refused(use, url):
    with pytest.raises(ValueError, match="is a URL"):
        use(url)
    assert not os.listdir()


def test_a_colon_alone_makes_no_url():
    for name in ("run-12:30", "./gs:/model"):
        jc.save(name, PARAMS, {})
        assert Path(name).is_file()


@each_writer
@pytest.mark.parametrize("mode", [0o600, 0o666, 0o440], ids=oct)
def test_writing_again_keeps_the_mode(write, mode, monkeypatch):
    Path("model").touch()
    Path("model").chmod(mode)
    while_writing = []
    monkeypatch.setattr(os, "fsync", lambda file: while_writing.append(os.stat(file).st_mode))
    write("model")
    assert stat.S_IMODE(os.stat("model").st_mode) == mode
    assert stat.S_IMODE(while_writing[0]) & ~mode == 0


def test_a_new_file_gets_the_usual_mode():
    Path("usual").touch()
    jc.save("model", PARAMS, {})
    assert os.stat("model").st_mode == os.stat("usual").st_mode


def test_a_link_stays_a_link_and_a_pipe_a_pipe():
    Path("latest").symlink_to("model")
    jc.save("latest", PARAMS, {})
    assert Path("latest").is_symlink()
    assert_same(jc.load("model"), (PARAMS, {}))
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="not a file"):
        jc.save("pipe", PARAMS, {})


def test_a_full_disk_leaves_the_old_file_and_nothing_else(monkeypatch):
    def fail(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    jc.save("model", PARAMS, {})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        jc.save("model", {}, {})
    assert os.listdir() == ["model"]
    assert_same(jc.load("model"), (PARAMS, {}))


def test_only_our_partial_files_are_removed(monkeypatch):
    names = []
    monkeypatch.setattr(os, "fsync", lambda file: names.extend(os.listdir()))
    jc.save("model", PARAMS, {})
    (ours,) = names
    theirs = [".notes.partial", ".0123456789ab.partial", ".jaxcnn-notes.partial"]
    for name in [ours, *theirs]:
        Path(name).touch()
    atomic.remove_partial_files(Path())
    assert sorted(os.listdir()) == sorted([*theirs, "model"])


def test_any_process_saves(monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda *_: 1)
    jc.save("model", PARAMS, {})
    assert_same(jc.load("model"), (PARAMS, {}))
