"""Time ONNX Runtime on jaxcnn's export of named models, and on PyTorch's export of timm's.

PyTorch's interpreter needs timm and onnxscript. Both files run in this one's ONNX Runtime.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import harness, report
from benchmarks.runners import Prepared

MODELS = ["resnet18", "mobilenetv3_large_100", "convnext_tiny"]
LIBRARIES = "jaxcnn", "torch"
SIDE = 224


def export_jaxcnn(name: str, path: str) -> dict:
    import jax

    import jaxcnn as jc
    from jaxcnn.models.timm_config import ARCHITECTURES

    model, shape = ARCHITECTURES[name](), (1, SIDE, SIDE, 3)
    params, state = model.init(jax.random.key(0), shape)
    # Either exporter may drop a bias of zeros, which a trained model does not have.
    params = jax.tree.map(lambda weight: np.asarray(weight) + 0.01 * (weight.ndim == 1), params)
    jc.export(path, model, params, state, shape)
    return {"parameters": sum(weight.size for weight in jax.tree.leaves(params))}


def export_torch(name: str, path: str) -> dict:
    import timm
    import torch

    model, example = timm.create_model(name).eval(), torch.zeros(2, 3, SIDE, SIDE)
    for weight in model.parameters():
        weight.data += 0.01 * (weight.ndim == 1)
    free_batch = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, (example,), path, dynamic_shapes=free_batch, verbose=False)
    return {"parameters": sum(weight.numel() for weight in model.parameters())}


def in_onnxruntime(path: str, batch: int, parameters: int) -> Prepared:
    import onnxruntime

    from benchmarks.runners.onnxruntime_runner import open_session

    session = open_session(path)
    (given,) = session.get_inputs()
    x = np.random.default_rng(0).standard_normal((batch, *given.shape[1:]), np.float32)

    def run() -> float:
        began = time.perf_counter()
        session.run(None, {given.name: x})
        return time.perf_counter() - began

    return Prepared(run, parameters, onnxruntime.__version__, "cpu")


def export(name: str, paths: dict[str, str], args: argparse.Namespace) -> int:
    """Write each library's file, and give the number of parameters."""
    found = {}
    for library, path in paths.items():
        with harness.Worker(harness.interpreter(library, args.python), args.patience) as worker:
            found[library] = worker.call(f"benchmarks.onnx_export:export_{library}", name, path)
    if found["jaxcnn"] != found["torch"] or "skipped" in found["jaxcnn"]:
        raise SystemExit(f"The libraries did not export the same network for {name}: {found}")
    return found["jaxcnn"]["parameters"]


def compare(paths: dict[str, str], batch: int, parameters: int, args: argparse.Namespace) -> dict:
    python = harness.interpreter("onnxruntime", args.python)
    with contextlib.ExitStack() as stack:
        contestants = {
            library: stack.enter_context(harness.Worker(python, args.patience)).prepare(
                "benchmarks.onnx_export:in_onnxruntime", path, batch, parameters
            )
            for library, path in paths.items()
        }
        return harness.race(contestants, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_export", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME", help="timm's names")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patience", type=float, default=600, help="seconds to wait for a worker")
    harness.add_interpreter_option(parser)
    args = parser.parse_args()

    cases = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            paths = {library: str(Path(folder, f"{library}.onnx")) for library in LIBRARIES}
            parameters = export(name, paths, args)
            for batch in args.batches:
                cases[f"{name}, batch {batch}"] = compare(paths, batch, parameters, args)
    times = report.measure_table(cases, list(LIBRARIES), {"PyTorch": ["torch"]}, "seconds", 1e3)
    print(f"### ONNX Runtime on each library's export (ms)\n\n{times}")


if __name__ == "__main__":
    main()
