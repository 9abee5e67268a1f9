import contextlib
import socket

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcnn as jc
from tests.helpers import KEY, assert_close, blobs, normal, small_model, start_python
from tests.training import job
from tests.training.common import fit


@pytest.mark.parametrize("kind", ["fit", "sweep"])
def test_four_devices_match_one_though_nothing_divides_by_four(kind):
    assert_close(job.train(kind, adam=False, devices=jax.devices("cpu")), job.unbroken(kind), 1e-4)


def test_each_device_gets_a_part_of_the_batch():
    seen = []

    def watch(key, x, y):
        jax.debug.inspect_array_sharding(
            x, callback=lambda one: seen.append(one.shard_shape(x.shape))
        )
        return x, y

    fit(augment=watch, devices=jax.devices("cpu"))
    assert set(seen) == {(4, 6, 6, 1)}


@pytest.mark.parametrize("kind", ["fit", "sweep"])
def test_two_processes_match_one_and_one_speaks(kind, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in (0, 1):
            command = job.__file__, kind, tmp_path, "--process", rank, "--port", port
            processes.append(
                stack.enter_context(start_python(*command, env={"JAX_PLATFORMS": "cpu"}))
            )
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert ["loss" in output for output in outputs] == [True, False]
    if kind == "fit":
        refusals = ("key differs", "data's digest differs", "optimizer differs", "epochs: 1")
        assert all(text in output for text in refusals for output in outputs)
    expected = job.unbroken(kind)
    for rank in (0, 1):
        assert_close(dict(np.load(tmp_path / f"{rank}.npz")), expected, 1e-4)


@pytest.mark.parametrize("in_context", [False, True])
def test_a_mesh_with_explicit_axes(in_context):
    model, x = small_model(), blobs(8)[0]
    params, state = model.init(KEY, x)
    mesh = jax.make_mesh((4,), ("n",), (AxisType.Explicit,), devices=jax.devices("cpu"))

    @jax.jit
    def both(x):
        def loss(params):
            y, new_state = model.apply(params, state, x, jc.train_mode(KEY))
            return (y**2).mean(), (y, new_state)

        return jax.grad(loss, has_aux=True)(params)

    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        got = both(jax.device_put(x, NamedSharding(mesh, PartitionSpec("n"))))
    assert got[1][0].sharding.spec[0] == "n"
    assert_close(got, both(x), 1e-4)


def test_a_sharded_batch_is_never_gathered_and_shard_map_sums_gradients():
    model, x = (
        jc.serial(jc.conv(48, 3), jc.relu(), jc.max_pool(2), jc.conv(48, 3)),
        normal(64, 32, 32, 3),
    )
    params, _ = model.init(KEY, x)
    mesh, rows = (
        jax.make_mesh((4,), ("n",), (AxisType.Auto,), devices=jax.devices("cpu")),
        PartitionSpec("n"),
    )
    gradient = jax.jit(
        jax.grad(lambda params, x: (model.apply(params, {}, x, jc.eval_mode())[0] ** 2).sum())
    )
    split, expected = jax.device_put(x, NamedSharding(mesh, rows)), gradient(params, x)
    compiled = gradient.lower(params, split).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(params, split), expected, 1e-3)
    manual = jax.shard_map(
        gradient, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=PartitionSpec()
    )
    assert_close(jax.jit(manual)(params, split), expected, 1e-3)
