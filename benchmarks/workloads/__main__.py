"""Run whole workloads in each library, a process each, taking turns."""

import argparse
import importlib
import json
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.worker import peak_megabytes
from benchmarks.workloads import SEARCHES, WORKLOADS


def write_inputs(folder: Path, workloads: list[str]) -> None:
    """The data as plain files, so that a peer's interpreter needs no jaxcnn."""
    import jaxcnn as jc

    needed = {SEARCHES[name].data if name in SEARCHES else name for name in workloads}
    for name, load in (("digits", jc.data.digits), ("fashion", jc.data.fashion_mnist)):
        if name in needed:
            (a, b), (c, d) = (data := load()).train, data.test
            np.savez(folder / name, train_x=a, train_y=b, test_x=c, test_y=d)
    if needed & {"loader", "stream-memory"}:
        from PIL import Image
        from skimage import data as photos

        pictures = [
            Image.fromarray(load()) for load in (photos.chelsea, photos.coffee, photos.rocket)
        ]
        for index in range(3000):
            path = folder / "pictures" / str(index % 3) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            pictures[index % 3].rotate(index).save(path, quality=90)


def work(library: str, workload: str, folder: Path) -> dict:
    module = importlib.import_module(f"benchmarks.workloads.with_{library}")
    if workload in SEARCHES:
        search = SEARCHES[workload]
        parts = search.split(np.load(folder / f"{search.data}.npz"))
        run, arguments = module.sweep, (search, *parts)
    elif workload == "fashion":
        run, arguments = module.fashion, (dict(np.load(folder / "fashion.npz")),)
    else:
        run, arguments = getattr(module, workload.replace("-", "_")), (folder / "pictures",)
    began = time.perf_counter()
    found = run(*arguments)
    return {"seconds": time.perf_counter() - began, "megabytes": peak_megabytes(), **found}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--libraries", nargs="+", default=["jaxcnn", "flax", "torch"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    harness.add_interpreter_option(parser)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(work(*args.worker[:2], Path(args.worker[2]))))
        return

    print(harness.hardware())
    with tempfile.TemporaryDirectory() as folder:
        # In a child, because a worker's peak memory starts from this process's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, Path(folder), args.only).result()
        for workload in args.only:
            libraries = [name for name in WORKLOADS[workload] if name in args.libraries]
            for library in libraries * args.rounds:
                command = [harness.interpreter(library, args.python), "-m", "benchmarks.workloads"]
                command += ["--worker", library, workload, folder]
                found = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
                figures = ", ".join(f"{name} {value:.4g}" for name, value in found.items())
                print(f"{workload}, {library}: {figures}", flush=True)


if __name__ == "__main__":
    main()
