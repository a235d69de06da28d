"""Accuracy of predicted risks of one cause by one horizon, and of predicted marker values.

An event exactly on the horizon has happened by it, and a patient censored exactly on it is
event-free. A patient with a competing event is a control. At a tied time, events precede censoring.
"""

import math
from dataclasses import dataclass
from typing import Self, SupportsFloat

import numpy as np
lazy from lifelines.utils import concordance_index, survival_table_from_events

from simstudy.core.arrays import BoolArray, Column, Columns, FloatArray
from simstudy.numerics.newton import NewtonState, maximize

HORIZON_TOLERANCE = 1e-9
"""Relative, so that a time of 0.1 + 0.2 is on a horizon of 0.3."""
_MIN_RISK = 1e-12
"""Keeps the logit of a risk of 0 or 1 finite."""


@dataclass(frozen=True)
class CaseControlWeights:
    """Each patient's weight as a case and as a control."""

    case: FloatArray
    control: FloatArray

    @classmethod
    def from_ipcw(
        cls,
        time: FloatArray,
        has_event: BoolArray,
        is_cause: BoolArray,
        horizon: float,
        uncensored_probability: FloatArray | None = None,
    ) -> Self:
        """Use inverse probability of censoring weights, which assume independent censoring.

        `has_event` marks an event of any cause. `uncensored_probability` is the result of
        `estimate_uncensored_probability`, which several horizons and causes can share.
        """
        if uncensored_probability is None:
            uncensored_probability = estimate_uncensored_probability(time, has_event)
        is_case, is_censored = _classify_outcomes(time, has_event, is_cause, horizon)
        horizon_probability = uncensored_probability[~_is_before_horizon(time, horizon)].max(
            initial=0
        )
        weight = ~is_censored / np.maximum(uncensored_probability, horizon_probability)
        return cls(weight * is_case, weight * ~is_case)

    @classmethod
    def from_true_risk(
        cls,
        time: FloatArray,
        has_event: BoolArray,
        is_cause: BoolArray,
        horizon: float,
        remaining_risk: FloatArray,
    ) -> Self:
        """Count a censored patient as a case with the true `remaining_risk` up to the horizon.

        Only a simulation knows that risk, but it is valid under informative censoring too.
        """
        is_case, is_censored = _classify_outcomes(time, has_event, is_cause, horizon)
        probability = np.where(is_censored, remaining_risk, is_case)
        return cls(probability, 1 - probability)

    @property
    def observed_risk(self) -> float:
        """With censoring weights, this equals the Aalen-Johansen estimate."""
        return float(self.case.mean())


def is_within_horizon(time: FloatArray, horizon: float) -> BoolArray:
    """Whether an event at this time has happened by the horizon."""
    return time <= horizon * (1 + HORIZON_TOLERANCE)


def _is_before_horizon(time: FloatArray, horizon: float) -> BoolArray:
    return time < horizon * (1 - HORIZON_TOLERANCE)


