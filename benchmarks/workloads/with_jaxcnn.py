"""The workloads in jaxcnn."""

import dataclasses
import functools
import statistics

import jax
import numpy as np
import optax

import jaxcnn as jc
from benchmarks import networks
from benchmarks.runners.jaxcnn_runner import build, prepare
from benchmarks.timing import alternate
from benchmarks.worker import peak_megabytes
from benchmarks.workloads import LOADER_BATCH, LOADER_SIZE, LOADER_WORKERS
from examples import train

KEY = jax.random.key(0)


def fashion(arrays):
    parts = ((arrays[f"{part}_x"], arrays[f"{part}_y"]) for part in ("train", "test"))
    return {"accuracy": train.learn(jc.data.Dataset(*parts, ()), *train.RECIPES["fashion"][1:])}


def sweep(search, data, validation):
    def trial(lr, rate):
        return jc.serial(jc.rescale(1 / 255), build(search.network(rate).ops, 2)), optax.adam(lr)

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


def augment(_):
    network = networks.NETWORKS["vgg"]
    batch = jax.device_put(
        (np.zeros(network.shape, np.uint8), np.zeros(network.shape[0], np.int32))
    )
    calls = {}
    for name, first in (("plain", []), ("augmented", [jc.random_flip(), jc.random_crop(4)])):
        model = jc.serial(*first, jc.rescale(1 / 255), build(network.ops, 2))
        init, step = jc.trainer(model, optax.adam(1e-3))
        calls[name] = functools.partial(jax.jit(step), init(KEY, batch[0]), batch, KEY)
    seconds = alternate(calls, rounds=15)
    return {"step with flip and crop, over plain": seconds["augmented"] / seconds["plain"]}


def loops(_):
    """A step's milliseconds alone, in `scan` and in `fit`, taking turns."""
    found = {}
    for name in ("small", "vgg"):
        runs = {
            job: prepare(networks.NETWORKS[name], job, "float32").run
            for job in ("step", "scan", "fit")
        }
        rounds = [{job: run() for job, run in runs.items()} for _ in range(9)][2:]
        found |= {f"{name} {job}": 1e3 * statistics.median(r[job] for r in rounds) for job in runs}
    return found
