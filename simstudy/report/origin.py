"""One interface to the estimates in a run directory or in a user's table."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from simstudy.core.errors import InputError
from simstudy.io.tables import TableSource
from simstudy.report.estimates import TableOptions, read_estimates
from simstudy.report.verdict import VerdictRecord, read_verdict
from simstudy.results.run_directory import Run, read_run

_MAX_BATCH_FITS = 100_000  # bounds the memory for scoring a run
_MAX_PART_ROWS = 1_000_000  # the same for a scenario with more fits than a batch


@dataclass(frozen=True, eq=False)
class EstimateOrigin:
    """The design of a study, and a reader of its estimates."""

    factors: pd.DataFrame
    """A row for each scenario, in order, indexed by its name."""
    estimators: list[str]
    read_scenarios: Callable[[Sequence[str]], pd.DataFrame]
    """Returns the estimates of the named scenarios."""
    run: Run | None = None
    replicate_names: pd.Index[Any] | None = None
    """The names of the replicates, if they are not integers."""
    notes: list[str] = field(default_factory=list)

    @property
    def manifest(self) -> Mapping[str, Any]:
        """The run's manifest; empty for a table."""
        return self.run.manifest if self.run else {}

    @property
    def study(self) -> Mapping[str, Any]:
        """The study's settings; empty for a table."""
        return self.run.manifest["study"] if self.run else {}

    @property
    def verdict(self) -> VerdictRecord | None:
        """The saved verdict, if the run is that of a check."""
        return read_verdict(self.run.directory) if self.run else None

    def read_batches(self) -> Iterator[Iterable[pd.DataFrame]]:
        """Yield all estimates in batches of whole scenarios. A table is one batch.

        A batch has one part, or for a large scenario a part for each group of parameters.
        """
        names: list[str] = [] if self.run else self.factors.index.tolist()
        fit_count = 0
        for scenario in self.manifest.get("scenarios", []):
            scenario_fit_count = scenario["replicates"] * len(self.estimators)
            if names and fit_count + scenario_fit_count > _MAX_BATCH_FITS:
                yield self._read_parts(names, fit_count)
                names, fit_count = [], 0
            names.append(scenario["name"])
            fit_count += scenario_fit_count
        yield self._read_parts(names, fit_count)

    def read_parameter(self, scenarios: Sequence[str], parameter: str) -> pd.DataFrame:
        """Return at least the estimates of `parameter`, and a row for every fit."""
        if self.run is None:
            return self.read_scenarios(scenarios)
        return _order_categories(self.run.read(scenarios, [parameter]), self.run)

    def _read_parts(self, names: Sequence[str], fit_count: int) -> Iterable[pd.DataFrame]:
        if self.run is None or fit_count <= _MAX_BATCH_FITS:
            return [self.read_scenarios(names)]
        parts = self.run.iterate_parameter_groups(names[0], _MAX_PART_ROWS)
        return map(partial(_order_categories, run=self.run), parts)


def open_origin(source: Run | TableSource, options: TableOptions) -> EstimateOrigin:
    """Open a run directory, or a table of estimates with its `options`."""
    if isinstance(source, str | Path) and Path(source).expanduser().is_dir():
        source = read_run(Path(source).expanduser())
    if not isinstance(source, Run):
        return _open_table(source, options)
    if options != TableOptions():
        raise InputError(
            "A run has its own scenarios, columns and true values, so leave out --by, --column, "
            "--truth, --encoding and --decimal."
        )
    return _open_run(source)


def _open_run(run: Run) -> EstimateOrigin:
    scenarios = run.manifest["scenarios"]
    names = pd.Index([scenario["name"] for scenario in scenarios], name="scenario")
    factors = pd.DataFrame([scenario["factors"] for scenario in scenarios], index=names)
    estimators = list(run.manifest["estimators"])

    def read_scenarios(requested: Sequence[str]) -> pd.DataFrame:
        return _order_categories(run.read(requested), run)

    return EstimateOrigin(factors, estimators, read_scenarios, run)


def _order_categories(frame: pd.DataFrame, run: Run) -> pd.DataFrame:
    """Give the scenarios and estimators the order of the study."""
    scenarios = [scenario["name"] for scenario in run.manifest["scenarios"]]
    frame["scenario"] = frame["scenario"].cat.set_categories(scenarios)
    frame["estimator"] = frame["estimator"].cat.set_categories(list(run.manifest["estimators"]))
    return frame


def _open_table(source: TableSource, options: TableOptions) -> EstimateOrigin:
    rows, factors, replicate_names, notes = read_estimates(source, options)

    def read_scenarios(requested: Sequence[str]) -> pd.DataFrame:
        return rows if len(requested) == len(factors) else rows[rows["scenario"].isin(requested)]

    estimators = rows["estimator"].cat.categories.tolist()
    return EstimateOrigin(factors, estimators, read_scenarios, None, replicate_names, notes)
