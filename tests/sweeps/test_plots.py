import io
import math

import numpy as np
import pytest

import jaxcnn as jc
from tests.sweeps.made_up import made_up

RATES, WIDTHS = [1e-2, 1e-4, 1e-3], [16, 8]
GRID = made_up(
    jc.grid(lr=RATES, width=WIDTHS, depth=[2], seed=[0, 1], fold=[0, 1]),
    lambda lr, width, depth, seed, fold: width - math.log10(lr) + seed + 2 * fold,
)
MEAN, STD = 1.5, np.std([0, 1, 2, 3], ddof=1)


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_scores_has_a_line_with_error_bars_for_each_value_of_the_second_setting():
    by_lr, by_width = jc.plot.scores(GRID).axes
    assert (by_lr.get_xlabel(), by_lr.get_xscale(), by_width.get_xlabel()) == ("lr", "log", "width")
    legend = by_lr.get_legend()
    assert (legend.get_title().get_text(), texts(legend.texts)) == ("width", ["8", "16"])
    assert texts(by_width.get_legend().texts) == ["0.0001", "0.001", "0.01"]
    lines = {container[0].get_color(): container for container in by_lr.containers}
    for width, color in ((8, "C0"), (16, "C1")):
        line, _, (bars,) = lines[color]
        means = width + MEAN + np.array([4, 3, 2])
        np.testing.assert_allclose(line.get_xydata(), np.c_[sorted(RATES), means])
        np.testing.assert_allclose(
            np.array(bars.get_segments())[..., 1], np.c_[means - STD, means + STD]
        )


def test_the_settings_and_the_score_can_be_chosen():
    (axes,) = jc.plot.scores(GRID, "width", by="depth", score="loss").axes
    ((line, *_),) = axes.containers
    # The line joins the best rates, and the other four configurations are faint.
    assert line.get_xydata().tolist() == [[8, 2 * (10 + MEAN)], [16, 2 * (18 + MEAN)]]
    assert [len(points.get_offsets()) for points in axes.collections if points.get_alpha()] == [4]


def test_the_heat_map_has_each_mean_in_its_cell():
    axes = jc.plot.heatmap(GRID).axes[0]
    expected = np.add.outer([8, 16], [4, 3, 2]) + MEAN
    np.testing.assert_allclose(axes.images[0].get_array(), expected)
    assert texts(axes.get_xticklabels()) == ["0.0001", "0.001", "0.01"]
    assert texts(axes.get_yticklabels()) == ["8", "16"]
    assert (axes.texts[0].get_position(), axes.texts[0].get_text()) == ((2, 0), "11.5\n± 1.3")
    np.testing.assert_allclose(
        jc.plot.heatmap(GRID, y="lr").axes[0].images[0].get_array(), expected.T
    )


def test_halved_and_diverged_configurations_are_marked():
    found = made_up(
        jc.grid(a=[1, 2, 3], b=[0, 1]),
        lambda a, b: math.inf if a == 3 else a + b,
        dropped=lambda a, b: a == 2,
    )
    axes = jc.plot.scores(found, "a").axes[0]
    hollow = [c.get_offsets().tolist() for c in axes.collections if (c.get_facecolor() == 1).all()]
    assert [points for points in hollow if points and points != [[0, 0]]] == [[[2, 2]], [[2, 3]]]
    assert [list(line.get_xdata()) for line in axes.lines if line.get_marker() == "x"] == [[3], [3]]
    cells = jc.plot.heatmap(found).axes[0]
    assert sum(bool(patch.get_hatch()) for patch in cells.patches) == 2
    assert [text.get_position() for text in cells.texts if text.get_text() == "×"] == [
        (2, 0),
        (2, 1),
    ]


def test_a_random_search_is_drawn_as_points_whose_colours_ignore_a_blown_up_loss():
    space = jc.random_search(30, lr=jc.log_uniform(1e-4, 1), rate=jc.uniform(0, 1))
    found = made_up(space, lambda lr, rate: 1e6 if lr > 0.3 else 1 + rate)
    for axes in jc.plot.scores(found).axes:
        assert (axes.get_legend(), axes.containers[0][0].get_linestyle()) == (None, "None")
    points = jc.plot.heatmap(found).axes[0].collections[0]
    assert (len(points.get_offsets()), points.get_array().max()) == (30, 1e6)
    assert 1 < points.norm.vmin < points.norm.vmax < 2


@pytest.mark.parametrize(
    ("values", "ticks", "scale"),
    [
        ([None, 5, (3, 3), 1], ["1", "5", "None", "(3, 3)"], "linear"),
        ([1e-2, 0, 1e-4], ["0", "0.0001", "0.01"], "symlog"),
        ([0.9, 0.999, 0.9999], ["0.9", "0.999", "0.9999"], "linear"),
        ([True, 1, math.inf], ["1", "True", "inf"], "linear"),
    ],
)
def test_values_of_any_kind_get_their_own_ticks(values, ticks, scale):
    (axes,) = jc.plot.scores(made_up(jc.grid(a=values), lambda a: 1.0)).axes
    assert (texts(axes.get_xticklabels()), axes.get_xscale()) == (ticks, scale)
    assert len(set(axes.containers[0][0].get_xdata())) == len(values)


@pytest.mark.parametrize("plot", [jc.plot.scores, jc.plot.heatmap, jc.plot.curves])
def test_names_stay_text(plot):
    space = jc.grid(**{"_$a_$": ["_x", "$y_$"], "$b_$": ["_z", "$w_$"]})
    figure = plot(made_up(space, lambda **_: 1.0, monitor="$m_$"))
    figure.savefig(io.BytesIO(), dpi=20)  # As mathematics, none of these would parse.
    if plot is jc.plot.scores:
        assert texts(figure.axes[0].get_legend().texts) == ["_z", r"\$w_\$"]
    if plot is jc.plot.curves:
        assert len(figure.legends[0].texts) == 4


def test_a_sweep_of_only_seeds_is_one_point():
    (axes,) = jc.plot.scores(made_up(jc.grid(seed=[0, 1]), lambda seed: 1.0 + seed)).axes
    assert (axes.get_xlabel(), axes.containers[0][0].get_xydata().tolist()) == ("", [[0, 1.5]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jc.plot.scores(GRID, "seed"), "averaged"),
        (lambda: jc.plot.scores(GRID, "lr", by="lr"), "two different"),
        (lambda: jc.plot.scores(GRID, score="f1"), "score must be one of"),
        (lambda: jc.plot.scores(GRID.best), "result of jc.sweep"),
        (lambda: jc.plot.heatmap(made_up(jc.grid(a=[1, 2]), lambda a: a)), "two settings"),
    ],
)
def test_bad_plots_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
