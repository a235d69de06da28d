"""Observed and fitted summaries, in groups of patients."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
lazy from lifelines import KaplanMeierFitter

from simstudy.analysis.diagnostics.bins import assign_bins, compute_bin_means
from simstudy.analysis.diagnostics.event_residuals import EventExpectations
from simstudy.core.arrays import BoolArray, Column, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.inference import Z_95
from simstudy.formula.levels import format_level
from simstudy.models.longitudinal import select_measured_visits
from simstudy.models.processes import RECURRENT, get_event_history
from simstudy.rendering.rounding import format_cell

ALL_PATIENTS = "everyone"
_MAX_GROUP_COUNT = 5
_MIN_AT_RISK = 10
_CURVE_POINT_COUNT = 300


class PatientGroups:
    """The groups that each column in `by` defines. Without a column, all patients are one group."""

    def __init__(self, cohort: Cohort, by: Sequence[str]) -> None:
        for name in by:
            if name in cohort.covariate_paths:
                raise InputError(
                    f"Patients cannot be grouped by '{name}', which varies in time: a later value "
                    "depends on survival. Give `by` a column with its value at entry."
                )
            if name not in cohort.covariates:
                hint = suggest_choice(name, cohort.covariates) if cohort.covariates else ""
                raise InputError(
                    f"Patients cannot be grouped by '{name}'. It must have one value per patient, "
                    f"and be in a formula or in the fit's `keep`. {hint}".strip()
                )
        groups = [(name, *group) for name in by for group in _split_column(cohort.covariates[name])]
        self._cohort = cohort
        self._groups = groups or [("patients", ALL_PATIENTS, np.ones(len(cohort), bool))]

    def compute_marker_curves(self, residuals: pd.DataFrame) -> pd.DataFrame:
        """Average over the visits in bins of time, with limits that are clustered by patient."""
        markers = residuals.groupby("marker", sort=False)
        tables = (
            table for name, rows in markers for table in self._average_marker(str(name), rows)
        )
        return pd.concat(tables, ignore_index=True)

    def _average_marker(self, marker: str, residuals: pd.DataFrame) -> Iterator[pd.DataFrame]:
        cohort = select_measured_visits(marker, self._cohort)
        columns = {x: residuals[x].to_numpy() for x in ("time", "observed", "fitted", "population")}
        imputed = columns["fitted"] + residuals["residual"].to_numpy()
        columns["observed"] = np.where(residuals["censored"], imputed, columns["observed"])
        for by, group, is_member in self._groups:
            rows = np.flatnonzero(is_member[cohort.visit_patient])
            if not len(rows):
                continue
            codes, patient = assign_bins(cohort.visit_time[rows]), cohort.visit_patient[rows]
            means = {name: compute_bin_means(codes, x[rows]) for name, x in columns.items()}
            deviations = columns["observed"][rows] - means["observed"][codes]
            starts = np.flatnonzero(np.diff(codes, prepend=-1) | np.diff(patient, prepend=-1))
            squares = np.bincount(codes[starts], np.add.reduceat(deviations, starts) ** 2)
            visit_counts = np.bincount(codes)
            margin = Z_95 * np.sqrt(squares) / visit_counts
            table = pd.DataFrame({"by": by, "group": group, "visits": visit_counts, **means})
            yield table.assign(
                lower=table.observed - margin, upper=table.observed + margin, marker=marker
            )

    def compute_event_counts(self, expectations: EventExpectations) -> pd.DataFrame:
        """Count the observed and expected events, before and after about the median event time.

        Over all of follow-up the two are equal by construction, for a category in the hazard.
        """
        edges, rows = expectations.edges, []
        for process, counts in expectations.counts.items():
            _, _, patient, time = get_event_history(process, self._cohort)
            split = int(np.abs(edges[1:-1] - np.median(time)).argmin()) + 1
            label, is_early = format_cell(edges[split], 3), time <= edges[split]
            for by, group, is_member in self._groups:
                for period, is_within, period_counts in (
                    (f"to time {label}", is_early, counts[is_member, :split]),
                    (f"after time {label}", ~is_early, counts[is_member, split:]),
                ):
                    observed = np.count_nonzero(is_within & is_member[patient])
                    rows.append((process, by, group, period, observed, period_counts.sum()))
        columns = ["process", "by", "group", "period", "observed", "expected"]
        table = pd.DataFrame(rows, columns=columns)
        return table.assign(ratio=table["observed"] / table["expected"].replace(0, np.nan))

    def compute_event_curves(self, expectations: EventExpectations) -> pd.DataFrame:
        """Estimate all-cause survival by Kaplan-Meier, and from the fitted hazard of the risk set.

        The curves cover the times with enough patients at risk, which under left truncation may
        exclude time 0.
        """
        cohort, edges, tables = self._cohort, expectations.edges, []
        causes = expectations.model.causes
        for by, group, is_member in self._groups:
            start, end = cohort.entry_times[is_member], cohort.time[is_member]
            counts = sum(expectations.counts[cause][is_member].sum(axis=0) for cause in causes)
            exposure = np.diff([(end.clip(max=t) - start.clip(max=t)).sum() for t in edges])
            increments = counts * np.diff(edges) / np.where(exposure > 0, exposure, np.inf)
            time = np.linspace(start.min(), end.max(), _CURVE_POINT_COUNT)
            at_risk = count_at_risk(start, end, np.append(np.nextafter(time[0], np.inf), time[1:]))
            indices = np.flatnonzero(at_risk >= min(_MIN_AT_RISK, at_risk.max() / 2))
            span = slice(indices[0], indices[-1] + 1)
            time, at_risk = time[span], at_risk[span]
            start, end = start.clip(time[0]), end.clip(time[0])
            survival = estimate_survival(start, end, cohort.status[is_member] > 0, time)
            cumulative_hazard = np.interp(time, edges, np.append(0, increments.cumsum()))
            table = pd.DataFrame({"by": by, "group": group, "time": time, "at_risk": at_risk})
            table[["observed", "lower", "upper"]] = survival.T
            tables.append(table.assign(fitted=np.exp(cumulative_hazard[0] - cumulative_hazard)))
        return pd.concat(tables, ignore_index=True)

    def compute_recurrence_curves(self, expectations: EventExpectations) -> pd.DataFrame:
        """Accumulate the observed and expected rates of recurrent events during follow-up.

        The rates are constant between the `edges` of `expectations`, and the limits are clustered
        by patient. A curve covers the intervals with enough patients in follow-up.
        """
        cohort, edges, tables = self._cohort, expectations.edges, []
        _, _, patient, time = get_event_history(RECURRENT, cohort)
        expected = expectations.counts[RECURRENT]
        observed = np.zeros_like(expected)
        np.add.at(observed, (patient, edges.searchsorted(time) - 1), 1)
        # The proportion of each interval for which a patient is in follow-up.
        exposure = np.diff(edges.clip(cohort.entry_times[:, None], cohort.time[:, None]))
        exposure /= np.diff(edges)
        for by, group, is_member in self._groups:
            at_risk = exposure[is_member].sum(axis=0)
            indices = np.flatnonzero(at_risk >= min(_MIN_AT_RISK, at_risk.max() / 2))
            span = slice(indices[0], indices[-1] + 1)
            weights = 1 / np.where(at_risk[span] > 0, at_risk[span], np.inf)
            counts = observed[is_member, span]
            increments = counts.sum(axis=0) * weights
            influence = ((counts - exposure[is_member, span] * increments) * weights).cumsum(axis=1)
            margin = Z_95 * np.append(0, np.linalg.norm(influence, axis=0))
            cumulative = np.append(0, increments.cumsum())
            table = {
                "by": by,
                "group": group,
                "time": edges[span.start : span.stop + 1],
                "observed": cumulative,
                "lower": (cumulative - margin).clip(0),
                "upper": cumulative + margin,
                "fitted": np.append(0, (expected[is_member, span].sum(axis=0) * weights).cumsum()),
            }
            tables.append(pd.DataFrame(table))
        return pd.concat(tables, ignore_index=True)


def _split_column(values: Column) -> Iterator[tuple[str, BoolArray]]:
    """Yield the label and mask of each level or, if there are too many, of each tertile."""
    codes, levels = pd.factorize(values, sort=True)
    if len(levels) > _MAX_GROUP_COUNT and values.dtype.kind in "fiu":
        tertiles = assign_bins(values, 3, 1)
        for mask in tertiles == np.unique(tertiles)[:, None]:
            low, high = values[mask].min(), values[mask].max()
            yield f"{format_cell(low, 3)} to {format_cell(high, 3)}", mask
        return
    selected = np.arange(len(levels))
    if len(levels) > _MAX_GROUP_COUNT:
        selected = np.sort(np.argsort(-np.bincount(codes), kind="stable")[: _MAX_GROUP_COUNT - 1])
    for code in selected.tolist():
        yield format_level(levels[code]), codes == code
    if len(selected) < len(levels):
        yield "all others", ~np.isin(codes, selected)


def count_at_risk(start: FloatArray, end: FloatArray, time: FloatArray) -> IntArray:
    """Count the intervals (start, end] that contain each time."""
    return np.sort(start).searchsorted(time) - np.sort(end).searchsorted(time)


def estimate_survival(
    start: FloatArray, end: FloatArray, has_event: BoolArray, time: FloatArray
) -> FloatArray:
    """Return 3 rows: the Kaplan-Meier estimate and its 95% log-log limits at sorted times."""
    is_at_risk = end > start
    start, end, has_event = start[is_at_risk], end[is_at_risk], has_event[is_at_risk]
    # lifelines refuses a risk set that empties before a later entry. A censored record that spans
    # each such gap is at risk at no event time, so it leaves the estimate unchanged.
    exits, next_entries = np.sort(end)[:-1], np.sort(start)[1:]
    is_gap = exits < next_entries
    with np.errstate():  # undoes lifelines' call of np.seterr
        fitter = KaplanMeierFitter().fit(
            np.append(end, next_entries[is_gap]),
            np.append(has_event, np.zeros(is_gap.sum(), dtype=bool)),
            entry=np.append(start, exits[is_gap]),
            timeline=time,
        )
    return np.vstack([fitter.survival_function_.fillna(1.0).T, fitter.confidence_interval_.T])
