"""Rejecting prediction inputs that lie far outside the data of a fit.

The limits are wide on purpose. They detect other units, missing-value codes and typing errors,
and accept a very ill patient or a value modestly outside the fitted range.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from simstudy.core.arrays import BoolArray, Columns, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.defects import DefectList
from simstudy.core.errors import InputError, format_list
from simstudy.formula.levels import format_level
from simstudy.formula.parser import parse_response
from simstudy.io.cohorts.layout import format_option
from simstudy.io.tables import match_name
from simstudy.models.families import StudentT
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import (
    MixedModel,
    get_censoring,
    get_visit_columns,
    select_measured_visits,
)
from simstudy.prediction.future import NEVER, find_change_times, format_patients
from simstudy.prediction.marker_forecasts import forecast_mixed_marker
from simstudy.prediction.training import (
    FittedModel,
    TrainingSummary,
    ValueRange,
    compute_visit_intervals,
    get_category_levels,
    get_known_levels,
    get_marker_columns,
    get_marker_models,
    get_stored_columns,
)

_SKEWED_TAIL_FACTOR = 5
"""A skewed column may reach this multiple of its fitted maximum."""
_UNIT_FACTOR = 10
"""The smallest ratio between two units of a value that is detected."""
_INTERVAL_FACTOR = 5
"""Visits that are this many times denser than the fit's densest are in another unit."""
_MAX_Z_SCORE, _MAX_SKEWED_Z_SCORE = 8.0, 25.0
_MAX_CONDITIONAL_Z_SCORE = 6.0
_POSITIVE_Z_SCORE = 2.5
"""A marker whose mean is this many SDs above 0 is rarely near 0."""
_MIN_LOG_LIKELIHOOD_RATIO = math.log(1e4)
_UNIT_HINT = "Check its unit and missing-value codes."


