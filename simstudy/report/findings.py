"""Sentences that summarise each estimator's performance, with tests against Monte Carlo error.

In this module, `scores` is the summary of one estimator and parameter, indexed by scenario.
"""

from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import pandas as pd
from scipy.special import bdtr

from simstudy.core.errors import format_list
from simstudy.report.overview import format_measure_range
from simstudy.report.results import Results
from simstudy.report.tables import SATURATED_POWER, build_scenario_labels

MIN_REPLICATES = 30
"""With fewer replicates, a Monte Carlo SE is too imprecise for a test."""


class ReportFinding(NamedTuple):
    """A paragraph about `subject`, which is an estimator or a heading such as "Lowest RMSE"."""

    subject: str
    text: str


def compute_critical_value(scenario_count: int) -> float:
    """Return the two-sided Bonferroni critical z value at the 5% level, but at least 3."""
    return max(3.0, NormalDist().inv_cdf(1 - 0.025 / max(scenario_count, 1)))


def list_findings(results: Results, parameter: str) -> list[ReportFinding]:
    """Return a finding per estimator, followed by the ranking by RMSE."""
    all_scores, labels = results.get_scores(parameter), build_scenario_labels(results)
    findings = []
    for estimator in results.estimators:
        scores = all_scores[all_scores["estimator"] == estimator].set_index("scenario")
        if len(scores):
            sentences = (
                _describe_bias(scores, labels) or _describe_mean(scores, results.scoring.reference),
                _describe_coverage(scores),
                _describe_power(scores),
                _describe_failures(scores),
                _describe_outliers(scores),
            )
            findings.append(ReportFinding(estimator, " ".join(filter(None, sentences))))
    return findings + _rank_by_rmse(all_scores)


