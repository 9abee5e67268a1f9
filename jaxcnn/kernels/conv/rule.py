"""Which algorithm a CPU uses, from static shapes alone, so a program always rounds the same way.

Costs are in multiplications. The constants were fitted on random layers with
`python -m benchmarks.conv_rule --candidates`; the fit is flat around them.
"""

import math

from jaxcnn.kernels.conv import depthwise, patches, winograd, xla
from jaxcnn.kernels.conv.problem import Algorithm, Convolution, Direction
from jaxcnn.kernels.window import Window

_PER_VALUE_COPIED = 24
_PER_WEIGHT_TRANSFORMED = 48
# With no more channels than this, XLA leaves its fast library and vectors go part empty.
_NARROW = 16


def columns_to_fold(conv: Convolution, batch: int) -> int:
    """How many output columns to compute as one position; 1 for no folding."""
    window = conv.window
    if conv.groups > 1 or conv.inputs > _NARROW or window.size[-1] == 1 or _may_be_causal(window):
        return 1
    if _winograd_wins(conv, batch, copied_channels=conv.inputs):
        return 1
    return min(4, -(-2 * _NARROW // conv.outputs), window.output_size[-1])


def choose(direction: Direction, conv: Convolution, batch: int, vmapped: bool) -> Algorithm | None:
    """The algorithm for a plain or depthwise convolution, or `None` to solve its mirror image."""
    window = conv.window
    if conv.groups > 1:
        return {Direction.OUTPUT: depthwise.output, Direction.KERNEL: depthwise.kernel_grad}.get(
            direction
        )

    fewer = min(conv.inputs, conv.outputs)
    if direction is Direction.KERNEL:
        if _winograd_wins(conv, batch, copied_channels=fewer):
            return winograd.kernel_grad
        # The mirror image takes its patches from the output.
        narrows = not window.is_strided and window.taps > 1 and fewer < conv.inputs
        return None if narrows else patches.kernel_grad

    # XLA's forward pass copies nothing, but is fast only here.
    roomy = all(n > 2 * span for n, span in zip(window.input_size, window.span, strict=True))
    wide = max(conv.inputs, conv.outputs) > _NARROW
    use_xla = window.rank <= 2 and window.taps > 1 and wide and roomy and not vmapped
    if direction is Direction.OUTPUT:
        if _winograd_wins(conv, batch, copied_channels=0 if use_xla else conv.inputs):
            return winograd.output
        return xla.output if use_xla else patches.output

    widens = conv.outputs > (4 if use_xla else 1) * conv.inputs
    scatter = window.is_strided or (widens and not _winograd_wins(conv, batch, fewer))
    return patches.input_grad if scatter else None


def winograd_applies(conv: Convolution) -> bool:
    window = conv.window
    if window.is_strided or max(window.dilation) > 1 or window.taps == 1 or _may_be_causal(window):
        return False
    return all(size < winograd.most_points(size, window.rank) for size in window.size)


def _winograd_wins(conv: Convolution, batch: int, copied_channels: int) -> bool:
    """Against the direct method, which copies `copied_channels` for each tap."""
    if not winograd_applies(conv) or 2 * min(conv.inputs, conv.outputs) < _NARROW:
        return False
    window, tiles, pairs = conv.window, winograd.tiling(conv.window), conv.inputs * conv.outputs
    per_tile = pairs + _PER_VALUE_COPIED * (conv.inputs + conv.outputs)
    per_point = batch * math.prod(tiles.output_size) * per_tile + _PER_WEIGHT_TRANSFORMED * pairs
    per_tap = batch * math.prod(window.output_size) * (pairs + _PER_VALUE_COPIED * copied_channels)
    return tiles.taps * per_point < window.taps * per_tap


def _may_be_causal(window: Window) -> bool:
    """Tiles and bands touch later values, if only to cancel them, which a causal layer must not."""
    sides = zip(window.span, window.padding, strict=True)
    return window.rank == 1 or any(k > 1 and sorted(pair) == [0, k - 1] for k, pair in sides)
