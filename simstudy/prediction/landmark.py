"""Risks from landmark Cox models that are fitted for one landmark time."""

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError
from simstudy.core.model import Model
from simstudy.estimators.cox.landmark import Landmark
from simstudy.prediction.history import truncate_follow_up


def select_landmark_patients(cohort: Cohort, now: float) -> Cohort:
    """Select the patients who have a measurement by `now`, and are followed beyond it."""
    visit_counts = np.diff(truncate_follow_up(cohort, now).visit_offsets)
    if not len(indices := np.flatnonzero((visit_counts > 0) & (cohort.time > now))):
        raise FitError("nobody at risk", f"No measured patient is followed past now={now:g}.")
    return cohort.select_patients(indices)


def predict_landmark_risks(
    model: Model, training: Cohort, test: Cohort, now: float, horizons: FloatArray, competing: bool
) -> FloatArray:
    """Return risks by (test patient, horizon, cause), from Cox fits censored at each horizon.

    The covariates are those of the hazard formula at `now`, and the latest measurements.
    """
    estimator = Landmark(marker=model.marker, hazard=model.hazard, competing=competing)
    return predict_by_horizon(estimator, training, test, now, horizons)


def predict_by_horizon(
    estimator: Landmark, training: Cohort, test: Cohort, now: float, horizons: FloatArray
) -> FloatArray:
    """Return `predict_landmark_risks` for the other options of `estimator`."""
    risks = []
    for horizon in horizons.tolist():
        fit = estimator.model_copy(update={"landmark": (now,), "horizon": horizon}).fit(training)
        risks.append(fit.model.compute_risks(test, now, np.array([horizon])))
    return np.concatenate(risks, axis=1)
