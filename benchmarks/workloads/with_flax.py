"""A sweep in Flax, vmapped by hand. Steps are called from Python, since `scan` would be slower."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.runners.flax_runner import build
from benchmarks.runners.jax_jobs import make_step


def sweep(search, data, validation):
    key, (x, y), rng = jax.random.key(0), data, np.random.default_rng(0)
    lrs, rates = (jnp.array([config[name] for config in search.space]) for name in ("lr", "rate"))

    def start(lr, rate):
        params, state = build(search.network(rate).ops).init(key, x[:2] / 255)
        return params, state, optax.adam(lr).init(params), key

    def step(lr, rate, carry, x, y):
        return make_step(build(search.network(rate).ops), optax.adam(lr))(carry, (x / 255, y))

    def accuracy(rate, carry, x, y):
        logits, _ = build(search.network(rate).ops).apply(*carry[:2], x / 255, key, False)
        return (logits.argmax(-1) == y).mean()

    carry = jax.jit(jax.vmap(start))(lrs, rates)
    steps = jax.jit(jax.vmap(step, (0, 0, 0, None, None)), donate_argnums=2)
    score = jax.jit(jax.vmap(accuracy, (0, 0, None, None)))
    for _ in range(search.epochs):
        order = rng.permutation(len(y))[: len(y) - len(y) % search.batch_size]
        for rows in order.reshape(-1, search.batch_size):
            carry = steps(lrs, rates, carry, x[rows], y[rows])
        best = score(rates, carry, *validation).max().item()
    return {"accuracy": best}
