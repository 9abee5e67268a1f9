import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxcnn.kernels.norm import standardize
from tests.helpers import assert_close, normal


def plain(x, scale, bias, axes, epsilon, groups):
    grouped = x.reshape(*x.shape[:-1], groups or x.shape[-1], -1)
    over = (*axes, x.ndim)
    y = (grouped - grouped.mean(over, keepdims=True)) / jnp.sqrt(
        grouped.var(over, keepdims=True) + epsilon
    )
    return y.reshape(x.shape) * scale + bias


@settings(max_examples=15)
@given(
    size=st.lists(st.integers(2, 7), min_size=1, max_size=3),
    kind=st.sampled_from(["batch", "layer", "group"]),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
)
@example(size=[96, 121], kind="batch", dtype=jnp.float32)  # Large enough to be summed in slabs.
@example(size=[101, 110], kind="group", dtype=jnp.float32)
@example(size=[101, 110], kind="layer", dtype=jnp.float32)
def test_values_and_gradients_match_the_formula(size, kind, dtype):
    x = (3 + normal(4, *size, 6)).astype(dtype)
    scale, bias = (normal(*(1,) * (x.ndim - 1), 6, seed=seed) for seed in (1, 2))
    axes = {"batch": range(x.ndim - 1), "layer": [x.ndim - 1], "group": range(1, x.ndim - 1)}[kind]
    fixed = tuple(axes), 1e-3, 2 if kind == "group" else None
    cotangent = normal(*x.shape, seed=3).astype(dtype)

    def both(fn, *arrays):
        y, pull = jax.vjp(fn, *arrays)
        return y, pull(jnp.asarray(cotangent, y.dtype))

    got = jax.jit(lambda *a: both(lambda *a: standardize(*a, *fixed)[0], *a))(x, scale, bias)
    with jax.enable_x64():
        wide = (np.asarray(a, np.float64) for a in (x, scale, bias))
        expected = jax.device_get(jax.jit(lambda *a: both(lambda *a: plain(*a, *fixed), *a))(*wide))
    assert_close(got, expected, 2e-5 if dtype == jnp.float32 else 2**-7)


def test_second_derivatives_match_the_formula():
    x, one, fixed = normal(4, 2), np.ones((1, 2), np.float32), ((0,), 1e-3, None)
    got = jax.jit(jax.hessian(lambda x: jnp.sin(standardize(x, one, one, *fixed)[0]).sum()))(x)
    assert_close(got, jax.jit(jax.hessian(lambda x: jnp.sin(plain(x, one, one, *fixed)).sum()))(x))
