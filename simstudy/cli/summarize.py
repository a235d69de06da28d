"""`simstudy summarize`, and the tables that end a run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cyclopts import Group, Parameter
lazy from rich.console import Console
lazy from rich.text import Text

from simstudy.cli.flags import Flag, RepeatedFlag, parse_marker_numbers, split_comma_separated
from simstudy.core.errors import InputError
lazy from simstudy.cli.terminal import create_console, format_grouped_table, sanitize_text
lazy from simstudy.io.files import validate_output_paths
lazy from simstudy.report.export import export_estimates, write_tables
lazy from simstudy.report.headline import list_headline_sentences, list_headline_tables
lazy from simstudy.report.overview import (
    build_failure_summary,
    build_means_table,
    build_range_table,
)
lazy from simstudy.report.results import Estimates, Results, read_results
lazy from simstudy.report.summarize import write_summary
lazy from simstudy.report.tables import (
    HAZARD_RATIO_MEASURES,
    find_unscored_parameters,
    performance_table,
)

_MAX_SCENARIOS_SHOWN = 12
_HEADLINE_WIDTH = 100
_MAX_HEADLINE_LINES = 42
"""With the progress messages and the final lines, a run prints at most 50."""


@Parameter(name="*", group=Group("Scoring", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class ScoringFlags:
    """How `simstudy summarize` and `simstudy report` read and score estimates."""

    by: str | None = None
    """A table's grouping columns, such as n,baseline. By default they are inferred."""
    column: RepeatedFlag = None
    """A table's column for a role, such as estimate=log_hr. Can be repeated."""
    truth: RepeatedFlag = None
    """A table's true value: a number, or PARAMETER=NUMBER. Can be repeated."""
    encoding: str | None = None
    """A table file's text encoding, such as cp1250."""
    decimal: str | None = None
    """A table file's decimal mark, "." or ","."""
    reference: str | None = None
    """The estimator that the others are paired with. By default, the first."""
    common: Flag = False
    """Score only the replicates in which every estimator succeeded."""
    contrast: RepeatedFlag = None
    """The difference that hazard ratios are for. By default the study's, or 10. For one
    marker, bmi=2. Can be repeated."""
    measure: RepeatedFlag = None
    """Add a measure of your own, as name=file.py:function. It runs that code."""

    def score_estimates(self, path: Path) -> Results:
        return read_results(
            path,
            by=None if self.by is None else split_comma_separated(self.by),
            reference=self.reference,
            common=self.common,
            contrast=parse_marker_numbers("--contrast", self.contrast),
            measures=_parse_assignments(self.measure, "--measure name=file.py:function"),
            columns=_parse_assignments(self.column, "--column ROLE=NAME, such as estimate=log_hr"),
            truth=_parse_truth(self.truth),
            encoding=self.encoding,
            decimal=self.decimal,
        )


def execute_command(
    estimates: Path,
    /,
    *,
    out: Path | None = None,
    scoring: ScoringFlags | None = None,
    parameter: RepeatedFlag = None,
    show: str | None = None,
    full: Flag = False,
    export: Path | None = None,
    overwrite: Flag = False,
) -> None:
    """Score a run, or any table of estimates.

    Parameters
    ----------
    estimates
        A run's directory, or a table with a row for each estimate.
    out
        Write every measure to a .csv file, or the rounded tables to .md, .tex or .docx.
    parameter
        Show this parameter. Can be repeated.
    show
        The measures to show, such as bias,coverage,power.
    full
        Print every scenario, however many there are.
    export
        Write the estimates themselves as CSV for R and Stata.
    overwrite
        Replace existing files.
    """
    if out and out.suffix.lower() not in (".csv", ".md", ".tex", ".docx"):
        raise InputError(f"--out must end in .csv, .md, .tex or .docx, which '{out}' does not.")
    validate_output_paths([estimates], [out, export], overwrite)
    results = (scoring or ScoringFlags()).score_estimates(estimates)
    measures = None if show is None else split_comma_separated(show)
    print_summary(results, parameters=parameter, measures=measures, full=full)
    if out and out.suffix.lower() == ".csv":
        write_summary(results, out)
    elif out:
        names = parameter or results.primary_parameters
        write_tables([performance_table(results, name, measures) for name in names], out)
    if export:
        export_estimates(results, export)
    for path in filter(None, (out, export)):
        print(f"Wrote {path}")


