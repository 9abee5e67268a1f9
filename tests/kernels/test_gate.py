import jax.numpy as jnp
import numpy as np
import pytest

from jaxcnn.kernels import paired
from jaxcnn.kernels.gate import Gate, gated
from tests.helpers import assert_close, normal
from tests.kernels import cases

pytestmark = cases.needs_kernels


@cases.every_width
@pytest.mark.parametrize("shape", [(1, 2, 1), (3, 5, 7, 21), (2, 9, 8, 9, 32)])
def test_values_and_gradients(lanes, registers, shape):
    with cases.described(lanes, registers):
        cases.check(Gate(), shape)


def test_half_precision_sums_in_float32():
    cases.check(Gate(), (2, 40, 40, 3), jnp.bfloat16)


def test_what_is_dropped_is_zero_even_if_it_was_not_finite():
    x, gate = normal(2, 3, 5), np.float32([[[0, 2, 0, 2, 2]], [[2, 0, 0, 0, 2]]])
    spoilt = np.where(gate == 0, np.float32("inf"), x)
    found = cases.values_and_gradients(paired.call, Gate(drops=True), {"x": spoilt, "gate": gate})
    assert_close(found, cases.in_float64(Gate(), {"x": x, "gate": gate}, ["x"]))
    assert np.isnan(gated(jnp.asarray(spoilt), gate)).any()
