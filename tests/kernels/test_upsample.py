import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxcnn.kernels import paired
from jaxcnn.kernels.upsample import Upsample
from tests.helpers import assert_close, normal
from tests.kernels.cases import check, described, every_width, needs_kernels

pytestmark = needs_kernels
AXES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 4)), min_size=1, max_size=3)


@every_width
@settings(max_examples=5)
@given(
    axes=AXES,
    linear=st.booleans(),
    batch=st.integers(1, 3),
    channels=st.sampled_from([1, 3, 16, 21, 64, 70]),
    dtype=st.sampled_from([jnp.float32, jnp.float32, jnp.bfloat16]),
)
@example(axes=[(3, 2), (301, 3)], linear=True, batch=2, channels=70, dtype=jnp.float32)
def test_upsampling_and_its_gradient(lanes, registers, axes, linear, batch, channels, dtype):
    size, factors = zip(*axes, strict=True)
    with described(lanes, registers):
        check(Upsample(factors, linear), (batch, *size, channels), dtype)


@pytest.mark.parametrize("call", [paired.call, Upsample.plain])
def test_a_nan_spoils_only_the_results_that_lean_on_it(call):
    x = normal(1, 5, 1).copy()
    x[0, 2] = np.nan
    y = jax.jit(lambda x: call(Upsample((3,), True), {"x": x})["y"])(x)
    assert np.flatnonzero(np.isnan(y)).tolist() == [5, 6, 7, 8, 9]


def test_an_accelerator_gets_the_plain_formula():
    x = normal(1, 3, 4, 2)
    upsample = jax.jit(lambda x: paired.call(Upsample((2, 3), True), {"x": x})["y"])
    text = upsample.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "barrier" not in text and "custom_call" not in text
    assert_close(upsample(x), jax.image.resize(x, (1, 6, 12, 2), "linear"))
