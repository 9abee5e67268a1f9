"""Sweep the learning rate, dropout and width over two seeds, stopping poor trials early."""

from pathlib import Path

import jax
import optax

import jaxcnn as jc


def build(lr, rate, width):
    network = jc.models.convnet(widths=[width], hidden=64, rate=rate)
    return jc.serial(jc.rescale(1 / 255), network), optax.adamw(lr)


def main(out=Path("out")):
    data = jc.data.digits()
    train, validation = jc.data.split(data.train, 0.2)
    space = jc.grid(lr=[1e-4, 1e-3, 1e-2, 1e-1], rate=[0.1, 0.5], width=[8, 16], seed=[0, 1])
    options = {"key": jax.random.key(0), "epochs": 12, "batch_size": 32, "halving": 3}
    found = jc.sweep(build, space, train, validation=validation, **options)

    for row in found.over_seeds()[:3]:
        print(f"{row['config']}: {row['mean']:.1%} ± {row['std']:.1%}")
    accuracy = (found.predict(data.test[0], top=4).argmax(-1) == data.test[1]).mean()
    print(f"an ensemble of the best four gets {accuracy:.1%} of the test set right")
    out.mkdir(parents=True, exist_ok=True)
    jc.plot.curves(found).savefig(out / "sweep_curves.png")
    jc.plot.scores(found).savefig(out / "sweep_scores.png")
    return accuracy


if __name__ == "__main__":
    main()
