"""A trained model as a file that needs only JAX to run."""

from collections.abc import Sequence

import jax

from jaxcnn import extras
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.io.atomic import write_atomically
from jaxcnn.io.paths import PathLike


def export(
    path: PathLike,
    model: Layer,
    params: Params,
    state: State,
    x: PyTree,
    *,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> None:
    """Write the model in eval mode, with its weights, for inputs like `x` at any batch size.

    Example:
        >>> model, x, path = jc.dense(2), jnp.ones((1, 3)), tmp_path / "model.jax"
        >>> jc.export(path, model, *model.init(jax.random.key(0), x), x)
        >>> jax.export.deserialize(bytearray(path.read_bytes())).call(jnp.ones((7, 3))).shape
        (7, 2)
    """
    extras.require("flatbuffers", "export")
    (batch,), apply = jax.export.symbolic_shape("batch"), as_layer(model).apply
    inputs = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype), abstract(x)
    )
    # From the host, the weights carry no trace of the devices that trained them.
    params, state = jax.device_get((params, state))
    forward = jax.jit(lambda x: apply(params, state, x, eval_mode())[0])
    write_atomically(
        path, bytes(jax.export.export(forward, platforms=platforms)(inputs).serialize())
    )
