"""Dynamic predictions of risk and marker from a joint fit, as tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from simstudy.core import limits
from simstudy.core.arrays import BoolArray, Column, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.io.cohorts.layout import FIRST_VISIT, format_option
from simstudy.io.tables import TableSource
from simstudy.likelihood.mixed import estimate_random_effects
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import MixedModel
from simstudy.prediction.forecasts import (
    compute_expected_counts,
    compute_recurrence_probabilities,
    compute_risks,
)
from simstudy.prediction.future import FUTURE_OPTION, ROUNDING_FACTOR
from simstudy.prediction.history import (
    Now,
    build_histories,
    find_patient_index,
    get_prediction_times,
)
from simstudy.prediction.input_checks import InputChecker
from simstudy.prediction.marker_forecasts import forecast_markers
from simstudy.prediction.reading import read_new_patients
from simstudy.prediction.sampling import ParameterDraws
from simstudy.prediction.saved import get_joint_fit, get_training_summary
from simstudy.prediction.training import TrainingSummary, has_recurrent_events
lazy from simstudy.prediction.landmark_table import tabulate_landmark_risks

DEFAULT_HORIZONS = (1.0, 2.0, 3.0)
DEFAULT_DRAW_COUNT = 512
ALL_PATIENTS = object()
_MIN_DRAWS, _MAX_DRAWS, _MAX_HORIZONS = 40, 20_000, 200
_RECURRENT_COLUMNS = (
    "expected_count",
    "count_lower",
    "count_upper",
    "probability",
    "probability_lower",
    "probability_upper",
)
_ATYPICAL_DISTANCE = 4.5  # Mahalanobis; about 1 in 25,000 patients with two random effects


def predict_risk(
    fit: Fit | str | Path,
    visits: TableSource | Cohort,
    patients: TableSource | None = None,
    *,
    horizons: float | Sequence[float] = DEFAULT_HORIZONS,
    now: Now = None,
    future_covariates: TableSource | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    level: float = 0.95,
    seed: int = 0,
    **layout: Any,
) -> pd.DataFrame:
    """Predict each patient's risk of the event within each horizon, given no event until `now`.

    Parameters
    ----------
    fit
        A joint fit, or the path of a saved one. A `landmark` fit predicts at its own landmarks,
        with no intervals.
    visits, patients
        The patients' tables, or a `Cohort`. Outcomes are optional.
    horizons
        Times ahead of `now`.
    now
        A time or a column of times; by default each patient's last visit or recurrent event. Later
        ones are not used, and patients who had an event by then have no rows.
    future_covariates
        A table of the values that covariates take after `now`: `id`, `time` on the fit's scale,
        and time-varying covariates or a change time such as `start` in ``I(time > start)``. Without
        `id` it applies to every patient. By default, covariates keep their value at `now`.
    draws, level, seed
        The number of Monte Carlo draws of the parameters and random effects, and the coverage and
        seed of the intervals that they give. The risk itself is computed by quadrature.
    **layout
        Column options as in `simstudy.fit`, which override those that the fit was read with.
        `time_varying` is the table of the time-varying covariates' history, and
        `recurrent_events` that of the recurrent events so far, or "none".
        `allow_extreme` names columns that may lie far outside the fitted data, or "horizons".

    Returns
    -------
    pandas.DataFrame
        A row for each patient, horizon and cause, with `risk`, `lower` and `upper`.

    Raises
    ------
    InputError
        If the tables have defects, or values far outside the fitted data. All are listed.
    """
    layout["future_covariates"] = future_covariates
    if isinstance(fit, Fit) and fit.estimator == "landmark":
        return tabulate_landmark_risks(
            fit, visits, patients, validate_horizons(horizons), now, layout
        )
    fit = get_joint_fit(fit)
    cohort = read_histories(fit, visits, patients, horizons, now, layout)
    request = PredictionRequest.build(fit.model, cohort, horizons, now, draws, seed)
    return request.predict_risk(level)


def predict_marker(
    fit: Fit | str | Path,
    visits: TableSource | Cohort,
    patients: TableSource | None = None,
    *,
    horizons: float | Sequence[float] = DEFAULT_HORIZONS,
    now: Now = None,
    future_covariates: TableSource | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    level: float = 0.95,
    seed: int = 0,
    **layout: Any,
) -> pd.DataFrame:
    """Predict each patient's markers at each horizon.

    Parameters
    ----------
    fit, visits, patients, horizons, now, future_covariates, level, seed, **layout
        As in `predict_risk`.
    draws
        The number of parameter draws, whose variance widens the intervals. With 0, the
        parameters are treated as known.

    Returns
    -------
    pandas.DataFrame
        A row for each patient and horizon and, if there are several, each `marker`. `lower` and
        `upper` bound a measurement; `latent_lower` and `latent_upper` exclude its error.
        For a binary or count marker, `mean` and the latent limits are a probability or an
        expected count, at an offset of 0.

    Raises
    ------
    InputError
        As in `predict_risk`.
    """
    fit = get_joint_fit(fit)
    layout["future_covariates"] = future_covariates
    cohort = read_histories(fit, visits, patients, horizons, now, layout)
    request = PredictionRequest.build(fit.model, cohort, horizons, now, draws, seed)
    return request.predict_marker(level)


def predict_recurrent_events(
    fit: Fit | str | Path,
    visits: TableSource | Cohort,
    patients: TableSource | None = None,
    *,
    recurrent_events: TableSource | None = None,
    horizons: float | Sequence[float] = DEFAULT_HORIZONS,
    episode_duration: float | None = None,
    now: Now = None,
    future_covariates: TableSource | None = None,
    draws: int = DEFAULT_DRAW_COUNT,
    level: float = 0.95,
    seed: int = 0,
    **layout: Any,
) -> pd.DataFrame:
    """Predict each patient's recurrent events within each horizon, allowing for terminal events.

    Parameters
    ----------
    fit, visits, patients, horizons, now, future_covariates, draws, level, seed, **layout
        As in `predict_risk`.
    recurrent_events
        The events since entry: `id`, `time` and an optional `end`; or "none". A `Cohort` has its
        own.
    episode_duration
        The time for which each future event suspends the risk of another. By default, the mean in
        the fitted data.

    Returns
    -------
    pandas.DataFrame
        A row for each patient and horizon, with the `expected_count` of events and the
        `probability` of at least one. `count_lower`, `count_upper`, `probability_lower` and
        `probability_upper` bound the patient's own values of those two.

    Raises
    ------
    InputError
        If the fit does not model recurrent events, and as in `predict_risk`.
    """
    fit = get_joint_fit(fit)
    if not has_recurrent_events(fit.model):
        raise InputError("`fit` has no recurrent events. Fit a model with `recurrent_events`.")
    layout |= {"future_covariates": future_covariates, "recurrent_events": recurrent_events}
    cohort = read_histories(fit, visits, patients, horizons, now, layout)
    request = PredictionRequest.build(fit.model, cohort, horizons, now, draws, seed)
    duration = resolve_episode_duration(fit, request.cohort, episode_duration)
    return request.predict_recurrent_events(level, duration)


def resolve_episode_duration(fit: Fit[JointModel], history: Cohort, given: float | None) -> float:
    """Return `given`, or else the fitted mean, or else 0 if no episode in `history` has an end."""
    duration = get_training_summary(fit).episode_duration if given is None else given
    if duration is None:
        if history.recurrences and (history.recurrences.end > history.recurrences.time).any():
            raise InputError(
                "The fit does not record how long an episode lasts. Omit the episodes' ends. Or "
                f"give their mean duration as {format_option('episode_duration')}."
            )
        return 0.0
    if not (isinstance(duration, Real) and 0 <= float(duration) < math.inf):
        raise InputError(f"episode_duration must be finite and not negative; got {duration!r}.")
    return float(duration)


def read_histories(
    fit: Fit[JointModel],
    visits: TableSource | Cohort,
    patients: TableSource | None,
    horizons: float | Sequence[float],
    now: Now,
    layout: Mapping[str, Any],
    patient: object = ALL_PATIENTS,
) -> Cohort:
    """Read all patients, or the one with the id `patient`, and check the prediction's inputs."""
    max_horizon = validate_horizons(horizons).max()

    def select_patients(cohort: Cohort) -> Cohort:
        if patient is ALL_PATIENTS:
            return cohort
        return cohort.select_patients(np.array([find_patient_index(cohort, patient)]))

    def check_inputs(cohort: Cohort, checker: InputChecker) -> None:
        cohort = select_patients(cohort)
        checker.check_time_unit(cohort)
        if needs_entry_times(fit.model, checker.training) and cohort.entry is None:
            checker.defects.add(
                "The fit counts recurrent events, dropout or visits from each patient's entry on. "
                f"Name the column of entry times as {format_option('entry')}, or give "
                f"entry='{FIRST_VISIT}'."
            )
        history = build_histories(fit.model, cohort, now)
        checker.check_history(history)
        checker.check_prediction_times(history, history.time + max_horizon, "now and horizons")

    keep = [now] if isinstance(now, str) else []
    cohort = select_patients(read_new_patients(fit, visits, patients, layout, check_inputs, keep))
    return replace(cohort, notes=(*cohort.notes, *_describe_later_changes(cohort, now)))


