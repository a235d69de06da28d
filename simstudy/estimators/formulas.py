"""The formula options of the built-in estimators, and the designs that they give on a cohort."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import ValidationInfo, field_validator

from simstudy.core import limits
from simstudy.core.arrays import Columns, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError
from simstudy.core.model import MarkerFormula, Model, check_marker_names
from simstudy.core.options import Options
from simstudy.estimators.identifiability import (
    check_full_rank,
    check_serial_design,
    check_variance_design,
)
from simstudy.formula.design import Design, IndexedColumns
from simstudy.formula.parser import get_formula_variables, split_formula, split_offset
from simstudy.likelihood.sufficient_statistics import (
    FactoredColumns,
    MeasuredVisits,
    SufficientStatistics,
)
from simstudy.models.families import FAMILIES, GAUSSIAN
from simstudy.models.longitudinal import (
    LongitudinalSubmodel,
    get_censoring,
)

_EXACT_FIT = 1e-20  # the residual sum of squares, relative to the total, that rounding leaves


class FormulaOptions(Options):
    """The parts of `Model` as options. Those left out come from the cohort's own model."""

    needs_rng: ClassVar[bool] = True
    """False if `fit` draws nothing, which spares the caller from seeding a generator."""

    marker: str | tuple[str, ...] | None = None
    """The marker's formula, such as `fev1 ~ time*severe`, or a list for several markers."""
    hazard: str | None = None
    """The covariates of the terminal event, as the right-hand side of a formula."""
    random: str | dict[str, str] | None = None
    """The terms with random effects besides the intercept, for every marker or by marker."""
    centre: float | dict[str, float] | None = None
    """The marker value at which the baseline hazard applies, for every marker or by marker."""
    family: str | dict[str, str] | None = None
    """The distribution of a measurement, for every marker or by marker: gaussian, student_t,
    binomial, poisson or negative_binomial."""

    @field_validator("marker", "random", "centre", "family", mode="before")
    @classmethod
    def _validate_shape(cls, given: Any, info: ValidationInfo) -> Any:
        if info.field_name == "marker" and isinstance(given, Mapping):
            raise ValueError("give a list of formulas, such as ['fev1 ~ time', 'bmi ~ time'].")
        if info.field_name != "marker" and isinstance(given, list | tuple):
            raise ValueError("give one value, or a mapping by marker such as {'bmi': ...}.")
        return given

    @field_validator("marker", "hazard", "random")
    @classmethod
    def _validate_formulas(cls, given: Any) -> Any:
        formulas = given.values() if isinstance(given, dict) else given or ()
        for formula in [given] if isinstance(given, str) else formulas:
            get_formula_variables(formula)
        return given

    def resolve_model(self, default: Model | None) -> Model:
        """Return `default` with the parts that these options give."""
        parts = {
            "marker": self.marker,
            "hazard": self.hazard,
            "random": self.random,
            "centre": self.centre,
            "family": self.family,
        }
        given: dict[str, Any] = {name: value for name, value in parts.items() if value is not None}
        if default is not None and not given:
            return default
        if default is None and self.marker is None:
            raise InputError("Give the marker's formula, such as marker='fev1 ~ time + age'.")
        if default and self.marker:  # keep the defaults by marker only for the markers that remain
            names = Model(self.marker).markers
            families = {name: x.family for name, x in default.markers.items() if name in names}
            given.setdefault("family", families)
            for option in {"random", "centre"}.difference(given):
                if isinstance(values := getattr(default, option), Mapping):
                    given[option] = {name: values[name] for name in names if name in values}
        model = Model(**given) if default is None else replace(default, **given)
        for marker in model.markers.values():
            split_formula(marker.formula)
        return model


class SerialOptions(FormulaOptions):
    """The formulas, and the option for residual autocorrelation."""

    serial: Literal["exponential"] | dict[str, Literal["exponential"]] | None = None
    """Exponentially correlated plus independent errors, for every Gaussian marker or by marker."""

    @field_validator("serial", mode="before")
    @classmethod
    def _validate_serial(cls, given: Any) -> Any:
        values = given.values() if isinstance(given, Mapping) else [given]
        if given is not None and any(value != "exponential" for value in values):
            raise ValueError(
                f"give 'exponential', or a mapping by marker as in {{'fev1': 'exponential'}}; "
                f"got {given!r}. For equally spaced visits it is AR(1) plus independent errors."
            )
        return given

    def list_serial_markers(self, model: Model) -> Collection[str]:
        """Return the markers of `model` that have serial errors."""
        if not self.serial:
            return ()
        eligible = [name for name, x in model.markers.items() if x.family == GAUSSIAN.name]
        names = list(self.serial) if isinstance(self.serial, dict) else eligible
        check_marker_names("serial", names, model.markers)
        if not (names and set(names) <= set(eligible)):
            raise InputError(
                "`serial` needs a marker of the gaussian `family`: no other has a closed form for "
                "correlated errors. Give the others a random slope or spline instead."
            )
        return names


