"""How fast a model runs on the current device."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcnn.analysis.flops import count_flops
from jaxcnn.core.layer import Layer, as_layer
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.tables import format_table
from jaxcnn.training.step import trainer
from jaxcnn.training.totals import sample_mean


@dataclass(frozen=True)
class Timing:
    """One compiled call. `seconds` is the median, and `spread` the range of the middle half."""

    compile_seconds: float
    seconds: float
    spread: float
    images_per_second: float
    #: Counted as for the direct method, so Winograd's can pass the hardware's peak.
    flops_per_second: float
    #: Arguments, results and temporaries, as the compiler planned them.
    memory_bytes: int


@dataclass(frozen=True, repr=False)
class Benchmark:
    """What `benchmark` measured; print it."""

    device: str
    inference: Timing
    training: Timing

    def __repr__(self) -> str:
        rows = [
            (
                name,
                f"{timing.compile_seconds:.2f}",
                f"{timing.seconds * 1e3:.3g} ± {timing.spread * 1e3 / 2:.2g}",
                f"{timing.images_per_second:,.0f}",
                f"{timing.flops_per_second / 1e9:,.1f}",
                f"{timing.memory_bytes / 1e6:,.1f}",
            )
            for name, timing in (("inference", self.inference), ("training", self.training))
        ]
        return format_table((self.device, "compile s", "ms", "images/s", "GFLOP/s", "MB"), rows)


def benchmark(model: Layer, x: PyTree, *, repeats: int = 15) -> Benchmark:
    """Time inference and an Adam step on random values with the shape and dtype of `x`.

    Example:
        >>> jc.benchmark(jc.dense(8), (4, 8)).training.images_per_second > 0
        True
    """
    require_int("repeats", repeats, 2)
    model, key, rng = as_layer(model), jax.random.key(0), np.random.default_rng(0)
    batch = jax.tree.map(lambda a: jnp.asarray(2 * rng.random(a.shape), a.dtype), abstract(x))
    samples = len(jax.tree.leaves(batch)[0])

    def loss(outputs: PyTree, targets: None) -> Any:
        return sum(sample_mean(jnp.square(leaf)) for leaf in jax.tree.leaves(outputs))

    init, step = trainer(model, optax.adam(1e-3), loss=loss)
    carry = init(key, batch)

    def measure(fn: Callable[..., Any], *args: Any) -> Timing:
        began = time.perf_counter()
        traced = jax.jit(fn).trace(*args)
        compiled = traced.lower().compile()
        compile_seconds, times = time.perf_counter() - began, []
        for _ in range(repeats + 1):
            began = time.perf_counter()
            jax.block_until_ready(compiled(*args))
            times.append(time.perf_counter() - began)
        low, median, high = statistics.quantiles(times[1:], n=4)
        plan: Any = compiled.memory_analysis()
        memory = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
        rates = samples / median, count_flops(traced.jaxpr) / median
        return Timing(compile_seconds, median, high - low, *rates, memory)

    inference = measure(
        lambda *args: model.apply(*args)[0], carry.params, carry.state, batch, eval_mode(key)
    )
    training = measure(step, carry, (batch, None), key)
    return Benchmark(jax.devices()[0].device_kind, inference, training)
