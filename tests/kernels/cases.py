"""Random blocks, their operands, and a reference for them in float64."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxcnn.kernels import paired
from jaxcnn.kernels.block import Block
from jaxcnn.kernels.chain import Chain, join_operands
from jaxcnn.kernels.compiler import host, kernel, processor
from jaxcnn.kernels.conv import Convolution, rule
from jaxcnn.kernels.gate import Gate
from jaxcnn.kernels.masks import mask_seed
from jaxcnn.kernels.pool import Pool
from jaxcnn.kernels.stream.prologue import Prologue
from jaxcnn.kernels.window import Window
from tests.helpers import KEY, assert_close, normal

needs_kernels = pytest.mark.skipif(
    jax.default_backend() != "cpu" or host() is None, reason="The kernels are for CPUs."
)
#: LLVM splits or joins vectors to suit the machine, so any description runs on any of them.
every_width = pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (8, 16), (4, 32)])
#: These programs are tiny, so compiling is all their cost.
UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
#: Activations whose slope has no jump, which rounding could put a value on the other side of.
SMOOTH = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


def on_every_thread():
    """Let small calls use threads, as large ones would."""
    return mock.patch.object(kernel, "_BYTES_FOR_A_THREAD", 1)


@contextlib.contextmanager
def described(lanes, registers):
    description = dataclasses.replace(host(), lanes=lanes, registers=registers)
    with processor.targeting(description), on_every_thread():
        yield


@contextlib.contextmanager
def any_blocks(seed, cache=None, tiled=None):
    """Let convolutions take blocks at random, as larger ones would by the rule."""

    def pick(description, stencil, estimate):
        with processor.targeting(
            dataclasses.replace(description, cache=cache or description.cache)
        ):
            options = list(rule.candidates(stencil))
        options = [blocks for blocks in options if tiled in (None, bool(blocks.tile))] or options
        rng = np.random.default_rng(seed)
        blocks = options[rng.integers(len(options))]
        boxes = np.prod(-(-np.array(stencil.phase_size) // blocks.box))
        return dataclasses.replace(blocks, splits=int(min(boxes, rng.integers(1, 4))))

    with mock.patch.object(rule, "_cheapest", pick):
        yield


def square(length, size, inputs, outputs, stride=1, groups=1, rank=2):
    window = Window(*((n,) * rank for n in (length, size, stride, 1, (size // 2, size // 2))))
    return Convolution(window, inputs, outputs, groups)


@st.composite
def convolutions(draw, ranks=(1, 2, 3), sizes=(1, 2, 3, 4, 5), unit=False):
    rank = draw(st.sampled_from(ranks))

    def per_axis(values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    size = per_axis(sizes)
    stride, dilation = (per_axis((1,) if unit else values) for values in ((1, 2, 3), (1, 1, 2, 3)))
    padding = tuple(zip(per_axis((0, 1, 2, 4)), per_axis((0, 1, 3)), strict=True))
    spare = per_axis((0, 1, 4) if rank == 3 else (0, 1, 4, 9, 14))
    axes = zip(size, dilation, padding, spare, strict=True)
    input_size = tuple(max(1, (k - 1) * d + 1 - sum(p)) + n for k, d, p, n in axes)
    window, transposed = Window(input_size, size, stride, dilation, padding), draw(st.booleans())
    inputs, outputs = (draw(st.sampled_from((1, 3, 8, 16, 21, 37))) for _ in range(2))
    groups = draw(st.sampled_from((1, 1, 2, 3) if unit else (1, 1, 2, 3, None)))
    if groups is None:
        channels = inputs * draw(st.sampled_from((1, 1, 2, 4, 8)))
        return Convolution(window, channels, channels, inputs, transposed)
    return Convolution(window, inputs * groups, outputs * groups, groups, transposed)


@st.composite
def chains(draw, activations=SMOOTH):
    conv = draw(convolutions(sizes=(2, 3), unit=draw(st.booleans())))
    norm, activation = (
        draw(st.sampled_from([None, "given"])),
        draw(st.sampled_from([None, None, *activations])),
    )
    size = tuple(
        min(n, draw(st.integers(1, 2 if conv.window.rank == 3 else 4))) for n in conv.output_size
    )
    if conv.groups == 1 and not conv.transposed and draw(st.booleans()):
        shape, outputs = (1, *conv.output_size, conv.outputs), draw(st.sampled_from((1, 16, 70)))
        pointwise = Block(
            Prologue(norm, activation=activation), Convolution.dense(shape, outputs, None)
        )
        return Chain(Block(Prologue(), conv), pointwise)
    if conv.transposed or draw(st.integers(0, 2)) == 0:
        return Chain(
            Block(Prologue(), conv), Block(Prologue(norm, skip=True, activation=activation))
        )
    window = Window(conv.output_size, size, size, (1,) * len(size), ((0, 0),) * len(size))
    pool = Pool(window, "mean" if activation else draw(st.sampled_from(["max", "mean"])))
    return Chain(Block(Prologue(), conv), Block(Prologue(norm, activation=activation), pool))


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))
    size = tuple(draw(st.integers(1, 4)) for _ in range(rank))
    stride = size if draw(st.booleans()) else tuple(draw(st.integers(1, 4)) for _ in size)
    padding = tuple((draw(st.integers(0, n - 1)), draw(st.integers(0, n - 1))) for n in size)
    input_size = tuple(n + draw(st.integers(0, 20 // rank)) for n in size)
    window = Window(input_size, size, stride, (1,) * rank, padding)
    return Pool(window, draw(st.sampled_from(["max", "mean"])))


def prologues(activations=SMOOTH, skip=False):
    return st.builds(
        Prologue,
        norm=st.sampled_from([None, "batch", "given"]),
        skip=st.booleans() if skip else st.just(False),
        activation=st.sampled_from([None, *activations]),
        dropout=st.booleans(),
    )


def operands_for(function, shape, dtype=jnp.float32):
    """Arrays for a `Block`, a `Chain`, a `Gate` or a `LayerNorm` whose input has `shape`."""
    if isinstance(function, Gate):
        gate = normal(shape[0], *(1 for _ in shape[1:-1]), shape[-1], seed=1)
        return {"x": (1 + normal(*shape)).astype(dtype), "gate": gate}
    if isinstance(function, Chain):
        first, middle = function.first, function.first.output_shape(shape)
        own = operands_for(first, shape, dtype)
        # As initialised, so that what follows is not all in an activation's flat tails.
        own["kernel"] /= np.sqrt(own["kernel"][..., 0].size, dtype=np.float32)
        return join_operands(own, operands_for(function.second, middle, dtype))
    prologue = function.prologue if isinstance(function, Block) else Prologue("given")
    rows = {
        name: normal(shape[-1], seed=seed) for seed, name in enumerate(("scale", "shift", "mean"))
    }
    operands = {"x": (1 + normal(*shape)).astype(dtype), "parameter": np.float32(0.3)}
    if prologue.norm:
        operands |= rows | {"var": 1 + rows["mean"] ** 2, "epsilon": np.float32(0.1)}
    if prologue.norm == "batch":
        x = (
            operands["x"]
            .astype(np.float64)
            .reshape(-1, shape[-1] // prologue.group_size, prologue.group_size)
        )
        for name in ("mean", "var"):
            operands[name] = getattr(x, name)((0, 2)).repeat(prologue.group_size).astype(np.float32)
    if prologue.activation == "prelu":
        operands["slopes"] = normal(shape[-1], seed=5)
    if prologue.skip:
        operands["skip"] = normal(*shape, seed=1).astype(dtype)
    if prologue.dropout:
        operands |= {"seed": _seed(), "boost": np.float32(1.25)}
    if isinstance(conv := getattr(function, "operation", None), Convolution):
        operands |= {"kernel": normal(*conv.kernel_shape), "bias": normal(conv.outputs)}
    return operands


@functools.cache
def _seed():
    return np.asarray(mask_seed(KEY, 0.2))


def values_and_gradients(call, function, operands, names=None):
    """The results of `call(function, operands)`, and the gradients for a fixed cotangent."""
    varied = {name: operands[name] for name in names or function.differentiable if name in operands}

    def both(varied, operands):
        def forward(varied):
            results = call(function, operands | varied)
            return results["y"], results

        y, pull, results = jax.vjp(forward, varied, has_aux=True)
        # Eighths are exact in every dtype, and the offset keeps sums from cancelling to nothing.
        return results, pull(
            jnp.asarray(np.round(2 * normal(*y.shape, seed=2)) / 2 + 0.375, y.dtype)
        )[0]

    return jax.device_get(jax.jit(both, compiler_options=UNOPTIMISED)(varied, operands))


def in_float64(function, operands, names=None):
    wide = {
        name: array if name == "seed" else np.asarray(array, np.float64)
        for name, array in operands.items()
    }
    with jax.enable_x64():
        return values_and_gradients(type(function).plain, function, wide, names)


def check(function, shape, dtype=jnp.float32, **operands):
    """Compare a function's kernels with its plain form in float64."""
    operands = operands_for(function, shape, dtype) | operands
    got = values_and_gradients(paired.call, function, operands)
    assert got[0]["y"].dtype == dtype
    # Half precision may differ by the rounding of results, and by no more.
    tolerance = 2e-5 if dtype == jnp.float32 else 2 * float(jnp.finfo(dtype).eps)
    assert_close(got, in_float64(function, operands), tolerance)


def check_convolution(conv, batch, prologue=None, dtype=jnp.float32, measures=False):
    block = Block(prologue or Prologue(), conv, measures)
    check(block, (batch, *conv.input_size, conv.inputs), dtype)
