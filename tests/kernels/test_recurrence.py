import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcnn.kernels import cells, paired
from jaxcnn.kernels.recurrence import Recurrence
from tests.helpers import assert_close, normal
from tests.kernels.cases import (
    described,
    every_width,
    in_float64,
    needs_kernels,
    values_and_gradients,
)

pytestmark = needs_kernels
CELLS = {"rnn": cells.Simple("tanh"), "lstm": cells.LongShortTerm(), "gru": cells.Gated()}


def recurrence_operands(recurrence, shape, biases, dtype=jnp.float32):
    features = recurrence.features
    width = recurrence.cell.gates * features
    operands = {
        "x": normal(*shape).astype(dtype),
        "kernel": normal(shape[-1], width) / np.float32(shape[-1] ** 0.5),
        "recurrent_kernel": normal(features, width, seed=1) / np.float32(features**0.5),
    }
    for seed, name in enumerate(recurrence.cell.carried):
        operands[name] = normal(shape[0], features, seed=seed)
    return operands | {name: normal(width, seed=seed) for seed, name in enumerate(biases)}


@every_width
@pytest.mark.parametrize("kind", CELLS)
@settings(max_examples=2)
@given(
    shape=st.tuples(*map(st.sampled_from, ([35, 1, 2, 5], [4, 1, 7], [3, 1, 20]))),
    features=st.sampled_from([21, 1, 16, 70]),
    reverse=st.booleans(),
    biases=st.sampled_from([("bias", "recurrent_bias"), ("bias",), ()]),
)
def test_a_sequence_and_its_gradients(lanes, registers, kind, shape, features, reverse, biases):
    recurrence = Recurrence(CELLS[kind], features, reverse)
    operands = recurrence_operands(recurrence, shape, biases)
    with described(lanes, registers):
        got = values_and_gradients(paired.call, recurrence, operands)
    assert_close(got, in_float64(recurrence, operands), 2e-5)


def test_a_half_precision_sequence_is_carried_in_float32():
    recurrence = Recurrence(CELLS["lstm"], 21, reverse=True)
    operands = recurrence_operands(recurrence, (3, 9, 3), ["bias"], jnp.bfloat16)
    results, gradients = values_and_gradients(paired.call, recurrence, operands)
    expected = in_float64(recurrence, operands)
    assert_close(results, expected[0], 2e-5)
    assert gradients["x"].dtype == jnp.bfloat16
    assert_close(gradients, expected[1], float(jnp.finfo(jnp.bfloat16).eps))


def test_the_plain_form_saves_what_the_kernels_save():
    recurrence = Recurrence(CELLS["lstm"], 21, reverse=True)
    operands = recurrence_operands(recurrence, (3, 4, 3), ["bias", "recurrent_bias"])
    saved = jax.jit(lambda operands: recurrence.forward(operands, saving=True))(operands)
    assert_close(jax.jit(recurrence.plain_saved)(operands), saved, 2e-5)
