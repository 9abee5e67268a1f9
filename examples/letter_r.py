"""A CNN with no training: find the letter R with three filters set by hand, and count votes."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxcnn as jc

FONT = {
    "R": "#####. #....# #....# #....# #####. #.#... #..#.. #...#. #....#",
    "P": "#####. #....# #....# #....# #####. #..... #..... #..... #.....",
    "B": "#####. #....# #....# #....# #####. #....# #....# #....# #####.",
    "T": "###### ...#.. ...#.. ...#.. ...#.. ...#.. ...#.. ...#.. ...#..",
    "J": ".....# .....# .....# .....# .....# .....# .....# #....# .####.",
}
FILTERS = {
    "upright": np.tile([0, 1, 0], (3, 1)),
    "level": np.tile([0, 1, 0], (3, 1)).T,
    "slanted": np.eye(3),
}

model = jc.serial(
    once=jc.conv(3, 3, use_bias=False),
    again=jc.depthwise_conv(3, use_bias=False),
    cut=jc.threshold_relu(),
    pooled=jc.max_pool(2),
    row=jc.flatten(),
)
kernel = {"kernel": np.stack(list(FILTERS.values()), -1)[:, :, None].astype(np.float32) / 9}
params = {"once": kernel, "again": kernel}


def draw(letter):
    return np.pad([[mark == "#" for mark in row] for row in FONT[letter].split()], ((2, 3), (4, 4)))


def candidates():
    r = draw("R")
    return {
        "R": r,
        "R shifted 1": np.roll(r, 1, 1),
        "R shifted 3": np.roll(r, 3, 1),
        "R sheared": np.stack([np.roll(row, (7 - y) // 4) for y, row in enumerate(r)]),
        "R turned 90°": np.rot90(r),
        "R mirrored": r[:, ::-1],
        "R upside down": r[::-1],
        **{letter: draw(letter) for letter in "PBTJ"},
    }


def picture_stages(image, stages, path):
    figure = Figure((9, 6.6), layout="constrained")
    grid = figure.add_gridspec(4, 5, height_ratios=[4, 4, 4, 1])
    for row, name in enumerate(FILTERS):
        panels = {
            "image": image,
            **{s: stages[s][0, ..., row] for s in ("once", "again", "cut", "pooled")},
        }
        for column, (stage, values) in enumerate(panels.items()):
            axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
            axes.imshow(values, "Greys")
            axes.set(title=f"{stage}, to {values.max():.2f}", ylabel="" if column else name)
    axes = figure.add_subplot(grid[3, :], yticks=[], title="the pooled cells in a row")
    axes.imshow(stages["row"][:1], "Greys", aspect="auto")
    figure.savefig(path)


def main(out=Path("out")):
    shown = candidates()
    x = np.stack(list(shown.values()))[..., None].astype(np.float32)
    stages = jax.device_get(jc.activations(model, params, {}, x))
    cells = stages["row"] / stages["row"].max()
    strong = cells[0] > 0
    votes = {
        name: (row[strong].mean(), row[~strong].mean())
        for name, row in zip(shown, cells, strict=True)
    }
    # Any ink near the middle votes for R a little, so the lead must be at least half of R's own.
    needed = (votes["R"][0] - votes["R"][1]) / 2
    taken = {name: bool(pro - con >= needed) for name, (pro, con) in votes.items()}
    for name, (pro, con) in votes.items():
        print(f"{name:14} for {pro:.2f}  against {con:.2f}  {'R' if taken[name] else 'not R'}")
    print(
        "copies of R that it misses:",
        [name for name in taken if name[0] == "R" and not taken[name]],
    )
    print("letters mistaken for R:", [name for name in taken if name[0] != "R" and taken[name]])

    out.mkdir(parents=True, exist_ok=True)
    picture_stages(x[0, ..., 0], stages, out / "letter_r.png")
    return taken


if __name__ == "__main__":
    main()
