import functools
import gzip
import hashlib
import http.server
import sys
import threading

import numpy as np
import pooch
import pytest
from PIL import Image

import jaxcnn as jc
from jaxcnn.data import standard
from tests.helpers import assert_same, blobs

IMAGES, LABELS = blobs(7)


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + np.array(array.shape, ">u4").tobytes()
        + array.astype(np.uint8).tobytes()
    )


def write_mnist(folder, pack=gzip.compress, rename=lambda name: name):
    folder.mkdir(parents=True, exist_ok=True)
    for name in standard.FASHION_HASHES:
        (folder / rename(name)).write_bytes(
            pack(idx(IMAGES[..., 0] if "images" in name else LABELS))
        )
    return folder


def test_digits_are_uint8_and_split_by_class():
    data = jc.data.digits()
    assert (data.train[0].dtype, data.train[0].max(), data.test[0].shape[1:]) == (
        np.uint8,
        255,
        (8, 8, 1),
    )
    assert set(np.bincount(data.test[1])) <= {35, 36, 37}
    assert not {image.tobytes() for image in data.test[0]} & {
        image.tobytes() for image in data.train[0]
    }


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[data\]"):
        jc.data.digits()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pack": bytes},
        {"pack": bytes, "rename": lambda name: name.removesuffix(".gz").replace("-idx", ".idx")},
    ],
    ids=["gzipped", "unpacked by a browser", "renamed"],
)
def test_mnist_as_people_keep_it(tmp_path, options):
    write_mnist(tmp_path / "MNIST" / "raw", **options)
    assert_same(jc.data.mnist(tmp_path).test, (IMAGES, LABELS))
    assert jc.data.fashion_mnist(tmp_path).classes[9] == "Ankle boot"


def test_every_reader_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_mnist(tmp_path)))
    assert_same(jc.data.mnist("~").test[1], LABELS)
    assert jc.data.read_idx("~/t10k-labels-idx1-ubyte.gz").tolist() == LABELS.tolist()
    (tmp_path / "pictures/a").mkdir(parents=True)
    Image.new("L", (1, 1), 7).save(tmp_path / "pictures/a/0.png")
    assert jc.data.read_image("~/pictures/a/0.png", 1, grey=True).item() == 7
    assert jc.data.image_folder("~/pictures", 1).classes == ("a",)


def test_debians_copy_comes_before_a_download(tmp_path, monkeypatch):
    monkeypatch.setattr(standard, "DEBIAN_FOLDER", write_mnist(tmp_path))
    monkeypatch.setattr(pooch, "retrieve", None)
    assert_same(jc.data.fashion_mnist().train, (IMAGES, LABELS))


def test_downloads_are_checked_and_cached(tmp_path, monkeypatch):
    served = write_mnist(tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(standard, "FASHION_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(standard, "DEBIAN_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        with pytest.raises(ValueError, match="hash"):
            jc.data.fashion_mnist()
        hashes = {
            path.name: f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"
            for path in served.iterdir()
        }
        monkeypatch.setattr(standard, "FASHION_HASHES", hashes)
        assert_same(jc.data.fashion_mnist().train, (IMAGES, LABELS))
        server.shutdown()
    assert_same(jc.data.fashion_mnist().test, (IMAGES, LABELS))


HUGE = b"\0\0\x08\x03" + b"\x7f\xff\xff\xff" * 3


@pytest.mark.parametrize(
    "content",
    [
        HUGE,
        gzip.compress(HUGE),
        idx(LABELS)[:-1],
        idx(LABELS) + b"\0",
        gzip.compress(idx(IMAGES))[:-9],
        b"<html>",
        b"",
    ],
    ids=["huge", "huge and gzipped", "short", "long", "cut gzip", "a web page", "empty"],
)
def test_a_header_that_is_not_true_is_refused(tmp_path, content):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ValueError, match=r"bad is (cut off|not an IDX)"):
        jc.data.read_idx(tmp_path / "bad")


def test_cifar(tmp_path):
    planes = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), dtype=np.uint8)
    images, folder = planes.transpose(0, 2, 3, 1), tmp_path / "cifar-batches-bin"
    folder.mkdir()
    with pytest.raises(FileNotFoundError, match="binary version"):
        jc.data.cifar10(tmp_path)

    def write(names, labels):
        for name in names:
            np.hstack([np.array(labels, np.uint8), planes.reshape(2, -1)]).tofile(
                folder / f"{name}.bin"
            )

    write(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))], [[3], [9]])
    write(["train", "test"], [[19, 99], [1, 2]])
    for name, count in (
        ("batches.meta", 10),
        ("fine_label_names", 100),
        ("coarse_label_names", 20),
    ):
        (folder / f"{name}.txt").write_bytes(
            b"\xef\xbb\xbf" + b"".join(b"c%d\r\n" % n for n in range(count)) + b"\r\n"
        )
    ten = jc.data.cifar10(tmp_path)
    assert_same(ten.test, (images, np.array([3, 9], np.int32)))
    assert (len(ten.train[0]), ten.classes[0]) == (10, "c0")
    assert jc.data.cifar100(tmp_path).train[1].tolist() == [99, 2]
    assert jc.data.cifar100(tmp_path, coarse=True).test[1].tolist() == [19, 1]
    for labels, message in (([[3], [10]], "label 10"), ([[0, 0], [0, 0]], "cut off")):
        write(["test_batch"], labels)
        with pytest.raises(ValueError, match=message):
            jc.data.cifar10(tmp_path)
