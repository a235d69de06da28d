"""The report of a study, as one HTML page or as a file per table and figure."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from simstudy.core.errors import InputError
from simstudy.core.shell import format_command
from simstudy.io.files import check_overwrite, write_atomically
from simstudy.metrics.measures import MEASURES, get_measure
from simstudy.rendering.colours import assign_colours
from simstudy.rendering.page import create_file_stem, render_page
from simstudy.rendering.style import FIGURE_FORMATS, serialize_figure
from simstudy.rendering.table_formats import TABLE_FORMATS, serialize_tables
from simstudy.report import ademp, findings, sections
from simstudy.report.headline import MAX_DETAILED_PARAMETERS, list_headline_sentences
from simstudy.report.results import Estimates, Results, read_results
from simstudy.report.sections import FigureItem, ReportItem, TableItem
from simstudy.report.summarize import write_summary
from simstudy.report.tables import describe_scoring
from simstudy.report.verdict import VerdictRecord
from simstudy.results.run_directory import REPORT, SUMMARY

_TEMPLATES = Path(__file__).parent / "templates"
_EXPORT_FORMATS = (*TABLE_FORMATS, *FIGURE_FORMATS)
# Limits on the size of the page. The export and summary.csv are complete.
_MAX_TABLE_ROWS, _MAX_FAILURE_ROWS = 600, 100


def write_report(source: Estimates, path: str | Path | None = None) -> Path:
    """Write a self-contained HTML page: the answer, findings, the design, failures and versions.

    A run's report.html cites its summary.csv, so writing that page updates that file too.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    path
        The output file; by default, report.html in the run directory.

    Returns
    -------
    pathlib.Path
        The file that was written.

    Raises
    ------
    InputError
        If `source` is a table and `path` is not given.
    """
    results = read_results(source)
    run = results.origin.run
    if not path:
        if run is None:
            raise InputError("A table of estimates has no run directory. Give a `path` (--out).")
        path = run.directory / REPORT
    if (verdict := results.origin.verdict) and not verdict.has_suite_run:
        write_verdict_page(verdict, Path(path))
        return Path(path)
    summary_path = find_cited_summary(results, Path(path))
    write_study_page(results, Path(path), cites_summary=summary_path is not None)
    if summary_path:
        write_summary(results, summary_path)
    return Path(path)


def find_cited_summary(results: Results, page_path: Path) -> Path | None:
    """Return the summary.csv of a run's own page, unless updating it would drop a measure."""
    run, scoring = results.origin.run, results.scoring
    if run is None or page_path.resolve() != (run.directory / REPORT).resolve():
        return None
    is_complete = set(scoring.measures) >= {*MEASURES, *results.origin.study.get("measures", ())}
    return run.directory / SUMMARY if is_complete and (run.directory / SUMMARY).exists() else None


def write_study_page(results: Results, path: Path, *, cites_summary: bool) -> None:
    """Write the report. `cites_summary` says that the run's summary.csv has the same numbers."""
    _write_page(path, "report.html", cites_summary=cites_summary, **_build_context(results))


def write_verdict_page(verdict: VerdictRecord, path: Path) -> None:
    """Write the page of a check that has no simulations."""
    title = f"Check of {verdict.fields['estimator']}"
    _write_page(path, "verdict.html", title=title, verdict=verdict)


