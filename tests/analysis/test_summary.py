import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcnn as jc
from tests.helpers import KEY, quickly, small_model


def test_rows_and_totals():
    found = jc.summary(jc.replace(small_model(), "conv_0", jc.frozen), (2, 6, 6, 1))
    rows = {
        row.path: (row.output.shape, row.params, row.flops, row.receptive_field)
        for row in found.rows
    }
    assert rows["conv_0"] == ((2, 6, 6, 4), 40, 2 * 2 * 36 * 9 * 4, (3, 3))
    assert rows["relu_0"] == ((2, 6, 6, 4), 0, 0, (3, 3))
    assert rows["max_pool_0"] == ((2, 3, 3, 4), 0, 0, (4, 4))
    assert rows["head"] == ((2, 3), 111, 2 * 2 * 36 * 3, (6, 6))
    assert (found.total_params, found.trainable_params, found.total_flops) == (159, 119, 5616)
    assert str(found).splitlines()[-2].split() == ["total", "159", "5,616"]


def test_resnet_has_its_known_arithmetic_and_field():
    found = jc.summary(jc.models.resnet18(), (1, 224, 224, 3))
    assert (round(found.total_flops / 2e6), found.rows[-1].receptive_field) == (1814, (435, 435))


@pytest.mark.parametrize(
    ("layers", "field"),
    [
        ([jc.conv(1, (3, 5), dilation=2)], (5, 9)),
        ([jc.parallel(jc.conv(1, 5), jc.conv(1, 3)), jc.conv(1, 3)], (7, 7)),
        ([jc.max_pool(2), jc.upsample(2), jc.conv(1, 3)], (4, 4)),
    ],
)
def test_receptive_fields(layers, field):
    assert jc.summary(jc.serial(*layers), (1, 16, 16, 1)).rows[-1].receptive_field == field


BRANCHES = {"wide": jc.conv(1, (7,)), "narrow": jc.conv(1, (3,))}


@pytest.mark.parametrize(
    "layers",
    [
        [jc.conv(1, (3,), stride=2), jc.residual(jc.conv(1, (3,), dilation=2)), jc.avg_pool((2,))],
        [jc.conv_transpose(1, (4,), stride=2), jc.dense(1, jc.tanh())],
        [jc.upsample((2,), "linear"), jc.pad([1])],
        [jc.adaptive_avg_pool((9,))],
        [jc.conv(1, (3,)), jc.group_norm(1), jc.conv(1, (3,))],
        [jc.parallel(**BRANCHES, merge="dict"), jc.select("narrow"), jc.conv(1, (3,))],
        [
            jc.parallel(*BRANCHES.values(), merge=None),
            jc.shared(jc.avg_pool((2,))),
            jc.select(1),
        ],
    ],
)
def test_a_field_is_as_wide_as_the_gradient_reaches(layers):
    model, x = jc.serial(*layers), np.linspace(0, 1, 32, dtype=np.float32).reshape(1, 32, 1)

    def jacobian(x):
        weights = model.init(KEY, x)
        return jax.jacfwd(lambda x: model.apply(*weights, x, jc.eval_mode())[0])(x)

    reached = [np.flatnonzero(row) for row in np.reshape(quickly(jacobian, x), (-1, 32))]
    widest = max(np.ptp(positions) + 1 for positions in reached if positions.size)
    assert jc.summary(model, x).rows[-1].receptive_field == (widest,)


def test_fields_are_blank_after_a_layer_that_does_not_say_what_it_sees():
    def fields(middle):
        rows = jc.summary(jc.serial(jc.conv(1, 1), middle, jc.conv(1, 3)), (1, 32, 32, 1)).rows
        return [row.receptive_field for row in rows]

    def blur(x):
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 21, 21, 1), (1,) * 4, "SAME")

    inner = jc.serial(jc.conv(1, 3))
    for opaque in (
        jc.elementwise(blur),
        jc.dense(1, blur),
        jc.Layer(*jc.elementwise(blur), kind="conv", settings={"kernel_size": 1}),
        jc.Layer(*inner, kind="serial", children=inner.children, rebuild=lambda c: jc.serial(**c)),
    ):
        assert fields(opaque) == [(1, 1), (), ()]
    assert fields(jc.elementwise(blur, op=jc.ops.Windowed(jc.ops.window(21))))[-1] == (23, 23)
    assert fields(jc.elementwise(jnp.sin, op=jc.ops.Elementwise()))[-1] == (3, 3)
    assert fields(jc.elementwise(jax.nn.relu))[-1] == (3, 3)


def test_shared_and_recurrent_layers_count_every_use():
    assert (
        jc.summary(jc.shared(jc.remat(jc.serial(jc.dense(2)))), ((1, 3), (1, 3))).total_flops == 24
    )
    assert jc.summary(jc.rnn(2), (1, 5, 3)).total_flops == 2 * 5 * (3 * 2 + 2 * 2)


def test_it_allocates_no_weights_and_keeps_names_as_text():
    before = sum(array.nbytes for array in jax.live_arrays())
    found = jc.summary(jc.serial(**{"[bold]x": jc.dense(10**6)}), (1, 10**6))
    assert found.total_params == 10**12 + 10**6
    assert "[bold]x" in str(found)
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 1000


def test_benchmark_reports_what_the_clock_shows(monkeypatch):
    # For each of two programs: 7 s to compile, 9 s to warm up, and then 1, 2 and 6 s.
    readings = iter(np.cumsum([0, 7, 0, 9, 0, 1, 0, 2, 0, 6] * 2).tolist())
    clock = types.SimpleNamespace(perf_counter=lambda: next(readings))
    monkeypatch.setattr("jaxcnn.analysis.benchmark.time", clock)
    found, flops = jc.benchmark(jc.conv(4, 3), (8, 6, 6, 2), repeats=3), 2 * 8 * 36 * 9 * 2 * 4
    for timing, passes in ((found.inference, 1), (found.training, 2)):
        assert (timing.compile_seconds, timing.seconds, timing.spread) == (7, 2, 5)
        assert (timing.images_per_second, timing.flops_per_second) == (4, passes * flops / 2)
        assert timing.memory_bytes >= 8 * 6 * 6 * 2 * 4
    assert "images/s" in str(found)


def test_each_input_has_its_own_field():
    branches = (
        jc.serial(jc.select(n), jc.conv(1, size), jc.flatten()) for n, size in enumerate([3, (5,)])
    )
    rows = jc.summary(jc.parallel(*branches), ((1, 8, 8, 1), (1, 20, 1))).rows
    assert [row.receptive_field for row in rows] == [(1, 1), (3, 3), (8, 8), (1,), (5,), (20,)]
    assert jc.summary(jc.shared(jc.conv(1, 3)), ((1, 8, 8, 1),) * 2).rows[0].receptive_field == (
        3,
        3,
    )
