"""What the loop trains: trials, in groups that share compiled programs."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import Params, State, output_shape
from jaxcnn.core.mode import as_key
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.training import checks, compiled
from jaxcnn.training.batches import Arrays, Batch, Batches
from jaxcnn.training.devices import Devices
from jaxcnn.training.options import Options
from jaxcnn.training.pixel_range import check_pixel_range
from jaxcnn.training.run import Run
from jaxcnn.training.shares import detect_shares
from jaxcnn.training.step import StepRecord, Trainer, TrainState
from jaxcnn.training.stopping import EarlyStopping, Monitor, main_loss

#: Float settings by name, which a group's programs take as arguments.
Traced = dict[str, Any]

#: The most of a device's memory that data may keep for a whole run.
_SHARE_FOR_DATA = 0.5


class Trial:
    """One run with its options: all of a `fit`, or one entry of a sweep's space."""

    def __init__(self, options: Options, config: dict[str, Any] | None = None) -> None:
        self.options, self.trainer = options, options.trainer()
        self.run = Run(as_key(options.key), config or {})
        self.is_swept = config is not None
        #: The entries of the history, in order.
        self.score_names = list(self.trainer.objective.names)
        if options.validation is not None:
            self.score_names += [f"val_{name}" for name in self.score_names]
        self.directions = self.trainer.objective.directions
        self.stopping = self.stopping_on(options.monitor or main_loss(self.score_names))

    def first_weights(self, x: PyTree) -> tuple[Params, State] | None:
        """The weights to start from, or `None` if a program is to draw them."""
        model = self.trainer.model
        # Inside a program, pretrained weights would be constants for XLA to copy and fold. And
        # compiling every layer's draws pays off only in a sweep, where JAX would otherwise keep
        # small programs for the shapes of every architecture.
        is_pretrained = any(layer.without_weights for _, layer in walk(model))
        if self.options.weights is None and (is_pretrained or not self.is_swept):
            return model.init(self.run.key, x)
        return self.options.weights

    def stopping_on(self, monitor: str) -> EarlyStopping | None:
        if self.options.patience is None:
            return None
        watched = Monitor.of(monitor, self.options.maximize, self.score_names, self.directions)
        return EarlyStopping(self.options.patience, watched)


@dataclass(eq=False)
class Group:
    """Trials with the same data and devices, whose steps differ only in the `traced` settings.

    Making one checks all that can be checked before training.
    """

    trials: list[Trial]
    train: Batches
    validation: Batches | None
    traced: list[str] = field(default_factory=list)
    #: Makes the trainer for traced settings, if there are any.
    build: Callable[[Traced], Trainer] | None = None
    #: The trials that a device is to run at once, if the user has said.
    size: int | None = None
    #: A number of trials at once for which a device has run out of memory.
    size_that_failed: int | None = None
    #: The state of training as shapes, from when the first has been made.
    shapes: TrainState = field(init=False, repr=False)

    def __post_init__(self) -> None:
        first = self.trials[0]
        self.is_swept = first.is_swept
        self.logs = any(trial.options.log_every for trial in self.trials)
        self.devices = Devices(first.options.devices, first.options.memory)
        for batches in (self.train, self.validation):
            detect_shares(batches, self.devices)
        if memory := self.devices.memory():
            self.keep_data_on_devices(int(memory * _SHARE_FOR_DATA))
        #: The model's input, as shapes.
        self.x, y = first.trainer.example(self.train.example)
        _check_model(first.trainer, self.x, y)
        #: A lone trial's weights, until training takes them.
        self.drawn = None if self.is_swept else first.first_weights(self.x)
        weights = self.drawn or first.options.weights
        _check_data(first.trainer, weights, self.x, self.train, self.validation)
        self._record_shapes: dict[Hashable, StepRecord] = {}

    def keep_data_on_devices(self, room: int) -> None:
        """Let arrays stay on the devices as far as they fit in `room` bytes on each."""
        # A sweep's trials each need all the data, and a CPU's memory is the host's.
        room *= 1 if self.is_swept else self.devices.count
        is_cpu = self.devices.local.platform == "cpu"
        for batches in (self.train, self.validation):
            if isinstance(batches, Arrays):
                batches.resident = batches.nbytes <= room and not (is_cpu and batches.is_on_disk)
                room -= batches.nbytes if batches.resident else 0

    def record_shapes(self, batch: Batch) -> StepRecord:
        """The shapes of what a step records about a batch of such shapes."""
        key = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch))
        if key not in self._record_shapes:
            trainer = self.trials[0].trainer
            self._record_shapes[key] = trainer.record_shapes(self.shapes, batch, logs=self.logs)
        return self._record_shapes[key]

    def trainer(self, settings: Traced) -> Trainer:
        return self.build(settings) if self.build else self.trials[0].trainer

    def settings(self, trial: Trial) -> Traced:
        return {name: np.float32(trial.run.config[name]) for name in self.traced}


def _check_model(trainer: Trainer, x: PyTree, y: PyTree) -> None:
    checks.check_layout(trainer.model, x)
    checks.check_head(trainer.model, trainer.objective)
    checks.check_masks_move(trainer.model, y)


def _check_data(
    trainer: Trainer,
    given: tuple[Params, State] | None,
    x: PyTree,
    train: Batches,
    validation: Batches | None,
) -> None:
    model, objective = trainer.model, trainer.objective
    params, state = jax.eval_shape(functools.partial(trainer.weights, jax.random.key(0), x), given)
    outputs = output_shape(model, params, state, x)
    augment = compiled.jit(functools.partial(trainer.augmented, jax.random.key(0)))
    checks.check_values(train, objective, outputs, trainer.augment and augment)
    if trainer.augment is not None:
        checks.check_mixing_ignores(objective, train.example, augment)
    check_pixel_range(model, train, trainer.augment and augment)
    if validation is not None:
        x_held, y_held = abstract(validation.example)
        checks.check_layout(model, x_held)
        check_pixel_range(model, validation)
        outputs = output_shape(model, params, state, x_held)
        checks.check_values(validation, objective, outputs)
        jax.eval_shape(lambda *pair: objective.totals(*pair), outputs, y_held)
