"""Which algorithm a CPU uses, from static shapes alone, so a program always rounds the same way."""

import math

from jaxcnn.kernels.conv import depthwise, patches, winograd, xla
from jaxcnn.kernels.conv.problem import Algorithm, Convolution, Direction


def choose(direction: Direction, conv: Convolution, batch: int, *, vmapped: bool) -> Algorithm:
    """The algorithm for the output or the kernel gradient of a plain or depthwise convolution."""
    if conv.groups > 1:
        family = depthwise
    elif not vmapped and winograd_applies(conv) and _winograd_pays(conv, batch):
        family = winograd
    elif direction is Direction.OUTPUT and not vmapped and conv.window.taps > 1:
        family = xla
    else:
        family = patches
    return family.output if direction is Direction.OUTPUT else family.kernel_grad


def winograd_applies(conv: Convolution) -> bool:
    window = conv.window
    if window.rank == 1 or window.is_strided or max(window.dilation) > 1 or window.taps == 1:
        return False
    if any(size >= winograd.most_points(size, window.rank) for size in window.size):
        return False
    # One-sided padding may be meant as causal, and Winograd's rounding would leak across it.
    sides = zip(window.size, window.padding, strict=True)
    return not any(size > 1 and sorted(pair) == [0, size - 1] for size, pair in sides)


def _winograd_pays(conv: Convolution, batch: int) -> bool:
    tiles = winograd.tiling(conv.window)
    count = batch * math.prod(tiles.output_size)
    pairs = conv.inputs * conv.outputs
    cost = tiles.taps * (count * (pairs + 32 * (conv.inputs + conv.outputs)) + 64 * pairs)
    return cost < batch * conv.multiplications
