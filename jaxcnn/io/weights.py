"""A model's weights in a file."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.matching import check_weights
from jaxcnn.core.mode import is_key
from jaxcnn.core.paths import flatten_paths, join, unflatten_paths
from jaxcnn.core.shapes import PyTree
from jaxcnn.io import files
from jaxcnn.io.paths import PathLike

_TREES = "params", "state"
#: Trees any deeper than this would exhaust Python's stack.
_MOST_DEPTH = 500


def weights_by_key(params: Params, state: State) -> dict[str, Any]:
    """The arrays under their keys in a file, such as `params/head/kernel`."""
    trees = {"params": params, "state": state}
    for name, tree in trees.items():
        _require_plain(tree, name)
    return flatten_paths(trees)


def weights_in(arrays: Mapping[str, np.ndarray], path: PathLike) -> tuple[Params, State]:
    """`(params, state)` from the arrays of the file at `path`."""
    ours = {key: array for key, array in arrays.items() if key.split("/")[0] in _TREES}
    for key in ours:
        if key.count("/") > _MOST_DEPTH or key in _TREES or any(p in ours for p in _parents(key)):
            raise ValueError(f"{path} is damaged: its params and state are not trees.")
    trees = unflatten_paths({key: jnp.asarray(array) for key, array in ours.items()})
    return trees.get("params", {}), trees.get("state", {})


def _parents(key: str) -> Iterator[str]:
    return itertools.accumulate(key.split("/")[:-1], join)


def load(path: PathLike, model: Layer | None = None, x: PyTree = None) -> tuple[Params, State]:
    """Read `(params, state)` from a file of `save`'s, or the latest ones from a checkpoint file.

    With `model`, every name is checked against it, and every size that its settings fix. The sizes
    that depend on the input are checked too if an example `x` is given, and else by `apply`.
    """
    params, state = weights_in(files.read(path)[0], path)
    if model is not None:
        check_weights(as_layer(model), params, state, x, f"{path} does not fit the model")
    return params, state


def _require_plain(tree: Any, path: str, root: bool = True) -> None:
    """Anything but dicts of arrays would come back as something else."""
    if isinstance(tree, dict):
        for name, branch in tree.items():
            if not isinstance(name, str) or not name or "/" in name:
                raise ValueError(f"Names must be text without '/', but {path} has {name!r}.")
            _require_plain(branch, f"{path}/{name}", root=False)
    elif root or not hasattr(tree, "dtype") or is_key(tree):
        got = type(tree).__name__
        raise TypeError(f"save takes nested dicts of arrays of numbers, but {path} is a {got}.")
