"""The files in which a check keeps its verdict."""

import json
from datetime import UTC, datetime
from pathlib import Path

from simstudy.benchmark.verdict import Verdict
from simstudy.core.errors import InputError
from simstudy.io.files import write_atomically
from simstudy.report.verdict import VerdictRecord, read_verdict
from simstudy.results.run_directory import MANIFEST, REPORT, VERDICT
lazy from simstudy.report.page import write_study_page, write_verdict_page
lazy from simstudy.report.results import Results


def prepare_verdict_directory(directory: Path) -> None:
    """Remove the files of a check that stopped at the contract, and refuse any others.

    A run replaces these files in a run directory. Without a manifest, it takes them for a user's.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"'{directory}' is a file. Give a directory for the results.")
    if (directory / MANIFEST).exists():
        return
    is_earlier_check = read_verdict(directory) is not None
    for path in (directory / REPORT, directory / VERDICT):
        if path.exists() and not is_earlier_check:
            raise InputError(f"A check would replace '{path}'. Choose another directory.")
        path.unlink(missing_ok=True)


def save_verdict(verdict: Verdict, directory: Path, results: Results | None = None) -> None:
    """Write verdict.json and the page. `results` is None if the suite did not run."""
    fields = {"checked": datetime.now(UTC).isoformat(timespec="seconds"), **verdict.record.fields}
    with write_atomically(directory / VERDICT) as temporary_path:
        temporary_path.write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")
    if results is None:
        write_verdict_page(VerdictRecord(fields), directory / REPORT)
    else:
        write_study_page(results, directory / REPORT, cites_summary=True)
