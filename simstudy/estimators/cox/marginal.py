"""Marginal treatment effects on the terminal event, from standardised Cox curves.

The baseline hazard is stratified by arm, so the treatment effect need not be proportional. The
curves are averaged over all patients' covariates, and SEs come from the influence function.

References
----------
Zucker (1998). Journal of the American Statistical Association 93, 702-709. Chen and Tsiatis (2001).
Biometrics 57, 1030-1038.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, suggest_choice
from simstudy.core.estimands import (
    Estimand,
    EventComparison,
    MarginalHazardRatio,
    RiskDifference,
    UnsupportedEstimandError,
)
from simstudy.core.inference import Interval, compute_wald_interval
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.cox.regression import CoxOptions
from simstudy.estimators.cox.solver import ROUNDING_FACTOR, CoxRegression, RiskPeriods
from simstudy.estimators.cox.terms import (
    CoxTerms,
    get_product_variables,
    select_independent_columns,
)
from simstudy.estimators.formulas import build_hazard_design
from simstudy.estimators.standardisation import assign_arms
from simstudy.numerics.newton import NewtonState, maximize

_MAX_BIN_COUNT = 256  # further event times share bins, so that the cost is linear in patients
_BATCH_PATIENT_COUNT = 64  # keeps a batch's curves in the processor's cache
_MIN_HAZARD = 1e-100  # keeps 0 / 0 out of the bins that have no event


class _Curves(NamedTuple):
    """By arm and bin, the probabilities of the cause in the bin, and of survival to its end."""

    incidence: FloatArray
    survival: FloatArray


def estimate_marginal_effect(options: CoxOptions, estimand: Estimand, cohort: Cohort) -> Interval:
    """Estimate a comparison of two arms, adjusted for the hazard's fixed covariates."""
    if not isinstance(estimand, EventComparison):
        raise UnsupportedEstimandError(
            "`cox` has no model of a marker. For a difference in means, use mmrm, mixed or joint."
        )
    if (name := estimand.treatment) not in cohort.covariates:
        raise UnsupportedEstimandError(
            f"The estimand's `treatment` must be a covariate that is fixed in time; got '{name}'. "
            f"{suggest_choice(name, cohort.covariates)}"
        )
    model = _StandardisedModel(options, estimand, cohort)
    curves = model.compute_curves()
    if isinstance(estimand, MarginalHazardRatio):
        estimate, gradient = _solve_log_hazard_ratio(curves)
    else:
        signs, zeros = np.array([[-1.0], [1.0]]), np.zeros_like(curves.survival)
        if isinstance(estimand, RiskDifference):
            gradient = _Curves(zeros + signs, zeros)
        else:
            gradient = _Curves(zeros, signs * np.diff(model.bin_times, append=estimand.time))
        estimate = float(np.vdot(gradient, curves))
    influence, cluster_count = model.compute_influence(gradient)[:, None], 0
    if options.cluster:
        influence = options.sum_influence(influence, cohort, np.arange(len(cohort)))
        cluster_count = len(influence)
    return compute_wald_interval(estimate, float(np.linalg.norm(influence)), 0.95, cluster_count)


