"""JAX's operations, as users' own layers have them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcnn as jc
from tests.helpers import normal
from tests.io.onnx.common import Exported

KERNEL, MATRIX = normal(2, 3, 3, 4), normal(3, 3)


def whole(x, dtype=jnp.int32):
    """Integers from about -9 to 9."""
    return (3 * x).astype(dtype)


def pixels(x):
    return (100 * x + 128).astype(jnp.uint8)


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))


def printing(x):
    jax.debug.print("{}", x.shape[-1])
    return x


def pool(x, start, combine, size, stride=(1, 1, 1, 1), padding="SAME", **options):
    return lax.reduce_window(x, start, combine, size, stride, padding, **options)


def convolve(x, stride=(1, 1), padding="SAME", **options):
    layouts = "NHWC", "HWIO", "NCHW"
    return lax.conv_general_dilated(
        x, KERNEL, stride, padding, dimension_numbers=layouts, **options
    )


def scans(x):
    def step(carry, row):
        total, count = carry
        return (jnp.tanh(total @ MATRIX + row) * x[:, 0], count + 1), (total, row, count)

    rows, start = x.swapaxes(0, 1), (jnp.zeros_like(x[:, 0]), 0)
    return lax.scan(step, start, rows), lax.scan(step, start, rows, reverse=True)


#: Each is a function of `(batch, 5, 6, 3)`.
OPERATIONS = {
    "arithmetic": lambda x: [
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.cbrt)),
        *(f(x) for f in (jnp.exp2, jnp.expm1, jnp.sign, jnp.ceil, lax.erf, lax.erfc, jnp.square)),
        *(f(abs(x)) for f in (jnp.log, jnp.log2, jnp.log10, jnp.log1p, lax.rsqrt, jnp.sqrt)),
        *(f(jnp.tanh(x) / 2) for f in (jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh)),
        *(jnp.sinc(x), jnp.polyval(np.float32([1, -2, 3]), x)),
        *(x**3, (abs(x) + 1) ** -2, abs(x) ** 0.3, 2**x, 1 - x, x % 0.7, x // 0.7),
        *(jnp.log1p(1e-9 * x) * 1e9, jnp.expm1(1e-9 * x) * 1e9, jnp.arctan2(x, x[:, ::-1])),
        *(lax.round(whole(x) / 2), jnp.round(whole(x) / 2), lax.clamp(-x * x, x, 0.5)),
        *(jnp.isfinite(1 / whole(x)), jnp.nan_to_num(jnp.log(x)), x / x.shape[0]),
    ],
    "activations": lambda x: [
        *(f(x) for f in (jax.nn.softplus, jax.nn.mish, jax.nn.selu, jax.nn.celu, jax.nn.elu)),
        *(f(x) for f in (jax.nn.gelu, jax.nn.log_sigmoid, jax.nn.hard_tanh, jax.nn.soft_sign)),
        *(jax.nn.softmax(x, axis) for axis in (0, 1, (1, 2))),
        *(jax.nn.log_softmax(x, 2), jax.nn.logsumexp(x, 1), jax.nn.standardize(x)),
        *(jax.nn.softmax(x, where=x > -1), jax.nn.glu(x, 2), jnp.clip(x, -0.3, 0.5)),
        # Each of these is nearly an idiom.
        *(x * jax.nn.hard_sigmoid(-x), jnp.where(x >= 0, x, x * x[::-1]), x.sum(1) / 6),
        jax.nn.leaky_relu(jnp.broadcast_to(x[..., :1], x.shape), MATRIX[0]),
    ],
    "integers": lambda x: [
        *(whole(x) // 2, whole(x) % -4, lax.div(whole(x), 2), lax.rem(whole(x), 4), whole(x) ** 2),
        *(pixels(x) + pixels(-x) * 3, pixels(x) // 7, pixels(x).sum(1), pixels(x).max(2)),
        *(whole(x) & 5, whole(x) | 2, ~whole(x), (x > 0) ^ (x > 1), (x != 0) & ~(x <= 1)),
        *((x > 1).any(1), (x > -1).all((1, 2)), (x > 0).sum(), jnp.where(x > 0, x > 1, x < -1)),
        *(jax.nn.relu(whole(x, jnp.int8)), jax.nn.one_hot(whole(x), 4), x.astype(bool)),
        jnp.pad(whole(x, jnp.int16), 1),
        *(pixels(x) >> 4, whole(x) >> 1, whole(x) << 2, (x > 0).argmax(1), (x > 0).cumsum(2)),
    ],
    "shapes": lambda x: [
        *(x.reshape(-1, 3), x.reshape(x.shape[0], 5, 2, 9), x.ravel(), x.T, x[:, None, ..., None]),
        *(x.reshape(x.shape[0], 30, 3), x.reshape(-1, 5, 2, 3, 3), x.reshape(-1, order="F")),
        *(jnp.concatenate([x, x[:, :1] * 0 + 1], 1), jnp.stack([x, -x], 2), jnp.split(x, [1], 2)),
        *(jnp.tile(x, (2, 1, 2, 1)), jnp.repeat(x, 2, -1), jnp.roll(x, 2, 1), jnp.flip(x, (0, 2))),
        *(jnp.pad(x, [(0, 0), (1, 2), (2, 0), (0, 0)], mode) for mode in ("reflect", "wrap")),
        *(jnp.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)], "edge"), x[:, :0], x[:, :0].sum(1)),
        *(jnp.pad(x, 1, constant_values=2), lax.pad(x, 1.0, [(0, 0, 0), (-1, 2, 1)] * 2)),
        *(jnp.unstack(x, axis=3), jnp.ones_like(x), jnp.triu(x), jnp.diagonal(x, 0, 1, 2)),
        *(jnp.broadcast_to(x[:, :1], x.shape).sum(1), jnp.arange(x.shape[0]), jnp.ones(2), x, x),
    ],
    "indexing": lambda x: [
        *(x[0], x[:, -1], x[:, 1:4, ::2], x[..., ::-1], x[:, np.array([3, 0]), np.array([1, 5])]),
        *(x[:, :, np.array([[0, 1], [5, 2]])], jnp.asarray(MATRIX)[whole(x)], x[:, 1:, 2, :2]),
        *(jnp.take(x, whole(x[0, 0, :, 0]), 1, fill_value=7), x[:, whole(x[0, 0, 0, 0])]),
        jnp.take_along_axis(x, x.argmax(2, keepdims=True), 2),
        x[jnp.arange(x.shape[0]), x[:, 0, 0].argmin(-1)],
        jax.vmap(lambda one, at: lax.dynamic_slice(one, at, (2, 3, 3)))(x, whole(x[:, 0, 0])),
        lax.dynamic_slice_in_dim(x, whole(x[0, 1, 1, 1]), 2, 2),
        lax.dynamic_update_slice_in_dim(x, -x[:, :2], whole(x[0, 2, 0, 0]), 1),
        *(x.at[:, 1].set(0), x.at[..., 1:].multiply(2), x.at[:, whole(x[0, 0, :, 1])].add(1)),
        *(x.at[:, ::2].max(0.5), jnp.zeros(4).at[whole(x)].add(x), x.at[:, 0].subtract(x[:, 1])),
    ],
    "reductions": lambda x: [
        *(x.sum(), x.mean(0), x.mean((1, 2), keepdims=True), x.var(-1), x.std((1, 3)), x.prod(3)),
        *(x.min((0, 2)), x.argmax(1), x.argmin(), jnp.linalg.norm(x, axis=-1), x.mean()),
        *(x.cumsum(1), lax.cumsum(x, 3, reverse=True), x.cumprod(2), lax.cummax(x, 1)),
        *(lax.top_k(x, 2), jnp.sort(x, 1), jnp.argsort(whole(x), 2), jnp.median(x, 1)),
        jnp.argsort(whole(x), 1, descending=True),
        jnp.searchsorted(np.float32([-1, 0, 2]), x),
        jnp.lexsort([x, whole(x / 3).astype(x.dtype)], 2),
    ],
    "products": lambda x: [
        *(
            x @ MATRIX,
            x @ MATRIX[0],
            MATRIX @ x.swapaxes(2, 3),
            jnp.vdot(x, x),
            whole(x) @ np.eye(3, dtype=int),
        ),
        *(jnp.einsum(f"nhwc,{rest}", x, x) for rest in ("nhwd->ncd", "nijc->nhwij", "mhwc->mn")),
        jnp.einsum("nc,nd->ncd", x[:, 0, 0], x[:, 1, 1]),
        jax.nn.dot_product_attention(x, x, x, is_causal=True),
        *(convolve(x, (2, 1)), convolve(x, padding=[(-1, 2), (0, 1)], rhs_dilation=(2, 1))),
        lax.conv_transpose(x, KERNEL, (2, 2), "SAME"),
    ],
    "windows": lambda x: [
        pool(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1)),
        pool(x, jnp.inf, lax.min, (1, 1, 2, 2)),
        pool(x, 0.0, lax.add, (1, 2, 2, 1), padding=[(0, 0), (3, 0), (0, 1), (0, 0)]),
        pool(x, 0.0, lax.add, (1, 2, 1, 3), window_dilation=(1, 2, 1, 1)) / 6,
        pool(pixels(x), np.uint8(0), lax.max, (1, 2, 2, 1), (1, 2, 2, 1)),
        *(
            jax.image.resize(x, (x.shape[0], 8, 4, 3), how)
            for how in ("linear", "cubic", "nearest")
        ),
        jax.image.resize(x, (x.shape[0], 11, 9, 3), "bilinear"),
        jax.image.resize(x, (x.shape[0], 2, 9, 3), "linear", antialias=False),
    ],
    "control": lambda x: [
        *(lax.cond(sign * x.sum() > 0, jnp.sin, lambda y: y * x, x) for sign in (1, -1)),
        *(lax.switch(whole(x).max() * 0 + n, [jnp.sin, jnp.cos, lambda y: y], x) for n in range(3)),
        lax.fori_loop(0, 3, lambda i, y: y * 0.5 + x[:, i, None], x),
        lax.while_loop(lambda y: abs(y).max() > 0.1, lambda y: y / 2, x),
        *(scans(x), lax.map(jnp.sin, x), jax.checkpoint(jnp.cos)(x), straight_through(x)),
        *(printing(lax.stop_gradient(x)), jax.grad(lambda y: jnp.sin(y).sum())(x)),
        x + jax.random.uniform(jax.random.key(0), (3,)),
    ],
}


def check(name, before):
    model = jc.serial(before, jc.elementwise(OPERATIONS[name]))
    Exported(model, (1, 5, 6, 3)).check(normal(4, 5, 6, 3))


QUICK = "indexing", "activations", "control"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.thorough) for n in OPERATIONS]
)
def test_where_the_graph_has_channels_first(name):
    check(name, jc.max_pool(1))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["shapes", "indexing", "products"])
def test_where_the_graph_has_channels_last(name):
    check(name, jc.identity())
