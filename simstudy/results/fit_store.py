"""Every fit that a run directory has ever finished, in one SQLite file.

A fit is stored under a cell key, made from its scenario's key and its estimator version's key. So
a change to either finds nothing stale, and deletes nothing. Each save is one transaction.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import IntArray
from simstudy.core.errors import InputError, MachineError, SimstudyError
from simstudy.core.hashing import hash_bytes
from simstudy.results.locking import supports_file_locks

FORMAT = 1
STORE = "fits.sqlite"
_MAX_REPLICATE = 2**63 - 1
_SCHEMA = f"""
    PRAGMA page_size = 16384;
    BEGIN;
    CREATE TABLE IF NOT EXISTS layouts (id INTEGER PRIMARY KEY, truths TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS fits (
        cell INTEGER, replicate INTEGER, seconds REAL, layout INTEGER, numbers BLOB,
        reason TEXT, detail TEXT, time_limit REAL, PRIMARY KEY (cell, replicate)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS versions (key TEXT PRIMARY KEY, version TEXT NOT NULL);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_ADD_LAYOUT = "INSERT OR IGNORE INTO layouts VALUES (?, ?)"
# A success is never replaced. A failure is by a success, or by an attempt that had more time.
_ADD_FIT = """
    INSERT INTO fits VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (cell, replicate) DO UPDATE SET
        seconds = excluded.seconds, layout = excluded.layout, numbers = excluded.numbers,
        reason = excluded.reason, detail = excluded.detail, time_limit = excluded.time_limit
    WHERE fits.time_limit < coalesce(excluded.time_limit, 1e308)
        OR (fits.reason != '' AND excluded.reason = '')
"""


class FitRecord(NamedTuple):
    """One fit."""

    cell: int
    replicate: int
    seconds: float
    layout: str = "[[null, NaN]]"
    """JSON pairs of each parameter and its truth. A failed fit has one pair with neither."""
    numbers: bytes = np.full(4, np.nan, "<f8").tobytes()
    """For each parameter its estimate, SE and two limits, as little-endian doubles."""
    reason: str = ""
    """Why the fit failed, if it did."""
    detail: str = ""
    time_limit: float | None = None
    """The limit that stopped the fit, if one did."""


@dataclass
class EstimatorVersion:
    """What is known of the code that made the fits which are stored under `key`."""

    key: str
    settings_key: str
    """A digest of the estimator's name, options and serialized code."""
    dependencies: dict[str, str] = field(default_factory=dict)
    """A digest of each file, program and environment variable that the fits have read."""
    builds: dict[str, str] = field(default_factory=dict)
    """For each scenario key, the build of simstudy that last made or reproduced its fits."""
    is_repeatable: bool = True


def get_cell_key(scenario_key: str, estimator_key: str) -> int:
    """Return the storage key of one estimator version's fits in one scenario."""
    return _hash_to_integer(f"{scenario_key} {estimator_key}")


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise InputError(f"'{path}' is from a later release (format {version}). Upgrade simstudy.")


class FitStore:
    """An open database of fits."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_records(self, records: Sequence[FitRecord]) -> None:
        layouts = {text: _hash_to_integer(text) for text in {record.layout for record in records}}
        rows = ((*record[:3], layouts[record.layout], *record[4:]) for record in records)
        with self._connection as transaction:
            transaction.executemany(_ADD_LAYOUT, ((key, text) for text, key in layouts.items()))
            transaction.executemany(_ADD_FIT, rows)

    def list_replicates(
        self,
        cell: int,
        first: int = 1,
        last: int = _MAX_REPLICATE,
        time_limit: float = 0.0,
        include_failures: bool = True,
    ) -> IntArray:
        """Return the stored replicates in a range, except timeouts under a lower `time_limit`."""
        query = """SELECT replicate FROM fits WHERE cell = ? AND replicate BETWEEN ? AND ?
                   AND coalesce(time_limit >= ?, 1) AND (? OR reason = '') ORDER BY replicate"""
        rows = self._connection.execute(query, (cell, first, last, time_limit, include_failures))
        return np.fromiter((row[0] for row in rows), np.int64)

    def count_fits(self, cell: int, first: int, last: int) -> int:
        query = "SELECT count(*) FROM fits WHERE cell = ? AND replicate BETWEEN ? AND ?"
        return int(self._connection.execute(query, (cell, first, last)).fetchone()[0])

    def list_records(
        self, cell: int, first: int = 1, last: int = _MAX_REPLICATE
    ) -> list[FitRecord]:
        """Return a cell's fits in a range of replicates, in order."""
        query = "SELECT * FROM fits WHERE cell = ? AND replicate BETWEEN ? AND ? ORDER BY replicate"
        rows = self._connection.execute(query, (cell, first, last)).fetchall()
        layouts = {layout: self._get_layout(layout) for layout in {row[3] for row in rows}}
        return [FitRecord._make((*row[:3], layouts[row[3]], *row[4:])) for row in rows]

    def get_record(self, cell: int, replicate: int) -> FitRecord:
        return self.list_records(cell, int(replicate), int(replicate))[0]

    def find_first_failures(self, cell: int) -> dict[str, int]:
        """Return the first replicate of each failure reason, with the most frequent first."""
        query = """SELECT reason, min(replicate) FROM fits WHERE cell = ? AND reason != ''
                   GROUP BY reason ORDER BY count(*) DESC"""
        return dict(self._connection.execute(query, (cell,)).fetchall())

    def copy_fits(
        self, source: FitStore, cells: Mapping[int, int], step: int = 1, first: int = 1
    ) -> None:
        """Copy every `step`th replicate from `first`. `cells` maps source keys to keys here."""
        query = "SELECT * FROM fits WHERE cell = ? AND (replicate - ?) % ? = 0"
        with self._connection as transaction:
            for source_cell, cell in cells.items():
                rows = source._connection.execute(query, (source_cell, first, step))
                transaction.executemany(_ADD_FIT, ((cell, *row[1:]) for row in rows))
            layouts = source._connection.execute("SELECT * FROM layouts").fetchall()
            transaction.executemany(_ADD_LAYOUT, layouts)

    def list_versions(self, settings_key: str) -> list[EstimatorVersion]:
        """Return the versions that have `settings_key`, with the most recently used first."""
        if not self._connection.execute("PRAGMA table_info(versions)").fetchall():
            return []  # release 0.1.0 did not write this table
        rows = self._connection.execute("SELECT version FROM versions ORDER BY rowid DESC")
        versions = (EstimatorVersion(**json.loads(text)) for (text,) in rows)
        return [version for version in versions if version.settings_key == settings_key]

    def save_version(self, version: EstimatorVersion) -> None:
        with self._connection as transaction:
            row = version.key, json.dumps(asdict(version))
            transaction.execute("INSERT OR REPLACE INTO versions VALUES (?, ?)", row)

    def _get_layout(self, layout: int) -> str:
        query = "SELECT truths FROM layouts WHERE id = ?"
        return str(self._connection.execute(query, (layout,)).fetchone()[0])


@contextmanager
def open_store(directory: Path | None, *, create: bool = False) -> Iterator[FitStore]:
    """Open a directory's fits. If it has none and `create` is false, open a temporary store."""
    path = directory / STORE if directory else None
    with _convert_database_errors(path), closing(_connect(path, create)) as connection:
        yield FitStore(connection)


def is_store_damaged(directory: Path) -> bool:
    """Return whether the directory's store fails SQLite's consistency check."""
    path = directory / STORE
    with _convert_database_errors(path):
        try:
            with closing(_connect(path, create=path.exists())) as connection:
                return bool(connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok")
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            return True


@contextmanager
def _convert_database_errors(path: Path | None) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise MachineError(
            f"Results cannot be saved in or read from '{path}': {error}. If the disk or your "
            "quota is full, free some space and run the same command again. "
            "The fits that were saved are intact."
        ) from None
    except sqlite3.DatabaseError as error:
        raise SimstudyError(
            f"'{path}' is damaged ({error}). Restore it, or run the study into its directory "
            "again, which archives the file and recomputes the fits."
        ) from None


def _connect(path: Path | None, create: bool) -> sqlite3.Connection:
    if path and (create or path.exists()):
        # Without locks, a reader that could write would roll back the writer's transaction.
        options = "" if supports_file_locks(path.parent) else f"nolock=1{'&mode=ro' * (not create)}"
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", timeout=120, uri=True)
        try:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            check_format(version, path)
            if create:
                connection.executescript(_SCHEMA)
        except BaseException:
            connection.close()
            raise
        if create or version:
            return connection
        connection.close()  # a reader must not alter the file that a starting run has just made
    connection = sqlite3.connect("")
    connection.executescript(_SCHEMA)
    return connection


@lru_cache(maxsize=1024)
def _hash_to_integer(text: str) -> int:
    return int.from_bytes(bytes.fromhex(hash_bytes(text.encode())[:16]), signed=True)
