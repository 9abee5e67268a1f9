"""What every plot is made of."""

import math
from typing import Any

from jaxcnn import extras

Figure = Any


def make_panels(
    count: int, size: tuple[float, ...], most_columns: int = 4
) -> tuple[Figure, list[Any]]:
    columns = max(1, min(count, most_columns))
    rows = max(1, math.ceil(count / columns))
    matplotlib = extras.require("matplotlib.figure", "plot")
    figure = matplotlib.Figure((columns * size[0], rows * size[1]), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, 1 + index) for index in range(count)]


def draw_by_epoch(axes: Any, values: list[float], **style: Any) -> None:
    axes.plot(range(1, len(values) + 1), values, marker=".", **style)
    axes.set_xlabel("epoch")
    axes.xaxis.get_major_locator().set_params(integer=True)


def plain_text(name: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return str(name).replace("$", r"\$")
