"""Limits on a model's description, so that an absurd one is refused before anything is built."""

from typing import Any

MOST_LAYERS = 10_000
#: Of JSON's objects and arrays. A layer inside another adds two levels.
MOST_LEVELS = 200
MOST_VALUES = 500_000
#: For the settings of built-in layers. A factory of the user's may take a seed, or long text.
MOST_INTEGER = 100_000_000
MOST_CHARACTERS = 1_000


def require_within_limits(description: Any) -> None:
    layers, values = 0, 1
    waiting = [(description, 1, False)]
    while waiting:
        value, level, is_built_in = waiting.pop()
        if isinstance(value, dict) and ("kind" in value or "factory" in value):
            layers, is_built_in = layers + 1, "kind" in value
            _require(layers <= MOST_LAYERS, f"more than {MOST_LAYERS:,} layers")
        if isinstance(value, dict | list):
            values += len(value)
            _require(values <= MOST_VALUES, f"more than {MOST_VALUES:,} settings")
            _require(level <= MOST_LEVELS, f"layers or settings nested {MOST_LEVELS // 2} deep")
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(part, level + 1, is_built_in) for part in parts]
        elif is_built_in and isinstance(value, int):
            _require(abs(value) <= MOST_INTEGER, f"a size above {MOST_INTEGER:,}")
        elif is_built_in and isinstance(value, str):
            _require(len(value) <= MOST_CHARACTERS, f"a name of over {MOST_CHARACTERS:,} letters")


def _require(holds: bool, excess: str) -> None:
    if not holds:
        raise ValueError(f"The model has {excess}, which is past the limit of a model file.")
