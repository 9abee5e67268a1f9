"""What the loop trains: trials, in groups that share compiled programs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import Params, State, output_shape
from jaxcnn.core.mode import as_key
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.training import checks, compiled
from jaxcnn.training.batches import Batches
from jaxcnn.training.devices import Devices
from jaxcnn.training.options import Options
from jaxcnn.training.pixel_range import check_pixel_range
from jaxcnn.training.run import Run
from jaxcnn.training.step import Trainer, TrainState
from jaxcnn.training.stopping import EarlyStopping, Monitor, main_loss

#: Float settings by name, which a group's programs take as arguments.
Traced = dict[str, Any]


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
    #: The trials that a device runs at once. With `None`, each batch is split over the devices.
    size: int | None = None

    def __post_init__(self) -> None:
        first = self.trials[0]
        self.devices = Devices(first.options.devices)
        #: The model's input and the state of training, as shapes.
        self.x, self.shapes = _check(
            first.trainer, first.options.weights, self.train, self.validation
        )

    def trainer(self, settings: Traced) -> Trainer:
        return self.build(settings) if self.build else self.trials[0].trainer

    def settings(self, trial: Trial) -> Traced:
        return {name: np.float32(trial.run.config[name]) for name in self.traced}


def _check(
    trainer: Trainer,
    weights: tuple[Params, State] | None,
    train: Batches,
    validation: Batches | None,
) -> tuple[PyTree, TrainState]:
    model, objective = trainer.model, trainer.objective
    x, y = trainer.example(train.example)
    checks.check_layout(model, x)
    checks.check_head(model, objective)
    checks.check_masks_move(model, y)
    shapes = jax.eval_shape(lambda given: trainer.init(jax.random.key(0), x, given), weights)
    outputs = output_shape(model, shapes.params, shapes.state, x)
    augment = compiled.jit(functools.partial(trainer.augmented, jax.random.key(0)))
    checks.check_values(train, objective, outputs, trainer.augment and augment)
    if trainer.augment is not None:
        checks.check_mixing_ignores(objective, train.example, augment)
    check_pixel_range(model, train, trainer.augment and augment)
    if validation is not None:
        x_held, y_held = abstract(validation.example)
        checks.check_layout(model, x_held)
        check_pixel_range(model, validation)
        outputs = output_shape(model, shapes.params, shapes.state, x_held)
        checks.check_values(validation, objective, outputs)
        jax.eval_shape(lambda *pair: objective.totals(*pair), outputs, y_held)
    return x, shapes
