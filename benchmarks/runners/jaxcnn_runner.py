"""jaxcnn."""

import queue
import threading
import time
from collections.abc import Callable

import jax
import numpy as np
import optax

import jaxcnn as jc
from benchmarks.networks import Network, Op
from benchmarks.runners import STEPS, Prepared, jax_jobs


def build(ops: list[Op], rank: int) -> jc.Layer:
    return jc.serial(*(_layer(op, rank) for op in ops))


def _layer(op: Op, rank: int) -> jc.Layer:
    size = (op.settings.get("size"),) * rank
    match op.kind:
        case "conv":
            settings = {name: op.settings[name] for name in ("stride", "padding", "groups")}
            return jc.conv(op.features, size, use_bias=op.bias, **settings)
        case "conv_transpose":
            return jc.conv_transpose(op.features, size, stride=op.size)
        case "max_pool" | "avg_pool":
            return getattr(jc, op.kind)(size, stride=op.stride, padding=op.padding)
        case "add" | "concat":
            merge = "sum" if op.kind == "add" else "concat"
            return jc.parallel(*(build(branch, rank) for branch in op.branches), merge=merge)
        case "dense":
            return jc.dense(op.features, use_bias=op.bias)
        case "global_pool":
            return jc.global_avg_pool()
        case "adaptive_pool":
            return jc.adaptive_avg_pool(size)
        case "upsample":
            return jc.upsample(size, op.method)
        case "low_rank" | "monarch" | "btt":
            return getattr(jc, f"{op.kind}_dense")(**op.settings)
    return getattr(jc, op.kind)(**op.settings)


def prepare(network: Network, job: str, dtype: str) -> Prepared:
    model = jc.serial(jc.cast(dtype), build(network.ops, len(network.shape) - 2))
    if job == "fit":
        return _fit(model, network)
    if job.startswith("augment-"):
        return _augmented_step(model, network, job.removeprefix("augment-"))

    def apply(params, state, x, key, training):
        return model.apply(params, state, x, jc.train_mode(key) if training else jc.eval_mode())

    return jax_jobs.prepare(jax_jobs.Model(model.init, apply), network, job, jc.__version__)


def _augmented_step(model: jc.Layer, network: Network, name: str) -> Prepared:
    layers = {
        "flip and crop": [jc.random_flip(), jc.random_crop(4)],
        "affine": [jc.random_affine(rotate=15, translate=0.1, scale=0.1, shear=5)],
        "erase": [jc.random_erase()],
        "jitter": [jc.color_jitter(0.4, 0.4, 0.4, 0.1)],
    }
    mixers = {"mixup": jc.augment.mixup(10), "cutmix": jc.augment.cutmix(10)}
    model = jc.serial(*layers.get(name, []), jc.rescale(1 / 255), model)
    init, step = jc.trainer(model, optax.adam(1e-3), augment=mixers.get(name))
    images = np.random.default_rng(0).integers(256, size=network.shape, dtype=np.uint8)
    key, batch = jax.random.key(0), jax.device_put((images, jax_jobs.make_batch(network)[1]))
    train_state, step = init(key, batch[0]), jax.jit(step, donate_argnums=0)

    def run() -> float:
        nonlocal train_state
        began = time.perf_counter()
        train_state, _ = jax.block_until_ready(step(train_state, batch, key))
        return time.perf_counter() - began

    return jax_jobs.describe(run, train_state.params, jc.__version__)


def _fit(model: jc.Layer, network: Network) -> Prepared:
    data = tuple(np.concatenate([part] * STEPS) for part in jax_jobs.make_batch(network))
    params, state = model.init(jax.random.key(0), data[0][:2])
    epoch = fit_in_turns(model, data, params=params, state=state, batch_size=network.shape[0])
    return jax_jobs.describe(lambda: epoch() / STEPS, params, jc.__version__)


def fit_in_turns(model: jc.Layer, data: object, **options: object) -> Callable[[], float]:
    """A function that times the next epoch of one `fit`, which waits between its calls."""
    go, done = queue.Queue(), queue.Queue()

    def between_epochs(run):
        done.put(None)
        go.get()

    def train():
        go.get()
        fixed = {"key": jax.random.key(0), "epochs": 10**6, "callback": between_epochs}
        try:
            jc.fit(model, optax.adam(1e-3), data, verbose=False, **fixed, **options)
        except Exception as error:
            done.put(error)

    def epoch() -> float:
        began = time.perf_counter()
        go.put(None)
        if error := done.get():
            raise error
        return time.perf_counter() - began

    threading.Thread(target=train, daemon=True).start()
    return epoch
