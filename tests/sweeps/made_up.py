"""Sweeps with made-up scores, which cost no training."""

import math
from types import SimpleNamespace

import jaxcnn as jc
from jaxcnn.sweeps.ranking import Ranking
from jaxcnn.training.stopping import Monitor
from tests.helpers import KEY


def made_up(space, score, dropped=lambda **config: False, monitor="val_loss"):
    """Each trial's `monitor` is `score(**config)`. Infinity stands for a trial that diverged."""
    runs = [_run(config, monitor, score(**config), dropped(**config)) for config in space]
    trials = [_Trial(run=run, score_names=["loss", monitor], stopping=None) for run in runs]
    ranking = Ranking(trials, Monitor(monitor, maximize="loss" not in monitor))
    ranking.dropped.update(run for run in runs if dropped(**run.config))
    return jc.Sweep(runs, ranking, {})


class _Trial(SimpleNamespace):
    __hash__ = object.__hash__


def _run(config, monitor, value, is_dropped):
    if math.isinf(value):
        return jc.Run(KEY, config, status="diverged", diverged_at=1)
    epochs = 1 if is_dropped else 2
    return jc.Run(
        KEY,
        config,
        history={"loss": [2 * value] * epochs, monitor: [1.5 * value, value][-epochs:]},
        status="stopped" if is_dropped else "completed",
        latest=SimpleNamespace(epoch=epochs),
    )
