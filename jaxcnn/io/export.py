"""A trained model as a file that runs without jaxcnn: in ONNX, or in JAX's own format."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxcnn import extras
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.io.atomic import write_atomically
from jaxcnn.io.class_names import as_class_names
from jaxcnn.io.paths import PathLike, local_path
from jaxcnn.kernels.dtypes import widen


def export(
    path: PathLike,
    model: Layer,
    params: Params,
    state: State,
    x: PyTree,
    *,
    classes: Sequence[str] | None = None,
    free_size: bool = False,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> None:
    """Write the model in eval mode, with its weights, for inputs like `x` at any batch size.

    A path that ends in `.onnx` gets an ONNX file. It may carry the names of the `classes`, and with
    `free_size` it takes images of any height and width, or sequences of any length. Any other path
    gets a `jax.export` file for `platforms`.

    Example:
        >>> import onnxruntime
        >>> model, x, path = jc.dense(2), jnp.ones((1, 3)), tmp_path / "model.onnx"
        >>> jc.export(path, model, *model.init(jax.random.key(0), x), x, classes=["cat", "dog"])
        >>> session = onnxruntime.InferenceSession(path)
        >>> session.run(None, {"input": np.ones((7, 3), np.float32)})[0].shape
        (7, 2)
    """
    path, model = local_path(path), as_layer(model)
    # From the host, the weights carry no trace of the devices that trained them.
    weights = jax.device_get((params, state))

    def forward(weights: tuple[Params, State], x: PyTree) -> PyTree:
        # As in `predict`, the dtype that floats are stored in does not pick the arithmetic.
        return model.apply(*weights, jax.tree.map(_widen_floats, x), eval_mode())[0]

    if path.suffix.lower() == ".onnx":
        extras.require("onnx", "onnx")
        from jaxcnn.io.onnx.model import serialize

        names = None if classes is None else [str(name) for name in as_class_names(classes)]
        content = serialize(
            model, forward, weights, abstract(x), classes=names, free_size=free_size
        )
    elif classes is not None or free_size:
        raise ValueError(f"classes and free_size need a path that ends in .onnx, but got {path}.")
    else:
        content = _jax_file(functools.partial(forward, weights), abstract(x), platforms)
    write_atomically(path, content)


def _jax_file(forward: Callable[[PyTree], PyTree], x: PyTree, platforms: Sequence[str]) -> bytes:
    extras.require("flatbuffers", "export")
    (batch,) = jax.export.symbolic_shape("batch")
    inputs = jax.tree.map(lambda a: jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype), x)
    return bytes(jax.export.export(jax.jit(forward), platforms=platforms)(inputs).serialize())


def _widen_floats(x: jax.Array) -> jax.Array:
    return widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
