"""Training one model."""

from collections.abc import Sequence
from typing import Any

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.io.paths import PathLike
from jaxcnn.training import loop
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Score
from jaxcnn.training.options import Callback, Options, Resume
from jaxcnn.training.progress import Bar, open_console
from jaxcnn.training.run import DivergenceError, Run, attach_result
from jaxcnn.training.step import Augment
from jaxcnn.training.trial import Group, Trial


def fit(
    model: Layer,
    optimizer: optax.GradientTransformation,
    data: Any,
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
    patience: int | None = None,
    monitor: str | None = None,
    maximize: bool | None = None,
    log_every: int | None = None,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    resume: Resume = False,
    devices: Sequence[Any] | None = None,
    verbose: bool | None = None,
    memory: int | None = None,
) -> Run:
    """Train `model`. The same arguments give the same run, bit for bit, on the same machine.

    Args:
        model: The layer to train.
        optimizer: An optax optimizer. One that takes `value`, `grad`, `value_fn`, `grad_fn` or
            `obj_fn` gets them.
        data: `(inputs, targets)`, each an array or a tree of arrays, which may be memory-mapped;
            or anything that gives such batches each time it is iterated.
        key: Decides the initial weights, the order of the batches and every random layer.
        epochs: For arrays, each is `N // batch_size` steps over a fresh shuffle.
        batch_size: Data with fewer samples is one batch. A stream keeps its own batches.
        steps_per_epoch: Make each epoch the next so many batches, of data that never ends or
            that starts again when it does.
        validation: More data, scored in eval mode after each epoch.
        loss: `loss(outputs, targets)` gives one value per sample.
        metrics: More such functions, or those of `jc.metrics`, in a list or by name. A
            cross-entropy brings accuracy with it.
        params: Weights to start from, given together with `state`. They are left unchanged.
        state: The state to start from.
        augment: `augment(key, x, y)` gives a changed `(x, y)` for each training batch.
        ema: Validate and return an average of the weights, with this decay a step.
        patience: Stop after this many epochs without a better `monitor`, and return the best.
        monitor: An entry of the history: by default `val_loss`, or without validation `loss`.
        maximize: Whether more is better. Needed only to monitor a function of your own.
        log_every: Record the loss and the gradient's norm of every so many steps, in `run.steps`.
        callback: Called with the run after each epoch. Returning `True` stops training.
        checkpoint: A folder in which the run is kept up to date, epoch by epoch.
        resume: Continue the run in `checkpoint`, if there is one and it is this job.
            `"changed"` continues it with another optimizer setting, loss, augmentation or data.
        devices: Each batch is split over these; by default, over the current mesh, or over all.
        verbose: Whether to show progress; by default, only on a terminal or in a notebook.
        memory: The bytes to count on in each device; by default, all that JAX has there. Arrays
            stay on the devices if they fit in half of it.

    Raises:
        DivergenceError: If the loss, the weights or the state stop being finite. It has the
            finished epochs in `.run`, as has any other exception from training.

    Example:
        >>> model = jc.serial(jc.rescale(1 / 255), jc.flatten(), jc.dense(10))
        >>> data = jc.data.digits()
        >>> run = jc.fit(model, optax.adam(0.02), data.train, key=jax.random.key(0), epochs=10)
        >>> jc.evaluate(model, run.params, run.state, data.test)["accuracy"] > 0.9
        True
    """
    trial = Trial(Options.of(locals()))
    if patience is None and (monitor is not None or maximize is not None):
        raise ValueError("monitor and maximize serve early stopping, so they need patience.")
    group = Group([trial], *trial.options.open_data(trials=1))
    run = trial.run
    try:
        loop.train([group], Bar(open_console(verbose, group.devices.leads), epochs))
    except BaseException as error:
        if run.latest is not None:
            attach_result(error, "run", run)
        raise
    if run.status == "diverged":
        raise DivergenceError(
            f"Training diverged at step {run.diverged_at}, in epoch {run.epochs + 1}: the loss, "
            f"the weights or the state turned NaN or infinite. Lower the learning rate, or rescale "
            f"the inputs. This error's .run holds the last finished epoch.",
            run,
        )
    return run
