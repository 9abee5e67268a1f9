"""Time convolutions of random shapes against plain `lax`.

    python -m benchmarks.conv_rule --shapes 100 --seed 1

For each direction it reports how often, and by how much, jaxcnn loses.
"""

import argparse
import functools
import json
import math
import statistics
from pathlib import Path

import jax
import numpy as np

from benchmarks.timing import alternate
from jaxcnn.core.geometry import Geometry
from jaxcnn.kernels.conv import cpu, xla
from jaxcnn.kernels.conv.problem import Convolution, Direction


def random_layer(rng: np.random.Generator) -> tuple[Convolution, int]:
    """A convolution and a batch size, of 0.02 to 1.5 GFLOP."""

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def channels() -> int:
        count = log_uniform(6, 512)
        return count if count < 16 or rng.random() < 0.15 else count // 8 * 8

    while True:
        rank = int(rng.choice([1, 2, 3], p=[0.1, 0.8, 0.1]))
        size = int(rng.choice([1, 2, 3, 4, 5, 7], p=[0.1, 0.03, 0.55, 0.04, 0.18, 0.1]))
        stride = int(rng.choice([1, 2], p=[0.75, 0.25]))
        dilation = 2 if stride == 1 and rng.random() < 0.05 else 1
        inputs = int(rng.choice([1, 3])) if rng.random() < 0.12 else channels()
        outputs, groups = channels(), 1
        if rng.random() < 0.1:
            outputs = groups = inputs
        elif rng.random() < 0.05 and inputs % 8 == outputs % 8 == 0:
            groups = int(rng.choice([2, 4, 8]))
        length = log_uniform(4, {1: 2000, 2: 160, 3: 32}[rank])
        geometry = Geometry.of((size,) * rank, stride, dilation, "same")
        conv = Convolution(geometry.on((length,) * rank), inputs, outputs, groups)
        batch = 2 ** int(rng.integers(0, 9))
        values = batch * length**rank * max(inputs, outputs)
        if 1e7 < batch * conv.multiplications < 7.5e8 and values < 6e6:
            return conv, batch


def measure(conv: Convolution, batch: int) -> dict[str, dict[str, float]]:
    rng = np.random.default_rng(0)
    y, x, w = (
        jax.device_put(rng.standard_normal(conv.result_shape(direction, batch), np.float32))
        for direction in Direction
    )
    operands = {Direction.OUTPUT: (x, w), Direction.INPUT: (y, w), Direction.KERNEL: (x, y)}
    seconds = {}
    for direction, name in zip(Direction, ("output", "input_grad", "kernel_grad"), strict=True):
        calls = {
            label: functools.partial(
                jax.jit(functools.partial(solve, direction=direction, conv=conv)),
                *operands[direction],
            )
            for label, solve in {"jaxcnn": cpu.solve, "lax": xla.solve}.items()
        }
        seconds[name] = alternate(calls, rounds=5)
    seconds["all three"] = {label: sum(row[label] for row in seconds.values()) for label in calls}
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("out/conv_rule.jsonl"))
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    with args.out.open("w") as log:
        for _ in range(args.shapes):
            conv, batch = random_layer(rng)
            rows.append(measure(conv, batch))
            print(
                json.dumps({"conv": repr(conv), "batch": batch, **rows[-1]}), file=log, flush=True
            )
            jax.clear_caches()

    print("| Direction | Speed against lax | Over 10% slower | Worst |\n|---|---|---|---|")
    for name in rows[0]:
        # Below 0.2 ms, the call itself is much of the time.
        timed = [row[name] for row in rows if max(row[name].values()) >= 2e-4]
        ratios = [seconds["lax"] / seconds["jaxcnn"] for seconds in timed]
        losses = sum(ratio < 1 / 1.1 for ratio in ratios)
        mean = statistics.geometric_mean(ratios)
        print(f"| {name} | {mean:.2f}× | {losses} of {len(ratios)} | {min(ratios):.2f}× |")


if __name__ == "__main__":
    main()
