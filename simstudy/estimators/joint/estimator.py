"""The joint model, fitted by maximum likelihood."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.estimators.joint import checks
from simstudy.estimators.joint.optimizer import JointMaximum, JointOptimizer
from simstudy.estimators.joint.options import JointOptions
from simstudy.estimators.joint.penalties import MAX_EFFECT_ASSOCIATION, MAX_LOG_HAZARD_SD
from simstudy.estimators.joint.profile import find_profile_limit
from simstudy.estimators.joint.specification import build_joint_data
from simstudy.estimators.reporting import build_fit, sum_by_cluster
from simstudy.likelihood.data import JointData
from simstudy.models.hazard import FRAILTY_SD
from simstudy.models.joint import JointModel
from simstudy.models.markers import LOG_SIGMA
from simstudy.models.processes import DROPOUT, RECURRENT, VISITS
from simstudy.models.serial_errors import SerialErrors
lazy from simstudy.core.estimands import Estimand
lazy from simstudy.core.inference import Interval
lazy from simstudy.estimators.joint_estimands import estimate_joint_estimand

_MIN_SERIAL_PROPORTION = 0.01  # below it the range is arbitrary


class Joint(JointOptions):
    """A mixed model for the marker, and hazards that depend on its latent trajectory."""

    needs_rng: ClassVar[bool] = False

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[JointModel]:
        with np.errstate(all="ignore"):  # the line search rejects values that are not finite
            maximum = self.find_maximum(cohort)
            fit = self._build_fit(maximum)
            for name in self.profile:
                _set_profile_interval(fit, maximum, fit.get_index(name))
        return fit

    def estimate_estimand(
        self, estimand: Estimand, fit: Fit[JointModel], cohort: Cohort
    ) -> Interval:
        """Standardise the fitted model over the patients of `cohort`."""
        return estimate_joint_estimand(estimand, fit.model, cohort, self.cluster)

    def find_maximum(self, cohort: Cohort) -> JointMaximum:
        """Specify the model on `cohort`, check it, and maximise its likelihood."""
        data = build_joint_data(self, cohort)
        formulas = self.resolve_model(cohort.model).markers.values()
        for hazard, history in zip(data.specification.hazards, data.histories, strict=True):
            for index, formula in enumerate(formulas):
                if not formula.has_centre:
                    checks.check_centre_is_absorbed(hazard, index, cohort)
            if hazard.process == VISITS:
                checks.check_visits_are_unscheduled(history)
        return JointOptimizer(data, self.nodes).find_maximum()

    def _build_fit(self, maximum: JointMaximum) -> Fit[JointModel]:
        data, state = maximum.likelihood.data, maximum.state
        specification, cohort = data.specification, data.cohort
        theta, covariance = state.predicted_theta, state.covariance
        extra_counts = {}
        if self.robust or self.cluster:
            influence = maximum.likelihood.compute_scores(theta) @ covariance
            if self.cluster:
                influence = sum_by_cluster(influence, cohort, self.cluster)
                extra_counts["clusters"] = len(influence)
            covariance = influence.T @ influence
        model = build_model(data, theta, covariance)
        event_count = sum(
            len(history.event_time) for history in data.histories[: len(model.causes)]
        )
        if RECURRENT in model.processes:
            history = data.histories[model.processes.index(RECURRENT)]
            extra_counts["recurrent events"] = len(history.event_time)
        responses = ", ".join(
            x.response + " (discrete)" * (not x.family.has_sigma)
            for x in specification.markers.submodels
        )
        outcomes = f"{responses} and {', '.join(model.processes)}"
        return build_fit(
            specification,
            theta,
            covariance,
            maximum.bounded_indices,
            notes=tuple(iterate_notes(maximum, event_count)),
            keys=specification.keys,
            estimator="joint",
            loglik=maximum.log_likelihood,
            likelihood=outcomes + " given entry" * data.is_left_truncated,
            converged=maximum.converged,
            reason="" if maximum.converged else "quadrature did not settle",
            counts={
                "patients": len(cohort),
                "visits": len(cohort.visit_time),
                "events": event_count,
            }
            | extra_counts,
            model=model,
        )


def build_model(data: JointData, theta: FloatArray, covariance: FloatArray) -> JointModel:
    """Return the model with these estimates, and with the times that `data` covers."""
    follow_up, first_entry = float(data.cohort.time.max()), float(data.histories[0].start.min())
    return JointModel(data.specification, theta, covariance, follow_up, first_entry)


def iterate_notes(maximum: JointMaximum, event_count: int) -> Iterator[str]:
    data = maximum.likelihood.data
    for hazard in data.specification.hazards:
        if hazard.baseline.flat_until:
            yield (
                f"The baseline hazard of '{hazard.process}' is held constant before the first "
                f"entry, at {hazard.baseline.flat_until:.4g}. Its fitted curve is too steep to "
                "extend back to 0."
            )
    for index, pair in data.specification.markers.serial_slices.items():
        errors = SerialErrors(*maximum.state.predicted_theta[pair])
        if errors.serial > _MIN_SERIAL_PROPORTION and errors.range > data.cohort.time.max():
            yield (
                f"The serial errors of {data.specification.markers.submodels[index].response} have "
                "a range longer than follow-up, so they resemble a random intercept that the "
                "hazard does not see. The associations are then imprecise, and sigma more so than "
                "its SE says. Compare a fit without `serial`."
            )
    bounded = [data.specification.keys[index] for index in maximum.bounded_indices]
    for key in (key for key in bounded if key.block == "errors"):
        limit = "normal" if key.term == "df" else "Poisson"
        yield (
            f"{key.name} is on its boundary: the measurements vary no more than {limit} ones. It "
            "has no SE; the other SEs hold."
        )
    for key in (key for key in bounded if key.term == LOG_SIGMA):
        yield (
            f"{key.name} is held on its boundary of {MAX_EFFECT_ASSOCIATION:g} or "
            f"-{MAX_EFFECT_ASSOCIATION:g}, as when patients' error SDs hardly differ. It has no "
            "SE; the other SEs hold."
        )
    if FRAILTY_SD in bounded:
        yield (
            "The frailty is on its boundary: its SD is close to 0, and its association is held "
            f"within {MAX_EFFECT_ASSOCIATION:g} of 0. Those have no SE; the other SEs hold."
        )
    for process in sorted({key.process for key in bounded} & {DROPOUT, VISITS}):
        yield (
            f"The hazard of '{process}' is on its boundary: the marker nearly determines its "
            "times, and the association is held where it gives the log hazard an SD of "
            f"{MAX_LOG_HAZARD_SD:g}. Its parameters have no SE; the other SEs hold."
        )
    if excluded_count := np.count_nonzero(data.cohort.status) - event_count:
        yield f"{excluded_count:,} event(s) after no time at risk are left out."


def _set_profile_interval(fit: Fit[JointModel], maximum: JointMaximum, index: int) -> None:
    key = fit.keys[index]
    if index not in maximum.likelihood.data.specification.regular_indices:
        raise InputError(f"Profile intervals are for coefficients and sigma, not for '{key.name}'.")
    if index not in maximum.bounded_indices:
        limits = [
            find_profile_limit(maximum.objective, maximum.state, index, side) for side in (-1, 1)
        ]
        fit.lower[index], fit.upper[index] = np.exp(limits) if key.block == "sigma" else limits
