"""`simstudy merge`."""

import sys
from pathlib import Path

lazy import pandas as pd

from simstudy.cli.flags import Flag
from simstudy.cli.run import print_outputs
from simstudy.cli.summarize import print_headline
lazy from simstudy.cli.terminal import print_table
lazy from simstudy.core.errors import format_list
lazy from simstudy.runner.merging import MergedRun, merge
lazy from simstudy.runner.progress import format_count

_MAX_ROWS_SHOWN = 20


def execute_command(*directories: Path, out: Path | None = None, no_report: Flag = False) -> None:
    """Combine the shards of a study. If fits are missing, list them and exit with code 1.

    Parameters
    ----------
    directories
        The directory that the shards were run into, or several, or the shards' own directories.
    out
        The output directory. By default, the directory that the shards were run into.
    no_report
        Skip report.html.
    """
    merged = merge(directories, out, report=not no_report, show=print_headline)
    if merged.missing:
        _print_missing_fits(merged)
        sys.exit(1)
    print_outputs(merged.directory)


def _print_missing_fits(merged: MergedRun) -> None:
    estimators_by_gap: dict[tuple[str, str, int], list[str]] = {}
    for gap in merged.missing:
        key = gap.scenario, format_list(gap.replicates, 5), len(gap.replicates)
        estimators_by_gap.setdefault(key, []).append(gap.estimator)
    rows = [
        (scenario, format_list(names, 5), replicates, count * len(names))
        for (scenario, replicates, count), names in estimators_by_gap.items()
    ]
    table = pd.DataFrame(rows, columns=["Scenario", "Estimators", "Replicates", "Missing"])
    title = f"The study is missing {format_count(int(table['Missing'].sum()), 'fit')}."
    print_table(table.head(_MAX_ROWS_SHOWN), title)
    if len(table) > _MAX_ROWS_SHOWN:
        print(f"... and {len(table) - _MAX_ROWS_SHOWN:,} more rows.")
    if merged.unfinished_shards:
        print(f"Run these shards and merge again: {format_list(merged.unfinished_shards, 1000)}.")
    print(f"The finished fits are in {merged.directory}; `simstudy run` into it computes the rest.")
