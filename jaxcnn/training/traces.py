"""A traced function as a value, which can be compared and which owns all that it reads."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    jaxpr_as_fun,
    primitives,
    subjaxprs,
)

from jaxcnn.core.mode import is_key
from jaxcnn.core.shapes import PyTree

_CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def trace_key(traced: jax.stages.Traced) -> Hashable:
    """Every operation of `traced`, with its settings and the contents of its constants.

    What is not understood here, such as a callback, counts by its own equality. At worst that
    tells two equal traces apart.
    """
    return jax.tree.structure(traced.out_info), _value_key(traced.jaxpr)


def count_operations(jaxpr: Jaxpr) -> int:
    """The number of operations, those inside loops and calls included."""
    return len(jaxpr.eqns) + sum(map(count_operations, subjaxprs(jaxpr)))


def has_constants(value: Any) -> bool:
    """Whether `value` is a trace that closed over arrays, itself or in a function that it calls."""
    if not isinstance(value, ClosedJaxpr):
        return False
    settings = (setting for eqn in value.eqns for setting in eqn.params.values())
    return bool(value.consts) or any(map(has_constants, settings))


def with_own_constants(traced: jax.stages.Traced) -> Callable[..., PyTree]:
    """The traced function, reading copies of the arrays that it closed over.

    A program reads such arrays where they lie, though their owner may change or donate them. And
    while it holds JAX's float32 form of a float64 array, new traces get that form too.
    """
    structure = jax.tree.structure(traced.out_info)
    run = jaxpr_as_fun(_copy_constants(traced.jaxpr))
    return lambda *args: jax.tree.unflatten(structure, run(*jax.tree.leaves(args)))


def _copy_constants(value: Any) -> Any:
    if not has_constants(value):
        return value
    eqns = [
        eqn.replace(params={name: _copy_constants(item) for name, item in eqn.params.items()})
        for eqn in value.eqns
    ]
    return ClosedJaxpr(value.jaxpr.replace(eqns=eqns), list(map(_copy, value.consts)))


def _copy(array: Any) -> Any:
    if isinstance(array, jax.Ref):
        return array
    return (
        jax.device_put(array, may_alias=False) if isinstance(array, jax.Array) else np.array(array)
    )


def _value_key(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _jaxpr_key(value.jaxpr), tuple(map(_array_key, value.consts))
    if isinstance(value, Jaxpr):
        return _jaxpr_key(value)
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


def with_numbers_as_arguments(fn: Callable[[], Any]) -> tuple[Callable[[list], Any], list]:
    """`fn` as a function of the numbers and arrays that it holds, with those.

    Functions that differ only in their values then have one trace, and so share a program.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    variables, values = list(closed.jaxpr.constvars), list(closed.consts)

    def as_variable(atom: Any) -> Var:
        if not isinstance(atom, Literal):
            return atom
        variables.append(Var(atom.aval))
        values.append(atom.val)
        return variables[-1]

    equations = [eqn.replace(invars=list(map(as_variable, eqn.invars))) for eqn in closed.eqns]
    jaxpr = closed.jaxpr.replace(constvars=[], invars=variables, eqns=equations)

    def evaluate(values: list) -> Any:
        results = jax.core.eval_jaxpr(jaxpr, [], *values)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return evaluate, values