def _describe_later_changes(cohort: Cohort, now: Now) -> Iterator[str]:
    for name, path in cohort.covariate_paths.items():
        patient_index, time = path.list_changes()
        landmarks = get_prediction_times(cohort, now)[patient_index]
        if count := np.count_nonzero(time > landmarks * ROUNDING_FACTOR):
            yield (
                f"Recorded changes of '{name}' after `now`, not used: {count:,}. A prediction "
                f"follows only those in {FUTURE_OPTION}."
            )


def needs_entry_times(model: JointModel, training: TrainingSummary) -> bool:
    """Return whether the model has delayed entry and a process that starts at entry."""
    has_delayed_entry = model.first_entry > 0 or training.has_delayed_entry
    return has_delayed_entry and model.processes != model.causes


@dataclass(frozen=True)
class PredictionRequest:
    """Validated arguments, with each patient's history truncated at their landmark time."""

    model: JointModel
    cohort: Cohort
    horizons: FloatArray
    draws: ParameterDraws

    @classmethod
    def build(
        cls,
        model: JointModel,
        cohort: Cohort,
        horizons: float | Sequence[float],
        now: Now,
        draws: int,
        seed: int,
    ) -> Self:
        history = build_histories(model, cohort, now)
        return cls(model, history, validate_horizons(horizons), create_draws(model, draws, seed))

    def predict_risk(self, level: float) -> pd.DataFrame:
        causes = self.model.causes
        labels = np.array((*causes, "any") if len(causes) > 1 else causes, dtype=object)
        risks = compute_risks(self.model, self.cohort, self.horizons, self.draws, level)
        columns = dict(zip(("risk", "lower", "upper"), risks, strict=True))
        return self._build_table({"cause": labels, **columns})

    def predict_marker(self, level: float) -> pd.DataFrame:
        by_marker = forecast_markers(self.model, self.cohort, self.horizons, self.draws, level)
        columns: dict[str, Column] = {}
        if len(by_marker) > 1:
            columns["marker"] = np.array([x.response for x in self.model.markers], dtype=object)
        columns["time"] = (self.cohort.time[:, None] + self.horizons)[..., None]
        columns |= {name: np.dstack([x[name] for x in by_marker]) for name in by_marker[0]}
        return self._build_table(columns)

    def predict_recurrent_events(self, level: float, episode_duration: float) -> pd.DataFrame:
        arguments = self.model, self.cohort, self.horizons
        counts = compute_expected_counts(*arguments, episode_duration, self.draws, level)
        probabilities = compute_recurrence_probabilities(*arguments, self.draws, level)
        # Where a second event is impossible, the two differ only by the count's numerical error.
        results = np.concatenate([np.maximum(counts, probabilities), probabilities])[..., None]
        return self._build_table(dict(zip(_RECURRENT_COLUMNS, results, strict=True)))

    def _build_table(self, results: dict[str, Column]) -> pd.DataFrame:
        """Broadcast `results` to (patient, horizon, cause or marker), with a row per element."""
        now, horizon = self.cohort.time[:, None, None], self.horizons[:, None]
        columns = {"id": self.cohort.ids[:, None, None], "now": now, "horizon": horizon}
        columns |= results | {"caution": self._cautions[..., None]}
        flat = (values.ravel() for values in np.broadcast_arrays(*columns.values()))
        return pd.DataFrame(dict(zip(columns, flat, strict=True)))

    @cached_property
    def _cautions(self) -> Column:
        is_atypical = np.zeros(len(self.cohort), bool)
        for marker in self.model.markers:
            if marker.family.has_sigma:
                is_atypical |= _find_atypical_patients(marker, self.cohort)
        now = self.cohort.time[:, None]
        is_outside = now + self.horizons > self.model.follow_up * (1 + 1e-9)
        is_outside |= now < self.model.first_entry
        outside, atypical = "outside the fitted follow-up", "unlike the fitted patients"
        labels = np.array(["", outside, atypical, f"{atypical}; {outside}"], dtype=object)
        cautions: Column = labels[is_outside + 2 * is_atypical[:, None]]
        return cautions


