import itertools

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from scipy.stats import binomtest

from simstudy import InputError
from simstudy.rendering.colours import assign_colours
from simstudy.report import plots
from simstudy.report.results import read_results

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


BIASES = ("joint", 0.0), ("last_value", 0.1)


def get_marker_lines(axes):
    return [line for line in axes.lines if line.get_marker() != "None"]


def assert_legible(figure):
    """Assert that no tick labels overlap and that all content is inside the figure."""
    FigureCanvasAgg(figure).draw()
    bounds, content = figure.bbox_inches.padded(0.02), figure.get_tightbbox()
    assert bounds.contains(content.x0, content.y0) and bounds.contains(content.x1, content.y1)
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            labels = [
                tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high
            ]
            unrotated = [
                label for label in labels if label.get_visible() and label.get_rotation() % 90 == 0
            ]
            boxes = [text.get_window_extent() for text in unrotated if text.get_text()]
            assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


@pytest.mark.parametrize(
    "grid",
    [
        {},
        {"truth": [0, 0.5], "kind": ["a", "b"]},
        {"truth": [0.5, 0, 0.2], "size": [1, 2], "kind": ["a", "b", "c", "d"]},
        {"truth": [0.5, 0, 0.2, 0.3, 1], "size": range(10), "kind": ["a", "b", "c", "d"]},
    ],
    ids=["1", "4", "24", "200"],
)
def test_bias_plot_draws_all_values_of_incomplete_grid(simulate_estimates, grid):
    table = simulate_estimates(grid, replicates=10, biases=BIASES)
    if grid:
        table = table.query("not (truth == 0 and kind == 'b')")
    results = read_results(table)
    figure = plots.bias_plot(results)
    for name, colour in assign_colours(["joint", "last_value"]).items():
        lines = [
            line
            for a in figure.axes
            for line in get_marker_lines(a)
            if to_hex(line.get_color()) == colour.lower()
        ]
        plotted = np.concatenate([np.asarray(line.get_xydata()).ravel() for line in lines])
        expected = results.get_measure_rows("bias").set_index("estimator").value[[name]]
        assert np.isin(expected, plotted).all() and len(plotted) == 2 * len(expected)
    for other_figure in (figure, plots.heat_map(results), plots.nested_loop_plot(results)):
        assert_legible(other_figure)


def test_bias_plot_aligns_markers_with_scenario_labels(simulate_estimates):
    table = simulate_estimates({"size": [30, 4], "kind": ["b", "a"]}, biases=BIASES[:1])
    table["estimate"] = table["truth"] + table["size"] + (table["kind"] == "a")
    axes = plots.bias_plot(table).axes[0]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert dict(zip(labels, get_marker_lines(axes)[0].get_xdata(), strict=True)) == {
        f"size = {size}, kind = {kind}": size + (kind == "a") for size in (4, 30) for kind in "ba"
    }


def test_heat_map_aligns_cells_with_labels(simulate_estimates):
    table = simulate_estimates({"a": [300, 100, 200], "b": range(20, 0, -1)}, 2, BIASES[:1])
    figure = plots.heat_map(table.assign(estimate=table.a + table.b), "mean")
    axes = figure.axes[0]
    rows, columns = (
        [int(t.get_text()) for t in x.get_ticklabels()] for x in (axes.yaxis, axes.xaxis)
    )
    np.testing.assert_array_equal(axes.collections[0].get_array(), np.add.outer(rows, columns))


def test_measure_plot_draws_monte_carlo_intervals(simulate_estimates):
    results = read_results(simulate_estimates(biases=BIASES[1:]))
    bias, coverage = (results.get_measure_rows(name).iloc[0] for name in ("bias", "coverage"))
    bars = [
        axes.collections[0].get_segments()[0][:, 0] for axes in plots.measure_plot(results).axes
    ]
    np.testing.assert_allclose(bars[0], bias.value + np.array([-1, 1]) * 1.959964 * bias.mcse)
    wilson = binomtest(round(60 * coverage.value), 60).proportion_ci(method="wilson")
    np.testing.assert_allclose(bars[1], 100 * np.array(wilson))


