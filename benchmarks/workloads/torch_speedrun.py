"""The recipe of `examples/speedrun.py` in PyTorch, whose own Muon takes no convolutions."""

import torch
from torch import nn

from benchmarks.networks import Network, batch_norm, conv, dense, flatten, max_pool, relu
from benchmarks.runners.torch_runner import build, channels_first


def _network(recipe, shape):
    def unit(width, *pool):
        return [conv(width, 3, bias=False), *pool, batch_norm, relu]

    first, second, third = recipe.widths
    ops = unit(first, max_pool(2)) + unit(second) + unit(second, max_pool(2)) + unit(third) * 2
    model = build(Network(shape, [*ops, max_pool(3, 2), flatten, dense(10)]))
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_uniform_(weight, nonlinearity="linear")
    return model


def _augmented(images, shift):
    count, height, width, _ = images.shape
    flipped = torch.where(
        torch.rand(count, 1, 1, 1, device=images.device) < 0.5, images.flip(2), images
    )
    windows = (
        nn.functional.pad(flipped, (0, 0, *[shift] * 4)).unfold(1, height, 1).unfold(2, width, 1)
    )
    rows, columns = torch.randint(2 * shift + 1, (2, count))
    return windows[torch.arange(count), rows, columns].movedim(1, -1).contiguous()


def _views(images):
    padded = nn.functional.pad(images, (0, 0, 1, 1, 1, 1))
    for view in (images, padded[:, :-2, :-2], padded[:, 2:, 2:]):
        yield from (channels_first(view.contiguous()), channels_first(view.flip(2)))


def _orthogonalised(matrix):
    """Three of optax's Newton-Schulz steps, with the shorter side first."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-8)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


@torch.no_grad()
def _muon_step(kernels, moments, rate, recipe):
    for kernel, moment in zip(kernels, moments, strict=True):
        moment.lerp_(kernel.grad, 1 - recipe.momentum)
        ahead = kernel.grad.lerp(moment, recipe.momentum).reshape(len(kernel), -1)
        scale = max(1, len(ahead) / ahead.shape[1]) ** 0.5
        kernel.mul_(1 - rate * recipe.weight_decay)
        kernel.sub_(_orthogonalised(ahead).reshape(kernel.shape), alpha=rate * scale)


def speedrun(train, test, recipe, batches):
    (x, y), model = train, _network(recipe, tuple(train[0].shape))
    kernels = [weight for weight in model.parameters() if weight.ndim == 4]
    moments = [torch.zeros_like(kernel) for kernel in kernels]
    adam = torch.optim.Adam([w for w in model.parameters() if w.ndim < 4], fused=True)
    for step, rows in enumerate(batches):
        left = 1 - step / len(batches)
        adam.param_groups[0]["lr"] = recipe.adam_rate * left
        model.zero_grad()
        logits = model(channels_first(_augmented(x[rows], recipe.shift) / 255))
        nn.functional.cross_entropy(logits, y[rows], label_smoothing=recipe.smoothing).backward()
        adam.step()
        _muon_step(kernels, moments, recipe.muon_rate * left, recipe)

    model.eval()
    with torch.inference_mode():
        logits = torch.cat([sum(map(model, _views(part / 255))) for part in test[0].split(128)])
    return (logits.argmax(-1) == test[1]).float().mean().item()
