"""Draw the headline ratios from the benchmarks' results."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.comparisons import COMPARISONS

#: Each bar's label, with the comparison or the whole job that it shows, and the peers.
BARS = {
    "Training step\nagainst Flax": ("step", "JAX"),
    "Training step\nagainst PyTorch": ("step", "PyTorch"),
    "Training step in bfloat16\nagainst PyTorch": ("bfloat16", "PyTorch"),
    "Inference\nagainst ONNX Runtime and PyTorch": ("infer", "the faster"),
    "Inference on one image\nagainst ONNX Runtime and PyTorch": ("infer-1", "the faster"),
    "Fashion-MNIST to 92%\nagainst PyTorch": ("fashion", "torch"),
    "Fashion-MNIST to 94%\nagainst PyTorch": ("speedrun", "torch"),
    "A sweep of 8 trials\nagainst PyTorch": ("sweep-small", "torch"),
}


def find_ratios(results: dict, name: str, peer: str) -> list[float]:
    if name in COMPARISONS:
        return report.ratios(results.get(name, {}), COMPARISONS[name].peers[peer])
    case = results.get(report.WHOLE_JOBS, {}).get(name)
    return report.ratios({name: case}, [peer]) if case else []


def draw(runs: list[dict]) -> Figure:
    """Each bar comes from the last of the runs that has it."""
    found = {
        label: ratios
        for label, source in BARS.items()
        for results in runs
        if (ratios := find_ratios(results, *source))
    }
    if not found:
        raise SystemExit("The results hold none of the headline comparisons.")
    means = [statistics.geometric_mean(ratios) for ratios in found.values()]
    labels = [
        f"{mean:.1f}×" + (f"  ({min(ratios):.1f} to {max(ratios):.1f})" if len(ratios) > 1 else "")
        for mean, ratios in zip(means, found.values(), strict=True)
    ]

    figure = Figure(figsize=(8, 1 + 0.5 * len(found)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(found), means, 0.62, color="#2f6fb3")
    on_white = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, labels, padding=5, bbox=on_white)
    axes.axvline(1, color="black", linewidth=0.9, linestyle="--")
    axes.invert_yaxis()
    axes.set_xlim(0, 1.4 * max(*means, 1))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("jaxcnn's speed over the fastest peer's: geometric mean (range)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    default = [Path("out/benchmarks/results.json")]
    parser.add_argument("--results", nargs="+", type=Path, default=default)
    parser.add_argument("--out", type=Path, default=Path("docs/images/speed.png"))
    args = parser.parse_args()
    runs = [json.loads(path.read_text())["results"] for path in args.results]
    draw(runs).savefig(args.out, dpi=120)


if __name__ == "__main__":
    main()
