"""One run of training, and how far it has got."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from jax import Array

from jaxcnn.core.layer import Params, State
from jaxcnn.core.settings import require_int
from jaxcnn.training.step import TrainState

History = dict[str, list[float]]
Status = Literal["running", "completed", "stopped", "diverged"]


@dataclass(frozen=True)
class Monitor:
    """The entry of the history that judges a run."""

    name: str
    maximize: bool

    @classmethod
    def of(cls, name: str, maximize: bool | None, known: list[str]) -> "Monitor":
        if name not in known:
            raise ValueError(f"monitor must be one of {known}, but got {name!r}.")
        if maximize is None:
            if not name.endswith(("loss", "error", "accuracy")):
                raise ValueError(f"Say whether more {name} is better: maximize=True or False.")
            maximize = name.endswith("accuracy")
        return cls(name, maximize)

    def cost(self, value: float) -> float:
        """`value` such that less is better, and NaN is worst."""
        if not math.isfinite(value):
            return math.inf
        return -value if self.maximize else value


@dataclass(eq=False, repr=False)
class Run:
    """The outcome of `fit`, or one trial of a sweep.

    Attributes:
        key: The key of the run: `fit` with it gives this run again.
        config: A trial's settings.
        history: For each score, its value in each epoch. Training scores are means over the
            epoch's steps; those on validation data begin with `val_`.
        status: `"completed"`; `"stopped"` early; `"diverged"`; or, in a callback, `"running"`.
        diverged_at: The step, counted from 1, at which the loss or the weights left the floats.
    """

    key: Array
    config: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=dict)
    status: Status = "running"
    diverged_at: int | None = None
    #: The state after the last finished epoch.
    latest: TrainState | None = None
    #: With early stopping, the best epoch so far and the state after it.
    best: tuple[int, TrainState] | None = None

    @property
    def epochs(self) -> int:
        """How many epochs are finished."""
        return len(self.history.get("loss", ()))

    @property
    def epoch(self) -> int:
        """The epoch, counted from 1, that the weights are from: with `patience`, the best."""
        return self.best[0] if self._gives_best and self.best else self.epochs

    @property
    def params(self) -> Params:
        return self._chosen.params

    @property
    def state(self) -> State:
        return self._chosen.state

    @property
    def opt_state(self) -> Any:
        return self._chosen.opt_state

    @property
    def ema(self) -> Params | None:
        """The averaged `params`, if `ema` was given."""
        return self._chosen.ema

    @property
    def scores(self) -> dict[str, float]:
        """The history's values at `epoch`."""
        return {name: values[self.epoch - 1] for name, values in self.history.items()}

    @property
    def _gives_best(self) -> bool:
        return self.status != "running"

    @property
    def _chosen(self) -> TrainState:
        chosen = self.best[1] if self._gives_best and self.best else self.latest
        assert chosen is not None, "the run has not started"
        return chosen

    def __repr__(self) -> str:
        scores = [f"{name}={value:.4g}" for name, value in self.scores.items()]
        config = [repr(self.config)] if self.config else []
        return f"Run({', '.join([*config, self.status, f'epoch {self.epoch}', *scores])})"


class DivergenceError(FloatingPointError):
    """Training left the floats. From `fit`, `run` is as it stood after the last finished epoch."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


@dataclass(frozen=True)
class Patience:
    """Early stopping: keep the best epoch, and stop after `epochs` more that do not beat it."""

    epochs: int
    monitor: Monitor

    def __post_init__(self) -> None:
        require_int("patience", self.epochs)

    def review(self, run: Run) -> None:
        assert run.latest is not None
        costs = [self.monitor.cost(value) for value in run.history[self.monitor.name]]
        best = costs.index(min(costs)) + 1
        if best == run.epochs:
            run.best = (best, run.latest)
        elif run.epochs - best >= self.epochs:
            run.status = "stopped"
