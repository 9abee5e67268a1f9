"""One run of training, and how far it has got."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jax import Array

from jaxcnn.core.layer import Params, State
from jaxcnn.training.step import TrainState

History = dict[str, list[float]]
StepLog = dict[str, list[Any]]
Status = Literal["running", "completed", "stopped", "diverged", "interrupted"]


class Snapshot(NamedTuple):
    """A run after an epoch: the weights to use, and the state from which training goes on."""

    epoch: int
    params: Params
    state: State
    training: TrainState


@dataclass(eq=False, repr=False)
class Run:
    """The outcome of `fit`, or one trial of a sweep.

    Attributes:
        key: The key of the run: `fit` with it gives this run again.
        config: A trial's settings.
        history: For each score, its value in each epoch. Training scores are over the
            epoch's batches; those on validation data begin with `val_`.
        steps: With `log_every`, lists of the `step`, its `loss` and its `grad_norm`; and its
            `learning_rate`, under `optax.inject_hyperparams`.
        status: `"completed"`; `"stopped"` early; `"diverged"`; `"interrupted"` by an exception;
            or, in a callback, `"running"`.
        diverged_at: The step, counted from 1, at which the loss or the weights left the floats.
    """

    key: Array
    config: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=dict)
    status: Status = "running"
    diverged_at: int | None = None
    #: The last finished epoch.
    latest: Snapshot | None = None
    #: With early stopping, the best epoch so far.
    best: Snapshot | None = None
    steps: StepLog = field(default_factory=dict)

    @property
    def epochs(self) -> int:
        """How many epochs are finished."""
        return len(self.history.get("loss", ()))

    @property
    def epoch(self) -> int:
        """The epoch, counted from 1, that the weights are from: with `patience`, the best."""
        return self._result.epoch if self.latest else 0

    @property
    def params(self) -> Params:
        """The result: with `ema` the average, and always what validation scored."""
        return self._result.params

    @property
    def state(self) -> State:
        """The state that goes with `params`."""
        return self._result.state

    @property
    def opt_state(self) -> Any:
        return self._result.training.opt_state

    @property
    def ema(self) -> Params | None:
        """The averaged weights, which are `params`, if `ema` was given."""
        return self._result.training.ema

    @property
    def last(self) -> tuple[Params, State]:
        """The `(params, state)` of the last step, neither averaged nor those of the best epoch."""
        assert self.latest is not None, "the run has not started"
        return self.latest.training.params, self.latest.training.state

    @property
    def scores(self) -> dict[str, float]:
        """The history's values at `epoch`."""
        return {name: values[self.epoch - 1] for name, values in self.history.items()}

    @property
    def _result(self) -> Snapshot:
        result = self.best if self.best and self.status != "running" else self.latest
        assert result is not None, "the run has not started"
        return result

    def __repr__(self) -> str:
        scores = [f"{name}={value:.4g}" for name, value in self.scores.items()]
        config = [repr(self.config)] if self.config else []
        return f"Run({', '.join([*config, self.status, f'epoch {self.epoch}', *scores])})"


class DivergenceError(FloatingPointError):
    """Training left the floats. From `fit`, `run` is as it stood after the last finished epoch."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


def attach_result(error: BaseException, name: str, result: object) -> None:
    """Let `error` carry what was trained before it, and say so in its traceback."""
    vars(error)[name] = result
    error.add_note(
        f"The epochs that finished are kept in this exception's .{name}. Catch it with "
        f"`except BaseException as error`, or at a prompt use sys.last_value.{name}."
    )
