"""The answer of a study in a few sentences, which open its report and end its run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from simstudy.core.errors import format_list
from simstudy.rendering.tables import FormattedTable
from simstudy.report import tables
from simstudy.report.findings import (
    MIN_REPLICATES,
    find_miscalibrated_rows,
    find_significant_rows,
    format_scenario_count,
    select_measure,
)
from simstudy.report.overview import build_means_table, build_range_table, format_measure_range
from simstudy.report.results import Results

MAX_DETAILED_PARAMETERS = 4
_MIN_FAILURE_RATE = 0.01
"""Rarer failures are in the tables only."""
_MAX_CONDITION_LENGTH = 90


@dataclass(frozen=True)
class _Assessment:
    """The tests of one estimator's bias and coverage. Each table is indexed by scenario."""

    scores: pd.DataFrame
    tested: pd.DataFrame
    biased: pd.DataFrame
    undercovered: pd.DataFrame
    overcovered: pd.DataFrame

    @property
    def is_valid(self) -> bool:
        return self.biased.empty and self.undercovered.empty

    @property
    def has_intervals(self) -> bool:
        return bool((select_measure(self.scores, "coverage")["n"] >= MIN_REPLICATES).any())


def list_headline_sentences(results: Results) -> list[str]:
    """Describe the first primary parameter in full, and each of the next in a sentence or two."""
    sentences: list[str] = []
    untested = []
    for parameter in results.primary_parameters[:MAX_DETAILED_PARAMETERS]:
        scores = results.get_scores(parameter)
        if select_measure(scores, "bias")["n"].max() < MIN_REPLICATES:
            untested.append(parameter)
        else:
            sentences += _describe_parameter(results, parameter, is_detailed=not sentences)
    if untested:
        sentences.append(
            f"The bias and coverage of {tables.join_words(untested)} are not tested, which needs "
            f"at least {MIN_REPLICATES} replicates."
        )
    return [*sentences, *_describe_failures(results)]


def list_headline_tables(results: Results) -> Iterator[FormattedTable]:
    """Yield alternative tables of the headline comparison, from the longest to the shortest."""
    if not results.primary_parameters:
        return
    parameter = results.resolve_parameter()
    if parameter in (unscored := tables.find_unscored_parameters(results)):
        yield build_means_table(results, unscored)
        yield build_range_table(results, *unscored, measures=["mean"])
        return
    omitted = {"relative_bias" if tables.has_null_truth(results, parameter) else "bias"}
    if "bias" in results.get_measure_names(parameter):
        omitted |= {"empirical_se", "model_se"}
    measures = [name for name in tables.select_measures(results, parameter) if name not in omitted]
    yield tables.performance_table(results, parameter, measures)
    yield build_range_table(results, parameter, measures=measures)


def _conjugate(names: Sequence[str], singular: str, plural: str) -> str:
    return f"{tables.join_words(names)} {singular if len(names) == 1 else plural}"


def _describe_parameter(results: Results, parameter: str, is_detailed: bool) -> Iterator[str]:
    all_scores = results.get_scores(parameter).set_index("scenario")
    scores_by_estimator = {
        name: scores
        for name in results.estimators
        if len(select_measure(scores := all_scores[all_scores["estimator"] == name], "mean"))
    }
    assessments = {
        name: assessment
        for name, scores in scores_by_estimator.items()
        if len((assessment := _assess_estimator(scores)).tested)
    }
    prefix = "" if parameter == "estimate" else f"For {parameter}, "
    if not assessments:
        yield from _describe_means(results, parameter, scores_by_estimator)
        return
    verdict = _describe_valid_estimators(assessments, len(results.factors))
    if not is_detailed:
        invalid = [name for name, assessment in assessments.items() if not assessment.is_valid]
        if invalid and len(invalid) < len(assessments):
            verdict += f"; {_conjugate(invalid, 'is', 'are')} not"
        yield f"{prefix}{verdict}."
        return
    yield f"{prefix}{verdict}."
    labels = tables.build_scenario_labels(results)
    for name, assessment in assessments.items():
        if clauses := list(_list_defects(assessment, labels)):
            yield f"{name} {', and '.join(clauses)}."
    if untested := [name for name in scores_by_estimator if name not in assessments]:
        reason = f"no true value, or fewer than {MIN_REPLICATES} estimates"
        yield f"{_conjugate(untested, 'is', 'are')} not tested: {reason}."
    if comparison := _compare_with_reference(results, scores_by_estimator, "rmse_difference"):
        yield f"Compared with {results.scoring.reference}, the RMSE is {comparison}."
    if tables.has_low_power(results, parameter):
        yield from _describe_rejection_rates(scores_by_estimator)


def _assess_estimator(scores: pd.DataFrame) -> _Assessment:
    tested, biased = find_significant_rows(select_measure(scores, "bias"))
    _, undercovered, overcovered = find_miscalibrated_rows(select_measure(scores, "coverage"))
    return _Assessment(scores, tested, biased, undercovered, overcovered)


