"""Which parts of an input a class's score depends on."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, Params, State, as_layer, init_shapes
from jaxcnn.core.matching import arrange, one_tree
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.paths import join, leaves_under, walk
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.core.taps import Tap, require_reachable, run_tapped
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.layers.patches import Patches

#: `score(x, {path: tap})` is the sum of the samples' scores, with those taps in the model.
Score = Callable[[PyTree, dict[str, Tap]], Array]

_SQUASHES = (jax.nn.sigmoid, jax.nn.hard_sigmoid, jax.nn.softmax, jax.nn.log_softmax)
#: What comes out of these is logits or probabilities, as went in.
_PASS_SCORES_ON = (
    *(ops.Identity, ops.Cast, ops.Dropout, ops.Flatten, ops.Reshape),
    *(ops.Upsample, ops.Resize, ops.PixelShuffle),
    *(ops.GlobalPool, ops.MaxPool, ops.AvgPool, ops.AdaptiveAvgPool),
)


def saliency(
    model: Layer, params: Params, state: State, x: PyTree, classes: ArrayLike | None = None
) -> PyTree:
    """The size of the score's gradient at each position, at its largest over channels.

    `classes` is one class for all samples or one for each; by default, the predicted ones. The
    score is that class's logit, from before a final sigmoid or softmax. One output stands for two
    classes, 0 ("no") and 1 ("yes"). Per-pixel scores are summed, and each pixel may have its class.
    """
    floats = jax.tree.map(lambda leaf: as_float(jnp.asarray(leaf)), x)
    gradient = jax.grad(_scorer(as_layer(model), params, state, floats, classes))(floats, {})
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

    `path` defaults to the last feature maps, and `classes` is as in `saliency`. The result has
    the maps' size, `(N, height, width)`. With `normalize`, each sample's peak is 1.

    Example:
        >>> model = jc.serial(jc.conv(4, 3), jc.relu(), jc.global_avg_pool(), jc.dense(2))
        >>> x = jnp.ones((5, 8, 8, 1))
        >>> jc.grad_cam(model, *model.init(jax.random.key(0), x), x).shape
        (5, 8, 8)
    """
    model = as_layer(model)
    chosen, shape = _feature_maps(model, params, state, x, path)
    score = _scorer(model, params, state, x, classes)

    def nudged_score(nudge: Array) -> tuple[Array, Array]:
        seen, trace = [], get_opaque_trace_state()

        def tap(at: str, x: PyTree, y: Array) -> Array:
            require_reachable(trace)
            seen.append(y)
            return y + nudge

        return score(x, {chosen: tap}), seen[0]

    gradient, maps = jax.grad(nudged_score, has_aux=True)(jnp.zeros(shape.shape, shape.dtype))
    spatial = tuple(range(1, maps.ndim - 1))
    heat = jax.nn.relu((widen(gradient).mean(spatial, keepdims=True) * widen(maps)).sum(-1))
    peak = heat.max(spatial, keepdims=True)
    return heat / jnp.where(peak > 0, peak, 1) if normalize else heat


def _feature_maps(
    model: Layer, params: Params, state: State, x: PyTree, path: str | None
) -> tuple[str, jax.ShapeDtypeStruct]:
    """`path`, or else that of the last feature maps, and the shape that it gives."""
    calls = []

    def note(at: str, x: PyTree, y: PyTree) -> PyTree:
        if getattr(y, "ndim", 0) > 2 and (path is not None or max(y.shape[1:-1]) > 1):
            calls.append((at, jax.ShapeDtypeStruct(y.shape, y.dtype)))
        return y

    paths = [at for at, _ in walk(model)] if path is None else [path]
    outputs = jax.eval_shape(lambda: run_tapped(model, params, state, x, eval_mode(), paths, note))
    # Dense layers that slide over patches give maps, but are the classifier.
    patches = {at for at, layer in walk(model) if isinstance(layer.core.op, Patches)}
    if path is None:
        calls = list(itertools.takewhile(lambda call: call[0] not in patches, calls))
    # Per-pixel scores are maps too, but the features are what comes before them.
    while len(calls) > 1 and path is None and calls[-1][1].shape == getattr(outputs, "shape", ()):
        calls.pop()
    if not calls or [at for at, _ in calls].count(calls[-1][0]) > 1:
        raise ValueError(
            f"Grad-CAM needs a layer that runs once and gives feature maps, but "
            f"{'the model has none' if path is None else f'{path!r} is not one'}. See jc.summary."
        )
    return calls[-1]


def _scorer(
    model: Layer, params: Params, state: State, x: PyTree, classes: ArrayLike | None
) -> Score:
    """Samples do not meet in eval mode, so the gradients of their scores stay apart."""
    head_path, head = _head(model)
    weights, inner = one_tree(params, state), _deciding_leaves(head, head_path)

    def run(x: PyTree, taps: dict[str, Tap], unsquash: bool) -> Array:
        inner_calls: list[tuple[str, PyTree, PyTree]] = []
        trace = get_opaque_trace_state()

        def before_activation(at: str, x: PyTree, y: PyTree) -> PyTree:
            return _before_activation(model[at].core, leaves_under(weights, at), x, y)

        def tap(at: str, x: PyTree, y: PyTree) -> PyTree:
            if unsquash and at == head_path and inner_calls:
                # The squash is in the forward function, or else in the last layer that it ran.
                y = _unsquashed(inner_calls[-1][2], y)
                y = _unsquashed(before_activation(*inner_calls[-1]), y)
            elif unsquash and at == head_path:
                y = _unsquashed(before_activation(at, x, y), y)
            y = taps[at](at, x, y) if at in taps else y
            if at in inner and get_opaque_trace_state() == trace:
                inner_calls.append((at, x, y))
            return y

        paths = {head_path, *inner, *taps}
        return _rows(run_tapped(model, params, state, x, eval_mode(), paths, tap))

    outputs = run(x, {}, unsquash=False) if classes is None else None

    def score(x: PyTree, taps: dict[str, Tap]) -> Array:
        logits = run(x, taps, unsquash=True)
        chosen = _asked(classes, logits) if outputs is None else _predicted(outputs, logits)
        if logits.shape[-1] == 1:
            logits = jnp.concatenate([-logits, logits], -1)
        return jnp.take_along_axis(logits, chosen[..., None], -1).sum()

    return score


