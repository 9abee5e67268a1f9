"""A sweep without `jc.sweep`: build the model inside `jax.vmap`, from traced settings."""

import jax
import jax.numpy as jnp
import optax

import jaxcnn as jc

DATA = jc.data.digits()


def trial(lr, rate, key):
    init, apply = jc.serial(
        jc.rescale(1 / 255), jc.models.convnet(widths=[8], hidden=64, rate=rate)
    )
    optimizer, (images, labels) = optax.adamw(lr), map(jnp.asarray, DATA.train)

    def loss(params, state, rows, key):
        logits, state = apply(params, state, images[rows], jc.train_mode(key))
        return jc.losses.cross_entropy(logits, labels[rows]).mean(), state

    def step(carry, keys):
        params, state, opt_state = carry
        rows = jax.random.randint(keys[0], (32,), 0, len(labels))
        grads, state = jax.grad(loss, has_aux=True)(params, state, rows, keys[1])
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), state, opt_state), None

    params, state = init(key, images)
    start = params, state, optimizer.init(params)
    (params, state, _), _ = jax.lax.scan(step, start, jax.random.split(key, (400, 2)))
    logits, _ = apply(params, state, DATA.test[0], jc.eval_mode())
    return jc.losses.accuracy(logits, DATA.test[1]).mean()


def main():
    space = jc.grid(lr=[1e-4, 1e-3, 1e-2], rate=[0.1, 0.5])
    lrs, rates = (jnp.array([config[name] for config in space]) for name in ("lr", "rate"))
    accuracies = jax.jit(jax.vmap(trial, (0, 0, None)))(lrs, rates, jax.random.key(0))
    for config, accuracy in zip(space, accuracies, strict=True):
        print(f"{config}: {accuracy:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
