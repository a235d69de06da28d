"""Reporting estimates of log sigma and a Cholesky factor as sigma, SDs and correlations."""

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, suggest_choice
from simstudy.core.fit import Fit, FitFields
from simstudy.models.joint import JointSpecification
from simstudy.models.markers import MarkerSet
from simstudy.models.serial_errors import SerialErrors

# A diagonal entry this many SEs from 0 gains under 0.001 in log-likelihood over the boundary.
_BOUNDARY_DISTANCE = 0.05
_MIN_CLUSTERS = 5
_COVARIANCE_NOTE = (
    "The random effects' covariance is on its boundary: an SD is 0 or a correlation is 1 or -1. "
    "Those have no SE; the other SEs hold."
)
_FRAILTY_NOTE = (
    "The frailty's SD is on its boundary of 0, where its association has no meaning. Those have "
    "no SE; the other SEs hold."
)


def build_fit[ModelT](
    layout: MarkerSet | JointSpecification,
    theta: FloatArray,
    covariance: FloatArray,
    unbounded_indices: Sequence[int] = (),
    **fields: Unpack[FitFields[ModelT]],
) -> Fit[ModelT]:
    """Apply the delta method. Parameters on a boundary or at `unbounded_indices` get no SE."""
    markers = layout if isinstance(layout, MarkerSet) else layout.markers
    effects, block = markers.random_effects, markers.cholesky_slice
    estimate, jacobian = layout.to_reported(theta)
    reported, without_se = jacobian @ covariance @ jacobian.T, list(unbounded_indices)

    margins = _BOUNDARY_DISTANCE * np.sqrt(covariance.diagonal())
    is_zero, diagonal = np.abs(theta) <= margins, block.start + effects.diagonal_indices
    if is_zero[diagonal].any():
        is_zero_sd = estimate[block][: len(effects)] <= margins[diagonal]
        without_se += list(block.start + np.flatnonzero(is_zero_sd))
        without_se += range(block.start + len(effects), block.stop)
        fields["notes"] = (*fields.get("notes", ()), _COVARIANCE_NOTE)
    frailty = [] if isinstance(layout, MarkerSet) else layout.frailty_indices
    if frailty and is_zero[frailty[0]]:
        if frailty[0] not in without_se:  # else the estimator has noted its bound
            fields["notes"] = (*fields.get("notes", ()), _FRAILTY_NOTE)
        without_se += frailty
        if is_zero[frailty].all():  # the association would be 0 / 0
            estimate[frailty] = 0.0
    serial_limits = []
    for pair in markers.serial_slices.values():
        inference = SerialErrors(*theta[pair]).compute_inference(covariance[pair, pair])
        without_se += [pair.start + index for index in inference.boundary_indices]
        fields["notes"] = (*fields.get("notes", ()), *inference.notes)
        serial_limits.append((pair, inference))
    if without_se:
        reported[without_se] = reported[:, without_se] = np.nan

    keys = fields["keys"]
    fit = Fit.from_covariance([key.name for key in keys], estimate, reported, **fields)
    for index in (*range(markers.sigma_slice.start, block.stop), *frailty[:1]):
        lower, upper = (-1.0, 1.0) if keys[index].block == "corr" else (0.0, np.inf)
        if index in markers.shape_indices.values():  # its estimate is far from normal
            ratio = np.exp(fit.upper[index] / estimate[index] - 1)
            fit.lower[index], fit.upper[index] = estimate[index] / ratio, estimate[index] * ratio
        fit.lower[index] = max(fit.lower[index], lower)
        fit.upper[index] = min(fit.upper[index], upper)
    for pair, inference in serial_limits:
        fit.lower[pair], fit.upper[pair] = inference.lower, inference.upper
    return fit


def sum_by_cluster(influence: FloatArray, cohort: Cohort, column: str) -> FloatArray:
    """Sum patients' influences by `column`, so that G clusters scale variances by G / (G - 1)."""
    if column == "id" and column not in cohort.covariates:
        raise InputError("For patients as the clusters, give robust=True (--robust).")
    if column not in cohort.covariates:
        raise InputError(
            f"`cluster` names no column '{column}'. {suggest_choice(column, cohort.covariates)}"
        )
    labels, cluster_index = np.unique(cohort.covariates[column], return_inverse=True)
    if len(labels) < _MIN_CLUSTERS:
        raise FitError(
            "too few clusters",
            f"'{column}' has {len(labels)} distinct value(s), and cluster-robust SEs need "
            f"{_MIN_CLUSTERS}. Make it a covariate instead.",
        )
    sums = np.zeros((len(labels), influence.shape[1]))
    np.add.at(sums, cluster_index, influence * math.sqrt(len(labels) / (len(labels) - 1)))
    return sums