def _describe_valid_estimators(assessments: Mapping[str, _Assessment], scenario_count: int) -> str:
    valid = {name: assessment for name, assessment in assessments.items() if assessment.is_valid}
    scope = format_scenario_count(scenario_count, scenario_count)
    if any(len(x.tested) < scenario_count for x in (valid or assessments).values()):
        scope = " in every scenario that can be tested"
    if not valid:
        return f"no estimator is unbiased with at least 95% coverage{scope}"
    covering = [name for name, assessment in valid.items() if assessment.has_intervals]
    others = [name for name in valid if name not in covering]
    claims = {"unbiased with at least 95% coverage": covering, "unbiased (no intervals)": others}
    clauses = [
        f"{_conjugate(names, 'is', 'are')} {claim}" for claim, names in claims.items() if names
    ]
    return f"{', and '.join(clauses)}{scope}, within Monte Carlo error"


def _list_defects(assessment: _Assessment, labels: pd.DataFrame) -> Iterator[str]:
    """Yield a predicate for each of bias, undercoverage and overcoverage that is significant."""
    if len(biased := assessment.biased):
        relative = select_measure(assessment.scores, "relative_bias").reindex(biased.index)
        is_relative = relative["value"].notna().all()
        sizes = (relative if is_relative else biased)["value"].abs()
        worst = str(sizes.idxmax())
        size = f"{sizes[worst]:.1%} of the truth"
        if not is_relative:
            size = format_measure_range(biased.loc[[worst]], "bias")
        location = _describe_location(labels, sizes, len(assessment.tested))
        yield f"is biased by {'up to ' * (len(biased) > 1)}{size}{location}"
    for verb, rows in (
        ("undercovers", assessment.undercovered),
        ("overcovers", assessment.overcovered),
    ):
        if len(rows):
            location = _describe_location(
                labels, (rows["value"] - 0.95).abs(), len(assessment.tested)
            )
            location = " there" if location and rows.index.equals(biased.index) else location
            yield f"{verb}{location} ({format_measure_range(rows, 'coverage', '%')})"


def _describe_location(labels: pd.DataFrame, sizes: pd.Series[float], total: int) -> str:
    """Name the scenarios that index `sizes`, or else count them and name that of the largest."""
    count = format_scenario_count(len(sizes), total)
    if len(sizes) == len(labels):
        return count
    condition = tables.describe_condition(labels, sizes.index)
    if condition and len(condition) <= _MAX_CONDITION_LENGTH:
        return f" where {condition}"
    return f"{count}, most where {tables.describe_condition(labels, [str(sizes.idxmax())])}"


def _compare_with_reference(
    results: Results, scores_by_estimator: Mapping[str, pd.DataFrame], measure: str
) -> str:
    """Return a predicate that groups the estimators by the result of their paired tests."""
    names_by_outcome: dict[str, list[str]] = defaultdict(list)
    for name, scores in scores_by_estimator.items():
        tested, significant = find_significant_rows(select_measure(scores, measure))
        counts = {"higher": sum(significant["value"] > 0), "lower": sum(significant["value"] < 0)}
        outcome = " and ".join(
            direction + format_scenario_count(count, len(tested))
            for direction, count in counts.items()
            if count
        )
        if len(tested):
            names_by_outcome[outcome or "within Monte Carlo error"].append(name)
    clauses = [
        f"{outcome} for {tables.join_words(names)}" for outcome, names in names_by_outcome.items()
    ]
    return "; ".join(clauses)


def _list_ranges(
    scores_by_estimator: Mapping[str, pd.DataFrame], measure: str, unit: str = ""
) -> str:
    return ", ".join(
        f"{format_measure_range(rows, measure, unit)} for {name}"
        for name, scores in scores_by_estimator.items()
        if len(rows := select_measure(scores, measure))
    )


def _describe_means(
    results: Results, parameter: str, scores_by_estimator: Mapping[str, pd.DataFrame]
) -> Iterator[str]:
    """Describe a parameter that has no truth, such as a prediction score."""
    if means := _list_ranges(scores_by_estimator, "mean"):
        text = f"The mean of {parameter} is {means}."
        if comparison := _compare_with_reference(results, scores_by_estimator, "mean_difference"):
            text += f" Compared with {results.scoring.reference}, it is {comparison}."
        yield text


def _describe_rejection_rates(scores_by_estimator: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    separated = {
        name: tables.separate_type_i_error(scores.reset_index())
        for name, scores in scores_by_estimator.items()
    }
    for label, measure in (("Power", "power"), ("Type I error", tables.TYPE_I_ERROR)):
        if ranges := _list_ranges(separated, measure, "%"):
            yield f"{label} is {ranges}."


def _describe_failures(results: Results) -> Iterator[str]:
    totals = results.fits.groupby("estimator", sort=False)[["fits", "failed", "incomplete"]].sum()
    rates = (totals["failed"] + totals["incomplete"]) / totals["fits"]
    if len(rates := rates[rates >= _MIN_FAILURE_RATE]):
        texts = (f"{rate:.0%} for {name}" for name, rate in rates.items())
        yield f"Failed fits, which are not scored, are {format_list(texts, 12)}."
