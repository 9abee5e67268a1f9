"""ONNX Runtime at its best: every graph optimisation, fixed shapes and its own layout.

Its blocked convolutions are 2-D, so sequences are images of one row. After a layer norm the
channels stay last and pointwise convolutions are matrix products, as in an exported ConvNeXt.
"""

import math
import os
import time
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from benchmarks.networks import Network, Op, output_shape
from benchmarks.runners import Prepared, Unsupported


class Tensor(NamedTuple):
    name: str
    channels_last: bool = False


class Graph:
    def __init__(self):
        self.nodes, self.constants, self.parameters = [], [], 0
        self._rng = np.random.default_rng(0)

    def constant(self, values: np.ndarray) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def weight(self, *shape: int, fan_in: int = 1) -> str:
        self.parameters += math.prod(shape)
        return self.constant(self._rng.standard_normal(shape, np.float32) / fan_in**0.5)

    def node(self, kind: str, x: Tensor, *others: str, **attributes) -> Tensor:
        name = f"value{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, [x.name, *others], [name], **attributes))
        return x._replace(name=name)

    def with_layout(self, x: Tensor, shape: tuple[int, ...], *, channels_last: bool) -> Tensor:
        if x.channels_last != channels_last and len(shape) > 2:
            last = max(len(shape), 4) - 1
            order = [0, *range(2, last + 1), 1] if channels_last else [0, last, *range(1, last)]
            x = self.node("Transpose", x, perm=order)
        return x._replace(channels_last=channels_last)


def _run(graph: Graph, ops: list[Op], x: Tensor, shape: tuple[int, ...]) -> Tensor:
    for op in ops:
        x, shape = _layer(graph, op, x, shape), output_shape([op], shape)
    return graph.with_layout(x, shape, channels_last=False)


def _layer(graph: Graph, op: Op, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    rank, width = len(shape) - 2, shape[-1]

    def per_axis(value: int, in_one_row: int = 1) -> list[int]:
        return [in_one_row, value] if rank == 1 else [value] * rank

    def window() -> dict[str, list[int]]:
        sizes = {"kernel_shape": per_axis(op.size), "strides": per_axis(op.stride)}
        return {**sizes, "pads": per_axis(op.padding, 0) * 2}

    match op.kind:
        case "dropout":
            return x
        case "relu" | "gelu":
            return graph.node(op.kind.title(), x)
        case "layer_norm":
            x = graph.with_layout(x, shape, channels_last=True)
            return graph.node("LayerNormalization", x, graph.weight(width), graph.weight(width))
        case "dense" | "conv" if op.kind == "dense" or (op.size == 1 and x.channels_last):
            x = graph.node("MatMul", x, graph.weight(width, op.features, fan_in=width))
            return graph.node("Add", x, graph.weight(op.features)) if op.bias else x

    x = graph.with_layout(x, shape, channels_last=False)
    match op.kind:
        case "conv":
            each = (width // op.groups, *per_axis(op.size))
            kernel = graph.weight(op.features, *each, fan_in=math.prod(each))
            bias = [graph.weight(op.features)] if op.bias else []
            return graph.node("Conv", x, kernel, *bias, group=op.groups, **window())
        case "conv_transpose":
            kernel = graph.weight(width, op.features, *per_axis(op.size), fan_in=width)
            bias = graph.weight(op.features)
            return graph.node("ConvTranspose", x, kernel, bias, strides=per_axis(op.size))
        case "max_pool":
            return graph.node("MaxPool", x, **window())
        case "avg_pool":
            return graph.node("AveragePool", x, **window())
        case "batch_norm":
            learned = graph.weight(width), graph.weight(width)
            moments = graph.constant(np.zeros(width)), graph.constant(np.ones(width))
            return graph.node("BatchNormalization", x, *learned, *moments)
        case "add" | "concat":
            first, *others = (_run(graph, branch, x, shape) for branch in op.branches)
            axis = {"axis": 1} if op.kind == "concat" else {}
            return graph.node(op.kind.title(), first, *(end.name for end in others), **axis)
        case "flatten":
            return graph.node("Flatten", x)
        case "global_pool":
            return graph.node("Flatten", graph.node("GlobalAveragePool", x))
    raise Unsupported(op.kind)


def open_session(model: bytes | str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = os.cpu_count()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def prepare(network: Network, job: str, dtype: str) -> Prepared:
    if job not in ("infer", "infer-1") or dtype != "float32":
        raise Unsupported(job)
    batch, *size, channels = network.shape
    size = [1, *size] if len(size) == 1 else size
    shape = (1 if job == "infer-1" else batch, channels, *size)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)

    graph = Graph()
    y = _run(graph, network.ops, Tensor("x"), network.shape)
    inputs = [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)]
    outputs = [onnx.helper.make_tensor_value_info(y.name, onnx.TensorProto.FLOAT, None)]
    whole = onnx.helper.make_graph(graph.nodes, "network", inputs, outputs, graph.constants)
    opsets = [onnx.helper.make_opsetid("", 20)]
    model = onnx.helper.make_model_gen_version(whole, opset_imports=opsets)
    session = open_session(model.SerializeToString())
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output(y.name)

    def run() -> float:
        began = time.perf_counter()
        session.run_with_iobinding(binding)
        return time.perf_counter() - began

    return Prepared(run, graph.parameters, onnxruntime.__version__, "cpu")