def _parse_assignments(assignments: list[str] | None, usage: str) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of a repeated flag, whose syntax `usage` shows."""
    pairs = [assignment.partition("=") for assignment in assignments or ()]
    values = {key: value for key, separator, value in pairs if separator}
    if len(values) < len(pairs):
        raise InputError(f"Write {usage}, once for each key.")
    return values


def _parse_truth(arguments: list[str] | None) -> float | dict[str, float] | None:
    """Parse --truth: one number, or PARAMETER=NUMBER for each parameter."""
    if not arguments:
        return None
    pairs = [argument.rpartition("=") for argument in arguments]  # a name may contain "="
    with suppress(ValueError):
        values = {name: float(number) for name, _, number in pairs}
        if len(values) == len(pairs) and ("" not in values or len(pairs) == 1):
            return values.get("", values)
    raise InputError(
        "Write --truth NUMBER, or --truth PARAMETER=NUMBER for each parameter, not "
        f"{' '.join(arguments)!r}. To name a column, write --column truth=NAME."
    )


def print_summary(
    source: Estimates,
    *,
    parameters: Sequence[str] | None = None,
    measures: Sequence[str] | None = None,
    full: bool = False,
    console: Console | None = None,
) -> None:
    """Print the leading parameters' tables and the failures. Of many scenarios, only the range."""
    results = read_results(source)
    console = console or create_console()
    is_brief = len(results.factors) > _MAX_SCENARIOS_SHOWN and not (full or measures)
    unscored_names = [] if parameters or measures or is_brief else find_unscored_parameters(results)
    tables = [build_means_table(results, unscored_names)] if unscored_names else []
    for name in parameters or [
        name for name in results.primary_parameters if name not in unscored_names
    ]:
        tables.append(
            build_range_table(results, name)
            if is_brief
            else performance_table(results, name, measures)
        )
        if not (is_brief or measures) and "hr_truth" in results.get_measure_names(name):
            tables.append(performance_table(results, name, HAZARD_RATIO_MEASURES[:4]))
    for table in [*tables, build_failure_summary(results)]:
        console.print(format_grouped_table(table, console.width))
    for note in _list_notes(results):
        console.print(sanitize_text(note))
    if is_brief:
        console.print("For each scenario's rows, run simstudy summarize with --full.")


def print_headline(results: Results, console: Console | None = None) -> None:
    """Print the study's answer, and the longest table of its first parameter that has space."""
    console = console or create_console()
    width = min(console.width, _HEADLINE_WIDTH)

    def wrap_lines(text: Text) -> list[Text]:
        return list(text.wrap(console, width))

    paragraphs = [*list_headline_sentences(results), *_list_notes(results)]
    answer = wrap_lines(sanitize_text("\n".join(paragraphs)))
    tables = [wrap_lines(format_grouped_table(x, width)) for x in list_headline_tables(results)]
    line_count = _MAX_HEADLINE_LINES - len(answer)
    table = next((lines for lines in tables if len(lines) <= line_count), [])
    if line_count < 0:
        answer[_MAX_HEADLINE_LINES - 1 :] = [Text("...")]
    for line in [Text(), *table, *answer, Text()]:
        line.rstrip()
        console.print(line)


def _list_notes(results: Results) -> list[str]:
    notes = list(results.notes)
    if results.origin.run and not results.origin.run.complete:
        notes.append("The run is unfinished: these are the fits that are saved so far.")
    if outlier_count := results.outliers["parameter"].isin(results.primary_parameters).sum():
        notes.append(
            f"Flagged as outliers, and kept in every measure: {outlier_count:,} estimates."
        )
    return notes
