"""Locking and reusing an output directory without losing any result in it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from simstudy.core.errors import InputError, MachineError, format_list
from simstudy.results.fit_store import STORE, FitStore, is_store_damaged, open_store
from simstudy.results.locking import lock_directory
from simstudy.results.run_directory import (
    ESTIMATES,
    MANIFEST,
    REPORT,
    SUMMARY,
    VERDICT,
    Manifest,
    read_run,
    write_estimates,
    write_manifest,
)
from simstudy.runner.plan import list_cells

EARLIER = "earlier"
_OUTPUT_FILES = (ESTIMATES, SUMMARY, REPORT, VERDICT)
_GOAL_KEYS = ("precision", "replicates")
type Notify = Callable[[str], None]


@contextmanager
def lock_output_directory(directory: Path, notify: Notify) -> Iterator[FitStore]:
    """Lock `directory` and open its store. Results that the store has lost are archived first."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"'{directory}' is a file. Give a directory for the results.")
    with lock_directory(directory), _convert_os_errors(directory):
        previous = _read_previous_manifest(directory)
        if is_store_damaged(directory):
            archive = _archive_results(directory, previous, None)
            (directory / STORE).replace(archive / f"{STORE}.damaged")
            notify(f"{STORE} is damaged. It and the earlier results are kept in {archive}.")
        with open_store(directory, create=True) as store:
            if previous and (directory / ESTIMATES).exists() and _lacks_fits(store, previous):
                archive = _archive_results(directory, previous, None)
                notify(f"{STORE} has lost fits. The earlier results are kept in {archive}.")
            yield store


def replace_manifest(
    directory: Path, store: FitStore, manifest: Manifest, copied: Mapping[int, int], notify: Notify
) -> None:
    """Make `directory` the run of `manifest`, and archive any results that this would omit.

    `copied` maps the key of each cell whose fits were copied to its new key.
    """
    if previous := _read_previous_manifest(directory):
        if _omits_fits(store, previous, manifest, copied):
            archive = _archive_results(directory, previous, store)
            changes = _describe_changes(previous, manifest, copied)
            notify(f"{changes} The earlier results are kept in {archive}.")
        add_earlier_versions(previous, manifest)
    earlier = {pair for versions in manifest["earlier_versions"] for pair in versions.items()}
    if other_versions := sorted(" ".join(pair) for pair in earlier - manifest["versions"].items()):
        notify(f"This directory has also been run with {format_list(other_versions)}.")
    temporary_files = directory.glob(f".{'?' * 16}.part.*")
    for path in [*(directory / name for name in _OUTPUT_FILES), *temporary_files]:
        path.unlink(missing_ok=True)
    write_manifest(directory, manifest)


def list_manifests(directory: Path) -> list[Manifest]:
    """Return the readable manifests of `directory` and of its archives."""
    manifests = []
    for path in [directory, *sorted((directory / EARLIER).glob("*"))]:
        with suppress(InputError):
            manifests.append(read_run(path).manifest)
    return manifests


def add_earlier_versions(previous: Manifest, manifest: Manifest) -> None:
    """Record in `manifest` every set of library versions that has contributed fits."""
    for versions in [*previous["earlier_versions"], previous["versions"]]:
        if versions not in [manifest["versions"], *manifest["earlier_versions"]]:
            manifest["earlier_versions"].append(versions)


@contextmanager
def _convert_os_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"The run in '{directory}' has stopped: {error}. If a disk or your quota is full, "
            "free some space and run the same command again. The fits that were saved are intact."
        ) from error


def _read_previous_manifest(directory: Path) -> Manifest | None:
    if (directory / MANIFEST).exists():
        return read_run(directory).manifest
    if existing := [name for name in _OUTPUT_FILES if (directory / name).exists()]:
        raise InputError(
            f"'{directory}' has no {MANIFEST}, and a run would replace its "
            f"{format_list(existing)}. Choose another directory."
        )
    return None


def _lacks_fits(store: FitStore, manifest: Manifest) -> bool:
    return any(
        store.count_fits(cell, 1, entry["replicates"]) < entry["replicates"]
        for entry in manifest["scenarios"]
        for cell in list_cells(manifest, entry)
    )


def _omits_fits(
    store: FitStore, previous: Manifest, current: Manifest, copied: Mapping[int, int]
) -> bool:
    """Return whether the results of `previous` have a fit that those of `current` might not."""
    old, goal = previous["study"], current["study"]["precision"]
    is_same_goal = goal and all(old[key] == current["study"][key] for key in _GOAL_KEYS)
    limits = {
        cell: goal["max_replicates"] if is_same_goal else entry["replicates"]
        for entry in current["scenarios"]
        for cell in list_cells(current, entry)
    }
    return any(
        store.count_fits(cell, limits.get(copied.get(cell, cell), 0) + 1, entry["replicates"])
        for entry in previous["scenarios"]
        for cell in list_cells(previous, entry)
    )


def _archive_results(directory: Path, manifest: Manifest | None, store: FitStore | None) -> Path:
    candidates = (directory / EARLIER / str(number) for number in count(1))
    archive = next(path for path in candidates if not path.exists())
    archive.mkdir(parents=True)
    if manifest:
        write_manifest(archive, manifest)
        if store and not (directory / ESTIMATES).exists():
            write_estimates(archive, manifest, store)
    for name in _OUTPUT_FILES:
        if (directory / name).exists():
            (directory / name).replace(archive / name)
    return archive


def _describe_changes(previous: Manifest, current: Manifest, copied: Mapping[int, int]) -> str:
    if previous["study"]["seed"] != current["study"]["seed"]:
        return "The seed has changed."
    kept_cells = {cell for entry in current["scenarios"] for cell in list_cells(current, entry)}
    kept_cells |= copied.keys()
    keys = {entry["key"] for entry in [*current["scenarios"], *current["estimators"].values()]}
    for entry in previous["scenarios"]:
        cells = list_cells(previous, entry)
        for cell, estimator in zip(cells, previous["estimators"].values(), strict=True):
            keys |= {entry["key"], estimator["key"]} if cell in kept_cells else set()
    scenarios = [
        f"'{entry['name']}'" for entry in previous["scenarios"] if entry["key"] not in keys
    ]
    estimators = [
        name for name, entry in previous["estimators"].items() if entry["key"] not in keys
    ]
    parts = [f"scenario {format_list(scenarios, 3)}"] * bool(scenarios)
    parts += [f"estimator {format_list(estimators, 5)}"] * bool(estimators)
    if parts:
        return f"Changed (in values, options or code) or removed: {'; '.join(parts)}."
    return "This run may hold fewer fits than the last."
