"""The node for a use of `operators.operator`."""

from typing import Any

import numpy as np

from jaxcnn.io.onnx.operators import OPERAND, Axes
from jaxcnn.io.onnx.tensors import Order, channels_first
from jaxcnn.io.onnx.translator import Rule, Translator
from jaxcnn.io.onnx.values import Step

#: Operators that do arithmetic, which runtimes have for few integer types.
_ARITHMETIC = "Reduce", "Arg", "TopK", "CumSum", "MatMul", "ScatterElements"
#: The places of the inputs and the outputs that must be int64.
_INDEX_INPUTS = {"Slice": (1, 2)}
_INDEX_OUTPUTS = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    """A dtype that holds all of `dtype`'s values, and that runtimes can compute in."""
    if dtype.kind == "f":
        return dtype
    if dtype.itemsize < 4:
        return np.dtype(np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def _node(translator: Translator, step: Step) -> None:
    graph, tensors, kind = translator.graph, translator.tensors, step.params["kind"]
    arguments, attributes = step.params["arguments"], dict(step.params["attributes"])
    ndim = step.inputs[0].ndim
    follows_layout = any(isinstance(one, Axes) for one in (*arguments, *attributes.values()))
    laid_out = [value for value in step.inputs if value.ndim == ndim]
    order: Order | None = tensors.order(laid_out, ndim) if follows_layout else None
    if step.params["channels_first"]:
        order, laid_out = channels_first(ndim), step.inputs[:1]

    def placed(axes: Axes) -> Any:
        assert order is not None
        return np.array(np.argsort(order)[np.array(axes.axes, int)], np.int64)

    def computed_in(dtype: np.dtype, is_index: bool) -> np.dtype:
        if is_index:
            return np.dtype(np.int64)
        return arithmetic_dtype(dtype) if kind.startswith(_ARITHMETIC) else dtype

    inputs, operands = [], list(step.inputs)
    for place, argument in enumerate(arguments):
        if argument is OPERAND:
            value = operands.pop(0)
            name = tensors.whole(value, order if value in laid_out else None)
            dtype = computed_in(value.dtype, place in _INDEX_INPUTS.get(kind, ()))
            inputs.append(graph.cast(name, value.dtype, dtype))
        elif isinstance(argument, Axes):
            inputs.append(graph.constant(placed(argument)))
        else:
            inputs.append("" if argument is None else graph.sizes(argument))

    attributes = {
        name: placed(setting).tolist() if isinstance(setting, Axes) else setting
        for name, setting in attributes.items()
    }
    layer = next((value.label.rpartition("/")[0] for value in step.inputs if value.label), "")
    names = graph.add_with_outputs(kind, inputs, len(step.outputs), layer, attributes)
    for place, (output, name) in enumerate(zip(step.outputs, names, strict=True)):
        dtype = computed_in(output.dtype, place == _INDEX_OUTPUTS.get(kind))
        tensors.put(output, graph.cast(name, dtype, output.dtype), order)


def _free_size(translator: Translator, step: Step) -> None:
    graph, (output,) = translator.graph, step.outputs
    size = graph.cast(graph.sizes([step.params["dim"]]), np.dtype(np.int64), output.dtype)
    translator.tensors.put(output, size, [None])


RULES: dict[str, Rule] = {"onnx": _node, "dim_as_value": _free_size}
