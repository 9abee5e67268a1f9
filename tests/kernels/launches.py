"""The launches that programs make, caught as they are lowered, for running without XLA."""

import dataclasses
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxcnn as jc
from jaxcnn.kernels import paired
from jaxcnn.kernels.activations import ACTIVATIONS
from jaxcnn.kernels.block import Block, Measure
from jaxcnn.kernels.chain import Chain
from jaxcnn.kernels.compiler import kernel, machine
from jaxcnn.kernels.compiler.function import current
from jaxcnn.kernels.gate import Gate
from jaxcnn.kernels.layer_norm import LayerNorm
from jaxcnn.kernels.pool import Pool
from jaxcnn.kernels.stream.prologue import Prologue
from jaxcnn.kernels.window import Window
from tests.helpers import KEY
from tests.kernels import cases

DTYPES = jnp.float32, jnp.bfloat16, jnp.float16


@dataclasses.dataclass
class Caught:
    launch: kernel.Launch
    operands: dict
    scratch_values: int

    def arrays(self, spike=False):
        """Operands with positive values. A spike sends Winograd's method the direct way."""
        arrays = []
        for name, like in self.operands.items():
            values = np.random.default_rng(zlib.crc32(name.encode())).uniform(0.1, 2, like.shape)
            if name in ("x", "d_y", "kernel"):
                values -= 1
            if name == "x" and spike:
                values.flat[values.size // 2] = 200
            arrays.append(np.asarray(values).astype(like.dtype))
        return arrays


def launches_of(fn, *args):
    """Every kernel in a program. None is compiled."""
    caught, trace = [], kernel.trace

    def catch(name, body, operands, results):
        used = []

        def watched(buffers):
            body(buffers)
            used.append(current().scratch_values)

        launch = trace(name, watched, operands, results)
        caught.append(Caught(launch, {n: jax.typeof(a) for n, a in operands.items()}, *used))
        return launch

    with (
        mock.patch.object(kernel, "trace", catch),
        mock.patch.object(machine, "register"),
        cases.on_every_thread(),
    ):
        jax.jit(lambda *args: fn(*args)).lower(*args)
    return caught


def modules_of(caught):
    """All the functions that these launches need, by name."""
    found, waiting = {}, [one.launch.handler for one in caught]
    while waiting:
        module = waiting.pop()
        if module.name not in found:
            found[module.name] = module
            waiting += module.callees
    return found


@dataclasses.dataclass
class Case:
    function: paired.Paired
    shape: tuple
    dtype: type = jnp.float32
    #: What `cases.any_blocks` is given.
    blocks: tuple = (0, None, False)

    def launches(self):
        """Those of its values and all its gradients."""
        function = self.function
        operands = cases.operands_for(function, self.shape, self.dtype)
        varied = {name: operands[name] for name in function.differentiable if name in operands}

        def both(varied, operands):
            def forward(varied):
                results = paired.call(function, operands | varied)
                return results.get("y", 0.0), results

            y, pull, results = jax.vjp(forward, varied, has_aux=True)
            return results, pull(y)

        with cases.any_blocks(*self.blocks):
            caught = launches_of(both, varied, operands)
            if isinstance(function, Chain):
                # A model's first layer has a kernel of its own, since its input needs no gradient.
                caught += launches_of(both, {"kernel": varied["kernel"]}, operands)
                caught += launches_of(lambda operands: paired.call(function, operands), operands)
        assert caught
        return caught


@dataclasses.dataclass
class LayerCase:
    layer: jc.Layer
    shape: tuple
    dtype: type = jnp.float32

    def gradient(self):
        """Its gradient as a function, and the shapes of that function's arguments."""

        def loss(params, x, state):
            return jnp.square(self.layer.apply(params, state, x, jc.train_mode())[0]).sum()

        x = jax.ShapeDtypeStruct(self.shape, self.dtype)
        params, state = jax.eval_shape(self.layer.init, KEY, x)
        return jax.grad(loss, (0, 1)), params, x, state

    def launches(self):
        caught = launches_of(*self.gradient())
        assert caught
        return caught


def convolution_case(conv, batch=2, prologue=None, measures=False, **options):
    block = Block(prologue or Prologue(), conv, measures)
    return Case(block, (batch, *conv.input_size, conv.inputs), **options)


def chain_case(chain, dtype, blocks):
    conv = chain.first.operation
    return Case(chain, (2, *conv.input_size, conv.inputs), dtype, blocks)


def pool_case(pool, channels, prologue=None, **options):
    block = Block(prologue or Prologue(), pool)
    return Case(block, (2, *pool.window.input_size, channels), **options)


def _square_pool(length, size, stride, reduction):
    return Pool(Window(*((n, n) for n in (length, size, stride, 1, (1, 1)))), reduction)


_RELU = Prologue("batch", activation="relu")
#: One of each kind of kernel, with widths that end in part of a vector.
EACH_KIND = [
    convolution_case(cases.square(7, 3, 3, 21, stride=2), prologue=_RELU, measures=True),
    convolution_case(cases.square(9, 3, 19, 21), blocks=(1, None, True)),
    convolution_case(cases.square(5, 3, 19, 19, groups=19), dtype=jnp.bfloat16),
    convolution_case(cases.square(5, 3, 22, 22, groups=11)),
    convolution_case(cases.square(11, 3, 19, 19, stride=2, groups=19), blocks=(3, None, False)),
    convolution_case(cases.square(1, 1, 21, 32), batch=1),
    convolution_case(cases.square(5, 3, 21, 1)),
    convolution_case(cases.square(5, 1, 38, 18), dtype=jnp.bfloat16),
    pool_case(_square_pool(7, 3, 2, "max"), 21, Prologue(dropout=True)),
    pool_case(_square_pool(5, 2, 2, "mean"), 3, dtype=jnp.float16),
    Case(Block(Prologue("batch", group_size=3, skip=True, activation="silu")), (37, 21)),
    Case(Gate(), (2, 301, 21)),
    LayerCase(jc.parallel(jc.identity(), jc.identity()), (3, 301, 21)),
    Case(Measure(3), (37, 21)),
    Case(LayerNorm("gelu"), (3, 5, 21)),
    LayerCase(jc.upsample(2, "linear"), (2, 3, 5, 21)),
    LayerCase(jc.gru(5), (3, 4, 3)),
    LayerCase(jc.serial(jc.conv(21, 3), jc.max_pool(2)), (2, 7, 9, 3)),
]
EACH_ACTIVATION = [
    Case(Block(Prologue(activation=name)), (2, 3, 21), dtype)
    for name in ACTIVATIONS
    for dtype in DTYPES
]


def random_cases(count):
    """The same ones every time."""
    dtypes, flags = st.sampled_from((jnp.float32, *DTYPES)), st.booleans()
    channels, batches = st.sampled_from((1, 3, 16, 21, 300)), st.sampled_from((1, 2, 5))
    shapes, seeds = st.tuples(batches, st.integers(1, 70), channels), st.integers(0, 99)
    prologues = cases.prologues(tuple(ACTIVATIONS))

    def convolutions(problems, tiled):
        blocks = st.tuples(seeds, st.sampled_from((None, 20_000)), st.just(tiled))
        return st.builds(
            convolution_case, problems, batches, prologues, flags, dtype=dtypes, blocks=blocks
        )

    elementwise = st.builds(Block, cases.prologues(tuple(ACTIVATIONS), skip=True))
    layer_norms = st.builds(
        LayerNorm, st.sampled_from((None, *(name for name in ACTIVATIONS if name != "prelu")))
    )
    upsamplings = st.builds(
        jc.upsample, st.tuples(*[st.integers(1, 4)] * 2), st.sampled_from(("nearest", "linear"))
    )
    images = st.tuples(batches, st.integers(1, 9), st.integers(1, 40), channels)
    recurrent = st.builds(
        lambda make, features, reverse: make(features, reverse=reverse),
        *(st.sampled_from((jc.rnn, jc.lstm, jc.gru)), channels, flags),
    )
    sequences = st.tuples(st.sampled_from((1, 5, 37)), st.integers(1, 5), channels)
    kinds = (
        st.builds(LayerCase, upsamplings, images, dtypes)
        | st.builds(LayerCase, recurrent, sequences, dtypes),
        convolutions(cases.convolutions(), tiled=False),
        st.builds(
            chain_case, cases.chains(tuple(ACTIVATIONS)), dtypes, st.tuples(seeds, st.none(), flags)
        ),
        convolutions(cases.convolutions((2, 3), (1, 2, 3, 3, 5), unit=True), tiled=True),
        st.builds(pool_case, cases.pools(), channels, prologues, dtype=dtypes),
        st.builds(Case, elementwise | layer_norms, shapes, dtypes),
    )
    return [case for kind in kinds for case in _examples(kind, count)]


def _examples(strategy, count):
    found = []

    @settings(max_examples=count + 1, derandomize=True, database=None, phases=[Phase.generate])
    @given(strategy)
    def collect(example):
        found.append(example)

    collect()
    # The first is always the simplest.
    return found[1:]
