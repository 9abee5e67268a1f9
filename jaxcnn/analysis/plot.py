"""Plots. Each returns a matplotlib figure, made without pyplot, for `savefig`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcnn.analysis.figures import Figure, draw_by_epoch, draw_by_step, make_panels, plain_text
from jaxcnn.analysis.heatmap import heatmap
from jaxcnn.analysis.report import class_names, report
from jaxcnn.analysis.sweep_plots import scores, sweep_curves
from jaxcnn.core.settings import require_int
from jaxcnn.sweeps.results import Sweep
from jaxcnn.training.decisions import Reader
from jaxcnn.training.run import Run

__all__ = [
    "confusion_matrix",
    "curves",
    "feature_maps",
    "filters",
    "heatmap",
    "mistakes",
    "overlay",
    "scores",
]

Names = Sequence[str] | None


def curves(result: Run | Sweep) -> Figure:
    """A run's scores by epoch, or a sweep's monitor by epoch with its best trials named.

    What `log_every` recorded is drawn by step: all of it for a run, and the loss for a sweep.
    """
    if isinstance(result, Sweep):
        return sweep_curves(result)
    if not isinstance(result, Run):
        raise TypeError(
            f"curves takes the result of fit or sweep, but got a {type(result).__name__}."
        )
    names = [name for name in result.history if not name.startswith("val_")]
    logged = [name for name in result.steps if name != "step"]
    count = len(names) + len(logged)
    figure, panels = make_panels(count, (4, 3), 4 if count <= 4 else 3)
    for axes, name in zip(panels[len(names) :], logged, strict=True):
        draw_by_step(axes, result.steps, name)
    for axes, name in zip(panels, names, strict=False):
        draw_by_epoch(axes, result.history[name], label="training")
        if f"val_{name}" in result.history:
            draw_by_epoch(axes, result.history[f"val_{name}"], label="validation")
        axes.set_ylabel(plain_text(name))
        axes.legend(frameon=False)
    return figure


def filters(kernel: ArrayLike, most: int = 64) -> Figure:
    """A 2-D convolution's filters: in colour for three inputs, and else averaged over inputs."""
    weights = _array("kernel", kernel, 4, "(height, width, in, out)")
    tiles = np.moveaxis(weights, -1, 0)[: require_int("most", most)]
    tiles = tiles if tiles.shape[-1] == 3 else tiles.mean(-1, keepdims=True)
    peaks = np.abs(tiles).max((1, 2, 3), keepdims=True)
    return _gallery(0.5 + tiles / np.where(peaks > 0, 2 * peaks, 1), 0.7)[0]


def feature_maps(maps: ArrayLike, most: int = 32) -> Figure:
    """One sample's activations `(height, width, channels)`, each channel on its own scale."""
    values = _array("maps", maps, 3, "(height, width, channels) of one sample")
    channels = np.moveaxis(values, -1, 0)[: require_int("most", most)]
    return _gallery([_pixels(channel[..., None], stretch=True) for channel in channels], 1.0)[0]


def overlay(images: ArrayLike, heat: ArrayLike, titles: Names = None) -> Figure:
    """Images under their Grad-CAM or saliency maps, which are stretched to cover them."""
    pictures, maps = _images(images), _array("heat", heat, 3, "(N, height, width)")
    _require_count(pictures, heat=maps, titles=titles)
    figure, panels = _gallery([_pixels(picture) for picture in pictures], 1.9, titles)
    for axes, one in zip(panels, maps, strict=True):
        extent = axes.images[0].get_extent()
        axes.imshow(one, "jet", alpha=0.4, vmin=0, extent=extent, interpolation="bilinear")
    return figure


