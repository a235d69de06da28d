"""Conditioning a published equation on a patient's measurements."""

import numpy as np

from simstudy.copd.patients import CopdPatients
from simstudy.core.arrays import Column, FloatArray, IntArray
from simstudy.core.copd_equations import SMOKING, Equation, encode_smoking
from simstudy.models.marker_forecast import MarkerForecast
from simstudy.numerics.linalg import condition_normal


def forecast_published_fev1(
    equation: Equation,
    patients: CopdPatients,
    patient_index: IntArray,
    smoking: IntArray,
    case_index: IntArray,
    time: FloatArray,
) -> MarkerForecast:
    """Forecast FEV1 at `time` for the cases in `case_index`. The two arrays broadcast.

    Case k is patient ``patient_index[k]`` with the smoking behaviour ``smoking[k]``.
    """
    gram, cross, observed_level = _compute_cross_products(equation, patients)
    covariates = {name: column[patient_index] for name, column in patients.covariates.items()}
    level, slope, jump = equation.compute_coefficients(covariates | encode_smoking(smoking))
    # As in the paper, the level of the group predicted for holds at the measurements too.
    gram, shift = gram[patient_index], level - observed_level[patient_index]
    cross = cross[patient_index] - shift[:, None] * gram[:, 0]
    effects = condition_normal(gram, cross, equation.cholesky, equation.sigma)
    expected = equation.compute_trajectory(
        level[case_index],
        slope[case_index],
        (jump + patients.jump[patient_index])[case_index],
        time,
    )
    design = np.stack([np.ones_like(time), time], axis=-1)
    return MarkerForecast.from_posterior(expected, design, effects, case_index, equation.sigma)


def _compute_cross_products(
    equation: Equation, patients: CopdPatients
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each patient's Z'Z and Z'r, and the level from which the residuals r are taken."""
    patient, time = patients.visit_patient, patients.visit_time
    level, slope, jump = equation.compute_coefficients(
        patients.covariates | encode_smoking(patients.smoking)
    )
    # All patients of the Lung Health Study smoked until baseline.
    continuous_codes = np.full_like(patients.smoking, SMOKING.index("continuous"))
    smoker_slope = equation.compute_coefficients(
        patients.covariates | encode_smoking(continuous_codes)
    )[1]
    slope = np.where(time < 0, smoker_slope[patient], slope[patient])
    expected = equation.compute_trajectory(
        level[patient], slope, (jump + patients.jump)[patient], time
    )
    residual = patients.visit_fev1 - expected
    terms = (np.ones_like(time), time, time, time**2, residual, residual * time)
    sums: Column = np.column_stack([np.bincount(patient, term, len(level)) for term in terms])
    return sums[:, :4].reshape(-1, 2, 2), sums[:, 4:], level
