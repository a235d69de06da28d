"""Deciding which stored fits belong to the current version of each estimator.

Fits are stored under the random key of an `EstimatorVersion`. A run continues a version only if its
settings key is the same, the dependencies that its fits recorded are unchanged, and a sample of its
fits is reproduced. Otherwise the run starts a new version, and the old one stays in the store.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from secrets import token_hex

import numpy as np

from simstudy.core.errors import SimstudyError
from simstudy.plugins.dependencies import (
    SUBPROCESS,
    add_dependencies,
    describe_dependency,
    find_conflicts,
)
from simstudy.plugins.serialization import is_built_in
from simstudy.results.fit_store import EstimatorVersion, FitStore, get_cell_key, open_store
from simstudy.results.run_directory import Manifest, write_manifest
from simstudy.runner.executor import FitExecutor
from simstudy.runner.manifest import get_build_id
from simstudy.runner.output_directory import list_manifests
from simstudy.runner.plan import Shard
from simstudy.runner.verification import (
    PLUG_IN_TOLERANCE,
    FitVerifier,
    is_reproduced,
    sample_fits,
)

_SAMPLE_SECONDS = 1.0
_UNRECORDED_SAMPLE_SECONDS = 60.0  # for user code whose fits have no recorded dependencies
_MAX_REFERENCE_FITS = 8
_REPEATABILITY_ADVICE = "Draw random numbers only from rng (or SEED, in a command)."


@dataclass(frozen=True)
class StoredVersion:
    """A version of an estimator in some store, with its cell key for each scenario name."""

    store: FitStore
    version: EstimatorVersion
    cells: Mapping[str, int]

    def conflicts_with(self, other: StoredVersion) -> bool:
        """Return whether the two record different settings, dependencies or builds."""
        first, second = self.version, other.version
        return bool(
            first.settings_key != second.settings_key
            or find_conflicts(first.dependencies, second.dependencies)
            or find_conflicts(first.builds, second.builds)
        )

    def has_fits_beyond(self, other: StoredVersion) -> bool:
        """Return whether this has a replicate that `other` lacks."""
        for name, cell in self.cells.items():
            existing = other.store.list_replicates(other.cells[name])
            if not np.isin(self.store.list_replicates(cell), existing).all():
                return True
        return False


def map_cells(manifest: Manifest, estimator_key: str) -> dict[str, int]:
    """Return the cell key of each scenario name for one estimator version."""
    scenarios = manifest["scenarios"]
    return {entry["name"]: get_cell_key(entry["key"], estimator_key) for entry in scenarios}


def copy_version(source: StoredVersion, target: StoredVersion, shard: Shard) -> None:
    """Add the dependencies of `source`, and those of its fits that are in `shard`, to `target`."""
    add_dependencies(target.version.dependencies, source.version.dependencies)
    target.version.is_repeatable &= source.version.is_repeatable
    target.store.save_version(target.version)
    cells = {cell: target.cells[name] for name, cell in source.cells.items()}
    target.store.copy_fits(source.store, cells, shard.count, shard.number)


def are_compatible(first: StoredVersion, second: StoredVersion) -> bool:
    """Return whether two versions are the same, as far as can be told without running code."""
    old, new = first.version, second.version
    if first.conflicts_with(second):
        return False
    if old.key == new.key or not (old.is_repeatable and new.is_repeatable):
        return True
    pairs = [
        (records[0], others[0])
        for name, cell in first.cells.items()
        if (records := first.store.list_records(~cell))
        and (others := second.store.list_records(~second.cells[name]))
    ]
    if not pairs:
        return SUBPROCESS not in old.dependencies | new.dependencies
    return all(is_reproduced(*pair, PLUG_IN_TOLERANCE) for pair in pairs)


class VersionTracker:
    """Selects the version of each estimator of a run, and keeps its record up to date."""

    def __init__(self, store: FitStore, manifest: Manifest, executor: FitExecutor) -> None:
        self.store, self.manifest, self.executor = store, manifest, executor
        self._current: list[StoredVersion] = []
        self.copied_cells: dict[int, int] = {}
        """The new key of each cell whose fits were copied into a current version."""

    def select_versions(
        self, directory: Path | None, others: Sequence[Path], shard: Shard, *, retry_failed: bool
    ) -> None:
        """Set each estimator's key in the manifest, and copy in the matching fits.

        `directory` is that of the store, if it has one. `others` are other runs' directories.
        """
        notify = self.executor.display.print_message
        builds = {entry["key"]: get_build_id() for entry in self.manifest["scenarios"]}
        for index, (name, entry) in enumerate(self.manifest["estimators"].items()):
            verifier = FitVerifier(self.executor, index)
            current: StoredVersion | None = None
            rejections = []
            for candidate in self._list_candidates(directory, others, name):
                if current and not candidate.has_fits_beyond(current):
                    continue
                if rejection := self._find_change(candidate, name, verifier, retry_failed):
                    rejections.append(rejection)
                elif not current and candidate.store is self.store and candidate.version.builds:
                    current = candidate
                else:
                    current = current or self._create_version(name)
                    copy_version(candidate, current, shard.get_replicate_shard(self.manifest))
                    for scenario, cell in candidate.cells.items():
                        self.copied_cells[cell] = current.cells[scenario]
            if rejections and not current:
                notify(f"Estimator {name} is fitted again: {rejections[0]}")
            elif any(not key[0].startswith("extra.") for key in verifier.random_entries):
                notify(
                    f"Estimator {name} is not repeatable, so refitting cannot show a small change "
                    f"in it. No change was found, and its fits are kept. {_REPEATABILITY_ADVICE}"
                )
            current = current or self._create_version(name)
            current.version.builds |= builds
            entry["key"] = current.version.key
            self._current.append(current)
            self.store.save_version(current.version)
        self.save_dependencies()

    def save_dependencies(self) -> None:
        """Store new dependencies. Call it before storing the fits that reported them."""
        for current, observed in zip(self._current, self.executor.dependencies, strict=True):
            if not observed.items() <= current.version.dependencies.items():
                add_dependencies(current.version.dependencies, observed)
                self.store.save_version(current.version)

    def verify_unchanged(self, directory: Path) -> None:
        """After a run, refit stored fits of user code, since not all its reads are recorded.

        It also stores reference fits under the complement of each cell key, for `are_compatible`.
        """
        names = sorted(entry["name"] for entry in self.manifest["scenarios"])
        references = [(name, 1) for name in names[:: ceil(len(names) / _MAX_REFERENCE_FITS)]]
        for index, (name, entry) in enumerate(self.manifest["estimators"].items()):
            current = self._current[index]
            if not self._has_user_code(name):
                continue
            verifier = FitVerifier(self.executor, index)
            sample = sample_fits(self.store, current.cells, 0.0, include_failures=False)
            if mismatch := verifier.find_mismatch(sample, ignore_random=True):
                self.store.save_version(replace(current.version, settings_key="mixed"))
                entry["key"] = token_hex(16)
                write_manifest(directory, self.manifest)
                raise SimstudyError(
                    f"Estimator {name} changed during the run: replicate {mismatch[1]} of scenario "
                    f"'{mismatch[0]}' now gives other results. Its fits are left out of the "
                    "results. Run the same command again to refit it."
                )
            current.version.is_repeatable &= not verifier.random_entries
            self.store.save_version(current.version)
            if self.manifest["shard"]:
                for (scenario, _), fit in zip(references, verifier.refit(references), strict=True):
                    self.store.add_records([fit._replace(cell=~current.cells[scenario])])

    def _create_version(self, name: str) -> StoredVersion:
        version = EstimatorVersion(token_hex(16), self.manifest["estimators"][name]["settings_key"])
        return StoredVersion(self.store, version, map_cells(self.manifest, version.key))

    def _has_user_code(self, name: str) -> bool:
        study = self.executor.study
        generators = [scenario.generator for scenario in study.scenarios]
        return not is_built_in([study.estimators[name], generators])

    def _list_candidates(
        self, directory: Path | None, others: Sequence[Path], name: str
    ) -> Iterator[StoredVersion]:
        if directory:
            yield from self._list_stored_versions(self.store, directory, name)
        for other in others:
            with open_store(other) as store:
                yield from self._list_stored_versions(store, other, name)

    def _list_stored_versions(
        self, store: FitStore, directory: Path, name: str
    ) -> Iterator[StoredVersion]:
        for version in store.list_versions(self.manifest["estimators"][name]["settings_key"]):
            yield StoredVersion(store, version, map_cells(self.manifest, version.key))
        # Release 0.1.0 stored no versions. Its manifests identify fits by seeds and options.
        for manifest in list_manifests(directory):
            stored = manifest["estimators"].get(name)
            if stored and "settings_key" not in stored and self._is_match(manifest, name):
                keys = {scenario["seed"]: scenario["key"] for scenario in manifest["scenarios"]}
                cells = {
                    scenario["name"]: get_cell_key(keys[scenario["seed"]], stored["key"])
                    for scenario in self.manifest["scenarios"]
                    if scenario["seed"] in keys
                }
                yield StoredVersion(store, EstimatorVersion(stored["key"], ""), cells)

    def _is_match(self, manifest: Manifest, name: str) -> bool:
        """Return whether `manifest` has the current seed, and the same options for `name`."""
        old, new = (item["estimators"][name] for item in (manifest, self.manifest))
        options = old["options"], new["options"]
        is_same_seed = manifest["study"]["seed"] == self.manifest["study"]["seed"]
        is_comparable = old["use"] == new["use"] and all(isinstance(item, dict) for item in options)
        return is_same_seed and is_comparable and not find_conflicts(*options)

    def _find_change(
        self, candidate: StoredVersion, name: str, verifier: FitVerifier, retry_failed: bool
    ) -> str | None:
        """Return why the current code is not `candidate`, or None if it is."""
        version, has_user_code = candidate.version, self._has_user_code(name)
        digests = self.executor.hash_dependencies(list(version.dependencies))
        if conflicts := find_conflicts(version.dependencies, digests):
            return f"the {describe_dependency(conflicts[0])} has changed."
        cells = {
            entry["name"]: candidate.cells[entry["name"]]
            for entry in self.manifest["scenarios"]
            if entry["name"] in candidate.cells
            and (has_user_code or version.builds.get(entry["key"]) != get_build_id())
        }
        is_unrecorded = has_user_code and not version.builds
        # The minimal sample is first, so that most changes are found quickly.
        for seconds in (0.0, _UNRECORDED_SAMPLE_SECONDS if is_unrecorded else _SAMPLE_SECONDS):
            sample = sample_fits(candidate.store, cells, seconds, include_failures=not retry_failed)
            if mismatch := verifier.find_mismatch(sample):
                advice = f" If nothing changed, it is not repeatable. {_REPEATABILITY_ADVICE}"
                return (
                    f"replicate {mismatch[1]} of scenario '{mismatch[0]}' no longer gives the "
                    f"stored results.{advice if has_user_code else ''}"
                )
        return None
