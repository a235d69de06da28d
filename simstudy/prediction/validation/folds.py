"""Out-of-fold dynamic predictions of risk."""

from collections.abc import Mapping

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError
from simstudy.core.protocols import Estimator
from simstudy.estimators.cox.landmark import Landmark
from simstudy.models.joint import JointModel
from simstudy.prediction.forecasts import compute_risks
from simstudy.prediction.history import truncate_history
from simstudy.prediction.landmark import predict_by_horizon


def assign_folds(cohort: Cohort, fold_count: int, rng: np.random.Generator) -> IntArray:
    """Assign patients to folds at random, balancing each outcome. Row order has no effect."""
    order = rng.permutation(cohort.ids.astype(str).argsort())
    order = order[cohort.status[order].argsort(kind="stable")]
    folds = np.empty(len(cohort), np.int64)
    folds[order] = np.arange(len(cohort)) % fold_count
    return folds


def predict_fold(
    estimator: Estimator,
    training: Cohort,
    tests: Mapping[float, Cohort],
    horizons: FloatArray,
    rng: np.random.Generator,
) -> dict[float, FloatArray]:
    """Fit `training`, and return each landmark's risks by test patient, horizon and cause."""
    if isinstance(estimator, Landmark):
        return {
            now: predict_by_horizon(estimator, training, test, now, horizons)
            for now, test in tests.items()
        }
    fit = estimator.fit(training, rng)
    if not (fit.converged and isinstance(model := fit.model, JointModel)):
        raise FitError(fit.reason or "not converged", "Simplify the model, or use more `folds`.")
    return {
        now: compute_risks(model, truncate_history(model, test, now), horizons)[0]
        for now, test in tests.items()
    }
