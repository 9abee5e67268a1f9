"""From a model to its description, which JSON can hold. `docs/file-format.md` gives the form."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxcnn.core.errors import LayerError, inside
from jaxcnn.core.layer import Layer
from jaxcnn.core.made_by import same_but_for_children
from jaxcnn.core.mode import is_key
from jaxcnn.core.printing import format_value
from jaxcnn.data.images import ImageReader, image_reader
from jaxcnn.saving import names
from jaxcnn.saving.names import name_in

Node = dict[str, Any]

_ADVICE = (
    "A model file holds no code. Make the layer in a function with the decorator @jc.factory, "
    "whose arguments are plain values, and give that function to jc.load_model in layers=."
)


class Writer:
    """Describes layers and settings, and gathers the arrays among them.

    Inside the work of a user's factory, `original` is the layer that the factory put at that path.
    Only what differs from it is described.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self._factories: dict[tuple[str, type], Any] = {}

    def layer(self, layer: Layer, original: Layer | None = None) -> Node:
        if original and same_but_for_children(layer, original):
            return {"original": self._replaced(layer, original)}
        made_by = layer.made_by
        if made_by is None:
            return self._named_by_hand(layer)
        kind = name_in(names.LAYERS, made_by.function)
        if kind is None and made_by.result is None:
            raise LayerError(f"cannot be saved. {_ADVICE}", layer.kind)
        try:
            settings = self.settings(made_by.settings, original)
        except LayerError as error:
            error.layer = error.layer or layer.kind
            raise
        if kind is None:
            assert made_by.result is not None
            name = self._claim(made_by.function.__name__, inspect.unwrap(made_by.function))
            replaced = self._replaced(layer, made_by.result)
            return {"factory": name, "settings": settings, "replaced": replaced}
        if kind in names.CONTAINERS:
            return {"kind": kind, "settings": settings, "children": self._children(layer, original)}
        return {"kind": kind, "settings": settings}

    def settings(self, settings: Mapping[str, Any], original: Layer | None = None) -> Node:
        described = {}
        for name, value in settings.items():
            try:
                described[name] = self.value(value, original)
            except UnstorableError as error:
                raise LayerError(f"cannot be saved: its {name} {error} {_ADVICE}") from None
        return described

    def value(self, value: Any, original: Layer | None = None) -> Any:
        def each(values: Any) -> list[Any]:
            return [self.value(one, original) for one in values]

        def by_name(values: Mapping[str, Any]) -> Node:
            return dict(zip(values, each(values.values()), strict=True))

        # Exact types, as a subclass would come back as its base.
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is tuple:
            return each(value)
        if type(value) is list:
            return {"list": each(value)}
        if type(value) is dict:
            return {"dict": each(value.items())}
        if isinstance(value, Layer):
            return {"layer": self.layer(value, original)}
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return self._array(value)
        if dtype := _dtype_name(value):
            return {"dtype": dtype}
        if name := name_in(names.FUNCTIONS, value):
            return {"function": name}
        if type(value) is functools.partial and not value.args:
            return {"partial": self.value(value.func), "settings": by_name(value.keywords)}
        if record := _as_record(value):
            return {"record": record[0], "settings": by_name(record[1])}
        if initializer := _as_initializer(value):
            return {"initializer": initializer[0], "settings": by_name(initializer[1])}
        if callable(value):
            raise UnstorableError(f"holds a function of your own, {format_value(value):.60}.")
        raise UnstorableError(f"holds a {type(value).__name__}, which is not a plain value.")

    def _array(self, array: Any) -> Any:
        if isinstance(array, jax.core.Tracer):
            raise UnstorableError("is a traced value.")
        if isinstance(array, np.integer | np.bool_ | np.str_):
            return array.item()
        is_plain = not (is_key(array) or np.ma.isMaskedArray(array) or np.iscomplexobj(array))
        if not (is_plain and array.dtype.name in names.DTYPES):
            raise UnstorableError(f"holds an array of {array.dtype}, not one of plain numbers.")
        if isinstance(array, np.generic):
            return {"number": float(array), "as": array.dtype.name}
        key = f"settings/{len(self.arrays)}"
        self.arrays[key] = array
        return {"jax" if isinstance(array, jax.Array) else "numpy": key}

    def _children(self, layer: Layer, original: Layer | None) -> Node:
        nodes = {}
        for name, child in layer.children.items():
            with inside(name):
                nodes[name] = self.layer(child, original)
        assert layer.made_by is not None
        if layer.made_by.keywords is None:
            return nodes
        return {
            keyword: nodes[members] if isinstance(members, str) else [nodes[n] for n in members]
            for keyword, members in layer.made_by.keywords.items()
        }

    def _replaced(self, layer: Layer, original: Layer) -> Node:
        """Those children of `layer` that are no longer as in `original`."""
        nodes = {}
        for name, child in layer.children.items():
            with inside(name):
                nodes[name] = self.layer(child, original.children[name])
        return {name: node for name, node in nodes.items() if node != {"original": {}}}

    def _named_by_hand(self, layer: Layer) -> Node:
        """A `Layer` whose `kind` and `settings` are the name and the arguments of its factory."""
        apply = layer.unchecked_apply
        is_defined_there = f".{layer.kind}.<locals>." in f".{getattr(apply, '__qualname__', '')}"
        if not is_defined_there or layer.kind in names.LAYERS or layer.children or layer.arguments:
            raise LayerError(
                f"cannot be saved, since it is code of your own. {_ADVICE}", layer.kind
            )
        name = self._claim(layer.kind, apply.__code__)
        return {"factory": name, "settings": self.settings(layer.settings), "replaced": {}}

    def _claim(self, name: str, factory: Any) -> str:
        if self._factories.setdefault((name, type(factory)), factory) is not factory:
            raise LayerError(
                "cannot be saved: an earlier layer comes from another factory of the same name, so "
                "load_model could not tell them apart. Rename one.",
                name,
            )
        return name


class UnstorableError(ValueError):
    """A value that a model file cannot hold. Its message follows the value's name."""


def _dtype_name(value: Any) -> str | None:
    is_scalar_type = isinstance(value, type) and (
        value in (bool, int, float)
        or issubclass(value, np.generic)
        or name_in(names.DTYPES, value) is not None
    )
    name = np.dtype(value).name if is_scalar_type or isinstance(value, np.dtype) else None
    return name if name in names.DTYPES else None


def _as_record(value: Any) -> tuple[str, dict[str, Any]] | None:
    """For one of our dataclasses: the name of what makes it, and the arguments."""
    name = name_in(names.RECORDS, image_reader if type(value) is ImageReader else type(value))
    if name is None:
        return None
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if type(value) is ImageReader:
        fields["size"] = fields.pop("height"), fields.pop("width")
    return name, fields


def _as_initializer(value: Any) -> tuple[str, dict[str, Any]] | None:
    """For an initialiser that one of JAX's functions made: that function's name, and arguments."""
    if not inspect.isfunction(value):
        return None
    for name, make in names.INITIALIZERS.items():
        if any(value.__code__ is constant for constant in make.__code__.co_consts):
            # Its arguments live on as its free variables, and as the default of its own `dtype`.
            defaults = {n: p.default for n, p in inspect.signature(value).parameters.items()}
            known = defaults | dict(inspect.getclosurevars(value).nonlocals)
            needed = inspect.signature(make).parameters
            return (name, {n: known[n] for n in needed}) if needed.keys() <= known.keys() else None
    return None
