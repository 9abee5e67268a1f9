"""Saving and loading a model's weights."""

from typing import Any

import jax.numpy as jnp

from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.matching import check_weights
from jaxcnn.core.mode import is_key
from jaxcnn.core.paths import flatten_paths, unflatten_paths
from jaxcnn.core.shapes import PyTree
from jaxcnn.io import files
from jaxcnn.io.paths import PathLike


def save(path: PathLike, params: Params, state: State) -> None:
    """Write `params` and `state` to one safetensors file, atomically. Paths are the keys.

    Each process that calls it writes. Several may write the same path: one whole file results.

    Example:
        >>> model = jc.serial(jc.dense(2))
        >>> jc.save(tmp_path / "model.safetensors", *model.init(jax.random.key(0), (1, 3)))
        >>> params, state = jc.load(tmp_path / "model.safetensors", model)
        >>> params["dense_0"]["kernel"].shape
        (3, 2)
    """
    trees = {"params": params, "state": state}
    for name, tree in trees.items():
        _require_plain(tree, name)
    files.write(path, "weights", flatten_paths(trees))


def load(path: PathLike, model: Layer | None = None, x: PyTree = None) -> tuple[Params, State]:
    """Read `(params, state)` from a file of `save`'s, or the latest ones from a checkpoint file.

    With `model`, every name is checked against it, and every size that its settings fix. The sizes
    that depend on the input are checked too if an example `x` is given, and else by `apply`.
    """
    arrays, _ = files.read(path)
    trees = unflatten_paths({name: jnp.asarray(array) for name, array in arrays.items()})
    params, state = trees.get("params", {}), trees.get("state", {})
    if not (isinstance(params, dict) and isinstance(state, dict)):
        raise ValueError(f"{path} is damaged: its params and state are not trees.")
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
