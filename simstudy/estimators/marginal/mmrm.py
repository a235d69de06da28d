"""The mixed model for repeated measures (MMRM)."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
lazy from scipy.special import stdtrit

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list
from simstudy.core.estimands import Estimand, MeanDifference, UnsupportedEstimandError
from simstudy.core.fit import Fit
from simstudy.core.inference import Z_95, Interval
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.marginal.design import (
    EXACT_FIT,
    MarginalModel,
    MarginalOptions,
    MarginalRows,
    format_times,
)
from simstudy.estimators.standardisation import standardise_linear_predictor
from simstudy.formula.levels import format_level
from simstudy.likelihood.unstructured import (
    RepeatedMeasures,
    UnstructuredLikelihood,
    estimate_initial_cholesky,
)
from simstudy.models.random_effects import RandomEffects
from simstudy.numerics.newton import NewtonState, maximize

_MAX_VISIT_COUNT = 40
_TOLERANCE = 1e-3  # in SEs
_ROUNDING_ERROR = 1e-6
_APPROXIMATE_STEPS = 6  # where these do not suffice, exact steps converge faster
_WINDOW_REMEDY = (
    "Assign measurements to nominal visits with `visit_windows`, such as visit_windows=[0, 0.5, 1]"
)


@dataclass(frozen=True, eq=False)
class MmrmModel(MarginalModel):
    """A marginal model with an unstructured covariance over its `times`."""

    visit_covariance: FloatArray
    beta_covariance: FloatArray
    beta_covariance_changes: FloatArray
    """The derivatives of `beta_covariance` in uncorrelated covariance parameters of unit SE."""

    def compute_df(self, weights: Mapping[str, float]) -> float:
        """Return Satterthwaite's degrees of freedom for a contrast of `marker.*` coefficients.

        They are infinite if `weights` names an SD or a correlation.
        """
        names = [key.name for key in self.keys]
        if not weights.keys() <= set(names):
            return np.inf
        return float(self.compute_vector_df(np.array([weights.get(x, 0.0) for x in names])))

    def compute_vector_df(self, contrasts: FloatArray) -> FloatArray:
        """Return the degrees of freedom of each contrast vector on the last axis of `contrasts`."""
        variance = np.vecdot(contrasts @ self.beta_covariance, contrasts)
        changes = np.vecdot(contrasts @ self.beta_covariance_changes, contrasts)
        with np.errstate(invalid="ignore"):
            df: FloatArray = 2 * variance**2 / np.sum(changes**2, axis=0)
        return np.where(variance > 0, df, np.inf)


class Mmrm(MarginalOptions):
    """A linear model with an unstructured covariance over scheduled visits, fitted by REML.

    Intervals use Satterthwaite's degrees of freedom, from the observed information.

    References
    ----------
    Mallinckrodt, Lane, Schnell, Peng and Mancuso (2008). Drug Information Journal 42, 303-319.
    """

    needs_outcomes: ClassVar[bool] = False

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[MmrmModel]:
        measured, is_used, time = self.select_rows(cohort)
        visit = _index_visits(measured, measured.visit_patient[is_used], time)
        rows = self.build_rows(measured, is_used, time)
        residuals = rows.response - rows.matrix @ rows.least_squares_beta
        data = RepeatedMeasures.from_rows(rows.matrix, residuals, rows.patient, visit)
        _check_visit_pairs(data, rows.model.times)
        return _build_fit(rows, *_find_maximum(data, rows.model.times))

    def estimate_estimand(
        self, estimand: Estimand, fit: Fit[MmrmModel], cohort: Cohort
    ) -> Interval:
        """Estimate a mean difference. The event counts as dropout that is missing at random."""
        if isinstance(estimand, MeanDifference) and estimand.strategy == "while_alive":
            raise UnsupportedEstimandError(
                "mmrm continues trajectories after the event. For 'while_alive', use weighted_gee."
            )
        model = fit.model
        differences = model.compute_differences(estimand, cohort)
        df = float(model.compute_vector_df(differences.mean(axis=0)))
        beta = fit.estimate[: len(model.design.names)]
        return standardise_linear_predictor(differences, beta, model.beta_covariance, df)


def _index_visits(cohort: Cohort, patient: IntArray, time: FloatArray) -> IntArray:
    """Return each row's index in the common schedule, or raise if there is no such schedule."""
    times, visit, counts = np.unique(time, return_inverse=True, return_counts=True)
    # Dropout can leave one patient at the last visits, but not before a visit that several attend.
    last_shared = np.flatnonzero(counts > 1).max(initial=0)
    is_unscheduled = counts[:last_shared] == 1
    if len(times) > _MAX_VISIT_COUNT or is_unscheduled.any():
        detail = f"has {len(times):,} distinct values"
        if len(times) <= _MAX_VISIT_COUNT:
            detail = f"has values of one patient only: {format_times(times[counts == 1])}"
        raise InputError(
            f"mmrm needs a common schedule of at most {_MAX_VISIT_COUNT} visits, and `time` "
            f"{detail}. {_WINDOW_REMEDY}, or use the estimator 'mixed'."
        )
    is_repeat = (np.diff(patient) == 0) & (np.diff(visit) == 0)
    if is_repeat.any():
        repeats = zip(cohort.ids[patient[1:][is_repeat]], time[1:][is_repeat], strict=True)
        labels = dict.fromkeys(f"{label} at time {value:g}" for label, value in repeats)
        raise InputError(
            f"mmrm needs one row for each patient and visit, and there are two or more for id "
            f"{format_list(labels, 5)}. Remove or average the extra rows; or, with "
            "`visit_windows`, set keep_nearest=True."
        )
    if len(times) < 2:
        raise FitError("too few measurements", "mmrm needs at least two visit times.")
    return visit