@dataclass
class InputChecker:
    """Adds to `defects` a message for each column that `model` cannot predict from.

    Columns named in `allow_extreme` are not checked. It may also name "time" and "horizons".
    """

    model: FittedModel
    training: TrainingSummary
    allow_extreme: tuple[str, ...]
    defects: DefectList
    rejected_columns: set[str] = field(default_factory=set)

    def check_time_unit(self, cohort: Cohort) -> None:
        """Compare the spacing of the visits with that in the fit. `cohort` has all the visits."""
        start, end = self._get_time_span()
        intervals, gap_counts = compute_visit_intervals(cohort)
        if not (gap_counts.any() and math.isfinite(end)):
            return
        span = end - start
        fitted = self.training.visit_interval or ValueRange(low=span / 100, high=span / 10)
        interval = float(np.median(intervals[gap_counts > 0]))
        # One short gap can be a repeated test, so it needs a larger ratio.
        min_interval = fitted.low / _INTERVAL_FACTOR / (1 if gap_counts.sum() > 1 else _UNIT_FACTOR)
        is_too_dense = interval < min_interval and cohort.visit_time.max() < end / _UNIT_FACTOR
        is_too_sparse = interval >= _UNIT_FACTOR * fitted.high and cohort.visit_time.max() > end
        if is_too_dense or is_too_sparse:
            self._add_defect(
                "time",
                f"The visits in 'time' are about {interval:.3g} apart for "
                f"{format_patients(cohort, gap_counts > 0)}, but {self._describe_time_span()}, "
                f"with visits {fitted.low:.3g} to {fitted.high:.3g} apart. "
                "Use the fit's time unit.",
            )

    def check_history(self, cohort: Cohort) -> None:
        """Check the covariates, visit times and markers that a prediction will use."""
        has_known_levels = self._check_categories(cohort)
        self._check_visit_times(cohort)
        self._check_column_ranges(cohort)
        for marker in get_marker_models(self.model):
            measured = select_measured_visits(marker.response, cohort)
            if (signs := get_censoring(marker.response, measured)) is not None:
                measured = measured.select_visits(signs == 0)
            is_comparable = self.rejected_columns.isdisjoint({"time", *get_marker_columns(marker)})
            if has_known_levels and is_comparable and len(measured.visit_time):
                with self.defects.collect_errors():
                    if marker.family.has_sigma:
                        self._check_marker_distribution(marker, self._clip_covariates(measured))
                    else:
                        marker.stack_columns(measured)  # validates the counts and the offset

    def check_prediction_times(self, cohort: Cohort, times: FloatArray, argument: str) -> None:
        """Reject extrapolation by more than the length of the fitted follow-up.

        `times` has a value for each patient, and comes from the caller's `argument`.
        """
        start, end = self._get_time_span()
        mask = (times > end + (end - start)) | (times < start - (end - start))
        if mask.any() and "time" not in self.rejected_columns:
            self._add_defect(
                "horizons",
                f"With these {argument}, the prediction is for time "
                f"{_format_values(times[mask])} for {format_patients(cohort, mask)}, but "
                f"{self._describe_time_span()}. Use the fit's time unit, and predict no later "
                f"than time {2 * end - start:.4g}.",
            )

    def _get_time_span(self) -> tuple[float, float]:
        visits = self.training.ranges.get("time")
        if isinstance(self.model, JointModel):
            return self.model.first_entry, self.model.follow_up
        return (visits.low, visits.high) if visits else (0.0, math.inf)

    def _describe_time_span(self) -> str:
        unit = self.training.read_options.get("unit", "")
        start, end = self._get_time_span()
        return f"the fit covers times {start:.4g} to {end:.4g} {unit}".strip()

    def _add_defect(self, column: str, message: str) -> None:
        if not (match_name(self.allow_extreme, column) or column in self.rejected_columns):
            self.rejected_columns.add(column)
            option = format_option("allow_extreme", column)
            self.defects.add(f"{message} If the values are intended, give {option}.")

    def _reject_values(self, cohort: Cohort, name: str, mask: BoolArray, remedy: str) -> None:
        if mask.any() and name in cohort.measurements and name in self._list_robust_columns():
            mask = mask & _is_frequent_for_patient(cohort, name, mask)
        if mask.any():
            self._add_defect(name, f"{_describe_values(cohort, name, mask)}, {remedy}")

    def _list_robust_columns(self) -> list[str]:
        """List the columns of Student-t markers, whose model discounts an isolated outlier."""
        markers = (x for x in get_marker_models(self.model) if isinstance(x.family, StudentT))
        return [name for marker in markers for name in get_marker_columns(marker)]

    def _check_categories(self, cohort: Cohort) -> bool:
        """Return whether every category has only levels that the fit has."""
        is_valid, coded_levels = True, get_category_levels(self.model)
        columns = get_stored_columns(cohort)
        for name, levels in get_known_levels(self.model, self.training).items():
            values = np.asarray(columns.get(name, ()))
            unseen = [value for value in set(values.tolist()) if format_level(value) not in levels]
            if not unseen:
                continue
            message = (
                f"'{name}' is {format_list(sorted(map(format_level, unseen)))} for "
                f"{_format_rows(cohort, name, np.isin(values, unseen))}, which the model has not "
                f"seen. Use one of: {format_list(levels)}."
            )
            if name in coded_levels:  # it has no coefficient, so no option can allow it
                is_valid = False
                self.defects.add(message)
            else:
                self._add_defect(name, message)
        return is_valid

    def _check_visit_times(self, cohort: Cohort) -> None:
        start, end = self._get_time_span()
        span, time = end - start, cohort.visit_time
        fitted = self.training.ranges.get("time", ValueRange(low=start, high=start))
        # On an age scale, times since entry lie between 0 and the youngest age in the fit.
        first = min(start, fitted.low)
        earliest = first / 2 if first > span / 20 else first - span
        remedy = f"but {self._describe_time_span()}. Use the fit's time unit and origin."
        self._reject_values(cohort, "time", (time < earliest) | (time > end + span), remedy)

    def _check_column_ranges(self, cohort: Cohort) -> None:
        categories, columns = get_category_levels(self.model), get_stored_columns(cohort)
        change_times = find_change_times(self.model, cohort.covariates)
        for name, fitted in self.training.ranges.items():
            values = None if name == "time" else columns.get(name)
            if values is None or values.dtype.kind not in "fiu" or name in categories:
                continue
            is_extreme = _find_extreme_values(
                values, fitted, name in get_marker_columns(self.model)
            )
            if name in change_times:
                is_extreme &= values != NEVER
            separator = "or" if fitted.kind == "binary" else "to"
            remedy = f"but {fitted.low:g} {separator} {fitted.high:g} in the fit. {_UNIT_HINT}"
            self._reject_values(cohort, name, is_extreme, remedy)

    def _clip_covariates(self, cohort: Cohort) -> Cohort:
        """Move rejected covariates into range, so that they cause no defect of the marker."""
        covariates, paths = dict(cohort.covariates), dict(cohort.covariate_paths)
        for name in self.rejected_columns & self.training.ranges.keys():
            low, high = self.training.ranges[name].low, self.training.ranges[name].high
            if name in paths:
                paths[name] = replace(paths[name], values=paths[name].values.clip(low, high))
            elif name in covariates:
                covariates[name] = covariates[name].clip(low, high)
        return replace(cohort, covariates=covariates, covariate_paths=paths)

    def _check_marker_distribution(self, marker: MixedModel, cohort: Cohort) -> None:
        """Compare each measurement with its marginal distribution under the model."""
        name = get_marker_columns(marker)[0]
        columns = get_visit_columns(cohort)
        raw_values = np.asarray(columns[name])
        with np.errstate(all="ignore"):
            observed = np.asarray(parse_response(marker.response).evaluate(columns), dtype=float)
        if (is_undefined := ~np.isfinite(observed)).any():
            raise InputError(
                f"{_describe_values(cohort, name, is_undefined)}, where {marker.response} is "
                "undefined. Correct or remove those visits."
            )
        expected, sd = _compute_marginal_moments(marker, columns)
        z_score = (observed - expected) / sd
        if math.isinf(self._get_time_span()[1]):
            self._check_drift(marker, cohort, observed, expected)

        is_positive = expected > _POSITIVE_Z_SCORE * sd
        may_be_skewed = (expected > 0) & ~is_positive
        max_z_score = np.where(may_be_skewed, _MAX_SKEWED_Z_SCORE, _MAX_Z_SCORE)
        is_extreme = (z_score < -_MAX_Z_SCORE) | (z_score > max_z_score)
        is_near_zero = is_positive & (observed < expected / _UNIT_FACTOR)
        if fitted := self.training.ranges.get(name):
            tail_factor = _SKEWED_TAIL_FACTOR if fitted.kind == "skewed" else 1
            is_extreme &= (raw_values < fitted.low) | (raw_values > tail_factor * fitted.high)
        if is_near_zero.any():
            is_below_range = raw_values < (fitted.low / 2 if fitted else -np.inf)
            is_extreme |= _find_rescaled_patients(
                cohort, observed, expected, z_score, is_below_range
            )
            # Heavy tails, or a large error SD of the patient's own, make such outliers ordinary.
            if marker.is_normal:
                conditional_z_score = _compute_conditional_z_scores(marker, cohort, observed)
                is_extreme |= is_near_zero & (conditional_z_score < -_MAX_CONDITIONAL_Z_SCORE)
        if "time" not in self.rejected_columns:
            index = np.argmax(is_extreme)
            expectation = f"{marker.response} near {expected[index]:.3g} (SD {sd[index]:.2g})"
            remedy = f"where the model expects {expectation}. {_UNIT_HINT}"
            self._reject_values(cohort, name, is_extreme, remedy)

    def _check_drift(
        self, marker: MixedModel, cohort: Cohort, observed: FloatArray, expected: FloatArray
    ) -> None:
        """Without a follow-up to compare with, detect another time unit from the mean trajectory.

        The model then expects a large change since time 0 that the measurements do not show.
        """
        columns = {**get_visit_columns(cohort), "time": np.zeros(len(observed))}
        with np.errstate(all="ignore"), suppress(InputError):  # log(time) has no value at 0
            initial, initial_sd = _compute_marginal_moments(marker, columns)
            drift = np.abs(expected - initial)
            is_extreme = (drift > 4 * initial_sd) & (np.abs(observed - initial) < drift / 4)
            expectation = f"{marker.response} near {expected[np.argmax(is_extreme)]:.3g}"
            remedy = f"when the model expects {expectation}. Use the model's time unit and origin."
            self._reject_values(cohort, "time", is_extreme, remedy)


