"""Time jaxcnn's named models against timm's, in PyTorch. The latter's interpreter needs timm."""

import argparse
import contextlib

from benchmarks import harness, report
from benchmarks.networks import Network, dense, global_pool
from benchmarks.runners import Prepared

MODELS = ["mobilenetv3_large_100", "efficientnet_b0", "densenet121", "resnext50_32x4d"]
JOBS = {"step": "A training step", "infer": "Inference on the batch"}
#: Stands for any of the models, where a runner needs only the shapes of a batch and its logits.
IMAGENET = Network((8, 224, 224, 3), [global_pool, dense(1000)])


def with_jaxcnn(name: str, job: str) -> Prepared:
    import jaxcnn as jc
    from benchmarks.runners import jax_jobs
    from jaxcnn.models.timm_config import ARCHITECTURES

    model = ARCHITECTURES[name]()

    def apply(params, state, x, key, training):
        return model.apply(params, state, x, jc.Mode(training, key))

    return jax_jobs.prepare(jax_jobs.Model(model.init, apply), IMAGENET, job, jc.__version__)


def with_torch(name: str, job: str) -> Prepared:
    import timm
    import torch

    from benchmarks.runners import torch_runner

    model = timm.create_model(name).to(torch_runner.DEVICE, memory_format=torch.channels_last)
    return torch_runner.prepare_module(model, IMAGENET, job, "float32")


def compare(workers: dict[str, harness.Worker], name: str, job: str, rounds: int) -> dict:
    contestants = {
        library: worker.prepare(f"benchmarks.timm_models:with_{library}", name, job)
        for library, worker in workers.items()
    }
    case = harness.race(contestants, rounds)
    for worker in workers.values():
        worker.forget()
    counts = {library: r["parameters"] for library, r in case.items() if "skipped" not in r}
    if len(set(counts.values())) > 1:
        raise SystemExit(f"The libraries built different networks for {name}: {counts}")
    return case


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.timm_models", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME", help="timm's names")
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--rounds", type=int, default=5)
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
        for job in args.jobs:
            cases = {name: compare(workers, name, job, args.rounds) for name in args.models}
            times = report.measure_table(
                cases, list(workers), {"PyTorch": ["torch"]}, "seconds", 1e3
            )
            compiles = report.measure_table(cases, ["jaxcnn"], {}, "compile_seconds", 1)
            print(f"### {JOBS[job]} (ms)\n\n{times}\n\n### Its compile time (s)\n\n{compiles}\n")


if __name__ == "__main__":
    main()
