"""The data of a plot: the scenarios as a factor grid, and a measure's values on that grid."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd

from simstudy.core.arrays import FloatArray
from simstudy.core.inference import Z_95
from simstudy.metrics.measures import get_measure
from simstudy.report.results import Results
from simstudy.report.tables import (
    TYPE_I_ERROR,
    build_scenario_labels,
    find_missing_reasons,
    format_heading,
    get_display_scale,
    separate_type_i_error,
)


class FactorGrid:
    """Scenarios in nested order: the first factor varies slowest, and numeric levels ascend.

    The grid can be incomplete.

    Attributes
    ----------
    levels
        The level labels of each factor that varies.
    numeric_levels
        The level values of each such factor that is numeric.
    codes
        The index into `levels`, with a row per scenario and a column per factor.
    scenarios
        The scenario names, in nested order.
    """

    def __init__(self, results: Results) -> None:
        labels = build_scenario_labels(results)
        codes = pd.DataFrame(index=labels.index)
        self.levels: dict[str, list[str]] = {}
        self.numeric_levels: dict[str, FloatArray] = {}
        for name in labels.columns:
            levels = labels[name].drop_duplicates()
            values = results.factors.get(name)
            if values is not None and values.dtype.kind in "iuf" and values.notna().all():
                levels = levels[values[levels.index].sort_values().index]
                self.numeric_levels[name] = values[levels.index].to_numpy(float)
            self.levels[name] = levels.tolist()
            codes[name] = pd.Index(levels).get_indexer(pd.Index(labels[name]))
        self.codes = codes.sort_values(list(self.levels))
        self.scenarios: list[str] = self.codes.index.tolist()

    def get_levels(self, scenario: str, factors: Sequence[str] | None = None) -> dict[str, str]:
        """Return the level of each of `factors` (by default, all) in `scenario`."""
        names = self.levels if factors is None else factors
        return {name: self.levels[name][self.codes[name].loc[scenario]] for name in names}

    def format_levels(self, scenario: str, factors: Sequence[str] | None = None) -> list[str]:
        """Return the result of `get_levels` as ``factor = level`` phrases."""
        levels = self.get_levels(scenario, factors).items()
        return [level if name == "Scenario" else f"{name} = {level}" for name, level in levels]

    def encode_combinations(self, factors: Sequence[str]) -> pd.Series[int]:
        """Return each scenario's index among the observed level combinations of `factors`."""
        if not factors:
            return pd.Series(0, index=self.codes.index)
        return self.codes.groupby(list(factors)).ngroup()


class MeasureMatrix:
    """One measure in display units, with a row per scenario and a column per estimator.

    Parameters
    ----------
    results
        Provides the order of the estimators.
    rows
        The summary rows of the measure.
    index
        The scenarios in plotting order, or the parameters if `key` is "parameter".

    Attributes
    ----------
    value, mcse, lower, upper
        The measure, its Monte Carlo SE and the limits of its 95% Monte Carlo interval.
    target
        The value for an unbiased, calibrated estimator, if the measure has one.
    label
        The label of the value axis.
    missing_reasons
        Why a value is missing, or an empty string, in a matrix like `value`.
    """

    def __init__(
        self, results: Results, rows: pd.DataFrame, index: list[str], key: str = "scenario"
    ) -> None:
        self.name: str = rows["measure"].iloc[0]
        measure = get_measure(self.name)
        scale = get_display_scale(measure)
        centre, radius = rows["value"], Z_95 * rows["mcse"]
        if measure.unit == "proportion" and measure.ideal != 0:
            # The Wilson interval stays within [0, 1] and has positive width at both bounds.
            weight = Z_95**2 / rows["n"]
            centre = (centre + weight / 2) / (1 + weight)
            radius = (radius**2 + weight**2 / 4) ** 0.5 / (1 + weight)
        table = rows.assign(lower=centre - radius, upper=centre + radius)
        table = table.set_index([key, "estimator"]).replace([-np.inf, np.inf], np.nan)
        self.estimators = select_estimators(results, rows)
        self.value, self.mcse, self.lower, self.upper = (
            table[column].unstack().reindex(index=index, columns=self.estimators) * scale
            for column in ("value", "mcse", "lower", "upper")
        )
        self.target = measure.ideal and measure.ideal * scale
        self.label = format_heading(self.name)
        self.missing_reasons = pd.DataFrame("", index=index, columns=self.estimators)

    @classmethod
    def from_grid(cls, results: Results, grid: FactorGrid, measure: str, parameter: str) -> Self:
        """Arrange one measure of `parameter` over the scenarios of `grid`."""
        matrix = cls(results, results.get_measure_rows(measure, parameter), grid.scenarios)
        scores = results.get_scores(parameter)
        matrix.label = _format_axis_label(scores, measure, parameter)
        for (scenario, estimator), reason in find_missing_reasons(scores, measure).items():
            if estimator in matrix.estimators:
                matrix.missing_reasons.loc[scenario, estimator] = reason
        return matrix

    def merge_missing_reasons(self, estimators: Sequence[str]) -> list[str]:
        """Return each row's distinct reasons among `estimators`, as one label."""
        rows = self.missing_reasons[list(estimators)].to_numpy().tolist()
        return [", ".join(sorted(set(row) - {""})) for row in rows]

    def get_intervals(self, estimator: str) -> FloatArray:
        """Return an array whose three rows are the values, lower limits and upper limits."""
        return np.array([matrix[estimator] for matrix in (self.value, self.lower, self.upper)])


def _format_axis_label(scores: pd.DataFrame, measure: str, parameter: str) -> str:
    """Return a label such as "Coverage of assoc.value, %"."""
    if measure == "mean":
        return parameter
    label, comma, unit = format_heading(measure).partition(", ")
    if measure == "power":
        names = set(separate_type_i_error(scores)["measure"])
        if TYPE_I_ERROR in names:
            label = "Power or type I error" if "power" in names else "Type I error"
    if parameter != "estimate":
        label += f" {'from' if measure.startswith('hr_') else 'of'} {parameter}"
    return f"{label}{comma}{unit}"


def select_estimators(results: Results, rows: pd.DataFrame) -> list[str]:
    """Return the estimators that occur in `rows`, in the order of the study."""
    return sorted(rows["estimator"].unique(), key=results.estimators.index)
