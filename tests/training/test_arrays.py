import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import arrays, checks
from jaxcnn.training.batches import Arrays
from jaxcnn.training.objective import Objective
from tests.helpers import KEY, assert_same

# Every dtype below holds these values exactly, but not their products with the weights.
X = np.float32([[1, 0, 96], [2, 1, 7], [0, 1, 33], [5, 0, 2]])
Y = np.float32([[1, 0], [0, 1], [64, 3], [2, 2]])
MODEL = jc.dense(2)
WEIGHTS = MODEL.init(KEY, X)


def frame(array):
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame(array, index=range(len(array), 0, -1)).astype({0: "Int64"})


def bfloat16_tensor(array):
    torch = pytest.importorskip("torch")
    return torch.tensor(array).bfloat16()


STORAGE = {
    "float16": np.float16,
    "bfloat16": lambda array: jnp.asarray(array, jnp.bfloat16),
    "float64": np.float64,
    "big-endian": lambda array: array.astype(">f4"),
    "nothing masked": lambda array: np.ma.masked_less(array, -1),
    "lists": np.ndarray.tolist,
    "list of tuples": lambda array: list(map(tuple, array)),
    "data frame": frame,
    "bfloat16 tensor": bfloat16_tensor,
}


def results(x, y):
    options = {"loss": jc.losses.squared_error}
    found = [jc.predict(MODEL, *WEIGHTS, x), jc.predict(MODEL, *WEIGHTS, iter([x]))]
    for data in ((x, y), [(x, y)]):
        found.append(jc.evaluate(MODEL, *WEIGHTS, data, **options))
        found.append(jc.fit(MODEL, optax.sgd(1e-4), data, key=KEY, **options).params)
    return found


@pytest.fixture(scope="module")
def in_float32():
    return results(X, Y)


@pytest.mark.parametrize("store", STORAGE.values(), ids=STORAGE)
def test_storage_changes_no_result(store, in_float32):
    assert_same(results(store(X), store(Y)), in_float32)
    assert Arrays((store(X), store(Y)), 2).digest() == Arrays((X, Y), 4).digest()


def test_the_digest_sees_every_value(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1)
    changed = Y.copy()
    changed[-1, -1] += 1
    variants = [(X, Y), (X, changed), (X[::-1], Y[::-1]), (X.reshape(4, 1, 3), Y)]
    assert len({Arrays(data, 2).digest() for data in variants}) == 4


def test_an_export_widens_floats_as_predict_does(tmp_path, in_float32):
    jc.export(tmp_path / "model", MODEL, *WEIGHTS, np.float16(X), platforms=["cpu"])
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    np.testing.assert_allclose(exported.call(np.float16(X)), in_float32[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        (np.int64([1, 2**31 - 1]), np.int32),
        (np.int64([1, 2**31]), np.float32),
        (np.int64([1, -(2**31) - 256]), np.float32),
        (np.uint64([1, 2**63]), np.float32),
        (np.uint8([1, 255]), np.uint8),
        (np.array([1, 300], ">i2"), np.int16),
        (np.array([True, False]), np.bool_),
    ],
    ids=str,
)
def test_integers_keep_their_values(stored, given, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1)
    assert_same(jc.predict(jc.identity(), {}, {}, stored, batch_size=1), stored.astype(given))


def test_a_stream_whose_integers_outgrow_int32():
    stream = [(np.array([[n]]), np.zeros(1)) for n in (1, 3_000_000_000)]
    scaled = jc.serial(jc.rescale(1e-9), jc.layer(lambda p, x: x + p["b"], lambda *_: {"b": 0.0}))
    run = jc.fit(scaled, optax.sgd(0.0), stream, key=KEY, loss=jc.losses.absolute_error)
    assert run.history["loss"] == [pytest.approx(1.5)]


def test_64_bits_are_kept_when_jax_is_told_to():
    with jax.enable_x64():
        for stored in (np.float64([1 + 1e-12]), np.int64([2**40 + 1])):
            assert_same(jc.predict(jc.identity(), {}, {}, stored), stored)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_equal(X, 7), "masked"),
        ([[1.0, np.ma.masked]], "masked"),
        (np.float64([[1e300]]), "too large for float32"),
        ([[1.0, None]], "missing values"),
        (np.array([["1", 2.0]], object), "arrays of numbers"),
        (np.zeros(2, [("a", "f4")]), "arrays of numbers"),
        (np.complex64(X), "arrays of numbers"),
    ],
    ids=range(7),
)
def test_what_has_no_float32_value_is_refused(x, message):
    for inputs in (x, iter([x])):
        with pytest.raises(ValueError, match=message):
            jc.predict(jc.identity(), {}, {}, inputs)


def test_a_pandas_column_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    column = pandas.Series([10, 11, 12], index=[2, 0, 1])
    (block,) = Arrays((column, column.astype("category")), 3).blocks(0, [[0]])
    assert_same(block.pool, (np.int32([10, 11, 12]),) * 2)


class LikeHDF5:
    shape, dtype = X.shape, np.dtype("float16")

    def __len__(self):
        return len(X)

    def __getitem__(self, rows):
        assert isinstance(rows, slice) or (np.diff(rows) > 0).all()
        return np.float16(X[rows])


def test_other_arrays_on_disk_are_read_a_block_at_a_time():
    batches = Arrays((LikeHDF5(), np.arange(4)), 2)
    (block,) = batches.blocks(0, [[0], [1]])
    x, numbers = block.pool
    assert not batches.resident
    assert_same(x, X[numbers])


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16"])
def test_masks_on_disk_are_checked_in_little_memory(dtype, split, tmp_path):
    masks = np.lib.format.open_memmap(tmp_path / "masks.npy", "w+", dtype, (1024, 128, 128))
    masks[-20:, -1, -1] = 3
    data = jc.data.split((masks, masks), 0.01)[0] if split else (masks, masks)
    outputs = jax.ShapeDtypeStruct((4, 128, 128, 3), jnp.float32)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"sample 9\d\d has 3" if split else "1004 has 3"):
            checks.check_values(Arrays(data, 4), Objective.of(jc.losses.cross_entropy, ()), outputs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < masks.size / 3
