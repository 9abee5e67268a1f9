"""From a description back to a model. It calls only what `names.py` lists or the user gives."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcnn.core.errors import LayerError, inside
from jaxcnn.core.layer import Layer, factory
from jaxcnn.saving import names


class Reader:
    """Builds what a `Writer` described. `original` is as it is there."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], factories: Mapping[str, Callable[..., Layer]]
    ) -> None:
        self._arrays = {key: array for key, array in arrays.items() if key.startswith("settings/")}
        self._factories = {name: _as_factory(name, one) for name, one in factories.items()}

    def layer(self, node: Any, original: Layer | None = None) -> Layer:
        match node:
            case {"kind": str(kind), "settings": dict(settings), "children": dict(children)}:
                container = _look_up(names.CONTAINERS, "layer", kind)
                given = self._settings(settings, original)
                return _call(container, given, **self._children(children, original))
            case {"kind": str(kind), "settings": dict(settings)} if kind not in names.CONTAINERS:
                make = _look_up(names.LAYERS, "layer", kind)
                return _call(make, self._settings(settings, original))
            case {"factory": str(name), "settings": dict(settings), "replaced": dict(replaced)}:
                if name not in self._factories:
                    raise LayerError(
                        f"comes from a factory that is not jaxcnn's. Give it to load_model, as in "
                        f"layers={{{name!r:.60}: function}}.",
                        name[:60],
                    )
                built = _call(self._factories[name], self._settings(settings, original))
                _require_every_argument(built, settings)
                return self._replace(built, replaced)
            case {"original": dict(replaced)} if original:
                return self._replace(original, replaced)
        raise LayerError("is not the description of a layer.")

    def value(self, node: Any, original: Layer | None = None) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case list():
                return tuple(self.value(one, original) for one in node)
            case {"list": list(values)}:
                return list(self.value(values, original))
            case {"dict": list(pairs)}:
                return _attempt(dict, self.value(pairs, original))
            case {"layer": inner}:
                return self.layer(inner, original)
            # Each array serves once, so that the work grows no faster than the file.
            case {"numpy": str(key)} if key in self._arrays:
                return self._arrays.pop(key)
            case {"jax": str(key)} if key in self._arrays:
                return jnp.asarray(self._arrays.pop(key))
            case {"number": float(number), "as": str(dtype)} if "float" in dtype:
                return np.dtype(_look_up(names.DTYPES, "dtype", dtype)).type(number)
            case {"dtype": str(dtype)}:
                return _look_up(names.DTYPES, "dtype", dtype)
            case {"function": str(name)}:
                return _look_up(names.FUNCTIONS, "function", name)
            case {"partial": function, "settings": dict(settings)}:
                return _attempt(functools.partial, self.value(function), **self._settings(settings))
            case {"record": str(name), "settings": dict(settings)}:
                return _call(_look_up(names.RECORDS, "setting", name), self._settings(settings))
            case {"initializer": str(name), "settings": dict(settings)}:
                make = _look_up(names.INITIALIZERS, "initialiser", name)
                return _call(make, self._settings(settings))
        raise LayerError("has a setting that cannot be read.")

    def _settings(self, nodes: dict[str, Any], original: Layer | None = None) -> dict[str, Any]:
        return {name: self.value(node, original) for name, node in nodes.items()}

    def _children(self, nodes: dict[str, Any], original: Layer | None) -> dict[str, Any]:
        children: dict[str, Layer | list[Layer]] = {}
        for keyword, node in nodes.items():
            if isinstance(node, list):
                children[keyword] = [
                    self._child(f"{keyword}_{index}", one, original)
                    for index, one in enumerate(node)
                ]
            else:
                children[keyword] = self._child(keyword, node, original)
        return children

    def _child(self, name: str, node: Any, original: Layer | None) -> Layer:
        with inside(name):
            return self.layer(node, original)

    def _replace(self, layer: Layer, nodes: dict[str, Any]) -> Layer:
        if not nodes:
            return layer
        if layer.rebuild is None or not nodes.keys() <= layer.children.keys():
            raise LayerError(f"had the children {list(nodes)} when it was saved.", layer.kind)
        others = {
            name: self._child(name, node, layer.children[name]) for name, node in nodes.items()
        }
        return layer.rebuild({**layer.children, **others})


def _look_up(table: Mapping[str, Any], noun: str, name: str) -> Any:
    if name not in table:
        raise LayerError(
            f"needs the {noun} {name!r:.60}, which this jaxcnn does not have. If a newer one wrote "
            f"the file, upgrade."
        )
    return table[name]


def _call(function: Callable[..., Any], settings: dict[str, Any], /, **children: Any) -> Any:
    """Call `function` with `settings`, each passed in the way that its parameter needs."""
    signature = inspect.signature(function)
    others = {name: value for name, value in settings.items() if name not in signature.parameters}
    bound = inspect.BoundArguments(signature, OrderedDict(settings))
    return _attempt(lambda: function(*bound.args, **bound.kwargs, **others, **children))


def _attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except LayerError:
        raise
    except Exception as error:  # Settings of the wrong type raise all sorts.
        raise LayerError(f"cannot be built from its settings: {error!s:.200}") from error


def _as_factory(name: str, make: Callable[..., Layer]) -> Callable[..., Layer]:
    """`make` as a factory called `name`, so that its layers can be saved again."""

    @functools.wraps(make)
    def renamed(*args: Any, **kwargs: Any) -> Layer:
        return make(*args, **kwargs)

    renamed.__name__ = name
    return factory(renamed)


def _require_every_argument(built: Layer, settings: dict[str, Any]) -> None:
    """Settings that were listed by hand may leave an argument out, and its default may be wrong."""
    made_by = built.made_by
    assert made_by is not None and made_by.result is not None
    if made_by.result.made_by is not None or made_by.result.kind != built.kind:
        return
    fixed = getattr(inspect.unwrap(made_by.function), "keywords", {})
    given = [*settings, *fixed]
    for name, parameter in inspect.signature(made_by.function).parameters.items():
        if name not in given and parameter.default is not parameter.empty:
            raise LayerError(
                f"was saved without its argument {name!r}, which its settings did not list. Give "
                f"load_model functools.partial({built.kind}, {name}=...).",
                built.kind,
            )
