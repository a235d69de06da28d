"""Tests of whether an estimator exceeds its tolerances by more than Monte Carlo error.

Each gate has two limits. An estimator that is exactly on its tolerance crosses a limit with
probability SIGNIFICANCE_LEVEL / (2 x gates), which is a Bonferroni correction.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import bdtr, stdtrit

from simstudy.benchmark.suite import GateTolerances, Suite

SIGNIFICANCE_LEVEL = 0.05
GATE_MEASURES = ("truth", "power", "bias", "model_se", "se_error_percent", "coverage", "failures")
_MAX_LOG_MARGIN = 50
"""Prevents overflow with very few replicates."""

type _CellMeasures = dict[str, tuple[float, float, int]]
"""The value, Monte Carlo SE and sample size of each measure."""


@dataclass(frozen=True)
class Gate:
    """The test of one measure in one case. All its numbers are proportions.

    Attributes
    ----------
    check
        "bias", "SE" (model SE over empirical SE, minus 1), "coverage" or "failures".
    case, parameter
        The suite's case, and the parameter, which is empty for "failures".
    value, mcse
        The measure and its Monte Carlo SE.
    tolerance, lowest, highest
        The gate passes from `lowest` to `highest`: `tolerance`, widened for Monte Carlo error.
    """

    check: str
    case: str
    parameter: str
    value: float
    mcse: float
    tolerance: float
    lowest: float
    highest: float

    @property
    def passed(self) -> bool:
        return self.lowest <= self.value <= self.highest


@dataclass(frozen=True)
class BiasScales:
    """The denominators of relative bias, from the `truths` by case and parameter."""

    truths: Mapping[tuple[str, str], float] = frozendict()

    @classmethod
    def from_summary(cls, summary: pd.DataFrame) -> BiasScales:
        rows = summary.loc[summary["measure"] == "truth", ["case", "parameter", "value"]]
        return cls({(case, name): value for case, name, value in rows.itertuples(index=False)})

    def get_scale(self, case: str, parameter: str) -> float:
        """Return the truth or, if it is 0, the largest in any case; NaN if all are 0."""
        truths = [value for (_, name), value in self.truths.items() if name == parameter]
        return self.truths.get((case, parameter)) or max(truths, key=abs, default=0) or math.nan


def evaluate_gates(summary: pd.DataFrame, suite: Suite) -> list[Gate]:
    """Return every gate, from one estimator's rows of a summary whose scenarios are `case`."""
    cells: defaultdict[tuple[str, str], _CellMeasures] = defaultdict(dict)
    columns = summary[["case", "parameter", "measure", "value", "mcse", "n"]]
    for case, parameter, measure, value, mcse, n in columns.itertuples(index=False):
        cells[case, parameter][measure] = value, mcse, n
    parameters = [
        p for p in suite.parameters if any("bias" in cells[key] for key in cells if key[1] == p)
    ]
    alpha = SIGNIFICANCE_LEVEL / (2 * len(suite.tolerances) * (3 * len(parameters) + 1))
    fit_counts = summary[summary["measure"] == "failures"].groupby("case")["n"].max().to_dict()
    scales = BiasScales.from_summary(summary)
    gates: list[Gate] = []
    for case, tolerances in suite.tolerances.items():
        for name in parameters:
            scale = scales.get_scale(case, name)
            gates += _evaluate_accuracy_gates(
                case, name, cells[case, name], scale, tolerances, alpha
            )
        # A fit without an interval counts as failed; otherwise omitting misses would pay.
        interval_counts = [cells[case, name].get("power", (0, 0, 0))[2] for name in parameters]
        rate = round(1 - min(interval_counts, default=0) / fit_counts[case], 12)
        limit = _compute_binomial_quantile(1 - alpha, fit_counts[case], tolerances.failures)
        mcse = math.sqrt(rate * (1 - rate) / fit_counts[case])
        gates.append(Gate("failures", case, "", rate, mcse, tolerances.failures, 0, limit))
    return gates


def _evaluate_accuracy_gates(
    case: str,
    parameter: str,
    cell: _CellMeasures,
    scale: float,
    tolerances: GateTolerances,
    alpha: float,
) -> Iterator[Gate]:
    if "bias" not in cell or cell["bias"][2] < 2:
        return
    bias, mcse, n = cell["bias"]
    critical_value = float(stdtrit(n - 1, 1 - alpha))
    if not math.isnan(scale):
        bias, mcse = bias / scale, mcse / abs(scale)
        limit = tolerances.bias + critical_value * mcse
        yield Gate("bias", case, parameter, bias, mcse, tolerances.bias, -limit, limit)

    if "coverage" not in cell:  # no fit has an SE or interval, which the failures gate reports
        return

    # Constant estimates have an infinite ratio, which the summary omits.
    ratio, mcse = 1 + cell.get("se_error_percent", (math.inf,))[0] / 100, 0.0
    if math.isfinite(ratio):
        # The Monte Carlo SE for normal estimates, so that outliers cannot widen the limits.
        model_se, model_mcse, _ = cell["model_se"]
        mcse = ratio * math.sqrt(np.nan_to_num(model_mcse / model_se) ** 2 + 1 / (2 * (n - 1)))
    margin = math.exp(min(critical_value * mcse / ratio, _MAX_LOG_MARGIN)) if ratio else 1.0
    limits = (1 - tolerances.se) / margin - 1, (1 + tolerances.se) * margin - 1
    yield Gate("SE", case, parameter, ratio - 1, float(mcse), tolerances.se, *limits)

    coverage, mcse, n = cell["coverage"]
    lowest = _compute_binomial_quantile(alpha, n, 0.95 - tolerances.coverage)
    highest = _compute_binomial_quantile(1 - alpha, n, 0.95 + tolerances.coverage)
    coverage = round(coverage, 12)
    yield Gate("coverage", case, parameter, coverage, mcse, tolerances.coverage, lowest, highest)


def _compute_binomial_quantile(level: float, n: int, probability: float) -> float:
    """Return the exact quantile of a proportion, rounded like the values it is compared with."""
    return round(int(np.searchsorted(bdtr(np.arange(n + 1), n, probability), level)) / n, 12)
