"""Folding biases, batch norms and channels' scales into the convolution or dense layer before."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcnn.core.paths import join
from jaxcnn.io.onnx.values import Step, Value, count_uses, steps_for
from jaxcnn.kernels.conv.problem import Direction


def fold_into_weights(outputs: Sequence[Value]) -> None:
    """A `jaxcnn_conv` step that takes in what follows it gains a third input, its bias."""
    uses = count_uses(outputs)
    for step in steps_for(outputs):
        varied = [value for value in step.inputs if value.constant is None]
        if len(varied) != 1 or uses[varied[0]] != 1 or varied[0].shape != step.outputs[0].shape:
            continue
        conv = varied[0].made_by("jaxcnn_conv")
        if conv and _has_fixed_weights(conv):
            with np.errstate(all="ignore"):
                _fold(conv, step)


def _has_fixed_weights(conv: Step) -> bool:
    kernel, problem = conv.inputs[1], conv.params["conv"]
    is_plain = conv.params["direction"] is Direction.OUTPUT and kernel.shape == problem.kernel_shape
    return is_plain and kernel.constant is not None


def _fold(conv: Step, step: Step) -> None:
    x, kernel, *biases = conv.inputs
    affine = _as_affine(step, conv.outputs[0])
    if affine is None or not all(np.isfinite(part).all() for part in affine):
        return
    scale, shift = affine
    if np.any(scale != 1):
        kernel = Value.like(kernel, kernel.constant * np.asarray(scale, kernel.dtype), kernel.label)
    row = (biases[0].constant if biases else np.zeros(kernel.shape[-1])) * scale + shift
    label = kernel.label and join(kernel.label.rpartition("/")[0], "bias")
    bias = Value.like(Value(row.shape, kernel.dtype), row, label)
    Step(conv.name, [x, kernel, bias], conv.params, step.outputs, conv.scope)


def _as_affine(step: Step, x: Value) -> tuple[Any, Any] | None:
    """Each channel's `scale` and `shift`, if `step` gives `x * scale + shift`."""
    constants = [value.constant for value in step.inputs if value is not x]
    if step.name == "onnx" and step.params["kind"] == "BatchNormalization":
        scale, shift, mean, var = (row.astype(np.float64) for row in constants)
        gain = scale / np.sqrt(var + dict(step.params["attributes"])["epsilon"])
        return gain, shift - mean * gain
    if step.name not in ("add", "sub", "mul", "div") or set(constants[0].shape[:-1]) - {1}:
        return None
    row = constants[0].ravel().astype(np.float64)
    forms = {"add": (1, row), "mul": (row, 0)}
    if step.inputs[0] is x:
        forms |= {"sub": (1, -row), "div": (1 / row, 0)}
    return forms.get(step.name)
