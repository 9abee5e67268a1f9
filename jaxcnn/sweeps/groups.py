"""The trials of a sweep that share shapes, and so share one compiled program."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxcnn.core.mode import train_mode
from jaxcnn.core.settings import TracedShapeError, require_int
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.training.devices import Devices
from jaxcnn.training.run import Run
from jaxcnn.training.step import Batch, Trainer, TrainState, trainer

_KEYWORDS = ("model", "optimizer", "loss", "metrics", "augment", "ema", "batch_size")
_CPU_CACHE_BYTES = 2**24
# Fewer trials do not repay the programs that halving would need for each new width.
_LEAST_TO_VMAP_ON_A_CPU = 32
_TRACER_ERRORS = (
    TracedShapeError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclass(frozen=True)
class Builder:
    """The user's `build`, with the sweep's own options for whatever it leaves out."""

    build: Callable[..., Any]
    defaults: dict[str, Any]

    def __call__(self, config: Mapping[str, Any]) -> tuple[Trainer, int]:
        """The trainer and the batch size for `config`."""
        settings = {name: value for name, value in config.items() if name != "seed"}
        try:
            inspect.signature(self.build).bind(**settings)
        except TypeError as error:
            raise TypeError(
                f"build must be a function of the settings {list(settings)}: {error}."
            ) from None
        built = self.build(**settings)
        if isinstance(built, tuple) and len(built) == 2:
            built = {"model": built[0], "optimizer": built[1]}
        if not (isinstance(built, dict) and set(_KEYWORDS[:2]) <= set(built) <= set(_KEYWORDS)):
            got = list(built) if isinstance(built, dict) else type(built).__name__
            raise TypeError(
                f"build must give (model, optimizer), or a dict of those and any of "
                f"{_KEYWORDS[2:]}, but gave {got}."
            )
        options = self.defaults | built
        batch_size = require_int("batch_size", options.pop("batch_size"))
        return trainer(**options), batch_size


@dataclass
class Cohort:
    """Trials that differ only in their seeds and in the `traced` settings."""

    builder: Builder
    traced: list[str]
    trials: list[Run]

    def trainer(self, traced: Mapping[str, Any]) -> Trainer:
        return self.builder(self.trials[0].config | dict(traced))[0]

    @contextlib.contextmanager
    def explaining(self, batch: Batch) -> Iterator[None]:
        """If an error comes from tracing a setting, find which and say so."""
        try:
            yield
        except (TypeError, ValueError) as error:
            for name in self.traced:
                failure = self._failure([name], batch)
                if isinstance(failure, _TRACER_ERRORS) or (
                    failure and not self._failure([], batch)
                ):
                    raise ValueError(
                        f"The setting {name!r} is a float, so it is traced, but build uses it as a "
                        f"shape or branches on it. Pass static=[{name!r}] to compile each value "
                        f"apart. For a schedule's peak, scale a unit schedule instead: "
                        f"lambda step: {name} * schedule(step)."
                    ) from error
            raise

    def _failure(self, names: list[str], batch: Batch) -> Exception | None:
        def one_step(settings: dict[str, Any], batch: Batch) -> Any:
            recipe, key = self.trainer(settings), jax.random.key(0)
            return recipe.step(recipe.init(key, recipe.example(batch)[0]), batch, key)

        try:
            jax.eval_shape(one_step, dict.fromkeys(names, np.float32(0)), abstract(batch))
        except (TypeError, ValueError) as error:
            return error
        return None


def form_cohorts(builder: Builder, trials: list[Run], static: list[str]) -> list[Cohort]:
    """A setting is traced where its value is a number, if any of its values is a float."""
    names = {name for trial in trials for name in trial.config} - {"seed"}
    if unknown := set(static) - names:
        raise ValueError(f"static names {sorted(unknown)}, but the settings are {sorted(names)}.")
    floats = {name for t in trials for name, value in t.config.items() if isinstance(value, float)}
    traceable = floats - {"seed", *static}
    cohorts: dict[Hashable, Cohort] = {}
    for trial in trials:
        settings = sorted(names & trial.config.keys())
        traced = [name for name in settings if name in traceable and _is_number(trial.config[name])]
        shape = tuple(
            (name, None if name in traced else hashable(trial.config[name])) for name in settings
        )
        cohorts.setdefault(shape, Cohort(builder, traced, [])).trials.append(trial)
    return list(cohorts.values())


def hashable(value: Any) -> tuple[type, Any]:
    """A stand-in that is equal for equal settings, and tells `1` from `True`."""
    if isinstance(value, list | tuple):
        return type(value), tuple(map(hashable, value))
    if isinstance(value, Mapping):
        return dict, tuple((name, hashable(entry)) for name, entry in value.items())
    if isinstance(value, np.ndarray | jax.Array):
        return np.ndarray, hashable(value.tolist())
    return type(value), value if isinstance(value, Hashable) else id(value)


def most_at_once(
    recipe: Trainer, x: PyTree, shapes: TrainState, devices: Devices, trials: int
) -> int:
    """How many of `trials` one device should run under `vmap`."""
    memory = devices.memory()
    if memory is None:
        # On a CPU `vmap` only shares out each operation's overhead, so a group must fit the cache.
        memory = _CPU_CACHE_BYTES if trials >= _LEAST_TO_VMAP_ON_A_CPU else 0
    mode = train_mode(jax.random.key(0))
    equations = jax.make_jaxpr(recipe.model.apply)(shapes.params, shapes.state, x, mode).eqns
    stored: list[Any] = [var.aval for equation in equations for var in equation.outvars]
    # Every intermediate value, and the state three times: before, after, and as gradients.
    needed = sum(a.size * a.dtype.itemsize for a in stored + 3 * jax.tree.leaves(shapes))
    return max(1, memory // (2 * needed))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
