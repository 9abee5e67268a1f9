"""A whole ONNX file: its inputs, outputs, weights and metadata."""

import json
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer
from jaxcnn.core.paths import flatten_paths, join
from jaxcnn.core.shapes import PyTree
from jaxcnn.io.class_names import require_one_for_each_output
from jaxcnn.io.onnx.graph import Graph, declare, require_room
from jaxcnn.io.onnx.rules import RULES
from jaxcnn.io.onnx.tracing import FreeSize, Traced, trace_model
from jaxcnn.io.onnx.translator import Translator, Untranslatable
from jaxcnn.io.onnx.values import Value

#: The first with `Gelu`.
OPSET = 20


def serialize(
    model: Layer,
    forward: Callable[[PyTree, PyTree], PyTree],
    weights: tuple[PyTree, PyTree],
    x: PyTree,
    *,
    classes: Sequence[str] | None,
    free_size: bool,
) -> bytes:
    """The file for `forward(weights, x)`, where `weights` are `model`'s params and state."""
    require_room(4 * sum(np.size(leaf) for leaf in jax.tree.leaves(weights)))
    traced = trace_model(forward, weights, x, free_size)
    if classes is not None and _are_logits(traced.outputs):
        require_one_for_each_output(classes, traced.outputs.shape[-1])
    try:
        proto = _translate(traced, weights, x)
    except Untranslatable as error:
        path, layer = _layer_in(model, error.scope)
        problem = (
            f"uses the JAX operation {error.operation}, which jaxcnn cannot translate to ONNX. "
            f"Write it with other operations, or export to a .jax file."
        )
        raise LayerError(problem, layer.kind, path) from error.__cause__

    if classes is not None:
        onnx.helper.set_model_props(proto, {"classes": json.dumps(list(classes))})
    content = proto.SerializeToString()
    del proto  # The checker makes a copy of its own.
    onnx.checker.check_model(content, full_check=True)
    return content


def _translate(traced: Traced, weights: tuple[PyTree, PyTree], x: PyTree) -> onnx.ModelProto:
    translator = Translator(RULES)
    graph, tensors = translator.graph, translator.tensors
    input_names = [graph.new_name(name) for name in _names(x, "input")]
    output_names = [graph.new_name(name) for name in _names(traced.outputs, "output")]

    labelled = [pair for tree in weights for pair in flatten_paths(tree).items()]
    pairs = zip(labelled, traced.jaxpr.in_avals, strict=False)
    values = [Value.like(array, leaf, path) for (path, leaf), array in pairs]
    size_names, inputs = {}, []
    for size in traced.sizes:
        number, axis = size.places[0]
        graph.variables[size.name] = input_names[number], axis, size.multiple
        size_names[str(traced.inputs[number].shape[axis])] = size.name
    for number, (name, array) in enumerate(zip(input_names, traced.inputs, strict=True)):
        value = Value.like(array)
        # NumPy has no bfloat16, so most callers could not give one.
        given = array if array.dtype in (jnp.float16, jnp.float64) else value
        inputs.append(declare(name, given, size_names))
        for size in traced.sizes:
            if size.rule and size.places[0][0] == number:
                name = _guarded(graph, name, size)
        tensors.put(value, graph.cast(name, given.dtype, value.dtype))
        values.append(value)

    results = translator.run(traced.jaxpr, values)
    _name_outputs(graph, [tensors.whole(value) for value in results], output_names)
    outputs = [declare(n, y, size_names) for n, y in zip(output_names, results, strict=True)]
    require_room(sum(array.nbytes for array in graph.constants.values()))
    rules = "; ".join(size.rule for size in traced.sizes if size.rule)
    proto = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(graph.nodes, "model", inputs, outputs, doc_string=rules or None),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="jaxcnn",
    )
    # The weights go in last, since each `make_` function copies what it is given.
    for name, constant in graph.constants.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(constant, name))
    return proto


def _names(tree: PyTree, role: str) -> list[str]:
    """A name for each leaf: `input`, `input_0` and `input_1`, or a dict's keys."""
    paths = [
        jax.tree_util.keystr(path, simple=True, separator="_")
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    if isinstance(tree, dict) or hasattr(tree, "_fields"):
        return [path or role for path in paths]
    return [f"{role}_{path}" if path else role for path in paths]


def _guarded(graph: Graph, name: str, size: FreeSize) -> str:
    """The input, after a node that fails, with the rule as its name, if a size breaks the rule."""
    axis = size.places[0][1]
    length, zero = graph.length(name, axis), graph.sizes([0])
    short = graph.add("Sub", graph.sizes([size.least]), length)
    fault = graph.add("Max", short, graph.add("Mod", length, graph.sizes([size.multiple])))
    start = graph.add("Gather", zero, fault, name=size.rule)
    return graph.add("Slice", name, start, length, graph.sizes([axis]))


def _name_outputs(graph: Graph, tensors: list[str], names: list[str]) -> None:
    for tensor, name in zip(tensors, names, strict=True):
        last = graph.nodes[-1] if graph.nodes else None
        if last and last.output == [tensor] and tensors.count(tensor) == 1:
            last.output[0] = name
        else:
            graph.nodes.append(onnx.helper.make_node("Identity", [tensor], [name], name))


def _layer_in(model: Layer, scope: str) -> tuple[str, Layer]:
    """The innermost layer that a name scope is in. JAX adds names, and wraps some: `vmap(name)`."""
    path = ""
    for part in scope.split("/"):
        name = part if part in model.children else re.sub(r"\w+\(|\)", "", part)
        if name in model.children:
            path, model = join(path, name), model.children[name]
    return path, model


def _are_logits(y: PyTree) -> bool:
    return hasattr(y, "shape") and y.ndim > 1 and jnp.issubdtype(y.dtype, jnp.floating)
