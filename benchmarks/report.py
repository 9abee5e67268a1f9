"""Results as Markdown tables. They are kept as `results[comparison][network][entrant]`."""

import statistics
from collections.abc import Sequence

from benchmarks.comparisons import COMPARISONS

#: Where workloads are kept among the comparisons.
WHOLE_JOBS = "whole jobs"


def ratio(case: dict[str, dict], peers: Sequence[str], measure: str = "seconds") -> float | None:
    """The best peer's `measure` over the first entrant's: above 1, the first is better."""
    values = {name: r[measure] for name, r in case.items() if measure in r and "skipped" not in r}
    rivals = [values[name] for name in peers if name in values]
    ours = values.get(next(iter(case)))
    return min(rivals) / ours if rivals and ours else None


def ratios(cases: dict[str, dict], peers: Sequence[str], measure: str = "seconds") -> list[float]:
    return list(filter(None, (ratio(case, peers, measure) for case in cases.values())))


def cell(result: dict | None, measure: str, scale: float) -> str:
    if result is None or result.get("skipped") == "unsupported":
        return ""
    return result.get("skipped") or _figure(result[measure] * scale)


def tables(results: dict[str, dict]) -> str:
    sections = []
    for name, comparison in COMPARISONS.items():
        if cases := results.get(name):
            entrants, peers = list(comparison.entrants), comparison.peers
            sections += [f"### {comparison.title} (ms)"]
            sections += [measure_table(cases, entrants, peers, "seconds", 1e3)]
    if steps := results.get("step"):
        columns = ["jaxcnn", "flax"], {"Flax": ("flax",)}
        sections += ["### A step's compile time (s)"]
        sections += [measure_table(steps, *columns, "compile_seconds", 1)]
        sections += ["### A step's planned temporaries (MB)"]
        sections += [measure_table(steps, *columns, "planned_bytes", 2**-20)]
    if jobs := results.get(WHOLE_JOBS):
        sections += ["### Whole jobs, compilation included", _jobs_table(jobs)]
    return "\n\n".join(sections) + "\n"


def measure_table(
    cases: dict[str, dict], entrants: list[str], peers: dict, measure: str, scale: float
) -> str:
    entrants = [name for name in entrants if any(name in case for case in cases.values())]
    peers = {name: group for name, group in peers.items() if ratios(cases, group, measure)}
    rows = [
        [
            network,
            *(cell(case.get(name), measure, scale) for name in entrants),
            *(_times(ratio(case, group, measure)) for group in peers.values()),
        ]
        for network, case in cases.items()
    ]
    means = (statistics.geometric_mean(ratios(cases, group, measure)) for group in peers.values())
    if peers:
        rows.append(["geometric mean", *[""] * len(entrants), *(f"**{_times(m)}**" for m in means)])
    return _table(["", *entrants, *(f"against {name}" for name in peers)], rows)


def _jobs_table(jobs: dict[str, dict]) -> str:
    rows = []
    for job, case in jobs.items():
        for library, result in case.items():
            facts = {k: v for k, v in result.items() if k not in ("seconds", "skipped")}
            notes = ", ".join(f"{name} {_figure(value)}" for name, value in facts.items())
            against = "" if library == "jaxcnn" else _times(ratio(case, [library]))
            rows.append([job, library, cell(result, "seconds", 1), against, notes])
    return _table(["", "library", "seconds", "over jaxcnn's", ""], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _times(value: float | None) -> str:
    return f"{value:.2f}×" if value else ""
