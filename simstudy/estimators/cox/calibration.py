"""Risk-set regression calibration, with SEs that include the first stage."""

from functools import partial

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.fit import Fit
from simstudy.estimators.cox.columns import Intervals, TimeDependentColumn, Trajectory
from simstudy.estimators.cox.first_stage import (
    FirstStage,
    check_defined_between_visits,
    combine_stages,
    fit_mixed_models,
)
from simstudy.estimators.cox.regression import CoxOptions
from simstudy.estimators.cox.solver import CoxRegression
from simstudy.estimators.mixed import MarkerModels
from simstudy.models.longitudinal import MixedModel

_NAME = "regression_calibration"


class RegressionCalibration(CoxOptions):
    """A Cox model on each marker's empirical Bayes value, given the earlier measurements only.

    The SEs of the Cox coefficients include the sampling error of the mixed models.

    References
    ----------
    Tsiatis, DeGruttola and Wulfsohn (1995). Journal of the American Statistical Association 90,
    27-37. Murphy and Topel (1985). Journal of Business and Economic Statistics 3, 370-379.
    """

    def fit(self, cohort: Cohort, rng: np.random.Generator | None = None) -> Fit[MarkerModels]:
        mixed_fits = fit_mixed_models(self, cohort)
        markers = {fit.model.response: CalibratedMarker(fit.model, cohort) for fit in mixed_fits}
        columns = {name: marker.build_column() for name, marker in markers.items()}
        terms = self.build_terms(cohort).add_markers(columns)
        regression = CoxRegression(self.build_periods(cohort, cohort.entry_times), terms)
        first_stage = np.zeros((len(cohort), len(regression.keys)))
        for index, marker in enumerate(markers.values(), len(terms.varying) - len(markers)):
            first_stage += marker.compute_score_influence(regression, index)
        cox = self.build_fit(regression, cohort, _NAME, first_stage @ regression.covariance)
        return combine_stages(mixed_fits, cox, cohort)


class CalibratedMarker:
    """A marker's empirical Bayes trajectory, which each measurement updates."""

    def __init__(self, model: MixedModel, cohort: Cohort) -> None:
        check_defined_between_visits(model, cohort, _NAME)
        self._model, self._cohort = model, cohort
        self._stage = FirstStage(model, cohort)
        self._whitened = self._stage.whiten(self._accumulate_cross_products())
        self._effects = self._stage.estimate_effects(self._whitened).T

    def build_column(self) -> TimeDependentColumn:
        """Return the trajectory as a covariate of the Cox model."""
        factors = (*self._model.fixed.factors, *self._model.random.factors)
        column = TimeDependentColumn.from_factors(self._bind, factors, self._cohort)
        visits = self._stage.visits
        return column._replace(changes=[*column.changes, (visits.visit_patient, visits.visit_time)])

    def compute_score_influence(self, regression: CoxRegression, column_index: int) -> FloatArray:
        """Return each patient's effect on the Cox score through the mixed model's parameters.

        `column_index` is this marker's index among the time-dependent columns of `regression`.
        """
        model, stage, rows = self._model, self._stage, regression.rows
        covariates, history_index = rows.get_covariates(self._cohort), self._find_histories(rows)
        # The derivatives of the score in beta at given effects, and in each row's effects.
        by_beta = np.zeros((len(regression.keys), len(model.beta)))
        by_effects = np.zeros((len(regression.keys), stage.effect_count, len(rows.patient)))
        for likelihood, indices in regression.processes:
            theta = regression.estimate[indices]
            for row_index, time, derivative in likelihood.differentiate_score(theta, column_index):
                fixed, random = (
                    design.evaluate_over_time(covariates, row_index[None], time).transpose(2, 0, 1)
                    for design in (model.fixed, model.random)
                )
                by_beta[indices] += np.tensordot(derivative, fixed, ((1, 2), (1, 2)))
                target = np.ix_(indices, range(stage.effect_count), row_index)
                by_effects[target] += np.einsum("knr,enr->ker", derivative, random)

        # With W = Z' V^-1, the effects R W r change by (I - R W Z) dR W r - R W X dbeta.
        whitened = self._whitened.take(history_index, axis=-1)
        zz, zx, zr = np.split(whitened, [stage.effect_count, -1], axis=1)
        weighted = stage.factor @ stage.factor.T @ by_effects
        by_beta -= np.tensordot(weighted, zx, ((1, 2), (0, 2)))
        by_covariance = (by_effects - (weighted[:, :, None] * zz).sum(axis=1)) @ zr[:, 0].T
        by_entries = np.tensordot(by_covariance, stage.directions, ((1, 2), (1, 2)))
        jacobian: FloatArray = np.hstack([by_beta, by_entries])  # sigma has no effect, given R
        return (jacobian @ stage.compute_influence()[:-1]).T

    def _accumulate_cross_products(self) -> FloatArray:
        """Return Z' [Z X r] for an empty history, and then for the history up to each visit."""
        stage, offsets = self._stage, self._stage.visits.visit_offsets
        sums = np.zeros((stage.effect_count, len(stage.columns), offsets[-1] + 1))
        np.multiply(stage.columns[: stage.effect_count, None], stage.columns, out=sums[..., 1:])
        # Subtracting the previous patient's total restarts the running sum.
        measured = np.flatnonzero(np.diff(offsets))
        sums[..., 1 + offsets[measured[1:]]] -= stage.cross_products[..., measured[:-1]]
        return np.cumsum(sums, axis=-1, out=sums)

    def _find_histories(self, rows: Intervals) -> IntArray:
        """Return the index of the history that is known at the start of each row."""
        visits = self._stage.visits
        visit_keys = Intervals(visits.visit_patient, visits.visit_time).sort_keys
        visit_stop = visit_keys.searchsorted(rows.sort_keys, "right")
        return np.where(visit_stop > visits.visit_offsets[rows.patient], visit_stop, 0)

    def _bind(self, rows: Intervals) -> Trajectory:
        covariates = rows.get_covariates(self._cohort)
        effects = self._effects[self._find_histories(rows)]
        return partial(self._model.compute_trajectory, covariates, effects=effects)
