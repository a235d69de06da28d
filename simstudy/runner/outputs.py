"""The output files of a run, and the result of `simstudy.run`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

lazy import pandas as pd

from simstudy.results.fit_store import FitStore
from simstudy.results.run_directory import REPORT, SUMMARY, Run, write_estimates, write_manifest
lazy from simstudy.rendering.tables import render_notebook_html
lazy from simstudy.report.headline import list_headline_sentences, list_headline_tables
lazy from simstudy.report.page import write_study_page
lazy from simstudy.report.results import Results, read_results
lazy from simstudy.report.summarize import write_summary

_MAX_NOTEBOOK_ROWS = 60
ResultsCallback = Callable[["Results"], None]


@dataclass(frozen=True, eq=False)
class StudyRun(Run):
    """A run whose `estimates`, `summary` and `failures` are read on first access."""

    computed: int = 0
    """How many fits this call made. The rest were saved before."""
    measures: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def results(self) -> Results:
        """The scored results, for tables and plots."""
        return read_results(self)

    @property
    def summary(self) -> pd.DataFrame:
        """The rows of summary.csv."""
        return self.results.summary

    @property
    def failures(self) -> pd.DataFrame:
        """How many fits failed, by scenario, estimator and reason."""
        return self.results.failures

    def _repr_html_(self) -> str:
        question = filter(None, [self.manifest["study"].get("question")])
        tables = list(list_headline_tables(self.results))
        table = [x for x in tables if len(x.cells) <= _MAX_NOTEBOOK_ROWS][:1] or tables[-1:]
        location = f"The results are in {self.directory}."
        return render_notebook_html(
            *question, *list_headline_sentences(self.results), *table, location
        )


def write_outputs(
    run: StudyRun, store: FitStore, *, summary: bool, report: bool, show: ResultsCallback | None
) -> None:
    """Write a complete run's files. The report is slow, so it comes after `show`."""
    run.manifest["complete"] = True
    write_manifest(run.directory, run.manifest)
    write_estimates(run.directory, run.manifest, store)
    if summary:
        write_summary(run.results, run.directory / SUMMARY)
    if show:
        show(run.results)
    if report:
        write_study_page(run.results, run.directory / REPORT, cites_summary=summary)