def _head(model: Layer) -> tuple[str, Layer]:
    """The last layer that decides whether the outputs are logits or probabilities."""
    deciding = [step for step in _chain(model, "") if not isinstance(step[1].op, _PASS_SCORES_ON)]
    return deciding[-1] if deciding else ("", model.core)


def _deciding_leaves(head: Layer, path: str) -> set[str]:
    """For a module, the paths of the layers in it that may give its logits."""
    if not isinstance(head.op, ops.Module):
        return set()
    leaves = {at: layer.core for at, layer in walk(head, path) if not layer.children}
    return {at for at, leaf in leaves.items() if not isinstance(leaf.op, _PASS_SCORES_ON)}


def _chain(layer: Layer, path: str) -> list[tuple[str, Layer]]:
    """The steps of nested `serial`s, with their paths."""
    if not isinstance(layer.core.op, ops.Serial):
        return [(path, layer.core)]
    steps = []
    for name, child in layer.children.items():
        steps += _chain(child, join(path, name))
        if len(steps) > 1 and isinstance(select := child.core.op, ops.Select):
            steps += _selected_branch(*steps[-2], select.index)
    return steps


def _selected_branch(path: str, layer: Layer, index: int | str) -> list[tuple[str, Layer]]:
    if layer.op not in (ops.Parallel("dict"), ops.Parallel(None)):
        return []
    name = index if isinstance(index, str) else list(layer.children)[index]
    return _chain(layer.children[name], join(path, name))


def _before_activation(head: Layer, weights: dict[str, Array], x: PyTree, y: PyTree) -> PyTree:
    """What the head's sigmoid or softmax is given, if it has one."""
    if isinstance(head.op, ops.Dense) and not isinstance(head.op.activation, ops.Identity):
        return x @ weights["kernel"] + weights.get("bias", 0)
    if isinstance(head.op, ops.SpectralNorm) and isinstance(head.op.layer, ops.Dense):
        gain = weights["v"] @ weights["kernel"] @ weights["u"]
        return x @ weights["kernel"] / gain + weights.get("bias", 0)
    if head.op is None and weights and all(map(_is_float_array, (x, y))):
        # A user's layer gives probabilities if even huge inputs keep it between 0 and 1.
        own = arrange(weights, *init_shapes(head, x))
        far = jnp.stack([head.apply(*own, scale * x, eval_mode())[0] for scale in (1e3, -1e3)])
        logits = jax.scipy.special.logit(widen(y).clip(1e-30, 1 - 1e-7))
        return jnp.where(((far >= 0) & (far <= 1)).all(), logits, y)
    return x


def _unsquashed(logits: PyTree, y: PyTree) -> PyTree:
    """`logits` if `y` is a sigmoid or softmax of them, whose gradient fades as it gets sure.

    The values decide, so that a user's own function is recognised too.
    """
    if not all(map(_is_float_array, (logits, y))) or logits.shape != y.shape:
        return y
    tolerance = max(1e-4, 4 * float(jnp.finfo(y.dtype).eps))
    matches = [jnp.allclose(y, squash(widen(logits)), tolerance, tolerance) for squash in _SQUASHES]
    return jnp.where(jnp.array(matches).any(), logits.astype(y.dtype), y)


def _is_float_array(value: PyTree) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def _rows(outputs: PyTree) -> Array:
    """The outputs with a last axis of classes."""
    if getattr(outputs, "ndim", 0) < 1:
        raise ValueError(
            f"Attribution needs one array of scores, but got {describe(outputs)}. To explain one "
            f"of several heads, end the model with jc.select(name)."
        )
    outputs = widen(as_float(jnp.asarray(outputs)))
    return outputs[:, None] if outputs.ndim == 1 else outputs


def _predicted(outputs: Array, logits: Array) -> Array:
    if outputs.shape[-1] > 1:
        return outputs.argmax(-1)
    are_logits = jnp.allclose(outputs, logits)
    return (outputs[..., 0] > jnp.where(are_logits, 0, 0.5)).astype(int)


def _asked(classes: ArrayLike | None, logits: Array) -> Array:
    """`classes`, checked, for each sample and position."""
    chosen, shape, count = jnp.asarray(classes), logits.shape[:-1], max(2, logits.shape[-1])
    fits = chosen.shape in ((), shape[:1], shape, (*shape, 1))
    if fits and not isinstance(classes, jax.core.Tracer):
        fits = bool(np.isin(np.asarray(classes), range(count)).all())
    if not fits:
        raise ValueError(
            f"classes must be one integer from 0 to {count - 1}, or {shape[0]} of them, "
            f"but got {classes}."
        )
    padded = (*chosen.shape, *[1] * len(shape))[: len(shape)]
    return jnp.broadcast_to(chosen.astype(int).reshape(padded), shape)
