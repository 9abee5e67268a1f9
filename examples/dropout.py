"""On a small training set, dropout narrows the gap between the training and the test loss."""

from pathlib import Path

import jax
import optax
from matplotlib.figure import Figure

import jaxcnn as jc


def build(rate):
    hidden = [jc.dense(256), jc.relu(), jc.dropout(rate)]
    return jc.serial(jc.rescale(1 / 255), jc.flatten(), *hidden * 2, jc.dense(10)), optax.adam(1e-3)


def main(data=None, samples=500, epochs=100, out=Path("out")):
    data = data or jc.data.fashion_mnist()
    train, test = (
        tuple(part[:n] for part in pair) for pair, n in ((data.train, samples), (data.test, 2000))
    )
    space = jc.grid(rate=[0.0, 0.2, 0.4, 0.6, 0.8])
    found = jc.sweep(
        build, space, train, validation=test, key=jax.random.key(0), epochs=epochs, batch_size=50
    )

    figure = Figure((11, 3.4), layout="constrained")
    titles = {"loss": "training loss", "val_loss": "test loss", "val_accuracy": "test accuracy"}
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for trial in found.trials:
            axes.plot(
                range(1, epochs + 1), trial.history[name], label=f"rate {trial.config['rate']}"
            )
        axes.set(title=title, xlabel="epoch")
    figure.axes[0].legend(frameon=False)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "dropout.png")

    for trial in found.trials:
        scores = ", ".join(f"{title} {trial.scores[name]:.3f}" for name, title in titles.items())
        print(f"rate {trial.config['rate']}: {scores}")
    return {trial.config["rate"]: trial.scores for trial in found.trials}


if __name__ == "__main__":
    main()