def select_measure(scores: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Return the rows of one measure."""
    return scores[scores["measure"] == measure]


def format_scenario_count(count: int, total: int) -> str:
    """Return a phrase such as " in 2 of 4 scenarios", which is empty for a single scenario."""
    quantity = "all" if count == total else f"{count:,} of"
    return f" in {quantity} {total:,} scenarios" if total != 1 else ""


def _format_verdict(counts: Mapping[str, int], total: int, default: str) -> str:
    """Return the end of a sentence, from the `counts` of each outcome in `total` tests."""
    clauses = [
        name + format_scenario_count(count, total) for name, count in counts.items() if count
    ]
    return f", {' and '.join(clauses) or default}." if total else "."


def find_significant_rows(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows with enough replicates for a z test, and those that are significant."""
    tested = rows[rows["n"] >= MIN_REPLICATES]
    is_significant = tested["value"].abs() > compute_critical_value(len(tested)) * tested["mcse"]
    return tested, tested[is_significant]


def _describe_mean(scores: pd.DataFrame, reference: str) -> str:
    if (means := select_measure(scores, "mean")).empty:
        return ""
    tested, significant = find_significant_rows(select_measure(scores, "mean_difference"))
    above_count = int((significant["value"] > 0).sum())
    counts = {
        f"above {reference}": above_count,
        f"below {reference}": len(significant) - above_count,
    }
    verdict = _format_verdict(counts, len(tested), f"within Monte Carlo error of {reference}")
    return f"Mean {format_measure_range(means, 'mean')}{verdict}"


def _describe_common_levels(subset: pd.DataFrame, labels: pd.DataFrame) -> str:
    """Name the levels of the factors that are constant in `subset` and vary in `labels`."""
    names = [name for name in labels if subset[name].nunique() == 1 < labels[name].nunique()]
    levels = ", ".join(f"{name} = {subset[name].iloc[0]}" for name in names)
    return f" ({'all with ' if len(subset) > 1 else ''}{levels})" if names else ""


def _describe_bias(scores: pd.DataFrame, labels: pd.DataFrame) -> str:
    if (bias := select_measure(scores, "bias")).empty:
        return ""
    tested, biased = find_significant_rows(bias)
    reported = biased if len(biased) else tested if len(tested) else bias
    relative = select_measure(scores, "relative_bias").reindex(reported.index).dropna()
    absolute, direction = reported.drop(relative.index), ""
    if len(biased) and absolute.empty and relative["value"].between(-1, 0).all():
        direction, relative = " towards 0", relative.assign(value=-relative["value"])
    elif len(biased) and absolute.empty and (relative["value"] > 0).all():
        direction = " away from 0"
    sizes = {
        f"{format_measure_range(relative, 'relative_bias', '%')} of the truth": len(relative),
        f"{format_measure_range(absolute, 'bias')} where the truth is 0": len(absolute),
    }
    size = ", and ".join(text for text, row_count in sizes.items() if row_count)
    if tested.empty:
        return f"Too few replicates to judge a bias of {size}."
    if biased.empty:
        scope = f" in {len(tested):,} scenario{'s' * (len(tested) > 1)}" if len(bias) > 1 else ""
        return f"No bias beyond Monte Carlo error{scope}: {size}."
    levels = _describe_common_levels(labels.loc[biased.index], labels.loc[tested.index])
    return f"Biased{direction}{format_scenario_count(len(biased), len(tested))}{levels}, by {size}."


def find_miscalibrated_rows(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the coverage rows that are tested, and those significantly below and above 95%.

    The test is an exact binomial test.
    """
    tested = rows[rows["n"] >= MIN_REPLICATES]
    n = tested["n"].to_numpy()
    covered_count = (tested["value"].to_numpy() * n).round()
    tail_probability = NormalDist().cdf(-compute_critical_value(len(tested)))
    is_low = bdtr(covered_count, n, 0.95) < tail_probability
    is_high = bdtr(n - covered_count, n, 0.05) < tail_probability
    return tested, tested[is_low], tested[is_high]


def _describe_coverage(scores: pd.DataFrame) -> str:
    if (rows := select_measure(scores, "coverage")).empty:
        return ""
    tested, low, high = find_miscalibrated_rows(rows)
    counts = {"too low": len(low), "too high": len(high)}
    verdict = _format_verdict(counts, len(tested), "consistent with 95%")
    return f"Coverage {format_measure_range(rows, 'coverage', '%')}{verdict}"


def _describe_power(scores: pd.DataFrame) -> str:
    rows, text = select_measure(scores, "power"), ""
    is_null = select_measure(scores, "truth")["value"].reindex(rows.index) == 0
    if is_null.any():
        text = f"Type I error {format_measure_range(rows[is_null], 'power', '%')}."
    if (rows.loc[~is_null, "value"] < SATURATED_POWER).any():
        text += f" Power {format_measure_range(rows[~is_null], 'power', '%')}."
    return text.lstrip()


def _describe_failures(scores: pd.DataFrame) -> str:
    failure_count, fit_count = select_measure(scores, "failures")[["value", "n"]].sum()
    return f"{failure_count:,.0f} of {fit_count:,.0f} fits failed." if failure_count else ""


def _describe_outliers(scores: pd.DataFrame) -> str:
    if not (count := int(select_measure(scores, "outliers")["value"].sum())):
        return ""
    text = f"These figures include {count:,} outlier{'s' * (count > 1)}"
    # Outliers inflate the Monte Carlo SE of the mean, but not that of the median.
    if len(median_bias := select_measure(scores, "median_bias")):
        text += f"; the median bias is {format_measure_range(median_bias, 'median_bias')}"
        tested, biased = find_significant_rows(median_bias)
        if len(biased):
            text += f", beyond Monte Carlo error{format_scenario_count(len(biased), len(tested))}"
    return f"{text}."


def _rank_by_rmse(all_scores: pd.DataFrame) -> list[ReportFinding]:
    """The oracle is not a comparator, since it needs the true marker values."""
    rows = select_measure(all_scores, "rmse")
    is_oracle = rows["estimator"] == "oracle"
    comparators = rows[~is_oracle & (rows["n"] >= MIN_REPLICATES)]
    comparators = comparators[comparators.duplicated("scenario", keep=False)]
    if comparators.empty:
        return []
    is_lowest = comparators["value"] == comparators.groupby("scenario")["value"].transform("min")
    counts = comparators.loc[is_lowest, "estimator"].value_counts()
    total = comparators["scenario"].nunique()
    text = format_list(f"{name}{format_scenario_count(n, total)}" for name, n in counts.items())
    text += ", excluding oracle." if is_oracle.any() else "."
    note = "The paired differences show whether a difference is beyond Monte Carlo error."
    return [ReportFinding("Lowest RMSE", f"{text} {note}")]
