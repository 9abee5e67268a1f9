"""The call that made a layer, which a model file stores in the layer's place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcnn.core.layer import Layer

#: For each keyword of a container, the name of its child, or the names of its list of children.
Keywords = Mapping[str, str | list[str]]


@dataclass(frozen=True, eq=False)
class MadeBy:
    """`function(**settings)`. A container is also given its children, as they are now."""

    function: Callable[..., Layer]
    settings: Mapping[str, Any]
    #: `None` if each child is passed under its own name.
    keywords: Keywords | None = None
    #: For a factory: what it gave, before any of the layers inside were replaced.
    result: Layer | None = None


def same_but_for_children(layer: Layer, other: Layer) -> bool:
    """Whether the two came from one call. Their starting weights and their children may differ."""
    if list(layer.children) != list(other.children):
        return False
    if layer.made_by is None or other.made_by is None:
        return (layer.without_weights or layer) is (other.without_weights or other)
    if layer.made_by is other.made_by:
        return True
    if layer.wrapped is None or other.wrapped is None:
        return False
    is_same_wrapper = layer.made_by.result is other.made_by.result and layer.op == other.op
    return is_same_wrapper and same_but_for_children(layer.wrapped, other.wrapped)
