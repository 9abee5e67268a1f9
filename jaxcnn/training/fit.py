"""Training one model."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.core.mode import as_key
from jaxcnn.core.settings import require_int
from jaxcnn.io.files import PathLike
from jaxcnn.training.batches import open_feed
from jaxcnn.training.checkpoint import Checkpoints, fingerprint
from jaxcnn.training.devices import Devices
from jaxcnn.training.loop import Loop, prepare, score_names
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Score
from jaxcnn.training.programs import Programs
from jaxcnn.training.progress import Bar, open_console
from jaxcnn.training.run import DivergenceError, Monitor, Patience, Run
from jaxcnn.training.step import Augment, trainer


def fit(
    model: Layer,
    optimizer: optax.GradientTransformation,
    data: Any,
    *,
    key: Array,
    epochs: int = 1,
    batch_size: int = 128,
    validation: Any = None,
    loss: Score = cross_entropy,
    metrics: Metrics = (),
    params: Params | None = None,
    state: State | None = None,
    augment: Augment | None = None,
    ema: ArrayLike | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    callback: Callable[[Run], object] | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    devices: Sequence[Any] | None = None,
    verbose: bool | None = None,
) -> Run:
    """Train `model`. The same arguments give the same run, bit for bit, on the same machine.

    Args:
        model: The layer to train.
        optimizer: Any optax optimizer. One that takes `value`, `grad`, `value_fn`, `grad_fn` or
            `obj_fn` gets them.
        data: `(inputs, targets)`, each an array or a tree of arrays, which may be memory-mapped;
            or anything that gives such batches each time it is iterated.
        key: Decides the initial weights, the order of the batches and every random layer.
        epochs: For arrays, each is `N // batch_size` steps over a fresh shuffle.
        batch_size: Data with fewer samples is one batch. A stream keeps its own batches.
        validation: More data, scored in eval mode after each epoch.
        loss: `loss(outputs, targets)` gives one value per sample.
        metrics: More such functions, in a list or by name. A cross-entropy brings accuracy with it.
        params: Weights to start from, given together with `state`. They are left unchanged.
        state: The state to start from.
        augment: `augment(key, x, y)` gives a changed `(x, y)` for each training batch.
        ema: Keep an average of the weights, with this decay a step, in `run.ema`.
        patience: Stop after this many epochs without a better `monitor`, and return the best.
        monitor: An entry of the history: by default `val_loss`, or without validation `loss`.
        maximize: Whether more is better. Needed unless `monitor` is a loss, error or accuracy.
        callback: Called with the run after each epoch. Returning `True` stops training.
        checkpoint: A folder in which the run is kept up to date, epoch by epoch.
        resume: Continue the run in `checkpoint`, if there is one. Otherwise one there is an error.
        devices: Each batch is split over these; by default, over all.
        verbose: Whether to show progress; by default, only on a terminal or in a notebook.

    Raises:
        DivergenceError: If the loss or the weights stop being finite.

    Example:
        >>> model = jc.serial(jc.rescale(1 / 255), jc.flatten(), jc.dense(10))
        >>> data = jc.data.digits()
        >>> run = jc.fit(model, optax.adam(0.02), data.train, key=jax.random.key(0), epochs=10)
        >>> jc.evaluate(model, run.params, run.state, data.test)["accuracy"] > 0.9
        True
    """
    require_int("epochs", epochs)
    if (params is None) != (state is None):
        raise ValueError("Give the starting params and state together; state={} if there is none.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the run, but got {callback!r:.60}.")
    weights = None if params is None or state is None else (params, state)
    recipe = trainer(model, optimizer, loss=loss, metrics=metrics, augment=augment, ema=ema)
    run, place = Run(as_key(key)), Devices(devices)
    train = open_feed(data, batch_size, epochs)
    held_out = None if validation is None else open_feed(validation, batch_size, epochs)
    names = score_names(recipe, held_out)
    stopping = _early_stopping(patience, monitor, maximize, names)
    example, shapes = prepare(recipe, train, held_out, weights)

    saved = Checkpoints(checkpoint, resume, place.leads, epochs)
    facts = fingerprint(recipe, train, held_out, run)
    facts |= {"search space": "none", "early stopping": str(stopping and stopping.monitor.name)}
    saved.restore(0, run, shapes, facts)
    loop = Loop(Programs(lambda settings: recipe, example, place, None), train, held_out, names)
    if run.latest is None:
        loop.start([run], weights)

    bar = Bar(open_console(verbose, place.leads), epochs)
    while run.status == "running" and run.epochs < epochs:
        with bar.epoch(run, train.steps):
            loop.epoch([run], bar.advance)
        if run.diverged_at:
            break
        if stopping:
            stopping.review(run)
        saved.save(run)
        if callback and _asks_to_stop(callback, run):
            run.status = "stopped"
    if run.diverged_at:
        raise DivergenceError(
            f"Training diverged at step {run.diverged_at}, in epoch {run.epochs + 1}: the loss or "
            f"the weights turned NaN or infinite. Lower the learning rate, or rescale the inputs. "
            f"This error's .run holds the last finished epoch.",
            run,
        )
    if run.status == "running":
        run.status = "completed"
    return run


def _asks_to_stop(callback: Callable[[Run], object], run: Run) -> bool:
    """Only a boolean counts, since a callback may end in `file.write(...)` or the like."""
    snapshot = copy.copy(run)
    snapshot.status, snapshot.history = "running", copy.deepcopy(run.history)
    answer: Any = callback(snapshot)
    return (isinstance(answer, bool) or getattr(answer, "dtype", None) == "bool") and bool(answer)


def _early_stopping(
    patience: int | None, monitor: str | None, maximize: bool | None, names: list[str]
) -> Patience | None:
    if patience is None:
        if monitor is not None or maximize is not None:
            raise ValueError("monitor and maximize serve early stopping, so they need patience.")
        return None
    watched = monitor or ("val_loss" if "val_loss" in names else "loss")
    return Patience(patience, Monitor.of(watched, maximize, names))
