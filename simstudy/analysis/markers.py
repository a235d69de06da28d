"""The markers of a cohort and of a fit."""

import math

import numpy as np

from simstudy.core.cohort import Cohort
from simstudy.core.fit import Fit
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import (
    MixedModel,
    evaluate_response,
    get_visit_columns,
    select_measured_visits,
)


def get_marker_names(cohort: Cohort) -> list[str]:
    """Return the left-hand side of each of the cohort's marker formulas."""
    return list(cohort.model.markers) if cohort.model and cohort.model.marker else ["marker"]


def get_marker_models(fit: Fit) -> tuple[MixedModel, ...]:
    """Return the fit's longitudinal submodels, of which it may have none."""
    if isinstance(fit.model, JointModel):
        return fit.model.markers
    models = fit.model if isinstance(fit.model, tuple) else (fit.model,)
    return tuple(model for model in models if isinstance(model, MixedModel))


def find_discrete_model(fit: Fit, name: str) -> MixedModel | None:
    """Return the submodel of the marker `name`, if it is binary or a count."""
    models = (model for model in get_marker_models(fit) if not model.family.has_sigma)
    return next((model for model in models if model.response == name), None)


def compute_marker_moments(fit: Fit, cohort: Cohort, name: str) -> tuple[float, float]:
    """Return a marker's median and SD over its visits, on the scale that a hazard depends on.

    For a binary or count marker, that is the scale of its link.
    """
    cohort = select_measured_visits(name, cohort)
    if not (visit_count := len(cohort.visit_time)):
        return math.nan, math.nan
    if (model := find_discrete_model(fit, name)) is None:
        values = evaluate_response(name, cohort)
        return float(np.median(values)), float(values.std())
    columns = get_visit_columns(cohort)
    means = model.fixed.build_matrix(columns, visit_count) @ model.beta
    loadings = model.random.build_matrix(columns, visit_count) @ model.cholesky
    return float(np.median(means)), math.sqrt(means.var() + np.square(loadings).sum() / visit_count)
