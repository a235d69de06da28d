"""The cystic fibrosis generator: FEV1, and the time to transplant or death."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from simstudy.core.cohort import Cohort
from simstudy.core.estimands import EstimandTruth, TrialEstimand
from simstudy.core.model import Model
from simstudy.core.options import Options
from simstudy.simulation.calibration import calibrate_rates, compute_proportions
from simstudy.simulation.default_model import build_default_model
from simstudy.simulation.description import describe_mechanism
from simstudy.simulation.estimand_truths import compute_estimand_truth
from simstudy.simulation.latent_state import LatentState
from simstudy.simulation.mechanism import Mechanism, MechanismBuilder
from simstudy.simulation.sampling import draw_cohort
from simstudy.simulation.scenario import ScenarioSpec
from simstudy.simulation.truths import TruthMatcher


class CysticFibrosis(ScenarioSpec):
    """The generator of cystic fibrosis cohorts from a joint model.

    Parameters
    ----------
    **options
        The keys on the manual's page "Scenarios". An omitted key has its value in the reference
        design, which is a teaching example and not an estimate from patients.

    Raises
    ------
    ValueError
        If a key is unknown, or the keys are inconsistent. `parse` raises `InputError`.
    """

    @model_validator(mode="after")
    def _validate_mechanism(self) -> Self:
        self._get_cached().model  # noqa: B018 - building the model validates the keys
        return self

    def simulate(self, rng: np.random.Generator) -> Cohort:
        """Draw one cohort.

        Parameters
        ----------
        rng : numpy.random.Generator
            The only source of randomness.

        Returns
        -------
        Cohort
            The data, with default formulas in `model` and latent values in `truth`.

        Raises
        ------
        InputError
            If a target proportion is unattainable, or a plug-in returns invalid values.
        """
        cached = self._get_cached()
        cohort, patients = draw_cohort(cached.calibrated, rng, self.patients)
        truth = LatentState(self, cached.calibrated, patients)
        return replace(cohort, model=cached.model, truth=truth)

    def truth(self, parameters: Sequence[str]) -> Mapping[str, float]:
        """Return the true values of a fit's parameters.

        Parameters
        ----------
        parameters : sequence of str
            All parameter names of one fit, because an estimand depends on the other terms. A run
            passes `FittedParameters`, whose estimator gives the response, centre, lag and knots.

        Returns
        -------
        mapping of str to float
            The parameters that have a true value.
        """
        cached = self._get_cached()
        return TruthMatcher(cached.calibrated, cached.model, parameters).compute_truths()

    def compute_estimand_truth(self, estimand: TrialEstimand) -> EstimandTruth:
        """Compute the true value of a comparison between arms.

        Parameters
        ----------
        estimand : MeanDifference, MarginalHazardRatio, RiskDifference or RmstDifference
            The comparison, with its time and its strategy for intercurrent events.

        Returns
        -------
        EstimandTruth
            The value for 50,000 patients who are simulated in both arms, and its Monte Carlo SE.
            Every call gives the same result.

        Raises
        ------
        UnsupportedEstimandError
            If the scenario has delayed entry, or no events for a hazard ratio.
        InputError
            If the estimand names an unknown covariate, level, marker or cause.
        """
        cached = self._get_cached()
        if estimand not in cached.estimand_truths:
            cached.estimand_truths[estimand] = compute_estimand_truth(cached.calibrated, estimand)
        return cached.estimand_truths[estimand]

    def compute_proportions(self) -> dict[str, float]:
        """Compute the expected proportions of patients with each outcome.

        Returns
        -------
        dict of str to float
            The proportions for `events`, each competing cause, `censoring` and `dropout`.
        """
        mechanism = self._get_cached().calibrated
        proportions = compute_proportions(mechanism)
        events = sum(proportions[cause] for cause in mechanism.causes)
        return {"events": events} | {n: p for n, p in proportions.items() if n != "event"}

    def describe(self) -> Sequence[str]:
        """Describe the mechanism, with its calibrated rates.

        Returns
        -------
        sequence of str
            Sentences for a report.
        """
        return list(describe_mechanism(self._get_cached().calibrated, self.patients))

    def _get_cached(self) -> _CachedScenario:
        """Look up by value: `model_copy` would copy an attribute cache to a different scenario."""
        return _intern(_CachedScenario(_make_hashable({**vars(self), "patients": None}), self))


@dataclass(frozen=True)
class _CachedScenario:
    """Lazily computed values, shared by scenarios that differ only in `patients`."""

    key: Hashable
    scenario: ScenarioSpec = field(compare=False)
    estimand_truths: dict[TrialEstimand, EstimandTruth] = field(default_factory=dict, compare=False)

    @cached_property
    def mechanism(self) -> Mechanism:
        return MechanismBuilder(self.scenario).build()

    @cached_property
    def model(self) -> Model:
        return build_default_model(self.mechanism)

    @cached_property
    def calibrated(self) -> Mechanism:
        return calibrate_rates(self.mechanism)


@lru_cache(maxsize=1024)
def _intern(cached: _CachedScenario) -> _CachedScenario:
    """Return the first instance that equals `cached`."""
    return cached


def _make_hashable(value: Any) -> Hashable:
    if value is False:
        return "removed"  # because False == 0.0
    if value is None or isinstance(value, float | int | str):
        return value
    if isinstance(value, dict):
        return (*value, *map(_make_hashable, value.values()))
    if isinstance(value, list | tuple):
        return tuple(map(_make_hashable, value))
    if isinstance(value, partial):  # each worker's copy has another id
        return _make_hashable([value.func, value.args, value.keywords])
    if isinstance(value, Options):
        return (type(value), *map(_make_hashable, vars(value).values()))
    return "function", id(value)  # the cached scenario references it, so the id is not reused
