import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jaxcnn.kernels.conv import Convolution, convolve, depthwise, rule, xla
from jaxcnn.kernels.conv.problem import Direction
from jaxcnn.kernels.conv.stencil import Stencil
from jaxcnn.kernels.window import Window
from tests.helpers import assert_close, normal
from tests.kernels.cases import (
    any_blocks,
    check_convolution,
    convolutions,
    described,
    every_width,
    needs_kernels,
    prologues,
    square,
)

pytestmark = needs_kernels
BATCHES, SEEDS = st.sampled_from((1, 2, 5)), st.integers(0, 99)
CACHES = st.sampled_from((None, 3000, 20_000))


def operands(conv, batch):
    return normal(batch, *conv.input_size, conv.inputs), normal(*conv.kernel_shape)


def plain(x, w, conv):
    return xla.solve(x, w, Direction.OUTPUT, conv)


def fast(x, w, conv):
    """In a program of its own, so that it gets the blocks that are in force."""
    return np.asarray(jax.jit(lambda x, w: convolve(x, w, conv))(x, w))


@every_width
@settings(max_examples=20)
@given(conv=convolutions(), batch=BATCHES, seed=SEEDS, cache=CACHES)
def test_the_direct_method(lanes, registers, conv, batch, seed, cache):
    with described(lanes, registers), any_blocks(seed, cache, tiled=False):
        check_convolution(conv, batch, measures=seed % 2 == 0)


@every_width
@settings(max_examples=10)
@given(
    conv=convolutions((2, 3), (1, 2, 3, 3), unit=True)
    | convolutions((2,), (3, 5, 6, 7), unit=True),
    batch=BATCHES,
    seed=SEEDS,
)
def test_winograd(lanes, registers, conv, batch, seed):
    with described(lanes, registers), any_blocks(seed, tiled=True):
        check_convolution(conv, batch, measures=seed % 2 == 0)


@every_width
@pytest.mark.parametrize(
    "conv",
    [
        square(14, 7, 21, 21, groups=21),
        square(15, 3, 40, 40, stride=2, groups=40),
        square(999, 5, 3, 3, groups=3, rank=1),
        square(6, 3, 9, 9, groups=9, rank=3),
    ],
)
def test_depthwise_runs(lanes, registers, conv):
    with described(lanes, registers):
        stencil = Stencil.of(conv, 3)
        assert depthwise.run_for(stencil, rule.for_gather(stencil))
        check_convolution(conv, 3, measures=True)


@settings(max_examples=15)
@given(
    convolutions(ranks=(1, 2)),
    prologues(),
    st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
    SEEDS,
)
def test_prologues_and_dtypes(conv, prologue, dtype, seed):
    with any_blocks(seed):
        check_convolution(conv, 3, prologue, dtype)


REALISTIC = [
    (square(17, 3, 48, 56), 7),
    (square(4, 3, 272, 200), 17),
    (square(15, 5, 24, 32), 7),
    (square(14, 7, 32, 32), 7),
    (square(9, 3, 32, 32, rank=3), 3),
    (square(21, 3, 3, 32), 7),
    (square(13, 3, 8, 16, stride=2), 7),
    (square(11, 3, 40, 40, groups=40), 7),
    (square(12, 3, 96, 96, groups=2), 3),
    (square(12, 5, 3, 70), 3),
    (square(7, 3, 1500, 2, stride=2), 3),
    (square(9, 3, 136, 136, groups=34), 3),
    (square(9, 3, 24, 24, stride=2, groups=3), 3),
    (square(5, 1, 1100, 300), 2),
    (square(1, 1, 700, 96), 1),
    (square(2, 3, 40, 64), 1),
]


@pytest.mark.parametrize(("conv", "batch"), REALISTIC)
def test_the_blocks_that_the_rule_picks(conv, batch):
    check_convolution(conv, batch)


@pytest.mark.parametrize(
    "conv", [square(7, 1, 38, 21), square(9, 1, 300, 530, stride=2), square(9, 3, 70, 18, stride=2)]
)
def test_bfloat16_products(conv):
    check_convolution(conv, 3, dtype=jnp.bfloat16)


