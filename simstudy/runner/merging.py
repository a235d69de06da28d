"""Merging shards into one run, and listing the fits that are missing."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from secrets import token_hex
from typing import Any

import numpy as np

from simstudy.core.errors import InputError, format_list
from simstudy.results.fit_store import EstimatorVersion, FitStore, open_store
from simstudy.results.run_directory import (
    MANIFEST,
    SHARDS,
    Manifest,
    Run,
    list_shard_directories,
    read_run,
    write_manifest,
)
from simstudy.runner.output_directory import (
    add_earlier_versions,
    lock_output_directory,
    replace_manifest,
)
from simstudy.runner.outputs import ResultsCallback, StudyRun, write_outputs
from simstudy.runner.plan import PendingFits, Shard, find_pending_fits
from simstudy.runner.precision import increase_replicate_counts
from simstudy.runner.progress import Display
from simstudy.runner.versions import StoredVersion, are_compatible, copy_version, map_cells


@dataclass(frozen=True)
class MissingFits:
    """The replicates of one scenario that an estimator has no fit for."""

    scenario: str
    estimator: str
    replicates: Sequence[int]


@dataclass(frozen=True, eq=False)
class MergedRun(StudyRun):
    """A run made of shards. It is `complete` when nothing is `missing`."""

    missing: Sequence[MissingFits] = ()
    unfinished_shards: Sequence[str] = ()
    """Those to run again, such as "3/10"."""


def merge(
    folders: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    summary: bool = True,
    report: bool = True,
    progress: bool = True,
    show: ResultsCallback | None = None,
) -> MergedRun:
    """Combine shards into one run. They are left as they are.

    The study is that of the shard that started last. Fits made with other settings, code or input
    files are left out.

    Parameters
    ----------
    folders
        The directory that the shards were run into, or several, or the shards' own directories.
    out
        The output directory. By default, the one that the shards were run into.
    summary, report, progress, show
        As for `run`.

    Returns
    -------
    MergedRun
        The run, with any `missing` fits and `unfinished_shards`.

    Raises
    ------
    InputError
        If `folders` has no shards, or has several output directories and `out` is None.
    """
    paths = [folders] if isinstance(folders, str | Path) else folders
    runs = list(map(read_run, _list_sources([Path(path).expanduser() for path in paths])))
    directory = _find_common_root(runs) if out is None else Path(out).expanduser()
    runs.sort(key=lambda run: run.manifest["started"], reverse=True)
    latest = runs[0]
    manifest, display = _create_merged_manifest(latest.manifest), Display(progress)
    for run in runs:
        add_earlier_versions(run.manifest, manifest)
    with lock_output_directory(directory, display.print_message) as store:
        if mismatched := _copy_matching_fits(store, manifest, runs):
            display.print_message(
                f"Run with other settings, code or inputs than {latest.directory}, so used only "
                f"where they agree: {format_list(mismatched, 5)}."
            )
        replace_manifest(directory, store, manifest, {}, display.print_message)
        missing = _find_missing_fits(directory, manifest, store)
        unfinished = _list_unfinished_shards(manifest, missing, latest.manifest["shard"])
        gaps = _group_missing_fits(manifest, missing)
        merged = MergedRun(directory, manifest, missing=gaps, unfinished_shards=unfinished)
        if missing:
            write_manifest(directory, manifest)
        else:
            write_outputs(merged, store, summary=summary, report=report, show=show)
    return merged


def _copy_matching_fits(store: FitStore, manifest: Manifest, runs: Sequence[Run]) -> list[Path]:
    """Copy the fits of the first run's estimator versions. Return the runs that have others."""
    keys = {run.directory: {entry["key"] for entry in run.manifest["scenarios"]} for run in runs}
    mismatched = {directory for directory in keys if keys[directory] != keys[runs[0].directory]}
    with open_store(runs[0].directory) as latest_store:
        for name, entry in manifest["estimators"].items():
            versions = _list_versions(latest_store, manifest, name)
            latest = next((item for item in versions if item.version.key == entry["key"]), None)
            if latest is None:
                raise InputError(f"'{runs[0].directory}' has lost its fits. Run that shard again.")
            existing = _list_versions(store, manifest, name)
            target = next((item for item in existing if are_compatible(latest, item)), None)
            if target is None:
                is_key_used = any(item.version.key == entry["key"] for item in existing)
                key = token_hex(16) if is_key_used else entry["key"]
                version = replace(copy.deepcopy(latest.version), key=key)
                target = StoredVersion(store, version, map_cells(manifest, key))
            for run in runs:
                with open_store(run.directory) as source:
                    for other in _list_versions(source, manifest, name):
                        if not target.conflicts_with(other) and are_compatible(latest, other):
                            target.version.builds |= other.version.builds
                            copy_version(other, target, Shard())
                            break
                    else:
                        mismatched.add(run.directory)
            references = {~cell: ~target.cells[key] for key, cell in latest.cells.items()}
            store.copy_fits(latest.store, references)
            entry["key"] = target.version.key
    return sorted(mismatched)


