"""A kernel's memory, code and rounding error stay small, however large the layer."""

import math
from unittest import mock

import jax
import numpy as np
import pytest

import jaxcnn as jc
from jaxcnn.kernels.block import Block
from jaxcnn.kernels.compiler import runtime
from jaxcnn.kernels.conv import rule
from jaxcnn.kernels.conv.stencil import Stencil
from jaxcnn.kernels.layer_norm import LayerNorm
from jaxcnn.kernels.pool import Pool
from jaxcnn.kernels.stream.prologue import Prologue
from jaxcnn.kernels.window import Window
from tests.helpers import normal
from tests.kernels import launches
from tests.kernels.cases import any_blocks, check, needs_kernels, square

pytestmark = needs_kernels

HUGE = {
    "1-D taps": (jc.conv(64, (2048,)), (2, 2**20, 64)),
    "2-D taps": (jc.conv(32, 9), (1, 1024, 1024, 32)),
    "2-D taps as large as the image": (jc.conv(8, 255), (1, 256, 256, 8)),
    "3-D taps": (jc.conv(32, (11, 11, 11)), (1, 128, 128, 128, 32)),
    "3-D tiles": (jc.conv(256, (3, 3, 3)), (2, 96, 96, 96, 256)),
    "depthwise taps": (jc.depthwise_conv(51), (2, 512, 512, 1000)),
    "image": (jc.conv(16, 3), (1, 40_000, 40_000, 3)),
    "batch": (jc.conv(16, 3), (2**24, 2, 2, 16)),
    "1-D dilation": (jc.conv(32, (3,), dilation=2**18), (1, 2**20, 32)),
    "2-D dilation": (jc.conv(32, 3, dilation=499, stride=2), (1, 1024, 1024, 32)),
    "3-D dilation": (jc.conv(16, (3, 3, 3), dilation=61), (1, 128, 128, 128, 16)),
    "1-D stride": (jc.conv(64, (4096,), stride=1024), (2, 2**20, 1)),
    "2-D stride": (jc.conv(768, 64, stride=64), (2, 1024, 1024, 3)),
    "3-D stride": (jc.conv(96, (16, 16, 16), stride=16), (1, 64, 64, 64, 3)),
    "stride beyond the image": (jc.conv(4, 1, stride=3000), (2, 8, 8, 4)),
    "transposed stride": (jc.conv_transpose(21, 64, stride=32), (1, 16, 16, 21)),
    "channels": (jc.conv(8192, 3), (2, 7, 7, 8192)),
    "pointwise channels": (jc.conv(8, 1), (1, 2, 2, 2**21)),
    "groups": (jc.conv(2**14, 3, groups=2**13), (2, 16, 16, 2**13)),
    "1-D pool": (jc.max_pool((2**18,), stride=999), (2, 2**20, 8)),
    "2-D pool": (jc.avg_pool(999, stride=1), (1, 1024, 1024, 32)),
    "3-D pool": (jc.max_pool((99, 99, 99)), (1, 200, 200, 200, 3000)),
    "upsample": (jc.upsample(64, "linear"), (1, 256, 256, 8)),
    "upsampled sequence": (jc.upsample((4,), "linear"), (1, 2**20, 8)),
    "lstm": (jc.lstm(2**14), (64, 9999, 8)),
    "layer norm": (jc.layer_norm(), (64, 2**22)),
    "group norm": (jc.group_norm(2), (2, 16, 2**20)),
}


def bytes_in(arrays):
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


@pytest.mark.parametrize("name", HUGE)
def test_memory_and_code_are_bounded(name):
    layer, shape = HUGE[name]
    model = jc.serial(jc.batch_norm(), layer, jc.batch_norm())
    for one in launches.LayerCase(model, shape).launches():
        *results, shared = one.launch.results
        assert 4 * one.scratch_values <= runtime.SCRATCH_BYTES
        assert bytes_in([shared]) <= 2**22 + 2 * bytes_in([*one.operands.values(), *results])
        assert len(one.launch.sizes) < 5000
        assert sum(m.text.count("\n") for m in launches.modules_of([one]).values()) < 20_000


@pytest.mark.parametrize("name", ["1-D taps", "2-D taps", "3-D taps"])
def test_xla_plans_little_more_than_the_output_and_its_gradient(name):
    layer, shape = HUGE[name]
    gradient, *arguments = launches.LayerCase(layer, shape).gradient()
    planned = jax.jit(gradient).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert planned < 2.5 * 4 * math.prod(shape)


def rectified(*shape):
    """Values as a ReLU leaves them. Their errors cancel less than those around zero."""
    return np.maximum(normal(*shape), 0)


TILED = [
    pytest.param(conv, tile, id=f"{conv.window.size} in {tile[1:]}")
    for conv in (
        *(square(8, size, 1024 // size, 16) for size in (2, 3, 4, 5, 7)),
        *(square(4, size, 512 // size**2, 16, rank=3) for size in (2, 3, 5)),
    )
    for tile in rule.tiles_for(Stencil.of(conv, 2))
]


@pytest.mark.parametrize(("conv", "tile"), TILED)
def test_every_tile_rounds_little(conv, tile):
    shape = 2, *conv.input_size, conv.inputs
    with mock.patch.object(rule, "tiles_for", lambda _: [tile]), any_blocks(0, tiled=True):
        assert rule.for_gather(Stencil.of(conv, 2)).tile == tile
        check(Block(Prologue(), conv), shape, x=rectified(*shape))


LONG_SUMS = {
    "channels": (Block(Prologue(), square(4, 3, 8192, 16)), (2, 4, 4, 8192)),
    "taps": (Block(Prologue(), square(40, 2047, 16, 4, rank=1)), (1, 40, 16)),
    "pixels": (Block(Prologue(), square(512, 3, 1, 2), measures=True), (4, 512, 512, 1)),
    "batch norm": (Block(Prologue("batch")), (2**20, 2)),
    "layer norm": (LayerNorm(), (2, 2**20)),
    "mean pool": (
        Block(Prologue(), Pool(Window(*((n, n) for n in (512, 512, 512, 1, (0, 0)))), "mean")),
        (1, 512, 512, 2),
    ),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_round_little(name):
    function, shape = LONG_SUMS[name]
    # As in an image, most values are the same, so that their rounding errors add up.
    x = np.where(normal(*shape) > 1, rectified(*shape), np.float32(0.7))
    moments = {"mean": x.mean(0, np.float64), "var": x.var(0, np.float64)}
    given = {n: np.float32(row) for n, row in moments.items()} if name == "batch norm" else {}
    check(function, shape, x=x, **given)
