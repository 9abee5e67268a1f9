"""A table of a model's layers, made without allocating a weight."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxcnn.analysis.flops import count_flops
from jaxcnn.analysis.receptive import receptive_fields
from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, afresh, as_layer, init_shapes, output_shape
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.paths import flatten_paths, join, leaves_under, walk
from jaxcnn.core.shapes import PyTree, abstract, describe
from jaxcnn.core.taps import call_shapes, thaw
from jaxcnn.tables import format_table


class Row(NamedTuple):
    path: str
    kind: str
    #: Both are `None` for a layer that runs only in training.
    input: PyTree
    output: PyTree
    params: int
    flops: int
    #: Empty where it cannot be known, as after a layer with no `op`.
    receptive_field: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` found; print it.

    `rows` has one entry for each layer without children, and one for each module whose forward
    function has FLOPs of its own.
    """

    rows: list[Row]
    output: PyTree
    trainable_params: int

    @property
    def total_params(self) -> int:
        """The number of weights. Frozen ones count; running statistics do not."""
        return sum(row.params for row in self.rows)

    @property
    def total_flops(self) -> int:
        """Two for each multiply-add of a matmul or a convolution, for one pass of the batch."""
        return sum(row.flops for row in self.rows)

    def __repr__(self) -> str:
        rows = [
            (
                row.path or row.kind,
                "training only" if row.input is None else describe(row.output),
                f"{row.params:,}" if row.params else "",
                f"{row.flops:,}" if row.flops else "",
                "×".join(map(str, row.receptive_field)),
            )
            for row in self.rows
        ]
        rows.append(("total", "", f"{self.total_params:,}", f"{self.total_flops:,}", ""))
        if self.trainable_params != self.total_params:
            rows.append(("trainable", "", f"{self.trainable_params:,}", "", ""))
        return format_table(("layer", "output", "params", "FLOPs", "receptive field"), rows, 2)


def summary(model: Layer, x: PyTree) -> Summary:
    """Each layer's path, output shape, parameters, FLOPs and receptive field, for input like `x`.

    Example:
        >>> found = jc.summary(jc.serial(jc.conv(8, 3), jc.max_pool(2)), (1, 28, 28, 1))
        >>> found.total_params, found.rows[-1].receptive_field
        (80, (4, 4))
    """
    model, x = as_layer(model), abstract(x)
    thawed = thaw(model)
    params, state = init_shapes(model, x)
    weights = flatten_paths(init_shapes(thawed, x)[0])
    calls, output = call_shapes(model, x), output_shape(model, params, state, x)
    fields = receptive_fields(model, calls, x)

    @functools.cache
    def flops(path: str) -> int:
        return sum(_flops(thawed[path], given) for given, _ in calls.get(path, []))

    rows = []
    for path, layer in walk(thawed):
        given, result = calls[path][0] if path in calls else (None, None)
        kind = layer.core.kind
        if not layer.children:
            size = _size(leaves_under(weights, path))
            rows.append(Row(path, kind, given, result, size, flops(path), fields.get(path, ())))
        elif isinstance(layer.core.op, ops.Module | ops.Branches):
            own = flops(path) - sum(flops(join(path, name)) for name in layer.children)
            if own > 0:
                rows.append(Row(path, kind, given, result, 0, own, ()))
    return Summary(rows, output, _size(params))


def _flops(layer: Layer, x: PyTree) -> int:
    arguments = *init_shapes(layer, x), x, eval_mode(jax.random.key(0))
    return count_flops(jax.make_jaxpr(afresh(layer.apply))(*arguments).jaxpr)


def _size(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
