"""What a worker does for a workload."""

import importlib
import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.worker import peak_megabytes
from benchmarks.workloads import SEARCHES, STARTS


def write_inputs(directory: str, workloads: list[str]) -> dict:
    """The data as plain files, so that a peer's interpreter needs no jaxcnn."""
    import jaxcnn as jc

    folder = Path(directory)
    needed = {SEARCHES[name].data if name in SEARCHES else name for name in workloads}
    if "speedrun" in needed:
        from examples.speedrun import Recipe

        needed.add("fashion")
        (folder / "recipe.json").write_text(json.dumps(Recipe()._asdict()))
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
    return {}


def work(library: str, workload: str, directory: str, seed: int) -> dict:
    """Imports and the reading of arrays are not timed."""
    module, folder = (
        importlib.import_module(f"benchmarks.workloads.with_{library}"),
        Path(directory),
    )
    if workload in SEARCHES:
        search = SEARCHES[workload]
        parts = search.split(np.load(folder / f"{search.data}.npz"))
        run, arguments = module.sweep, (search, *parts)
    elif workload in STARTS:
        run, arguments = module.first_epoch, (workload,)
    elif workload == "fashion":
        run, arguments = module.fashion, (dict(np.load(folder / "fashion.npz")), seed)
    elif workload == "speedrun":
        recipe = SimpleNamespace(**json.loads((folder / "recipe.json").read_text()))
        run, arguments = module.speedrun, (dict(np.load(folder / "fashion.npz")), recipe, seed)
    else:
        run, arguments = getattr(module, workload.replace("-", "_")), (folder / "pictures",)
    began, cpu_before = time.perf_counter(), time.process_time()
    found = run(*arguments)
    seconds = {"seconds": time.perf_counter() - began}
    costs = {"CPU seconds": time.process_time() - cpu_before, "megabytes": peak_megabytes()}
    return seconds | costs | found