def _compute_marginal_moments(model: MixedModel, columns: Columns) -> tuple[FloatArray, FloatArray]:
    """Return the mean and SD of a measurement in each row, given no other measurement."""
    row_count = len(columns["time"])
    loadings = model.random.build_matrix(columns, row_count) @ model.cholesky
    sd = np.sqrt((loadings**2).sum(axis=1) + model.sigma**2)
    return model.fixed.build_matrix(columns, row_count) @ model.beta, sd


def _compute_conditional_z_scores(
    marker: MixedModel, cohort: Cohort, observed: FloatArray
) -> FloatArray:
    """Return each visit's z-score given the patient's others, as if errors were independent."""
    independent = replace(marker, has_serial_errors=False)
    columns = get_visit_columns(cohort)
    forecast = forecast_mixed_marker(independent, cohort, cohort.visit_patient, columns)
    variance = (marker.sigma**2 - forecast.latent_variance).clip(1e-6 * marker.sigma**2)
    return (observed - forecast.mean) / np.sqrt(variance)


def _is_frequent_for_patient(cohort: Cohort, name: str, mask: BoolArray) -> BoolArray:
    """Return, by visit, whether `mask` selects at least half of that patient's values of `name`."""
    patient_index = cohort.visit_patient
    value_counts = np.bincount(patient_index, ~np.isnan(cohort.measurements[name]))
    return np.asarray((2 * np.bincount(patient_index, mask) >= value_counts)[patient_index])


