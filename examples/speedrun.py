"""94% on Fashion-MNIST, in one short recipe.

python examples/speedrun.py                    # three seeds, scored on the test set
python examples/speedrun.py --tune             # scored on a held-out sixth of the training set
python examples/speedrun.py --cifar10 FOLDER   # CIFAR-10, from its files
"""

import argparse
import functools
import time
from typing import NamedTuple

import jax
import numpy as np
import optax

import jaxcnn as jc


class Recipe(NamedTuple):
    widths: tuple[int, int, int] = (64, 64, 128)
    epochs: int = 12
    batch_size: int = 256
    #: Muon trains the convolutions, and Adam the norms and the head.
    muon_rate: float = 0.04
    adam_rate: float = 0.005
    momentum: float = 0.85
    weight_decay: float = 0.1
    smoothing: float = 0.1
    shift: int = 1


def network(recipe, classes):
    def unit(width, *pool):
        return jc.serial(jc.conv(width, 3, use_bias=False), *pool, jc.batch_norm(), jc.relu())

    first, second, third = recipe.widths
    return jc.serial(
        *(jc.random_flip(), jc.random_crop(recipe.shift), jc.rescale(1 / 255)),
        unit(first, jc.max_pool(2)),
        *(unit(second), unit(second, jc.max_pool(2))),
        *(unit(third), unit(third)),
        *(jc.max_pool(3, stride=2), jc.flatten(), jc.dense(classes)),
    )


def optimizer(recipe, steps):
    def kernel_axes(params):
        as_matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
        return jax.tree.map(lambda weight: as_matrix if weight.ndim == 4 else None, params)

    return optax.contrib.muon(
        optax.linear_schedule(recipe.muon_rate, 0, steps),
        ns_steps=3,
        beta=recipe.momentum,
        weight_decay=recipe.weight_decay,
        adam_learning_rate=optax.linear_schedule(recipe.adam_rate, 0, steps),
        muon_weight_dimension_numbers=kernel_axes,
    )


def views(images):
    """The images as they are and shifted a pixel each way, with the mirror images of those."""
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for view in (images, padded[:, :-2, :-2], padded[:, 2:, 2:]):
        yield from (view, view[:, :, ::-1])


def speedrun(train, test, recipe, seed):
    """The accuracy on `test`, from the summed logits of each image's views."""
    model = network(recipe, classes=int(train[1].max()) + 1)
    run = jc.fit(
        model,
        optimizer(recipe, recipe.epochs * (len(train[1]) // recipe.batch_size)),
        train,
        key=jax.random.key(seed),
        epochs=recipe.epochs,
        batch_size=recipe.batch_size,
        loss=functools.partial(jc.losses.cross_entropy, smoothing=recipe.smoothing),
    )
    images, labels = test
    logits = sum(jc.predict(model, run.params, run.state, view) for view in views(images))
    return float(np.mean(logits.argmax(-1) == labels))


def main(cifar10=None, tune=False, seeds=3, **changes):
    data = jc.data.cifar10(cifar10) if cifar10 else jc.data.fashion_mnist()
    train, test = jc.data.split(data.train, 1 / 6) if tune else (data.train, data.test)
    accuracies = []
    for seed in range(seeds):
        began = time.perf_counter()
        accuracies.append(speedrun(train, test, Recipe(**changes), seed))
        print(f"seed {seed}: {accuracies[-1]:.2%}, in {time.perf_counter() - began:.1f} s")
    print(f"mean {np.mean(accuracies):.2%}")
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="94% on Fashion-MNIST, in one short recipe.")
    parser.add_argument("--cifar10", metavar="FOLDER", help="train on CIFAR-10, from these files")
    parser.add_argument("--tune", action="store_true", help="leave the test set alone")
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