class _StandardisedModel:
    """Cox models of the estimand's cause and of any others, with a baseline for each arm."""

    def __init__(self, options: CoxOptions, estimand: EventComparison, cohort: Cohort) -> None:
        name = estimand.treatment
        arms = assign_arms(estimand, cohort, [name])
        is_control, is_treated = (cohort.covariates[name] == arm[name] for arm in arms)
        (members,) = (is_control | is_treated).nonzero()
        strata = options.encode_strata(cohort)
        self._strata = np.zeros(len(cohort), np.int64) if strata is None else strata
        self._group_count = 2 * (int(self._strata.max()) + 1)
        group = (2 * self._strata + is_treated)[members]
        end = np.minimum(cohort.time[members], estimand.time * ROUNDING_FACTOR)
        masks = {key: mask[members] for key, mask in _mark_events(estimand, cohort).items()}
        periods = RiskPeriods(members, np.zeros(len(members)), end, masks, group)
        self._check_follow_up(periods, estimand.time)

        design, _ = build_hazard_design(cohort, options.resolve_model(cohort.model).hazard)
        fixed = (x for x in design.products if get_product_variables(x) <= cohort.covariates.keys())
        design = replace(design, products=tuple(fixed))
        matrix = design.build_matrix(cohort.covariates, len(cohort))[members]
        kept = select_independent_columns(
            1.0 * np.array([is_control, is_treated])[:, members], matrix.T
        )
        keys = tuple(ParameterKey("hazard", design.names[index]) for index in kept)
        self._regression = CoxRegression(periods, CoxTerms(keys, matrix[:, kept]))
        self._matrices = np.array([design.build_matrix(x, len(cohort))[:, kept] for x in arms])
        self._bin_baselines()

    def compute_curves(self) -> _Curves:
        """Return the means of the patients' curves under control and under treatment."""
        sums = np.zeros((2, 2, len(self.bin_times)))
        for arm, _, hazards in self._iterate_hazards():
            total = hazards.sum(axis=0) + _MIN_HAZARD
            survival = np.exp(-total.cumsum(axis=1))
            sums[0, arm] += (survival * np.expm1(total) * hazards[0] / total).sum(axis=0)
            sums[1, arm] += survival.sum(axis=0)
        return _Curves(*sums / len(self._strata))

    def compute_influence(self, gradient: _Curves) -> FloatArray:
        """Return each patient's effect on a function of the curves that has this `gradient`."""
        patient_count, regression = len(self._strata), self._regression
        contributions = np.zeros(patient_count)
        by_increment = np.zeros_like(self._increments)
        by_predictor = np.zeros_like(self._ratios)
        for arm, batch, hazards in self._iterate_hazards():
            values, derivatives = _differentiate_curves(
                hazards, gradient.incidence[arm], gradient.survival[arm]
            )
            contributions[batch] += values
            by_predictor[:, arm, batch] = np.vecdot(derivatives, hazards)
            groups, group_index = np.unique(2 * self._strata[batch] + arm, return_inverse=True)
            is_member = group_index == np.arange(len(groups))[:, None]
            by_increment[:, groups] += (is_member * self._ratios[:, arm, None, batch]) @ derivatives

        influence = contributions - contributions.mean()
        by_coefficient = np.zeros(len(regression.keys))
        for cause, (likelihood, indices) in enumerate(regression.processes):
            multipliers = by_increment[cause, likelihood.events.strata, self._bin_indices[cause]]
            by_period, by_coefficient[indices] = likelihood.differentiate_baseline(
                regression.estimate[indices], multipliers
            )
            influence[regression.periods.patient_index] += by_period
            centred = self._matrices - likelihood.centre
            by_coefficient[indices] += np.tensordot(by_predictor[cause], centred)
        if regression.keys:
            influence += regression.compute_influence(patient_count) @ by_coefficient
        return influence / patient_count

    def _check_follow_up(self, periods: RiskPeriods, time: float) -> None:
        """Raise if a group's last patient is censored before `time`, as its curve is unknown."""
        has_event = np.any(list(periods.event_masks.values()), axis=0)
        group = np.asarray(periods.stratum)
        last_exit, last_censoring = np.zeros((2, self._group_count))
        np.maximum.at(last_exit, group, periods.end)
        np.maximum.at(last_censoring, group[~has_event], periods.end[~has_event])
        is_unknown = (last_exit * ROUNDING_FACTOR < time) & (last_censoring == last_exit)
        if is_unknown.any():
            raise FitError(
                "horizon past follow-up",
                f"Follow-up ends at {last_exit[is_unknown].min():g} in one arm or in one of its "
                f"strata, before the estimand's time={time:g}. Reduce `time`.",
            )

    def _bin_baselines(self) -> None:
        """Set each cause's baseline increments by group and bin, and its ratios by arm."""
        regression = self._regression
        times = np.unique(np.concatenate([x.times for x in regression.periods.events.values()]))
        bin_count = min(len(times), _MAX_BIN_COUNT)
        bins = np.arange(len(times)) * bin_count // len(times)
        self.bin_times: FloatArray = np.bincount(bins, times) / np.bincount(bins)
        self._increments = np.zeros((len(regression.processes), self._group_count, bin_count))
        self._ratios = np.empty((len(regression.processes), 2, len(self._strata)))
        self._bin_indices = []
        for cause, (likelihood, indices) in enumerate(regression.processes):
            theta, events = regression.estimate[indices], likelihood.events
            self._bin_indices.append(bins[times.searchsorted(events.times)])
            cells = events.strata, self._bin_indices[cause]
            np.add.at(self._increments[cause], cells, likelihood.compute_baseline_increments(theta))
            self._ratios[cause] = np.exp((self._matrices - likelihood.centre) @ theta)

    def _iterate_hazards(self) -> Iterator[tuple[int, slice, FloatArray]]:
        """Yield an arm, a batch of patients, and their hazards by cause, patient and bin."""
        for arm in range(2):
            for start in range(0, len(self._strata), _BATCH_PATIENT_COUNT):
                batch = slice(start, start + _BATCH_PATIENT_COUNT)
                increments = self._increments[:, 2 * self._strata[batch] + arm]
                yield arm, batch, self._ratios[:, arm, batch, None] * increments


