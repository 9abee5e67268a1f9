"""Kernels among threads, devices and processes."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcnn as jc
from jaxcnn.kernels.compiler import machine
from tests.helpers import KEY, assert_close, assert_same, normal, python, run, start_python
from tests.kernels import launches
from tests.kernels.cases import needs_kernels
from tests.kernels.process import SHAPE, gradients, weights

pytestmark = needs_kernels
needs_linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It needs Linux.")
PROCESS = "-m", "tests.kernels.process"
ROWS = PartitionSpec("batch")


def kernels_in(text):
    return re.findall(r"custom_call @jaxcnn_\w+", text)


@needs_linux
def test_one_core_and_a_warm_cache_give_the_same_bits_as_all_cores(tmp_path):
    options = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    hits, *digests = python(*PROCESS, "bits", env=options).split()
    later_hits, *later_digests = python(*PROCESS, "bits", "one core", env=options).split()
    assert (hits, later_hits) == ("0", "1")
    assert later_digests == digests
    # Every repeat agreed, and the tiny input was not the same as the other.
    assert len(digests) == 2


def test_many_python_threads_compile_and_call_at_once():
    def work(number):
        # Two programs, so that threads both share and race to compile.
        x = normal(2 + number % 2, *SHAPE[1:], seed=number)
        return [jax.device_get(step(weights(), x)) for _ in range(3)]

    step = jax.jit(gradients)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(16)))
    assert_same(together, list(map(work, range(16))))


def test_each_device_of_a_shard_map_runs_kernels_and_automatic_sharding_does_not():
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu"))
    layer = jc.serial(jc.conv(8, 3), jc.silu(), jc.max_pool(2))
    x = normal(8, 12, 12, 3)
    params, _ = layer.init(KEY, x)

    def gradient(params, x):
        return jax.grad(lambda p: layer.apply(p, {}, x, jc.eval_mode())[0].sum())(params)

    whole = PartitionSpec()
    manual = jax.shard_map(gradient, mesh=mesh, in_specs=(whole, ROWS), out_specs=whole)
    expected = jax.jit(gradient)(params, x)
    operands = jax.device_get(params), jax.device_put(x, NamedSharding(mesh, ROWS))
    for fn, has_kernels in ((manual, True), (gradient, False)):
        lowered = jax.jit(fn).lower(*operands)
        assert bool(kernels_in(lowered.as_text())) == has_kernels
        assert_close(lowered.compile()(*operands), expected)


def test_exported_and_accelerator_programs_have_no_kernel():
    step, x = jax.jit(gradients), normal(*SHAPE)
    traced = step.trace(weights(), x)
    assert kernels_in(traced.lower().as_text())
    texts = [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu")]
    texts.append(jax.export.export(step)(weights(), x).mlir_module())
    for text in texts:
        assert "stablehlo.convolution" in text
        assert "custom_call" not in text


def test_a_gradient_is_right_if_only_its_forward_pass_had_jit_disabled():
    with jax.disable_jit():
        y, pull = jax.vjp(lambda x: run(jc.max_pool((2,)), x), jnp.float32([[[1], [5]]]))
    assert pull(y)[0].ravel().tolist() == [0, 5]


def test_ctrl_c_stops_a_loop_of_kernels_and_exit_need_not_wait_for_one():
    with start_python(*PROCESS, "interrupted") as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=300)[0] == "interrupted, and still right\n"
    assert process.returncode == 0


def test_without_kernels_llvmlite_is_never_imported():
    printed = python(*PROCESS, "plainly", env={"JAXCNN_MAX_CPU_ISA": "none"})
    assert printed.split() == ["False", "False", "False"]


@needs_linux
@pytest.mark.parametrize(
    ("count", "share"), [(30, 1), pytest.param(2000, 0.5, marks=pytest.mark.thorough)]
)
def test_new_shapes_need_ever_less_new_code_and_few_mappings(count, share):
    def load(seed):
        rng = np.random.default_rng(seed)
        batch, height, width, inputs, outputs = map(int, rng.integers(1, (9, 60, 60, 99, 99)))
        conv = jc.conv(outputs, 3, stride=1 + seed % 2)
        x = jax.ShapeDtypeStruct((batch, height, width, inputs), np.float32)
        params, _ = jax.eval_shape(conv.init, KEY, x)
        caught = launches.launches_of(lambda p, x: conv.apply(p, {}, x, jc.eval_mode()), params, x)
        machine.address_of(caught[0].launch.handler)
        return launches.modules_of(caught)

    def mappings():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    before = mappings()
    first = set().union(*map(load, range(count // 2)))
    second = set().union(*map(load, range(count // 2, count)))
    assert len(second - first) < len(first) * share
    # A process may have 65,530.
    assert mappings() - before < 1000


@pytest.mark.thorough
def test_a_tensor_with_more_values_than_32_bits_can_count():
    # Samples repeat, so each must give what a small batch does. This takes 7 GB.
    layer = jc.serial(jc.silu(), jc.conv(2, 3, stride=2), jc.max_pool(4))
    few = jnp.asarray(normal(3, 512, 512, 32), jnp.bfloat16)
    params, _ = layer.init(KEY, few)
    forward = jax.jit(lambda x: layer.apply(params, {}, x, jc.eval_mode())[0])
    many = jax.jit(lambda x: jnp.tile(x, (86, 1, 1, 1)))(few)
    assert many.size > 2**31
    assert_close(forward(many), np.tile(forward(few), (86, 1, 1, 1)), 2**-7)


@pytest.mark.thorough
def test_gradients_of_more_than_two_gigabytes():
    layer = jc.serial(jc.batch_norm(), jc.silu(), jc.conv(2, 3, stride=2))
    few = jnp.asarray(normal(3, 512, 512, 32))
    params, state = layer.init(KEY, few)

    @jax.jit
    def step(x):
        def loss(params, x):
            return jnp.square(layer.apply(params, state, x, jc.train_mode())[0]).mean()

        d_params, d_x = jax.grad(loss, (0, 1))(params, x)
        return d_params, d_x[-3:] * d_x.size

    many = jax.jit(lambda x: jnp.tile(x, (22, 1, 1, 1)))(few)
    assert many.nbytes > 2**31
    assert_close(step(many), step(few))
