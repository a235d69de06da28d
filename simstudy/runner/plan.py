"""Finding the fits that a run, or one shard of it, has not stored."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from simstudy.core.arrays import BoolArray, IntArray
from simstudy.core.errors import InputError
from simstudy.results.fit_store import FitStore, get_cell_key
from simstudy.results.run_directory import SHARDS, Manifest

type ScenarioEntry = dict[str, Any]
"""A scenario in the manifest."""


@dataclass(frozen=True)
class Shard:
    """One of `count` parts of a study, numbered from 1."""

    number: int = 1
    count: int = 1

    @classmethod
    def parse(cls, shard: str | tuple[int, int]) -> Self:
        text = shard if isinstance(shard, str) else "/".join(map(str, shard))
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(
                f"shard: write I/N with I from 1 to N, such as 3/10, not '{text}'. "
                "Start a job array at 1."
            )
        return cls(int(match[1]), int(match[2]))

    def get_directory(self, out: Path) -> Path:
        return out / SHARDS / f"{self.number}-of-{self.count}"

    def select_scenarios(self, manifest: Manifest) -> list[ScenarioEntry]:
        """Return this shard's scenarios. Under a precision goal, shards divide whole scenarios."""
        scenarios: list[ScenarioEntry] = manifest["scenarios"]
        if not manifest["study"]["precision"]:
            return scenarios
        return sorted(scenarios, key=lambda entry: entry["name"])[self.number - 1 :: self.count]

    def get_replicate_shard(self, manifest: Manifest) -> Shard:
        """Return the part of each scenario's replicates that belongs to this shard."""
        return Shard() if manifest["study"]["precision"] else self

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


@dataclass(frozen=True)
class PendingFits:
    """One scenario's fits that are not stored."""

    scenario_name: str
    cells: Sequence[int]
    replicates: IntArray
    missing: BoolArray
    """A row for each of `replicates`, and a column for each estimator."""
    stored_count: int

    @property
    def fit_count(self) -> int:
        return int(self.missing.sum())

    def list_fits(self, start: int, size: int) -> list[tuple[int, int]]:
        """Return the replicate and estimator index of each fit in a slice of `replicates`."""
        rows, columns = np.nonzero(self.missing[start : start + size])
        return list(zip(self.replicates[start + rows].tolist(), columns.tolist(), strict=True))


def list_cells(manifest: Manifest, scenario: ScenarioEntry) -> list[int]:
    estimators = manifest["estimators"].values()
    return [get_cell_key(scenario["key"], estimator["key"]) for estimator in estimators]


def find_pending_fits(
    store: FitStore,
    manifest: Manifest,
    scenarios: Iterable[ScenarioEntry],
    shard: Shard,
    *,
    first: int = 1,
    retry_failed: bool = False,
) -> list[PendingFits]:
    """Return the fits that each of `scenarios` lacks, from replicate `first` on."""
    shard, time_limit = shard.get_replicate_shard(manifest), manifest["study"]["time_limit"]
    pending = []
    for scenario in scenarios:
        cells, last = list_cells(manifest, scenario), scenario["replicates"]
        replicates = np.arange(first, last + 1)
        missing = np.ones((len(replicates), len(cells)), bool)
        for column, cell in enumerate(cells):
            stored = store.list_replicates(cell, first, last, time_limit, not retry_failed)
            missing[stored - first, column] = False
        in_shard = (replicates - shard.number) % shard.count == 0
        rows, count = in_shard & missing.any(axis=1), int((~missing[in_shard]).sum())
        pending.append(PendingFits(scenario["name"], cells, replicates[rows], missing[rows], count))
    return pending


def drop_duplicates(pending: Iterable[PendingFits]) -> list[PendingFits]:
    """Keep one of the scenarios that differ only in name, since they share their fits."""
    return list({tuple(group.cells): group for group in pending}.values())
