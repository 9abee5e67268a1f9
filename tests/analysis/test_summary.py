import jax
import pytest

import jaxcnn as jc
from tests.helpers import small_model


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


def test_benchmark_reports_consistent_figures():
    model, shape = jc.conv(4, 3), (8, 6, 6, 2)
    found, flops = jc.benchmark(model, shape, repeats=3), jc.summary(model, shape).total_flops
    for timing, passes in ((found.inference, 1), (found.training, 2)):
        assert timing.images_per_second * timing.seconds == pytest.approx(8)
        assert timing.flops_per_second * timing.seconds == pytest.approx(passes * flops)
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
