"""The longitudinal submodel: measurements scatter about the latent marker x(t)' beta + z(t)' u."""

import re
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.step_function import Covariates
from simstudy.formula.design import Design, IndexedColumns
from simstudy.formula.parser import parse_response
from simstudy.models.families import GAUSSIAN, Family
from simstudy.models.serial_errors import SerialErrors
from simstudy.numerics.linalg import get_triangle_indices

_NO_ERRORS = np.empty(0)


def get_visit_columns(cohort: Cohort) -> Columns:
    """Return every column of `cohort`, with one value for each visit."""
    by_visit = {**cohort.measurements, "time": cohort.visit_time}
    return IndexedColumns(cohort.get_covariates(), cohort.visit_patient, by_visit)


def select_measured_visits(response: str, cohort: Cohort) -> Cohort:
    """Return `cohort` without the visits at which the marker `response` is missing."""
    columns = (cohort.measurements.get(name) for name in parse_response(response).variables)
    masks = [np.isnan(x) for x in columns if x is not None and x.dtype.kind == "f"]
    has_missing = any(map(np.count_nonzero, masks))
    return cohort.select_visits(~np.any(masks, axis=0)) if has_missing else cohort


def evaluate_response(response: str, cohort: Cohort) -> FloatArray:
    """Evaluate the left-hand side of a marker formula at each visit."""
    values = np.asarray(parse_response(response).evaluate(get_visit_columns(cohort)))
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise InputError(
            f"The marker '{response}' must be a finite number at every visit. Correct or remove "
            "the visits where it is not."
        )
    return values.astype(float, copy=False)


def get_censoring(response: str, cohort: Cohort) -> IntArray | None:
    """Return -1 for each visit below a detection limit, 1 above and else 0; None if all are 0."""
    names = [x for x in parse_response(response).variables if np.any(cohort.censoring.get(x, 0))]
    if not names:
        return None
    if not re.fullmatch(
        rf"((log|log2|log10|log1p|sqrt)\(`?)?{re.escape(names[0])}(`?\))?", response
    ):
        raise InputError(
            f"'{names[0]}' has values past a detection limit, so the marker must be that column, "
            f"its logarithm or its square root; got '{response}'."
        )
    return cohort.censoring[names[0]].astype(np.int64)


@dataclass(frozen=True)
class LongitudinalSubmodel:
    """One marker's formulas, and the distribution of its measurements."""

    response: str
    fixed: Design
    random: Design
    _: KW_ONLY
    family: Family = GAUSSIAN
    offset: str = ""
    """An expression that is added to the latent marker at a visit, such as a log exposure."""
    has_variability: bool = False
    """Whether each patient's log sigma has a random effect."""
    has_serial_errors: bool = False

    @property
    def is_normal(self) -> bool:
        """Whether the log density of an exact measurement is quadratic in the random effects."""
        return self.family == GAUSSIAN and not self.has_variability

    @property
    def error_names(self) -> tuple[str, ...]:
        """The parameters of the measurements' distribution, other than sigma."""
        if self.has_serial_errors:
            return ("serial", "range")
        return (self.family.shape_name,) if self.family.shape_name else ()

    def evaluate_offset(self, cohort: Cohort) -> FloatArray:
        """Return the offset at each visit."""
        values = np.zeros(len(cohort.visit_time))
        if self.offset:
            values += parse_response(self.offset).evaluate(get_visit_columns(cohort))
        if not np.isfinite(values).all():
            raise InputError(
                f"The offset of '{self.response}' must be a finite number wherever it is measured. "
                "Remove the measurements with no exposure."
            )
        return values

    def stack_columns(self, cohort: Cohort) -> FloatArray:
        """Return [Z X y] transposed: a row for each column, and a column for each visit."""
        columns, effect_count = get_visit_columns(cohort), len(self.random.names)
        stacked = np.empty((effect_count + len(self.fixed.names) + 1, len(cohort.visit_time)))
        self.random.fill_matrix(stacked[:effect_count], columns)
        self.fixed.fill_matrix(stacked[effect_count:-1], columns)
        stacked[-1] = self.evaluate_working_response(cohort)
        return stacked

    def evaluate_working_response(self, cohort: Cohort) -> FloatArray:
        """Return y: the marker, or for a binary or count one the result of `Family.linearize`."""
        values = evaluate_response(self.response, cohort)
        if self.family.has_sigma:
            return values
        self.family.check_values(self.response, values)
        return self.family.linearize(values, self.evaluate_offset(cohort))

    def with_values(
        self, beta: FloatArray, cholesky: FloatArray, sigma: float, errors: FloatArray = _NO_ERRORS
    ) -> MixedModel:
        form = {name: getattr(self, name) for name in LongitudinalSubmodel.__dataclass_fields__}
        return MixedModel(**form, beta=beta, cholesky=cholesky, sigma=sigma, errors=errors)


@dataclass(frozen=True, eq=False)
class MixedModel(LongitudinalSubmodel):
    """A longitudinal submodel with values for its parameters."""

    beta: FloatArray
    cholesky: FloatArray
    sigma: float
    """NaN for a binary or count marker."""
    errors: FloatArray = field(default_factory=lambda: _NO_ERRORS)
    """The unconstrained values of `error_names`."""
    __eq__, __hash__ = object.__eq__, object.__hash__  # the inherited ones ignore the values

    @property
    def theta(self) -> FloatArray:
        entries = self.cholesky.ravel()[get_triangle_indices(len(self.cholesky))]
        return np.concatenate([self.beta, [np.log(self.sigma)], self.errors, entries])

    @property
    def serial(self) -> SerialErrors | None:
        return SerialErrors(*self.errors.tolist()) if self.has_serial_errors else None

    @property
    def shape(self) -> float:
        """The value of the family's `shape_name`, or NaN if it has none."""
        return float(np.exp(self.errors[0])) if self.family.shape_name else np.nan

    def compute_trajectory(
        self, covariates: Covariates, patient_index: IntArray, time: FloatArray, effects: FloatArray
    ) -> FloatArray:
        """Return the latent marker, given a row of `effects` for each patient.

        `patient_index` and `time` broadcast.
        """
        values: FloatArray = (
            self.fixed.evaluate_over_time(covariates, patient_index, time) @ self.beta
        )
        random = self.random.evaluate_over_time(covariates, patient_index, time)
        for index, effect in enumerate(effects.T):
            values += random[..., index] * effect[patient_index]
        return values
