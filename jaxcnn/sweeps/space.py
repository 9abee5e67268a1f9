"""Search spaces: plain lists of dicts."""

import collections
import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcnn.core.settings import require_int, require_number
from jaxcnn.training.digests import digest_arrays

T = TypeVar("T")
Config = dict[str, Any]
Distribution = Callable[[np.random.Generator], Any]

#: The settings that repeat a configuration. Its score is the mean over them.
REPEATS = ("seed", "fold")


def grid(**values: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination of the settings' values.

    Example:
        >>> jc.grid(lr=[0.1, 0.2], width=[8])
        [{'lr': 0.1, 'width': 8}, {'lr': 0.2, 'width': 8}]
    """
    axes = [_options(name, options) for name, options in values.items()]
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*axes)]


def random_search(trials: int, key: int = 0, /, **settings: Distribution) -> list[dict[str, Any]]:
    """`trials` draws of each setting, seeded by the integer `key`.

    Each setting draws on its own, so more trials or another setting change no earlier value.

    Example:
        >>> space = jc.random_search(50, lr=jc.log_uniform(1e-4, 1e-1), width=jc.choice([8, 16]))
        >>> len(space), sorted({config["width"] for config in space})
        (50, [8, 16])
    """
    generators = {}
    for name, draw in settings.items():
        if not callable(draw):
            raise TypeError(
                f"{name} needs jc.uniform, jc.log_uniform or jc.choice, but got {draw!r}."
            )
        generators[name] = np.random.default_rng(
            [require_int("key", key, 0), zlib.crc32(name.encode())]
        )
    count = require_int("trials", trials)
    return [{name: draw(generators[name]) for name, draw in settings.items()} for _ in range(count)]


def uniform(low: float, high: float) -> Distribution:
    """A float from `low` to `high`."""
    require_number("low", low)
    require_number("high", high, low)
    return lambda rng: float(rng.uniform(low, high))


def log_uniform(low: float, high: float) -> Distribution:
    """A float from `low` to `high` whose logarithm is uniform."""
    require_number("low", low, 0, above=True)
    require_number("high", high, low)
    return lambda rng: math.exp(rng.uniform(math.log(low), math.log(high)))


def choice(options: Iterable[Any]) -> Distribution:
    """One of `options`."""
    values = _options("choice", options)
    return lambda rng: values[rng.integers(len(values))]


def read_space(space: Iterable[Mapping[str, Any]]) -> list[Config]:
    """The entries of `space`, with NumPy's and JAX's scalars as Python's."""
    entries = list(space) if isinstance(space, Iterable) else []
    if not entries or not all(isinstance(entry, Mapping) for entry in entries):
        raise TypeError(
            f"The search space must be a list of dicts, such as jc.grid(lr=[0.01, 0.1]), but got "
            f"{space!r:.80}."
        )

    def plain(value: Any) -> Any:
        is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
        return value.item() if is_scalar else value

    return [{name: plain(value) for name, value in entry.items()} for entry in entries]


def seed_of(config: Config) -> int:
    return require_int("seed", config.get("seed", 0), 0)


def without_seed(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "seed"}


def without_repeats(config: Config) -> Config:
    return {name: value for name, value in config.items() if name not in REPEATS}


def setting_names(configs: Iterable[Config]) -> list[str]:
    return list(dict.fromkeys(name for config in configs for name in config))


def hashable(value: Any) -> tuple[Any, ...]:
    """A stand-in that is equal for equal settings, and tells `1` from `True`."""
    if isinstance(value, list | tuple):
        return type(value), tuple(map(hashable, value))
    if isinstance(value, Mapping):
        return dict, frozenset((name, hashable(entry)) for name, entry in value.items())
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        return np.ndarray, digest_arrays(value)
    try:
        return type(value), hash(value), value
    except TypeError:
        return type(value), id(value)


def partition(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items in lists of one key, each in the order given."""
    parts = collections.defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def _options(name: str, options: Any) -> list[Any]:
    if isinstance(options, str | Mapping) or not isinstance(options, Iterable):
        raise TypeError(f"{name} needs a list of values, such as [{options!r}].")
    values = options.tolist() if hasattr(options, "tolist") else list(options)
    if not values:
        raise ValueError(f"{name} has no values.")
    return values
