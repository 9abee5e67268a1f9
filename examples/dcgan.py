"""A DCGAN on Fashion-MNIST: two models, two optimizers and spectral norm, in a plain loop."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxcnn as jc

CODE_SIZE, BATCH_SIZE = 32, 32
OPTIMIZERS = optax.adam(1e-3, b1=0.5), optax.adam(2e-3, b1=0.5)


class Player(NamedTuple):
    params: Any
    state: Any
    optimizer_state: Any


def build(size, width):
    """The generator and the discriminator, for images whose side is a multiple of 4."""
    generator = jc.serial(
        jc.dense((size // 4) ** 2 * 2 * width),
        jc.reshape((size // 4, size // 4, -1)),
        *(jc.batch_norm(), jc.relu(), jc.conv_transpose(width, 4, stride=2)),
        *(jc.batch_norm(), jc.relu(), jc.conv_transpose(1, 4, stride=2)),
        jc.tanh(),
    )
    discriminator = jc.serial(
        *(jc.conv(width, 4, stride=2), jc.leaky_relu(0.2)),
        *(jc.conv(2 * width, 4, stride=2), jc.leaky_relu(0.2)),
        *(jc.flatten(), jc.dense(4 * width), jc.leaky_relu(0.2), jc.dense(1)),
    )
    return generator, jc.spectral_norm(discriminator)


def start(model, optimizer, key, shape):
    params, state = model.init(key, shape)
    return Player(params, state, optimizer.init(params))


def improve(player, optimizer, loss):
    """One step on `loss(params, state)`, which gives its value and the new state."""
    (value, state), grads = jax.value_and_grad(loss, has_aux=True)(player.params, player.state)
    updates, optimizer_state = optimizer.update(grads, player.optimizer_state)
    return Player(optax.apply_updates(player.params, updates), state, optimizer_state), value


def train(generator, discriminator, images, steps, key):
    """The trained generator."""
    mode = jc.train_mode()

    @jax.jit
    def step(forger, judge, real, key):
        codes = jax.random.normal(key, (len(real), CODE_SIZE))

        def judge_loss(params, state):
            fake, _ = generator.apply(forger.params, forger.state, codes, mode)
            both = jnp.concatenate([real / 127.5 - 1, fake])
            logits, state = discriminator.apply(params, state, both, mode)
            on_real, on_fake = jnp.split(logits, 2)
            return (jax.nn.softplus(-on_real) + jax.nn.softplus(on_fake)).mean(), state

        judge, first = improve(judge, OPTIMIZERS[1], judge_loss)

        def forger_loss(params, state):
            fake, state = generator.apply(params, state, codes, mode)
            logits, _ = discriminator.apply(judge.params, judge.state, fake, mode)
            return jax.nn.softplus(-logits).mean(), state

        forger, second = improve(forger, OPTIMIZERS[0], forger_loss)
        return forger, judge, (first, second)

    forger_key, judge_key, key = jax.random.split(key, 3)
    forger = start(generator, OPTIMIZERS[0], forger_key, (1, CODE_SIZE))
    judge = start(discriminator, OPTIMIZERS[1], judge_key, images[:1].shape)
    rng = np.random.default_rng(0)
    for index in range(1, steps + 1):
        real = images[rng.integers(len(images), size=BATCH_SIZE)]
        forger, judge, losses = step(forger, judge, real, jax.random.fold_in(key, index))
        if index % 500 == 0:
            print(f"step {index}: discriminator {losses[0]:.3f}, generator {losses[1]:.3f}")
    return forger


def main(data=None, width=32, steps=3000, out=Path("out")):
    images, _ = (data or jc.data.fashion_mnist()).train
    generator, discriminator = build(images.shape[1], width)
    forger = train(generator, discriminator, images, steps, jax.random.key(0))

    codes = jax.random.normal(jax.random.key(1), (50, CODE_SIZE))
    pictures = (jc.predict(generator, forger.params, forger.state, codes) + 1) / 2
    figure = Figure((10, 5), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        np.block([list(row) for row in np.split(pictures[..., 0], 5)]), "gray", vmin=0, vmax=1
    )
    axes.set_axis_off()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "dcgan.png")
    return pictures


if __name__ == "__main__":
    main()
