"""The axes of a sweep's plots: one for each setting, and one for the score."""

import itertools
import math
from typing import Any

from jaxcnn.analysis.figures import plain_text
from jaxcnn.sweeps.configuration import Configuration
from jaxcnn.sweeps.results import Sweep
from jaxcnn.sweeps.space import REPEATS, setting_names
from jaxcnn.sweeps.tabulating import score_names

INCHES_PER_CHARACTER = 0.075

_MOST_NUMBER_TICKS, _MOST_LABEL_TICKS = 7, 30
#: Values whose greatest is this many times their least get a logarithmic axis.
_LOG_RATIO, _LOG_RATIO_OF_SCORES = 20, 100
#: As shares of the axis: closer values have no tick each, and much closer ones look like one.
_GAP_FOR_TICKS, _GAP_TO_TELL_APART = 0.12, 0.02
_CHARACTERS_SIDE_BY_SIDE = 28
_ABSENT = "(not set)"


class SettingAxis:
    """Numbers lie at their values. Anything else is evenly spaced, with its numbers first.

    Attributes:
        labels: The distinct values as text, in the axis's order.
    """

    def __init__(self, found: Sweep, name: str | None) -> None:
        """Without a `name` it has one place, for a sweep of nothing but seeds and folds."""
        self.name = name or ""
        self._texts = found.labels(name) if name else dict.fromkeys(found.trials, "")
        values: dict[str, Any] = {
            self._texts.get(t, _ABSENT): t.config.get(self.name) for t in found.trials
        }
        numbers = sorted((value, label) for label, value in values.items() if _is_number(value))
        others = [label for label, value in values.items() if not _is_number(value)]
        self.labels = [label for _, label in numbers] + others
        self._indices = {label: index for index, label in enumerate(self.labels)}
        self._numbers = [value for value, _ in numbers]
        positive = [value for value in self._numbers if value > 0]
        is_wide = bool(positive) and positive[-1] >= _LOG_RATIO * positive[0]
        self._least_on_log_scale = positive[0] if is_wide and self._numbers[0] >= 0 else None
        is_few = len(self.labels) <= _MOST_NUMBER_TICKS
        self.is_numeric = not others and not (is_few and self._least_gap() < _GAP_TO_TELL_APART)

    @property
    def varies(self) -> bool:
        return len(self.labels) > 1

    @property
    def label_inches(self) -> float:
        return INCHES_PER_CHARACTER * max(map(len, self.labels))

    def index(self, configuration: Configuration) -> int:
        return self._indices[self._texts.get(configuration.trials[0], _ABSENT)]

    def position(self, configuration: Configuration) -> float:
        index = self.index(configuration)
        return self._numbers[index] if self.is_numeric else index

    def draw(self, axes: Any, which: str) -> None:
        """Set up the `"x"` or `"y"` axis of `axes` for `position`."""
        if not self.is_numeric:
            self.draw_evenly(axes, which)
            return
        axis, set_scale = getattr(axes, f"{which}axis"), getattr(axes, f"set_{which}scale")
        axis.set_label_text(plain_text(self.name))
        if self._least_on_log_scale and self._numbers[0] == 0:
            set_scale("symlog", linthresh=self._least_on_log_scale)
        elif self._least_on_log_scale:
            set_scale("log")
        if len(self.labels) <= _MOST_NUMBER_TICKS and self._least_gap() >= _GAP_FOR_TICKS:
            axis.set_ticks(self._numbers, self.labels, **_slant(self.labels, which))
            axis.set_ticks([], minor=True)

    def draw_evenly(self, axes: Any, which: str) -> None:
        """Set up the `"x"` or `"y"` axis of `axes` for `index`."""
        axis, count = getattr(axes, f"{which}axis"), len(self.labels)
        step = math.ceil(count / _MOST_LABEL_TICKS)
        labels = self.labels[::step]
        axis.set_label_text(plain_text(self.name))
        axis.set_ticks(range(0, count, step), map(plain_text, labels), **_slant(labels, which))
        axes.set(**{f"{which}lim": (-0.5, count - 0.5)})

    def _least_gap(self) -> float:
        """The distance between the closest two numbers, as a share of the axis."""
        places = self._numbers
        if least := self._least_on_log_scale:
            places = [math.log10(value / least) if value else -1 for value in places]
        if len(places) < 2:
            return 1
        return min(b - a for a, b in itertools.pairwise(places)) / ((places[-1] - places[0]) or 1)


def setting_axes(found: Sweep, *asked: str | None) -> dict[str, SettingAxis]:
    """An axis for each setting but `seed` and `fold`. Those `asked` for must be among them."""
    if not isinstance(found, Sweep):
        raise TypeError(f"Expected the result of jc.sweep, but got a {type(found).__name__}.")
    names = [name for name in setting_names(t.config for t in found.trials) if name not in REPEATS]
    for name in asked:
        if name is not None and name not in names:
            raise ValueError(
                f"The settings to plot are {names}, but got {name!r}. Seeds and folds are averaged."
            )
        if name is not None and asked.count(name) > 1:
            raise ValueError(f"Name two different settings, not {name!r} twice.")
    return {name: SettingAxis(found, name) for name in names}


def chosen_score(found: Sweep, score: str | None) -> str:
    known = list(dict.fromkeys([found.monitor.name, *score_names(found.trials)]))
    if score is not None and score not in known:
        raise ValueError(f"score must be one of {known}, but got {score!r}.")
    return score or found.monitor.name


def score_scale(configurations: list[Configuration], score: str) -> str:
    """`"log"` where a loss that has blown up would flatten all the rest."""
    means = [mean for c in configurations if math.isfinite(mean := c.mean(score))]
    is_wide = means and min(means) > 0 and max(means) > max(1, _LOG_RATIO_OF_SCORES * min(means))
    return "log" if is_wide else "linear"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _slant(labels: list[str], which: str) -> dict[str, Any]:
    """Labels that would run into each other along the bottom are turned."""
    if which == "y" or len(labels) * max(map(len, labels)) <= _CHARACTERS_SIDE_BY_SIDE:
        return {}
    return {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