def _find_extreme_values(values: FloatArray, fitted: ValueRange, is_marker: bool) -> BoolArray:
    """Find the values that are outside the fitted range by more than its width."""
    if fitted.kind == "binary":
        return ~(np.isin(values, (fitted.low, fitted.high)) | np.isnan(values))
    width = fitted.high - fitted.low
    lowest, highest = fitted.low - width, fitted.high + width
    if fitted.kind == "skewed":
        lowest, highest = max(lowest, 0), _SKEWED_TAIL_FACTOR * fitted.high
    if fitted.low >= 0 and not is_marker:
        is_far_from_zero = fitted.low > width / _UNIT_FACTOR
        lowest = max(lowest, fitted.low / _UNIT_FACTOR if is_far_from_zero else -width / 4)
    return (values < lowest) | (values > highest)


def _find_rescaled_patients(
    cohort: Cohort,
    observed: FloatArray,
    expected: FloatArray,
    z_score: FloatArray,
    is_below_range: BoolArray,
) -> BoolArray:
    """Find the visits of patients whose values are all on a much smaller scale, as litres are.

    Multiplying a patient's n values by c = expected / observed raises their log-likelihood by
    about z^2 / 2 + n log c, where z is their mean z-score. Where that is not decisive, as for
    a single visit, it suffices that all their visits are `is_below_range`.
    """
    patient_index = cohort.visit_patient
    visit_counts = np.bincount(patient_index)[patient_index]

    def compute_patient_mean(values: FloatArray | BoolArray) -> FloatArray:
        return np.asarray(np.bincount(patient_index, values)[patient_index] / visit_counts)

    mean, mean_z_score = compute_patient_mean(observed), compute_patient_mean(z_score)
    with np.errstate(all="ignore"):
        ratio = compute_patient_mean(expected) / mean
        log_likelihood_ratio = mean_z_score**2 / 2 + visit_counts * np.log(ratio)
    # Rescaling shrinks the measurement error too, whereas a latent value near 0 keeps it.
    has_small_errors = compute_patient_mean((observed - mean) ** 2) < (mean / 3) ** 2
    is_rescaled = (ratio > _UNIT_FACTOR) & (mean_z_score < -_POSITIVE_Z_SCORE) & has_small_errors
    is_decisive = log_likelihood_ratio > _MIN_LOG_LIKELIHOOD_RATIO
    return np.asarray(is_rescaled & (is_decisive | (compute_patient_mean(is_below_range) == 1)))


def _describe_values(cohort: Cohort, name: str, mask: BoolArray) -> str:
    """List the values that `mask` selects from the column `name`, and their patients."""
    values = _format_values(get_stored_columns(cohort)[name][mask])
    return f"'{name}' is {values} for {_format_rows(cohort, name, mask)}"


def _format_rows(cohort: Cohort, name: str, mask: BoolArray) -> str:
    """List the patients of the rows that `mask` selects from the column `name`."""
    if name in cohort.covariate_paths:
        return format_patients(cohort, cohort.covariate_paths[name].patient_index[mask])
    is_per_visit = name == "time" or name in cohort.measurements
    return format_patients(cohort, cohort.visit_patient[mask] if is_per_visit else mask)


def _format_values(values: FloatArray) -> str:
    return format_list((f"{value:.6g}" for value in dict.fromkeys(values.tolist())), 3)
