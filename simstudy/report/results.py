"""The estimates and performance measures from which all tables, plots and reports are built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.estimands import ESTIMAND_PREFIX
from simstudy.core.parameters import parse_parameter_names
from simstudy.io.tables import TableSource
from simstudy.metrics.custom_measures import CustomMeasure
from simstudy.metrics.fit_index import FitIndex
from simstudy.metrics.measures import MEASURES
from simstudy.metrics.performance import (
    MeasureOptions,
    PerformanceTables,
    combine_parameter_groups,
    compute_performance,
)
from simstudy.report.estimates import NUMERIC_COLUMNS, TableOptions, Truth, fill_intervals
from simstudy.report.origin import EstimateOrigin, open_origin
from simstudy.results.run_directory import Run
lazy from simstudy.plugins import load_object

_MAX_DEFAULT_PARAMETERS = 6
_PLOT_COLUMNS = ["scenario", "estimator", "parameter", "replicate", *NUMERIC_COLUMNS[:5]]


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The scored estimates of a study, as returned by `read_results`.

    The measures are computed on first access and cached.

    Attributes
    ----------
    origin
        The run or table that provides the estimates.
    scoring
        The measures to compute, and the reference estimator.
    contrast
        The marker difference for hazard ratios, or one for each marker; None for the study's.
    warnings
        Messages about custom measures that could not be loaded.
    """

    origin: EstimateOrigin
    scoring: MeasureOptions
    contrast: float | Mapping[str, float] | None = None
    warnings: Sequence[str] = ()
    _estimate_cache: dict[object, pd.DataFrame] = field(default_factory=dict)

    @property
    def factors(self) -> pd.DataFrame:
        """The factor levels, with a row per scenario, indexed by its name."""
        return self.origin.factors

    @property
    def estimators(self) -> list[str]:
        """The estimator names, in the order of the study."""
        return self.origin.estimators

    @property
    def marginal_hazard_ratios(self) -> list[str]:
        """The estimands that are marginal log hazard ratios."""
        return [
            ESTIMAND_PREFIX + name
            for name, estimand in self.origin.study.get("estimands", {}).items()
            if estimand["type"] == "marginal_hazard_ratio"
        ]

    @property
    def scoring_flags(self) -> list[str]:
        """The command-line arguments for those scoring options that are not the default."""
        flags = ["--common"] * self.scoring.common
        if isinstance(self.contrast, Mapping):
            for marker, contrast in self.contrast.items():
                flags += ["--contrast", f"{marker}={contrast:.12g}"]
        elif self.contrast:
            flags += ["--contrast", f"{self.contrast:.12g}"]
        if self.scoring.reference != self.estimators[0]:
            flags += ["--reference", self.scoring.reference]
        return flags

    @cached_property
    def _batch_scores(self) -> list[PerformanceTables]:
        batches = self.origin.read_batches()
        return [combine_parameter_groups([*map(self._score_rows, parts)]) for parts in batches]

    def _score_rows(self, rows: pd.DataFrame) -> PerformanceTables:
        contrasts = self._assign_contrasts(rows) | dict.fromkeys(self.marginal_hazard_ratios, 1.0)
        return compute_performance(rows, self.scoring, contrasts)

    def _assign_contrasts(self, rows: pd.DataFrame) -> dict[str, float]:
        """Map the value associations, or else all of a table's parameters, to their contrasts."""
        parameters = rows["parameter"].cat.categories.tolist()
        contrast = self.contrast or self.origin.study.get("contrast", 10.0)
        markers = list(contrast) if isinstance(contrast, Mapping) else []
        keys = [
            key
            for key in parse_parameter_names(parameters, markers=markers)
            if key.block == "assoc" and key.term in ("value", "lagged") and not key.modifier
        ]
        if isinstance(contrast, Mapping):
            # The parameters of a model with one marker do not name it, and take the first entry.
            has_labels, first = any(key.marker for key in keys), next(iter(contrast.values()), 1.0)
            return {
                k.name: contrast.get(
                    k.marker, 1.0 if k.marker or (has_labels and k.process) else first
                )
                for k in keys
            }
        is_generic_table = self.contrast and not (keys or self.origin.run)
        return dict.fromkeys(parameters if is_generic_table else (k.name for k in keys), contrast)

    def _concatenate_batches(self, name: str) -> pd.DataFrame:
        frames = [self._decode_labels(getattr(batch, name)) for batch in self._batch_scores]
        return pd.concat(frames, ignore_index=True)

    def _decode_labels(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Restore replicate names, and convert categoricals, which add empty cells to pivots."""
        columns = {
            str(name): pd.Index([*column.cat.categories, ""]).take(column.cat.codes.to_numpy())
            for name, column in frame.items()
            if isinstance(column.dtype, pd.CategoricalDtype)
        }
        frame = frame.assign(**columns)
        if self.origin.replicate_names is not None and "replicate" in frame:
            frame["replicate"] = self.origin.replicate_names[frame["replicate"].to_numpy()]
        return frame

    @cached_property
    def summary(self) -> pd.DataFrame:
        """`scenario`, the factors, `estimator`, `parameter`, `measure`, `value`, `mcse`, `n`."""
        return self.insert_factors(self._concatenate_batches("summary"))

    @cached_property
    def failures(self) -> pd.DataFrame:
        """The count of `failed` among `fits` per `reason`, and the first failed `replicate`."""
        return self._concatenate_batches("failures")

    @cached_property
    def outliers(self) -> pd.DataFrame:
        """The estimates that are flagged as outliers. They count in every measure."""
        return self._concatenate_batches("outliers")[_PLOT_COLUMNS[:-2]]

    @cached_property
    def fits(self) -> pd.DataFrame:
        """The counts of `fits`, `failed` and `incomplete`, per scenario and estimator.

        A `failed` fit has no estimates. An `incomplete` fit lacks that of a primary parameter.
        """
        key = ["scenario", "estimator"]
        records = self._concatenate_batches("failure_records")
        omitted = records[
            ~records["is_fit_failure"] & records["parameter"].isin(self.primary_parameters)
        ]
        counts = omitted.groupby(key)["replicate"].nunique().rename("incomplete")
        fits = self._concatenate_batches("fits").join(counts, on=key)
        return fits.assign(incomplete=fits["incomplete"].fillna(0).astype(int))

    def insert_factors(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with the factors inserted after its first column, `scenario`.

        A factor whose name is already a column, such as `n`, becomes `scenario.n`.
        """
        rows = self.factors.index.get_indexer(pd.Index(table["scenario"]))
        levels = self.factors.take(rows).set_axis(table.index)
        levels = levels.rename(columns={name: f"scenario.{name}" for name in table})
        return pd.concat([table.iloc[:, :1], levels, table.iloc[:, 1:]], axis=1)

    @cached_property
    def _scores_by_parameter(self) -> dict[Any, pd.DataFrame]:
        columns = ["scenario", "estimator", "measure", "value", "mcse", "n"]
        rows = dict(iter(self.summary[columns].groupby(self.summary["parameter"], sort=False)))
        failed = rows.pop("", None)  # scenarios in which every fit failed
        return {name: pd.concat([scores, failed]).sort_index() for name, scores in rows.items()}

    @cached_property
    def parameters(self) -> list[str]:
        """The names of all estimated parameters."""
        return [name for name in self.summary["parameter"].unique() if name]

    @cached_property
    def primary_parameters(self) -> list[str]:
        """The study's `parameters`, or else the associations and slope, or else the first six."""
        names = self.parameters
        requested = [name for name in self.origin.study.get("parameters", ()) if name in names]
        defaults = [name for name in names if name.startswith("assoc.")]
        defaults += [k.name for k in parse_parameter_names(names) if k[:2] == ("marker", "time")]
        return requested or (defaults or names)[:_MAX_DEFAULT_PARAMETERS]

    @property
    def notes(self) -> list[str]:
        """Messages on how the input was interpreted, and on what was omitted."""
        names = self.parameters
        # A check judges whichever of its parameters an estimator reports.
        requested = () if self.origin.verdict else self.origin.study.get("parameters", ())
        missing = [name for name in requested if name not in names]
        hints = [
            f"No fit has estimated '{name}'. {suggest_choice(name, names)}" for name in missing
        ]
        contrast = self.contrast or self.origin.study.get("contrast")
        hints += [
            f"`contrast` names '{marker}', which is in no parameter's name."
            for marker in (contrast if isinstance(contrast, Mapping) else ())
            if not any(f".{marker}." in name for name in names)
        ]
        return [*self.origin.notes, *self.warnings, *(hints if names else ())]

    def resolve_parameter(self, name: str | None = None) -> str:
        """Validate and return `name`; by default, return the first primary parameter."""
        if not self.parameters:
            raise InputError("There are no estimates to show: no fit has succeeded.")
        return (
            _resolve_choice("parameter", name, self.parameters)
            if name
            else self.primary_parameters[0]
        )

    def resolve_scenario(self, name: str | None = None) -> str:
        """Validate and return `name`; by default, return the first scenario."""
        return _resolve_choice("scenario", name, self.factors.index.tolist())

    def get_scores(self, parameter: str | None = None) -> pd.DataFrame:
        """Return the summary rows of `parameter`, without the factor columns."""
        return self._scores_by_parameter[self.resolve_parameter(parameter)]

    def get_measure_names(self, parameter: str | None = None) -> set[str]:
        """Return the measures that are defined for `parameter` in at least one scenario."""
        return set(self.get_scores(parameter)["measure"].unique())

    def get_measure_rows(self, name: str, parameter: str | None = None) -> pd.DataFrame:
        """Return the summary rows of the measure `name`; raise `InputError` if there are none."""
        scores = self.get_scores(parameter)
        rows = scores[scores["measure"] == name]
        if rows.empty:
            hint = suggest_choice(name, scores["measure"].unique())
            raise InputError(f"{self.resolve_parameter(parameter)} has no measure '{name}'. {hint}")
        return rows

    def read_scored_estimates(
        self, scenarios: Sequence[str], parameter: str | None = None
    ) -> pd.DataFrame:
        """Return the estimates of `parameter` that enter the measures in `scenarios`."""
        names = tuple(dict.fromkeys(map(self.resolve_scenario, scenarios)))
        parameter = self.resolve_parameter(parameter)
        if (key := (names, parameter)) not in self._estimate_cache:
            rows = self.origin.read_parameter(names, parameter)
            rows = rows[
                FitIndex(rows).select_scored_rows(self.scoring.common)
                & (rows["parameter"] == parameter)
            ]
            self._estimate_cache.clear()
            self._estimate_cache[key] = self._decode_labels(fill_intervals(rows[_PLOT_COLUMNS]))
        return self._estimate_cache[key].copy()

    def __repr__(self) -> str:
        return f"Results of {', '.join(self.estimators)} in {len(self.factors):,} scenario(s)"


Estimates = Results | Run | TableSource
"""A run or its directory, a table or its file, or the result of `read_results`."""


def read_results(
    source: Estimates,
    *,
    by: Sequence[str] | str | None = None,
    reference: str | None = None,
    common: bool = False,
    contrast: float | Mapping[str, float] | None = None,
    measures: Mapping[str, CustomMeasure | str] | None = None,
    only: Sequence[str] | None = None,
    columns: Mapping[str, str | None] | None = None,
    truth: Truth | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Results:
    """Open a run or a table of estimates, so that several tables and plots share one scoring.

    Parameters
    ----------
    source
        A run or its directory, or a table (or its file) with a row per estimate. A `Results`
        object is returned unchanged.
    by, reference, common, contrast, measures, only, columns, truth, encoding, decimal
        As in `simstudy.summarize`.

    Returns
    -------
    Results
        With the tables `summary`, `failures` and `outliers`.

    Raises
    ------
    InputError
        If an option or the table is invalid, or options are given with a `Results` object.
    """
    by = [by] if isinstance(by, str) else by
    table_options = TableOptions(by, columns or {}, truth, encoding, decimal)
    if isinstance(source, Results):
        has_options = any(option is not None for option in (reference, contrast, measures, only))
        if common or has_options or table_options != TableOptions():
            raise InputError("These results are already scored. Give the options to read_results.")
        return source
    for value in contrast.values() if isinstance(contrast, Mapping) else [contrast]:
        if value is not None and not (math.isfinite(value) and value):
            raise InputError(f"`contrast` must be finite and nonzero, such as 10; got {value}.")
    origin = open_origin(source, table_options)
    notes: list[str] = []
    custom = _load_custom_measures(origin, measures or {}, notes)
    names = [*MEASURES, *custom]
    names = names if only is None else [_resolve_choice("measure", name, names) for name in only]
    scoring = MeasureOptions(
        reference=_resolve_choice("estimator", reference, origin.estimators),
        common=common,
        measures=names,
        custom_measures={name: measure for name, measure in custom.items() if name in names},
        custom_parameters=origin.study.get("parameters") or None,
    )
    return Results(origin, scoring, contrast, notes)


def _load_custom_measures(
    origin: EstimateOrigin, explicit: Mapping[str, CustomMeasure | str], notes: list[str]
) -> dict[str, CustomMeasure]:
    """Load the `explicit` measures and those of a run made by this process; append to `notes`.

    Measures that only a manifest names are skipped, so that opening a directory runs no code.
    """
    directory = origin.study.get("folder", ".")
    requested = {**getattr(origin.run, "measures", {}), **explicit}
    for name, reference in origin.study.get("measures", {}).items():
        if name not in requested:
            notes.append(
                f"The study's measure '{name}' is code, so it is left out. To run it, add "
                f"--measure {name}={reference} (the study's directory was {directory})."
            )
    loaded = {}
    for name, measure in requested.items():
        if name in MEASURES:
            raise InputError(f"'{name}' is a built-in measure. Give yours another name.")
        if isinstance(measure, str):
            try:
                measure = load_object(measure, "." if name in explicit else directory)
            except InputError as error:
                if name in explicit:
                    raise
                notes.append(f"The measure '{name}' is left out. {error}")  # not fatal to a run
                continue
        loaded[name] = measure
    return loaded


def _resolve_choice(noun: str, name: str | None, choices: Sequence[str]) -> str:
    """Return `name` if it is one of `choices`, or the first choice if it is empty."""
    if name and name not in choices:
        raise InputError(f"There is no {noun} '{name}'. {suggest_choice(name, choices)}")
    return name or choices[0]
