"""A Siamese network, a variational autoencoder, and two inputs and outputs, through `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcnn as jc

DIGITS = jc.data.digits()
encoder = jc.serial(
    jc.rescale(1 / 255), jc.conv(16, 3), jc.relu(), jc.flatten(), jc.dense(64), jc.relu()
)


def train_and_score(model, make_data, **scoring):
    options = {"key": jax.random.key(0), "epochs": 25, "batch_size": 32, "verbose": False}
    run = jc.fit(model, optax.adam(3e-3), make_data(*DIGITS.train), **options, **scoring)
    return jc.evaluate(model, run.params, run.state, make_data(*DIGITS.test), **scoring)


def siamese():
    """Do two images show the same digit?"""

    def pairs(images, labels):
        rng = np.random.default_rng(0)
        others = [
            rng.choice(np.flatnonzero((labels == label) == (rng.random() < 0.5)))
            for label in labels
        ]
        return (images, images[others]), labels == labels[others]

    model = jc.serial(
        jc.shared(encoder), jc.elementwise(lambda pair: abs(pair[0] - pair[1])), jc.dense(1)
    )
    return train_and_score(model, pairs, loss=jc.losses.binary_cross_entropy)


def autoencoder():
    """Squeeze an image through eight noisy numbers. The loss needs the code and the image."""

    def sample(params, state, code, mode):
        noise = jax.random.normal(mode.key, code["mean"].shape) if mode.training else 0
        return code["mean"] + noise * jnp.exp(code["log_var"] / 2), state

    def squared_error(outputs, images):
        return jc.losses.squared_error(outputs["image"], images / 255)

    def loss(outputs, images):
        mean, log_var = outputs["code"]["mean"], outputs["code"]["log_var"]
        divergence = (mean**2 + jnp.exp(log_var) - log_var - 1).sum(-1) / 2
        return 64 * squared_error(outputs, images) / 0.1 + divergence

    decoder = jc.serial(
        jc.Layer(lambda key, code: ({}, {}), sample),
        *(jc.dense(256), jc.relu(), jc.reshape((4, 4, 16))),
        *(jc.conv_transpose(1, 4, stride=2), jc.sigmoid()),
    )
    model = jc.serial(
        encoder,
        jc.parallel(mean=jc.dense(8), log_var=jc.dense(8), merge="dict"),
        jc.parallel(image=decoder, code=jc.identity(), merge="dict"),
    )
    return train_and_score(
        model, lambda images, _: (images, images), loss=loss, metrics=[squared_error]
    )


def two_and_two():
    """From an image and a number, name the digit and add the number to it."""

    def sums(images, labels):
        numbers = np.random.default_rng(0).uniform(-5, 5, (len(labels), 1)).astype(np.float32)
        return {"image": images, "number": numbers}, {
            "digit": labels,
            "sum": labels + numbers[:, 0],
        }

    def sum_error(outputs, targets):
        return jc.losses.absolute_error(outputs["sum"], targets["sum"])

    def accuracy(outputs, targets):
        return jc.losses.accuracy(outputs["digit"], targets["digit"])

    def loss(outputs, targets):
        return jc.losses.cross_entropy(outputs["digit"], targets["digit"]) + sum_error(
            outputs, targets
        )

    model = jc.serial(
        jc.parallel(jc.serial(jc.select("image"), encoder), jc.select("number")),
        jc.parallel(digit=jc.dense(10), sum=jc.dense(1), merge="dict"),
    )
    return train_and_score(model, sums, loss=loss, metrics=[accuracy, sum_error])


def main():
    found = {task.__name__: task() for task in (siamese, autoencoder, two_and_two)}
    for name, scores in found.items():
        print(f"{name}:", ", ".join(f"{score} {value:.3f}" for score, value in scores.items()))
    return found


if __name__ == "__main__":
    main()
