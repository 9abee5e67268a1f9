import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxcnn as jc
from jaxcnn.kernels import paired
from jaxcnn.kernels.activations import ACTIVATIONS
from jaxcnn.kernels.block import Block, Measure
from jaxcnn.kernels.layer_norm import LayerNorm
from jaxcnn.kernels.stream.prologue import Prologue
from tests.helpers import KEY, assert_close, normal, run
from tests.kernels.cases import (
    SMOOTH,
    check,
    described,
    every_width,
    in_float64,
    needs_kernels,
    prologues,
    square,
    values_and_gradients,
)

pytestmark = needs_kernels
SIZES = st.lists(st.integers(2, 9), min_size=1, max_size=4).map(tuple)
DTYPES = st.sampled_from([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16])


@every_width
@settings(max_examples=12)
@given(
    prologue=prologues(skip=True),
    size=SIZES,
    groups=st.sampled_from([1, 7, 32]),
    group_size=st.sampled_from([1, 1, 3, 20]),
    dtype=DTYPES,
)
@example(prologue=Prologue("batch"), size=(3, 96, 121), groups=5, group_size=1, dtype=jnp.float32)
def test_batch_and_group_norms(lanes, registers, prologue, size, groups, group_size, dtype):
    if prologue.norm == "batch":
        prologue = dataclasses.replace(prologue, group_size=group_size)
    with described(lanes, registers):
        check(Block(prologue), (*size, groups * group_size), dtype)


@every_width
@settings(max_examples=6)
@given(
    activation=st.sampled_from([None, *SMOOTH]),
    size=SIZES,
    channels=st.sampled_from([1, 3, 16, 40, 171]),
    dtype=DTYPES,
)
def test_layer_norm(lanes, registers, activation, size, channels, dtype):
    with described(lanes, registers):
        check(LayerNorm(activation), (*size, channels), dtype)


@every_width
@pytest.mark.parametrize(
    ("shape", "group_size"), [((3, 5), 1), ((70_000, 21), 1), ((900, 120), 24)]
)
def test_a_large_mean_costs_the_variance_no_precision(lanes, registers, shape, group_size):
    x = 1e3 + normal(*shape)
    with described(lanes, registers):
        got = jax.jit(lambda x: paired.call(Measure(group_size), {"x": x}))(x)
    groups = x.astype(np.float64).reshape(len(x), -1, group_size)
    for name in ("mean", "var"):
        assert_close(got[f"y_{name}"], getattr(groups, name)((0, 2)).repeat(group_size))


@pytest.mark.parametrize("norm", [None, "batch", "given"])
@pytest.mark.parametrize(("channels", "convolves"), [(21, False), (21, True), (3, True)])
def test_prelu_learns_its_slopes(norm, channels, convolves):
    operation = square(7, 3, channels, 5) if convolves else None
    check(Block(Prologue(norm, activation="prelu", dropout=True), operation), (3, 7, 7, channels))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_over_the_whole_line(name):
    sizes = np.concatenate([np.geomspace(1e-30, 1e12, 200), np.arange(0, 12, 1 / 16)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)[:, None]
    block, operands = (
        Block(Prologue(activation=name)),
        {"x": x, "parameter": np.float32(0.3), "slopes": np.float32([0.3])},
    )
    got, expected = values_and_gradients(paired.call, block, operands), in_float64(block, operands)
    near_zero = abs(x) < 0.1
    np.testing.assert_allclose(got[0]["y"], expected[0]["y"], rtol=2e-6, atol=1e-6)
    np.testing.assert_allclose(got[0]["y"][near_zero], expected[0]["y"][near_zero], rtol=2e-6)
    np.testing.assert_allclose(got[1]["x"], expected[1]["x"], rtol=2e-6, atol=1e-5)
    assert np.isnan(paired.call(block, operands | {"x": x * np.nan})["y"]).all()


@pytest.mark.parametrize(
    ("layer", "axes"),
    [(jc.batch_norm(), (0, 1)), (jc.layer_norm(), (2,)), (jc.group_norm(1), (1, 2))],
)
def test_first_and_second_derivatives_match_the_formula(layer, axes):
    def formula(x):
        return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)

    def derivatives(fn):
        def loss(x):
            return jnp.sin(fn(x) + normal(2, 2, 3)).sum()

        return jax.jit(lambda x: (jax.grad(loss)(x), jax.hessian(loss)(x)))(normal(2, 2, 3, seed=1))

    assert_close(derivatives(lambda x: run(layer, x, jc.train_mode(KEY))), derivatives(formula))
