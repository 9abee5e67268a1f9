"""Line plots of a sweep. A point is one configuration, over its seeds and folds."""

import math
from typing import Any

from jaxcnn import extras
from jaxcnn.analysis.figures import Figure, draw_by_epoch, draw_by_step, make_panels, plain_text
from jaxcnn.analysis.sweep_axes import (
    INCHES_PER_CHARACTER,
    SettingAxis,
    chosen_score,
    score_scale,
    setting_axes,
)
from jaxcnn.sweeps.configuration import Configuration
from jaxcnn.sweeps.results import Sweep
from jaxcnn.sweeps.space import partition

_NAMED_CONFIGURATIONS = 5
#: Matplotlib has this many distinct colours.
_MOST_LINES = 10
_LEGEND_ROWS = 14
#: How far the lines of one category are spread out, so that their error bars can be told apart.
_SPREAD = 0.3


def sweep_curves(found: Sweep) -> Figure:
    """The monitor by epoch for every trial, with the best configurations named."""
    is_logged = any(trial.steps for trial in found.trials)
    figure, (axes, *by_step) = make_panels(2 if is_logged else 1, (7.5, 4), most_columns=1)
    configurations, named = found.configurations, {}
    labels = {name: found.labels(name) for name in setting_axes(found)}
    for rank, configuration in reversed(list(enumerate(configurations))):
        is_named = rank < _NAMED_CONFIGURATIONS and configuration.scored
        for trial in configuration.trials:
            values = trial.history.get(found.monitor.name, [])
            color = f"C{rank}" if is_named else "0.8"
            draw_by_epoch(axes, values, color=color)
            if is_logged and trial.status != "diverged":
                draw_by_step(by_step[0], trial.steps, "loss", color=color)
        if is_named and configuration.config:
            first = configuration.trials[0]
            text = ", ".join(f"{name}={labels[name][first]}" for name in configuration.config)
            named[plain_text(text)] = axes.lines[-1]
    monitor = found.monitor.name
    axes.set(ylabel=plain_text(monitor), yscale=score_scale(configurations, monitor))
    if named:
        figure.set_figwidth(5.5 + INCHES_PER_CHARACTER * max(map(len, named)))
        style = {"loc": "outside right upper", "fontsize": 8, "frameon": False, "reverse": True}
        figure.legend(named.values(), named.keys(), **style)
    return figure


def scores(
    found: Sweep, x: str | None = None, *, by: str | None = None, score: str | None = None
) -> Figure:
    """A sweep's score against each setting: the mean over seeds and folds, and its deviation.

    There is a line for each value of a second setting. Where more settings vary, it joins the
    best configurations and the others are faint. Hollow points were stopped by halving or
    interrupted, and a cross at the edge is a configuration in which a trial diverged.

    Args:
        found: The result of `sweep` or of `Sweep.open`.
        x: The one setting to draw. By default each that varies has a panel.
        by: The setting that has a line for each value. By default it is the one with the fewest
            values, if those are at most 10.
        score: The entry of the history to draw; by default the monitor.
    """
    settings, score = setting_axes(found, x, by), chosen_score(found, score)
    configurations = found.configurations
    varying = [axis for axis in settings.values() if axis.varies]
    shown = [settings[x]] if x else [axis for axis in varying if axis.name != by]
    shown = shown or [axis for axis in settings.values() if axis.name != by][:1]
    shown = shown or [SettingAxis(found, None)]
    seconds = [settings[by] if by else _second(axis, varying, configurations) for axis in shown]

    widths, heights = zip(*map(_panel_inches, shown, seconds), strict=True)
    figure, panels = make_panels(len(shown), (max(widths), max(heights)), most_columns=3)
    has_faint_points = False
    for axes, axis, second in zip(panels, shown, seconds, strict=True):
        axis.draw(axes, "x")
        axes.set(ylabel=plain_text(score), yscale=score_scale(configurations, score))
        panel = _Panel(axes, axis, second, score, edge=0 if found.monitor.maximize else 1)
        # With other settings drawn at random, neighbours along this one have nothing in common.
        is_alone = all(other in (axis, second) for other in varying)
        panel.draw(configurations, joined=is_alone or _repeats(axis, configurations))
        has_faint_points |= panel.has_faint_points
    _explain(figure, configurations, has_faint_points)
    return figure