def _write_page(path: Path, template: str, **context: Any) -> None:
    text = render_page(_TEMPLATES / template, **context)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _build_context(results: Results) -> dict[str, Any]:
    study, fit_counts = results.origin.study, results.fits["fits"].tolist() or [0]
    verdict, parameters = results.origin.verdict, results.primary_parameters
    computed_measures = set(results.summary["measure"].unique())
    measures = [
        name for name in (*MEASURES, *results.scoring.custom_measures) if name in computed_measures
    ]
    parameter_sections = {
        name: _select_page_items(results, sections.list_parameter_items(results, name))
        for name in parameters[: sections.MAX_PARAMETERS]
    }
    first_section = next(iter(parameter_sections.values()), [])
    has_figure = first_section and isinstance(first_section[0], FigureItem)
    return {
        "title": study.get("title") or study.get("name") or "Simulation results",
        "study": study,
        "manifest": results.origin.manifest,
        "study_source": json.dumps(study.get("source"), indent=1, ensure_ascii=False),
        "results": results,
        "verdict": verdict,
        "headline": [] if verdict else list_headline_sentences(results),
        "headline_figures": [first_section.pop(0)] if has_figure else [],
        "scoring_flags": format_command(results.scoring_flags),
        "scoring_note": describe_scoring(results),
        "colours": assign_colours(results.estimators),
        "replicate_counts": sorted({min(fit_counts), max(fit_counts)}),
        "fit_count": sum(fit_counts),
        "failure_count": int((results.fits["failed"] + results.fits["incomplete"]).sum()),
        "critical_value": findings.compute_critical_value(len(results.factors)),
        "min_replicates": findings.MIN_REPLICATES,
        "overview": _select_page_items(results, sections.list_overview_items(results)),
        "findings": {
            name: findings.list_findings(results, name)
            for name in parameters[:MAX_DETAILED_PARAMETERS]
        },
        "parameter_sections": parameter_sections,
        "diagnostics": _select_page_items(results, sections.list_diagnostic_items(results)),
        "design": {item.name: item for item in sections.list_design_items(results)},
        "mechanisms": ademp.describe_mechanisms(results),
        "methods": ademp.describe_methods(results),
        "measures": list(map(get_measure, measures)),
        "failures": list(sections.list_failure_items(results, _MAX_FAILURE_ROWS)),
    }


def _select_page_items(results: Results, items: Iterable[ReportItem]) -> list[ReportItem]:
    is_short = len(results.fits) <= _MAX_TABLE_ROWS
    return [
        item
        for item in items
        if (
            item.is_in_page
            if isinstance(item, FigureItem)
            else is_short or not item.has_scenario_rows
        )
    ]


def export_report(
    source: Estimates,
    output_directory: str | Path,
    formats: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Write each table and figure of the report to a separate file.

    Parameters
    ----------
    source
        A run or its directory, a table of estimates, or the result of `read_results`.
    output_directory
        The directory for the files.
    formats
        Any of csv, md, tex and docx for tables, and pdf, svg and png for figures; by default, all.
    overwrite
        Replace existing files.

    Returns
    -------
    list of pathlib.Path
        The files that were written.

    Raises
    ------
    InputError
        If a format is unknown, or a file exists and `overwrite` is false. Nothing is written.
    """
    results = read_results(source)
    formats = [name.lower() for name in formats] or _EXPORT_FORMATS
    if unknown := [name for name in formats if name not in _EXPORT_FORMATS]:
        choices = ", ".join(_EXPORT_FORMATS)
        raise InputError(f"There is no format '{unknown[0]}'. Choose from: {choices}.")
    outputs: list[tuple[ReportItem, dict[str, Path]]] = []
    used_stems: set[tuple[bool, str]] = set()
    for item in _list_all_items(results):
        stem, is_figure = create_file_stem(item.name), isinstance(item, FigureItem)
        while (is_figure, stem.lower()) in used_stems:  # a file system can be case-insensitive
            stem += "_"
        used_stems.add((is_figure, stem.lower()))
        if suffixes := [name for name in formats if (name in FIGURE_FORMATS) == is_figure]:
            outputs.append((item, {x: Path(output_directory, f"{stem}.{x}") for x in suffixes}))
    all_paths = [path for _, paths in outputs for path in paths.values()]
    check_overwrite(*all_paths, overwrite=overwrite)
    for item, paths in outputs:
        if isinstance(item, FigureItem):
            contents = serialize_figure(item.draw(), list(paths))
        else:
            table = item.build()
            contents = {suffix: serialize_tables([table], suffix) for suffix in paths}
        for suffix, path in paths.items():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(contents[suffix])
    return all_paths


def _list_all_items(results: Results) -> Iterator[ReportItem]:
    if verdict := results.origin.verdict:
        yield TableItem("contract", verdict.build_contract_table)
        for name, table in verdict.build_tables():
            yield TableItem(name, partial(replace, table))
        if not verdict.has_suite_run:
            return
    yield from sections.list_overview_items(results)
    for name in results.primary_parameters:
        yield from sections.list_parameter_items(results, name)
    yield from sections.list_diagnostic_items(results)
    yield from sections.list_design_items(results)
    yield from sections.list_failure_items(results)
