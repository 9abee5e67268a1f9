"""Which algorithm a CPU uses, from static shapes alone, so a program always rounds the same way.

Costs are in multiplications. The constants were fitted on random layers with
`python -m benchmarks.conv_rule --candidates`; the fit is flat around them.
"""

import math

from jaxcnn.kernels.conv import depthwise, patches, winograd, xla
from jaxcnn.kernels.conv.problem import Algorithm, Convolution, Direction

_PER_VALUE_COPIED = 24
_PER_WEIGHT_TRANSFORMED = 48


def choose(direction: Direction, conv: Convolution, batch: int, vmapped: bool) -> Algorithm | None:
    """The algorithm for a plain or depthwise convolution, or `None` to solve its mirror image."""
    window, forward = conv.window, direction is Direction.OUTPUT
    if conv.groups > 1:
        return {Direction.OUTPUT: depthwise.output, Direction.KERNEL: depthwise.kernel_grad}.get(
            direction
        )

    # XLA's forward pass copies nothing, but is slow under `vmap` and where most windows overhang.
    roomy = all(n > 2 * span for n, span in zip(window.input_size, window.span, strict=True))
    xla_suits = roomy and not vmapped
    direct = batch * conv.multiplications
    if direction is Direction.KERNEL or not xla_suits:
        channels = conv.inputs if forward else min(conv.inputs, conv.outputs)
        direct += _PER_VALUE_COPIED * batch * math.prod(window.output_size) * window.taps * channels
    use_winograd = winograd_applies(conv) and _winograd_cost(conv, batch) < direct

    if forward:
        return winograd.output if use_winograd else xla.output if xla_suits else patches.output
    if direction is Direction.KERNEL:
        if use_winograd:
            return winograd.kernel_grad
        # The mirror image takes its patches from the output.
        narrows = not window.is_strided and window.taps > 1 and conv.outputs < conv.inputs
        return None if narrows else patches.kernel_grad
    widens = conv.outputs > 4 * conv.inputs or (not xla_suits and conv.outputs > conv.inputs)
    return patches.input_grad if window.is_strided or (widens and not use_winograd) else None


def winograd_applies(conv: Convolution) -> bool:
    window = conv.window
    if window.rank == 1 or window.is_strided or max(window.dilation) > 1 or window.taps == 1:
        return False
    if any(size >= winograd.most_points(size, window.rank) for size in window.size):
        return False
    # One-sided padding may be meant as causal, and Winograd's rounding would leak across it.
    sides = zip(window.size, window.padding, strict=True)
    return not any(size > 1 and sorted(pair) == [0, size - 1] for size, pair in sides)


def _winograd_cost(conv: Convolution, batch: int) -> int:
    tiles, pairs = winograd.tiling(conv.window), conv.inputs * conv.outputs
    per_tile = pairs + _PER_VALUE_COPIED * (conv.inputs + conv.outputs)
    count = batch * math.prod(tiles.output_size)
    return tiles.taps * (count * per_tile + _PER_WEIGHT_TRANSFORMED * pairs)
