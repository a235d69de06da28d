"""The scale and typical value of each quantity in a fitted hazard."""

import math
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from simstudy.analysis.markers import compute_marker_moments, find_discrete_model, get_marker_names
from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.core.hazard_ratios import (
    LEVEL_STRUCTURES,
    HazardRatioContext,
    MarkerScale,
    TermColumn,
    get_shared_sds,
    list_term_columns,
    round_to_contrast,
    round_to_scale,
)
from simstudy.estimators.formulas import build_hazard_design
from simstudy.formula.design import Design, IndexedColumns
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import MixedModel

_AREA_NODE_COUNT = 20


def compute_ratio_context(fit: Fit, cohort: Cohort, strata: str | None) -> HazardRatioContext:
    """Summarise the cohort for the fit's hazard ratios.

    Parameters
    ----------
    fit
        A fit of `cohort`.
    cohort
        The data, with the formulas that were fitted.
    strata
        The column that stratifies the baseline hazard, if any.

    Returns
    -------
    HazardRatioContext
    """
    terms = [list_term_columns(key) for key in fit.keys if key.is_hazard_coefficient]
    interacting = {column for term in terms if len(term) > 1 for column in term}
    names = get_marker_names(cohort)
    # A user's estimator can report a marker that the cohort's formulas lack.
    labels = [key.marker for key in fit.keys if key.block == "assoc" and key.marker]
    covariates = {
        column.name: round_to_scale(np.median(values), values.std())
        for column in sorted(interacting)
        if (values := _evaluate_continuous_column(column, cohort)) is not None
    }
    if any(column.is_time for column in interacting):
        covariates |= _evaluate_time_columns(fit, cohort)
    return HazardRatioContext(
        {
            name: _compute_marker_scale(fit, cohort, name, interacting)
            for name in dict.fromkeys([*names, *labels])
        },
        (cohort.read_options.get("event", "event"),)
        if cohort.causes == ("event",)
        else cohort.causes,
        strata,
        covariates,
        tuple(cohort.covariate_paths),
    )


def _compute_marker_scale(
    fit: Fit, cohort: Cohort, name: str, interacting: Collection[TermColumn]
) -> MarkerScale:
    label = name if any(key.marker for key in fit.keys) else ""
    structures = {key.term for key in fit.keys if key.block == "assoc" and key.marker == label}
    modified = {x.name for x in interacting if x.is_association and x.marker == label}
    formula = cohort.model.markers.get(name) if cohort.model else None
    centre = formula.centre if formula else 0.0

    sds = get_shared_sds(dict(zip(fit.keys, fit.estimate.tolist(), strict=True)), label)
    typical = dict.fromkeys(sds, 0.0)
    sds["value"] = 10.0
    median, sd = compute_marker_moments(fit, cohort, name) if formula else (math.nan, math.nan)
    if math.isfinite(sd):
        sds |= dict.fromkeys(LEVEL_STRUCTURES, sd)
        typical |= dict.fromkeys(LEVEL_STRUCTURES, median)
    if isinstance(fit.model, JointModel):
        for structure in filter(structures.__contains__, ("slope", "area")):
            model = next(x for x in fit.model.markers if label in ("", x.response))
            typical[structure], sds[structure] = _compute_moments(structure, model, centre, cohort)
    discrete_model = find_discrete_model(fit, name)
    return MarkerScale(
        centre,
        {structure: round_to_contrast(sd) for structure, sd in sds.items()},
        {key: round_to_scale(x, sds[key]) for key, x in typical.items() if key in modified},
        discrete_model.family.name if discrete_model else "",
    )


def _compute_moments(
    structure: str, model: MixedModel, centre: float, cohort: Cohort
) -> tuple[float, float]:
    """Return the mean and between-patient SD of the slope or area, at the median exit time."""
    time = float(np.median(cohort.time[cohort.time > 0]))
    covariates, patient_index = cohort.get_covariates(), np.arange(len(cohort))
    if structure == "slope":
        # A change of a time-varying covariate is no slope, so they are held at `time`.
        covariates = IndexedColumns(covariates, patient_index, {"time": np.full(len(cohort), time)})
        step = 0.01 * time
        times, weights = time + np.array([-step, step]), np.array([-0.5, 0.5]) / step
    else:
        times = time * (np.arange(_AREA_NODE_COUNT) + 0.5) / _AREA_NODE_COUNT
        weights = np.full(_AREA_NODE_COUNT, time / _AREA_NODE_COUNT)
    fixed, random = (
        sum(
            weight * design.evaluate_over_time(covariates, patient_index, node)
            for node, weight in zip(times, weights, strict=True)
        )
        for design in (model.fixed, model.random)
    )
    means = fixed @ model.beta - centre * weights.sum()
    variance = means.var() + np.square(random @ model.cholesky).sum(axis=1).mean()
    return float(means.mean()), math.sqrt(variance)


def _evaluate_continuous_column(column: TermColumn, cohort: Cohort) -> FloatArray | None:
    """Return a covariate's values in the middle of each follow-up; None unless it is continuous."""
    if column.is_association or column.is_time or column.name != column.expression:
        return None
    covariates, time = cohort.get_covariates(), (cohort.entry_times + cohort.time) / 2
    columns = IndexedColumns(covariates, np.arange(len(cohort)), {"time": time})
    formula = f"`{column.name}`" if column.name in covariates else column.name
    with suppress(InputError):  # a user's estimator can name columns that it derives itself
        design = Design.from_data(formula, columns, intercept=False)
        values = design.build_matrix(columns, len(cohort))
        if not np.isin(values, (0, 1)).all():
            return values
    return None


def _evaluate_time_columns(fit: Fit, cohort: Cohort) -> dict[str, float]:
    """Evaluate the hazards' functions of time at the median event time, rounded to two digits.

    The result is empty if they are all indicators, as those select periods.
    """
    if isinstance(fit.model, JointModel):
        designs = [hazard.covariates for hazard in fit.model.hazards]
    else:
        designs = [build_hazard_design(cohort, cohort.model.hazard)[0]] if cohort.model else []
    event_times = cohort.time[(cohort.status > 0) & (cohort.time > 0)]
    if not len(event_times):
        return {}
    time = float(f"{np.median(event_times):.2g}")
    columns = {
        name: values
        for design in designs
        for factor in design.factors
        if factor.expression.variables == ("time",)
        for name, values in zip(
            factor.names, factor.encode_columns({"time": np.append(time, event_times)}), strict=True
        )
    }
    if all(np.isin(values, (0, 1)).all() for values in columns.values()):
        return {}
    return {"time": time} | {name: float(values[0]) for name, values in columns.items()}
