"""Convolution on a CPU: the tasks of its output or input gradient, and of its kernel's gradient."""

import math
from dataclasses import replace
from types import ModuleType

import jax
from jax import Array

from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Pointer,
    Variable,
    grid,
    lanes,
    launch,
    loop,
    routine,
    target,
    tasks,
    unravel,
    vector,
    vectors_in,
    when,
)
from jaxcnn.kernels.conv import depthwise, direct, narrow, rule, winograd
from jaxcnn.kernels.conv.problem import Convolution, Direction
from jaxcnn.kernels.conv.stencil import Blocks, Patches, Stencil
from jaxcnn.kernels.conv.weights import for_input_gradient, weights_of
from jaxcnn.kernels.pool import PoolGradient
from jaxcnn.kernels.stream.images import Image, Sizes, copy, fill, is_ragged, pitch_for
from jaxcnn.kernels.stream.partials import Partials
from jaxcnn.kernels.stream.sinks import Output, Sink
from jaxcnn.kernels.stream.source import Source


def solve(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    """Compute `direction` from its operands."""
    stencil = Stencil.of(conv, len(a), backward=direction is Direction.INPUT)
    result = jax.ShapeDtypeStruct(conv.result_shape(direction, len(a)), a.dtype)

    def source(buffers: Buffers) -> Source:
        return Source(buffers, "x", stencil.source_size, a.shape[-1])

    def gathering(buffers: Buffers) -> None:
        output = Output(buffers, stencil.target_size, result.shape[-1])
        gather(stencil, source(buffers), buffers["kernel"], output)

    def correlating(buffers: Buffers) -> None:
        gradient = Source(buffers, "d_y", stencil.target_size, conv.outputs)
        correlate(stencil, source(buffers), gradient, buffers)

    if direction is Direction.KERNEL:
        return launch("conv", correlating, {"x": a, "d_y": b}, {"d_kernel": result})["d_kernel"]
    kernel = for_input_gradient(b, stencil) if direction is Direction.INPUT else b
    return launch("conv", gathering, {"x": a, "kernel": kernel}, {"y": result})["y"]


def gather(stencil: Stencil, source: Source, weights: Pointer, sink: Sink) -> None:
    """Compute the stencil's targets. A task is one patch."""
    if _can_pair(stencil, source) and stencil.sources % 2 == 0 and not stencil.is_narrow:
        stencil = replace(stencil, in_pairs=True)
    blocks = rule.for_gather(stencil)
    algorithm = narrow if stencil.is_narrow else _algorithm(stencil, blocks)
    method = algorithm.Gather(stencil, blocks, source, weights)
    patches = Patches(stencil, blocks)
    sink.begin(patches.phases * patches.boxes, blocks.box)
    for task in tasks(patches.columns * patches.boxes, stencil.multiplications):
        column, number = patches.in_order(task)
        patch = patches.locate(column, number)
        for image in sink.images:
            start, chances = patch.box.within(image).data, method.chances * method.staging.count
            method.lookahead.aim_at_box(
                image, start, blocks.box, stencil.phases, blocks.targets, chances
            )
        method.compute(patch)
        part = column % patches.phases * patches.boxes + number
        sink.write(method.sums, patch.box, part, is_ragged(stencil.targets, blocks.targets))
    sink.finish()


def correlate(
    stencil: Stencil, source: Source, gradient: Source | PoolGradient, buffers: Buffers
) -> None:
    """Write `d_kernel`, and `d_bias` if there is such a buffer.

    A task sums one block of the weights over a share of the boxes.
    """
    if _can_pair(stencil, source) and max(stencil.most_taps) == 1:
        stencil = replace(stencil, in_pairs=True)
    blocks = rule.for_correlate(stencil)
    method = _algorithm(stencil, blocks).Correlate(stencil, blocks, source)
    patches, splits = Patches(stencil, blocks), blocks.splits
    staged = Image.in_scratch(blocks.box, pitch_for(blocks.targets), spare_pixels=1)
    ragged = is_ragged(stencil.targets, blocks.targets)
    weights = math.prod(axis.size for axis in stencil.axes) * stencil.sources * gradient.channels
    kernels = Partials(splits, 1, weights) if splits > 1 else None
    biases = (
        Partials(splits * patches.phases, 1, gradient.channels) if "d_bias" in buffers else None
    )

    def result_of(split: Index) -> Pointer:
        return kernels.rows(split, 0)[0] if kernels else buffers["d_kernel"]

    if any(sum(axis.taps) < axis.size for axis in stencil.axes):
        # Some taps meet no pixel at all.
        for split in tasks(splits):
            fill(Image(result_of(split), (0,) * 4), (1,) * 4, weights, ragged=True)

    counts = splits, patches.columns, method.staging.count
    for task in tasks(math.prod(counts), stencil.multiplications):
        split, column, block = unravel(task, counts)
        first, stop = split * patches.boxes // splits, (split + 1) * patches.boxes // splits
        start = patches.locate(column, first)
        terms, width = method.staging.terms(start, block), start.box.width
        for number in loop(stop, start=first):
            patch = patches.locate(column, number)
            gradient.stage(staged, patch.box._replace(extent=method.extent(patch)), ragged)
            if biases:
                with when(block.equals(0)):
                    part = split * patches.phases + column % patches.phases
                    (row,) = biases.rows(part, patch.box.channel)
                    _add_pixels(row, staged, patch.box.extent, width, number - first, ragged=ragged)
            method.staging.look_ahead(method.lookahead, patch, terms, 1, method.chances)
            if isinstance(gradient, Source):
                here = patch.box.within(gradient.image)
                following = here.data + blocks.advance(stencil, here), blocks.box, stencil.phases
                method.lookahead.aim_at_box(
                    gradient.image, *following, blocks.targets, method.chances
                )
            method.add(patch, terms, staged, task % math.prod(counts[1:]), number - first)
        result = weights_of(result_of(split), stencil, start, terms)
        copy(result, method.result(start, terms), terms.extent, width, ragged=ragged)
    if kernels:
        kernels.add_up_into(buffers["d_kernel"])
    if biases:
        biases.add_up_into(buffers["d_bias"])


def _algorithm(stencil: Stencil, blocks: Blocks) -> ModuleType:
    if blocks.tile:
        return winograd
    return depthwise if depthwise.run_for(stencil, blocks) else direct


def _can_pair(stencil: Stencil, source: Source) -> bool:
    is_dense = not stencil.channelwise and stencil.sources >= lanes()
    return is_dense and source.image.data.dtype == "bfloat16" and bool(target().pair_product)


@routine
def _add_pixels(
    totals: Pointer, image: Image, extent: Sizes, width: Index, adds: Index, *, ragged: bool
) -> None:
    for channel, mask in vectors_in(width, ragged):
        total = Variable(vector(0))
        for position in grid(extent):
            total.value += (image.at(position) + channel).load()
        with when(adds > 0):
            total.value += (totals + channel).load(mask)
        (totals + channel).store(total.value, mask)
