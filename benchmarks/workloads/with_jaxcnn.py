"""The workloads in jaxcnn."""

import dataclasses
import functools

import jax
import numpy as np
import optax

import jaxcnn as jc
from benchmarks import networks
from benchmarks.runners.jaxcnn_runner import build
from benchmarks.worker import peak_megabytes
from benchmarks.workloads import FASHION, LOADER_BATCH, LOADER_SIZE, LOADER_WORKERS
from examples import speedrun as example

KEY = jax.random.key(0)


def fashion(arrays, seed):
    train, test = ((arrays[f"{part}_x"], arrays[f"{part}_y"]) for part in ("train", "test"))
    steps = FASHION.steps(len(train[1]))
    rate = optax.cosine_onecycle_schedule(steps, FASHION.peak_rate)
    run = jc.fit(
        jc.serial(jc.rescale(1 / 255), build(networks.fashion().ops, 2)),
        optax.adamw(rate, weight_decay=FASHION.weight_decay),
        train,
        key=jax.random.key(seed),
        epochs=steps // FASHION.steps_between_tests,
        batch_size=FASHION.batch_size,
        steps_per_epoch=FASHION.steps_between_tests,
        validation=test,
        callback=lambda run: bool(run.history["val_accuracy"][-1] >= FASHION.goal),
    )
    return FASHION.outcome([float(accuracy) for accuracy in run.history["val_accuracy"]])


def speedrun(arrays, recipe, seed):
    train, test = ((arrays[f"{part}_x"], arrays[f"{part}_y"]) for part in ("train", "test"))
    return {"accuracy": example.speedrun(train, test, recipe, seed)}


def _trial(search, lr, rate):
    return jc.serial(jc.rescale(1 / 255), build(search.network(rate).ops, 2)), optax.adam(lr)


def fit(search, data, validation):
    """A search of one trial."""
    (config,) = search.space
    options = {"epochs": search.epochs, "batch_size": search.batch_size, "verbose": False}
    run = jc.fit(*_trial(search, **config), data, validation=validation, key=KEY, **options)
    return {"accuracy": run.scores["val_accuracy"]}


def sweep(search, data, validation):
    trial = functools.partial(_trial, search)
    options = {"epochs": search.epochs, "batch_size": search.batch_size, **search.options}
    found = jc.sweep(trial, search.space, data, validation=validation, key=KEY, **options)
    return {"accuracy": found.best.scores["val_accuracy"]}


def _read_all(folder):
    return sum(len(labels) for _, labels in folder.stream(LOADER_BATCH, workers=LOADER_WORKERS))


def loader(path):
    return {"images": _read_all(jc.data.image_folder(path, LOADER_SIZE))}


def stream_memory(path):
    """The peak after a tenth of the images, to set beside the peak after all of them."""
    folder = jc.data.image_folder(path, LOADER_SIZE)
    _read_all(dataclasses.replace(folder, files=folder.files[::10], labels=folder.labels[::10]))
    return {"megabytes after a tenth": peak_megabytes(), "images": _read_all(folder)}


def _mobilenet():
    def unit(convolution, *activation):
        return jc.serial(convolution, jc.batch_norm(), *activation)

    def block(inputs, outputs, stride):
        return jc.serial(
            unit(jc.conv(4 * inputs, 1, use_bias=False), jc.relu6()),
            unit(jc.depthwise_conv(3, stride=stride, use_bias=False), jc.relu6()),
            unit(jc.conv(outputs, 1, use_bias=False)),
        )

    layers, width = [unit(jc.conv(16, 3, use_bias=False), jc.relu6())], 16
    for outputs in (24, 32, 64):
        layers.append(block(width, outputs, 2))
        layers += [jc.residual(block(outputs, outputs, 1)) for _ in range(2)]
        width = outputs
    return jc.serial(*layers, jc.global_avg_pool(), jc.dense(10))


def _deep_residual():
    blocks = (
        jc.residual(jc.serial(jc.conv(16, 3, use_bias=False), jc.batch_norm(), jc.relu()))
        for _ in range(200)
    )
    return jc.serial(jc.conv(16, 4, stride=4), *blocks, jc.global_avg_pool(), jc.dense(10))


def first_epoch(name):
    models = {"start-mobilenet": _mobilenet, "start-residual": _deep_residual}
    model = jc.serial(jc.rescale(1 / 255), models.get(name, jc.models.convnet)())
    rng = np.random.default_rng(0)
    data = rng.integers(256, size=(64, 32, 32, 3), dtype=np.uint8), rng.integers(10, size=64)
    augment = jc.augment.mixup(10) if name == "start-mixup" else None
    jc.fit(model, optax.adam(1e-3), data, key=KEY, batch_size=32, augment=augment)
    return {}
