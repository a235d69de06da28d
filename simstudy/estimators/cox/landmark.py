"""Landmark Cox models: the patients at risk at given times, with what is known at those times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, field_validator

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list
from simstudy.core.fit import Fit
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.cox.first_stage import check_defined_between_visits, fit_mixed_models
from simstudy.estimators.cox.measurements import MarkerSteps, list_responses
from simstudy.estimators.cox.regression import CoxOptions
from simstudy.estimators.cox.solver import ROUNDING_FACTOR, CoxRegression, RiskPeriods
from simstudy.estimators.cox.terms import CoxTerms, get_product_variables, list_association_keys
from simstudy.formula.design import Design, IndexedColumns
from simstudy.formula.functions import get_column
from simstudy.formula.parser import get_formula_variables
from simstudy.likelihood.mixed import estimate_random_effects
from simstudy.models.longitudinal import MixedModel

_MAX_BATCH_CELLS = 500_000  # patients times event times, which bounds the memory

type LandmarkMarker = str | MixedModel
"""The response whose last measurement is the covariate, or the model that predicts its value."""


class Landmark(CoxOptions):
    """A Cox model of the patients at risk at each landmark time, on what is known by then.

    Several landmarks share their coefficients, have separate baseline hazards, and get sandwich
    SEs. The fit's `model` predicts risks.

    References
    ----------
    van Houwelingen (2007). Scandinavian Journal of Statistics 34, 70-85.
    doi:10.1111/j.1467-9469.2006.00529.x.
    """

    landmark: tuple[Annotated[float, Field(ge=0)], ...] = Field(
        default=(1.0,), min_length=1, max_length=200
    )
    """One landmark time, or several."""
    horizon: float | None = Field(default=None, gt=0)
    """Censor follow-up this long after each landmark."""
    value: Literal["last", "predicted"] = "last"
    """A marker's last measurement, or its empirical Bayes value given those so far."""

    @field_validator("landmark", mode="before")
    @classmethod
    def _wrap_single_landmark(cls, given: Any) -> Any:
        return given if np.ndim(given) else (given,)

    @field_validator("landmark")
    @classmethod
    def _sort_landmarks(cls, landmarks: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(landmarks)))

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[LandmarkModel]:
        model = self.resolve_model(cohort.model)
        responses = list_responses(model)
        markers: list[LandmarkMarker] = list(responses)
        if self.value == "predicted":
            markers = list(self._fit_mixed_models(cohort))
        periods, marker_values = self._stack_landmarks(cohort, markers)
        columns = _get_landmark_columns(cohort, periods.patient_index, periods.start)
        design, absorbed = _build_design(model.hazard, columns, cohort)
        keys = (
            *(ParameterKey("hazard", x) for x in design.names),
            *list_association_keys(responses),
        )
        matrix = np.hstack([design.build_matrix(columns, len(periods.start)), marker_values])
        regression = CoxRegression(periods, CoxTerms(keys, matrix, absorbed=absorbed))

        is_stacked = len(self.landmark) > 1
        options = self.model_copy(update={"robust": self.robust or is_stacked})
        fit: Fit[Any] = options.build_fit(regression, cohort, "landmark")
        times = format_list([f"{time:g}" for time in self.landmark], 20)
        fit = replace(
            fit,
            model=LandmarkModel.from_regression(self, regression, design, markers, cohort),
            notes=(*fit.notes, f"Covariates keep their values at the landmark: {times}."),
        )
        # Stacked periods repeat patients, so theirs is no likelihood for tests or for the AIC.
        return replace(fit, loglik=np.nan, likelihood="") if is_stacked else fit

    def describe_exclusions(self, cohort: Cohort, periods: RiskPeriods) -> str:
        excluded_count = len(cohort) - len(periods.list_patients_at_risk())
        return (
            f"The landmark model leaves out {excluded_count:,} patients, who are not at risk with "
            "a value of every marker at any landmark."
        )

    def _fit_mixed_models(self, cohort: Cohort) -> list[MixedModel]:
        models = [fit.model for fit in fit_mixed_models(self, cohort)]
        for model in models:
            check_defined_between_visits(model, cohort, "value='predicted'")
        return models

    def _stack_landmarks(
        self, cohort: Cohort, markers: Sequence[LandmarkMarker]
    ) -> tuple[RiskPeriods, FloatArray]:
        """Return a period for each landmark and patient at risk then, and the markers' values."""
        patient_indices, marker_values = [], []
        for time in self.landmark:
            values = evaluate_markers(markers, cohort, time)
            indices = list_patients_at_risk(cohort, time)
            indices = indices[~np.isnan(values[indices]).any(axis=1)]
            if not len(indices):
                raise FitError(
                    "nobody at risk",
                    f"No measured patient is followed past landmark={time:g}. Change `landmark`.",
                )
            patient_indices.append(indices)
            marker_values.append(values[indices])
        patient_index = np.concatenate(patient_indices)
        stratum = np.repeat(np.arange(len(self.landmark)), list(map(len, patient_indices)))
        start = np.array(self.landmark)[stratum]
        if (codes := self.encode_strata(cohort)) is not None:
            stratum += len(self.landmark) * codes[patient_index]
        end = cohort.time[patient_index]
        window_end = (start + (self.horizon or np.inf)) * ROUNDING_FACTOR
        masks = {
            process: has_event[patient_index] & (end <= window_end)
            for process, has_event in self.get_event_masks(cohort).items()
        }
        periods = RiskPeriods(patient_index, start, np.minimum(end, window_end), masks, stratum)
        return periods, np.concatenate(marker_values)


