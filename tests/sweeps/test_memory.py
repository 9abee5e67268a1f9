"""What a sweep keeps on its devices."""

import jax
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training import memory
from jaxcnn.training.compiled import Function
from jaxcnn.training.devices import Devices
from jaxcnn.training.programs import Programs
from tests.helpers import assert_close, assert_same, linear_model
from tests.training.common import X, fit, linear, outcome, sweep


@pytest.fixture
def on_steps(monkeypatch):
    """Have a function called with the compiled step and its arguments, before each call."""

    def register(listener):
        def bind(self, *args):
            if hasattr(args[0], "opt_state"):
                listener(self, *args)
            return original(self, *args)

        original = Function.bind
        monkeypatch.setattr(Function, "bind", bind)

    return register


@pytest.mark.parametrize("wrap", [jc.remat, pytest.param(jc.serial, marks=pytest.mark.thorough)])
def test_groups_fit_a_stated_memory_on_each_of_four_devices(wrap, on_steps):
    def build():
        wide = jc.serial(jc.dense(64), jc.tanh(), jc.dense(64), jc.tanh(), jc.global_avg_pool())
        return jc.serial(jc.rescale(1 / 255), wrap(wide), jc.dense(3)), optax.sgd(0.1)

    plans, stated = set(), 6 * 2**20
    on_steps(lambda step, *args: plans.add((len(args[0].step), step.planned_bytes(*args))))
    options = {"devices": jax.devices("cpu"), "memory": stated, "epochs": 1, "validation": None}
    found = sweep(build, jc.grid(seed=range(64)), **options)
    ((width, planned),) = plans
    assert 4 < width < 64
    assert stated / 3 < planned < stated
    assert {trial.status for trial in found.trials} == {"completed"}


def out_of_memory():
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 TB.")


def test_a_group_that_runs_out_of_memory_is_halved_and_loses_nothing(on_steps):
    def fail_within_the_second_epoch(step, carry, *_):
        widths.append(len(carry.step))
        if widths[-1] > 1 and (np.array(carry.step)[0] >= 4):
            out_of_memory()

    widths, epochs, space = [], [], jc.grid(lr=[0.01, 0.1], seed=[0, 1])
    expected = sweep(linear, space, group_size=1)
    on_steps(fail_within_the_second_epoch)
    found = sweep(linear, space, group_size=4, callback=lambda run: epochs.append(run.epochs))
    assert list(dict.fromkeys(widths)) == [4, 2, 1]
    assert epochs == [1] * 4 + [2] * 4
    assert_close(*([outcome(trial) for trial in one.trials] for one in (found, expected)))


def test_data_leaves_a_device_that_runs_out_of_memory_and_then_the_error_stands(on_steps):
    expected, most_rows = fit(batch_size=4), 16
    on_steps(lambda step, carry, own, steps: len(steps.pool[0]) > most_rows and out_of_memory())
    assert_same(outcome(fit(batch_size=4)), outcome(expected))
    most_rows = 0
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        fit(batch_size=4)


@pytest.mark.parametrize(("stated", "rows"), [(2 * X.nbytes + 512, 64), (2 * X.nbytes, 16)])
def test_data_stays_on_the_device_if_it_fits_in_half(stated, rows, on_steps):
    seen = set()
    on_steps(lambda step, carry, own, steps: seen.add(len(steps.pool[0])))
    fit(batch_size=4, memory=stated)
    assert seen == {rows}


def test_data_is_uploaded_once_and_trials_come_back_once(monkeypatch):
    def put(self, tree, *args):
        images = (a for a in jax.tree.leaves(tree) if isinstance(a, np.ndarray) and a.ndim == 4)
        uploads.extend(len(array) for array in images)
        return original_put(self, tree, *args)

    def unstack(*args):
        downloads.append(args)
        return original_unstack(*args)

    def build(classes):
        return linear_model(classes), optax.sgd(0.1)

    uploads, downloads, original_put, original_unstack = [], [], Devices.put, Programs.unstack
    monkeypatch.setattr(Devices, "put", put)
    monkeypatch.setattr(Programs, "unstack", unstack)
    found = sweep(build, jc.grid(classes=[3, 4], seed=[0, 1]), epochs=3, group_size=2)
    assert uploads == [64, 16, 16]
    assert len(downloads) == 2
    assert all(isinstance(trial.latest, tuple) for trial in found.trials)


def test_an_interrupted_stack_comes_back_with_its_finished_epochs(on_steps):
    def interrupt(step, carry, *_):
        if np.array(carry.step)[0] >= 8:
            raise KeyboardInterrupt

    space = jc.grid(lr=[0.01, 0.1])
    expected = sweep(linear, space, group_size=2)
    on_steps(interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep(linear, space, group_size=2, epochs=3)
    for trial, twin in zip(caught.value.sweep.trials, expected.trials, strict=True):
        assert isinstance(trial.latest, tuple)
        assert_same(outcome(trial), outcome(twin))


def test_a_cpus_cache_counts_what_is_inside_remat(monkeypatch):
    def first_size(*args):
        sizes.append(original(*args))
        raise InterruptedError

    sizes, original = [], memory.first_size
    monkeypatch.setattr(memory, "first_size", first_size)
    body = jc.serial(jc.rescale(1 / 255), jc.dense(64), jc.global_avg_pool(), jc.dense(3))
    for model in (body, jc.remat(body)):
        with pytest.raises(InterruptedError):
            sweep(lambda model=model: (model, optax.sgd(0.1)), jc.grid(seed=range(32)))
    assert 1 < sizes[0] == sizes[1] < 64
