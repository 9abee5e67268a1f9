import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxcnn as jc

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def line(*values):
    """A batch of one single-channel sequence."""
    return np.array(values, np.float32).reshape(1, -1, 1)


def run(layer, x, mode=None, **params):
    """The layer's output with fresh weights, or with the given ones."""
    fresh, state = layer.init(KEY, x)
    return layer.apply(fresh | params, state, x, mode or jc.eval_mode())[0]


def quickly(fn, *args):
    """`fn(*args)`, compiled without optimisation: for a tiny program, compiling is all the cost."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return jax.device_get(jax.jit(fn, compiler_options=options)(*args))


def jiggled(tree):
    """Weights with no zeros or ones left, which could hide a term that is missing."""
    leaves, structure = jax.tree.flatten(tree)
    noise = [0.2 * abs(normal(*leaf.shape, seed=seed)) for seed, leaf in enumerate(leaves)]
    return structure.unflatten(
        [np.asarray(leaf) + n for leaf, n in zip(leaves, noise, strict=True)]
    )


def assert_close(got, expected, tolerance=2e-5):
    """The largest error in each array, relative to the largest value in it or to 1e-2."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        assert abs(a - b).max(initial=0) <= tolerance * abs(b).max(initial=1e-2)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def blobs(count=64, classes=3, seed=0):
    """Small uint8 images whose class is the row that is bright."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count, dtype=np.int32) % classes
    images = rng.integers(0, 100, (count, 6, 6, 1), dtype=np.uint8)
    images[np.arange(count), 2 * labels % 6] += 150
    return images, labels


def small_model(rate=0.2, width=4, classes=3):
    layers = jc.conv(width, 3), jc.batch_norm(), jc.relu(), jc.max_pool(2), jc.flatten()
    return jc.serial(jc.rescale(1 / 255), *layers, jc.dropout(rate), head=jc.dense(classes))


def linear_model(classes=3):
    return jc.serial(jc.rescale(1 / 255), jc.flatten(), jc.dense(classes))


@contextlib.contextmanager
def start_python(*arguments, **options):
    """A new process, which is killed on leaving, so that a failing test cannot wait for ever."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    options |= {"env": environment, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def python(*arguments, **options):
    """Run Python in a new process, and give what it printed."""
    with start_python(*arguments, **options) as process:
        output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return output
