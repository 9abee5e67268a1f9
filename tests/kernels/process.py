"""What `test_processes.py` runs in new processes: `python -m tests.kernels.process NAME`."""

import functools
import hashlib
import os
import signal
import sys

if __name__ == "__main__" and "one core" in sys.argv:
    # XLA sizes its pool by the cores that it may use.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax
import jax.numpy as jnp
import numpy as np

import jaxcnn as jc

SHAPE = 6, 24, 24, 3
MODEL = jc.serial(
    *(
        jc.conv(32, 3, use_bias=False),
        jc.relu(),
        jc.conv(32, 3, use_bias=False),
        jc.batch_norm(),
        jc.silu(),
    ),
    *(jc.max_pool(2), jc.depthwise_conv(3), jc.layer_norm()),
)


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@functools.cache
def weights():
    shapes = jax.eval_shape(lambda: MODEL.init(jax.random.key(0), SHAPE))
    return jax.tree.map(lambda leaf: normal(leaf.shape), shapes)


def gradients(weights, x):
    def loss(params, x):
        y, state = MODEL.apply(params, weights[1], x, jc.train_mode())
        return jnp.sin(y).sum(), state

    return jax.grad(loss, (0, 1), has_aux=True)(weights[0], x)


def digest(tree):
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(tree))).hexdigest()


def bits(*_):
    """Print the hits in JAX's cache, and the different results for normal and denormal input."""
    events, operands = [], weights()
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    step = jax.jit(gradients)
    digests = [digest(step(operands, normal(SHAPE) * scale)) for scale in (1, 3e-38) * 10]
    print(sum(event.endswith("cache_hits") for event in events), *dict.fromkeys(digests))


def interrupted():
    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    layer, x = jc.conv(64, 3), normal((16, 64, 64, 64))
    params = {"kernel": normal((3, 3, 64, 64)), "bias": normal(64)}
    # XLA does not wait for a program that has some costly work of its own.
    step = jax.jit(lambda x: jnp.sin(layer.apply(params, {}, x, jc.eval_mode())[0]) * x + 1)
    expected, x = digest(step(x)), jnp.asarray(x)
    try:
        print("running", flush=True)
        while True:
            step(x).block_until_ready()
    except KeyboardInterrupt:
        assert digest(step(x)) == expected
        print("interrupted, and still right", flush=True)
    while step(step(step(x))).is_ready():
        pass


def plainly():
    print("llvmlite" in sys.modules)
    print("custom_call" in jax.jit(gradients).lower(weights(), normal(SHAPE)).as_text())
    print("llvmlite" in sys.modules)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
