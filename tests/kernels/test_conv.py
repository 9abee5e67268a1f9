import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcnn.kernels.conv import chunks, conv, cpu, depthwise, folding, patches, rule, winograd, xla
from jaxcnn.kernels.conv.problem import Convolution, Direction
from jaxcnn.kernels.window import Window
from tests.helpers import assert_close, normal


@st.composite
def problems(
    draw, ranks=(1, 2, 3), sizes=(1, 2, 3, 4, 5), plain=False, groups=(1,), inputs=(1, 3, 8)
):
    rank = draw(st.sampled_from(ranks))

    def per_axis(values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    size = per_axis(sizes)
    stride, dilation = (per_axis((1,) if plain else values) for values in ((1, 2, 3), (1, 1, 2)))
    padding = tuple(zip(per_axis((0, 1, 2, 4)), per_axis((0, 1, 3)), strict=True))
    spare = per_axis((0, 1, 4) if rank == 3 else (0, 1, 4, 9, 14))
    axes = zip(size, dilation, padding, spare, strict=True)
    input_size = tuple(max(1, (k - 1) * d + 1 - sum(p)) + n for k, d, p, n in axes)
    count = draw(st.sampled_from(groups))
    channels = [count * draw(st.sampled_from(values)) for values in (inputs, (1, 2, 5))]
    problem = Convolution(Window(input_size, size, stride, dilation, padding), *channels, count)
    return problem, draw(st.sampled_from((1, 2, 5)))


def operands(problem, batch):
    y, x, w = (normal(*problem.result_shape(direction, batch)) for direction in Direction)
    return {Direction.OUTPUT: (x, w), Direction.INPUT: (y, w), Direction.KERNEL: (x, y)}


def in_float64(direction, problem, a, b):
    with jax.enable_x64():
        reference = jax.jit(functools.partial(xla.ALGORITHMS[direction], conv=problem))
        return np.asarray(reference(np.asarray(a, np.float64), np.asarray(b, np.float64)))


def check_algorithms(algorithms, problem, batch):
    for direction, algorithm in algorithms.items():
        a, b = operands(problem, batch)[direction]
        got = jax.jit(functools.partial(algorithm, conv=problem))(a, b)
        assert_close(got, in_float64(direction, problem, a, b))


def check_values_and_gradients(problem, batch, dtype=jnp.float32, tolerance=2e-5):
    arrays = jax.tree.map(lambda a: a.astype(dtype), list(operands(problem, batch).values()))
    (x, w), (y, _), _ = arrays

    @jax.jit
    def ours(x, w, y):
        out, pull = jax.vjp(lambda x, w: conv(x, w, problem.window, problem.groups), x, w)
        return out, *pull(y)

    for direction, got, pair in zip(Direction, ours(x, w, y), arrays, strict=True):
        assert got.dtype == dtype
        assert_close(got, in_float64(direction, problem, *pair), tolerance)


def square(length, size, inputs, outputs, stride=1, groups=1, rank=2):
    window = Window(*((n,) * rank for n in (length, size, stride, 1, (size // 2, size // 2))))
    return Convolution(window, inputs, outputs, groups)


@settings(max_examples=40)
@given(problems(groups=(1, 1, 2, 3)), st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]))
def test_values_and_gradients_match_xla(case, dtype):
    # Half precision may differ by the rounding of the result, and by no more.
    check_values_and_gradients(
        *case, dtype, 2e-5 if dtype == jnp.float32 else float(jnp.finfo(dtype).eps)
    )


@settings(max_examples=15)
@given(problems(ranks=(2, 3), plain=True) | problems(ranks=(2,), sizes=(3, 6, 7), plain=True))
def test_winograd(case):
    check_algorithms(
        {Direction.OUTPUT: winograd.output, Direction.KERNEL: winograd.kernel_grad}, *case
    )


@settings(max_examples=12)
@given(problems())
def test_patches(case):
    functions = patches.output, patches.input_grad, patches.kernel_grad
    check_algorithms(dict(zip(Direction, functions, strict=True)), *case)


@settings(max_examples=12)
@given(problems(groups=(2, 5), inputs=(1,), sizes=(1, 2, 3)))
def test_depthwise(case):
    check_algorithms(
        {Direction.OUTPUT: depthwise.output, Direction.KERNEL: depthwise.kernel_grad}, *case
    )


@settings(max_examples=12)
@given(problems(), st.integers(2, 4))
def test_folding(case, columns):
    def plain(a, b, direction, conv):
        return xla.ALGORITHMS[direction](a, b, conv)

    options = {"outputs": columns, "solver": plain}
    check_algorithms(
        {d: functools.partial(folding.solve, direction=d, **options) for d in Direction}, *case
    )


REALISTIC = [
    (square(17, 3, 48, 56), 7),
    (square(15, 5, 24, 32), 7),
    (square(14, 7, 32, 32), 7),
    (square(9, 3, 32, 32, rank=3), 3),
    (square(21, 3, 3, 32), 7),
    (square(21, 5, 1, 6), 7),
    (square(40, 5, 16, 4, rank=1), 7),
    (square(13, 3, 8, 16, stride=2), 7),
    (square(4, 3, 8, 8, stride=2), 7),
    (square(11, 3, 8, 8, groups=8), 7),
    (square(11, 3, 8, 16, stride=2, groups=8), 7),
    (square(12, 3, 96, 96, groups=2), 3),
]


@pytest.mark.parametrize(("problem", "batch"), REALISTIC)
def test_chunks_that_do_not_divide_the_batch(problem, batch, monkeypatch):
    monkeypatch.setattr(chunks, "BUDGET", 3 * patches.values_per_sample(problem))
    check_values_and_gradients(problem, batch)


def test_those_shapes_reach_every_path():
    plain = [case for case in REALISTIC if case[0].groups in (1, case[0].inputs)]
    chosen = {(d, rule.choose(d, *case, vmapped=False)) for case in plain for d in Direction}
    assert {rule.columns_to_fold(*case) for case in plain} == {1, 2, 4}
    modules = xla, winograd, patches, depthwise
    assert chosen == {
        *((Direction.OUTPUT, module.output) for module in modules),
        *((Direction.KERNEL, module.kernel_grad) for module in modules[1:]),
        *((Direction.INPUT, patches.input_grad), (Direction.INPUT, None), (Direction.KERNEL, None)),
    }


@pytest.mark.parametrize("size", [2, 3])
def test_chunked_sums_count_each_sample_once(size):
    x, y = jnp.arange(1.0, 8.0), jnp.ones(7)
    assert chunks.sum_chunks(jnp.vdot, size, x, y) == 28
    assert chunks.map_chunks(jnp.negative, size, x).tolist() == (-x).tolist()


@pytest.mark.parametrize(
    "problem", [square(6, 3, 2, 4), square(40, 3, 48, 48), square(6, 3, 4, 4, groups=2)]
)
@pytest.mark.parametrize("axes", [(0, 0), (None, 1), (2, None)])
def test_vmap_of_values_and_gradients(problem, axes):
    def everything(fn):
        both = jax.value_and_grad(lambda x, w: jnp.sin(fn(x, w) / 9).mean(), (0, 1))
        return jax.jit(jax.vmap(both, axes))

    pair = operands(problem, 2)[Direction.OUTPUT]
    x, w = (
        a if axis is None else np.stack([a, -a, a / 2], axis)
        for a, axis in zip(pair, axes, strict=True)
    )
    got = everything(lambda x, w: conv(x, w, problem.window, problem.groups))(x, w)
    assert_close(got, everything(lambda x, w: xla.output(x, w, problem))(x, w))


@pytest.mark.parametrize(("problem", "batch"), REALISTIC[:1] + REALISTIC[6:10])
def test_a_nan_stays_in_its_sample(problem, batch):
    x, w = operands(problem, batch)[Direction.OUTPUT]
    x[3, 2, 2] = np.nan
    y = conv(x, w, problem.window, problem.groups)
    assert np.isnan(y).reshape(batch, -1).any(1).tolist() == [index == 3 for index in range(batch)]


@pytest.mark.parametrize("padding", [((2, 0),), ((2, 0), (1, 1))])
def test_one_sided_padding_never_sees_the_future(padding):
    rank = len(padding)
    window = Window((24,) * rank, (3,) * rank, (1,) * rank, (1,) * rank, padding)
    x, w = normal(8, *window.input_size, 64), normal(*window.size, 64, 64)
    changed, now = x.copy(), 11  # A prime, so that it would fall inside a tile of any size.
    changed[:, now:] *= 1e6
    np.testing.assert_array_equal(conv(x, w, window)[:, :now], conv(changed, w, window)[:, :now])


def test_float64_stays_float64():
    problem, batch = REALISTIC[0]
    with jax.enable_x64():
        x, w = (a.astype(np.float64) for a in operands(problem, batch)[Direction.OUTPUT])
        got = np.asarray(
            jax.jit(cpu.convolve, static_argnums=(2, 3))(x, w, Direction.OUTPUT, problem)
        )
    assert_close(got, in_float64(Direction.OUTPUT, problem, x, w), 1e-12)


def test_precision_reaches_the_accelerator():
    problem = square(6, 3, 2, 2)

    def rough(x, w):
        with jax.default_matmul_precision("high"):
            return conv(x, w, problem.window)

    traced = jax.jit(rough).trace(*operands(problem, 1)[Direction.OUTPUT])
    assert re.search(r"precision HIGH\b", traced.lower(lowering_platforms=("tpu",)).as_text())


def test_jaxs_debugging_modes_work():
    problem, x = square(5, 3, 2, 2), normal(1, 5, 5, 2)
    w = normal(*problem.kernel_shape)
    with jax.disable_jit():
        assert_close(conv(x, w, problem.window), xla.output(x, w, problem))
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="conv"):
        conv(x * np.nan, w, problem.window)
