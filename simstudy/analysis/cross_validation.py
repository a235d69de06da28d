"""`simstudy.cross_validate`: the accuracy of dynamic predictions on a user's cohort."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field
lazy from matplotlib.figure import Figure

from simstudy.analysis.fits import load_cohort, load_estimators, split_options
from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list
from simstudy.core.inference import compute_critical_value
from simstudy.core.options import Options
from simstudy.core.progress import report_progress
from simstudy.core.protocols import Estimator
from simstudy.estimators.cox.landmark import list_patients_at_risk
from simstudy.estimators.cox.measurements import list_responses
from simstudy.estimators.formulas import FormulaOptions
from simstudy.io.tables import TableSource
from simstudy.metrics.prediction import (
    HORIZON_TOLERANCE,
    CaseControlWeights,
    compute_risk_scores,
    estimate_uncensored_probability,
    is_within_horizon,
)
from simstudy.metrics.risk_validation import calibration_table
from simstudy.models.longitudinal import select_measured_visits
from simstudy.prediction.history import truncate_follow_up
from simstudy.prediction.validation.folds import assign_folds, predict_fold
lazy from simstudy.prediction.validation.plots import plot_calibration
lazy from simstudy.rendering.tables import FormattedTable, render_notebook_html

_ESTIMATOR_NAMES = ("joint", "joint_bayes", "landmark")
_MEASURE_RANGES = {
    "auc": (0.0, 1.0),
    "brier": (0.0, 1.0),
    "observed_expected": (0.0, np.inf),
    "calibration_slope": (-np.inf, np.inf),
}
_COMPARED_MEASURES = ["auc", "brier"]
_KEY_COLUMNS = ["now", "horizon", "cause"]
_POOLED_CAUSE = "any"
_EVENTS_PER_GROUP = 8

type _ScoreKey = tuple[float, str, str, str]
"""The horizon, the cause, the measure and the estimator."""


class _Settings(Options):
    now: tuple[Annotated[float, Field(ge=0)], ...] = Field(min_length=1, max_length=50)
    horizons: tuple[Annotated[float, Field(gt=0)], ...] = Field(min_length=1, max_length=50)
    folds: int = Field(ge=2)
    resamples: int = Field(ge=20, le=100_000)
    level: float = Field(gt=0, lt=1)
    seed: int = Field(ge=0)


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """Out-of-fold risks and their accuracy, as `cross_validate` returns them.

    Attributes
    ----------
    scores
        A row for each `now`, `horizon`, `cause`, `measure` and `estimator`, with `estimate`, `se`,
        `lower` and `upper`, and the counts of `patients` at risk and of `events` by the horizon.
    differences
        The same for the AUC and Brier score of each estimator minus those of the first.
    predictions
        Each patient's `fold` and `risk`, with `time` from `now` to the end of follow-up, and
        `event`: 0 if censored, 1 for `cause` and 2 for a competing cause.
    failures
        The error of each estimator that failed in some fold, and so has no scores.
    notes
        Exclusions and assumptions.
    """

    scores: pd.DataFrame
    differences: pd.DataFrame
    predictions: pd.DataFrame
    failures: Mapping[str, FitError]
    notes: tuple[str, ...]

    @cached_property
    def calibration(self) -> pd.DataFrame:
        """`patients`, `predicted` and `observed` risk, in 2 to 10 quantile groups of the risk."""
        keys, tables = [*_KEY_COLUMNS, "estimator"], {}
        for labels, rows in self.predictions.groupby(keys, sort=False):
            time, horizon = rows["time"].to_numpy(), rows["horizon"].iloc[0]
            is_case = (rows["event"] == 1) & is_within_horizon(time, horizon)
            group_count = min(max(int(is_case.sum()) // _EVENTS_PER_GROUP, 2), 10)
            tables[labels] = calibration_table(
                rows["risk"], time, rows["event"], horizon, cause=1, groups=group_count, now=0
            )
        return pd.concat(tables, names=keys).reset_index(keys).reset_index(drop=True)

    def plot(self) -> Figure:
        """Plot observed against predicted risk, for each landmark, horizon and cause."""
        return plot_calibration(self.calibration)

    def format_tables(self) -> dict[str, pd.DataFrame]:
        """Return a table of measures by estimators for each title, as "estimate (limits)"."""
        rows = pd.concat([self.scores, self.differences])
        template = "{0.estimate:.3f} ({0.lower:.3f} to {0.upper:.3f})"
        rows["text"] = [template.format(row) for row in rows.itertuples()]
        tables = {}
        for _, group in rows.groupby(_KEY_COLUMNS, sort=False):
            first = group.iloc[0]
            event = "the event" if first["cause"] == _POOLED_CAUSE else first["cause"]
            title = (
                f"Risk of {event} within {first['horizon']:g} of time {first['now']:g}: "
                f"{first['patients']:,} patients, {first['events']:,} events"
            )
            table = group.pivot(index="estimator", columns="measure", values="text")
            table = table.reindex(index=group["estimator"].unique(), columns=[*_MEASURE_RANGES])
            tables[title] = table.fillna("").rename_axis(columns=None).reset_index()
        return tables

    def __repr__(self) -> str:
        tables = self.format_tables().items()
        blocks = [f"{title}\n{table.to_string(index=False)}" for title, table in tables]
        return "\n\n".join([*blocks, "\n".join(self.notes)])

    def _repr_html_(self) -> str:
        tables = (FormattedTable(x, title, 1) for title, x in self.format_tables().items())
        return render_notebook_html(*tables, *self.notes)


def cross_validate(
    visits: TableSource | Cohort,
    patients: TableSource | None = None,
    *,
    now: float | Sequence[float],
    horizons: float | Sequence[float] = (1.0, 2.0),
    estimators: str | Sequence[str] = ("joint", "landmark"),
    folds: int = 5,
    resamples: int = 200,
    level: float = 0.95,
    seed: int = 0,
    **options: Any,
) -> CrossValidation:
    """Score dynamic predictions of risk by cross-validation, with folds by patient.

    Each fold's patients get risks from a fit to the other folds, and from their own history up to
    `now`. All estimators are scored on the same patients: those at risk at `now`, with a
    measurement of every marker by then. Censoring is handled as in `score_risks`.

    Parameters
    ----------
    visits, patients
        The two tables, one long table, or a `Cohort`.
    now
        The landmark time of prediction, or several.
    horizons
        Times ahead of `now`.
    estimators
        Any of "joint", "joint_bayes" and "landmark". A landmark model is fitted for each `now` and
        horizon.
    folds
        The number of folds. Each outcome is balanced across them.
    resamples, level
        The number of bootstrap samples of the patients and their predictions, which give the SEs,
        and the coverage of the Wald intervals.
    seed
        For the folds and the bootstrap.
    **options
        The formulas, tables and options of `simstudy.fit`, such as `marker`, `hazard` and
        `competing`. Each estimator takes those that it has.

    Returns
    -------
    CrossValidation
        The tables `scores`, `differences`, `calibration` and `predictions`, any `failures`, and
        `plot()`.

    Raises
    ------
    InputError
        If a table or an option cannot be used, or a horizon has no event or is past follow-up.
    FitError
        If every estimator fails in some fold.

    References
    ----------
    Rizopoulos, Molenberghs and Lesaffre (2017). Biometrical Journal 59, 1261-1276.
    doi:10.1002/bimj.201600238.
    """
    times = {"now": np.unique(now).tolist(), "horizons": np.unique(horizons).tolist()}
    settings = _Settings.parse(
        {**times, "folds": folds, "resamples": resamples, "level": level, "seed": seed}
    )
    data_options, estimator_options = split_options(options)
    methods = _load_methods(estimators, estimator_options)
    cohort = load_cohort(list(methods.values()), visits, patients, data_options).remove_truth()
    if settings.folds > len(cohort):
        raise InputError(f"folds={settings.folds} exceeds the {len(cohort):,} patients.")
    is_competing = getattr(next(iter(methods.values())), "competing", False)
    samples = [_LandmarkSample(cohort, time, settings, is_competing) for time in settings.now]
    fold_rng, bootstrap_rng = np.random.default_rng(settings.seed).spawn(2)
    fold_index = assign_folds(cohort, settings.folds, fold_rng)

    failures = {}
    for name, method in methods.items():
        try:
            _predict_out_of_fold(name, method, cohort, fold_index, samples, settings)
        except FitError as error:
            failures[name] = error
    if len(failures) == len(methods):
        raise next(iter(failures.values()))

    scores = pd.concat([x.compute_scores(bootstrap_rng) for x in samples], ignore_index=True)
    is_difference = ~scores["estimator"].isin(methods)
    predictions = [table for x in samples for table in x.tabulate_predictions(fold_index)]
    notes = (
        *cohort.notes,
        *(note for sample in samples for note in sample.notes),
        *(f"{name} failed: {error}" for name, error in failures.items()),
        f"{settings.folds} folds by patient. The {100 * settings.level:g}% intervals are from "
        f"{settings.resamples:,} bootstrap samples of the patients and their predictions.",
    )
    return CrossValidation(
        scores[~is_difference].reset_index(drop=True),
        scores[is_difference].reset_index(drop=True),
        pd.concat(predictions, ignore_index=True),
        failures,
        notes,
    )


def _load_methods(names: str | Sequence[str], options: Mapping[str, Any]) -> dict[str, Estimator]:
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in _ESTIMATOR_NAMES]:
        raise InputError(
            f"`estimators` must predict risks, as {format_list(_ESTIMATOR_NAMES)} do; got "
            f"{format_list(unknown)}."
        )
    if given := sorted(options.keys() & {"landmark", "horizon"}):
        raise InputError(f"`now` and `horizons` set the landmark model. Remove `{given[0]}`.")
    if "cluster" in options:
        raise InputError("The folds and the intervals are by patient. Remove `cluster`.")
    return load_estimators({name: name for name in names}, options)


class _LandmarkSample:
    """The patients who are scored at the landmark `now`, and each estimator's risks for them."""

    def __init__(self, cohort: Cohort, now: float, settings: _Settings, competing: bool) -> None:
        indices = at_risk = list_patients_at_risk(cohort, now)
        history = truncate_follow_up(cohort, now)
        for response in list_responses(FormulaOptions().resolve_model(cohort.model)):
            measured = select_measured_visits(response, history).visit_patient
            indices = np.intersect1d(indices, measured)
        if not len(indices):
            raise InputError(f"No measured patient is followed past now={now:g}. Change `now`.")
        self.now, self._settings = now, settings
        self.patient_index = indices[cohort.ids[indices].astype(str).argsort()]
        self.risks: dict[str, FloatArray] = {}
        """By estimator, an array by patient, horizon and cause."""
        self.notes = []
        if excluded_count := len(at_risk) - len(indices):
            self.notes.append(
                f"{excluded_count:,} patients who are at risk at time {now:g} are not scored, as "
                "they have no measurement of some marker by then."
            )
        self._ids = cohort.ids[self.patient_index]
        self._time = cohort.time[self.patient_index] - now
        status = cohort.status[self.patient_index]
        self._has_event = status > 0
        self.cause_masks = {_POOLED_CAUSE: self._has_event}
        if competing:
            self.cause_masks = {x: status == code for code, x in enumerate(cohort.causes, 1)}
        self._check_horizons()

    def compute_scores(self, rng: np.random.Generator) -> pd.DataFrame:
        """Return each estimator's measures, and their differences from the first one's."""
        patient_count, settings = len(self._time), self._settings
        estimates, resampled = self._score_patients(np.arange(patient_count)), []
        for index in range(settings.resamples):
            report_progress(f"Intervals at time {self.now:g}: sample {index + 1:,}")
            scores = self._score_patients(rng.integers(patient_count, size=patient_count))
            resampled.append(list(scores.values()))
        keys = ["horizon", "cause", "measure", "estimator"]
        table = pd.DataFrame(list(estimates), columns=keys)
        table.insert(0, "now", self.now)
        table["estimate"] = list(estimates.values())
        table["se"] = pd.DataFrame(resampled).std()  # without the samples that have no case
        half_width = compute_critical_value(settings.level) * table["se"]
        ranges = [
            _MEASURE_RANGES[measure] if estimator in self.risks else (-1.0, 1.0)
            for *_, measure, estimator in estimates
        ]
        table["lower"] = np.clip(table["estimate"] - half_width, *np.transpose(ranges))
        table["upper"] = np.clip(table["estimate"] + half_width, *np.transpose(ranges))
        table["patients"] = patient_count
        table["events"] = [self._count_events(horizon, cause) for horizon, cause, *_ in estimates]
        return table

    def tabulate_predictions(self, fold_index: IntArray) -> Iterator[pd.DataFrame]:
        """Yield a table of the patients' risks for each horizon, cause and estimator."""
        for horizon, cause, risks in self._iterate_risks():
            event = np.where(self.cause_masks[cause], 1, 2 * self._has_event)
            for name, risk in risks.items():
                labels = {"now": self.now, "horizon": horizon, "cause": cause, "estimator": name}
                patients = {"id": self._ids, "fold": fold_index[self.patient_index] + 1}
                outcomes = {"risk": risk, "time": self._time, "event": event}
                yield pd.DataFrame(patients | labels | outcomes)

    def _iterate_risks(self) -> Iterator[tuple[float, str, dict[str, FloatArray]]]:
        for horizon_index, horizon in enumerate(self._settings.horizons):
            for cause_index, cause in enumerate(self.cause_masks):
                risks = {name: x[:, horizon_index, cause_index] for name, x in self.risks.items()}
                yield horizon, cause, risks

    def _score_patients(self, rows: IntArray) -> dict[_ScoreKey, float]:
        time, has_event = self._time[rows], self._has_event[rows]
        uncensored = estimate_uncensored_probability(time, has_event)
        results: dict[_ScoreKey, float] = {}
        for horizon, cause, risks in self._iterate_risks():
            is_cause = self.cause_masks[cause][rows]
            weights = CaseControlWeights.from_ipcw(time, has_event, is_cause, horizon, uncensored)
            scores = {name: compute_risk_scores(x[rows], weights) for name, x in risks.items()}
            first, *others = scores
            for measure in _MEASURE_RANGES:
                results |= {(horizon, cause, measure, x): scores[x][measure] for x in scores}
                for name in others if measure in _COMPARED_MEASURES else ():
                    difference = scores[name][measure] - scores[first][measure]
                    results[horizon, cause, measure, f"{name} - {first}"] = difference
        return results

    def _count_events(self, horizon: float, cause: str) -> int:
        return int((self.cause_masks[cause] & is_within_horizon(self._time, horizon)).sum())

    def _check_horizons(self) -> None:
        shortest, longest = min(self._settings.horizons), max(self._settings.horizons)
        if self._time.max() < longest * (1 - HORIZON_TOLERANCE):
            raise InputError(
                f"Follow-up ends {self._time.max():g} after now={self.now:g}, before the horizon "
                f"{longest:g}. Reduce `now` or `horizons`."
            )
        for cause in self.cause_masks:
            if not self._count_events(shortest, cause):
                event = "event" if cause == _POOLED_CAUSE else f"'{cause}'"
                raise InputError(
                    f"No {event} occurs within {shortest:g} of now={self.now:g}, so the AUC is "
                    "undefined. Give longer `horizons`, in the unit of the visits' times."
                )