def confusion_matrix(
    outputs: ArrayLike, labels: ArrayLike, classes: Names = None, *, ignore: int | None = None
) -> Figure:
    """How often each true class is given each predicted one. Colour is the share of the row.

    The arguments are `report`'s. For per-pixel outputs the numbers are those shares too.
    """
    found = report(outputs, labels, classes, ignore=ignore)
    counts, names = found.confusion, found.classes
    if counts.ndim != 2:
        raise ValueError(
            "Independent labels are not confused with each other. Print jc.report(outputs, labels)."
        )
    shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
    per_pixel = np.ndim(outputs) > 2
    figure, (axes,) = make_panels(1, (min(12, 2.5 + 0.38 * len(names)),) * 2)
    axes.imshow(shares, "Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if per_pixel:
        axes.set_title("% of each class's pixels", fontsize=10)
    if len(names) <= 40:
        axes.set_xticks(range(len(names)), map(plain_text, names), rotation=45, ha="right")
        axes.set_yticks(range(len(names)), map(plain_text, names))
        for row, column in np.argwhere(counts):
            share = shares[row, column]
            text = _percent(share) if per_pixel else counts[row, column]
            color = "white" if share > 0.5 else "black"
            axes.text(column, row, text, ha="center", va="center", color=color, size=8)
    return figure


def mistakes(
    images: ArrayLike, outputs: ArrayLike, labels: ArrayLike, classes: Names = None, most: int = 16
) -> Figure:
    """The wrongly classified images whose true class got the least probability.

    `outputs` has a logit for each class, or a single one for the classes 0 and 1.
    """
    require_int("most", most)
    pictures, (logits, truth) = _images(images), _logits_and_classes(outputs, labels)
    names = class_names(classes, logits.shape[1])
    _require_count(pictures, labels=truth)
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    odds /= odds.sum(-1, keepdims=True)
    order = np.argsort(odds[np.arange(len(truth)), truth], kind="stable")
    wrong = [i for i in order if logits[i].argmax() != truth[i]][:most]
    titles = [
        f"{names[logits[i].argmax()]} {odds[i].max():.0%}\nis {names[truth[i]]}" for i in wrong
    ]
    figure, _ = _gallery([_pixels(pictures[i]) for i in wrong], 1.6, titles)
    if not wrong:
        figure.suptitle("No mistakes")
    return figure


def _percent(share: float) -> str:
    return "<1" if share < 0.01 else f"{100 * share:.0f}"


def _gallery(tiles: Any, inches: float, titles: Names = None) -> tuple[Figure, list[Any]]:
    columns = 4 if inches > 1.5 else 8
    figure, panels = make_panels(
        len(tiles), (inches, inches + (0 if titles is None else 0.35)), columns
    )
    for index, (axes, tile) in enumerate(zip(panels, tiles, strict=True)):
        axes.imshow(tile, "gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_axis_off()
        if titles is not None:
            axes.set_title(plain_text(titles[index]), fontsize=9)
    return figure, panels


def _pixels(image: np.ndarray, stretch: bool = False) -> np.ndarray:
    """An image from 0 to 1. One that is neither that nor from 0 to 255 is stretched to fit."""
    low, high = image.min(), image.max()
    if stretch or low < 0 or high > 255:
        return (image - low) / ((high - low) or 1)
    return image / 255 if image.dtype == np.uint8 or high > 2 else image.clip(0, 1)


def _images(images: ArrayLike) -> np.ndarray:
    pictures = _array("images", images, 4, "(N, height, width, 1 or 3)")
    if pictures.shape[-1] not in (1, 3):
        raise ValueError(f"images must have 1 or 3 channels, last, but got {pictures.shape}.")
    return pictures


def _array(name: str, value: ArrayLike, rank: int, axes: str) -> np.ndarray:
    array = np.asarray(value)
    if array.ndim != rank or not array.size or array.dtype.kind not in "biufV":
        raise ValueError(
            f"{name} must be numbers of shape {axes}, but got {array.dtype} {array.shape}."
        )
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return array if array.dtype == np.uint8 else array.astype(np.float32)


def _logits_and_classes(outputs: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """For each sample, a logit for each class and the number of its true class."""
    rows = np.expand_dims(outputs, 1) if np.ndim(outputs) == 1 else outputs
    logits = _array("outputs", rows, 2, "(N, classes)")
    blocks = list(Reader(multilabel=False).read_in_blocks(logits, np.asarray(labels)))
    actual = np.concatenate([block.actual for block in blocks])
    return np.concatenate([block.logits for block in blocks]), actual.argmax(1)


def _require_count(samples: np.ndarray, **others: Any) -> None:
    for name, values in others.items():
        if values is not None and len(values) != len(samples):
            raise ValueError(f"There are {len(samples)} samples, but {name} has {len(values)}.")
