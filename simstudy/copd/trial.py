"""The sample size of a trial to detect a slower decline in FEV1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.copd_equations import LHS_YEARS, get_equation
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.models.longitudinal import MixedModel
from simstudy.numerics.linalg import condition_normal

_NORMAL = NormalDist()
_MAX_EFFECT = 0.5  # litres a year; a larger effect was given in mL


@dataclass(frozen=True)
class SampleSize:
    """The result of `sample_size`, for a trial with two equal arms.

    Attributes
    ----------
    per_arm
        The number of patients in each arm.
    power
        The power with `per_arm` patients.
    se
        The SE of the difference in slopes, in the units of the effect.
    """

    per_arm: int
    power: float
    se: float

    @property
    def total(self) -> int:
        return 2 * self.per_arm


def sample_size(
    effect: float,
    visits: Sequence[float],
    *,
    power: float | None = None,
    per_arm: int | None = None,
    alpha: float = 0.05,
    dropout: float = 0.0,
    model: str | Fit = "full",
) -> SampleSize:
    """Compute the sample size for a given power, or the power for a given sample size.

    The analysis is a linear mixed model with a random intercept and slope, in which the arms have
    a common mean at baseline, and a two-sided Wald test of the difference in slopes.

    Parameters
    ----------
    effect
        The difference in slopes, in litres a year.
    visits
        The visit times, in years from randomisation.
    power
        The target power; 0.8 unless `per_arm` is given.
    per_arm
        The number of patients in each arm, to compute the power.
    alpha
        The two-sided significance level.
    dropout
        The yearly hazard of dropout, which is independent of FEV1.
    model
        The source of the variances: the name of a published equation, or a fitted mixed model,
        whose units then apply to `effect` and `visits`.

    Returns
    -------
    SampleSize
        The patients `per_arm` and in `total`, and the `power`.

    Raises
    ------
    InputError
        If an argument is out of range, both `power` and `per_arm` are given, or `model` does not
        have exactly a random intercept and slope.
    """
    times = np.sort(np.asarray(visits, dtype=float).ravel())
    max_time = 2 * LHS_YEARS if isinstance(model, str) else np.finfo(float).max
    if not (len(times) and times[0] >= 0 and 0 < times[-1] <= max_time):
        raise InputError("visits must be years from randomisation, such as [0, 1, 2, 3].")
    if not (0 < alpha < 1 and 0 <= dropout <= 1 and math.isfinite(effect)):
        raise InputError("alpha and dropout must be from 0 to 1, such as 0.05, and effect finite.")
    if isinstance(model, str) and abs(effect) > _MAX_EFFECT:
        raise InputError(f"effect is in litres a year: 15 mL is 0.015. It cannot be {effect:g}.")
    # With arms coded -1/2 and 1/2, the effect's column is orthogonal to the common columns.
    pair_variance = 2 / _compute_slope_information(times, dropout, model)
    z_critical = _NORMAL.inv_cdf(1 - alpha / 2)
    if per_arm is None:
        power = 0.8 if power is None else power
        if not alpha < power < 1 or effect == 0:
            raise InputError("Give an effect other than 0, and a power between alpha and 1.")
        per_arm = math.ceil(pair_variance * ((z_critical + _NORMAL.inv_cdf(power)) / effect) ** 2)
    elif power is not None or not per_arm >= 1:
        raise InputError("Give either power, or per_arm as a count of patients.")
    se = math.sqrt(pair_variance / per_arm)
    achieved_power = _NORMAL.cdf(effect / se - z_critical) + _NORMAL.cdf(-effect / se - z_critical)
    return SampleSize(per_arm, achieved_power, se)


def _get_variance_components(source: str | Fit) -> tuple[FloatArray, float]:
    """Return the Cholesky factor of the random effects' covariance, and the error SD."""
    if isinstance(source, str):
        equation = get_equation(source)
        return equation.cholesky, equation.sigma
    model = source.model if isinstance(source, Fit) else source
    if not isinstance(model, MixedModel) or model.random.names != ("intercept", "time"):
        raise InputError(
            "model must be a fitted mixed model of one marker, with a random intercept and slope."
        )
    return model.cholesky, model.sigma


def _compute_slope_information(times: FloatArray, dropout: float, model: str | Fit) -> float:
    """Return one patient's t' V^-1 t, averaged over the last visit before dropout."""
    cholesky, sigma = _get_variance_components(model)
    design = np.column_stack([np.ones_like(times), times])
    gram = np.cumsum(design[:, :, None] * design[:, None, :], axis=0)
    explained, _ = condition_normal(gram, gram[:, 1], cholesky, sigma)
    information = (gram[:, 1, 1] - (gram[:, 1] * explained).sum(axis=1)) / sigma**2
    last_visit_probability = -np.diff(np.exp(-dropout * times), append=0)
    return float(last_visit_probability @ information)
