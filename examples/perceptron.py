"""One neuron learns AND but not XOR; a hidden layer can. Backpropagation is the chain rule."""

import jax
import numpy as np
import optax

import jaxcnn as jc

X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.float32)
AND, XOR = np.array([0, 0, 0, 1]), np.array([0, 1, 1, 0])
KEY, LOSS = jax.random.key(0), jc.losses.binary_cross_entropy

neuron = jc.dense(1)
mlp = jc.serial(hidden=jc.dense(8, jc.tanh()), output=jc.dense(1))


def accuracy(model, truth):
    run = jc.fit(model, optax.adam(0.1), (X, truth), key=KEY, epochs=200, loss=LOSS, verbose=False)
    return jc.evaluate(model, run.params, run.state, (X, truth), loss=LOSS)["accuracy"]


def backpropagate_by_hand(params):
    first, second = params["hidden"], params["output"]
    hidden = np.tanh(X @ first["kernel"] + first["bias"])
    probability = jax.nn.sigmoid(hidden @ second["kernel"] + second["bias"])
    output_error = (probability - XOR[:, None]) / len(X)
    hidden_error = output_error @ second["kernel"].T * (1 - hidden**2)
    return {
        "hidden": {"kernel": X.T @ hidden_error, "bias": hidden_error.sum(0)},
        "output": {"kernel": hidden.T @ output_error, "bias": output_error.sum(0)},
    }


def main():
    found = {
        "one neuron on AND": accuracy(neuron, AND),
        "one neuron on XOR": accuracy(neuron, XOR),
        "an MLP on XOR": accuracy(mlp, XOR),
    }
    for name, score in found.items():
        print(f"{name}: {score:.0%} right")

    init, apply = jc.stateless(mlp)
    params = init(KEY, X)
    automatic = jax.grad(lambda params: LOSS(apply(params, X), XOR).mean())(params)
    gaps = jax.tree.map(
        lambda a, b: float(abs(a - b).max()), automatic, backpropagate_by_hand(params)
    )
    gap = max(jax.tree.leaves(gaps))
    print(f"backpropagation by hand differs from jax.grad by {gap:.1e}")
    return found, gap


if __name__ == "__main__":
    main()
