"""Reading a run directory, complete or not, and writing its manifest and table of estimates."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
lazy import pandas as pd

from simstudy.core.errors import InputError
from simstudy.core.hashing import hash_bytes
from simstudy.io.files import write_atomically
from simstudy.results.estimates_table import (
    SCHEMA,
    TEXT_COLUMNS,
    iter_estimate_tables,
    select_parameters,
)
from simstudy.results.fit_store import STORE, FitStore, check_format, open_store

MANIFEST = "manifest.json"
ESTIMATES = "estimates.parquet"
SUMMARY = "summary.csv"
REPORT = "report.html"
VERDICT = "verdict.json"
SHARDS = "shards"

Manifest = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    """A study's stored results.

    Attributes
    ----------
    manifest
        The contents of manifest.json.
    estimates
        One row per parameter of each fit.
    complete
        Whether every fit is stored.
    """

    directory: Path
    manifest: Manifest = field(repr=False)

    @property
    def complete(self) -> bool:
        return bool(self.manifest["complete"])

    @cached_property
    def estimates(self) -> pd.DataFrame:
        """A row for each parameter of each fit, and one without a parameter for a failed fit."""
        return self.read()

    def read(
        self, scenarios: Iterable[str] | None = None, parameters: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Read the estimates of some scenarios and parameters.

        Parameters
        ----------
        scenarios
            Scenario names. By default, all.
        parameters
            Parameter names. By default, all. A fit with no estimate of them has a row without a
            parameter, with a finite estimate if it has any, so that failures can be counted.

        Returns
        -------
        pandas.DataFrame
            Rows of `estimates`. Text columns are categorical.

        Raises
        ------
        InputError
            If the stored results are missing or damaged.
        """
        tables = self._iterate_tables(scenarios)
        if parameters is not None:
            tables = (select_parameters(table, parameters) for table in tables)
        table = pa.concat_tables([SCHEMA.empty_table(), *tables])
        frame: pd.DataFrame = table.to_pandas(split_blocks=True, self_destruct=True)
        return frame

    def count_parameter_rows(self, scenario: str) -> Mapping[str, int]:
        """Return the number of rows of each parameter in a scenario, in order of appearance."""
        row_counts: Counter[str] = Counter()
        for table in self._iterate_tables([scenario]):
            counts = pc.value_counts(table["parameter"].drop_null()).to_pylist()
            row_counts.update({item["values"]: item["counts"] for item in counts})
        return row_counts

    def iterate_parameter_groups(self, scenario: str, max_row_count: int) -> Iterator[pd.DataFrame]:
        """Yield one scenario's estimates in parts, which `read` gives for groups of parameters.

        A group has one parameter, or several with at most `max_row_count` rows. Every part has all
        the scenario's parameters as its categories.
        """
        row_counts = self.count_parameter_rows(scenario)
        group_size = max(1, max_row_count // max(row_counts.values(), default=1))
        for group in list(batched(row_counts, group_size, strict=False)) or [()]:
            frame = self.read([scenario], group)
            frame["parameter"] = frame["parameter"].cat.set_categories(list(row_counts))
            yield frame
            del frame  # before the next is read

    def _iterate_tables(self, scenarios: Iterable[str] | None) -> Iterator[pa.Table]:
        """Yield chunks from estimates.parquet or, if it is missing or stale, from the store."""
        entries = self.manifest["scenarios"]
        if scenarios is not None:
            requested = set(scenarios)
            entries = [entry for entry in entries if entry["name"] in requested]
        path = self.directory / ESTIMATES
        try:
            with pq.ParquetFile(path, read_dictionary=TEXT_COLUMNS) as file:
                if (file.metadata.metadata or {}).get(b"simstudy", b"").decode() == self._digest:
                    yield from _iterate_row_groups(file, [entry["name"] for entry in entries])
                    return
        except FileNotFoundError:
            pass
        except pa.ArrowInvalid:
            raise InputError(f"'{path}' is damaged. Run the study again to rebuild it.") from None
        with open_store(self.directory) as store:
            has_rows = False
            for table in iter_estimate_tables(store, entries, self.manifest["estimators"]):
                has_rows |= table.num_rows > 0
                yield table
        if self.complete and entries and not has_rows:
            raise InputError(
                f"'{path}' is missing, or is not the one that this run wrote, and {STORE} has "
                "none of its fits. Run the study again."
            )

    @cached_property
    def _digest(self) -> str:
        return _hash_manifest(self.manifest)


def read_run(folder: str | Path) -> Run:
    """Open a run directory. An unfinished run gives the fits that are stored so far.

    Parameters
    ----------
    folder
        The run's output directory.

    Returns
    -------
    Run
        The run's `manifest` and `estimates`.

    Raises
    ------
    InputError
        If manifest.json is missing, damaged or from a later release.
    """
    path = Path(folder).expanduser() / MANIFEST
    if not path.is_file():
        raise InputError(f"'{folder}' is not a run directory: it has no {MANIFEST}.")
    try:
        manifest = json.loads(path.read_bytes())
        check_format(manifest["format"], path)
        manifest["versions"]["simstudy"]
    except InputError:
        raise
    except ValueError, KeyError, TypeError:
        raise InputError(
            f"'{path}' is damaged, or is not simstudy's. Move it or use another directory."
        ) from None
    return Run(path.parent, manifest)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    with write_atomically(directory / MANIFEST) as temporary:
        temporary.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def write_estimates(directory: Path, manifest: Manifest, store: FitStore) -> None:
    """Export the fits that the manifest names, and no others."""
    chunks = iter_estimate_tables(store, manifest["scenarios"], manifest["estimators"])
    # Without Arrow's own schema, R and pandas read the text columns as plain text.
    settings = {"store_schema": False, "use_dictionary": [*TEXT_COLUMNS, "truth", "seconds"]}
    with (
        write_atomically(directory / ESTIMATES) as temporary,
        pq.ParquetWriter(temporary, SCHEMA, **settings) as writer,
    ):
        writer.add_key_value_metadata({"simstudy": _hash_manifest(manifest)})
        for chunk in chunks:
            if chunk.num_rows:
                writer.write_table(chunk)


def _hash_manifest(manifest: Manifest) -> str:
    """Return a digest of the names, keys and replicate counts of a manifest's fits."""
    scenarios = [
        [entry["name"], entry["key"], entry["replicates"]] for entry in manifest["scenarios"]
    ]
    estimators = [[name, entry["key"]] for name, entry in manifest["estimators"].items()]
    return hash_bytes(json.dumps([scenarios, estimators]).encode())


def _iterate_row_groups(file: pq.ParquetFile, scenarios: list[str]) -> Iterator[pa.Table]:
    """Yield the rows of `scenarios`, reading in full only the row groups that contain them."""
    names = pa.array(scenarios, pa.string())
    for group in range(file.num_row_groups):
        column = file.read_row_group(group, ["scenario"], use_threads=False)["scenario"]
        mask = pc.is_in(column, names)
        if pc.all(mask).as_py():
            yield file.read_row_group(group)
        elif pc.any(mask).as_py():
            yield file.read_row_group(group).filter(mask)


def list_shard_directories(out: Path) -> list[Path]:
    return sorted(path.parent for path in (out / SHARDS).glob(f"*/{MANIFEST}"))
