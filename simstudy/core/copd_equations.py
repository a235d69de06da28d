"""The published equations for FEV1 in mild to moderate COPD, in litres and years.

The full equation is from Zafari et al., CMAJ 2016 (doi 10.1503/cmaj.151483). Its variances and
extra digits, and the two reduced equations, are from the authors' calculator (resplab/fev1).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.errors import InputError, suggest_choice

EquationName = Literal["full", "no_oconnor", "fev1_alone"]

SMOKING = ("continuous", "intermittent", "sustained")
"""Smoking status after baseline: continued smoking, intermittent or sustained quitting."""
IPRATROPIUM_JUMP = 0.03371
AFTER_BASELINE = "I(time > 0)"

LHS_AGES = (35.0, 60.0)
LHS_YEARS = 11.0
LHS_MEAN_AND_SD = {
    "age": (48.4, 6.8),
    "weight": (75.9, 15.1),
    "height": (1.72, 0.09),
    "fev1": (2.75, 0.63),
    "percent": (78.5, 9.1),
    "oconnor": (-12.73, 23.4),
}
"""The Lung Health Study at baseline, on which the equations were fitted."""


def encode_smoking(smoking: IntArray) -> dict[str, FloatArray]:
    """Convert indices into `SMOKING` to the indicator covariates of an equation."""
    return {name: (smoking == index).astype(float) for index, name in enumerate(SMOKING)}


@dataclass(frozen=True)
class Equation:
    """level + slope t + curvature t^2 + [t > 0] jumps + u0 + u1 t + e.

    Covariates are `age`, `weight`, `height`, `oconnor`, and as 0 or 1 `male` and each of `SMOKING`.
    """

    terms: Mapping[str, tuple[float, float]]
    """Each term's effect on the level and on the slope."""
    curvature: float
    intercept_variance: float
    covariance: float
    slope_variance: float
    error_variance: float
    quitting_jump: float = 0.0

    @property
    def cholesky(self) -> FloatArray:
        """The Cholesky factor of the covariance of (u0, u1)."""
        first, second = self.intercept_variance, self.slope_variance
        matrix = np.array([[first, self.covariance], [self.covariance, second]])
        return np.asarray(np.linalg.cholesky(matrix), dtype=np.float64)

    @property
    def sigma(self) -> float:
        return math.sqrt(self.error_variance)

    def compute_coefficients(
        self, covariates: Columns
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each patient's expected intercept, slope, and jump after quitting."""
        squared = covariates["height"] ** 2
        values = {
            **covariates,
            "intercept": np.ones_like(squared),
            "I(height**2)": squared,
            "age:I(height**2)": covariates["age"] * squared,
        }
        level, slope = np.array(list(self.terms.values())).T @ [values[t] for t in self.terms]
        return level, slope, self.quitting_jump * covariates["sustained"]

    def compute_trajectory(
        self, level: FloatArray, slope: FloatArray, jump: FloatArray, time: FloatArray
    ) -> FloatArray:
        """Return FEV1 at `time` for the given intercept, slope and jump, which broadcast."""
        return level + (slope + self.curvature * time) * time + (time > 0) * jump

    @property
    def coefficients(self) -> dict[str, float]:
        """The fixed effects by the terms of a formula, without ipratropium."""
        levels = {term: level for term, (level, _) in self.terms.items()}
        slopes = {
            f"time:{term}".removesuffix(":intercept"): slope
            for term, (_, slope) in self.terms.items()
        }
        jump = {f"{AFTER_BASELINE}:sustained": self.quitting_jump} if self.quitting_jump else {}
        return levels | slopes | {"I(time**2)": self.curvature} | jump


EQUATIONS: dict[str, Equation] = {
    "full": Equation(
        terms={
            "intercept": (1.4212, -0.1779),
            "age": (-0.00519, 0.002313),
            "male": (0.4625, -0.00886),
            "weight": (-0.00011, 0.000149),
            "height": (-1.7603, 0.07413),
            "I(height**2)": (1.8931, 0.01139),
            "age:I(height**2)": (-0.00820, -0.00092),
            "continuous": (-0.07722, -0.02579),
            "intermittent": (-0.04131, -0.01002),
            "oconnor": (0.002613, 0.000195),
        },
        curvature=-0.00044,
        intercept_variance=0.09728,
        covariance=0.000597,
        slope_variance=0.000749,
        error_variance=0.01703,
        quitting_jump=0.02735,
    ),
    "no_oconnor": Equation(
        terms={
            "intercept": (1.4258, -0.1795),
            "age": (-0.00482, 0.002358),
            "male": (0.4828, -0.00739),
            "weight": (-0.00041, 0.000127),
            "height": (-1.8759, 0.06680),
            "I(height**2)": (1.9527, 0.01565),
            "age:I(height**2)": (-0.00837, -0.00094),
            "continuous": (-0.07634, -0.02552),
            "intermittent": (-0.04159, -0.01023),
        },
        curvature=-0.00044,
        intercept_variance=0.1008,
        covariance=0.000873,
        slope_variance=0.000769,
        error_variance=0.01703,
        quitting_jump=0.02830,
    ),
    "fev1_alone": Equation(
        terms={"intercept": (2.7594, -0.04314)},
        curvature=-0.00093,
        intercept_variance=0.3988,
        covariance=-0.00048,
        slope_variance=0.000941,
        error_variance=0.01724,
    ),
}
"""In decreasing order of the number of covariates."""


def get_equation(name: str) -> Equation:
    if name not in EQUATIONS:
        raise InputError(f"There is no equation '{name}'. {suggest_choice(name, EQUATIONS)}")
    return EQUATIONS[name]
