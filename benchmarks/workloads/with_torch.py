"""The workloads in PyTorch, channels last and with a fused optimizer."""

import time

import torch

from benchmarks import networks
from benchmarks.runners.torch_runner import DEVICE, build, channels_first
from benchmarks.workloads import LOADER_BATCH, LOADER_SIZE, LOADER_WORKERS


def _tensors(x, y):
    return torch.tensor(x, device=DEVICE), torch.tensor(y, device=DEVICE).long()


def _epoch(model, optimizer, x, y, batch_size, schedule=None):
    model.train()
    for rows in torch.randperm(len(y))[: len(y) - len(y) % batch_size].reshape(-1, batch_size):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(channels_first(x[rows] / 255)), y[rows]).backward()
        optimizer.step()
        if schedule:
            schedule.step()


@torch.no_grad()
def _accuracy(model, x, y):
    model.eval()
    guesses = torch.cat([model(channels_first(part / 255)).argmax(-1) for part in x.split(128)])
    return (guesses == y).float().mean().item()


def fashion(arrays):
    torch.manual_seed(0)
    (x, y), test = (
        _tensors(arrays[f"{part}_x"], arrays[f"{part}_y"]) for part in ("train", "test")
    )
    model, epochs = build(networks.fashion()), 3
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-3, epochs * (len(y) // 128), cycle_momentum=False
    )
    for _ in range(epochs):
        _epoch(model, optimizer, x, y, 128, schedule)
    return {"accuracy": _accuracy(model, *test)}


def sweep(search, data, validation):
    data, validation, scores = _tensors(*data), _tensors(*validation), []
    for config in search.space:
        torch.manual_seed(0)
        model = build(search.network(config["rate"]))
        optimizer = torch.optim.Adam(model.parameters(), config["lr"], fused=True)
        for _ in range(search.epochs):
            _epoch(model, optimizer, *data, search.batch_size)
            accuracy = _accuracy(model, *validation)
        scores.append(accuracy)
    return {"accuracy": max(scores)}


def loader(path):
    """It needs torchvision, whose import is left out of the time below."""
    from torchvision import datasets, transforms

    began = time.perf_counter()
    steps = [
        transforms.Resize(LOADER_SIZE),
        transforms.CenterCrop(LOADER_SIZE),
        transforms.PILToTensor(),
    ]
    folder = datasets.ImageFolder(path, transforms.Compose(steps))
    batches = torch.utils.data.DataLoader(folder, LOADER_BATCH, True, num_workers=LOADER_WORKERS)
    return {
        "images": sum(len(labels) for _, labels in batches),
        "seconds": time.perf_counter() - began,
    }
