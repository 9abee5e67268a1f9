"""The workloads in PyTorch, channels last and with a fused optimizer."""

import time

import torch

from benchmarks import networks
from benchmarks.runners.torch_runner import DEVICE, build, channels_first
from benchmarks.workloads import FASHION, LOADER_BATCH, LOADER_SIZE, LOADER_WORKERS, torch_speedrun


def _tensors(x, y):
    return torch.tensor(x, device=DEVICE), torch.tensor(y, device=DEVICE).long()


def _shuffled(samples, batch_size):
    return torch.randperm(samples)[: samples - samples % batch_size].reshape(-1, batch_size)


def _train(model, optimizer, x, y, batches, schedule=None):
    model.train()
    for rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(channels_first(x[rows] / 255)), y[rows]).backward()
        optimizer.step()
        if schedule:
            schedule.step()


@torch.inference_mode()
def _accuracy(model, x, y):
    model.eval()
    guesses = torch.cat([model(channels_first(part / 255)).argmax(-1) for part in x.split(128)])
    return (guesses == y).float().mean().item()


def fashion(arrays, seed):
    torch.manual_seed(seed)
    (x, y), test = (
        _tensors(arrays[f"{part}_x"], arrays[f"{part}_y"]) for part in ("train", "test")
    )
    model, steps = build(networks.fashion()), FASHION.steps(len(y))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=FASHION.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, FASHION.peak_rate, steps, cycle_momentum=False
    )
    batches = torch.cat([_shuffled(len(y), FASHION.batch_size) for _ in range(FASHION.epochs)])
    accuracies = []
    for stretch in batches.split(FASHION.steps_between_tests):
        _train(model, optimizer, x, y, stretch, schedule)
        accuracies.append(_accuracy(model, *test))
        if accuracies[-1] >= FASHION.goal:
            break
    return FASHION.outcome(accuracies)


def speedrun(arrays, recipe, seed):
    torch.manual_seed(seed)
    train, test = (_tensors(arrays[f"{part}_x"], arrays[f"{part}_y"]) for part in ("train", "test"))
    batches = [_shuffled(len(train[1]), recipe.batch_size) for _ in range(recipe.epochs)]
    return {"accuracy": torch_speedrun.speedrun(train, test, recipe, torch.cat(batches))}


def sweep(search, data, validation):
    data, validation, scores = _tensors(*data), _tensors(*validation), []
    for config in search.space:
        torch.manual_seed(0)
        model = build(search.network(config["rate"]))
        optimizer = torch.optim.Adam(model.parameters(), config["lr"], fused=True)
        for _ in range(search.epochs):
            _train(model, optimizer, *data, _shuffled(search.samples, search.batch_size))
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
