"""From a jaxpr to one flat run of steps, with its calls inlined and its constants worked out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from jaxcnn.core.paths import join
from jaxcnn.io.onnx import constants, kernels, resizing
from jaxcnn.io.onnx.values import Step, Value

#: Primitives that only call a jaxpr, and the params that may hold it.
_CALLS = {
    *("jit", "closed_call", "eval_jaxpr", "remat2", "composite", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}
_BODIES = "jaxpr", "call_jaxpr", "call"
#: Primitives that give back their operands.
_IDENTITIES = {
    *("copy", "stop_gradient", "name", "optimization_barrier", "device_put"),
    *("sharding_constraint", "reshard", "layout_constraint", "xla_metadata_value"),
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def trace(fn: Callable[..., Any], inputs: Sequence[Value]) -> Any:
    """The jaxpr of one of our own functions, whatever checks the user has turned on."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jax.make_jaxpr(fn)(*(value.type for value in inputs))


def inline(jaxpr: Any, inputs: Sequence[Value], scope: str = "") -> list[Value]:
    """The outputs of a jaxpr, open or closed."""
    captured = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, constant in zip(jaxpr.constvars, captured, strict=True):
        values[var] = Value.like(var.aval, constant)

    def read(var: Any) -> Value:
        return Value.like(var.aval, var.val) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        if equation.outvars:  # The others, such as `debug.print`, have only effects.
            inner = join(scope, str(equation.source_info.name_stack))
            outputs = _outputs(equation, list(map(read, equation.invars)), inner)
            values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _outputs(equation: JaxprEqn, inputs: list[Value], scope: str) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    outputs = [Value.like(var.aval) for var in equation.outvars]
    if name in _IDENTITIES:
        return inputs
    if name == "jaxcnn_kernel":
        form = kernels.standard_form(inputs, **params)
        found = inline(trace(form, inputs), inputs, scope)
        for value, declared in zip(found, outputs, strict=True):
            value.shape = declared.shape  # JAX may spell the same free size in another way.
        return found
    if name in _CALLS:
        body = next(params[key] for key in _BODIES if key in params)
        if resize := resizing.recognise(equation):
            body = trace(resize, inputs)
        return inline(body, inputs, scope)
    if name == "call_hi_primitive":  # One that JAX itself lowers to simpler ones.
        lower = functools.partial(equation.primitive.to_lojax, **params)
        return inline(trace(lower, inputs), inputs, scope)
    if name == "cond" and inputs[0].number is not None:
        return inline(params["branches"][inputs[0].number], inputs[1:], scope)
    if _changes_nothing(name, inputs, outputs[0]):
        return inputs[:1]
    known = constants.evaluate(equation, inputs)
    return known or Step(name, inputs, dict(params), outputs, scope).outputs


def _changes_nothing(name: str, inputs: list[Value], output: Value) -> bool:
    if not inputs or (inputs[0].shape, inputs[0].dtype) != (output.shape, output.dtype):
        return False
    if name in _NEUTRAL:
        return inputs[1].number == _NEUTRAL[name]
    return name == "convert_element_type"
