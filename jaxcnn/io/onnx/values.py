"""A program as values, and the steps that compute them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(eq=False)
class Value:
    shape: tuple[Any, ...]
    dtype: Any
    #: `None` for an input or a constant.
    step: "Step | None" = None
    #: Its axes of length 1 broadcast to `shape`.
    constant: Any = None
    #: The path of the weight that a constant comes from.
    label: str = ""

    @classmethod
    def like(cls, array: Any, constant: Any = None, label: str = "") -> "Value":
        """A value of `array`'s type. All floats become float32, which every runtime has."""
        dtype = np.dtype(np.float32) if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype
        if constant is not None and isinstance(dtype, np.dtype):  # A random key's is not.
            constant = np.asarray(constant, dtype)
        return cls(tuple(array.shape), dtype, constant=constant, label=label)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def number(self) -> Any:
        """The number that fills a constant, if it is stored as one."""
        is_one = isinstance(self.constant, np.ndarray) and self.constant.size == 1
        return self.constant.item() if is_one else None

    def made_by(self, name: str) -> "Step | None":
        return self.step if self.step and self.step.name == name else None


@dataclass(eq=False)
class Step:
    """A use of a primitive. It becomes the step of its outputs, in place of any that they had."""

    name: str
    inputs: list[Value]
    params: dict[str, Any]
    outputs: list[Value]
    #: JAX's name scopes, among which are the names of the layers.
    scope: str = ""

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.step = self


def steps_for(outputs: Sequence[Value]) -> list[Step]:
    """The steps that `outputs` need, each after those that it reads from."""
    ordered: list[Step] = []
    seen: set[Step] = set()
    waiting = [(value.step, False) for value in reversed(outputs)]
    while waiting:
        step, is_ready = waiting.pop()
        if step and is_ready:
            ordered.append(step)
        elif step and step not in seen:
            seen.add(step)
            waiting += [(step, True), *((value.step, False) for value in reversed(step.inputs))]
    return ordered


def count_uses(outputs: Sequence[Value]) -> collections.Counter[Value]:
    read = (value for step in steps_for(outputs) for value in step.inputs)
    return collections.Counter([*outputs, *read])
