"""Plots of the results of a study. Each function returns a matplotlib figure."""

from simstudy.rendering.style import save_figure
from simstudy.report.plots.heatmap import heat_map
from simstudy.report.plots.intervals import bias_plot, coverage_plot, measure_plot, parameter_plot
from simstudy.report.plots.nested_loop import nested_loop_plot
from simstudy.report.plots.replicates import estimate_plot, hazard_ratio_plot, se_plot, zip_plot

__all__ = [
    "bias_plot",
    "coverage_plot",
    "estimate_plot",
    "hazard_ratio_plot",
    "heat_map",
    "measure_plot",
    "nested_loop_plot",
    "parameter_plot",
    "save_figure",
    "se_plot",
    "zip_plot",
]
