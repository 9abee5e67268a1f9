"""Time networks and whole jobs in each library, and write JSON and tables.

What `results.json` already holds is not timed again, so a run that was stopped goes on.
"""

import argparse
import contextlib
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import harness, report
from benchmarks.comparisons import COMPARISONS, ENVIRONMENTS, Comparison
from benchmarks.networks import LAYERS, NETWORKS
from benchmarks.workloads import WORKLOADS

LIBRARIES = ["flax", "equinox", "keras", "torch", "torch-compile", "onnxruntime"]
HEADLINES = [
    *("step", "infer", "infer-1", "bfloat16", "vmap", "avx2", "augment", "layers"),
    *("fashion", "sweep-small", "start-small", "start-mixup", "start-mobilenet", "start-residual"),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def add_filter(name: str, choices: list[str], default: list[str], note: str) -> None:
        listing = f"{note}: {', '.join(choices)}"
        parser.add_argument(
            name, nargs="+", choices=choices, default=default, metavar="NAME", help=listing
        )

    networks = [*NETWORKS, *LAYERS]
    add_filter("--only", [*COMPARISONS, *WORKLOADS], HEADLINES, "what to time")
    add_filter("--networks", networks, networks, "on which networks")
    add_filter("--without", LIBRARIES, [], "peers to leave out")
    parser.add_argument("--again", action="store_true", help="replace the results that there are")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each library takes")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each whole job")
    parser.add_argument("--patience", type=float, default=300, help="seconds to wait for a worker")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    harness.add_interpreter_option(parser)
    return parser.parse_args()


def compare(
    comparison: Comparison,
    network: str,
    worker: Callable[[str, str], harness.Worker],
    args: argparse.Namespace,
) -> dict[str, dict]:
    contestants = {
        name: worker(library, comparison.environment).prepare(
            "benchmarks.runners:prepare", library, network, job, dtype
        )
        for name, (library, job, dtype) in comparison.entrants.items()
        if library not in args.without
    }
    case = harness.race(contestants, args.rounds, comparison.peers.values())
    counts = {name: r["parameters"] for name, r in case.items() if "skipped" not in r}
    # Recurrent layers have one or two bias vectors, depending on the library.
    if network in NETWORKS and len(set(counts.values())) > 1:
        raise SystemExit(f"The libraries built different networks for {network}: {counts}")
    return case


def time_networks(args: argparse.Namespace, is_due: Callable) -> Iterator[tuple[str, str, dict]]:
    """Network by network, so that a job that is in several comparisons is compiled once."""
    with contextlib.ExitStack() as stack:
        workers: dict[tuple[str, str], harness.Worker] = {}

        def worker(library: str, environment: str) -> harness.Worker:
            if (library, environment) not in workers:
                python = harness.interpreter(library, args.python)
                new = harness.Worker(python, args.patience, ENVIRONMENTS[environment])
                workers[library, environment] = stack.enter_context(new)
            return workers[library, environment]

        for network in args.networks:
            for name, comparison in COMPARISONS.items():
                if name in args.only and network in comparison.networks and is_due(name, network):
                    yield name, network, compare(comparison, network, worker, args)
            for used in workers.values():
                used.forget()


def time_workloads(args: argparse.Namespace, is_due: Callable) -> Iterator[tuple[str, str, dict]]:
    """Each in a new process, which has compiled nothing. A figure is the median run."""

    def call(library: str, function: str, *arguments: object) -> dict:
        with harness.Worker(harness.interpreter(library, args.python), args.patience) as worker:
            return worker.call(f"benchmarks.workloads.running:{function}", *arguments)

    names = [name for name in args.only if name in WORKLOADS and is_due(report.WHOLE_JOBS, name)]
    with tempfile.TemporaryDirectory() as folder:
        if names:
            call("jaxcnn", "write_inputs", folder, names)
        for name in names:
            runs = {library: [] for library in WORKLOADS[name] if library not in args.without}
            for seed in range(args.repeats):
                for library, results in runs.items():
                    results.append(call(library, "work", library, name, folder, seed))
            yield report.WHOLE_JOBS, name, {library: _median(r) for library, r in runs.items()}


def _median(runs: list[dict]) -> dict:
    return sorted(runs, key=lambda run: run.get("seconds", float("inf")))[len(runs) // 2]


def _is_due(results: dict, again: bool, name: str, case: str) -> bool:
    found = results.get(name, {}).get(case)
    return again or not found or any(r.get("skipped") == "failed" for r in found.values())


def main() -> None:
    args = parse_arguments()
    path = args.out / "results.json"
    record = {"hardware": harness.hardware(), "results": {}}
    if path.exists():
        record = json.loads(path.read_text())
    if record["hardware"] != harness.hardware():
        raise SystemExit(
            f"{path} is from other hardware, {record['hardware']}. Give another --out."
        )
    args.out.mkdir(parents=True, exist_ok=True)

    timed: dict[str, dict] = {}
    is_due = functools.partial(_is_due, record["results"], args.again)
    for measure in (time_networks, time_workloads):
        for name, row, case in measure(args, is_due):
            times = (f"{entrant} {report.cell(r, 'seconds', 1e3)}" for entrant, r in case.items())
            print(f"{name}, {row} (ms):", "; ".join(times), flush=True)
            for results in (timed, record["results"]):
                results.setdefault(name, {})[row] = case
            # Whole or not at all, so that stopping the run loses nothing.
            draft = path.with_suffix(".part")
            draft.write_text(json.dumps(record, indent=1))
            draft.replace(path)
    (args.out / "tables.md").write_text(report.tables(record["results"]))
    print(f"\n{report.tables(timed)}\nAll results are in {args.out}")


if __name__ == "__main__":
    main()