class _CauseHazard(NamedTuple):
    """A cause's coefficients, and its baseline hazard for the covariates `centre`."""

    coefficients: FloatArray
    centre: FloatArray
    strata: IntArray
    times: FloatArray
    increments: FloatArray


@dataclass(frozen=True, eq=False)
class LandmarkModel:
    """A fitted landmark model. Its strata are the landmarks within each value of `strata`."""

    options: Landmark
    design: Design
    markers: tuple[LandmarkMarker, ...]
    hazards: dict[str, _CauseHazard]
    """By cause. Pooled causes have the name ""."""
    strata_levels: tuple[Any, ...]
    follow_up_ends: FloatArray
    """By stratum, the last time at risk."""

    @classmethod
    def from_regression(
        cls,
        options: Landmark,
        regression: CoxRegression,
        design: Design,
        markers: Sequence[LandmarkMarker],
        cohort: Cohort,
    ) -> LandmarkModel:
        periods, hazards = regression.periods, {}
        for cause, (likelihood, indices) in zip(periods.events, regression.processes, strict=True):
            theta, events = regression.estimate[indices], likelihood.events
            increments = likelihood.compute_baseline_increments(theta)
            hazards[cause] = _CauseHazard(
                theta, likelihood.centre, events.strata, events.times, increments
            )
        levels = cohort.covariates[options.strata].tolist() if options.strata else [None]
        strata_levels = tuple(dict.fromkeys(levels))
        follow_up_ends = np.full(len(strata_levels) * len(options.landmark), -np.inf)
        np.maximum.at(follow_up_ends, np.asarray(periods.stratum), periods.end)
        return cls(options, design, tuple(markers), hazards, strata_levels, follow_up_ends)

    @property
    def designs(self) -> list[Design]:
        """Every design that a prediction evaluates."""
        models = [x for x in self.markers if not isinstance(x, str)]
        return [self.design, *(design for x in models for design in (x.fixed, x.random))]

    def compute_risks(self, cohort: Cohort, now: float, horizons: FloatArray) -> FloatArray:
        """Predict the risks of patients who are event-free at the landmark `now`.

        Parameters
        ----------
        cohort
            The patients. Their outcomes, and anything after `now`, are not used.
        now
            One of the model's landmarks.
        horizons
            Times ahead of `now`.

        Returns
        -------
        ndarray
            The cumulative incidence by patient, horizon and cause.

        Raises
        ------
        InputError
            If `now` is no landmark, a horizon is beyond the fitted follow-up, or a patient has no
            value of a marker.
        """
        strata = self._find_strata(cohort, now)
        marker_values = evaluate_markers(self.markers, cohort, now)
        if (is_missing := np.isnan(marker_values).any(axis=1)).any():
            raise InputError(
                f"A landmark model needs a measurement of each marker by now={now:g}, which id "
                f"{format_list(cohort.ids[is_missing])} lacks. Use value='predicted' or `joint`."
            )
        columns = _get_landmark_columns(cohort, np.arange(len(cohort)), np.full(len(cohort), now))
        matrix = np.hstack([self.design.build_matrix(columns, len(cohort)), marker_values])
        ratios = np.exp([(matrix - x.centre) @ x.coefficients for x in self.hazards.values()]).T

        risks = np.empty((len(cohort), len(horizons), len(self.hazards)))
        for stratum in np.unique(strata):
            if now + horizons.max() > self.follow_up_ends[stratum] * ROUNDING_FACTOR:
                raise InputError(
                    f"The landmark model follows some patients' stratum for only "
                    f"{max(self.follow_up_ends[stratum] - now, 0):g} after now={now:g}; got a "
                    f"horizon of {horizons.max():g}. Shorten `horizons`."
                )
            is_member = strata == stratum
            for index, horizon in enumerate(horizons):
                increments = self._get_increments(stratum, (now + horizon) * ROUNDING_FACTOR)
                risks[is_member, index] = _compute_incidence(increments, ratios[is_member])
        return risks

    def _find_strata(self, cohort: Cohort, now: float) -> IntArray:
        landmarks, column = self.options.landmark, self.options.strata
        matches = np.flatnonzero(np.isclose(landmarks, now, rtol=ROUNDING_FACTOR - 1, atol=0))
        if not len(matches):
            raise InputError(
                f"now={now:g} must be one of the fit's landmarks: {format_list(landmarks, 20)}."
            )
        values = get_column(cohort.covariates, column).tolist() if column else [None] * len(cohort)
        codes = {level: code for code, level in enumerate(self.strata_levels)}
        if unknown := set(values).difference(codes):
            raise InputError(f"The fit has no stratum {format_list(unknown)} of '{column}'.")
        return np.array([matches[0] + len(landmarks) * codes[value] for value in values], np.int64)

    def _get_increments(self, stratum: int, end: float) -> FloatArray:
        """Return each cause's baseline increments at the stratum's event times up to `end`."""
        selections = [(x, (x.strata == stratum) & (x.times <= end)) for x in self.hazards.values()]
        times = np.unique(np.concatenate([hazard.times[used] for hazard, used in selections]))
        increments = np.zeros((len(selections), len(times)))
        for row, (hazard, used) in zip(increments, selections, strict=True):
            row[times.searchsorted(hazard.times[used])] = hazard.increments[used]
        return increments


