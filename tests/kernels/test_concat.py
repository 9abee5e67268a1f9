import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcnn.kernels.concat import concatenate
from tests.helpers import assert_same, normal
from tests.kernels import cases
from tests.kernels.launches import launches_of

pytestmark = cases.needs_kernels


@cases.every_width
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_matches_xla_in_values_and_derivatives(lanes, registers, dtype):
    parts = [normal(2, 3, 301, width).astype(dtype) for width in (21, 1, 32)]

    def all_of(join):
        def found(parts):
            y, pull = jax.vjp(join, parts)
            mapped = jax.vmap(join, ([0, None, 0],))([parts[0], parts[1][0], parts[2]])
            return y, pull(-y), jax.jvp(join, (parts,), (parts,)), mapped

        return jax.jit(found)(parts)

    with cases.described(lanes, registers):
        assert launches_of(concatenate, parts)
        assert_same(all_of(concatenate), all_of(lambda parts: jnp.concatenate(parts, -1)))


def test_mixed_dtypes_and_many_parts_are_left_to_xla():
    x = normal(2, 999, 20)
    for parts in ([x, x.astype(np.float16)], [x] * 40):
        assert not launches_of(concatenate, parts)
        assert_same(concatenate(parts), np.concatenate(parts, -1))