def _classify_outcomes(
    time: FloatArray, has_event: BoolArray, is_cause: BoolArray, horizon: float
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the cases, and of the patients censored before the horizon."""
    is_case = is_cause & is_within_horizon(time, horizon)
    return is_case, ~has_event & _is_before_horizon(time, horizon)


def estimate_uncensored_probability(time: FloatArray, has_event: BoolArray) -> FloatArray:
    """Return the reverse Kaplan-Meier estimate just before each patient's `time`."""
    # KaplanMeierFitter would keep a tied event at risk of censoring, and its confidence bands make
    # it several times slower than the event table that it is built on.
    table = survival_table_from_events(time, has_event)
    at_risk = (table["at_risk"] - table["observed"]).to_numpy()
    probability = np.cumprod(1 - table["censored"].to_numpy()[:-1] / at_risk[:-1])
    return np.asarray(np.append(1.0, probability)[table.index.searchsorted(time)])


def estimate_cumulative_incidence(
    time: FloatArray, has_event: BoolArray, is_cause: BoolArray, horizons: FloatArray
) -> FloatArray:
    """Return the Aalen-Johansen estimate for one cause at each of `horizons`.

    The estimator of lifelines is not used, because it breaks ties at random.
    """
    times, index, counts = np.unique(time, return_inverse=True, return_counts=True)
    at_risk = np.cumsum(counts[::-1])[::-1]
    survival = np.append(1.0, np.cumprod(1 - np.bincount(index, has_event) / at_risk)[:-1])
    incidence = np.append(0.0, np.cumsum(survival * np.bincount(index, is_cause) / at_risk))
    return incidence[times.searchsorted(horizons * (1 + HORIZON_TOLERANCE), "right")]


def compute_auc(risk: FloatArray, outcomes: CaseControlWeights) -> float:
    """Return the weighted probability that a case has a higher risk than a control."""
    _, rank = np.unique(risk, return_inverse=True)
    cases, controls = np.bincount(rank, outcomes.case), np.bincount(rank, outcomes.control)
    self_pairs = outcomes.case @ outcomes.control
    concordant = cases @ (np.cumsum(controls) - controls / 2) - self_pairs / 2
    return _divide_or_nan(concordant, cases.sum() * controls.sum() - self_pairs)


def compute_brier_score(risk: FloatArray, outcomes: CaseControlWeights) -> float:
    """Return the mean squared difference between the outcome, as 0 or 1, and the risk."""
    return float((outcomes.case @ (1 - risk) ** 2 + outcomes.control @ risk**2) / len(risk))


def compute_calibration_slope(risk: FloatArray, outcomes: CaseControlWeights) -> float:
    """Return the logistic slope of the outcome on logit(risk). Under 1, risks are too extreme."""
    risk = np.clip(risk, _MIN_RISK, 1 - _MIN_RISK)
    logit, weight = np.log(risk / (1 - risk)), outcomes.case + outcomes.control
    cases, controls = logit[outcomes.case > 0], logit[outcomes.control > 0]
    if not (len(cases) and len(controls)):
        return math.nan
    if cases.min() >= controls.max() or cases.max() <= controls.min():
        return math.nan  # complete separation, or equal risks
    design = np.stack([np.ones_like(logit), logit])

    def evaluate_likelihood(theta: FloatArray) -> NewtonState:
        predictor = theta @ design
        softplus = np.logaddexp(0, predictor)
        probability = np.exp(predictor - softplus)
        return NewtonState(
            theta,
            float(outcomes.case @ predictor - weight @ softplus),
            design @ (outcomes.case - weight * probability),
            -(design * weight * probability * (1 - probability)) @ design.T,
        )

    start = evaluate_likelihood(np.array([0.0, 1.0]))
    state, converged = maximize(evaluate_likelihood, start, tolerance=1e-4)
    return float((state.theta + state.step)[1]) if converged else math.nan


def compute_risk_scores(risk: FloatArray, outcomes: CaseControlWeights) -> dict[str, float]:
    """Return every score of `risk` by name, with NaN for an undefined one."""
    return {
        "auc": compute_auc(risk, outcomes),
        "brier": compute_brier_score(risk, outcomes),
        "observed_expected": _divide_or_nan(outcomes.observed_risk, risk.mean()),
        "calibration_slope": compute_calibration_slope(risk, outcomes),
    }


def compute_marker_scores(rows: Columns) -> dict[str, float]:
    """Return the accuracy of the columns `mean`, `lower` and `upper` for the column `observed`."""
    observed, predicted = rows["observed"], rows["mean"]
    error, centred = observed - predicted, predicted - predicted.mean()
    mse = np.mean(error**2)
    is_covered = (rows["lower"] <= observed) & (observed <= rows["upper"])
    return {
        "rmse": math.sqrt(mse),
        "mean_error": float(error.mean()),
        "interval_coverage": float(is_covered.mean()),
        "variance_explained": 1 - _divide_or_nan(mse, observed.var()),
        "calibration_slope": _divide_or_nan(centred @ observed, centred @ centred),
    }


def compute_concordance(score: FloatArray, grade: Column) -> float:
    """Return the proportion of pairs of unequal `grade` that `score` orders; ties count half."""
    # lifelines loops in Python over the distinct values of its first argument, and searches a tree
    # of those of its second. So the few grades go second, which is valid because concordant minus
    # discordant pairs is symmetric, and consecutive scores with one grade are merged into a run.
    _, rank, counts = np.unique(score, return_inverse=True, return_counts=True)
    rank_grade = np.where(counts == 1, np.bincount(rank, grade), np.nan)
    run = np.cumsum(np.diff(rank_grade, prepend=np.nan) != 0)[rank]
    pair_count = _count_unequal_pairs(run)
    excess = (2 * concordance_index(run, grade) - 1) * pair_count if pair_count else 0.0
    return (1 + _divide_or_nan(excess, _count_unequal_pairs(grade))) / 2


def _count_unequal_pairs(values: Column) -> int:
    counts = np.unique_counts(values).counts
    return int(len(values) ** 2 - counts @ counts) // 2


def _divide_or_nan(numerator: SupportsFloat, denominator: SupportsFloat) -> float:
    return float(numerator) / float(denominator) if float(denominator) > 0 else math.nan
