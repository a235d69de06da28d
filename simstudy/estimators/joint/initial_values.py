"""Starting values for a joint fit."""

import math

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.likelihood.data import JointData
from simstudy.likelihood.marker_data import MarkerData
from simstudy.likelihood.mixed import (
    condition_random_effects,
    estimate_by_moments,
    maximize_serial_profile,
)
from simstudy.models.longitudinal import MixedModel

# Each is away from a boundary, where the gradient would vanish.
_INITIAL_SHAPES = {"df": 6.0, "size": 3.0}
_INITIAL_LOG_SIGMA_SD = 0.25
_INITIAL_FRAILTY_SD = 0.5


def compute_initial_theta(data: JointData) -> FloatArray:
    """Return moment estimates of the mixed models, and constant hazards that ignore the markers."""
    specification, markers = data.specification, data.specification.markers
    models = [_estimate_mixed_model(marker) for marker in data.marker_data]
    theta = np.zeros(len(specification.keys))
    theta[: markers.sigma_slice.start] = np.concatenate([model.beta for model in models])
    for marker, index in markers.sigma_indices.items():
        theta[index] = math.log(models[marker].sigma)
    for index in markers.shape_indices.values():
        theta[index] = math.log(_INITIAL_SHAPES[markers.keys[index].term])
    for marker, block in markers.serial_slices.items():
        theta[block] = models[marker].errors
    cholesky = _INITIAL_LOG_SIGMA_SD * np.eye(len(markers.random_effects))
    block = slice(markers.effect_slices[-1].stop)
    cholesky[block, block] = _combine_factors(data, models)
    theta[markers.cholesky_slice] = cholesky[markers.random_effects.entry_indices]
    for hazard, block, history in zip(
        specification.hazards, specification.hazard_slices, data.histories, strict=True
    ):
        log_rate = math.log(len(history.event_time) / (history.end - history.start).sum())
        theta[block][hazard.level_mask] = log_rate
    theta[specification.frailty_indices[:1]] = _INITIAL_FRAILTY_SD
    return theta


def _estimate_mixed_model(data: MarkerData) -> MixedModel:
    profile = estimate_by_moments(data.statistics, reml=False)
    if data.marker.has_serial_errors:
        profile, _ = maximize_serial_profile(profile, data.serial_filter)
    return profile.model


def _combine_factors(data: JointData, models: list[MixedModel]) -> FloatArray:
    """Return a Cholesky factor for all markers, by one EM step from independent ones."""
    if len(models) == 1:
        return models[0].cholesky
    markers = data.specification.markers
    posteriors = list(map(condition_random_effects, models, data.statistics, strict=True))
    means = np.hstack([mean for mean, _ in posteriors])
    second_moments = means.T @ means / len(means)
    covariance = second_moments * (not markers.is_block_diagonal)
    for block, (_, variances) in zip(markers.effect_slices, posteriors, strict=True):
        covariance[block, block] = second_moments[block, block] + variances.mean(axis=0)
    return np.linalg.cholesky(covariance)
