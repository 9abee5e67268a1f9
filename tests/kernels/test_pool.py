import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxcnn.kernels import pool
from jaxcnn.kernels.window import Window
from tests.helpers import assert_close, normal


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))
    size = tuple(draw(st.integers(1, 4)) for _ in range(rank))
    stride = size if draw(st.booleans()) else tuple(draw(st.integers(1, 4)) for _ in size)
    padding = tuple((draw(st.integers(0, n - 1)), draw(st.integers(0, n - 1))) for n in size)
    return Window(
        tuple(n + draw(st.integers(0, 6)) for n in size), size, stride, (1,) * rank, padding
    )


@pytest.mark.parametrize(
    ("ours", "plain"), [(pool.max_pool, pool.xla_max_pool), (pool.sum_pool, pool.xla_sum_pool)]
)
@settings(max_examples=25)
@given(window=windows(), dtype=st.sampled_from([jnp.float32, jnp.bfloat16]))
@example(window=Window((19, 20), (9, 9), (9, 9), (1, 1), ((0, 0),) * 2), dtype=jnp.float32)
@example(window=Window((150,), (140,), (5,), (1,), ((0, 0),)), dtype=jnp.float32)
def test_values_and_gradients_match_xla(ours, plain, window, dtype):
    # Whole numbers give many ties, and sums that are exact in either dtype.
    x = np.round(normal(2, *window.input_size, 3))
    cotangent = np.round(normal(2, *window.output_size, 3, seed=1))

    def both(fn, x):
        y, pull = jax.vjp(lambda x: fn(x, window), x)
        return y, pull(cotangent.astype(y.dtype))

    assert_close(jax.jit(both, static_argnums=0)(ours, x.astype(dtype)), both(plain, x), 0)


def test_first_max_gives_a_tie_to_the_first():
    x = jnp.array([[[1.0, 5], [3, 5], [3, 0]]])
    assert jax.grad(lambda x: pool.first_max(x).sum())(x).tolist() == [[[0, 1], [1, 0], [0, 0]]]


@pytest.mark.parametrize("stride", [1, 2])
def test_max_pool_keeps_nan_and_takes_integers(stride):
    window = Window((2,), (2,), (stride,), (1,), ((0, 0),))
    assert np.isnan(pool.max_pool(jnp.array([[[1.0], [np.nan]]]), window)).all()
    assert pool.max_pool(jnp.array([[[-3], [-2]]]), window).item() == -2
