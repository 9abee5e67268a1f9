"""Our kernels that ONNX has an operator for. Any other is translated from its plain form."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcnn.io.onnx import resizing
from jaxcnn.io.onnx.operators import operator, operators, shaped
from jaxcnn.io.onnx.values import Value
from jaxcnn.kernels import cells
from jaxcnn.kernels.activations import ACTIVATIONS
from jaxcnn.kernels.block import Block
from jaxcnn.kernels.layer_norm import LayerNorm
from jaxcnn.kernels.paired import Arrays, Joined, plainly
from jaxcnn.kernels.recurrence import Recurrence
from jaxcnn.kernels.upsample import Upsample

#: Each cell's operator, and which of our gates stands in each of its places.
_CELLS: dict[type, tuple[str, tuple[int, ...]]] = {
    cells.Simple: ("RNN", (0,)),
    cells.Gated: ("GRU", (1, 0, 2)),
    cells.LongShortTerm: ("LSTM", (0, 3, 1, 2)),
}


def standard_form(inputs: list[Value], *, step: Any, names: tuple[str, ...]) -> Callable[..., Any]:
    """A function that gives the results of a use of `paired_p`."""
    values = dict(zip(names, inputs, strict=True))
    is_floats = inputs[0].dtype == jnp.float32
    form = _choose(step, values) if is_floats else None
    if form is None:
        return functools.partial(plainly, step=step, names=names)

    def in_order(*arrays: Array) -> list[Array]:
        operands = dict(zip(names, arrays, strict=True))
        results = form(operands)
        return [results[name] for name in step.shapes(operands)]

    return in_order


def _choose(step: Any, values: dict[str, Value]) -> Callable[[Arrays], Arrays] | None:
    epsilon = values["epsilon"].number if "epsilon" in values else None
    match _forward_function(step):
        case Joined() as joined:
            return joined.apart
        case Block() as block if block.prologue.norm == "given" and epsilon is not None:
            return functools.partial(_batch_norm, block, epsilon)
        case LayerNorm() as norm if epsilon is not None:
            return functools.partial(_layer_norm, norm, epsilon)
        case Upsample() as upsample:
            return functools.partial(_upsample, upsample)
        case Recurrence() as recurrence:
            return functools.partial(_recurrence, recurrence)
    # A group norm is a batch norm under `vmap`, with the same weights for every sample.
    if epsilon is not None and getattr(step, "mapped", set()) - {"skip", "mean", "var"} == {"x"}:
        match _forward_function(step.inner):
            case Block(operation=None) as block if block.prologue.norm == "batch":
                return functools.partial(_group_norm, block, epsilon)
    return None


def _forward_function(step: Any) -> Any:
    """The function whose results are all that `step` gives, if there is one."""
    return None if getattr(step, "saving", True) else step.function


def _after_norm(block: Block, operands: Arrays, normalized: Array) -> Arrays:
    rest = replace(block, prologue=replace(block.prologue, norm=None))
    return rest.plain(operands | {"x": normalized})


def _batch_norm(block: Block, epsilon: float, operands: Arrays) -> Arrays:
    x, *rows = (operands[name] for name in ("x", "scale", "shift", "mean", "var"))
    y = operator("BatchNormalization", x, *rows, result=x, channels_first=True, epsilon=epsilon)
    return _after_norm(block, operands, y)


def _group_norm(block: Block, epsilon: float, operands: Arrays) -> Arrays:
    x, scale, shift = (operands[name] for name in ("x", "scale", "shift"))
    norm = functools.partial(operator, "InstanceNormalization", epsilon=epsilon)
    if block.prologue.group_size == 1 and x.ndim > 2:
        return _after_norm(block, operands, norm(x, scale, shift, result=x, channels_first=True))
    # ONNX's own group norm is newer than our opset.
    batch, *size, channels = x.shape
    group_size, by_channel = block.prologue.group_size, jnp.moveaxis(x, -1, 1)
    groups = channels // group_size
    rows = by_channel.reshape(batch, groups, group_size * math.prod(size[:1]), *size[1:])
    rows = norm(rows, jnp.ones(groups, x.dtype), jnp.zeros(groups, x.dtype), result=rows)
    y = jnp.moveaxis(rows.reshape(by_channel.shape), 1, -1)
    return _after_norm(block, operands, y * scale + shift)


def _layer_norm(norm: LayerNorm, epsilon: float, operands: Arrays) -> Arrays:
    x, scale, shift = (operands[name] for name in ("x", "scale", "shift"))
    y = operator("LayerNormalization", x, scale, shift, result=x, axis=-1, epsilon=epsilon)
    if norm.activation:
        y = ACTIVATIONS[norm.activation].plain(y, operands.get("parameter"))
    return {"y": y}


def _upsample(upsample: Upsample, operands: Arrays) -> Arrays:
    return {"y": resizing.enlarge(operands["x"], upsample.factors, linear=upsample.linear)}


def _recurrence(recurrence: Recurrence, operands: Arrays) -> Arrays:
    cell, x = recurrence.cell, operands["x"]
    kind, order = _CELLS[type(cell)]
    attributes: dict[str, Any] = {"direction": "reverse" if recurrence.reverse else "forward"}
    if isinstance(cell, cells.Simple):
        attributes["activations"] = (str(cell.activation).title(),)
    if isinstance(cell, cells.Gated):
        attributes["linear_before_reset"] = 1

    def by_gates(name: str) -> Array:
        weight = operands.get(name, jnp.zeros(cell.gates * recurrence.features, x.dtype))
        gates = jnp.split(weight.T, cell.gates)
        return jnp.concatenate([gates[index] for index in order])[None]

    carry = [operands[name][None] for name in cell.carried]
    steps = shaped(carry[0][None], {0: x.shape[1]})
    y, *ends = operators(
        kind,
        x.swapaxes(0, 1),
        by_gates("kernel"),
        by_gates("recurrent_kernel"),
        jnp.concatenate([by_gates("bias"), by_gates("recurrent_bias")], 1),
        None,
        *carry,
        results=[steps, *carry],
        hidden_size=recurrence.features,
        **attributes,
    )
    return {"y": y.squeeze(1).swapaxes(0, 1), "y_memory": ends[-1].squeeze(0)}
