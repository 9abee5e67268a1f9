"""Choose a learning rate for imbalanced classes, by macro-F1 over three grouped folds."""

import functools
import itertools
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
from PIL import Image

import jaxcnn as jc


def main(table, name="timm/resnet18.a1_in1k", size=64, epochs=3, out=Path("out")):
    """`table` has the columns `path`, `label` and `group`. A group is never on both sides."""
    files = jc.data.image_files(table["path"], table["label"], size)
    folds = jc.data.folds(files.arrays(), 3, groups=table["group"])
    model = jc.models.pretrained(name, classes=files.classes).model
    loss = functools.partial(jc.losses.cross_entropy, weights=1 / np.bincount(files.labels))

    def build(lr, fold):
        train, held_out = folds[fold]
        return {"model": model, "optimizer": optax.adamw(lr), "data": train, "validation": held_out}

    space = jc.grid(lr=[1e-4, 1e-3, 1e-2], fold=range(3))
    scores = {"loss": loss, "metrics": [jc.metrics.f1()], "monitor": "val_f1"}
    found = jc.sweep(build, space, key=jax.random.key(0), epochs=epochs, batch_size=32, **scores)
    print(found)
    out.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(found.over_seeds()).to_csv(out / "cross_validation.csv", index=False)
    jc.plot.scores(found).savefig(out / "cross_validation.png")
    return found


def write_table(folder, data, counts):
    """`counts` items of the first classes. Each is a group of two files: itself, and mirrored."""
    folder.mkdir(parents=True, exist_ok=True)
    (images, labels), rows = data.train, []
    for label, count in enumerate(counts):
        for item, side in itertools.product(np.flatnonzero(labels == label)[:count], [1, -1]):
            rows.append((folder / f"{item}_{side}.png", data.classes[label], item))
            Image.fromarray(images[item, :, ::side, 0]).save(rows[-1][0])
    return pd.DataFrame(rows, columns=["path", "label", "group"])


if __name__ == "__main__":
    main(write_table(Path("out/items"), jc.data.fashion_mnist(), [75, 36, 18, 9]))
