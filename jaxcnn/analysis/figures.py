"""What every plot is made of."""

import math
from typing import Any

from jaxcnn import extras

Figure = Any

_SPIKE = 20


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


def draw_by_step(axes: Any, steps: dict[str, list[Any]], name: str, **style: Any) -> None:
    numbers, values = steps.get("step", []), steps.get(name, [])
    axes.plot(numbers, values, linewidth=1, marker="." if len(numbers) == 1 else None, **style)
    axes.set(xlabel="step", ylabel=name)
    axes.xaxis.get_major_locator().set_params(integer=True)
    # One spike would flatten all the rest.
    finite = sorted(value for value in values if math.isfinite(value))
    if finite and finite[0] > 0 and finite[-1] > _SPIKE * finite[len(finite) // 2]:
        axes.set_yscale("log")


def plain_text(name: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return str(name).replace("$", r"\$")
