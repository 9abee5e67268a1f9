"""A trained model as a file that needs only JAX to run."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxcnn import extras
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.io.atomic import write_atomically
from jaxcnn.io.paths import PathLike, local_path
from jaxcnn.kernels.dtypes import widen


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
    path = local_path(path)
    extras.require("flatbuffers", "export")
    (batch,), apply = jax.export.symbolic_shape("batch"), as_layer(model).apply
    inputs = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype), abstract(x)
    )
    # From the host, the weights carry no trace of the devices that trained them.
    params, state = jax.device_get((params, state))

    @jax.jit
    def forward(x: PyTree) -> PyTree:
        # As in `predict`, the dtype that floats are stored in does not pick the arithmetic.
        return apply(params, state, jax.tree.map(_widen_floats, x), eval_mode())[0]

    write_atomically(
        path, bytes(jax.export.export(forward, platforms=platforms)(inputs).serialize())
    )


def _widen_floats(x: jax.Array) -> jax.Array:
    return widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
