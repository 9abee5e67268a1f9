"""Check jaxcnn on this machine's GPU or TPU, time it beside Flax and PyTorch, and write a report.

Each part runs in a process of its own, which has the accelerator to itself and is ended when its
time is up. The time that a part leaves over goes to the next.
"""

import argparse
import importlib.util
import time
from pathlib import Path

from benchmarks.accelerator import parts
from benchmarks.accelerator.report import Report

#: Seconds for all the parts, in the full form and in the small.
SECONDS, SMALL_SECONDS = 450, 85


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a short form, on four CPU devices")
    parser.add_argument("--out", type=Path, default=Path("out/accelerator.md"))
    args = parser.parse_args()
    peers = [name for name in ("flax", "torch") if importlib.util.find_spec(name)]
    plan = parts.plan(peers, args.small)
    report = Report(args.out, plan)
    seconds, shares = SMALL_SECONDS if args.small else SECONDS, sum(part.share for part in plan)
    deadline = time.monotonic()
    for part in plan:
        deadline += seconds * part.share / shares
        for row, result in parts.run(part, deadline, args.small):
            report.add(part, row, result)
            print(f"{part.title}, {part.library}, {row}: {report.cell(part, row)}", flush=True)
    print(f"\n{report.verdict()} The report is in {args.out}")
    raise SystemExit(1 if report.failures() else 0)


if __name__ == "__main__":
    main()