def _list_versions(store: FitStore, manifest: Manifest, name: str) -> list[StoredVersion]:
    entry = manifest["estimators"][name]
    # Release 0.1.0 stored no versions, and its keys are equal only for equal code.
    versions = [EstimatorVersion(entry["key"], "")]
    if "settings_key" in entry:
        versions = store.list_versions(entry["settings_key"])
    return [StoredVersion(store, item, map_cells(manifest, item.key)) for item in versions]


def _list_sources(directories: Sequence[Path]) -> list[Path]:
    sources: list[Path] = []
    for directory in directories:
        shard_directories = list_shard_directories(directory)
        if directory.name == SHARDS and not shard_directories:
            shard_directories = list_shard_directories(directory.parent)
        if not (shard_directories or (directory / MANIFEST).exists()):
            raise InputError(f"'{directory}' holds no shards. Give their output directory.")
        sources += shard_directories or [directory]
    if not sources:
        raise InputError("Give the output directory of the shards.")
    return sources


def _find_common_root(runs: Sequence[Run]) -> Path:
    parents = {run.directory.parent for run in runs}
    if len(parents) > 1 or (parent := parents.pop()).name != SHARDS:
        raise InputError("The shards have different output directories. Choose one with --out.")
    return parent.parent


def _create_merged_manifest(shard: Manifest) -> dict[str, Any]:
    manifest: Manifest = copy.deepcopy(shard) | {"shard": None, "complete": False}
    for scenario in manifest["scenarios"]:
        scenario["replicates"] = manifest["study"]["replicates"]
        scenario.pop("precision", None)
    return manifest


def _find_missing_fits(directory: Path, manifest: Manifest, store: FitStore) -> list[PendingFits]:
    """Return the missing fits, increasing replicate counts as the precision goal requires."""
    missing, scenarios = [], manifest["scenarios"]
    while scenarios:
        groups = find_pending_fits(store, manifest, scenarios, Shard())
        missing += [group for group in groups if group.fit_count]
        finished = list(compress(scenarios, (not group.fit_count for group in groups)))
        scenarios = increase_replicate_counts(directory, manifest, finished)
    return missing


def _group_missing_fits(manifest: Manifest, missing: Sequence[PendingFits]) -> list[MissingFits]:
    return [
        MissingFits(group.scenario_name, estimator, group.replicates[column].tolist())
        for group in missing
        for estimator, column in zip(manifest["estimators"], group.missing.T, strict=True)
        if column.any()
    ]


def _list_unfinished_shards(
    manifest: Manifest, missing: Sequence[PendingFits], shard_label: str | None
) -> list[str]:
    if not (missing and shard_label):
        return []
    count = Shard.parse(shard_label).count
    if manifest["study"]["precision"]:
        names = {group.scenario_name for group in missing}
        order = Shard().select_scenarios(manifest)
        indices = np.flatnonzero([scenario["name"] in names for scenario in order])
    else:
        indices = np.concatenate([group.replicates - 1 for group in missing])
    return [str(Shard(int(index) + 1, count)) for index in np.unique(indices % count)]
