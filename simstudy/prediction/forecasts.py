"""Risks and counts of future events, as arrays, for patients who are event-free at `cohort.time`.

Each result has the estimate and its two limits on the first axis. Without draws the limits are NaN.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.inference import compute_critical_value
from simstudy.core.progress import report_progress
from simstudy.likelihood.posterior import (
    Posterior,
    Tolerance,
    choose_tolerance,
    refine_until_converged,
)
from simstudy.likelihood.rules import QuadratureRule
from simstudy.models.joint import JointModel
from simstudy.models.processes import RECURRENT
from simstudy.prediction.incidence import Incidence
from simstudy.prediction.renewal import RenewalCount
from simstudy.prediction.sampling import ParameterDraws, compute_weighted_quantiles, iterate_samples

_RENEWAL_TOLERANCE = Tolerance(1e-3, 1e-2)


def compute_risks(
    model: JointModel,
    cohort: Cohort,
    horizons: FloatArray,
    draws: ParameterDraws | None = None,
    level: float = 0.95,
) -> FloatArray:
    """Return the risks by (patient, horizon, cause). After several causes comes their total."""
    causes = range(len(model.causes))

    def append_total(risks: FloatArray) -> FloatArray:
        if len(causes) == 1:
            return risks
        return np.concatenate([risks, risks.sum(axis=2, keepdims=True)], axis=2)

    create = partial(
        Incidence, horizons=horizons, hazard_indices=causes, terminal_count=len(causes)
    )
    tolerance = choose_tolerance(model)
    return _summarize(model, cohort, create, append_total, tolerance, draws, level).clip(max=1.0)


def compute_recurrence_probabilities(
    model: JointModel,
    cohort: Cohort,
    horizons: FloatArray,
    draws: ParameterDraws | None = None,
    level: float = 0.95,
) -> FloatArray:
    """Return the probability of a recurrent event before a terminal one, by (patient, horizon)."""
    indices = _list_competing_hazards(model)
    create = partial(
        Incidence, horizons=horizons, hazard_indices=indices, terminal_count=len(indices)
    )
    tolerance = choose_tolerance(model)
    probabilities = _summarize(model, cohort, create, _select_last, tolerance, draws, level)
    return probabilities[..., 0].clip(max=1.0)


def compute_expected_counts(
    model: JointModel,
    cohort: Cohort,
    horizons: FloatArray,
    episode_duration: float,
    draws: ParameterDraws | None = None,
    level: float = 0.95,
) -> FloatArray:
    """Return the expected number of recurrent events while alive, by (patient, horizon)."""
    indices = _list_competing_hazards(model)
    if episode_duration == 0 and not model.hazards[indices[-1]].is_gap_time:
        create = partial(
            Incidence, horizons=horizons, hazard_indices=indices, terminal_count=len(model.causes)
        )
        tolerance = choose_tolerance(model)
        return _summarize(model, cohort, create, _select_last, tolerance, draws, level)[..., 0]
    counts = []
    for horizon in horizons.tolist():
        create_count = partial(RenewalCount, horizon=horizon, episode_duration=episode_duration)
        counts.append(
            _summarize(model, cohort, create_count, _select_last, _RENEWAL_TOLERANCE, draws, level)
        )
    return np.concatenate(counts, axis=2)[..., 0]


def _list_competing_hazards(model: JointModel) -> list[int]:
    return [*range(len(model.causes)), model.processes.index(RECURRENT)]


def _select_last(values: FloatArray) -> FloatArray:
    return values[:, :, -1:]


def _summarize(
    model: JointModel,
    cohort: Cohort,
    create_outcome: Callable[[Posterior], Incidence | RenewalCount],
    select: Callable[[FloatArray], FloatArray],
    tolerance: Tolerance,
    draws: ParameterDraws | None,
    level: float,
) -> FloatArray:
    """Return an outcome's posterior mean by quadrature, and its limits by importance sampling.

    `select` maps its values by (patient, horizon, hazard, point) to those that are reported.
    """
    compute_critical_value(level)

    def compute_scaled_means(indices: IntArray, rule: QuadratureRule) -> FloatArray:
        report_progress(f"Risks: patient {indices[0] + 1:,} of {len(cohort):,}")
        posterior = Posterior(model, cohort.select_patients(indices), rule)
        outcome = create_outcome(posterior)
        inputs = posterior.pack_rows(outcome.rows)
        points, _ = posterior.compute_points(inputs)
        parameters = posterior.data.kernel_parameters.evaluate(model.theta[None])
        means = outcome.evaluate(inputs, parameters, points, is_averaged=True)
        return _scale_for_tolerance(select(means)[..., 0])

    scaled_means, levels = refine_until_converged(model, cohort, compute_scaled_means, tolerance)
    result = np.full((3, *scaled_means.shape), np.nan)
    result[0] = np.where(scaled_means > 1, np.exp(2 * (scaled_means - 1)), scaled_means**2)
    if draws is None or not draws.count:
        return result
    probabilities = np.array([1 - level, 1 + level]) / 2
    for sample in iterate_samples(model, cohort, levels, draws, scaled_means[0].size):
        data, outcome = sample.posterior.data, create_outcome(sample.posterior)
        _, inputs = data.pack_rows(outcome.rows, model.theta, has_marker=False)
        parameters = data.kernel_parameters.evaluate(draws.thetas)
        values = select(outcome.evaluate(inputs, parameters, sample.points, is_averaged=False))
        limits = compute_weighted_quantiles(values, sample.weights, probabilities)
        result[1:, sample.indices] = np.moveaxis(limits, -1, 0)
    return result


def _scale_for_tolerance(values: FloatArray) -> FloatArray:
    """Take the square root, to require more digits of a small risk; above 1, half the logarithm."""
    scaled: FloatArray = np.sqrt(values.clip(0.0, 1.0)) + np.log(values.clip(min=1.0)) / 2
    return scaled
