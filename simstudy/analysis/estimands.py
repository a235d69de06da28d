"""`simstudy.estimate_estimand`: an estimand from a fit to the user's cohort."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simstudy.analysis.fits import CohortFit
from simstudy.core.errors import FitError, InputError
from simstudy.core.estimands import ArmComparison, Estimand, parse_estimand
from simstudy.core.inference import Interval
from simstudy.plugins.estimands import EstimandAnalysis


def estimate_estimand(
    fit: CohortFit, estimand: Estimand | Mapping[str, Any], *, seed: int = 0
) -> Interval:
    """Estimate a comparison of arms, or a linear contrast of parameters.

    Parameters
    ----------
    fit
        A result of `simstudy.fit`. Predictions are averaged over its cohort's covariates.
    estimand
        A record such as ``MeanDifference(time=2)``, or a dict with the keys of a study file's
        estimand.
    seed
        For an estimator that draws random numbers, if the strategy needs a second fit.

    Returns
    -------
    Interval
        The estimate, its SE and its 95% limits. A marginal hazard ratio is on the log scale.

    Raises
    ------
    UnsupportedEstimandError
        If the fit's estimator or model cannot target the estimand.
    InputError
        If the estimand is invalid, or its time is after the end of all follow-up.
    FitError
        If the fit has not converged, or the data give no estimate.
    """
    estimand = parse_estimand(estimand)
    if not isinstance(fit, CohortFit) or fit.method is None or fit.cohort is None:
        raise InputError("`fit` must be a result of simstudy.fit, since it needs the cohort.")
    if not fit.converged:
        raise FitError(fit.reason or "not converged", "The fit has no estimands.", fit)
    if isinstance(estimand, ArmComparison) and estimand.time > (end := fit.cohort.time.max()):
        raise InputError(
            f"The estimand's `time` is {estimand.time:g}, and follow-up ends at {end:g}. Give a "
            "time within follow-up, in the fit's unit."
        )
    analysis = EstimandAnalysis(fit.method, fit, fit.cohort, np.random.default_rng(seed))
    return analysis.estimate(estimand)
