import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcnn as jc
from jaxcnn.training.programs import Programs
from tests.helpers import linear_model
from tests.training.common import SGD, X, Y, assert_equals_fit, sweep


@pytest.fixture
def traced(monkeypatch):
    """For each group that trains, the settings that it traces."""
    groups, original = [], Programs.arguments

    def arguments(self, trials):
        groups.append(self.group)
        return original(self, trials)

    monkeypatch.setattr(Programs, "arguments", arguments)
    return lambda: [group.traced for group in dict.fromkeys(groups)]


def then(layer):
    return jc.serial(linear_model(), layer)


def if_float(value, otherwise=0.0):
    return value if isinstance(value, float) else otherwise


def smoothed(smoothing):
    return functools.partial(jc.losses.cross_entropy, smoothing=smoothing)


def test_floats_share_one_program_wherever_they_are_used(traced):
    def build(a, b):
        return {
            "model": jc.serial(then(jc.dropout(a)), jc.elementwise(lambda y: (1 + b) * y)),
            "optimizer": optax.adamw(lambda step: a * b / (1 + step), b2=1 - a / 100),
            "loss": smoothed(a),
            "augment": jc.augment.mixup(3, b),
            "ema": b,
            "data": (X.copy(), Y.copy()),
        }

    found = sweep(build, jc.grid(a=[0.1, 0.2], b=[0.3, 0.4]))
    assert traced() == [["a", "b"]]
    assert_equals_fit(found.trials[3], build(0.2, 0.4))


#: Each does something else, or fails, when `value` is a tracer.
UNTRACEABLE = {
    "layer": lambda v: {"model": then(jc.dropout(v) if isinstance(v, float) else jc.identity())},
    "setting": lambda v: {"model": then(jc.dropout(if_float(v)))},
    "closure": lambda v: {"model": then(jc.elementwise(lambda y: y * if_float(v, 1.0)))},
    "one value": lambda v: {"model": then(jc.dropout(0.5 if if_float(v) > 0.4 else 0.0))},
    "initialiser": lambda v: {
        "model": then(jc.dense(3, kernel_init=lambda k, shape, *_: jnp.full(shape, if_float(v))))
    },
    "optimizer": lambda v: {"optimizer": optax.sgd(if_float(v, 0.1))},
    "weight decay": lambda v: {"optimizer": optax.adamw(0.01, weight_decay=if_float(v) / 10)},
    "loss": lambda v: {"loss": smoothed(if_float(v))},
    "augment": lambda v: {"augment": jc.augment.mixup(3, if_float(v, 1.0))},
    "ema": lambda v: {"ema": if_float(v, None)},
    "shape": lambda v: {"model": jc.serial(linear_model(int(10 * v)), jc.dense(3))},
    "schedule": lambda v: {"optimizer": optax.sgd(optax.warmup_cosine_decay_schedule(0, v, 1, 8))},
    "data": lambda v: {"data": (X[: int(100 * v)], Y[: int(100 * v)])},
}


@pytest.mark.parametrize("kind", UNTRACEABLE)
def test_a_setting_that_tracing_would_change_is_compiled_apart(kind, traced):
    def build(value):
        return {"model": linear_model(), "optimizer": SGD} | UNTRACEABLE[kind](value)

    found = sweep(build, jc.grid(value=[0.2, 0.5]), epochs=1, validation=None)
    assert traced() == [[], []]
    assert_equals_fit(found.trials[1], build(0.5), epochs=1, validation=None)


def test_only_the_setting_at_fault_is_compiled_apart(traced):
    def build(lr, scale):
        return jc.serial(linear_model(int(4 * scale)), jc.dense(3)), optax.sgd(lr)

    found = sweep(build, jc.grid(lr=[0.1, 0.2], scale=[0.5, 1.0]), validation=None)
    assert traced() == [["lr"], ["lr"]]
    assert [t.params["dense_0"]["kernel"].shape[0] for t in found.trials] == [2, 4, 2, 4]


def test_static_floats_are_never_traced():
    seen = []
    sweep(
        lambda lr: seen.append(lr) or (linear_model(), SGD),
        jc.grid(lr=[0.1, 0.2], seed=[0, 1]),
        static=["lr"],
    )
    np.testing.assert_equal(seen, [0.1, 0.2])
