"""Results as Markdown tables and a plot."""

import statistics
from pathlib import Path

from benchmarks.runners import JOBS

PEERS = {"JAX peer": ("flax", "equinox", "keras"), "PyTorch": ("torch", "torch-compile")}


def _grouped(results: list[dict], *keys: str) -> dict[tuple, list[dict]]:
    groups = {}
    for result in results:
        groups.setdefault(tuple(result[key] for key in keys), []).append(result)
    return groups


def _ratio(case: list[dict], peers: tuple[str, ...], measure: str = "seconds") -> float | None:
    """The best peer's `measure` over jaxcnn's: above 1, jaxcnn is better."""
    values = {r["library"]: r[measure] for r in case if "skipped" not in r}
    rivals = [values[name] for name in peers if name in values]
    return min(rivals) / values["jaxcnn"] if rivals and values.get("jaxcnn") else None


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _measure_table(results: list[dict], measure: str, scale: float, peers: dict) -> str:
    libraries = [name for (name,) in _grouped(results, "library")]
    peers = {name: group for name, group in peers.items() if set(group) & set(libraries)}
    rows, ratios = [], {name: [] for name in peers}
    for (network,), case in _grouped(results, "network").items():
        cells = {r["library"]: r.get("skipped") or _figure(r[measure] * scale) for r in case}
        row = [network, *(cells.get(name, "").replace("unsupported", "") for name in libraries)]
        for name, group in peers.items():
            ratio = _ratio(case, group, measure)
            ratios[name] += [ratio] if ratio else []
            row.append(f"{ratio:.2f}×" if ratio else "")
        rows.append(row)
    means = [f"**{statistics.geometric_mean(r):.2f}×**" if r else "" for r in ratios.values()]
    rows.append(["geometric mean", *[""] * len(libraries), *means])
    return _table(["", *libraries, *(f"against {name}" for name in peers)], rows)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tables(results: list[dict]) -> str:
    sections = []
    for (job, dtype), part in _grouped(results, "job", "dtype").items():
        title = f"### {job}, {dtype}: {JOBS[job]} (ms)"
        sections += [title, _measure_table(part, "seconds", 1e3, PEERS)]
        if job == "step":
            flax = {"Flax": ("flax",)}
            sections += [f"### step, {dtype}: compile time (s)"]
            sections += [_measure_table(part, "compile_seconds", 1, flax)]
            sections += [f"### step, {dtype}: the process's peak memory after imports (MB)"]
            sections += [_measure_table(part, "megabytes", 1, flax)]
    return "\n\n".join(sections) + "\n"


def plot(results: list[dict], path: Path) -> None:
    """For the first job, each network's speed against the best of each kind of peer."""
    from matplotlib.figure import Figure

    (job, dtype), part = next(iter(_grouped(results, "job", "dtype").items()))
    cases = _grouped(part, "network")
    figure = Figure(figsize=(7, 1.4 + 0.36 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for shift, (name, group) in zip((-0.2, 0.2), PEERS.items(), strict=True):
        ratios = [_ratio(case, group) or float("nan") for case in cases.values()]
        rows = [row + shift for row in range(len(cases))]
        bars = axes.barh(rows, ratios, 0.4, label=f"against the fastest {name}")
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), [name for (name,) in cases])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel(f"jaxcnn's speed: {JOBS[job]}, {dtype}")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
