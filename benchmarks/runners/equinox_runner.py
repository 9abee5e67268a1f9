"""Equinox: channels first, one sample at a time under `vmap`."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.networks import Network, Op, output_shape
from benchmarks.runners import Prepared, Unsupported, jax_jobs


def _make(ops: list[Op], shape: tuple[int, ...], key: jax.Array) -> list:
    """The modules for `ops`; `None` for those that are plain functions."""
    modules = []
    for op in ops:
        modules.append(_module(op, shape, key))
        shape = output_shape([op], shape)
    return modules


def _module(op: Op, shape: tuple[int, ...], key: jax.Array):
    rank, width = len(shape) - 2, shape[-1]
    match op.kind:
        case "conv":
            options = {"groups": op.groups, "use_bias": op.bias, "key": key}
            return eqx.nn.Conv(rank, width, op.features, op.size, op.stride, op.padding, **options)
        case "conv_transpose":
            return eqx.nn.ConvTranspose(rank, width, op.features, op.size, op.size, key=key)
        case "max_pool" | "avg_pool":
            pool = getattr(eqx.nn, f"{op.kind[:3].title()}Pool{rank}d")
            return pool(op.size, op.stride, op.padding)
        case "add" | "concat":
            return [_make(branch, shape, key) for branch in op.branches]
        case "dense":
            return eqx.nn.Linear(width, op.features, op.bias, key=key)
        case "batch_norm":
            return eqx.nn.BatchNorm(width, "batch", momentum=0.9, mode="batch")
        case "layer_norm":
            return eqx.nn.LayerNorm(width)
        case "dropout":
            return eqx.nn.Dropout(op.rate)
        case "relu" | "gelu" | "flatten" | "global_pool":
            return None
    raise Unsupported(op.kind)


def _run(ops, modules, x, state, key, training):
    for index, (op, module) in enumerate(zip(ops, modules, strict=True)):
        if op.kind in ("add", "concat"):
            ends = []
            for branch, parts in zip(op.branches, module, strict=True):
                end, state = _run(branch, parts, x, state, key, training)
                ends.append(end)
            x = sum(ends) if op.kind == "add" else jnp.concatenate(ends)
        elif op.kind == "batch_norm":
            x, state = module(x, state, inference=not training)
        elif op.kind == "layer_norm":
            x = jax.vmap(module, 1, 1)(x.reshape(len(x), -1)).reshape(x.shape)
        elif op.kind == "dropout":
            x = module(x, key=jax.random.fold_in(key, index), inference=not training)
        else:
            x = (module or _FUNCTIONS[op.kind])(x)
    return x, state


_FUNCTIONS = {
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "flatten": jnp.ravel,
    "global_pool": lambda x: x.mean(range(1, x.ndim)),
}


def prepare(network: Network, job: str, dtype: str) -> Prepared:
    if dtype != "float32":
        raise Unsupported("Equinox has no mixed precision of its own")
    modules, state = eqx.nn.make_with_state(_make)(network.ops, network.shape, jax.random.key(0))
    params, static = eqx.partition(modules, eqx.is_inexact_array)

    def apply(params, state, x, key, training):
        def one(x, key):
            modules = eqx.combine(params, static)
            y, new = _run(network.ops, modules, jnp.moveaxis(x, -1, 0), state, key, training)
            return jnp.moveaxis(y, 0, -1), new

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(
            x, jax.random.split(key, len(x))
        )

    model = jax_jobs.Model(lambda key, x: (params, state), apply)
    return jax_jobs.prepare(model, network, job, eqx.__version__)
