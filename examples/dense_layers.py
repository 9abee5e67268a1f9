"""What a dense layer computes, and why a network needs activations between its layers."""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxcnn as jc

KEY = jax.random.key(0)
RANDOM_BIAS = {"bias_init": jax.nn.initializers.normal(1.0)}


def run(model, x):
    params, state = model.init(KEY, x)
    return params, jc.predict(model, params, state, x)


def main(out=Path("out")):
    x = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    layer = jc.dense(3, jc.tanh(), **RANDOM_BIAS)
    params, y = run(layer, x)
    formula_gap = abs(y - np.tanh(x @ params["kernel"] + params["bias"])).max()
    count = jc.summary(layer, x).total_params
    print(f"y = f(Wx + b), to {formula_gap:.0e}; 4 inputs × 3 neurons + 3 = {count} parameters")

    params, y = run(jc.serial(*(jc.dense(n, **RANDOM_BIAS) for n in (8, 8, 3))), x)
    matrix, offset = np.eye(4), np.zeros(4)
    for weights in params.values():
        matrix, offset = matrix @ weights["kernel"], offset @ weights["kernel"] + weights["bias"]
    collapse_gap = abs(y - (x @ matrix + offset)).max()
    print(f"three linear layers equal one {matrix.shape} matrix and a bias, to {collapse_gap:.0e}")

    line = np.linspace(-3, 3, 61, dtype=np.float32)
    square = jc.elementwise(lambda x: x**2 + x)
    _, y = run(jc.serial(jc.dense(3, square), jc.dense(1, square)), line[:, None])
    fits = [np.polynomial.Polynomial.fit(line, y[:, 0], degree) for degree in range(7)]
    degree = next(
        n for n, fit in enumerate(fits) if abs(fit(line) - y[:, 0]).max() < 1e-5 * abs(y).max()
    )
    print(f"two layers with the activation x² + x give a polynomial of degree {degree}")

    figure = Figure((9, 4.5), layout="constrained")
    kinds = jc.relu(), jc.leaky_relu(0.1), jc.elu(), jc.gelu(), jc.silu(), jc.sigmoid(), jc.tanh()
    for axes, activation in zip(
        figure.subplots(2, 4, sharey=True).flat, [*kinds, jc.threshold_relu(1.0)], strict=True
    ):
        axes.plot(line, run(activation, line[:, None])[1])
        axes.set_title(repr(activation), fontsize=10)
        axes.grid(alpha=0.3)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "activations.png")
    return formula_gap, count, collapse_gap, degree


if __name__ == "__main__":
    main()
