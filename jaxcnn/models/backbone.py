"""Finding a classifier's feature maps, for networks that are built on them."""

from collections.abc import Iterator, Mapping, Sequence

from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.combinators import parallel
from jaxcnn.core.errors import LayerError
from jaxcnn.core.features import features
from jaxcnn.core.layer import Layer, as_layer
from jaxcnn.core.paths import join, walk
from jaxcnn.core.shapes import describe
from jaxcnn.layers.patches import Patches
from jaxcnn.layers.shaping import select

#: After one of these, positions no longer stand for places in the image.
_ENDS_THE_MAPS = (ops.GlobalPool, ops.AdaptiveAvgPool, ops.Flatten, Patches)


def feature_paths(model: Layer) -> list[str]:
    """For each resolution of a classifier, from fine to coarse, the path of its last feature maps.

    That is the end of a whole stage where one ends at that resolution.

    Example:
        >>> jc.models.feature_paths(jc.models.resnet18())
        ['body/stem/relu_0', 'body/stage_1', 'body/stage_2', 'body/stage_3', 'body/stage_4']
    """
    # For each resolution so far, the layers that end at it.
    resolutions: list[dict[str, Layer]] = []
    for path, layer in _chain(as_layer(model), ""):
        op = layer.core.op
        if isinstance(op, _ENDS_THE_MAPS):
            break
        if not isinstance(op, ops.Serial):
            windows = [one.window for one in _ops_in(layer) if isinstance(one, ops.Windowed)]
            is_strided = any(max(window.stride) > 1 for window in windows)
            if is_strided or (windows and not resolutions):
                resolutions.append({})
        if resolutions and op is not None:
            resolutions[-1][path] = layer
    if not resolutions:
        raise LayerError("The model has no feature maps that can be found. List their paths.")
    return [_best(candidates) for candidates in resolutions]


def backbone(encoder: Layer, paths: str | Sequence[str]) -> tuple[Layer, Layer]:
    """`features(encoder, paths)`, and a layer that turns its dict into a tuple in that order."""
    paths = [paths] if isinstance(paths, str) else list(paths)
    return features(encoder, paths), parallel(*map(select, paths), merge=None)


def require_fine_to_coarse(maps: Sequence[Array]) -> None:
    if any(getattr(one, "ndim", None) != 4 for one in maps):
        raise LayerError(f"needs (batch, height, width, channels) maps, but got {describe(maps)}.")
    heights = [one.shape[1] for one in maps]
    if heights != sorted(heights, reverse=True):
        raise LayerError(f"needs paths from fine to coarse, but their heights are {heights}.")


def _chain(layer: Layer, path: str) -> Iterator[tuple[str, Layer]]:
    """The layers that all of the data passes through, in the order in which they finish."""
    if isinstance(layer.core.op, ops.Serial):
        for name, child in layer.children.items():
            yield from _chain(child, join(path, name))
    yield path, layer


def _ops_in(layer: Layer) -> list[ops.Op | None]:
    return [inner.core.op for _, inner in walk(layer)]


def _best(candidates: Mapping[str, Layer]) -> str:
    def rank(path: str) -> tuple[bool, int]:
        # What has only just been pooled holds nothing new at this resolution.
        is_pooled = isinstance(_ops_in(candidates[path])[-1], ops.MaxPool | ops.AvgPool)
        return is_pooled, path.count("/")

    return min(reversed(list(candidates)), key=rank)
