"""The mixed models that precede a Cox model: their trajectories and their sampling error."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.estimators.cox.columns import Intervals, TimeDependentColumn, Trajectory
from simstudy.estimators.mixed import (
    ClusterOptions,
    MarkerModels,
    Mixed,
    combine_marker_fits,
    concatenate_fits,
)
from simstudy.models.longitudinal import MixedModel, select_measured_visits
from simstudy.numerics.linalg import (
    compute_cross_products,
    sum_kronecker_products,
    whiten_cross_products,
)

_MIXED_OPTION_NAMES = frozenset(["marker", "random", "family", "serial", "cluster"])


def fit_mixed_models(options: ClusterOptions, cohort: Cohort) -> list[Fit[MixedModel]]:
    """Fit each marker's mixed model by REML."""
    shared = {name: value for name, value in options if name in _MIXED_OPTION_NAMES}
    return Mixed(**shared).fit_markers(cohort)


def check_defined_between_visits(model: MixedModel, cohort: Cohort, estimator_name: str) -> None:
    """Raise if the trajectory of `model` needs a column that has values only at visits."""
    known = {"time", *cohort.covariates, *cohort.covariate_paths}
    for name in (*model.fixed.variables, *model.random.variables):
        if name not in known:
            raise InputError(
                f"'{name}' changes from visit to visit, but {estimator_name} needs the trajectory "
                "between visits too. Pass the visits table as `time_varying` (--time-varying), or "
                "use its value at entry."
            )


def build_trajectory_column(
    model: MixedModel, effects: FloatArray, cohort: Cohort
) -> TimeDependentColumn:
    """Return the latent marker, given each patient's random `effects`."""

    def bind(rows: Intervals) -> Trajectory:
        covariates = rows.get_covariates(cohort)
        return partial(model.compute_trajectory, covariates, effects=effects[rows.patient])

    factors = (*model.fixed.factors, *model.random.factors)
    return TimeDependentColumn.from_factors(bind, factors, cohort)


def combine_stages(
    marker_fits: list[Fit[MixedModel]], cox: Fit[None], cohort: Cohort
) -> Fit[MarkerModels]:
    """Return one fit with the parameters of the mixed models and then those of the Cox model."""
    mixed = combine_marker_fits(marker_fits, cohort)
    combined = concatenate_fits([mixed, cox], mixed.model)
    return replace(
        combined,
        estimator=cox.estimator,
        loglik=cox.loglik,
        likelihood=cox.likelihood,
        degrees=cox.df,
        counts={**cox.counts, "visits": mixed.counts["visits"], **combined.counts},
    )


class FirstStage:
    """A mixed model with independent errors, in which a patient's covariance is sigma^2 V.

    V is I + Z R Z', where R is the covariance of the random effects over sigma^2. The parameters
    are beta, the lower triangle of R, and log sigma^2. Arrays have the patient as their last axis.
    """

    def __init__(self, model: MixedModel, cohort: Cohort) -> None:
        self.model = model
        self.visits = select_measured_visits(model.response, cohort)
        self.effect_count = len(model.cholesky)
        self.factor = model.cholesky / model.sigma
        """The Cholesky factor of R."""
        self.columns = model.stack_columns(self.visits)
        """Z, X and the residual r = y - X beta, with a row for each column."""
        self.columns[-1] -= model.beta @ self.columns[self.effect_count : -1]
        self.cross_products = compute_cross_products(
            self.columns, self.effect_count, self.visits.visit_offsets
        )
        """Each patient's Z' [Z X r]."""
        self._total = self.columns[self.effect_count :] @ self.columns[self.effect_count :].T

    def whiten(self, cross_products: FloatArray) -> FloatArray:
        """Convert Z' [Z X r] to Z' V^-1 [Z X r], for any groups of visits."""
        return whiten_cross_products(cross_products, self._total, self.factor)[0]

    def estimate_effects(self, whitened: FloatArray) -> FloatArray:
        """Return the empirical Bayes estimates R Z' V^-1 r, given the result of `whiten`."""
        return self.factor @ self.factor.T @ whitened[:, -1]

    @cached_property
    def directions(self) -> FloatArray:
        """The derivative of R in each entry of its lower triangle."""
        rows, columns = np.tril_indices(self.effect_count)
        directions = np.zeros((len(rows), self.effect_count, self.effect_count))
        directions[range(len(rows)), rows, columns] = 1.0
        directions[range(len(rows)), columns, rows] = 1.0
        return directions

    @cached_property
    def covariance(self) -> FloatArray:
        """The inverse of the expected information of the parameters."""
        whitened, total, _ = whiten_cross_products(self.cross_products, self._total, self.factor)
        zz = whitened[:, : self.effect_count]
        directions = self.directions.reshape(len(self.directions), -1)
        beta, entries = slice(len(self.model.beta)), slice(len(self.model.beta), -1)
        information = np.zeros((beta.stop + len(directions) + 1,) * 2)
        information[beta, beta] = total[:-1, :-1] / self.model.sigma**2
        information[entries, entries] = (
            directions @ sum_kronecker_products(zz, zz) @ directions.T / 2
        )
        information[entries, -1] = directions @ zz.sum(axis=-1).ravel() / 2
        information[-1, entries] = information[entries, -1]
        information[-1, -1] = len(self.visits.visit_time) / 2
        scale = np.outer(*[information.diagonal() ** -0.5] * 2)
        return np.linalg.inv(information * scale) * scale

    def compute_influence(self) -> FloatArray:
        """Return each patient's first-order effect on the estimated parameters."""
        whitened, variance = self.whiten(self.cross_products), self.model.sigma**2
        zz, zr = whitened[:, : self.effect_count], whitened[:, -1]
        patient, patient_count = self.visits.visit_patient, len(self.visits)
        random, others = np.split(self.columns, [self.effect_count])
        residuals = others[-1] - (random * self.estimate_effects(whitened)[:, patient]).sum(axis=0)
        *beta_scores, sum_of_squares = (
            np.bincount(patient, column * residuals, patient_count) / variance for column in others
        )
        entry_scores = np.tensordot(self.directions, zr[:, None] * zr / variance - zz) / 2
        variance_score = (sum_of_squares - np.diff(self.visits.visit_offsets)) / 2
        scores: FloatArray = np.vstack([*beta_scores, entry_scores, variance_score])
        return self.covariance @ scores