def reduce_visits(
    cohort: Cohort, model: MarkerFormula, has_serial_errors: bool = False
) -> SufficientStatistics:
    """Return `reduce_measurements` for a linear mixed model, or raise if none applies."""
    check_gaussian_marker(model, cohort)
    return reduce_measurements(cohort, model, has_serial_errors=has_serial_errors)


def check_gaussian_marker(model: MarkerFormula, cohort: Cohort) -> None:
    """Raise unless the marker is Gaussian and has no censored value."""
    response, _ = split_formula(model.formula)
    if model.family != GAUSSIAN.name:
        raise InputError(
            f"'{response}' has the {model.family} `family`, which only the joint model fits. For a "
            "linear model of it, give family='gaussian'."
        )
    if cohort.censoring and get_censoring(response, cohort) is not None:
        raise InputError(
            f"'{response}' has values past a detection limit, which only the joint model fits."
        )


def split_marker_formula(model: MarkerFormula) -> tuple[str, str, str]:
    """Return a marker's response, its terms, and its offset or ""."""
    response, terms = split_formula(model.formula)
    terms, offset = split_offset(terms)
    if offset and FAMILIES[model.family].has_sigma:
        raise InputError(
            f"offset() is for a binary or count marker, and '{response}' has the {model.family} "
            "`family`. Give its family, or subtract the offset on the left, as in I(y - x) ~ time."
        )
    return response, terms, offset


def reduce_measurements(
    cohort: Cohort,
    model: MarkerFormula,
    has_variability: bool = False,
    has_serial_errors: bool = False,
) -> SufficientStatistics:
    """Build the longitudinal submodel, check that the visits support it, and reduce them."""
    response, terms, offset = split_marker_formula(model)
    visits = MeasuredVisits.from_cohort(response, cohort)
    if not len(visits.patient_indices):
        raise FitError("no measurements", f"The model of '{response}' needs visits.")
    marker = LongitudinalSubmodel(
        response,
        Design.from_data(terms, visits.by_visit, distinct_rows=visits.by_patient),
        Design.from_data(model.random, visits.by_visit, distinct_rows=visits.by_patient),
        family=FAMILIES[model.family],
        offset=offset,
        has_variability=has_variability,
        has_serial_errors=has_serial_errors,
    )
    effect_count = len(marker.random.names)
    if not (effect_count and marker.fixed.names):
        raise InputError("`marker` and `random` each need a term, such as '1'.")
    limits.check_limit(
        limits.MAX_RANDOM_EFFECTS, effect_count, "random effects", "Shorten `random`."
    )

    columns = FactoredColumns(marker, visits)
    gram, fixed = columns.gram, slice(effect_count, -1)
    fixed_cholesky = check_full_rank(gram[fixed, fixed], marker.fixed.names, "marker")
    check_full_rank(gram[:effect_count, :effect_count], marker.random.names, "random")
    beta = fixed_cholesky.solve(gram[-1, fixed])
    statistics = columns.reduce_residuals(beta)
    if statistics.total[-1, -1] <= _EXACT_FIT * gram[-1, -1]:
        raise FitError("constant marker", f"'{response}' has no residual variation.")
    if statistics.visit_count <= max(len(beta) + 1, statistics.patient_count):
        raise FitError(
            "too few measurements", f"Some patients need repeated measurements of '{response}'."
        )
    check_variance_design(statistics)
    if has_serial_errors:
        check_serial_design(statistics, visits.cohort)
    return statistics


def build_hazard_design(cohort: Cohort, formula: str) -> tuple[Design, FloatArray]:
    """Return a hazard formula's design, and its matrix with a row for each patient.

    If the formula varies in time, that row is at the end of follow-up, and further rows follow.
    """
    variables, patient_index, time = (
        get_formula_variables(formula),
        np.arange(len(cohort)),
        cohort.time,
    )
    for name in variables:
        if name in cohort.measurements and name not in {
            *cohort.covariates,
            *cohort.covariate_paths,
        }:
            raise InputError(
                f"'{name}' changes from visit to visit. A marker enters the hazard through "
                "`association`; for another covariate, pass the visits table as `time_varying` "
                "(--time-varying)."
            )
        if path := cohort.covariate_paths.get(name):  # each value that precedes a change
            changed, change_time = path.list_changes()
            is_at_risk = (change_time > cohort.entry_times[changed]) & (
                change_time < cohort.time[changed]
            )
            patient_index, time = (
                np.append(patient_index, changed[is_at_risk]),
                np.append(time, change_time[is_at_risk]),
            )
    columns: Columns = cohort.covariates
    if not cohort.covariates.keys() >= set(variables):
        columns = IndexedColumns(
            cohort.get_covariates(left_limits=True), patient_index, {"time": time}
        )
    knot_times = {}
    if "time" in variables and cohort.status.any():  # many patients may be censored at one time
        knot_times = {"time": np.resize(cohort.time[cohort.status > 0], len(time))}
    design = Design.from_data(
        formula, {**columns, **knot_times} if knot_times else columns, intercept=False
    )
    matrix = design.build_matrix(columns, len(time))
    if design.names:
        shifted = np.column_stack([np.ones(len(time)), matrix - matrix[0]])
        check_full_rank(shifted.T @ shifted, ("intercept", *design.names), "hazard")
    return design, matrix
