"""Damaged files get a ValueError, quickly and in little memory, or still read."""

import contextlib
import functools
import gzip
import json
import tracemalloc

import jax
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxcnn as jc
from jaxcnn.training import checkpoint_file
from tests.data.test_standard import IMAGES, idx
from tests.helpers import KEY, ROOT, assert_same, small_model

MOST_BYTES = 32 * 2**20
VERSION_1 = ROOT / "tests/fixtures/version-1"
# The deadline is the cap on time.
fuzz = settings(max_examples=150, deadline=20_000)

edits = st.lists(
    st.tuples(st.integers(0, 20) | st.integers(0, 4000), st.integers(0, 3), st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
)


def damaged(content, changes):
    for position, removed, added in changes:
        position %= len(content) + 1
        content = content[:position] + added + content[position + removed :]
    return content


@contextlib.contextmanager
def capped(*, may_refuse=True):
    tracemalloc.start()
    try:
        with contextlib.suppress(ValueError) if may_refuse else contextlib.nullcontext():
            yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@fuzz
@given(edits, st.sampled_from(["plain", "inside gzip", "the gzip"]))
@example([], "inside gzip")
def test_idx(folder, changes, where):
    whole = idx(IMAGES)
    content = damaged(gzip.compress(whole, mtime=0) if where == "the gzip" else whole, changes)
    (folder / "idx").write_bytes(gzip.compress(content) if where == "inside gzip" else content)
    with capped(may_refuse=bool(changes)):
        assert jc.data.read_idx(folder / "idx").nbytes <= len(whole) + 9


@fuzz
@given(edits, st.sampled_from(["train.bin", "fine_label_names.txt"]))
@example([], "train.bin")
def test_cifar(folder, changes, victim):
    files = {
        "train.bin": bytes(2 * 3074),
        "test.bin": bytes(3074),
        "fine_label_names.txt": b"name\n" * 100,
    }
    for name, content in files.items():
        (folder / name).write_bytes(damaged(content, changes) if name == victim else content)
    with capped(may_refuse=bool(changes)):
        data = jc.data.cifar100(folder)
        assert data.train[1].max() < len(data.classes) == 100


@fuzz
@given(edits, st.sampled_from([1, 2]))
@example([], 1)
@example([], 2)
def test_weights(folder, changes, version):
    whole = ROOT / f"tests/fixtures/version-{version}/weights.safetensors"
    (folder / "weights").write_bytes(damaged(whole.read_bytes(), changes))
    with capped(may_refuse=bool(changes)):
        weights = jc.load(folder / "weights")
        assert all(isinstance(tree, dict) for tree in weights)
        if version == 2:
            assert_same(weights, jc.load(whole))


@fuzz
@given(
    st.sampled_from(["version", "fingerprint", "history", "best_epoch", "diverged_at", "stopped"]),
    json_values,
)
def test_checkpoint_metadata(folder, field, value):
    source = VERSION_1 / "fit/run-0000.safetensors"
    with safetensors.safe_open(source, "np") as file:
        details = json.loads(file.metadata()["jaxcnn"])
    arrays = safetensors.numpy.load_file(source)
    safetensors.numpy.save_file(
        arrays, folder / source.name, {"jaxcnn": json.dumps(details | {field: value})}
    )
    with capped():
        header, arrays = checkpoint_file.read(folder / source.name)
        latest, best = checkpoint_file.snapshots(source, header, arrays, _shapes())
        assert 1 <= best.epoch <= latest.epoch
        assert list(header.history) == [name for name, _ in details["history"]]


@functools.cache
def _shapes():
    return jax.eval_shape(
        lambda: jc.trainer(small_model(), optax.sgd(0.1), ema=0.9).init(KEY, IMAGES)
    )


FITS_DENSE = {"a.weight": np.ones((2, 2)), "a.bias": np.ones(2)}
names = st.builds(
    "{}.{}".format,
    st.sampled_from(["a", "1", "a.1", ""]),
    st.sampled_from(["weight", "bias", "running_var", "weight_ih_l0"]),
)


@settings(fuzz, max_examples=60)
@given(
    st.dictionaries(names, st.lists(st.integers(0, 2), max_size=4).map(np.ones), max_size=3),
    st.integers(0, 3),
)
@example(FITS_DENSE, 0)
def test_weight_conversion(tensors, choice):
    layer = [jc.dense(2), jc.conv_transpose(2, (1,), groups=2), jc.batch_norm(), jc.gru(1)][choice]
    with capped(may_refuse=tensors is not FITS_DENSE):
        converted = jc.models.from_torch(layer, (1, 1, 2), tensors)
        assert jax.tree.map(np.shape, converted) == jax.tree.map(
            np.shape, layer.init(KEY, (1, 1, 2))
        )
