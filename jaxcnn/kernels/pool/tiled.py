"""Pooling over small windows that lie side by side. Each input belongs to one output."""

import math

import numpy as np

from jaxcnn.kernels.compiler import Index, routine, vector, where
from jaxcnn.kernels.stream.images import Image, Ints, Sizes, sweep
from jaxcnn.kernels.stream.prologue import Formula, Prologue, Settings


def _taps(image: Image, size: Ints) -> list:
    """Each tap's offset from its window's first."""
    return [
        sum(place * step for place, step in zip(tap, image.steps, strict=True) if place)
        for tap in np.ndindex(*size)
    ]


@routine
def pool(
    y: Image,
    winners: Image | None,
    x: Image,
    settings: Settings,
    extent: Sizes,
    width: Index,
    *,
    prologue: Prologue,
    is_maximum: bool,
    size: Ints,
    ragged: bool,
) -> None:
    """`extent` counts outputs."""
    taps = _taps(x, size)
    for (to, winner, window), channel, mask in sweep(
        (y, winners, x.every(size)), extent, width, ragged
    ):
        formula = Formula(prologue, settings, channel, mask)
        result, *others = (formula.forward(window + tap) for tap in taps)
        if not is_maximum:
            to.store(sum(others, result) * (1 / len(taps)), mask)
            continue
        label = vector(0)
        for number, value in enumerate(others, start=1):
            wins = (value > result) | value.is_nan()
            result, label = where(wins, value, result), where(wins, number, label)
        to.store(result, mask)
        if winner is not None:
            winner.store(label, mask)


@routine
def gradient(
    d_x: Image,
    d_y: Image,
    winners: Image | None,
    extent: Sizes,
    width: Index,
    *,
    size: Ints,
    ragged: bool,
) -> None:
    taps = _taps(d_x, size)
    for (window, given, winner), _, mask in sweep(
        (d_x.every(size), d_y, winners), extent, width, ragged
    ):
        g = given.load(mask)
        if winner is None:
            shares = [g * (1 / math.prod(size))] * len(taps)
        else:
            label = winner.load(mask)
            shares = [where(label.equals(number), g, 0) for number in range(len(taps))]
        for tap, share in zip(taps, shares, strict=True):
            (window + tap).store(share, mask)