class _Panel:
    """The score against one setting, with a line for each value of the `second`, if there is one.

    Crosses lie on the lower `edge`, 0, or the upper, 1.
    """

    def __init__(
        self, axes: Any, axis: SettingAxis, second: SettingAxis | None, score: str, edge: int
    ) -> None:
        self.axes, self.axis, self.second, self.score, self.edge = axes, axis, second, score, edge
        self.has_faint_points = False

    def draw(self, configurations: list[Configuration], *, joined: bool) -> None:
        """`configurations` come best first."""
        lines = {
            self._line(alike[0]): self._draw_line(alike, joined)
            for alike in partition(configurations, self._line)
        }
        if self.second:
            self.axes.legend(
                [lines[index] for index in sorted(lines)],
                map(plain_text, self.second.labels),
                title=plain_text(self.second.name),
                ncols=math.ceil(len(lines) / _LEGEND_ROWS),
                loc="upper left",
                bbox_to_anchor=(1, 1),
                fontsize=8,
                frameon=False,
            )

    def _draw_line(self, configurations: list[Configuration], joined: bool) -> Any:
        color = self._color(configurations[0])
        scored = [c for c in configurations if math.isfinite(c.mean(self.score))]
        places = partition(scored, self.axis.index) if joined else [[c] for c in scored]
        best = sorted((alike[0] for alike in places), key=self.axis.index)
        line = self.axes.errorbar(
            *self._points(best),
            yerr=[c.std(self.score) for c in best],
            color=color,
            linestyle="-" if joined else "none",
            marker="o",
            markersize=5,
            capsize=3,
            linewidth=1.2,
        )
        style = {"s": 25, "edgecolors": color, "zorder": 3}
        cut_short = [c for c in best if c.is_cut_short]
        self.axes.scatter(*self._points(cut_short), facecolors="white", **style)
        if rest := [c for alike in places for c in alike[1:]]:
            faces = ["none" if c.is_cut_short else color for c in rest]
            self.axes.scatter(*self._points(rest), facecolors=faces, alpha=0.25, **style)
            self.has_faint_points = True
        if failed := [self._position(c) for c in configurations if c.failed]:
            along_edge = {"transform": self.axes.get_xaxis_transform(), "clip_on": False}
            self.axes.plot(failed, [self.edge] * len(failed), "x", color=color, **along_edge)
        return line

    def _points(self, configurations: list[Configuration]) -> tuple[list[float], list[float]]:
        return [*map(self._position, configurations)], [c.mean(self.score) for c in configurations]

    def _position(self, configuration: Configuration) -> float:
        position = self.axis.position(configuration)
        if self.axis.is_numeric or not (self.second and self.second.varies):
            return position
        return position + _SPREAD * (self._share(configuration) - 0.5)

    def _color(self, configuration: Configuration) -> Any:
        if self.second and len(self.second.labels) > _MOST_LINES:
            viridis = extras.require("matplotlib", "plot").colormaps["viridis"]
            return viridis(self._share(configuration))
        return f"C{self._line(configuration)}"

    def _line(self, configuration: Configuration) -> int:
        return self.second.index(configuration) if self.second else 0

    def _share(self, configuration: Configuration) -> float:
        """From 0 for the first line to 1 for the last."""
        assert self.second is not None
        return self._line(configuration) / (len(self.second.labels) - 1)


def _second(
    axis: SettingAxis, varying: list[SettingAxis], configurations: list[Configuration]
) -> SettingAxis | None:
    """The setting that makes the fewest lines, if any makes few enough."""
    candidates = [
        other
        for other in varying
        if other is not axis
        and len(other.labels) <= _MOST_LINES
        and _repeats(other, configurations)
    ]
    return min(candidates, key=lambda other: len(other.labels), default=None)


def _repeats(axis: SettingAxis, configurations: list[Configuration]) -> bool:
    """Whether configurations share the setting's values, as in a grid."""
    return len(axis.labels) < len(configurations)


def _panel_inches(axis: SettingAxis, second: SettingAxis | None) -> tuple[float, float]:
    width, height = 3.8, 3.2
    if not axis.is_numeric:
        width = max(width, min(7, 0.25 * len(axis.labels)))
        height += 0.7 * axis.label_inches
    if second:
        columns = math.ceil(len(second.labels) / _LEGEND_ROWS)
        width += max(columns * (0.6 + second.label_inches), INCHES_PER_CHARACTER * len(second.name))
    return width, height


def _explain(figure: Figure, configurations: list[Configuration], has_faint_points: bool) -> None:
    """A caption for the marks that are in use."""
    notes = []
    if any(len(c.scored) > 1 for c in configurations):
        repeats = {
            "seeds": max(c.seeds for c in configurations),
            "folds": max(c.folds for c in configurations),
        }
        over = " and ".join(name for name, count in repeats.items() if count > 1)
        notes.append(f"bars: ± one standard deviation over {over}")
    if has_faint_points:
        notes.append("faint: not the best of the other settings")
    if any(c.is_cut_short for c in configurations):
        notes.append("hollow: stopped by halving or interrupted")
    if any(c.failed for c in configurations):
        notes.append("×: a trial diverged")
    if notes:
        is_narrow = figure.get_figwidth() < INCHES_PER_CHARACTER * sum(map(len, notes))
        figure.supxlabel(("\n" if is_narrow else ";   ").join(notes), fontsize=8, color="0.3")
