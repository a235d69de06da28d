"""Differences between arms in a marker's mean, from a mixed model's fixed effects."""

import math
from typing import Any

import numpy as np

from simstudy.core.cohort import Cohort
from simstudy.core.estimands import Estimand, MeanDifference, UnsupportedEstimandError
from simstudy.core.fit import Fit
from simstudy.core.inference import Interval
from simstudy.estimators.standardisation import (
    compute_design_differences,
    select_marker,
    standardise_linear_predictor,
)


def estimate_mixed_estimand(
    estimand: Estimand, fit: Fit[Any], cohort: Cohort, cluster: str | None = None
) -> Interval:
    """Estimate a `MeanDifference` from a fit whose `model` is a mixed model, or one per marker.

    `cluster` is the covariate by which the fit's SEs are clustered. Other estimands, and the
    strategy "while_alive", raise `UnsupportedEstimandError`.
    """
    if not isinstance(estimand, MeanDifference) or estimand.strategy == "while_alive":
        raise UnsupportedEstimandError(
            "A mixed model has no model of survival, which this estimand needs. Use `joint`."
        )
    assert fit.covariance is not None
    models = fit.model if isinstance(fit.model, tuple) else (fit.model,)
    model = models[select_marker(estimand, [x.response for x in models])]
    label = model.response if len(models) > 1 else ""
    beta = np.flatnonzero([key.block == "marker" and key.marker == label for key in fit.keys])
    return standardise_linear_predictor(
        compute_design_differences(model.fixed, estimand, cohort),
        fit.estimate[beta],
        fit.covariance[np.ix_(beta, beta)],
        fit.counts["clusters"] - 1 if cluster else math.inf,
        cohort.covariates[cluster] if cluster else None,
    )
