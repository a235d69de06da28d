"""The linear mixed model, which ignores why measurements end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, cast

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.core.parameters import ParameterKey
from simstudy.core.shared_results import share_within_replicate
from simstudy.estimators.formulas import FormulaOptions, SerialOptions, reduce_visits
from simstudy.estimators.reporting import build_fit, sum_by_cluster
from simstudy.likelihood.mixed import (
    estimate_by_moments,
    estimate_random_effects,
    maximize_profile,
    maximize_serial_profile,
)
from simstudy.likelihood.serial import SerialFilter
from simstudy.likelihood.sufficient_statistics import SufficientStatistics
from simstudy.models.longitudinal import LongitudinalSubmodel, MixedModel, select_measured_visits
from simstudy.models.markers import get_marker_set, make_slices
lazy from simstudy.core.estimands import Estimand
lazy from simstudy.core.inference import Interval
lazy from simstudy.estimators.mixed_estimands import estimate_mixed_estimand

_CLUSTER_NOTE = "With `cluster`, a mixed model's sigma, SDs and correlations have no SE."

type MarkerModels = MixedModel | tuple[MixedModel, ...]


class ClusterOptions(FormulaOptions):
    """The formulas, and the option for cluster-robust SEs."""

    cluster: str | None = None
    """A column of groups of patients, for cluster-robust SEs."""

    def check_fixed_in_time(self, cohort: Cohort, *options: str) -> None:
        """Raise if one of `options` names a time-varying covariate."""
        for option in options:
            if (name := getattr(self, option)) in cohort.covariate_paths:
                raise InputError(f"`{option}` must be fixed in time, and '{name}' varies.")

    def sum_influence(self, influence: FloatArray, cohort: Cohort, used: IntArray) -> FloatArray:
        """Sum the influences of the patients at the indices `used` by cluster."""
        return sum_by_cluster(influence[used], cohort.select_patients(used), self.cluster or "")


class Mixed(SerialOptions, ClusterOptions):
    """A linear mixed model for each marker, fitted by REML or maximum likelihood.

    Several markers have separate mixed models, and the fit's `model` is then a tuple of them.
    """

    needs_rng: ClassVar[bool] = False

    reml: bool = True
    """Whether to maximise the restricted likelihood (REML) instead of the likelihood."""

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[MarkerModels]:
        return combine_marker_fits(self.fit_markers(cohort), cohort)

    def estimate_estimand(
        self, estimand: Estimand, fit: Fit[MarkerModels], cohort: Cohort
    ) -> Interval:
        return estimate_mixed_estimand(estimand, fit, cohort, self.cluster)

    @share_within_replicate
    def fit_markers(self, cohort: Cohort) -> list[Fit[MixedModel]]:
        """Return each marker's fit, with the parameter names that it has among all the markers."""
        self.check_fixed_in_time(cohort, "cluster")
        model = self.resolve_model(cohort.model)
        serial_markers = self.list_serial_markers(model)
        statistics = [
            reduce_visits(cohort, formula, name in serial_markers)
            for name, formula in model.markers.items()
        ]
        keys = _list_marker_keys(*(sums.marker for sums in statistics))
        return [self._fit_marker(*pair, cohort) for pair in zip(statistics, keys, strict=True)]

    def _fit_marker(
        self, statistics: SufficientStatistics, keys: tuple[ParameterKey, ...], cohort: Cohort
    ) -> Fit[MixedModel]:
        marker, markers = statistics.marker, get_marker_set((statistics.marker,), (0.0,))
        # The line search rejects values that are not finite.
        with np.errstate(all="ignore"):
            start = estimate_by_moments(statistics, self.reml)
            if marker.has_serial_errors:
                serial_filter = SerialFilter.from_marker(marker, cohort, statistics.beta)
                profile, state = maximize_serial_profile(start, serial_filter)
            else:
                profile, state = maximize_profile(start)
        model = profile.model
        # Restricted likelihoods compare only between fits with the same fixed effects.
        restriction = f", REML given {' + '.join(sorted(marker.fixed.names))}" if self.reml else ""
        patient_count = statistics.patient_count
        covariance, beta = profile.compute_covariance(state), markers.beta_slices[0]
        counts = {"patients": patient_count, "visits": statistics.visit_count}
        if self.cluster:
            visits = select_measured_visits(marker.response, cohort)
            influence = _compute_beta_scores(model, visits) @ covariance[beta, beta]
            influence = self.sum_influence(influence, cohort, np.unique(visits.visit_patient))
            covariance[beta, beta], counts["clusters"] = influence.T @ influence, len(influence)
        return build_fit(
            markers,
            model.theta,
            covariance,
            range(beta.stop, len(keys)) if self.cluster else (),
            keys=keys,
            notes=(_CLUSTER_NOTE,) if self.cluster else (),
            estimator="mixed",
            loglik=profile.log_likelihood,
            likelihood=marker.response + restriction,
            counts=counts,
            model=model,
        )


