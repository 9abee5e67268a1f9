"""A U-Net on an ImageNet encoder, frozen and then thawed, outlines clothes in cluttered scenes."""

from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

import jaxcnn as jc

KEY, BATCH_SIZE = jax.random.key(0), 8
#: Fashion-MNIST's labels for each kind of item.
KINDS = {"top": [0, 2, 4, 6], "trousers": [1], "shoe": [5, 7, 9], "bag": [8]}


def scenes(items, count, size, seed):
    """Images of three tinted items on a blotchy ground, and masks with 1 for the first kind."""
    rng, (height, width), (pictures, labels) = np.random.default_rng(seed), size, items
    of_kind = [np.flatnonzero(np.isin(labels, members)) for members in KINDS.values()]
    images, masks = np.zeros((count, *size, 3), np.uint8), np.zeros((count, *size), np.uint8)
    for image, mask in zip(images, masks, strict=True):
        blotches = Image.fromarray(rng.integers(60, 200, (6, 8, 3), dtype=np.uint8))
        image[:] = blotches.resize((width, height), Image.Resampling.BICUBIC)
        for kind in rng.integers(len(KINDS), size=3):
            side = int(height * rng.uniform(0.45, 0.6))
            item = Image.fromarray(pictures[rng.choice(of_kind[kind]), ..., 0])
            item = np.asarray(item.resize((side, side), Image.Resampling.BILINEAR))
            top, left = rng.integers(height - side), rng.integers(width - side)
            box, inside = np.s_[top : top + side, left : left + side], item > 30
            image[box][inside] = item[inside, None] * rng.uniform(0.3, 1, 3)
            mask[box][inside] = kind + 1
    return images, masks


def mean_iou(guesses, masks):
    classes = np.arange(len(KINDS) + 1)
    guessed, true = guesses.reshape(-1, 1) == classes, masks.reshape(-1, 1) == classes
    return float(np.mean((guessed & true).sum(0) / (guessed | true).sum(0)))


def main(
    data=None, name="timm/resnet18.a1_in1k", size=(54, 74), count=640, epochs=2, out=Path("out")
):
    data = data or jc.data.fashion_mnist()
    train = scenes(data.train, count, size, seed=0)
    images, masks = scenes(data.test, 64, size, seed=1)
    options = {"key": KEY, "epochs": epochs, "batch_size": BATCH_SIZE}

    def adam(peak):
        return optax.adam(optax.cosine_onecycle_schedule(epochs * (count // BATCH_SIZE), peak))

    # The new decoder learns first, so that its early gradients cannot spoil the encoder.
    model = jc.models.encoder_unet(jc.models.pretrained(name).model, len(KINDS) + 1)
    frozen = jc.replace(model, "encoder", jc.frozen)
    first = jc.fit(frozen, adam(1e-2), train, **options)

    params, state = jc.transfer(model, KEY, images, first.params, first.state)
    second = jc.fit(model, adam(2e-3), train, params=params, state=state, **options)

    guesses = {
        "frozen": jc.predict(frozen, first.params, first.state, images).argmax(-1),
        "thawed": jc.predict(model, second.params, second.state, images).argmax(-1),
    }
    found = {stage: mean_iou(guess, masks) for stage, guess in guesses.items()}
    print("mean IoU:", ", ".join(f"{stage} {iou:.3f}" for stage, iou in found.items()))
    out.mkdir(parents=True, exist_ok=True)
    draw(images, {"truth": masks, **guesses}).savefig(out / "pretrained_segmentation.png", dpi=80)
    return found


def draw(images, masks):
    colors = np.array([(0.93, 0.93, 0.93), *colormaps["tab10"].colors[: len(KINDS)]])
    rows = {"image": images, **{name: colors[mask] for name, mask in masks.items()}}
    figure = Figure((11, 5.6), layout="constrained")
    grid = figure.subplots(len(rows), 6, subplot_kw={"xticks": [], "yticks": []})
    for (row, column), axes in np.ndenumerate(grid):
        name = list(rows)[row]
        axes.imshow(rows[name][column])
        axes.set_ylabel("" if column else name)
    keys = [Patch(color=color, label=kind) for color, kind in zip(colors[1:], KINDS, strict=True)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


if __name__ == "__main__":
    main()
