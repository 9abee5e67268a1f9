"""The options of one run, which `fit` and `sweep` both take."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.core.mode import as_key
from jaxcnn.core.settings import require_int
from jaxcnn.io.paths import PathLike
from jaxcnn.training.batches import Batches, open_training_data
from jaxcnn.training.loaders import require_new_epochs
from jaxcnn.training.objective import Metrics, Score
from jaxcnn.training.run import Run
from jaxcnn.training.step import Augment, Trainer, trainer

Resume = bool | Literal["changed"]
Callback = Callable[[Run], object]

#: The options that are compiled into a training step.
STEP_OPTIONS = ("model", "optimizer", "loss", "metrics", "augment", "ema")


@dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `fit`, which describes them."""

    model: Layer
    optimizer: optax.GradientTransformation
    data: Any
    key: Array
    epochs: int
    batch_size: int
    steps_per_epoch: int | None
    validation: Any
    loss: Score
    metrics: Metrics
    params: Params | None
    state: State | None
    augment: Augment | None
    ema: ArrayLike | None
    patience: int | None
    monitor: str | None
    maximize: bool | None
    log_every: int | None
    callback: Callback | None
    checkpoint: PathLike | None
    resume: Resume
    devices: Sequence[Any] | None
    verbose: bool | None
    memory: int | None

    def __post_init__(self) -> None:
        as_key(self.key)
        require_int("epochs", self.epochs)
        require_int("batch_size", self.batch_size)
        if self.steps_per_epoch is not None:
            require_int("steps_per_epoch", self.steps_per_epoch)
        if self.patience is not None:
            require_int("patience", self.patience)
        if self.log_every is not None:
            require_int("log_every", self.log_every)
        if self.memory is not None:
            require_int("memory", self.memory)
        if (self.params is None) != (self.state is None):
            raise ValueError(
                "Give the starting params and state together; state={} if there is none."
            )
        if self.callback is not None and not callable(self.callback):
            raise TypeError(
                f"callback must be a function of the run, but got {self.callback!r:.60}."
            )
        if self.resume not in (None, False, True, "changed"):
            raise ValueError(f"resume must be True, False or 'changed', but got {self.resume!r}.")
        if self.resume and self.checkpoint is None:
            raise ValueError(f"resume={self.resume!r} needs the run's folder: checkpoint=path.")

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Options":
        """The options among a function's `arguments`, which must have them all."""
        return cls(**{name: arguments[name] for name in OPTION_NAMES})

    @property
    def weights(self) -> tuple[Params, State] | None:
        """The starting weights, if they were given."""
        return None if self.params is None or self.state is None else (self.params, self.state)

    def open_data(self, trials: int) -> tuple[Batches, Batches | None]:
        """The training and the validation data, for that many trials to read."""
        may_be_endless = self.steps_per_epoch is not None and not isinstance(self.data, Sized)
        if self.epochs > 1 and not may_be_endless:
            require_new_epochs(self.data)
        # Epochs of an endless source read on from one another, in a single pass.
        is_one_pass = may_be_endless and not isinstance(self.validation, Iterator)
        passes = trials if is_one_pass else trials * self.epochs
        return open_training_data(self.data, self.validation, self.batch_size, passes)

    def trainer(self) -> Trainer:
        return trainer(**{name: getattr(self, name) for name in STEP_OPTIONS})


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))