def test_zip_plot_colours_noncovering_proportion(simulate_estimates):
    results = read_results(simulate_estimates(biases=BIASES))
    figure = plots.zip_plot(results)
    for axes, coverage in zip(figure.axes, results.get_measure_rows("coverage").value, strict=True):
        assert f"{100 * coverage:.1f}% cover" in axes.get_title()
        heights = axes.collections[1].get_paths()[0].vertices[:, 1]
        assert (heights.min(), heights.max()) == pytest.approx((100 * coverage, 100))
    assert_legible(figure)


def test_hazard_ratio_plot_uses_log_scale_and_counts_outliers(simulate_estimates):
    table = simulate_estimates(biases=BIASES)
    table.loc[3, "estimate"] = 1e6
    results = read_results(table, contrast=-2)
    figure = plots.hazard_ratio_plot(results)
    axes = figure.axes[0]
    ratios = [float(label.get_text()) for label in axes.get_xticklabels()]
    assert len(ratios) > 2
    np.testing.assert_allclose(np.log(ratios), axes.get_xticks())
    assert get_marker_lines(axes)[0].get_xdata()[1] == pytest.approx(
        -2 * table.estimate[60:].median()
    )
    assert [text.get_text() for text in axes.texts] == ["1 off the scale"]
    assert_legible(figure)
    assert_legible(plots.se_plot(results))


def test_parameter_plot_draws_row_per_parameter(simulate_estimates):
    table = pd.concat(
        simulate_estimates({"truth": [k]}).assign(parameter=f"p{k}") for k in (1, 2, 4)
    )
    axes = plots.parameter_plot(table).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["p1", "p2", "p4"]
    assert get_marker_lines(axes)[1].get_xdata() == pytest.approx([10, 5, 2.5], rel=0.3)


def test_save_figure_writes_each_format_and_preserves_rcparams(simulate_estimates, tmp_path):
    original_settings = dict(matplotlib.rcParams)
    figure = plots.coverage_plot(simulate_estimates({"kind": [r"$\bad{$", "b"]}))
    for suffix, start in {"pdf": b"%PDF", "svg": b"<?xml", "png": b"\x89PNG"}.items():
        plots.save_figure(figure, tmp_path / f"f.{suffix}")
        assert (tmp_path / f"f.{suffix}").read_bytes().startswith(start)
    assert dict(matplotlib.rcParams) == original_settings
    with pytest.raises(InputError, match=r"\.pdf, \.svg or \.png"):
        plots.save_figure(figure, tmp_path / "f.doc")


def test_plots_reject_missing_values_and_unknown_names(simulate_estimates):
    with pytest.raises(InputError, match="no measure 'bias'"):
        plots.bias_plot(simulate_estimates().assign(truth=np.nan))
    with pytest.raises(InputError, match="no estimates of estimate with se"):
        plots.se_plot(simulate_estimates().assign(se=np.nan))
    with pytest.raises(InputError, match="no scenario 'third'"):
        plots.zip_plot(simulate_estimates(), scenarios="third")


def test_nested_loop_plot_names_each_step_beneath_it(simulate_estimates):
    names = [f"a_long_level_name_{index}" for index in range(13)]
    figure = plots.nested_loop_plot(simulate_estimates({"kind": names}, 5))
    labels = {text.get_text(): text.get_position()[0] for text in figure.axes[-1].texts}
    assert labels == {name: index for index, name in enumerate(names)}
    assert_legible(figure)


def test_estimate_plot_orders_panels_by_coverage(simulate_estimates):
    table = simulate_estimates({"size": range(7)}, 200, BIASES[:1])
    table["estimate"] += 0.1 + 0.04 * table["size"]
    titles = [axes.get_title() for axes in plots.estimate_plot(table).axes]
    assert (titles[0], titles[-1]) == ("size = 6", "size = 0")
