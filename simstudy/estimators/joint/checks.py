"""The conditions under which a joint fit would be silently wrong, each as a named error."""

import math
from dataclasses import replace

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list
from simstudy.formula.design import Product, evaluate_products
from simstudy.models.associations import CONSTANT, LastObservedValue
from simstudy.models.hazard import Hazard
from simstudy.models.joint import JointSpecification
from simstudy.models.longitudinal import select_measured_visits
from simstudy.models.processes import EventHistory
from simstudy.numerics.newton import NewtonState, Objective, maximize

# The mean and SD of 4 r (1 - r), where r is uniform on (0, 1).
_POISSON_REGULARITY, _POISSON_REGULARITY_SD = 2 / 3, math.sqrt(4 / 45)
_HARMLESS_REGULARITY = 0.05  # the excess of gamma gaps with a coefficient of variation of 0.89
_CRITICAL_Z = 4.0
_SINGULAR_EIGENVALUE = 1e-10
_MIN_NULL_LOADING = 0.1  # of a parameter that is named as part of a null direction
# On the way to infinity, SEs grow in proportion as the Newton decrement falls.
_DECREMENT_REDUCTION, _DIVERGENT_SE_RATIO = 2.5, 2.0


def check_centre_is_absorbed(hazard: Hazard, marker_index: int, cohort: Cohort) -> None:
    """Raise if the maximum depends on `centre`, because no free term can absorb a shift in it."""

    def build_matrix(products: tuple[Product, ...]) -> FloatArray:
        columns = evaluate_products(products, cohort.covariates)
        return np.reshape([np.broadcast_to(x, len(cohort)) for x in columns], (-1, len(cohort))).T

    response = hazard.markers.submodels[marker_index].response
    for structure, modifier, _ in (
        x for x in hazard.associations if x.marker_index == marker_index
    ):
        feature = structure.apply_to(())
        if isinstance(structure, LastObservedValue):
            visits = select_measured_visits(response, cohort)
            is_measured = visits.visit_time <= cohort.entry_times[visits.visit_patient]
            if len(np.unique(visits.visit_patient[is_measured])) < len(cohort):
                raise InputError(
                    f"With the association 'observed', a patient has the value `centre` until the "
                    f"first measurement. Give centre= (--centre), such as a typical {response}."
                )
        if not feature or (feature == CONSTANT and not modifier):
            continue
        coefficients = zip(hazard.expansion.terms.items(), hazard.level_mask, strict=True)
        free = tuple(
            terms[0].constant
            for (key, terms), is_level in coefficients
            if key.block != "assoc" and feature == (CONSTANT if is_level else terms[0].feature)
        )
        basis, shift = build_matrix(free), build_matrix(modifier.products if modifier else ((),))
        if (
            np.abs(shift - basis @ np.linalg.lstsq(basis, shift)[0]).max()
            > 1e-8 * np.abs(shift).max()
        ):
            suffix = f":{modifier.formula.removeprefix('0 + ')}" if modifier else ""
            alternative = ", or add that covariate to `hazard`" if feature == CONSTANT else ""
            raise InputError(
                f"With the association '{structure.name}{suffix}', the estimates depend on the "
                "marker value that adds no hazard. Give that value as centre= (--centre), such as "
                f"a typical {response}{alternative}."
            )


def check_visits_are_unscheduled(visits: EventHistory) -> None:
    """Raise if consecutive gaps between visits are more alike than in a Poisson process.

    Whatever a patient's intensity, r = gap / (gap + next gap) is then uniform. A schedule puts r
    near 1/2, and biases the association by several sandwich SEs.
    """
    patient_index, time = visits.event_patient, visits.event_time
    is_first = np.diff(patient_index, prepend=-1) > 0
    gaps = time - np.where(is_first, visits.start[patient_index], np.roll(time, 1))
    is_pair = ~is_first[1:] & (gaps[:-1] + gaps[1:] > 0)
    ratio = gaps[:-1][is_pair] / (gaps[:-1] + gaps[1:])[is_pair]
    if len(ratio):
        excess = np.mean(4 * ratio * (1 - ratio)) - _POISSON_REGULARITY
        sampling_error = _CRITICAL_Z * _POISSON_REGULARITY_SD / math.sqrt(len(ratio))
        if excess <= max(_HARMLESS_REGULARITY, sampling_error):
            return
    raise FitError(
        "scheduled visits",
        "The gaps between visits are too regular for a Poisson visit process, whose association "
        "would be biased. Scheduled visits need no model: remove visit_process (`visits` in a "
        "study).",
    )


def compute_se_ratios(before: NewtonState, after: NewtonState, indices: IntArray) -> FloatArray:
    return np.sqrt(after.covariance.diagonal()[indices] / before.covariance.diagonal()[indices])


def check_finite_maximum(
    specification: JointSpecification, objective: Objective, state: NewtonState
) -> None:
    """Raise if SEs keep growing as iteration continues. Near a finite maximum they are stable."""
    growing = specification.regular_indices
    for _ in range(2):  # once could be chance
        tolerance = state.newton_decrement / _DECREMENT_REDUCTION
        later, converged = maximize(objective, state, tolerance, value_error=1e-6, max_steps=10)
        if not (converged and state.is_concave):
            return
        growing = growing[compute_se_ratios(state, later, growing) > _DIVERGENT_SE_RATIO]
        state = later
    if len(growing):
        names = format_list(specification.names[index] for index in growing)
        raise FitError(
            "infinite estimate",
            f"The likelihood has no finite maximum in {names}, as when all events are in one "
            "group. Remove the term, or merge groups.",
        )


def check_distinct_terms(
    specification: JointSpecification, state: NewtonState, hazard_block: NewtonState
) -> None:
    """Raise if the hazards' block of the information is singular, as collinear terms make it."""
    if not hazard_block.has_eigenvalues_above(_SINGULAR_EIGENVALUE):
        hessian, indices = -np.eye(len(state.theta)), specification.hazard_coefficient_indices
        hessian[np.ix_(indices, indices)] = hazard_block.hessian
        check_information(specification, replace(state, hessian=hessian))


def check_information(
    specification: JointSpecification,
    state: NewtonState,
    min_eigenvalue: float = _SINGULAR_EIGENVALUE,
) -> None:
    """Raise if a null direction of the information involves more than the Cholesky factor."""
    if state.has_eigenvalues_above(min_eigenvalue):
        return
    eigenvalues, eigenvectors = state.eigendecomposition
    scale, indices = np.sqrt(np.abs(state.hessian.diagonal())), specification.regular_indices
    null_space = eigenvectors[:, np.abs(eigenvalues) <= min_eigenvalue] * scale[:, None]
    is_involved = (np.abs(null_space) > _MIN_NULL_LOADING).any(axis=1) | (scale == 0)
    if names := [specification.names[index] for index in indices[is_involved[indices]]]:
        raise FitError(
            "not identifiable",
            f"The data cannot determine {format_list(names)}. Remove a redundant term or knot, or "
            "centre covariates that lie far from 0.",
        )
