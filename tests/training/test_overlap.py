"""The devices work while the host reads, and the state of training is overwritten in place."""

import sqlite3
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import batches, calls
from jaxcnn.training.compiled import Function
from tests.helpers import KEY, assert_same, linear_model
from tests.training.common import X, Y, fit, outcome
from tests.training.test_divergence import keeping

BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 64, 8)]


@pytest.fixture
def single_steps(monkeypatch):
    monkeypatch.setattr(batches, "_MAX_STEPS_PER_BLOCK", 1)


JOBS = {
    "fit": lambda model, weights, data: fit(model, data=data),
    "evaluate": lambda model, weights, data: jc.evaluate(model, *weights, data),
    "predict": lambda model, weights, data: jc.predict(model, *weights, data),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_the_next_batch_is_read_while_the_model_runs(job, single_steps):
    """The model waits for the source to be asked for the next batch."""
    asked, in_time = threading.Semaphore(0), []

    def source():
        for batch in BATCHES:
            yield batch
            asked.release()

    def wait_for_the_host(params, state, x, mode):
        jax.debug.callback(lambda: in_time.append(asked.acquire(timeout=10)))
        return x, state

    model = jc.serial(jc.Layer(lambda key, x: ({}, {}), wait_for_the_host), linear_model())
    weights = model.init(KEY, X)
    job(model, weights, source())
    assert in_time == [True] * 8
    assert not [t for t in threading.enumerate() if t.name.startswith("jaxcnn")]


@pytest.mark.parametrize(("is_busy", "rest"), [(True, [3, 2]), (False, [1] * 5)])
def test_a_slow_sources_blocks_get_shorter_only_if_the_devices_wait(is_busy, rest, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_STEPS_PER_BLOCK", 3)
    monkeypatch.setattr(batches, "_SECONDS_PER_BLOCK", 1e9)
    stream = batches.open_batches(BATCHES, 8)
    stream.devices_are_busy = lambda: is_busy
    blocks = stream.blocks(0, [[0]])
    assert next(blocks).steps == 3
    monkeypatch.setattr(batches, "_SECONDS_PER_BLOCK", 0)
    assert [block.steps for block in blocks] == rest


def test_how_a_stream_is_cut_into_blocks_changes_no_bit(monkeypatch):
    def train(seconds):
        monkeypatch.setattr(batches, "_SECONDS_PER_BLOCK", seconds)
        return outcome(fit(data=BATCHES, epochs=2, steps_per_epoch=5))

    assert_same(train(0), train(1e9))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_source_stays_in_its_thread_and_its_error_leaves_none_behind(error, single_steps):
    database = sqlite3.connect(":memory:")  # It refuses any other thread.

    class Failing:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            for number, batch in enumerate(BATCHES):
                database.execute("select 1")
                if number == 5 and self.epoch == 1:
                    raise error
                yield batch

    threads = set(threading.enumerate())
    with pytest.raises(error) as caught:
        fit(data=Failing(), epochs=3)
    database.close()
    assert set(threading.enumerate()) <= threads
    assert_same(outcome(caught.value.run), outcome(fit(data=BATCHES)))


@pytest.mark.parametrize("replay_bytes", [0, 2**26])
def test_state_that_overflows_in_a_stream_is_found_at_its_step(replay_bytes, monkeypatch):
    monkeypatch.setattr(calls, "REPLAY_BYTES", replay_bytes)
    monkeypatch.setattr(calls, "_SECONDS_PER_CALL", 1e9)
    monkeypatch.setattr(batches, "_SECONDS_PER_BLOCK", 1e9)
    monkeypatch.setattr(batches, "_MAX_STEPS_PER_BLOCK", 3)
    with pytest.raises(jc.DivergenceError, match="step 13, in epoch 2") as caught:
        fit(keeping(jnp.ones(()), lambda value, x: value * 1e3), data=BATCHES, epochs=3)
    assert caught.value.run.state["keeper"]["value"] == pytest.approx(1e24)


@pytest.mark.parametrize("count", [1, 4])
def test_steps_overwrite_their_state_but_none_of_the_users_arrays(count, monkeypatch):
    def bind(self, *args):
        carries.extend(arg for arg in args if hasattr(arg, "opt_state"))
        return original(self, *args)

    def keep(run):
        seen.append(
            ((run.params, run.opt_state), jax.tree.map(np.array, (run.params, run.opt_state)))
        )

    carries, seen, original = [], [], Function.bind
    monkeypatch.setattr(Function, "bind", bind)
    weights = linear_model().init(KEY, X)
    seen.append((weights, jax.tree.map(np.array, weights)))
    options = {"epochs": 2, "callback": keep, "devices": jax.devices("cpu")[:count]}
    fit(jc.with_weights(linear_model(), *weights), optax.adam(0.1), **options)
    fit(optimizer=optax.adam(0.1), params=weights[0], state=weights[1], **options)
    assert {leaf.is_deleted() for leaf in jax.tree.leaves(carries)} == {True}
    assert len(seen) == 5
    for arrays, as_they_were in seen:
        assert_same(arrays, as_they_were)


def test_the_callers_settings_hold_in_the_steps():
    def watch(key, x, y):
        seen.add(jax.config.jax_default_matmul_precision)
        return x, y

    seen = set()
    with jax.default_matmul_precision("highest"):
        fit(augment=watch)
    assert seen == {"highest"}
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        fit(loss=lambda outputs, targets: jnp.log(-jnp.abs(outputs[:, 0]) - 1))


def test_the_optimizer_is_traced_once():
    def counted(name):
        return lambda *args: traced.append(name) or getattr(adam, name)(*args)

    traced, adam = [], optax.adam(0.1)
    fit(optimizer=optax.GradientTransformation(counted("init"), counted("update")), epochs=2)
    assert traced == ["init", "update"]
