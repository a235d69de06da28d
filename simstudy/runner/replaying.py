"""Regenerating one replicate in the current process, for debugging."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, InputError, format_list, suggest_choice
from simstudy.core.fit import Fit
from simstudy.plugins.dependencies import find_conflicts, hash_dependency
from simstudy.plugins.estimands import fit_with_estimands
from simstudy.results.fit_store import open_store
from simstudy.results.run_directory import MANIFEST, Run, read_run
from simstudy.runner.batch import get_truths
from simstudy.runner.manifest import compute_scenario_key, compute_settings_key
from simstudy.study.load import StudySource, build_study, load_study
from simstudy.study.study import Scenario, Study, create_estimator_rng


@dataclass(frozen=True, eq=False)
class Replicate:
    """One regenerated cohort of a run. `fits` has each estimator's fit to it."""

    study: Study
    scenario: Scenario
    number: int
    cohort: Cohort
    notes: Sequence[str] = ()
    """What has changed since the run, when it is replayed from its directory."""

    def fit(self, estimator: str) -> Fit:
        """Refit with the run's random numbers, without a time limit or error handling.

        Parameters
        ----------
        estimator
            An estimator's name in the study.

        Returns
        -------
        Fit
            The fit that the run computes for this replicate.
        """
        self.validate_estimator_name(estimator)
        rng = create_estimator_rng(self.study.settings.seed, self.scenario, self.number)
        with threadpool_limits(1):  # as in a worker, so that sums round alike
            return fit_with_estimands(
                self.study.estimators[estimator], self.study.settings.estimands, self.cohort, rng
            ).fit

    @property
    def fits(self) -> dict[str, Fit | FitError]:
        """Every estimator's fit, or its named failure."""
        fits: dict[str, Fit | FitError] = {}
        for name in self.study.estimators:
            try:
                fits[name] = self.fit(name)
            except FitError as error:
                fits[name] = error
        return fits

    def get_truths(self, estimator: str, fit: Fit) -> Mapping[str, float]:
        return get_truths(
            self.scenario.generator,
            fit.parameters,
            self.study.estimators[estimator],
            self.study.settings.estimands,
            self.study.get_estimand_truths(self.scenario),
        )

    def validate_estimator_name(self, estimator: str) -> None:
        if estimator not in self.study.estimators:
            hint = suggest_choice(estimator, self.study.estimators)
            raise InputError(f"The study has no estimator '{estimator}'. {hint}")


def replay(
    study: StudySource | Run,
    scenario: str | int | None = None,
    replicate: int = 1,
    *,
    seed: int | None = None,
) -> Replicate:
    """Regenerate one replicate of a study or a run.

    Parameters
    ----------
    study
        A study as for `run`, a run, or a run directory.
    scenario
        A name, a number from 1, or enough `factor=level` parts to identify one scenario.
    replicate
        The replicate number, from 1.
    seed
        Overrides the study's seed.

    Returns
    -------
    Replicate
        The `cohort` and its `fits`.

    Raises
    ------
    InputError
        If `scenario` does not identify exactly one scenario.
    """
    if isinstance(study, str | Path) and Path(study, MANIFEST).expanduser().exists():
        study = read_run(study)
    loaded = _load_run_study(study) if isinstance(study, Run) else load_study(study)
    loaded = loaded.with_settings(seed=seed)
    if scenario is None and len(loaded.scenarios) > 1:
        names = (f"{number} ({item.name})" for number, item in enumerate(loaded.scenarios, 1))
        raise InputError(f"Say which scenario, by its name or number: {format_list(names)}.")
    selected = loaded.get_scenario(scenario)
    notes = _describe_changes(study, loaded, selected) if isinstance(study, Run) else []
    with threadpool_limits(1):
        return Replicate(
            loaded, selected, replicate, loaded.simulate_cohort(selected, replicate), notes
        )


def _load_run_study(run: Run) -> Study:
    settings = run.manifest["study"]
    if settings["source"] is None:
        raise InputError(
            f"The study in '{run.directory}' was made of Python objects. Pass it to replay()."
        )
    directory = Path(settings["folder"])
    study = build_study(settings["source"], directory if directory.is_dir() else Path.cwd())
    return study.with_settings(seed=settings["seed"])


def _describe_changes(run: Run, study: Study, scenario: Scenario) -> list[str]:
    entries = run.manifest["estimators"]
    if not all("settings_key" in entry for entry in entries.values()):
        return ["The run is from release 0.1.0, so the numbers may differ from its own."]
    scenario_key = compute_scenario_key(study.settings.seed, scenario)
    is_stored = any(entry["key"] == scenario_key for entry in run.manifest["scenarios"])
    changed = [] if is_stored else ["the generator"]
    with open_store(run.directory) as store:
        for name, estimator in study.estimators.items():
            settings_key = compute_settings_key(name, estimator, study.settings.estimands)
            recorded = {
                dependency: digest
                for version in store.list_versions(settings_key)
                if version.key == entries[name]["key"]
                for dependency, digest in version.dependencies.items()
            }
            current = {item: hash_dependency(item, study.directory) for item in recorded}
            if settings_key != entries[name]["settings_key"] or find_conflicts(recorded, current):
                changed.append(name)
    note = f"Changed since the run, so the numbers may differ from its own: {format_list(changed)}."
    return [note] if changed else []
