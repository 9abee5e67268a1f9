import contextlib
import socket

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcnn as jc
from jaxcnn.training.compiled import Function
from tests.helpers import KEY, assert_close, blobs, linear_model, normal, small_model, start_python
from tests.training import job
from tests.training.common import HELD_OUT, X, Y, fit, linear, outcome, sweep


@pytest.mark.parametrize("kind", ["fit", "sweep"])
def test_four_devices_match_one_though_nothing_divides_by_four(kind):
    assert_close(job.train(kind, adam=False, devices=jax.devices("cpu")), job.unbroken(kind), 1e-4)


def test_each_device_gets_a_part_of_the_batch():
    seen = []

    def watch(key, x, y):
        jax.debug.inspect_array_sharding(
            x, callback=lambda one: seen.append(one.shard_shape(x.shape))
        )
        return x, y

    fit(augment=watch, devices=jax.devices("cpu"))
    assert set(seen) == {(4, 6, 6, 1)}


def in_two_processes(kind, tmp_path):
    """What each prints."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in (0, 1):
            command = job.__file__, kind, tmp_path, "--process", rank, "--port", port
            processes.append(
                stack.enter_context(start_python(*command, env={"JAX_PLATFORMS": "cpu"}))
            )
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return outputs


@pytest.mark.thorough
def test_two_processes_each_read_their_share_of_a_stream(tmp_path):
    first, second = in_two_processes("shares", tmp_path)
    assert "Another process could not read its share of the data: OSError('gone')" in first
    assert "failed: gone" in second
    assert all("is another job" in output for output in (first, second))
    expected = job.train_on_shares(slice(None))
    for rank in (0, 1):
        assert_close(dict(np.load(tmp_path / f"{rank}.npz")), expected, 1e-4)


@pytest.mark.parametrize("kind", ["fit", "sweep"])
@pytest.mark.thorough
def test_two_processes_match_one_and_one_speaks(kind, tmp_path):
    outputs = in_two_processes(kind, tmp_path)
    assert ["loss" in output for output in outputs] == [True, False]
    if kind == "fit":
        refusals = ("key differs", "data's digest differs", "optimizer differs", "epochs: 1")
        assert all(text in output for text in refusals for output in outputs)
    expected = job.unbroken(kind)
    for rank in (0, 1):
        assert_close(dict(np.load(tmp_path / f"{rank}.npz")), expected, 1e-4)


@pytest.mark.parametrize("in_context", [False, True])
def test_a_mesh_with_explicit_axes(in_context):
    model, x = small_model(), blobs(8)[0]
    params, state = model.init(KEY, x)
    mesh = jax.make_mesh((4,), ("n",), (AxisType.Explicit,), devices=jax.devices("cpu"))

    @jax.jit
    def both(x):
        def loss(params):
            y, new_state = model.apply(params, state, x, jc.train_mode(KEY))
            return (y**2).mean(), (y, new_state)

        return jax.grad(loss, has_aux=True)(params)

    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        got = both(jax.device_put(x, NamedSharding(mesh, PartitionSpec("n"))))
    assert got[1][0].sharding.spec[0] == "n"
    assert_close(got, both(x), 1e-4)


def test_a_sharded_batch_is_never_gathered_and_shard_map_sums_gradients():
    model, x = (
        jc.serial(jc.conv(48, 3), jc.relu(), jc.max_pool(2), jc.conv(48, 3)),
        normal(64, 32, 32, 3),
    )
    params, _ = model.init(KEY, x)
    mesh, rows = (
        jax.make_mesh((4,), ("n",), (AxisType.Auto,), devices=jax.devices("cpu")),
        PartitionSpec("n"),
    )
    gradient = jax.jit(
        jax.grad(lambda params, x: (model.apply(params, {}, x, jc.eval_mode())[0] ** 2).sum())
    )
    split, expected = jax.device_put(x, NamedSharding(mesh, rows)), gradient(params, x)
    compiled = gradient.lower(params, split).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(params, split), expected, 1e-3)
    manual = jax.shard_map(
        gradient, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=PartitionSpec()
    )
    assert_close(jax.jit(manual)(params, split), expected, 1e-3)


@pytest.fixture
def held(monkeypatch):
    """For each array of images that a program is given, the share of it that one device holds."""

    def bind(self, *args):
        for leaf in jax.tree.leaves(args):
            if isinstance(leaf, jax.Array) and leaf.dtype == np.uint8:
                shares.add(leaf.addressable_data(0).size / leaf.size)
        return original(self, *args)

    shares, original = set(), Function.bind
    monkeypatch.setattr(Function, "bind", bind)
    return shares


ODD = X[:61], Y[:61]
SOURCES = {
    "arrays that stay": {"data": ODD},
    "arrays in blocks": {"data": ODD, "memory": 1},
    "a stream": {"data": [(X[:16], Y[:16]), (X[16:32], Y[16:32]), (X[32:42], Y[32:42])]},
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_each_device_is_sent_only_its_share(source, held):
    options = {"batch_size": 10, "validation": HELD_OUT, **source}
    run = fit(devices=jax.devices("cpu"), **options)
    assert held == {1 / 4}
    assert_close(outcome(run), outcome(fit(**options)))


def test_each_device_is_sent_only_its_own_trials_rows(held):
    def train(**options):
        found = sweep(linear, jc.grid(lr=[0.1], seed=range(3)), validation=None, **options)
        return [outcome(trial) for trial in found.trials]

    spread = train(devices=jax.devices("cpu"), memory=1)
    assert held == {1 / 4}
    assert_close(spread, train())


def test_predict_and_evaluate_split_each_batch_after_a_fit_on_four_devices(held):
    def use(params):
        options = {"batch_size": 10, "metrics": {"own": lambda y, t: y[:, 0] - y[:, 0].mean() * t}}
        scores = jc.evaluate(linear_model(), params, {}, ODD, **options)
        return scores, jc.predict(linear_model(), params, {}, ODD[0], batch_size=10)

    params = fit(devices=jax.devices("cpu")).params
    found = use(params)
    assert held == {1 / 4}
    assert_close(found, use(jax.device_get(params)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_inside_set_mesh(axis_type, held, tmp_path):
    def train():
        key, model = jax.random.key(0), linear_model()
        start = jc.with_weights(model, *model.init(key, X))
        run = fit(start, key=key, validation=HELD_OUT, epochs=2, augment=jc.augment.mixup(3))
        shares = set(held)
        logits = model.apply(run.params, run.state, X, jc.eval_mode())[0]
        scores = jc.evaluate(model, run.params, run.state, HELD_OUT)
        found = sweep(linear, jc.grid(lr=[0.01, 0.1]), key=key)
        return shares, jax.device_get((outcome(run), logits, scores, outcome(found.best)))

    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        shares, got = train()
        two = fit(devices=jax.devices("cpu")[:2], checkpoint=tmp_path)
    assert shares == {1 / 4}
    assert_close(got, train()[1], 1e-4)
    assert_close(outcome(two), outcome(fit()))