def test_those_shapes_reach_both_methods_in_both_orders():
    for choose in (rule.for_gather, rule.for_correlate):
        stencils = [Stencil.of(*case) for case in REALISTIC]
        kinds = {(bool(choose(s).tile), choose(s).sources == s.sources) for s in stencils}
        assert kinds >= {(True, True), (True, False), (False, True)}


@settings(max_examples=10)
@given(convolutions())
def test_the_plain_forms_match_lax(conv):
    window, (x, w) = conv.window, operands(conv, 2)
    letters = "DHW"[-window.rank :]
    options = {
        "rhs_dilation": window.dilation,
        "dimension_numbers": (f"N{letters}C", f"{letters}IO", f"N{letters}C"),
        "feature_group_count": conv.groups,
    }

    def slide(x, w):
        return lax.conv_general_dilated(x, w, window.stride, window.padding, **options)

    def reference(x, w):
        if not conv.transposed:
            return slide(x, w)
        swapped = w.reshape(*w.shape[:-1], conv.groups, -1).swapaxes(-1, -3)
        like = jnp.zeros((2, *window.input_size, conv.outputs))
        return jax.linear_transpose(
            lambda y: slide(y, swapped.reshape(*window.size, -1, conv.inputs)), like
        )(x)[0]

    @jax.jit
    def both(x, w):
        y, pull = jax.vjp(reference, x, w)
        pairs = zip(Direction, ((x, w), (y, w), (x, y)), strict=True)
        return [xla.solve_on_cpu(*pair, way, conv) for way, pair in pairs], [y, *pull(y)]

    assert_close(*both(x, w))


def test_an_empty_batch():
    conv = square(6, 3, 4, 5)
    y, pull = jax.vjp(lambda x, w: convolve(x, w, conv), *operands(conv, 0))
    assert y.shape == (0, 6, 6, 5)
    np.testing.assert_array_equal(pull(y)[1], np.zeros(conv.kernel_shape))


@pytest.mark.parametrize("conv", [square(6, 3, 2, 4), square(20, 3, 48, 48)])
@pytest.mark.parametrize("axes", [(0, 0), (None, 1), (2, None)])
def test_vmap_of_values_and_gradients(conv, axes):
    def everything(fn):
        both = jax.value_and_grad(lambda x, w: jnp.sin(fn(x, w, conv) / 99).mean(), (0, 1))
        return jax.jit(jax.vmap(both, axes))

    x, w = (
        a if axis is None else np.stack([a, -a, a / 2], axis)
        for a, axis in zip(operands(conv, 2), axes, strict=True)
    )
    assert_close(everything(convolve)(x, w), everything(plain)(x, w))


@pytest.mark.parametrize(
    "conv", [square(12, 3, 32, 32), square(13, 5, 20, 16), square(7, 3, 16, 16, rank=3)]
)
@pytest.mark.parametrize("channels", [slice(None), slice(17, 18), slice(3, 4)])
def test_a_bad_pixel_spoils_only_the_outputs_that_see_it(conv, channels):
    (x, w), rank, half = operands(conv, 3), conv.window.rank, conv.window.size[0] // 2
    far = np.ones((3, *conv.output_size), bool)
    far[(1, *[slice(4 - half, 5 + half)] * rank)] = False
    with any_blocks(1, tiled=True):
        run = jax.jit(lambda x: convolve(x, w, conv))
        clean = np.asarray(run(x))
    for value in (np.nan, np.inf, 1e30, 1e6, 1e4):
        spoilt = x.copy()
        spoilt[(1, *[4] * rank, channels)] = value
        np.testing.assert_allclose(np.asarray(run(spoilt))[far], clean[far], atol=1e-3)


