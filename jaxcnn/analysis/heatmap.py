"""A sweep's score over two of its settings."""

import itertools
import math
from typing import Any

import numpy as np

from jaxcnn.analysis.figures import Figure, make_panels, plain_text
from jaxcnn.analysis.sweep_axes import SettingAxis, chosen_score, score_scale, setting_axes
from jaxcnn.sweeps.configuration import Configuration
from jaxcnn.sweeps.results import Sweep
from jaxcnn.sweeps.space import partition

#: Along one side. With more, cells shrink and hold no numbers.
_MOST_CELLS_WITH_TEXT = 12
#: A grid with a smaller share of its cells filled is drawn as points.
_LEAST_FILLED = 0.25
#: A loss of this many times the median gets the last colour, to leave the range to the others.
_BLOWN_UP = 10


def heatmap(
    found: Sweep, x: str | None = None, y: str | None = None, *, score: str | None = None
) -> Figure:
    """A sweep's score for two settings: the mean over seeds and folds, and its deviation.

    Where more settings vary, a cell shows its best configuration. The best of all is framed, and
    those that halving or an interruption stopped are hatched. The draws of a random search fill no
    grid, so they are drawn as points.

    Args:
        found: The result of `sweep` or of `Sweep.open`.
        x: The setting along the bottom; by default the first that varies.
        y: The setting up the side; by default the next.
        score: The entry of the history to draw; by default the monitor.
    """
    settings, score = setting_axes(found, x, y), chosen_score(found, score)
    others = [name for name, axis in settings.items() if axis.varies and name not in (x, y)]
    if len(others) < (x, y).count(None):
        raise ValueError(
            f"A heat map needs two settings that vary, besides seed and fold, but the settings are "
            f"{list(settings)}. For one, use jc.plot.scores."
        )
    columns, rows = (settings[name or others.pop(0)] for name in (x, y))
    by_cell = partition(found.configurations, lambda c: (columns.index(c), rows.index(c)))
    cells = [alike[0] for alike in by_cell]
    is_grid = len(cells) >= _LEAST_FILLED * len(columns.labels) * len(rows.labels)

    width, height = (min(len(axis.labels), _MOST_CELLS_WITH_TEXT) for axis in (columns, rows))
    width, height = (max(3, width), max(4, height)) if is_grid else (5, 6)
    size = 1.8 + rows.label_inches + 0.85 * width, 0.8 + 0.7 * columns.label_inches + 0.55 * height
    figure, (axes,) = make_panels(1, size)
    draw = _draw_cells if is_grid else _draw_points
    colors, is_clipped = _color_range(cells, score)
    drawn = draw(axes, cells, columns, rows, score, colors)
    figure.colorbar(drawn, label=plain_text(score), extend="max" if is_clipped else "neither")
    notes = [f"the best over {', '.join(others)}"] if len(cells) < len(found.configurations) else []
    if any(cell.is_cut_short for cell in cells):
        notes.append(f"{'hatched' if is_grid else 'small'}: stopped by halving or interrupted")
    if any(cell.failed for cell in cells):
        notes.append("×: a trial diverged")
    if notes:
        figure.supxlabel(plain_text("\n".join(notes)), fontsize=8, color="0.3")
    return figure


def _color_range(cells: list[Configuration], score: str) -> tuple[dict[str, Any], bool]:
    """Matplotlib's options for it, and whether it leaves out losses that have blown up."""
    if score_scale(cells, score) == "linear":
        return {}, False
    means = np.array([cell.mean(score) for cell in cells])
    usual = means <= _BLOWN_UP * np.nanmedian(means)
    scale = score_scale(list(itertools.compress(cells, usual)), score)
    top = float(means[usual].max())
    return {"norm": scale, "vmax": top}, top < float(np.nanmax(means))


def _draw_cells(
    axes: Any,
    cells: list[Configuration],
    columns: SettingAxis,
    rows: SettingAxis,
    score: str,
    colors: dict[str, Any],
) -> Any:
    """`cells` come best first. It gives what the colour bar describes."""
    means = np.full((len(rows.labels), len(columns.labels)), np.nan)
    for cell in cells:
        means[rows.index(cell), columns.index(cell)] = cell.mean(score)
    image = axes.imshow(means, origin="lower", aspect="auto", **colors)
    for cell in cells:
        column, row, mean = columns.index(cell), rows.index(cell), cell.mean(score)
        corners = column + np.array([-0.5, 0.5, 0.5, -0.5]), row + np.array([-0.5, -0.5, 0.5, 0.5])
        if cell.is_cut_short:
            axes.fill(*corners, fill=False, hatch="//", color="0.6", alpha=0.6, linewidth=0)
        if cell is cells[0] and cell.scored:
            axes.fill(*corners, fill=False, color="red", linewidth=2, clip_on=False, zorder=3)
        text = _cell_text(cell, score) if max(means.shape) <= _MOST_CELLS_WITH_TEXT else ""
        if cell.failed:
            text = f"{text} ×".strip()
        if text:
            color = "white" if math.isfinite(mean) and image.norm(mean) < 0.6 else "black"
            axes.text(column, row, text, ha="center", va="center", color=color, size=8)
    columns.draw_evenly(axes, "x")
    rows.draw_evenly(axes, "y")
    return image


def _draw_points(
    axes: Any,
    cells: list[Configuration],
    columns: SettingAxis,
    rows: SettingAxis,
    score: str,
    colors: dict[str, Any],
) -> Any:
    def places(chosen: list[Configuration]) -> tuple[list[float], list[float]]:
        return [*map(columns.position, chosen)], [*map(rows.position, chosen)]

    columns.draw(axes, "x")
    rows.draw(axes, "y")
    points = axes.scatter(
        *places(cells),
        s=[20 if cell.is_cut_short else 80 for cell in cells],
        c=[cell.mean(score) for cell in cells],
        **colors,
    )
    axes.scatter(*places([cell for cell in cells if cell.failed]), marker="x", color="black")
    if cells[0].scored:
        axes.scatter(*places(cells[:1]), s=200, facecolors="none", edgecolors="red")
    return points


def _cell_text(cell: Configuration, score: str) -> str:
    mean, std = cell.mean(score), cell.std(score)
    if math.isnan(mean):
        return ""
    return f"{mean:#.3g}" if math.isnan(std) else f"{mean:#.3g}\n± {std:#.2g}"
