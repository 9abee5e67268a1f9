"""PyTorch at its best: channels last, a fused optimizer and, as `torch-compile`, compiled."""

import time

import torch
from torch import nn

from benchmarks.networks import Network, Op, output_shape
from benchmarks.runners import Prepared, Unsupported

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class _Branches(nn.ModuleList):
    def __init__(self, branches, merge):
        super().__init__(branches)
        self.merge = merge

    def forward(self, x):
        ends = [branch(x) for branch in self]
        return ends[0] + ends[1] if self.merge == "add" else torch.cat(ends, 1)


class _Around(nn.Module):
    """`fn(inner, x)`, for what needs a little more than a module."""

    def __init__(self, fn, inner=None):
        super().__init__()
        self.fn, self.inner = fn, inner

    def forward(self, x):
        return self.fn(self.inner, x)


def _sequence(ops: list[Op], shape: tuple[int, ...]) -> nn.Sequential:
    modules = nn.Sequential()
    for op in ops:
        modules.append(_module(op, shape))
        shape = output_shape([op], shape)
    return modules


def _module(op: Op, shape: tuple[int, ...]) -> nn.Module:
    rank, width = len(shape) - 2, shape[-1]

    def ranked(name):
        return getattr(nn, f"{name}{max(rank, 1)}d")

    match op.kind:
        case "conv":
            options = {"groups": op.groups, "bias": op.bias}
            return ranked("Conv")(width, op.features, op.size, op.stride, op.padding, **options)
        case "conv_transpose":
            return ranked("ConvTranspose")(width, op.features, op.size, op.size)
        case "max_pool" | "avg_pool":
            return ranked(f"{op.kind[:3].title()}Pool")(op.size, op.stride, op.padding)
        case "adaptive_pool":
            return ranked("AdaptiveAvgPool")(op.size)
        case "upsample":
            return nn.Upsample(scale_factor=op.size, mode=op.method.replace("linear", "bilinear"))
        case "add" | "concat":
            return _Branches([_sequence(branch, shape) for branch in op.branches], op.kind)
        case "dense":
            return nn.Linear(width, op.features, op.bias)
        case "batch_norm":
            return ranked("BatchNorm")(width)
        case "layer_norm":
            return _Around(
                lambda norm, x: norm(x.movedim(1, -1)).movedim(-1, 1), nn.LayerNorm(width)
            )
        case "group_norm":
            return nn.GroupNorm(op.groups, width)
        case "dropout":
            return nn.Dropout(op.rate)
        case "channel_dropout":
            return ranked("Dropout")(op.rate)
        case "rnn" | "lstm" | "gru":
            cell = getattr(nn, op.kind.upper())(width, op.features, batch_first=True)
            return _Around(lambda cell, x: cell(x.mT)[0].mT, cell)
        case "relu":
            return nn.ReLU(inplace=True)
        case "gelu":
            return nn.GELU()
        case "flatten":
            return nn.Flatten()
        case "global_pool":
            return _Around(lambda _, x: x.mean(tuple(range(2, x.ndim))))
    raise Unsupported(op.kind)


def build(network: Network) -> nn.Module:
    model = _sequence(network.ops, network.shape).to(DEVICE)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return (
        model.to(memory_format=formats[len(network.shape)])
        if len(network.shape) in formats
        else model
    )


def channels_first(x: torch.Tensor) -> torch.Tensor:
    """A view in PyTorch's axis order, whose memory stays channels-last."""
    return x.to(DEVICE).movedim(-1, 1)


def prepare(network: Network, job: str, dtype: str, compile: bool = False) -> Prepared:
    return prepare_module(build(network), network, job, dtype, compile)


def prepare_module(
    model: nn.Module, network: Network, job: str, dtype: str, compile: bool = False
) -> Prepared:
    """The job for any module whose input and output have the shapes of `network`'s."""
    outputs = output_shape(network.ops, network.shape)
    x = channels_first(torch.randn(1 if job == "infer-1" else network.shape[0], *network.shape[1:]))
    if x.ndim == 3 and network.classifies:
        x = x.contiguous()
    y = torch.randint(outputs[-1], outputs[:-1], device=DEVICE)
    cotangent = channels_first(torch.ones(outputs))
    forward = model
    if compile:
        torch.compiler.reset()  # Or it would count other networks as recompilations, and give up.
        forward = torch.compile(model)
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(weights, fused=True) if weights else None

    def predict():
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            return forward(x)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(predict().float(), y).backward()
        optimizer.step()

    def both_ways():
        x.requires_grad_()
        torch.autograd.grad(predict(), [x, *weights], cotangent)

    jobs = {"step": step, "layer": both_ways}
    jobs["infer"] = jobs["infer-1"] = torch.inference_mode()(predict)
    if job not in jobs:
        raise Unsupported(job)
    model.train(not job.startswith("infer"))

    def run() -> float:
        began = time.perf_counter()
        jobs[job]()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    return Prepared(run, sum(w.numel() for w in weights), torch.__version__, DEVICE.type)