@lru_cache(maxsize=256)
def _list_marker_keys(*submodels: LongitudinalSubmodel) -> list[tuple[ParameterKey, ...]]:
    """Split the parameter keys of a model with independent markers by marker."""
    markers = get_marker_set(submodels, (0.0,) * len(submodels), True)
    effect_counts = [len(marker.random.names) for marker in submodels]
    correlations = make_slices(
        [count * (count - 1) // 2 for count in effect_counts],
        markers.cholesky_slice.start + sum(effect_counts),
    )
    return [
        (*(x for x in markers.keys if x.block != "corr" and x.marker == label), *markers.keys[rows])
        for label, rows in zip(markers.labels, correlations, strict=True)
    ]


def _compute_beta_scores(model: MixedModel, visits: Cohort) -> FloatArray:
    """Return each patient's X' V^-1 r, or X' R^-1 (r - Z u) / sigma^2 at the posterior mean u."""
    effects, _ = estimate_random_effects(model, visits)
    stacked, patient = model.stack_columns(visits), visits.visit_patient
    if model.serial:
        serial_filter = SerialFilter(stacked, len(model.random.names), visits)
        stacked = serial_filter.compute_sums(model.serial, by_visit=True).whitened[0]
    random, fixed = np.split(stacked[:-1], [len(model.random.names)])
    residuals = stacked[-1] - model.beta @ fixed - np.vecdot(random.T, effects[patient])
    sums = [np.bincount(patient, column * residuals, len(visits)) for column in fixed]
    return np.asarray(np.column_stack(sums) / model.sigma**2)


def combine_marker_fits(fits: list[Fit[MixedModel]], cohort: Cohort) -> Fit[MarkerModels]:
    """Return the separate mixed models of all markers as one fit."""
    if len(fits) == 1:
        return cast("Fit[MarkerModels]", fits[0])
    # Visit indices in place of the times show which visits each marker retains.
    indexed = replace(cohort, visit_time=np.arange(len(cohort.visit_time), dtype=float))
    selections = [select_measured_visits(fit.model.response, indexed).visit_time for fit in fits]
    used = np.unique(np.concatenate(selections).astype(np.int64))
    combined = concatenate_fits(fits, tuple(fit.model for fit in fits))
    patient_count = len(np.unique(cohort.visit_patient[used]))
    return replace(
        combined,
        estimator="mixed",
        loglik=sum(fit.loglik for fit in fits),
        likelihood="; ".join(sorted(fit.likelihood for fit in fits)),
        counts={"patients": patient_count, "visits": len(used), **combined.counts},
    )


def concatenate_fits(fits: Sequence[Fit[Any]], model: MarkerModels) -> Fit[MarkerModels]:
    """Concatenate the parameters and notes of `fits`. Their cross-covariance is not estimated."""
    blocks = make_slices([len(fit.keys) for fit in fits])
    covariance = np.full((blocks[-1].stop,) * 2, np.nan)
    for fit, block in zip(fits, blocks, strict=True):
        covariance[block, block] = fit.covariance
    estimate, se, lower, upper = np.concatenate(
        [(x.estimate, x.se, x.lower, x.upper) for x in fits], axis=1
    )
    cluster_counts = [fit.counts["clusters"] for fit in fits if "clusters" in fit.counts]
    return Fit(
        tuple(name for fit in fits for name in fit.parameters),
        estimate,
        se,
        lower,
        upper,
        covariance,
        notes=tuple(dict.fromkeys(note for fit in fits for note in fit.notes)),
        counts={"clusters": min(cluster_counts)} if cluster_counts else {},
        model=model,
        keys=tuple(key for fit in fits for key in fit.keys),
    )
