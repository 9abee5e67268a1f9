"""The look-up table for class numbers and tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.contract import require_only
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, Sketch, State, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.layers.base import Initializer, Weight, draw, require_array, require_match, sketches
from jaxcnn.layers.sharding import keep_batch_sharding


@factory
def embedding(count: int, features: int, *, table_init: Initializer = jax.random.normal) -> Layer:
    """Give each integer from 0 to `count - 1` a learned vector, on a new last axis.

    Any other integer is an error, and gives NaN under `jit`. Params: `table (count, features)`.

    Example:
        >>> jc.summary(jc.embedding(10, 4), jnp.array([3, 7])).output.shape
        (2, 4)
    """
    require_int("count", count)
    require_int("features", features)

    def weights(shape: Sketch) -> dict[str, Weight]:
        return {"table": Weight((count, features), table_init)}

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        return draw(key, weights, _require_integers(x).shape), {}

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[Array, State]:
        require_match("params", params, weights, _require_integers(x).shape)
        require_only("state", state, ())
        if not isinstance(x, jax.core.Tracer):
            _require_below(count, np.asarray(x))
        # JAX's own default would take the nearest row, or count from the end.
        rows = jnp.asarray(params["table"]).at[x]
        return rows.get(mode="fill", wrap_negative_indices=False), {}

    shapes = sketches(params=weights)
    return Layer(init, keep_batch_sharding(apply), op=ops.Embedding(), weight_shapes=shapes)


def _require_integers(x: PyTree) -> PyTree:
    if not jnp.issubdtype(require_array(x).dtype, jnp.integer):
        raise LayerError(
            f"needs integers, but got {x.dtype}. A bare shape stands for floats, so give init "
            f"an example such as jnp.zeros({x.shape}, int)."
        )
    return x


def _require_below(count: int, indices: np.ndarray) -> None:
    outside = indices[(indices < 0) | (indices >= count)]
    if outside.size:
        raise LayerError(f"needs integers from 0 to {count - 1}, but got {outside[0]}.")