def list_patients_at_risk(cohort: Cohort, now: float) -> IntArray:
    """Return the indices of the patients who entered by `now`, and are followed beyond it."""
    bound = now * ROUNDING_FACTOR
    return np.flatnonzero((cohort.entry_times <= bound) & (bound < cohort.time))


def evaluate_markers(markers: Sequence[LandmarkMarker], cohort: Cohort, now: float) -> FloatArray:
    """Return each patient's value of each marker from the visits up to `now`, or else NaN."""
    history = cohort.select_visits(cohort.visit_time <= now * ROUNDING_FACTOR)
    values = np.full((len(cohort), len(markers)), np.nan)
    for column, marker in zip(values.T, markers, strict=True):
        if isinstance(marker, str):
            steps = MarkerSteps.from_response(marker, history)
            is_last = np.diff(steps.patient, append=-1) != 0
            column[steps.patient[is_last]] = steps.value[is_last]
        else:
            effects, _ = estimate_random_effects(marker, history)
            points = np.arange(len(cohort)), np.full(len(cohort), now)
            column[:] = marker.compute_trajectory(cohort.get_covariates(), *points, effects)
    return values


def _get_landmark_columns(cohort: Cohort, patient_index: IntArray, time: FloatArray) -> Columns:
    return IndexedColumns(cohort.get_covariates(), patient_index, {"time": time})


def _build_design(formula: str, columns: Columns, cohort: Cohort) -> tuple[Design, tuple[str, ...]]:
    """Return the design of `formula` without its columns of time alone, and their names."""
    for name in get_formula_variables(formula):
        if name not in columns and name in cohort.measurements:
            raise InputError(
                f"'{name}' changes from visit to visit. Add it to `marker`, or pass the visits "
                "table as `time_varying` (--time-varying)."
            )
    design = Design.from_data(formula, columns, intercept=False)
    products = dict(zip(design.names, design.products, strict=True))
    absorbed = tuple(x for x in design.names if get_product_variables(products[x]) == {"time"})
    kept = tuple(product for name, product in products.items() if name not in absorbed)
    return replace(design, products=kept), absorbed


def _compute_incidence(increments: FloatArray, hazard_ratios: FloatArray) -> FloatArray:
    """Return each cause's cumulative incidence, by patient, given its baseline's increments."""
    if len(increments) == 1:
        return np.asarray(-np.expm1(-hazard_ratios * increments.sum()))
    risks, batch_count = [], 1 + len(hazard_ratios) * increments.shape[1] // _MAX_BATCH_CELLS
    for batch in np.array_split(hazard_ratios, batch_count):
        hazard = batch @ increments
        event_probability = np.exp(hazard - hazard.cumsum(axis=1)) * -np.expm1(-hazard)
        risks.append(batch * ((event_probability / hazard) @ increments.T))
    return np.concatenate(risks)
