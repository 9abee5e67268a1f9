"""A sweep's results in rows: numbers for pandas, and text for people."""

import collections
import math
from collections.abc import Iterable
from typing import Any

from jaxcnn.sweeps.configuration import Configuration
from jaxcnn.sweeps.space import REPEATS, setting_names
from jaxcnn.training.run import Run

Record = dict[str, Any]


def trial_records(trials: list[Run]) -> list[Record]:
    facts = ["trial", "status", "epochs"]
    scores = _columns(score_names(trials), facts, "score_")
    settings = _columns(setting_names(t.config for t in trials), [*facts, *scores], "config_")
    records = []
    for number, trial in enumerate(trials):
        final = {} if trial.status == "diverged" else trial.scores
        records.append(
            {
                "trial": number,
                **{column: trial.config.get(name) for column, name in settings.items()},
                "status": trial.status,
                "epochs": trial.epochs,
                **{column: final.get(name, math.nan) for column, name in scores.items()},
            }
        )
    return records


def configuration_records(
    configurations: list[Configuration], trials: list[Run], monitor: str
) -> list[Record]:
    scores = score_names(trials)
    results = [_results(configuration, monitor, scores) for configuration in configurations]
    names = [name for name in setting_names(t.config for t in trials) if name not in REPEATS]
    settings = _columns(names, results[0], "config_")
    return [
        {column: result["config"].get(name) for column, name in settings.items()} | result
        for result in results
    ]


def ranking_table(
    configurations: list[Configuration],
    labels: dict[str, dict[Run, str]],
    monitor: str,
    most: int | None,
) -> tuple[list[str], list[list[str]]]:
    """The header and the first `most` rows. `labels` has each setting's text for each trial."""
    counted = [name for name in REPEATS if any(_count(c, name) > 1 for c in configurations)]
    settings = {name: texts for name, texts in labels.items() if not (counted and name in REPEATS)}
    scores = list(dict.fromkeys([monitor, "loss"]))
    rows = [
        [
            str(rank),
            *(texts.get(configuration.trials[0], "") for texts in settings.values()),
            *(_score_text(configuration, name, has_deviation=bool(counted)) for name in scores),
            *(str(_count(configuration, name)) for name in counted),
            _epochs_text(configuration),
            _status_text(configuration),
        ]
        for rank, configuration in enumerate(configurations[:most], start=1)
    ]
    return ["rank", *settings, *scores, *(f"{name}s" for name in counted), "epochs", "status"], rows


def score_names(trials: list[Run]) -> list[str]:
    return list(dict.fromkeys(name for trial in trials for name in trial.history))


def _results(configuration: Configuration, monitor: str, scores: list[str]) -> Record:
    record: Record = {"mean": configuration.mean(monitor), "std": configuration.std(monitor)}
    for name in scores:
        record[f"{name}_mean"] = configuration.mean(name)
        record[f"{name}_std"] = configuration.std(name)
    return record | {
        "seeds": configuration.seeds,
        "folds": configuration.folds,
        "trials": len(configuration.trials),
        "diverged": len(configuration.failed),
        "epochs": max(trial.epochs for trial in configuration.trials),
        "status": _status_text(configuration),
        "config": configuration.config,
    }


def _columns(names: list[str], taken: Iterable[str], prefix: str) -> dict[str, str]:
    """The names by their columns. One that is taken gets the prefix, until it is free."""
    taken, columns = set(taken), {}
    for name in names:
        column = name
        while column in taken or (column != name and column in names):
            column = prefix + column
        taken.add(column)
        columns[column] = name
    return columns


def _count(configuration: Configuration, repeat: str) -> int:
    return configuration.seeds if repeat == "seed" else configuration.folds


def _score_text(configuration: Configuration, score: str, *, has_deviation: bool) -> str:
    if not configuration.scored:
        return ""
    mean, std = configuration.mean(score), configuration.std(score)
    if not has_deviation:
        return _number_text(mean)
    return _number_text(mean) + (" ±      -" if math.isnan(std) else f" ± {_number_text(std)}")


def _number_text(value: float) -> str:
    """Four decimals, unless they would show nothing of the number or it is huge."""
    return f"{value:.4f}" if value == 0 or 1e-4 <= abs(value) < 1e6 else f"{value:.1e}"


def _epochs_text(configuration: Configuration) -> str:
    epochs = [trial.epochs for trial in configuration.trials]
    return str(epochs[0]) if min(epochs) == max(epochs) else f"{min(epochs)}–{max(epochs)}"


def _status_text(configuration: Configuration) -> str:
    """Such as `completed`, or `2 completed, 1 diverged`."""
    unscored = {trial for trial in configuration.failed if trial.status != "diverged"}
    counts = collections.Counter(
        "unscored" if trial in unscored else trial.status for trial in configuration.trials
    )
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
