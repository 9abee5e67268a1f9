import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import batches
from jaxcnn.training.batches import open_training_data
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
    monkeypatch.setattr(batches, "BLOCK_BYTES", 3 * (X[:4].nbytes + Y[:4].nbytes))


def check_stream(stream):
    """`stream` must give `BATCHES`, for training and for scoring."""
    train, validation = open_training_data(stream, stream, 4, passes=2)
    for epoch in range(2):
        steps = [
            jax.tree.map(lambda pool, rows=rows: pool[rows], block.pool)
            for block in train.blocks(epoch, [[0]])
            for rows in block.order[0, : block.steps]
        ]
        assert_same(steps, BATCHES)
        scored = [(x[:real], y[:real]) for (x, y), real in validation.batches()]
        assert_same(scored, BATCHES)


def test_a_list_of_batches():
    check_stream(BATCHES)
    init, step = jc.trainer(MODEL, optax.sgd(0.1))
    carry, step = init(KEY, X), jax.jit(step)
    for batch in BATCHES * 2:
        carry, _ = step(carry, batch, KEY)
    run = fit(BATCHES, validation=BATCHES)
    weights = run.params, run.state
    assert_close(run.params, carry.params)
    assert_close(jc.evaluate(MODEL, *weights, BATCHES), jc.evaluate(MODEL, *weights, DATA))
    assert_close(jc.predict(MODEL, *weights, BATCHES), jc.predict(MODEL, *weights, X))
    found = jc.sweep(
        lambda lr: (MODEL, optax.sgd(lr)), jc.grid(lr=[0.1, 0.2]), BATCHES, key=KEY, epochs=2
    )
    assert_close(found.trials[1].params, fit(BATCHES, 0.2, key=found.trials[1].key).params)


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
        def __init__(self):
            self.rest = iter(BATCHES)

        def __iter__(self):
            return self.rest

    expected = fit(BATCHES, epochs=1).params
    for data in (iter(BATCHES), Once()):
        assert_same(fit(data, epochs=1).params, expected)
    with pytest.raises(ValueError, match="in validation"):
        fit(both := iter(BATCHES), epochs=1, validation=both)
    with pytest.raises(ValueError, match="empty in the second epoch"):
        fit(batch for batch in BATCHES)
    with pytest.raises(ValueError, match="empty when iterated again"):
        fit(Once())
    with pytest.raises(ValueError, match="no batches"):
        fit([])


def test_a_bad_label_is_named_at_its_batch():
    with pytest.raises(ValueError, match=r"batch 7 .* has 9"):
        fit([*BATCHES, (X[:1], np.array([9]))])


class Persistent:
    """Like a loader with persistent workers, it has one iterator, which each reader restarts."""

    def __iter__(self):
        self.rest = iter(BATCHES)
        return iter(lambda: next(self.rest, None), None)


@pytest.mark.parametrize("epochs", [1, 2])
def test_one_loader_serves_training_and_validation(epochs):
    loader = Persistent()
    expected = fit(BATCHES, validation=BATCHES, epochs=epochs).history
    assert fit(loader, validation=loader, epochs=epochs).history == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pytorch_loader_with_persistent_workers():
    torch = pytest.importorskip("torch")
    samples = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    check_stream(torch.utils.data.DataLoader(samples, 4, num_workers=1, persistent_workers=True))


def epoch_of(stream, epoch):
    """The inputs and the targets that training would see."""
    train, _ = open_training_data(stream, None, 4, passes=3)
    taken = [(b.pool, b.order[0, : b.steps].ravel()) for b in train.blocks(epoch, [[0]])]
    return [np.concatenate([pool[part][rows] for pool, rows in taken]).tolist() for part in (0, 1)]


def check_new_orders(stream):
    """`stream`'s targets must be the numbers up to 22, shuffled."""
    first, second, third, again = (epoch_of(stream, epoch) for epoch in (0, 1, 2, 1))
    assert second == again  # A resumed run, and each trial, must get the same.
    assert len({tuple(numbers) for _, numbers in (first, second, third)}) == 3
    assert sorted(first[1]) == sorted(third[1]) == list(range(22))
    return first, second


