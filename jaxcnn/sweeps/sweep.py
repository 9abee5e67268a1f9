"""Training many models at once, on `fit`'s loop."""

import hashlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.mode import as_key, fold
from jaxcnn.core.printing import format_value
from jaxcnn.core.settings import require_int
from jaxcnn.io.files import PathLike
from jaxcnn.sweeps.groups import Builder, form_cohorts
from jaxcnn.sweeps.results import Sweep, by_configuration
from jaxcnn.sweeps.runner import Runner
from jaxcnn.training.batches import open_feed
from jaxcnn.training.checkpoint import Checkpoints
from jaxcnn.training.devices import Devices
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Score
from jaxcnn.training.progress import live_table, open_console
from jaxcnn.training.run import Monitor, Patience, Run
from jaxcnn.training.step import Augment


def sweep(
    build: Callable[..., Any],
    space: Iterable[Mapping[str, Any]],
    data: Any,
    *,
    key: Array,
    epochs: int = 1,
    batch_size: int = 128,
    validation: Any = None,
    loss: Score = cross_entropy,
    metrics: Metrics = (),
    augment: Augment | None = None,
    ema: ArrayLike | None = None,
    static: Iterable[str] = (),
    monitor: str | None = None,
    maximize: bool | None = None,
    halving: int | bool = False,
    patience: int | None = None,
    group_size: int | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    devices: Sequence[Any] | None = None,
    verbose: bool | None = None,
) -> Sweep:
    """Train one trial for each entry of `space`. A trial equals a lone `fit` with `key=trial.key`.

    Options that are not listed here are as in `fit`.

    Args:
        build: Called with a trial's settings. It gives `(model, optimizer)`, or a dict of `fit`'s
            `model` and `optimizer` and any of `loss`, `metrics`, `augment`, `ema` and `batch_size`.
        space: Dicts of settings. A setting with a float among its values is traced, so its trials
            share one program. Each combination of the others compiles once. `seed` is not passed
            to `build`: with `key` it decides `trial.key`.
        static: Float settings that are not to be traced, because they decide a shape or a branch.
        monitor: The entry of the history that ranks trials. By default it is the first there is of
            `val_accuracy`, `val_loss` and `loss`.
        halving: With a factor such as 3, which `True` also means, only the best third of the
            configurations go on after epochs 1, 3, 9 and so on.
        group_size: How many trials each device runs at once under `vmap`. By default it is as many
            as fit in an accelerator's memory or, of 32 trials or more, in a CPU's cache.
        devices: Trials are spread over these; by default, over all.

    Example:
        >>> def build(lr):
        ...     return jc.serial(jc.rescale(1 / 255), jc.flatten(), jc.dense(10)), optax.sgd(lr)
        >>> data, key = jc.data.digits(), jax.random.key(0)
        >>> jc.sweep(build, jc.grid(lr=[1e-4, 1.0]), data.train, key=key).best.config
        {'lr': 1.0}
    """
    require_int("epochs", epochs)
    factor = 3 if halving is True else require_int("halving", halving, 2) if halving else None
    options = {"loss": loss, "metrics": metrics, "augment": augment, "ema": ema}
    builder = Builder(build, options | {"batch_size": batch_size})
    trials, place = _trials(space, as_key(key)), Devices(devices)
    cohorts = form_cohorts(builder, trials, [static] if isinstance(static, str) else list(static))
    passes = epochs * len(trials)
    train = open_feed(data, batch_size, passes)
    held_out = None if validation is None else open_feed(validation, batch_size, passes)
    runners = [Runner(cohort, train, held_out, place, group_size) for cohort in cohorts]

    shared = [name for name in runners[0].names if all(name in r.names for r in runners)]
    default = next(name for name in ("val_accuracy", "val_loss", "loss") if name in shared)
    found = Sweep(trials, Monitor.of(monitor or default, maximize, shared), builder)
    stopping = None if patience is None else Patience(patience, found.monitor)

    saved = Checkpoints(checkpoint, resume, place.leads, epochs)
    numbers = {trial: number for number, trial in enumerate(trials)}
    rules = {
        "search space": _digest(trials),
        "early stopping": str(stopping and stopping.monitor.name),
        "halving": str(factor and (factor, found.monitor.name)),
    }
    for runner in runners:
        for trial in runner.cohort.trials:
            facts = (runner.fingerprint(trial) | rules) if checkpoint is not None else {}
            saved.restore(numbers[trial], trial, runner.shapes, facts)
    for runner in runners:
        runner.start()

    with live_table(open_console(verbose, place.leads), found.table) as show:
        for epoch in range(epochs):
            if factor and epoch and factor ** round(math.log(epoch, factor)) == epoch:
                _halve(found, epoch, factor)
            for runner in runners:
                for group in runner.epoch(epoch, found.dropped):
                    for trial in group:
                        if stopping and trial.status == "running":
                            stopping.review(trial)
                        saved.save(trial)
                    last = numbers[group[-1]] + 1
                    show(f"epoch {epoch + 1}/{epochs}, trial {last}/{len(trials)}")
        for trial in trials:
            trial.status = "completed" if trial.status == "running" else trial.status
    if all(trial.status == "diverged" for trial in trials):
        warnings.warn(f"All {len(trials)} trials diverged, so there is no best.", stacklevel=2)
    return found


def _trials(space: Iterable[Mapping[str, Any]], key: Array) -> list[Run]:
    configs = list(space) if isinstance(space, Iterable) else []
    if not configs or not all(isinstance(config, Mapping) for config in configs):
        raise TypeError(
            f"The search space must be a list of dicts, such as jc.grid(lr=[0.01, 0.1]), but got "
            f"{space!r:.80}."
        )

    def plain(value: Any) -> Any:
        is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
        return value.item() if is_scalar else value

    configs = [{name: plain(value) for name, value in config.items()} for config in configs]
    seeds = [require_int("seed", config.get("seed", 0), 0) for config in configs]
    keys = {seed: fold(key, seed) for seed in set(seeds)}
    return [Run(keys[seed], dict(config)) for seed, config in zip(seeds, configs, strict=True)]


def _digest(trials: list[Run]) -> str:
    """The search space in a few words, since each trial's file holds it."""
    text = repr([sorted((k, format_value(v)) for k, v in trial.config.items()) for trial in trials])
    return f"{len(trials)} trials, {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _halve(found: Sweep, epoch: int, factor: int) -> None:
    """Stop all but the best configurations. It reads only histories, so a resumed sweep agrees."""
    name, cost = found.monitor.name, found.monitor.cost
    contenders = [t for t in found.trials if t.epochs >= epoch and t not in found.dropped]
    groups = by_configuration(contenders)
    groups.sort(key=lambda group: statistics.fmean(cost(t.history[name][epoch - 1]) for t in group))
    for group in groups[-(-len(groups) // factor) :]:
        for trial in group:
            found.dropped.add(trial)
            trial.status = "stopped"
