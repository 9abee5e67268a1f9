"""Which parts of an input a class's score depends on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.analysis.probe import run_tapped
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.kernels.dtypes import as_float, widen


def saliency(
    model: Layer, params: Params, state: State, x: PyTree, classes: ArrayLike | None = None
) -> PyTree:
    """The size of the score's gradient at each position, at its largest over channels.

    `classes` is one class for all samples or one for each; by default, the predicted ones.
    """
    apply = as_layer(model).apply
    floats = jax.tree.map(lambda leaf: as_float(jnp.asarray(leaf)), x)
    gradient = jax.grad(lambda x: _score(apply(params, state, x, eval_mode())[0], classes))(floats)
    return jax.tree.map(lambda g: jnp.abs(g).max(-1) if g.ndim > 2 else jnp.abs(g), gradient)


def grad_cam(
    model: Layer,
    params: Params,
    state: State,
    x: PyTree,
    path: str | None = None,
    classes: ArrayLike | None = None,
    *,
    normalize: bool = True,
) -> Array:
    """The feature maps at `path`, weighted by the score's mean gradient, summed and cut at 0.

    `path` defaults to the last layer with a spatial output, and `classes` is as in `saliency`. The
    result has the maps' size, `(N, height, width)`. With `normalize`, each sample's peak is 1.

    Example:
        >>> model = jc.serial(jc.conv(4, 3), jc.relu(), jc.global_avg_pool(), jc.dense(2))
        >>> x = jnp.ones((5, 8, 8, 1))
        >>> jc.grad_cam(model, *model.init(jax.random.key(0), x), x).shape
        (5, 8, 8)
    """
    model, calls = as_layer(model), []

    def note(at: str, x: PyTree, y: PyTree) -> PyTree:
        if getattr(y, "ndim", 0) > 2 and (path is not None or max(y.shape[1:-1]) > 1):
            calls.append((at, jax.ShapeDtypeStruct(y.shape, y.dtype)))
        return y

    paths = [at for at, _ in walk(model)] if path is None else [path]
    jax.eval_shape(lambda: run_tapped(model, params, state, x, eval_mode(), paths, note))
    if not calls or [at for at, _ in calls].count(calls[-1][0]) > 1:
        raise ValueError(
            f"Grad-CAM needs a layer that runs once and gives feature maps, but "
            f"{'the model has none' if path is None else f'{path!r} is not one'}. See jc.summary."
        )
    chosen, shape = calls[-1]

    def score(nudge: Array) -> tuple[Array, Array]:
        seen = []

        def tap(at: str, x: PyTree, y: Array) -> Array:
            seen.append(y)
            return y + nudge

        return _score(
            run_tapped(model, params, state, x, eval_mode(), [chosen], tap), classes
        ), seen[0]

    gradient, maps = jax.grad(score, has_aux=True)(jnp.zeros(shape.shape, shape.dtype))
    spatial = tuple(range(1, maps.ndim - 1))
    heat = jax.nn.relu((widen(gradient).mean(spatial, keepdims=True) * widen(maps)).sum(-1))
    peak = heat.max(spatial, keepdims=True)
    return heat / jnp.where(peak > 0, peak, 1) if normalize else heat


def _score(outputs: Array, classes: ArrayLike | None) -> Array:
    """The sum of each sample's score. Samples do not meet in eval mode, so gradients stay apart."""
    if getattr(outputs, "ndim", 0) != 2:
        raise ValueError(
            f"Attribution needs outputs (batch, classes), but got {describe(outputs)}."
        )
    count, width = outputs.shape
    chosen = outputs.argmax(-1) if classes is None else jnp.asarray(classes)
    fits = chosen.shape in ((), (count,)) and jnp.issubdtype(chosen.dtype, jnp.integer)
    if fits and classes is not None and not isinstance(classes, jax.core.Tracer):
        fits = bool(np.isin(np.asarray(classes), range(width)).all())
    if not fits:
        raise ValueError(
            f"classes must be one integer from 0 to {width - 1}, or {count} of them, "
            f"but got {classes}."
        )
    return jnp.take_along_axis(widen(outputs), jnp.broadcast_to(chosen, (count,))[:, None], 1).sum()