def with_noise(number, rng):
    return rng.random(), number


GRAIN_ENDINGS = {
    "map": lambda numbers: numbers.random_map(with_noise).batch(4),
    "batched first": lambda numbers: numbers.random_map(with_noise).batch(4).to_iter_dataset(),
    "batched last": lambda numbers: numbers.random_map(with_noise).to_iter_dataset().batch(4),
    "augmented last": lambda numbers: numbers.to_iter_dataset().random_map(with_noise).batch(4),
}


@pytest.mark.parametrize("ending", GRAIN_ENDINGS.values(), ids=GRAIN_ENDINGS)
def test_grain_shuffles_and_augments_anew_in_each_epoch(ending):
    grain = pytest.importorskip("grain")
    first, second = check_new_orders(ending(grain.MapDataset.range(22).seed(5).shuffle()))
    assert len(set(zip(*first, strict=True)) & set(zip(*second, strict=True))) < 5


def test_grains_loader_that_cannot_be_told_the_epoch_is_refused():
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(6, shuffle=True, seed=0, num_epochs=1)
    loader = grain.DataLoader(data_source=BATCHES, sampler=sampler)
    with pytest.raises(ValueError, match="same order"):
        fit(loader)
    found = jc.sweep(lambda: (MODEL, optax.sgd(0.1)), jc.grid(seed=[0, 1]), loader, key=KEY)
    assert [trial.status for trial in found.trials] == ["completed"] * 2


def test_grains_windows_are_refused_only_if_they_repeat_their_order():
    grain = pytest.importorskip("grain")

    def in_windows(records):
        return grain.experimental.WindowShuffleIterDataset(records, window_size=8, seed=0).batch(4)

    records = grain.MapDataset.source(list(zip(X, Y, strict=True)))
    with pytest.raises(ValueError, match="windows alike"):
        fit(in_windows(records.to_iter_dataset()))
    assert fit(in_windows(records.shuffle(0).to_iter_dataset())).status == "completed"
    assert fit(in_windows(records.repeat().to_iter_dataset()), steps_per_epoch=2).epochs > 1


@pytest.mark.parametrize("batched", [False, True])
def test_a_distributed_sampler_is_told_the_epoch(batched):
    torch = pytest.importorskip("torch")
    data = torch.utils.data
    samples = data.TensorDataset(torch.arange(22), torch.arange(22))
    sampler = data.DistributedSampler(samples, num_replicas=1, rank=0)
    if batched:
        loader = data.DataLoader(samples, batch_sampler=data.BatchSampler(sampler, 4, False))
    else:
        loader = data.DataLoader(samples, 4, sampler=sampler)
    check_new_orders(loader)


class Loader(list):
    """Batches, with the attributes of a loader."""

    def __init__(self, **attributes):
        super().__init__(BATCHES)
        vars(self).update(attributes)


def test_samplers_and_data_sets_are_told_each_epoch_once():
    by_sampler, by_dataset = [], []
    sampler = Loader(set_epoch=by_sampler.append)
    dataset = Loader(set_epoch=by_dataset.append)
    fit(Loader(sampler=sampler, batch_sampler=Loader(sampler=sampler), dataset=dataset))
    assert by_sampler == by_dataset == [0, 1]


class Labels(np.ndarray):
    classes = ("ant", "dog")


@pytest.mark.parametrize(
    "validation",
    [
        Loader(classes=("ant", "dog")),
        Loader(dataset=Loader(dataset=Loader(classes=["ant", "dog"]))),
        (X, Y.view(Labels)),
    ],
    ids=["stream", "loader of a subset", "arrays"],
)
def test_a_number_must_mean_one_class(validation):
    with pytest.raises(ValueError, match="Class 1 is 'cat' in the data, but 'dog'"):
        fit(Loader(classes=("ant", "cat", "dog")), validation=validation)
    agreeing = Loader(classes=("ant", "dog", "eel"))
    assert open_training_data(agreeing, validation, 4, passes=1)[1].batch_size == 4