def _check_visit_pairs(data: RepeatedMeasures, times: FloatArray) -> None:
    """Raise if the schedule leaves a variance or a covariance without data."""
    if (is_single := data.pair_counts.diagonal() < 2).any():
        raise FitError(
            "not identifiable",
            f"Only one patient has a visit at time {format_times(times[is_single])}, so its "
            f"variance has no estimate. {_WINDOW_REMEDY}.",
        )
    squares = np.sum(data.response**2, axis=0)
    if (is_constant := squares <= EXACT_FIT * squares.sum()).any():
        raise FitError(
            "constant marker",
            f"The marker has no residual variation at time {format_times(times[is_constant])}, as "
            "for a change from baseline at baseline, or with one patient in each arm. Remove that "
            "visit, or leave it out of `visit_windows`.",
        )
    unshared = times[np.argwhere(np.triu(data.pair_counts == 0))]
    if len(unshared):
        pairs = format_list((f"({first:g}, {second:g})" for first, second in unshared), 5)
        raise FitError(
            "not identifiable",
            f"No patient has both of the visits at times {pairs}, so their covariance has no "
            f"estimate. {_WINDOW_REMEDY}, or use the estimator 'mixed'.",
        )


def _find_maximum(
    data: RepeatedMeasures, times: FloatArray
) -> tuple[UnstructuredLikelihood, NewtonState]:
    latest: UnstructuredLikelihood | None = None

    def evaluate(entries: FloatArray, is_exact: bool = False) -> NewtonState:
        nonlocal latest
        with suppress(np.linalg.LinAlgError):
            if latest is None or entries is not latest.entries:
                latest = UnstructuredLikelihood(data, entries)
            return latest.compute_derivatives() if is_exact else latest.approximate_derivatives
        return NewtonState(entries, -np.inf, entries, np.zeros(1))

    with np.errstate(all="ignore"):  # the line search rejects values that are not finite
        state = evaluate(estimate_initial_cholesky(data)[np.tril_indices(len(times))])
        state, _ = maximize(
            evaluate, state, _TOLERANCE, value_error=_ROUNDING_ERROR, max_steps=_APPROXIMATE_STEPS
        )
        evaluate_exactly = partial(evaluate, is_exact=True)
        state, converged = maximize(
            evaluate_exactly, evaluate_exactly(state.theta), _TOLERANCE, value_error=_ROUNDING_ERROR
        )
    # An eigenvalue near 0 means that the coefficients absorb a visit's residuals.
    if latest is None or not converged or state.eigendecomposition[0][0] < 1e-9:
        counts = data.pair_counts.diagonal()
        raise FitError(
            "not identifiable" if converged else "no convergence",
            f"The restricted likelihood has no unique maximum over the {len(state.theta)} "
            f"variances and covariances. The visit at time {times[counts.argmin()]:g} has the "
            f"fewest patients, {counts.min()}. Use fewer visits with `visit_windows`, or the "
            "estimator 'mixed'.",
        )
    return latest, state  # iteration ends at the last point that it evaluates


def _build_fit(
    rows: MarginalRows, likelihood: UnstructuredLikelihood, state: NewtonState
) -> Fit[MmrmModel]:
    eigenvalues, eigenvectors = state.eigendecomposition
    entry_root = eigenvectors / np.sqrt(eigenvalues)
    model = MmrmModel(
        rows.model.response,
        rows.model.design,
        rows.model.times,
        likelihood.cholesky @ likelihood.cholesky.T,
        likelihood.beta_covariance,
        np.tensordot(entry_root, likelihood.differentiate_beta_covariance(), (0, 0)),
    )
    visits = RandomEffects(
        tuple(ParameterKey("sd", effects=(f"visit[{format_level(x)}]",)) for x in model.times)
    )
    sds_and_correlations, jacobian = visits.to_reported(likelihood.cholesky)
    keys = (*model.keys, *visits.keys)
    beta_count = len(model.keys)
    estimate = np.append(rows.least_squares_beta + likelihood.beta, sds_and_correlations)
    covariance = np.full((len(keys), len(keys)), np.nan)
    covariance[:beta_count, :beta_count] = model.beta_covariance
    covariance[beta_count:, beta_count:] = jacobian @ state.covariance @ jacobian.T
    se = np.sqrt(covariance.diagonal())

    signs = np.array([[-1.0], [1.0]])
    betas = slice(beta_count)
    sds = slice(beta_count, beta_count + len(visits))
    correlations = slice(sds.stop, None)
    limits = np.empty((2, len(keys)))
    critical_values = stdtrit(model.compute_vector_df(np.eye(beta_count)), 0.975)
    limits[:, betas] = estimate[betas] + signs * critical_values * se[betas]
    limits[:, sds] = estimate[sds] * np.exp(signs * Z_95 * se[sds] / estimate[sds])
    fisher_se = se[correlations] / (1 - estimate[correlations] ** 2)
    limits[:, correlations] = np.tanh(np.atanh(estimate[correlations]) + signs * Z_95 * fisher_se)
    return Fit(
        tuple(key.name for key in keys),
        estimate,
        se,
        limits[0],
        limits[1],
        covariance,
        keys=keys,
        estimator="mmrm",
        loglik=state.predicted_maximum,
        likelihood=f"{model.response}, REML given {' + '.join(sorted(model.design.names))}",
        notes=rows.notes,
        counts=rows.counts,
        model=model,
        contrast_df=model.compute_df,
    )
