"""Time networks and jobs in each library, and write tables, a plot and JSON."""

import argparse
import itertools
import json
from pathlib import Path

from benchmarks import harness, report
from benchmarks.networks import LAYERS, NETWORKS
from benchmarks.runners import JOBS

LIBRARIES = ["jaxcnn", "flax", "equinox", "keras", "torch", "torch-compile"]
QUICK = {
    "networks": ["small", "vgg"],
    "jobs": ["step"],
    "dtypes": ["float32"],
    "libraries": ["jaxcnn", "flax", "torch"],
}
EVERYTHING = {
    "networks": [*NETWORKS, *LAYERS],
    "jobs": list(JOBS),
    "dtypes": ["float32", "bfloat16"],
    "libraries": LIBRARIES,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for name, choices in EVERYTHING.items():
        parser.add_argument(
            f"--{name}", nargs="+", choices=choices, metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument("--quick", action="store_true", help=f"where no filter is given: {QUICK}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patience", type=float, default=300, help="seconds to wait for a worker")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"))
    harness.add_interpreter_option(parser)
    args = parser.parse_args()
    chosen = {k: getattr(args, k) or v for k, v in (QUICK if args.quick else EVERYTHING).items()}
    pythons = {name: harness.interpreter(name, args.python) for name in chosen["libraries"]}

    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    for dtype, job, network in itertools.product(
        chosen["dtypes"], chosen["jobs"], chosen["networks"]
    ):
        if (job == "layer") != (network in LAYERS):
            continue
        case = harness.measure(pythons, network, job, dtype, args.rounds, args.patience)
        times = (
            f"{r['library']} {r.get('skipped') or format(r['seconds'] * 1e3, '.2f')}" for r in case
        )
        print(network, job, dtype, "ms:", ", ".join(times), flush=True)
        results += case
        record = {"hardware": harness.hardware(), "results": results}
        (args.out / "results.json").write_text(json.dumps(record, indent=1))
    if not results:
        parser.error("nothing to run: the job 'layer' goes with single layers, and only with them")
    (args.out / "tables.md").write_text(report.tables(results))
    report.plot(results, args.out / "speed.png")
    print(f"\n{report.tables(results)}\nWritten to {args.out}")


if __name__ == "__main__":
    main()
