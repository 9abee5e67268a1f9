"""Training many models at once, on `fit`'s loop."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.layer import Params, State
from jaxcnn.core.settings import require_int
from jaxcnn.io.paths import PathLike
from jaxcnn.sweeps.building import Build, make_trials
from jaxcnn.sweeps.folds import pad_folds
from jaxcnn.sweeps.groups import form_groups
from jaxcnn.sweeps.manifest import ManifestWriter
from jaxcnn.sweeps.ranking import Ranking, default_monitor, halving_rungs, shared_scores
from jaxcnn.sweeps.results import Sweep
from jaxcnn.sweeps.space import read_space
from jaxcnn.training import loop
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Score
from jaxcnn.training.options import Callback, Resume
from jaxcnn.training.progress import LiveTable, open_console
from jaxcnn.training.run import Run, attach_result
from jaxcnn.training.step import Augment
from jaxcnn.training.stopping import Monitor
from jaxcnn.training.trial import Trial

_DEFAULT_HALVING = 3


def sweep(
    build: Callable[..., Any],
    space: Iterable[Mapping[str, Any]],
    data: Any = None,
    *,
    key: Array,
    epochs: int = 1,
    batch_size: int = 128,
    steps_per_epoch: int | None = None,
    validation: Any = None,
    loss: Score = cross_entropy,
    metrics: Metrics = (),
    params: Params | None = None,
    state: State | None = None,
    augment: Augment | None = None,
    ema: ArrayLike | None = None,
    static: Iterable[str] = (),
    monitor: str | None = None,
    maximize: bool | None = None,
    halving: int | bool = False,
    patience: int | None = None,
    group_size: int | None = None,
    log_every: int | None = None,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    resume: Resume = False,
    devices: Sequence[Any] | None = None,
    verbose: bool | None = None,
    memory: int | None = None,
) -> Sweep:
    """Train one trial for each entry of `space`. A trial equals a lone `fit` with `key=trial.key`.

    Options that are not listed here are as in `fit`, and hold for each trial. An exception from
    training has the sweep so far in `.sweep`.

    Args:
        build: Called with a trial's settings. It gives `(model, optimizer)`, or a dict of those
            and any other arguments of `fit`, which replace the sweep's for that trial.
        space: Dicts of settings. Trials that differ only in floats share one program, where
            `build` gives the same for traced values. `seed` is not passed to `build`: with `key`
            it decides `trial.key`. `fold` is passed, for `build` to choose `data` and `validation`.
            A configuration's score is its mean over both.
        static: Float settings that are never to be traced.
        monitor: The entry of the history that ranks trials, and that `patience` watches. By default
            they are ranked by `val_accuracy`, or failing that by `val_loss` or `loss`.
        halving: With a factor such as 3, which `True` also means, only the best third of the
            configurations go on after epochs 1, 3, 9 and so on.
        group_size: How many trials each device runs at once under `vmap`. By default it is as many
            as fit in `memory` or an accelerator's own or, of 32 trials or more, in a CPU's cache.
        devices: Trials are spread over these; by default, over all.

    Example:
        >>> def build(lr):
        ...     return jc.serial(jc.rescale(1 / 255), jc.flatten(), jc.dense(10)), optax.sgd(lr)
        >>> data, key = jc.data.digits(), jax.random.key(0)
        >>> jc.sweep(build, jc.grid(lr=[1e-4, 1.0]), data.train, key=key).best.config
        {'lr': 1.0}
    """
    builder = Build(build, dict(locals()))
    if group_size is not None:
        require_int("group_size", group_size)
    entries = make_trials(builder, read_space(space))
    trials = list(dict.fromkeys(entries))
    factor = _halving_factor(halving)
    rungs = halving_rungs(factor, max(trial.options.epochs for trial in trials)) if factor else []
    ranking = Ranking(trials, _ranking_monitor(trials, monitor, maximize))
    found = Sweep([t.run for t in entries], ranking, {t.run: t.trainer for t in trials})
    static_names = [static] if isinstance(static, str) else list(static)
    groups = form_groups(builder, trials, static_names, group_size)
    pad_folds(groups)

    manifest = ManifestWriter(entries, ranking)

    def halve(epoch: int) -> list[Run]:
        dropped = ranking.halve(epoch, factor)
        manifest.write()
        return dropped

    console = open_console(trials[0].options.verbose, groups[0].devices.leads)
    try:
        with LiveTable(console, found.table, [trial.run for trial in trials]) as table:
            loop.train(groups, table, rungs, halve, manifest.begin)
    except BaseException as error:
        if all(trial.run.latest for trial in trials):
            attach_result(error, "sweep", found)
        raise
    if all(run.status == "diverged" for run in found.trials):
        warnings.warn(f"All {len(trials)} trials diverged, so there is no best.", stacklevel=2)
    return found


def _halving_factor(halving: int | bool) -> int:
    """0 stands for no halving."""
    if halving is True:
        return _DEFAULT_HALVING
    return require_int("halving", halving, 2) if halving else 0


def _ranking_monitor(trials: list[Trial], name: str | None, maximize: bool | None) -> Monitor:
    """The sweep's monitor; or else the one that `build` gives every trial; or else the default."""
    built = {(trial.options.monitor, trial.options.maximize) for trial in trials}
    if name is None and len(built) == 1:
        ((name, maximize),) = built
    shared = shared_scores(trials)
    if name is None:
        name = default_monitor(shared)
        watched = {trial.stopping.monitor.name for trial in trials if trial.stopping}
        if maximize is not None and watched - {name}:
            raise ValueError(
                f"maximize could mean {name}, which ranks the trials, or {min(watched)}, which "
                f"patience watches. Name one for both: monitor={name!r}."
            )
    return Monitor.of(name, maximize, shared, trials[0].directions)
