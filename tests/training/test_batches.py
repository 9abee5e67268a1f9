import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import batches as feeds
from tests.helpers import KEY, assert_close, assert_same, blobs, linear_model

X, Y = DATA = blobs(22)
BATCHES = [(X[start : start + 4], Y[start : start + 4]) for start in range(0, 22, 4)]
MODEL = linear_model()


def fit(data, rate=0.1, **options):
    return jc.fit(
        MODEL, optax.sgd(rate), data, **{"key": KEY, "epochs": 2, "batch_size": 4, **options}
    )


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(feeds, "BLOCK_BYTES", 3 * (X[:4].nbytes + Y[:4].nbytes))


def check_stream(stream):
    """`stream` must give `BATCHES`."""
    init, step = jc.trainer(MODEL, optax.sgd(0.1))
    carry = init(KEY, X)
    for batch in BATCHES * 2:
        carry, _ = step(carry, batch, KEY)
    run = fit(stream, validation=stream)
    weights = run.params, run.state
    assert_close(run.params, carry.params)
    assert_close(jc.evaluate(MODEL, *weights, stream), jc.evaluate(MODEL, *weights, DATA))
    assert_close(jc.predict(MODEL, *weights, stream), jc.predict(MODEL, *weights, X))
    found = jc.sweep(
        lambda lr: (MODEL, optax.sgd(lr)), jc.grid(lr=[0.1, 0.2]), stream, key=KEY, epochs=2
    )
    assert_close(found.trials[1].params, fit(stream, 0.2, key=found.trials[1].key).params)


def test_a_list_of_batches():
    check_stream(BATCHES)


def test_a_loader_that_reuses_its_buffers():
    class Thrifty:
        def __iter__(self):
            x, y = X[:4].copy(), Y[:4].copy()
            for images, labels in BATCHES:
                x[: len(labels)], y[: len(labels)] = images, labels
                yield x[: len(labels)], y[: len(labels)]

    check_stream(Thrifty())


def test_a_grain_pipeline():
    grain = pytest.importorskip("grain")
    records = [{"image": image, "label": label} for image, label in zip(X, Y, strict=True)]
    check_stream(grain.MapDataset.source(records).batch(4).to_iter_dataset())


def test_a_pytorch_loader():
    torch = pytest.importorskip("torch")
    samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y).long())
    check_stream(torch.utils.data.DataLoader(samples, 4))


def test_a_short_last_batch_is_weighted_by_its_size():
    still = fit(BATCHES, rate=0.0)
    assert_close(
        still.history["loss"][0], jc.evaluate(MODEL, still.params, still.state, DATA)["loss"], 1e-6
    )


def test_memory_mapped_arrays_and_lists_give_the_same_run(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped, expected = np.load(tmp_path / "x.npy", mmap_mode="r"), fit(DATA)
    assert_same(fit((mapped, Y.tolist())).params, expected.params)
    assert_same(*(jc.predict(MODEL, expected.params, {}, x) for x in (mapped, X)))

    def sweep(x):
        build, space = lambda: (MODEL, optax.sgd(0.1)), jc.grid(seed=[0, 1])
        return [
            t.params
            for t in jc.sweep(build, space, (x, Y), key=KEY, batch_size=4, group_size=2).trials
        ]

    assert_close(sweep(mapped), sweep(X))


def test_data_that_runs_dry_is_an_error():
    class Once:
        batches = iter(BATCHES)

        def __iter__(self):
            return self.batches

    assert fit(iter(BATCHES), epochs=1).epochs == 1
    with pytest.raises(ValueError, match="empty in the second epoch"):
        fit(batch for batch in BATCHES)
    with pytest.raises(ValueError, match="empty when iterated again"):
        fit(Once())
    with pytest.raises(ValueError, match="no batches"):
        fit([])


def test_a_bad_label_is_named_at_its_batch():
    with pytest.raises(ValueError, match=r"batch 7 .* has 9"):
        fit([*BATCHES, (X[:1], np.array([9]))])
