"""Keras on JAX, through its stateless interface. The worker sets `KERAS_BACKEND`."""

import keras
from keras import layers

from benchmarks.networks import Network, Op
from benchmarks.runners import Prepared, Unsupported, jax_jobs


def _run(ops: list[Op], x):
    for op in ops:
        x = _layer(op, x)
    return x


def _layer(op: Op, x):
    rank = len(x.shape) - 2

    def ranked(name):
        return getattr(layers, name.format(rank))

    # Keras has no integer padding. "same" costs as much, though strided windows start elsewhere.
    padding = "same" if op.settings.get("padding") else "valid"
    match op.kind:
        case "conv" if op.groups > 1:
            return ranked("DepthwiseConv{}D")(op.size, op.stride, padding, use_bias=op.bias)(x)
        case "conv":
            return ranked("Conv{}D")(op.features, op.size, op.stride, padding, use_bias=op.bias)(x)
        case "conv_transpose":
            return ranked("Conv{}DTranspose")(op.features, op.size, op.size)(x)
        case "max_pool":
            return ranked("MaxPooling{}D")(op.size, op.stride, padding)(x)
        case "avg_pool":
            return ranked("AveragePooling{}D")(op.size, op.stride, padding)(x)
        case "add" | "concat":
            merge = layers.Add() if op.kind == "add" else layers.Concatenate()
            return merge([_run(branch, x) for branch in op.branches])
        case "dense":
            return layers.Dense(op.features, use_bias=op.bias)(x)
        case "batch_norm":
            return layers.BatchNormalization(momentum=0.9)(x)
        case "layer_norm":
            return layers.LayerNormalization()(x)
        case "dropout":
            return layers.Dropout(op.rate)(x)
        case "relu" | "gelu":
            return layers.Activation(op.kind)(x)
        case "flatten":
            return layers.Flatten()(x)
        case "global_pool":
            return ranked("GlobalAveragePooling{}D")()(x)
    raise Unsupported(op.kind)


def prepare(network: Network, job: str, dtype: str) -> Prepared:
    keras.config.set_dtype_policy("mixed_bfloat16" if dtype == "bfloat16" else dtype)
    inputs = keras.Input(network.shape[1:])
    net = keras.Model(inputs, _run(network.ops, inputs))
    trees = [
        [v.value for v in part] for part in (net.trainable_variables, net.non_trainable_variables)
    ]

    def apply(params, state, x, key, training):
        return net.stateless_call(params, state, x, training=training)

    model = jax_jobs.Model(lambda key, x: trees, apply)
    return jax_jobs.prepare(model, network, job, keras.__version__)
