"""A model as a backbone: a layer that gives the outputs of its inner layers."""

from collections.abc import Iterable, Mapping, Sequence

from jax.extend.core import get_opaque_trace_state

from jaxcnn.core import ops
from jaxcnn.core.combinators import parallel
from jaxcnn.core.errors import LayerError
from jaxcnn.core.fingerprint import fingerprint
from jaxcnn.core.layer import Layer, Params, State, amend, as_layer
from jaxcnn.core.made_by import MadeBy
from jaxcnn.core.mode import Mode
from jaxcnn.core.paths import join, layer_at
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.taps import outputs_by_path, require_reachable
from jaxcnn.core.wrappers import wrapper

#: By path, the output of each call of a layer.
Found = dict[str, list[PyTree]]

#: Wrappers that hand on whatever their layer gives.
_TRANSPARENT = (ops.Frozen, ops.Remat, ops.Shared)


def features(model: Layer, paths: str | Iterable[str]) -> Layer:
    """A layer that gives `{path: output}` for those layers of `model`, and drops what follows them.

    Names, paths and keys stay as in `model`. A `module` on the way keeps all its children. A layer
    that runs more than once gives a tuple.

    Example:
        >>> model = jc.serial(low=jc.conv(4, 3), high=jc.conv(8, 3, stride=2), head=jc.dense(2))
        >>> backbone = jc.features(model, ["low", "high"])
        >>> list(backbone.children), jc.summary(backbone, (1, 8, 8, 1)).output["high"].shape
        (['low', 'high'], (1, 4, 4, 8))
    """
    model = as_layer(model)
    wanted = (paths,) if isinstance(paths, str) else tuple(paths)
    if not wanted:
        raise LayerError("needs at least one path.", "features")
    for path in wanted:
        layer_at(model, path)
    inner = _cut(model, wanted)
    collecting = _collecting(inner, wanted)

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        (_, found), updated = collecting.apply(params, state, x, mode)
        return outputs_by_path(found, wanted), updated

    built = wrapper(
        lambda other: features(other, wanted), ops.Features(wanted), inner, inner.init, apply
    )
    return amend(
        built,
        kind="features",
        settings={"paths": wanted},
        fingerprint=fingerprint(features, wanted, inner={"wrapped": inner.fingerprint}),
        arguments=lambda: [repr(inner), repr(list(wanted))],
        made_by=MadeBy(features, {"model": inner, "paths": wanted}),
    )


def _by_child(paths: Iterable[str]) -> dict[str, list[str]]:
    """For each child that `paths` lead into, the paths from there."""
    inner: dict[str, list[str]] = {}
    for path in filter(None, paths):
        name, _, rest = path.partition("/")
        inner.setdefault(name, []).append(rest)
    return inner


def _cut(layer: Layer, paths: Sequence[str]) -> Layer:
    """`layer` without the parts that none of the outputs at `paths` depends on."""
    if "" in paths:
        return layer
    if isinstance(layer.op, _TRANSPARENT) and layer.wrapped and layer.rewrap:
        return layer.rewrap(_cut(layer.wrapped, paths))
    inner = _by_child(paths)
    if isinstance(layer.op, ops.Serial) and layer.rebuild:
        names = list(layer.children)
        last = max(inner, key=names.index)
        before = {name: layer.children[name] for name in names[: names.index(last)]}
        return layer.rebuild(before | {last: _cut(layer.children[last], inner[last])})
    if isinstance(layer.op, ops.Residual | ops.Parallel | ops.Branches):
        kept = {name: _cut(c, inner[name]) for name, c in layer.children.items() if name in inner}
        return parallel(merge=None, **kept)
    return layer


def _collecting(layer: Layer, paths: Sequence[str]) -> Layer:
    """`layer`, giving `(y, found)`. As outputs, the values can leave a `remat`."""
    inner = _by_child(paths)

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        found: Found = {}
        if not inner:
            y, updated = layer.apply(params, state, x, mode)
        elif isinstance(layer.op, _TRANSPARENT) and layer.wrapped and layer.rewrap:
            around = layer.rewrap(_collecting(layer.wrapped, [path for path in paths if path]))
            pairs, updated = around.apply(params, state, x, mode)
            is_shared = isinstance(layer.op, ops.Shared)
            y = tuple(y for y, _ in pairs) if is_shared else pairs[0]
            for _, more in pairs if is_shared else [pairs]:
                _extend(found, "", more)
        else:
            y, updated = _reporting(layer, inner, found).apply(params, state, x, mode)
        return (y, found | {"": [y]} if "" in paths else found), updated

    return Layer(layer.init, apply, layer.kind)


def _reporting(layer: Layer, inner: Mapping[str, list[str]], found: Found) -> Layer:
    """`layer`, with children that add what they collect to `found`."""
    trace = get_opaque_trace_state()

    def reporter(name: str, child: Layer) -> Layer:
        def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
            require_reachable(trace)
            (y, more), updated = _collecting(child, inner[name]).apply(params, state, x, mode)
            _extend(found, name, more)
            return y, updated

        return wrapper(lambda other: reporter(name, other), None, child, child.init, apply)

    if layer.rebuild is None:
        raise TypeError(f"A {layer.kind} has children, so it needs a rebuild function.")
    return layer.rebuild(
        {n: reporter(n, c) if n in inner else c for n, c in layer.children.items()}
    )


def _extend(found: Found, prefix: str, more: Found) -> None:
    for path, outputs in more.items():
        found.setdefault(join(prefix, path), []).extend(outputs)