def _predict_out_of_fold(
    name: str,
    method: Estimator,
    cohort: Cohort,
    fold_index: IntArray,
    samples: Sequence[_LandmarkSample],
    settings: _Settings,
) -> None:
    """Store the estimator's risks in each of `samples`, unless it fails in some fold."""
    horizons, rng = np.array(settings.horizons), np.random.default_rng(settings.seed)
    cause_count = len(samples[0].cause_masks)
    risks = {x.now: np.empty((len(cohort), len(horizons), cause_count)) for x in samples}
    for fold in range(settings.folds):
        report_progress(f"{name}: fold {fold + 1} of {settings.folds}")
        training = cohort.select_patients(np.flatnonzero(fold_index != fold))
        indices = {x.now: x.patient_index[fold_index[x.patient_index] == fold] for x in samples}
        tests = {now: cohort.select_patients(x) for now, x in indices.items() if len(x)}
        try:
            predicted = predict_fold(method, training, tests, horizons, rng)
        except FitError as error:
            raise FitError(error.reason, f"{name}, fold {fold + 1}. {error.detail}") from None
        except InputError as error:
            raise InputError(f"{name}, fitted without fold {fold + 1}: {error}") from None
        for now, values in predicted.items():
            risks[now][indices[now]] = values[..., :cause_count]
    for sample in samples:
        sample.risks[name] = risks[sample.now][sample.patient_index]