def _mark_events(estimand: EventComparison, cohort: Cohort) -> dict[str, BoolArray]:
    """Mark the events of the estimand's cause up to its time, and then those of any others."""
    has_event = (cohort.status > 0) & (cohort.time <= estimand.time * ROUNDING_FACTOR)
    if (cause := getattr(estimand, "cause", None)) is None:
        return {"": has_event}
    if cause not in cohort.causes:
        raise UnsupportedEstimandError(
            f"The cohort has no cause '{cause}'. {suggest_choice(cause, cohort.causes)}"
        )
    is_cause = cohort.status == cohort.causes.index(cause) + 1
    is_competing = has_event & ~is_cause
    return {cause: has_event & is_cause} | ({"": is_competing} if is_competing.any() else {})


def _differentiate_curves(
    hazards: FloatArray, incidence_weights: FloatArray, survival_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return a weighted sum of each patient's curves, and its derivative in each of `hazards`."""
    total = hazards.sum(axis=0) + _MIN_HAZARD
    survival = np.exp(-total.cumsum(axis=1))
    mean_survival = survival * np.expm1(total) / total  # within the bin
    terms = incidence_weights * mean_survival * hazards[0] + survival_weights * survival
    later_terms = terms[:, ::-1].cumsum(axis=1)[:, ::-1] - terms
    within_bin = incidence_weights * (survival - mean_survival) * hazards[0] / total
    derivatives = np.empty_like(hazards)
    derivatives[:] = within_bin - survival_weights * survival - later_terms
    derivatives[0] += incidence_weights * mean_survival
    return terms.sum(axis=1), derivatives


def _solve_log_hazard_ratio(curves: _Curves) -> tuple[float, _Curves]:
    """Return the Cox coefficient of two uncensored arms of equal size, and its gradient."""
    if not (curves.incidence.sum(axis=1) > 0).all():
        raise FitError("infinite estimate", "One arm has no event by the estimand's `time`.")
    survival_before = np.column_stack([np.ones(2), curves.survival[:, :-1]])
    at_risk = (survival_before + curves.survival) / 2
    events, treated_events = curves.incidence.sum(axis=0), curves.incidence[1].sum()

    def compute_treated_proportion(theta: FloatArray) -> FloatArray:
        return np.asarray(at_risk[1] / (at_risk[0] * np.exp(-theta) + at_risk[1]))

    def evaluate(theta: FloatArray) -> NewtonState:
        proportion = compute_treated_proportion(theta)
        value = treated_events * theta[0] - events @ np.log(np.exp([0, *theta]) @ at_risk)
        score = treated_events - events @ proportion
        information = events @ (proportion * (1 - proportion))
        return NewtonState(theta, float(value), np.array([score]), np.array([[-information]]))

    state, converged = maximize(evaluate, evaluate(np.zeros(1)), 1e-6, value_error=1e-12)
    if not converged:
        raise FitError("no convergence", "The marginal hazard ratio has no finite estimate.")
    proportion = compute_treated_proportion(state.predicted_theta)
    by_at_risk = np.array([[1.0], [-1.0]]) * events * proportion * (1 - proportion) / at_risk
    by_survival = (by_at_risk + np.column_stack([by_at_risk[:, 1:], np.zeros(2)])) / 2
    by_incidence = np.array([-proportion, 1 - proportion])
    scale = state.covariance[0, 0]
    return float(state.predicted_theta[0]), _Curves(scale * by_incidence, scale * by_survival)
