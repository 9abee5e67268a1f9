"""Time a whole epoch from JPEGs: `fit` on a stream, against PyTorch with a `DataLoader`.

PyTorch's interpreter needs torchvision. Its loader keeps its workers between epochs and hands over
uint8, and the best number of workers counts. A first epoch, which compiles, is not timed.
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, report
from benchmarks.networks import NETWORKS, Network

CLASSES = 3


class Case(NamedTuple):
    network: str
    size: int
    #: The files' width and height.
    stored: tuple[int, int]
    batch_size: int
    batches: int

    def build(self) -> Network:
        return Network((self.batch_size, self.size, self.size, 3), NETWORKS[self.network].ops)


#: The files are as large as Tiny ImageNet's or ImageNet's. With a light network, decoding counts.
CASES = {
    "64-light": Case("separable", 64, (64, 64), 64, 48),
    "64-light-from-500": Case("separable", 64, (500, 375), 64, 24),
    "64-resnet18": Case("resnet18-224", 64, (64, 64), 64, 12),
    "224-light": Case("separable", 224, (500, 375), 32, 12),
    "224-resnet18": Case("resnet18-224", 224, (500, 375), 16, 6),
}


def write_jpegs(folder: Path, case: Case, scale: float) -> None:
    """Turned copies of scikit-image's photographs."""
    from PIL import Image
    from skimage import data

    sources = data.chelsea(), data.coffee(), data.rocket()
    photos = [Image.fromarray(pixels).resize(case.stored) for pixels in sources]
    for index in range(case.batch_size * max(1, round(scale * case.batches))):
        path = folder / str(index % CLASSES) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photos[index % CLASSES].rotate(index).save(path, quality=90)


@functools.cache
def with_jaxcnn(name: str, folder: str) -> Callable[[], object]:
    import jaxcnn as jc
    from benchmarks.runners import jaxcnn_runner

    case = CASES[name]
    model = jc.serial(jc.rescale(1 / 255), jaxcnn_runner.build(case.build().ops, 2))
    stream = jc.data.image_folder(folder, case.size).stream(case.batch_size)
    return jaxcnn_runner.fit_in_turns(model, stream)


@functools.cache
def with_torch(name: str, folder: str, workers: int) -> Callable[[], object]:
    import torch
    from torchvision import datasets, transforms

    from benchmarks.runners import torch_runner

    case, device = CASES[name], torch_runner.DEVICE
    model = torch_runner.build(case.build())
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps = transforms.Resize(case.size), transforms.CenterCrop(case.size), transforms.PILToTensor()
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(folder, transforms.Compose(steps)),
        case.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
    )

    def epoch() -> float:
        for images, labels in loader:
            x = images.to(device, memory_format=torch.channels_last, non_blocking=True) / 255
            loss = torch.nn.functional.cross_entropy(model(x), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return epoch


def time_epoch(library: str, *arguments: object) -> dict:
    epoch = {"jaxcnn": with_jaxcnn, "torch": with_torch}[library](*arguments)
    began = time.perf_counter()
    epoch()
    return {"seconds": time.perf_counter() - began}


def compare(workers: dict[str, harness.Worker], name: str, args: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), CASES[name], args.scale)
        entrants = {"jaxcnn": ("jaxcnn", name, folder)}
        entrants |= {f"torch, {n} workers": ("torch", name, folder, n) for n in args.loader_workers}
        rounds = [
            {
                entrant: workers[arguments[0]].call("benchmarks.jpeg_epoch:time_epoch", *arguments)
                for entrant, arguments in entrants.items()
            }
            for _ in range(1 + args.rounds)
        ]
    return {entrant: _median([results[entrant] for results in rounds[1:]]) for entrant in entrants}


def _median(results: list[dict]) -> dict:
    failed = next((result for result in results if "skipped" in result), None)
    return failed or {"seconds": statistics.median(result["seconds"] for result in results)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jpeg_epoch", description=__doc__)
    counts = sorted({0, 1, *(max(1, (os.cpu_count() or 1) // part) for part in (4, 2, 1))})
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--loader-workers", nargs="+", type=int, default=counts, metavar="N")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=600, help="seconds to wait for a worker")
    harness.add_interpreter_option(parser)
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        workers = {
            library: stack.enter_context(
                harness.Worker(harness.interpreter(library, args.python), args.patience)
            )
            for library in ("jaxcnn", "torch")
        }
        cases = {name: compare(workers, name, args) for name in args.cases}
    entrants = list(cases[args.cases[0]])
    table = report.measure_table(cases, entrants, {"PyTorch": entrants[1:]}, "seconds", 1)
    print(f"### An epoch from JPEGs (s)\n\n{table}")


if __name__ == "__main__":
    main()
