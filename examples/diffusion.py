"""A small diffusion model learns to draw each class of Fashion-MNIST, starting from noise."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxcnn as jc


def block(width):
    """A residual block that is told the time and the class."""

    def forward(m, inputs):
        x, condition = inputs
        return x + m.second(m.first(x) + m.condition(condition)[:, None, None])

    conv = jc.serial(jc.group_norm(4), jc.silu(), jc.conv(width, 3))
    return jc.module(forward, first=conv, condition=jc.dense(width), second=conv)


def unet(classes, width):
    """From a noisy image, its time and its class, to the velocity."""

    def forward(m, inputs):
        x, time, label = inputs
        angles = time[:, None] * jnp.geomspace(1, 100, 8)
        waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        condition = jax.nn.silu(m.time(waves) + m.label(label))
        skip = m.encoder((m.stem(x), condition))
        x = m.attention(m.middle((m.down(skip), condition)))
        return m.head(m.decoder((m.up(x) + skip, condition)))

    return jc.module(
        forward,
        time=jc.dense(2 * width),
        label=jc.embedding(classes, 2 * width),
        stem=jc.conv(width, 4, stride=2),
        encoder=block(width),
        down=jc.conv(2 * width, 3, stride=2),
        middle=block(2 * width),
        attention=jc.residual(jc.serial(jc.layer_norm(), jc.attention(2))),
        up=jc.serial(jc.dense(4 * width), jc.pixel_shuffle(2)),
        decoder=block(width),
        head=jc.serial(jc.conv(4, 3, kernel_init=jax.nn.initializers.zeros), jc.pixel_shuffle(2)),
    )


def shares(time):
    """How much of a sample is picture and how much is noise, from time 0 (clean) to 1."""
    angle = jnp.pi / 2 * time[:, None, None, None]
    return jnp.cos(angle), jnp.sin(angle)


def add_noise(key, images, labels):
    """A batch of the model's inputs and targets, each image at a random time."""
    time_key, noise_key = jax.random.split(key)
    clean = images / 127.5 - 1
    time = jax.random.uniform(time_key, labels.shape)
    noise = jax.random.normal(noise_key, clean.shape)
    signal, static = shares(time)
    return (signal * clean + static * noise, time, labels), signal * noise - static * clean


def draw(model, params, key, labels, shape, steps=20):
    """Pictures from 0 to 1, by deterministic (DDIM) steps from pure noise."""

    def denoise(x, time):
        time = jnp.full(labels.shape, time)
        velocity, _ = model.apply(params, {}, (x, time, labels), jc.eval_mode())
        signal, static = shares(time)
        clean = jnp.clip(signal * x - static * velocity, -1, 1)
        noise = (x - signal * clean) / static
        signal, static = shares(time - 1 / steps)
        return signal * clean + static * noise, None

    start = jax.random.normal(key, (len(labels), *shape))
    return (jax.lax.scan(denoise, start, jnp.arange(steps, 0, -1) / steps)[0] + 1) / 2


def main(data=None, width=32, epochs=1, rows=5, out=Path("out")):
    data = data or jc.data.fashion_mnist()
    (images, _), classes = data.train, len(data.classes)
    model = unet(classes, width)
    schedule = optax.cosine_onecycle_schedule(epochs * (len(images) // 32), 3e-3, pct_start=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule))
    options = {"key": jax.random.key(0), "epochs": epochs, "batch_size": 32}
    run = jc.fit(
        model, optimizer, data.train, loss=optax.squared_error, augment=add_noise, **options
    )

    labels = np.tile(np.arange(classes), rows)
    pictures = np.asarray(draw(model, run.params, jax.random.key(1), labels, images.shape[1:]))
    figure = Figure((classes, rows + 0.3), layout="constrained")
    panels = figure.subplots(rows, classes, squeeze=False)
    for axes, picture in zip(panels.flat, pictures, strict=True):
        axes.imshow(picture[..., 0], "gray", vmin=0, vmax=1)
        axes.set_axis_off()
    for axes, name in zip(panels[0], data.classes, strict=True):
        axes.set_title(name, fontsize=10)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "diffusion.png")
    return pictures, labels


if __name__ == "__main__":
    main()
