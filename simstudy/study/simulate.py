"""Simulating one cohort, identical to the one that a run gives to its estimators."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.protocols import Generator
from simstudy.plugins.registry import GENERATORS
from simstudy.study.grid import BASE
from simstudy.study.load import StudySource, build_generator, load_study
from simstudy.study.schema import StudySettings
from simstudy.study.study import Scenario, Study, draw_replicate

ScenarioSource = StudySource | Generator


def simulate(
    source: ScenarioSource = "cf",
    scenario: str | int | None = None,
    replicate: int = 1,
    *,
    seed: int | None = None,
    **overrides: Any,
) -> Cohort:
    """Simulate one cohort.

    Parameters
    ----------
    source
        A study (a name, file or dict), a generator, or a generator's name such as "cf".
    scenario
        A name, a number from 1, or parts such as "sigma=12". By default, the first.
    replicate
        The replicate number, from 1.
    seed
        Overrides the study's seed.
    **overrides
        Keys of the scenario, such as ``patients=200`` or ``assoc={"value": 0}``.

    Returns
    -------
    Cohort
        Its `visits` and `patients` are DataFrames.

    Raises
    ------
    InputError
        If the study, the scenario or an override is invalid.
    """
    selected, seed = resolve_scenario(source, scenario, seed, overrides)
    return draw_replicate(selected, seed, replicate)


def resolve_scenario(
    source: ScenarioSource,
    selector: str | int | None,
    seed: int | None,
    overrides: Mapping[str, Any],
) -> tuple[Scenario, int]:
    """Return the scenario with `overrides` applied, and the seed of its cohorts."""
    settings, directory = StudySettings(), Path.cwd()
    is_generator = isinstance(source, str) and source in GENERATORS
    if isinstance(source, Study | str | Path | Mapping) and not is_generator:
        study = load_study(source)
        scenario, settings, directory = (
            study.get_scenario(selector),
            study.settings,
            study.directory,
        )
        generator = build_generator(scenario.generator, overrides, directory)
        scenario = Scenario(scenario.name, generator, scenario.factors)
    elif selector is not None:
        raise InputError("A generator has only one scenario. Name a study, or leave scenario out.")
    else:
        scenario = Scenario(BASE, build_generator(source, overrides, directory))
    return scenario, settings.seed if seed is None else StudySettings.parse({"seed": seed}).seed
