"""Paths such as `body/conv_1`, in trees of arrays and in models."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax

from jaxcnn.core.errors import LayerError
from jaxcnn.core.shapes import PyTree

if TYPE_CHECKING:
    from jaxcnn.core.layer import Layer


def join(*names: str) -> str:
    """The path made of `names`, of which any may be empty."""
    return "/".join(filter(None, names))


def flatten_paths(tree: PyTree) -> dict[str, Any]:
    """The leaves of `tree` by path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def leaves_under(leaves: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Those of `leaves` that are under `path`, by their paths from there."""
    prefix = f"{path}/" if path else ""
    return {at.removeprefix(prefix): leaf for at, leaf in leaves.items() if at.startswith(prefix)}


def unflatten_paths(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts from leaves by path."""
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *parents, name = path.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = leaf
    return tree


def walk(model: Layer, path: str = "") -> Iterator[tuple[str, Layer]]:
    """Every layer of `model` with its path, each before its children."""
    yield path, model
    for name, child in model.children.items():
        yield from walk(child, join(path, name))


def layer_at(model: Layer, path: str) -> Layer:
    if not isinstance(path, str):
        raise TypeError(
            f"Layers are found by path, such as {next(iter(model.children), 'head')!r}, "
            f"but got {path!r}. For the two functions, write init, apply = layer."
        )
    layer = model
    for name in path.split("/") if path else ():
        if name not in layer.children:
            paths = [known for known, _ in walk(model)]
            near = difflib.get_close_matches(path, paths, cutoff=0.5) or list(model.children)
            raise LayerError(f"The model has no layer at {path!r}. Try {near}, or see jc.summary.")
        layer = layer.children[name]
    return layer


def rewrite(model: Layer, fn: Callable[[str, Layer], Layer], path: str = "") -> Layer:
    """A model with `fn(path, layer)` for every layer, children first. Names stay as they are."""
    children = {name: rewrite(c, fn, join(path, name)) for name, c in model.children.items()}
    if children != model.children:
        if model.rebuild is None:
            raise TypeError(f"The layer at {path!r} has children, so it needs a rebuild function.")
        model = model.rebuild(children)
    return fn(path, model)


def rewrite_leaves(model: Layer, fn: Callable[[str, Layer], Layer], path: str = "") -> Layer:
    """A model with `fn(path, layer)` for each innermost layer that can be reached.

    Wrappers stay around the new layers. A layer that cannot be rebuilt counts as a leaf.
    """
    if model.wrapped and model.rewrap:
        inner = rewrite_leaves(model.wrapped, fn, path)
        return model if inner is model.wrapped else model.rewrap(inner)
    if model.rebuild is None:
        return fn(path, model)
    children = {name: rewrite_leaves(c, fn, join(path, name)) for name, c in model.children.items()}
    return model if children == model.children else model.rebuild(children)
