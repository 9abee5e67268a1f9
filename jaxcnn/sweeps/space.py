"""Search spaces: plain lists of dicts."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxcnn.core.settings import require_int, require_number

Distribution = Callable[[np.random.Generator], Any]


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


def _options(name: str, options: Any) -> list[Any]:
    if isinstance(options, str | Mapping) or not isinstance(options, Iterable):
        raise TypeError(f"{name} needs a list of values, such as [{options!r}].")
    values = options.tolist() if hasattr(options, "tolist") else list(options)
    if not values:
        raise ValueError(f"{name} has no values.")
    return values
