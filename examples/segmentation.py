"""A U-Net, with no dense layer, labels each pixel as background, disc or square."""

from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxcnn as jc


def shapes(count, size, seed):
    """Noisy images with a disc and a square of random brightness, and their masks."""
    rng, (rows, columns) = np.random.default_rng(seed), np.indices((size, size))
    images, masks = rng.normal(60, 15, (count, size, size)), np.zeros((count, size, size), np.int32)
    for image, mask in zip(images, masks, strict=True):
        for label in rng.permutation([1, 2]):
            (top, left), radius = rng.uniform(0.2, 0.8, 2) * size, rng.uniform(0.12, 0.2) * size
            offsets = np.stack([rows - top, columns - left])
            inside = np.linalg.norm(offsets, 2 if label == 1 else np.inf, axis=0) < radius
            image[inside], mask[inside] = rng.normal(rng.uniform(130, 230), 15, inside.sum()), label
    return images.clip(0, 255).astype(np.uint8)[..., None], masks


def main(count=1024, epochs=8, out=Path("out")):
    model = jc.serial(jc.rescale(1 / 255), jc.models.unet(3, width=8, depth=2))
    optimizer = optax.adam(optax.cosine_onecycle_schedule(epochs * (count // 16), 0.02))
    flips = jc.augment.together(jc.random_flip(), jc.random_flip("vertical"))
    options = {"key": jax.random.key(0), "epochs": epochs, "batch_size": 16, "augment": flips}
    run = jc.fit(model, optimizer, shapes(count, 32, seed=0), **options)

    images, masks = shapes(200, 32, seed=1)
    guesses = jc.predict(model, run.params, run.state, images).argmax(-1)
    overlap = {}
    for label, name in enumerate(["background", "disc", "square"]):
        true, guessed = masks == label, guesses == label
        overlap[name] = (true & guessed).sum() / (true | guessed).sum()
        print(f"IoU of {name}: {overlap[name]:.3f}")

    figure = Figure((10, 4), layout="constrained")
    rows = {
        "image": (images[..., 0], "gray", 255),
        "truth": (masks, "viridis", 2),
        "U-Net": (guesses, "viridis", 2),
    }
    for panels, (name, (pictures, colors, top)) in zip(
        figure.subplots(3, 8), rows.items(), strict=True
    ):
        for axes, picture in zip(panels, pictures, strict=False):
            axes.imshow(picture, colors, vmin=0, vmax=top)
            axes.set(xticks=[], yticks=[])
        panels[0].set_ylabel(name)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "segmentation.png")
    return overlap


if __name__ == "__main__":
    main()
