"""`from_torch` on models with forward functions, and on tensors that need more than a transpose."""

import numpy as np
import pytest

import jaxcnn as jc

UNIT = jc.dense(1, use_bias=False)


def kernels(params):
    return {name: weights["kernel"].item() for name, weights in params.items()}


def test_lists_of_children_take_the_module_lists_of_their_names():
    def interleaved(m, x):
        for first, second in zip(m.first, m.second, strict=True):
            x = second(first(x))
        return x

    names = ["first.0", "first.1", "second.0", "second.1"]
    tensors = {f"{name}.weight": np.full((1, 1), value) for value, name in enumerate(names)}
    model = jc.module(interleaved, first=[UNIT] * 2, second=[UNIT] * 2)
    params, _ = jc.models.from_torch(model, (1, 1), tensors)
    assert kernels(params) == {"first_0": 0, "first_1": 1, "second_0": 2, "second_1": 3}


def test_other_children_go_in_the_order_in_which_they_first_run():
    model = jc.module(lambda m, x: m.b(m.a(m.b(x))), a=UNIT, b=UNIT)
    tensors = {"0.weight": np.zeros((1, 1)), "1.weight": np.ones((1, 1))}
    assert kernels(jc.models.from_torch(model, (1, 1), tensors)[0]) == {"b": 0, "a": 1}


@pytest.mark.parametrize(
    ("forward", "shape", "message"),
    [
        (lambda m, x: m.a(x) if m.mode.training else x, (1, 4), "'a' runs only in training"),
        (lambda m, x: m.a(x.reshape(1, 4)), (1, 2, 1, 2), "cannot be followed"),
        (lambda m, x: m.a(x.reshape(1, 2, 1, 4)), (1, 8), "cannot be followed"),
    ],
)
def test_what_cannot_be_matched_is_refused(forward, shape, message):
    with pytest.raises(ValueError, match=message):
        jc.models.from_torch(jc.module(forward, a=UNIT), shape, {"a.weight": np.ones((1, 4))})


def test_one_slope_serves_every_channel():
    params, _ = jc.models.from_torch(jc.prelu(), (1, 3), {"weight": np.array([0.5])})
    assert params["slope"].tolist() == [0.5] * 3


def test_torchvisions_mobilenet_needs_its_own_epsilon():
    names = "weight", "bias", "running_mean", "running_var"
    tensors = {f"features.1.block.0.0.{name}": np.ones(1) for name in names}
    tensors["classifier.3.weight"] = np.ones((1, 1))
    jc.models.from_torch(jc.serial(jc.batch_norm(epsilon=1e-3), UNIT), (1, 1), tensors)
    with pytest.raises(ValueError, match="epsilon=1e-3"):
        jc.models.from_torch(jc.serial(jc.batch_norm(), UNIT), (1, 1), tensors)
