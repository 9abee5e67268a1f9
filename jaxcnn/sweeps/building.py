"""From the entries of a space to trials, by the user's `build`."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxcnn.core.mode import as_key, fold
from jaxcnn.sweeps.space import Config, hashable, seed_of, without_seed
from jaxcnn.training.batches import Arrays
from jaxcnn.training.options import OPTION_NAMES, STEP_OPTIONS, Options
from jaxcnn.training.step import Trainer, trainer
from jaxcnn.training.trial import Trial


@dataclass(frozen=True)
class Build:
    """The user's `build`, with the sweep's own options for whatever it leaves out."""

    function: Callable[..., Any]
    defaults: Mapping[str, Any]

    def __call__(self, settings: Config) -> dict[str, Any]:
        """The options that `build` gives for `settings`."""
        try:
            inspect.signature(self.function).bind(**settings)
        except TypeError as error:
            raise TypeError(
                f"build must be a function of the settings {list(settings)}: {error}."
            ) from None
        built = self.function(**settings)
        if isinstance(built, tuple) and len(built) == 2:
            built = {"model": built[0], "optimizer": built[1]}
        if not (
            isinstance(built, dict) and {"model", "optimizer"} <= set(built) <= {*OPTION_NAMES}
        ):
            got = list(built) if isinstance(built, dict) else type(built).__name__
            raise TypeError(
                f"build must give (model, optimizer), or a dict of those and any other arguments "
                f"of jc.fit, but gave {got}."
            )
        return built

    def trainer(self, settings: Config) -> Trainer:
        """The trainer for `settings`, some of which may be traced."""
        options = {**self.defaults, **self(settings)}
        return trainer(**{name: options[name] for name in STEP_OPTIONS})


def make_trials(build: Build, configs: list[Config]) -> list[Trial]:
    """A trial for each entry. `build` is called once for all seeds, and repeats share a trial."""
    built: dict[Hashable, dict[str, Any]] = {}
    trials: dict[Hashable, Trial] = {}
    data_sets, entries = _DataSets(), []
    for config in configs:
        settings = without_seed(config)
        configuration, seed = hashable(settings), seed_of(config)
        if configuration not in built:
            built[configuration] = data_sets.without_copies(build(settings))
        if (configuration, seed) not in trials:
            trials[configuration, seed] = _trial(build.defaults, built[configuration], config)
        entries.append(trials[configuration, seed])
    return entries


def _trial(defaults: Mapping[str, Any], built: dict[str, Any], config: Config) -> Trial:
    options = {**defaults, **built}
    if options["data"] is None:
        raise TypeError("A sweep needs data: pass it to jc.sweep, or have build give it.")
    if isinstance(options["metrics"], Iterator):
        raise TypeError("Every trial needs the metrics, so give them as a list, not an iterator.")
    if "seed" in config or "key" not in built:
        options["key"] = fold(as_key(options["key"]), seed_of(config))
    return Trial(Options.of(options), config)


class _DataSets:
    """Keeps one of each data set that `build` gives, though it may make them anew each time.

    Trials with the same data can then share programs, and memory holds the data once.
    """

    def __init__(self) -> None:
        self._by_content: dict[Hashable, Any] = {}
        self._by_address: dict[Hashable, Any] = {}

    def without_copies(self, built: dict[str, Any]) -> dict[str, Any]:
        given = [name for name in ("data", "validation") if name in built]
        return built | {name: self._first_like(built[name]) for name in given}

    def _first_like(self, data: Any) -> Any:
        if hasattr(data, "describe_files"):  # A stream from `jc.data`, which its fields define.
            return self._by_content.setdefault(_fields(data), data)
        if not isinstance(data, tuple):
            return data
        address = tuple(map(id, data))
        if address in self._by_address:
            return self._by_address[address]
        arrays = Arrays(data, 1)
        content = jax.tree.structure(arrays.data), arrays.digest()
        first = self._by_content.setdefault(content, data)
        if first is data:  # It stays alive, so its addresses stay its own.
            self._by_address[address] = data
        return first


def _fields(value: Any) -> tuple[Any, ...]:
    if not dataclasses.is_dataclass(value):
        return hashable(value)
    return type(value), *(_fields(getattr(value, f.name)) for f in dataclasses.fields(value))
