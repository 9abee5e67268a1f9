"""Flax, through its linen interface."""

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.networks import Network, Op
from benchmarks.runners import Prepared, Unsupported, jax_jobs


class _TracedDropout(nn.Module):
    """`nn.Dropout` branches on its rate, so a vmapped sweep needs its own."""

    def __call__(self, x, rate):
        return x * jax.random.bernoulli(self.make_rng("dropout"), 1 - rate, x.shape) / (1 - rate)


def _run(ops: list[Op], x: jax.Array, training: bool) -> jax.Array:
    for op in ops:
        x = _layer(op, x, training)
    return x


def _layer(op: Op, x: jax.Array, training: bool) -> jax.Array:
    rank, dtype = x.ndim - 2, x.dtype
    size, stride = ((op.settings.get(name),) * rank for name in ("size", "stride"))
    spatial = tuple(range(1, rank + 1))
    match op.kind:
        case "conv":
            options = {"feature_group_count": op.groups, "use_bias": op.bias, "dtype": dtype}
            return nn.Conv(op.features, size, stride, op.padding, **options)(x)
        case "conv_transpose":
            return nn.ConvTranspose(op.features, size, size, dtype=dtype)(x)
        case "max_pool" | "avg_pool":
            return getattr(nn, op.kind)(x, size, stride, [(op.padding, op.padding)] * rank)
        case "adaptive_pool":
            window = tuple(n // op.size for n in x.shape[1:-1])
            return nn.avg_pool(x, window, window)
        case "upsample":
            shape = (len(x), *(n * op.size for n in x.shape[1:-1]), x.shape[-1])
            return jax.image.resize(x, shape, op.method)
        case "add":
            return sum(_run(branch, x, training) for branch in op.branches)
        case "concat":
            return jnp.concatenate([_run(branch, x, training) for branch in op.branches], -1)
        case "dense":
            return nn.Dense(op.features, op.bias, dtype)(x)
        case "batch_norm":
            return nn.BatchNorm(not training, momentum=0.9, dtype=dtype)(x)
        case "layer_norm":
            return nn.LayerNorm(dtype=dtype)(x)
        case "group_norm":
            return nn.GroupNorm(op.groups, dtype=dtype)(x)
        case "dropout" if isinstance(op.rate, jax.core.Tracer):
            return _TracedDropout()(x, op.rate) if training else x
        case "dropout" | "channel_dropout" | "drop_path":
            shared = {"dropout": (), "channel_dropout": spatial, "drop_path": (*spatial, rank + 1)}
            return nn.Dropout(op.rate, shared[op.kind], not training)(x)
        case "rnn" | "lstm" | "gru":
            cells = {"rnn": nn.SimpleCell, "lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}
            return nn.RNN(cells[op.kind](op.features))(x)
        case "relu":
            return nn.relu(x)
        case "gelu":
            return nn.gelu(x, approximate=False)
        case "flatten":
            return x.reshape(len(x), -1)
        case "global_pool":
            return x.mean(spatial)
    raise Unsupported(op.kind)


def build(ops: list[Op], dtype: str = "float32") -> jax_jobs.Model:
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            return _run(ops, x.astype(dtype), training)

    def init(key, x):
        state = Net().init(key, x, False)
        return state.pop("params", {}), state

    def apply(params, state, x, key, training):
        variables = {"params": params, **state}
        return Net().apply(variables, x, training, rngs={"dropout": key}, mutable=list(state))

    return jax_jobs.Model(init, apply)


def prepare(network: Network, job: str, dtype: str) -> Prepared:
    return jax_jobs.prepare(build(network.ops, dtype), network, job, flax.__version__)
