"""A traced function as a value: equal for two traces only if they compute the same."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

from jaxcnn.core.mode import is_key

_CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def trace_key(traced: jax.stages.Traced) -> Hashable:
    """Every operation of `traced`, with its settings and the contents of its constants.

    What is not understood here, such as a callback, counts by its own equality. At worst that
    tells two equal traces apart.
    """
    return jax.tree.structure(traced.out_info), _value_key(traced.jaxpr)


def count_operations(traced: jax.stages.Traced) -> int:
    """The number of operations, those inside loops and calls included."""
    return sum(len(jaxpr.eqns) for jaxpr, _ in _walk(traced.jaxpr))


class Constants:
    """The arrays that a trace closed over. Its program may read them where they lie."""

    def __init__(self, traced: jax.stages.Traced) -> None:
        self._arrays = [array for _, arrays in _walk(traced.jaxpr) for array in arrays]
        self._contents = _value_key(self._arrays)

    def are_unchanged(self) -> bool:
        """Whether their owner has neither written to them nor donated them since."""
        if any(isinstance(array, jax.Array) and array.is_deleted() for array in self._arrays):
            return False
        return _value_key(self._arrays) == self._contents


def _walk(value: Any) -> Iterator[tuple[Jaxpr, Sequence[Any]]]:
    """Each jaxpr in `value`, at any depth, with its constants."""
    if isinstance(value, tuple):
        for item in value:
            yield from _walk(item)
    elif isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr, constants = _open(value)
        yield jaxpr, constants
        for eqn in jaxpr.eqns:
            yield from _walk(tuple(eqn.params.values()))


def _open(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def _value_key(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        jaxpr, constants = _open(value)
        return _jaxpr_key(jaxpr), tuple(map(_array_key, constants))
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_value_key, value))
    if isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
        return _array_key(value)  # By their bits, since 0.0 == -0.0 and NaN != NaN.
    return (type(value), value) if isinstance(value, Hashable) else _unlike_any()


def _jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def use(atoms: Any) -> Hashable:
        return tuple(
            (atom.aval, _array_key(atom.val)) if isinstance(atom, Literal) else numbers[atom]
            for atom in atoms
        )

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    operations = tuple(
        (eqn.primitive, _settings_key(eqn), eqn.ctx, use(eqn.invars), define(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return inputs, operations, use(jaxpr.outvars)


def _settings_key(eqn: JaxprEqn) -> Hashable:
    if eqn.primitive in _CUSTOM_DERIVATIVES:
        # Their rules are new objects in each trace. A rule that was used is in the trace by now,
        # as operations, and a compiled program is never differentiated again.
        return _value_key(eqn.params["call_jaxpr"])
    return tuple((name, _value_key(value)) for name, value in sorted(eqn.params.items()))


def _array_key(array: Any) -> Hashable:
    if isinstance(array, jax.Ref):
        return _unlike_any()  # The program would write to this one, whatever it holds now.
    host = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return host.dtype, host.shape, hashlib.sha256(host.tobytes()).digest()


def _unlike_any() -> Hashable:
    return object()
