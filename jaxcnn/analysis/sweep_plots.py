"""Plots of a sweep."""

from jaxcnn.analysis.figures import Figure, draw_by_epoch, make_panels, plain_text
from jaxcnn.sweeps.results import Sweep

_NAMED_TRIALS = 5
_MOST_TICKS = 6


def sweep_curves(found: Sweep) -> Figure:
    """The monitor by epoch, with the best trials named."""
    figure, (axes,) = make_panels(1, (7.5, 4))
    labels = {name: found.labels(name) for name in _setting_names(found)}
    for rank, trial in reversed(list(enumerate(found.ranking))):
        named = rank < _NAMED_TRIALS and trial.status != "diverged"
        label = plain_text(", ".join(f"{name}={labels[name][trial]}" for name in trial.config))
        style = {"color": f"C{rank}", "label": f" {label}"} if named else {"color": "0.8"}
        draw_by_epoch(axes, trial.history.get(found.monitor.name, []), **style)
    axes.set_ylabel(plain_text(found.monitor.name))
    figure.legend(loc="outside right upper", fontsize=8, frameon=False, reverse=True)
    return figure


def scores(found: Sweep) -> Figure:
    """A sweep's monitor against each setting. Trials that halving stopped are hollow."""
    trials = [trial for trial in found.trials if trial.epochs and trial.status != "diverged"]
    names = _setting_names(found)
    figure, panels = make_panels(len(names), (3.4, 3))
    for axes, name in zip(panels, names, strict=True):
        having = [trial for trial in trials if name in trial.config]
        values = [trial.config[name] for trial in having]
        if not all(
            isinstance(value, int | float) and not isinstance(value, bool) for value in values
        ):
            labels = found.labels(name)
            values = [plain_text(labels[trial]) for trial in having]
        elif values and min(values) > 0 and max(values) >= 20 * min(values):
            axes.set_xscale("log")
        elif len(set(values)) <= _MOST_TICKS:
            axes.set_xticks(sorted(set(values)))
        faces = ["none" if trial in found.dropped else "C0" for trial in having]
        results = [trial.scores[found.monitor.name] for trial in having]
        axes.scatter(values, results, facecolors=faces, edgecolors="C0")
        axes.set(xlabel=plain_text(name), ylabel=plain_text(found.monitor.name))
    return figure


def _setting_names(found: Sweep) -> list[str]:
    return list(dict.fromkeys(name for trial in found.trials for name in trial.config))
