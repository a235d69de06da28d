"""GOLD grades of airflow limitation, from FEV1 as a percentage of the NHANES III value."""

from itertools import pairwise

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.models.marker_forecast import MarkerForecast, Target

ETHNICITIES = ("white", "black", "mexican_american")
NHANES_MAX_AGE = 80
GRADES = {"mild": "Mild", "moderate": "Moderate", "severe": "Severe", "very_severe": "Very severe"}
GRADE_LOWER_BOUNDS = (80.0, 50.0, 30.0)
"""The lowest percentage of predicted in each grade but the last."""

# Hankinson et al. 1999, adults: intercept, age, age^2 and height^2 in m^2, by sex and ethnicity.
_NHANES_COEFFICIENTS = np.array(
    [
        [
            [0.4333, -0.00361, -0.000194, 1.1496],
            [0.3433, -0.01283, -0.000097, 1.0846],
            [0.4529, -0.01178, -0.000113, 1.2154],
        ],
        [
            [0.5536, -0.01303, -0.000172, 1.4098],
            [0.3411, -0.02309, 0.0, 1.3194],
            [0.6306, -0.02928, 0.0, 1.5104],
        ],
    ]
)


def compute_reference_fev1(
    age: FloatArray, height: FloatArray, male: FloatArray, ethnicity: IntArray
) -> FloatArray:
    """Return the NHANES III FEV1 of a healthy adult, in litres. The arguments broadcast.

    `ethnicity` is an index into `ETHNICITIES`. Any other, or an unknown input, gives NaN.
    """
    is_known = ~np.isnan(male) & (ethnicity >= 0) & (ethnicity < len(ETHNICITIES))
    coefficients = _NHANES_COEFFICIENTS[
        np.where(is_known, male, 0).astype(int), np.where(is_known, ethnicity, 0)
    ]
    intercept, linear, quadratic, height_coefficient = np.moveaxis(coefficients, -1, 0)
    litres = intercept + height_coefficient * height**2 + (linear + quadratic * age) * age
    return np.where(is_known & (litres > 0), litres, np.nan)


def compute_grade_probabilities(
    forecast: MarkerForecast, reference: FloatArray, target: Target
) -> dict[str, FloatArray]:
    """Return the probability of each grade, given the `reference` FEV1."""
    cdf = [
        forecast.compute_probability_below(reference * (bound / 100), target)
        for bound in GRADE_LOWER_BOUNDS
    ]
    probabilities = [1 - cdf[0], *(upper - lower for upper, lower in pairwise(cdf)), cdf[-1]]
    return dict(zip(GRADES, probabilities, strict=True))