@pytest.mark.parametrize("value", [1e4, 1e6, 1e30])
def test_a_pixel_with_no_gradient_over_it_leaves_the_kernels_gradient_alone(value):
    conv = square(14, 3, 24, 20)
    (x, w), d_y = operands(conv, 5), normal(5, 14, 14, 20)
    d_y[3, 5:8, 5:8] = 0
    with any_blocks(1, tiled=True):
        gradient = jax.jit(lambda x: jax.vjp(lambda w: convolve(x, w, conv), w)[1](d_y))
        clean = jax.device_get(gradient(x))
    x[3, 6, 6] = value
    assert_close(gradient(x), clean)


def test_a_pixel_a_million_times_the_rest_stays_local_in_faint_data():
    conv = square(12, 3, 32, 32)
    x, w = operands(conv, 2)
    faint, far = 1e-6 * x, np.ones((12, 12), bool)
    far[3:6, 3:6] = False
    with any_blocks(1, tiled=True):
        run = jax.jit(lambda x: convolve(x, w, conv))
        clean = np.asarray(run(faint))
    faint[:, 4, 4] = 1
    np.testing.assert_allclose(np.asarray(run(faint))[:, far], clean[:, far], atol=1e-9)


@pytest.mark.parametrize(("scale", "is_direct"), [(1, False), (1e3, True)])
def test_a_faint_background_needs_the_direct_method_only_beside_large_values(scale, is_direct):
    """A change of method shows in the rounding of outputs that do not see the background."""
    conv = square(16, 3, 32, 32)
    x, w = operands(conv, 2)
    faint = x.copy()
    faint[:, :, :3] *= 1e-4
    with any_blocks(1, tiled=True):
        run = jax.jit(lambda x: convolve(scale * x, w, conv))
        y, even = np.asarray(run(faint)), np.asarray(run(x))
    assert_close(y, plain(scale * faint, w, conv))
    assert (y[:, :, 4:] != even[:, :, 4:]).any() == is_direct


def test_a_window_of_zeros_gives_exactly_zero():
    conv = square(16, 3, 32, 32)
    x, w = np.zeros((2, 16, 16, 32), np.float32), normal(*conv.kernel_shape)
    x[0, 5, 6], x[1, :7] = 1e6, normal(7, 16, 32)
    with any_blocks(1, tiled=True):
        y, expected = fast(x, w, conv), np.asarray(plain(x, w, conv))
    np.testing.assert_array_equal(y == 0, expected == 0)
    assert_close(list(y), list(expected))


@pytest.mark.parametrize("padding", [((2, 0),), ((0, 0),), ((2, 0), (1, 1))])
def test_one_sided_padding_never_sees_the_future(padding):
    rank = len(padding)
    window = Window((24,) * rank, (3,) * rank, (1,) * rank, (1,) * rank, padding)
    conv = Convolution(window, 64, 64)
    x, w = operands(conv, 8)
    changed, now = x.copy(), 11  # A prime, so that it would fall inside a tile of any size.
    changed[:, now:] *= 2
    past = now - 2 + padding[0][0]
    np.testing.assert_array_equal(fast(x, w, conv)[:, :past], fast(changed, w, conv)[:, :past])


def test_the_highest_precision_is_direct():
    rough = square(16, 3, 64, 64)
    exact = Convolution(rough.window, 64, 64, precision="highest")
    x, w = (np.round(array) for array in operands(rough, 4))
    assert (fast(x, w, rough) % 1).any()
    np.testing.assert_array_equal(fast(x, w, exact), plain(x, w, exact))


def test_precision_reaches_the_accelerator():
    conv = Convolution(square(6, 3, 2, 2).window, 2, 2, precision="high")
    traced = jax.jit(lambda x, w: convolve(x, w, conv)).trace(*operands(conv, 1))
    assert re.search(r"precision HIGH\b", traced.lower(lowering_platforms=("tpu",)).as_text())


def test_jaxs_debugging_modes_work():
    conv = square(5, 3, 2, 2)
    x, w = operands(conv, 1)
    with jax.disable_jit():
        assert_close(convolve(x, w, conv), plain(x, w, conv))
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="conv"):
        convolve(x * np.nan, w, conv)
