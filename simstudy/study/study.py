"""Resolved studies and scenarios, and their random number streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.estimands import (
    ESTIMAND_PREFIX,
    Estimand,
    EstimandTruth,
    LinearContrast,
    UnsupportedEstimandError,
)
from simstudy.core.hashing import hash_json
from simstudy.core.protocols import EstimandGenerator, Estimator, Generator
from simstudy.plugins.references import convert_user_errors
from simstudy.study.grid import LevelLabel
from simstudy.study.json_data import convert_to_json_data
from simstudy.study.schema import StudySettings


@dataclass(frozen=True, eq=False)
class Scenario:
    """One data-generating mechanism, with its factor levels in the grid."""

    name: str
    generator: Generator
    factors: Mapping[str, LevelLabel] = field(default_factory=dict)

    @cached_property
    def seed(self) -> str:
        """A digest of the generator's values. It ignores the name and grid position."""
        return hash_json(
            type(self.generator).__name__, convert_to_json_data(self.generator, defaults=False)
        )

    def compute_estimand_truth(self, name: str, estimand: Estimand) -> EstimandTruth | None:
        """Return the truth of a comparison of arms, or None. A contrast's depends on the fit."""
        if isinstance(estimand, LinearContrast):
            return None
        with convert_user_errors(f"Computing the truth of estimand '{name}'"):
            if isinstance(self.generator, EstimandGenerator):
                try:
                    return self.generator.compute_estimand_truth(estimand)
                except UnsupportedEstimandError:
                    pass
                except InputError as error:
                    message = f"estimands.{name}, in scenario '{self.name}': {error}"
                    raise InputError(message) from None
            parameter = ESTIMAND_PREFIX + name
            value = self.generator.truth([parameter]).get(parameter)
        return None if value is None else EstimandTruth(value)


def draw_replicate(scenario: Scenario, seed: int, replicate: int) -> Cohort:
    """Simulate the cohort of one replicate of `scenario`."""
    if replicate < 1:
        raise InputError(f"Replicates are numbered from 1, not {replicate}.")
    return scenario.generator.simulate(create_cohort_rng(seed, scenario, replicate))


def create_cohort_rng(seed: int, scenario: Scenario, replicate: int) -> np.random.Generator:
    """Return the random number generator of one cohort. Replicates count from 1."""
    return _create_rng("cohort", seed, scenario, replicate)


def create_estimator_rng(seed: int, scenario: Scenario, replicate: int) -> np.random.Generator:
    """Return a new generator. Every estimator gets the same stream, so fits are paired."""
    return _create_rng("estimator", seed, scenario, replicate)


def _create_rng(purpose: str, seed: int, scenario: Scenario, replicate: int) -> np.random.Generator:
    entropy = int(hash_json(purpose, int(seed), scenario.seed, int(replicate)), 16)
    return np.random.Generator(np.random.PCG64(entropy))


@dataclass(frozen=True, eq=False)
class Study:
    """Scenarios crossed with estimators. `load_study` makes one from a file or a dict."""

    name: str
    scenarios: Sequence[Scenario]
    estimators: Mapping[str, Estimator]
    settings: StudySettings = field(default_factory=StudySettings)
    measures: Mapping[str, Any] = field(default_factory=dict)
    """Users' own performance measures: references, or in Python the functions."""
    directory: Path = field(default_factory=Path.cwd)
    """The base of plug-ins' relative paths."""
    source: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The study as it was written."""
    path: Path | None = None
    _truths: dict[str, dict[str, EstimandTruth]] = field(
        default_factory=dict, init=False, repr=False
    )

    def __post_init__(self) -> None:
        if not (self.scenarios and self.estimators):
            raise InputError("A study needs at least one scenario and one estimator.")
        if len({scenario.name for scenario in self.scenarios}) < len(self.scenarios):
            raise InputError("Each scenario needs a unique name.")
        for name in self.settings.precision.estimators if self.settings.precision else ():
            if name not in self.estimators:
                hint = suggest_choice(name, self.estimators)
                raise InputError(f"precision.estimators: the study has no '{name}'. {hint}")

    def with_settings(self, **settings: Any) -> Self:
        """Return a copy with other `replicates`, `seed` and so on. None keeps a value."""
        overrides = {key: value for key, value in settings.items() if value is not None}
        return replace(self, settings=StudySettings.parse(dict(self.settings) | overrides))

    def get_scenario(self, selector: str | int | None = None) -> Scenario:
        """Return a scenario by name, number from 1 or `factor=level` parts, or else the first."""
        if selector is None:
            return self.scenarios[0]
        text = str(selector).strip()
        by_name = {scenario.name: scenario for scenario in self.scenarios}
        if text in by_name:
            return by_name[text]
        if text.isdecimal():
            if not 1 <= int(text) <= len(by_name):
                raise InputError(f"Scenarios are numbered from 1 to {len(by_name)}, not {text}.")
            return self.scenarios[int(text) - 1]
        matches = [name for name in by_name if _split_levels(text) <= _split_levels(name)]
        if len(matches) == 1:
            return by_name[matches[0]]
        problem = f"fits {len(matches)} scenarios" if matches else "is no scenario of this study"
        raise InputError(f"'{text}' {problem}. {suggest_choice(text, matches or by_name)}")

    def get_estimand_truths(self, scenario: Scenario) -> Mapping[str, EstimandTruth]:
        """Return the truths of the comparisons of arms that have one, by the estimand's name."""
        if scenario.name not in self._truths:
            self._truths[scenario.name] = {
                name: truth
                for name, estimand in self.settings.estimands.items()
                if (truth := scenario.compute_estimand_truth(name, estimand))
            }
        return self._truths[scenario.name]

    def simulate_cohort(
        self, scenario: Scenario | str | int | None = None, replicate: int = 1
    ) -> Cohort:
        """Simulate the cohort that a run gives to its estimators."""
        selected = scenario if isinstance(scenario, Scenario) else self.get_scenario(scenario)
        return draw_replicate(selected, self.settings.seed, replicate)


def _split_levels(name: str) -> set[str]:
    return set(name.replace(" ", "").split(","))
