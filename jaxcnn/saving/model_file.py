"""Saving weights, alone or with their model, and loading that model again."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.matching import check_weights, one_tree, with_weights
from jaxcnn.io import files
from jaxcnn.io.class_names import as_class_names, is_class_name, require_one_for_each_output
from jaxcnn.io.paths import PathLike
from jaxcnn.io.weights import weights_by_key, weights_in
from jaxcnn.layers.conv import conv
from jaxcnn.layers.dense import dense
from jaxcnn.saving.limits import MOST_LEVELS, require_within_limits
from jaxcnn.saving.reader import Reader
from jaxcnn.saving.writer import UnstorableError, Writer

Factories = Mapping[str, Callable[..., Layer]] | Sequence[Callable[..., Layer]]


@dataclass(frozen=True, repr=False, eq=False)
class SavedModel:
    """What `load_model` found in a file."""

    #: Its `init` gives the saved weights, so `fit` and `sweep` go on from them.
    model: Layer
    params: Params
    state: State
    #: These are as `save` was given them, or `None`.
    classes: list[str] | None
    preprocess: Any

    def __repr__(self) -> str:
        classes = "None" if self.classes is None else f"<{len(self.classes)} names>"
        return f"SavedModel({self.model.kind}, classes={classes}, preprocess={self.preprocess!r})"


def save(
    path: PathLike,
    params: Params,
    state: State,
    model: Layer | None = None,
    classes: Iterable[str] | None = None,
    preprocess: Any = None,
) -> None:
    """Write `params` and `state` to one safetensors file, atomically. Paths are the keys.

    Each process that calls it writes. Several may write the same path: one whole file results.

    Args:
        model: Its layers and their settings are stored too, for `load_model`. Code of your own is
            an error, unless a `factory` made its layer.
        classes: A name for each of the model's outputs.
        preprocess: What prepares an input: a pretrained model's `preprocess`, an image folder's
            `read`, a layer with no weights, or plain values such as `{"size": 96}`.

    Example:
        >>> model = jc.serial(jc.dense(2))
        >>> jc.save(tmp_path / "model.safetensors", *model.init(jax.random.key(0), (1, 3)))
        >>> params, state = jc.load(tmp_path / "model.safetensors", model)
        >>> params["dense_0"]["kernel"].shape
        (3, 2)
    """
    arrays = weights_by_key(params, state)
    if model is None:
        if classes is not None or preprocess is not None:
            raise TypeError("classes and preprocess are stored with a model. Pass model= too.")
        files.write(path, "weights", arrays)
        return

    model, writer = as_layer(model), Writer()
    try:
        details = {"model": writer.layer(model), "preprocess": writer.value(preprocess)}
    except UnstorableError as error:
        raise ValueError(
            f"preprocess {error} Give a pretrained model's preprocess, an image folder's read, a "
            f"layer or plain values. Arithmetic can also be the model's first layers."
        ) from None
    except RecursionError:
        raise ValueError(f"A model file may nest {MOST_LEVELS // 2} deep, at most.") from None
    require_within_limits(details)
    check_weights(model, params, state, None)
    if isinstance(preprocess, Layer):
        check_weights(preprocess, {}, {}, None, "preprocess has weights, so put it in the model")
    one_tree(params, state)  # `with_weights` will need a path of its own for each.
    names = None if classes is None else as_class_names(classes)
    if names and (outputs := _count_outputs(model)):
        require_one_for_each_output(names, outputs)
    files.write(path, "weights", arrays | writer.arrays, **details, classes=names)


def load_model(path: PathLike, layers: Factories | None = None) -> SavedModel:
    """Read a file that `save` wrote with `model=`. No code is run but jaxcnn's and `layers`.

    `layers` has the factories of your own that the model uses: a dict by name, or a list.

    Example:
        >>> model, path = jc.serial(jc.dense(2), jc.softmax()), tmp_path / "model.safetensors"
        >>> params, state = model.init(jax.random.key(0), (1, 3))
        >>> jc.save(path, params, state, model=model, classes=["cat", "dog"])
        >>> saved = jc.load_model(path)
        >>> saved.model, saved.classes
        (serial(dense(2), softmax()), ['cat', 'dog'])
    """
    factories = _by_name(layers or {})
    arrays, details = files.read(path)
    if "model" not in details:
        raise ValueError(
            f"{path} holds weights but no model. Read it with jc.load, and save it again with "
            f"jc.save(..., model=model)."
        )
    params, state = weights_in(arrays, path)
    classes, reader = details.get("classes"), Reader(arrays, factories)
    if not (classes is None or (isinstance(classes, list) and all(map(is_class_name, classes)))):
        raise ValueError(f"{path} is damaged: its classes are not a list of names.")
    try:
        require_within_limits({name: details.get(name) for name in ("model", "preprocess")})
        model, preprocess = reader.layer(details["model"]), reader.value(details.get("preprocess"))
        check_weights(model, params, state, None)
        return SavedModel(with_weights(model, params, state), params, state, classes, preprocess)
    except ValueError as error:
        raise LayerError(f"Cannot load the model in {path}. {error}") from error


def _by_name(layers: Any) -> dict[str, Callable[..., Layer]]:
    if isinstance(layers, Mapping):
        pairs = list(layers.items())
    else:
        listed = layers if isinstance(layers, list | tuple | Set) else [layers]
        pairs = [(getattr(one, "__name__", None), one) for one in listed]
    for name, one in pairs:
        if not (isinstance(name, str) and callable(one)):
            raise TypeError(
                f"layers takes the functions that make your layers, as in {{'block': block}}, but "
                f"got {one!r:.60}."
            )
    return dict(pairs)


def _count_outputs(model: Layer) -> int | None:
    """The features of the model's last layer, if that is a dense layer or a convolution."""
    layer = model
    while isinstance(layer.op, ops.Serial | ops.Frozen | ops.Remat):
        inner = [layer.wrapped] if layer.wrapped else layer.children.values()
        deciding = [one for one in inner if not isinstance(one.op, ops.Activation | ops.Softmax)]
        if not deciding:
            return None
        layer = deciding[-1]
    is_built_in = layer.made_by is not None and layer.made_by.function in (conv, dense)
    return layer.settings["features"] if is_built_in else None
