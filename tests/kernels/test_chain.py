import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcnn.kernels import paired
from jaxcnn.kernels.chain import can_follow
from tests.helpers import assert_close
from tests.kernels import cases

pytestmark = cases.needs_kernels


@cases.every_width
@settings(max_examples=10)
@given(chain=cases.chains(), seed=st.integers(0, 99), only_weights=st.booleans())
def test_values_and_gradients(lanes, registers, chain, seed, only_weights):
    conv, names = chain.first.operation, ("kernel", "bias")
    many = jax.ShapeDtypeStruct((99, *conv.input_size, conv.inputs), np.float32)
    assert can_follow(chain.first, chain.second, many)
    operands = cases.operands_for(chain, (3, *conv.input_size, conv.inputs))
    if not only_weights:
        names = [name for name in operands if name.removeprefix("then_") in chain.differentiable]
    with cases.described(lanes, registers), cases.any_blocks(seed, tiled=seed % 2 == 0):
        alone = jax.jit(lambda operands: paired.call(chain, operands))(operands)
        got = cases.values_and_gradients(paired.call, chain, operands, names)
    expected = cases.in_float64(chain, operands, names)
    assert_close((alone, got), (expected[0], expected))
