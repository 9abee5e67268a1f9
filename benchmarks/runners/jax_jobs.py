"""The jobs as a JAX user writes them, the same for every JAX library."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.networks import Network, output_shape
from benchmarks.runners import MODELS, STEPS, Prepared, Unsupported


class Model(NamedTuple):
    """`init(key, x) -> params, state` and `apply(params, state, x, key, training) -> y, state`."""

    init: Callable
    apply: Callable


def make_batch(network: Network) -> tuple[np.ndarray, np.ndarray]:
    rng, outputs = np.random.default_rng(0), output_shape(network.ops, network.shape)
    x = rng.standard_normal(network.shape, np.float32)
    return x, rng.integers(outputs[-1], size=outputs[:-1], dtype=np.int32)


def fill(shapes):
    """Weights of a sane scale. Initialisers are not what is timed, and take long to compile."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        if leaf.ndim < 2 or leaf.dtype.kind != "f":
            return jax.device_put(
                np.full(leaf.shape, 0.5 if leaf.dtype.kind == "f" else 1, leaf.dtype)
            )
        fan = leaf.size / max(leaf.shape[0], leaf.shape[-1])
        return jax.device_put(rng.standard_normal(leaf.shape, np.float32) / np.float32(fan**0.5))

    return jax.tree.map(draw, shapes)


def make_step(model: Model, optimizer: optax.GradientTransformation) -> Callable:
    def step(carry, batch):
        params, state, opt_state, key = carry
        key, now = jax.random.split(key)
        grads, state = _gradient(model, params, state, *batch, now, True)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), state, opt_state, key

    return step


def prepare(model: Model, network: Network, job: str, version: str) -> Prepared:
    key, optimizer = jax.random.key(0), optax.adam(1e-3)
    x, y = batch = jax.device_put(make_batch(network))
    params, state = fill(jax.eval_shape(model.init, key, x[:2]))
    step, carry, units = make_step(model, optimizer), None, 1

    def infer(params, state, x):
        return model.apply(params, state, x, key, False)[0]

    def one_gradient(params, state, x, y):
        return _gradient(model, params, state, x[None], y[None], key, False)[0]

    def both_ways(params, x, cotangent, key):
        out, pull = jax.vjp(lambda p, x: model.apply(p, state, x, key, True)[0], params, x)
        return out, pull(cotangent)

    def scan(carry, batches):
        return jax.lax.scan(lambda carry, batch: (step(carry, batch), None), carry, batches)[0]

    def repeat(tree, count):
        return jax.tree.map(lambda leaf: jnp.stack([leaf] * count), tree)

    if job in ("step", "scan", "vmap"):
        carry, fn, args = (params, state, optimizer.init(params), key), step, (batch,)
        if job == "scan":
            fn, args, units = scan, (repeat(batch, STEPS),), STEPS
        elif job == "vmap":
            fn, carry, units = jax.vmap(step, (0, None)), repeat(carry, MODELS), MODELS
    elif job in ("infer", "infer-1"):
        fn, args = infer, (params, state, x[:1] if job == "infer-1" else x)
    elif job == "per-example":
        fn, args = jax.vmap(one_gradient, (None, None, 0, 0)), (params, state, x, y)
    elif job == "layer":
        fn, args = both_ways, (params, x, jnp.ones(output_shape(network.ops, network.shape)), key)
    else:
        raise Unsupported(job)
    compiled = jax.jit(fn, donate_argnums=() if carry is None else 0)
    if carry is not None:
        carry = jax.tree.map(lambda leaf: jax.device_put(leaf, may_alias=False), carry)

    def run() -> float:
        nonlocal carry
        began = time.perf_counter()
        if carry is None:
            jax.block_until_ready(compiled(*args))
        else:
            carry = jax.block_until_ready(compiled(carry, *args))
        return (time.perf_counter() - began) / units

    def planned_bytes() -> int:
        lowered = compiled.lower(*args) if carry is None else compiled.lower(carry, *args)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    return describe(run, params, version)._replace(planned_bytes=planned_bytes)


def describe(run: Callable[[], float], params, version: str) -> Prepared:
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    return Prepared(run, count, f"{version}, JAX {jax.__version__}", jax.devices()[0].device_kind)


@functools.partial(jax.grad, argnums=1, has_aux=True)
def _gradient(model, params, state, x, y, key, training):
    logits, state = model.apply(params, state, x, key, training)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y)
    return losses.mean(), state
