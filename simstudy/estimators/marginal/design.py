"""The rows of a marginal model: one marker's measurements, optionally in visit windows."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list
from simstudy.core.estimands import Estimand, MeanDifference, UnsupportedEstimandError
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.formulas import FormulaOptions, check_gaussian_marker
from simstudy.estimators.identifiability import check_full_rank
from simstudy.estimators.standardisation import compute_design_differences, select_marker
from simstudy.formula.design import Design
from simstudy.formula.parser import split_formula
from simstudy.models.longitudinal import (
    evaluate_response,
    get_visit_columns,
    select_measured_visits,
)

_SIGNIFICANT_DIGITS = 12  # of the largest time, so that 0.1 + 0.2 and 0.3 are one visit
EXACT_FIT = 1e-20  # the residual sum of squares, relative to the total, that rounding leaves


@dataclass(frozen=True, eq=False)
class MarginalModel:
    """The model E y(t) = x(t)' beta, whose coefficients are the first parameters of a fit."""

    response: str
    design: Design
    times: FloatArray
    """The distinct visit times, which are nominal under visit windows."""

    @property
    def keys(self) -> tuple[ParameterKey, ...]:
        return tuple(ParameterKey("marker", name) for name in self.design.names)

    def compute_differences(self, estimand: Estimand, cohort: Cohort) -> FloatArray:
        """Return each patient's row of the design in the treated arm, less that in the control."""
        if not isinstance(estimand, MeanDifference):
            raise UnsupportedEstimandError("A marginal model targets only a `mean_difference`.")
        select_marker(estimand, [self.response])
        time = self.times[np.abs(self.times - estimand.time).argmin()]
        if np.isclose(time, estimand.time, atol=0, rtol=1e-9):
            estimand = estimand.model_copy(update={"time": float(time)})
        elif any(x.levels and "time" in x.expression.variables for x in self.design.factors):
            raise UnsupportedEstimandError(
                f"The formula has `time` as a category, and {estimand.time:g} is not one of the "
                f"visit times: {format_times(self.times)}."
            )
        return compute_design_differences(self.design, estimand, cohort)


class MarginalRows(NamedTuple):
    """The measurements that a marginal model uses, with their design matrix."""

    model: MarginalModel
    measured: Cohort
    """The cohort with every visit at which the marker was measured."""
    is_used: BoolArray
    """Which of those visits are rows."""
    time: FloatArray
    matrix: FloatArray
    response: FloatArray
    least_squares_beta: FloatArray

    @property
    def patient(self) -> IntArray:
        return self.measured.visit_patient[self.is_used]

    @property
    def counts(self) -> dict[str, int]:
        return {"patients": len(np.unique(self.patient)), "visits": len(self.time)}

    @property
    def notes(self) -> tuple[str, ...]:
        if excluded_count := np.count_nonzero(~self.is_used):
            return (f"The visit windows leave out {excluded_count:,} measurement(s).",)
        return ()


class MarginalOptions(FormulaOptions):
    """The options that the marginal estimators share."""

    needs_outcomes: ClassVar[bool] = True
    needs_rng: ClassVar[bool] = False

    visit_windows: float | tuple[float, ...] | None = None
    """The nominal visit times, or their spacing. A measurement counts at the nearest one."""
    window_radius: float | None = Field(None, gt=0)
    """Measurements further than this from their nominal time are left out."""
    keep_nearest: bool = False
    """Of a patient's measurements in one window, keep only the nearest to its nominal time."""

    @field_validator("visit_windows")
    @classmethod
    def _validate_windows(cls, given: Any) -> Any:
        if isinstance(given, tuple):
            given = tuple(sorted(set(given)))
            if len(given) < 2:
                raise ValueError("give at least two nominal times, or one number for the spacing.")
        elif given is not None and given <= 0:
            raise ValueError(f"the spacing of visits must be above 0; got {given:g}.")
        return given

    @model_validator(mode="after")
    def _validate_window_options(self) -> Self:
        if self.visit_windows is None and (self.window_radius or self.keep_nearest):
            raise ValueError("`window_radius` and `keep_nearest` need `visit_windows`.")
        return self

    def select_rows(self, cohort: Cohort) -> tuple[Cohort, BoolArray, FloatArray]:
        """Return the measured visits, which of them are used, and the used ones' nominal times."""
        markers = self.resolve_model(cohort.model).markers
        if len(markers) > 1:
            raise InputError(
                f"A marginal model has one marker, and the formulas have {format_list(markers)}. "
                "Give one formula as `marker`."
            )
        (marker,) = markers.values()
        response, _ = split_formula(marker.formula)
        measured = select_measured_visits(response, cohort)
        if not len(measured.visit_time):
            raise FitError("no measurements", f"The model of '{response}' needs visits.")
        check_gaussian_marker(marker, measured)
        time, is_used = self._assign_windows(measured)
        if not is_used.any():
            raise InputError("No visit is within `visit_windows`. Give them in the unit of time.")
        magnitude = int(np.log10(np.abs(time).max() or 1.0))
        return measured, is_used, np.round(time[is_used], _SIGNIFICANT_DIGITS - magnitude) + 0.0

    def build_rows(self, measured: Cohort, is_used: BoolArray, time: FloatArray) -> MarginalRows:
        """Evaluate the formula on the result of `select_rows`, and check its design."""
        (marker,) = self.resolve_model(measured.model).markers.values()
        name, terms = split_formula(marker.formula)
        visits = measured if is_used.all() else measured.select_visits(is_used)
        columns = ChainMap({"time": time}, get_visit_columns(visits))  # type: ignore[arg-type]
        design = Design.from_data(terms, columns)
        if not design.names:
            raise InputError("`marker` needs a term, such as '1'.")
        matrix, response = design.build_matrix(columns, len(time)), evaluate_response(name, visits)
        gram = matrix.T @ matrix
        check_full_rank(gram, design.names, "marker")
        beta = np.linalg.solve(gram, response @ matrix)
        if np.sum((response - matrix @ beta) ** 2) <= EXACT_FIT * (response @ response):
            raise FitError("constant marker", f"'{name}' has no residual variation.")
        model = MarginalModel(name, design, np.unique(time))
        return MarginalRows(model, measured, is_used, time, matrix, response, beta)

    def _assign_windows(self, visits: Cohort) -> tuple[FloatArray, BoolArray]:
        """Return each visit's nominal time, and whether it is used."""
        time = visits.visit_time
        if self.visit_windows is None:
            return time, np.ones(len(time), bool)
        if isinstance(self.visit_windows, tuple):
            targets = np.array(self.visit_windows)
            gaps = np.diff(targets)
            nominal = targets[np.searchsorted(targets[:-1] + gaps / 2, time)]
            # The outer windows are symmetric about their nominal times.
            is_used = (time >= targets[0] - gaps[0] / 2) & (time <= targets[-1] + gaps[-1] / 2)
        else:
            nominal = np.ceil(time / self.visit_windows - 0.5) * self.visit_windows
            is_used = np.ones(len(time), bool)
        distance = np.abs(time - nominal)
        if self.window_radius:
            is_used &= distance <= self.window_radius * (1 + 1e-9)
        if self.keep_nearest:
            order = np.lexsort((distance, nominal, visits.visit_patient))
            is_repeat = (np.diff(visits.visit_patient[order]) == 0) & (np.diff(nominal[order]) == 0)
            is_used[order[1:][is_repeat]] = False
        return nominal, is_used


def format_times(times: FloatArray) -> str:
    return format_list(f"{time:g}" for time in times)