def _find_atypical_patients(marker: MixedModel, cohort: Cohort) -> BoolArray:
    sd = np.linalg.norm(marker.cholesky, axis=1)
    scale = np.where(sd > 0, sd, 1.0)
    whitening_matrix = np.linalg.pinv(marker.cholesky / scale[:, None], 1e-8) / scale
    effects, _ = estimate_random_effects(marker, cohort)
    return np.asarray(np.linalg.norm(effects @ whitening_matrix.T, axis=1) > _ATYPICAL_DISTANCE)


def validate_horizons(horizons: float | Sequence[float]) -> FloatArray:
    values = np.atleast_1d(horizons)
    if values.dtype.kind not in "fiu" or values.ndim > 1 or not len(values):
        raise InputError(
            f"horizons must be times after `now`, such as [1, 2, 3]; got {horizons!r}."
        )
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"horizons must be finite and not negative; got {horizons!r}.")
    limits.check_limit(_MAX_HORIZONS, len(values), "horizons", "Request fewer horizons.")
    return values.astype(float)


def create_draws(model: JointModel, draws: int, seed: int) -> ParameterDraws:
    if draws != 0 and draws not in range(_MIN_DRAWS, _MAX_DRAWS + 1):
        raise InputError(f"draws must be 0, or an integer from {_MIN_DRAWS} to {_MAX_DRAWS:,}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a non-negative integer; got {seed!r}.")
    return ParameterDraws(model, int(draws), seed)
