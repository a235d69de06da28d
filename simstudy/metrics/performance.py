"""Performance measures of a table of estimates, computed in blocks that fit the CPU cache."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.limits import check_limit
from simstudy.metrics.custom_measures import INPUT_COLUMNS, CustomMeasure, evaluate_custom_measure
from simstudy.metrics.estimate_matrices import EstimateMatrices
from simstudy.metrics.fit_index import CELL_KEY, FitIndex, count_failures
from simstudy.metrics.intervals import complete_intervals
from simstudy.metrics.measures import MEASURES
from simstudy.metrics.row_groups import RowGroups
from simstudy.metrics.row_statistics import RowStatistic

_BLOCK_ROW_COUNT = 100_000
"""Keeps each matrix of a block under 1 MB."""
_MAX_MATRIX_SIZE = 50_000_000
"""400 MB for each matrix. Estimators with disjoint replicate numbers can exceed it."""


@dataclass(frozen=True)
class MeasureOptions:
    """The measures to compute, and the replicates to compute them on."""

    reference: str
    common: bool = False
    measures: Collection[str] = tuple(MEASURES)
    custom_measures: Mapping[str, CustomMeasure] = field(default_factory=dict)
    custom_parameters: Collection[str] | None = None
    """The parameters that custom measures are applied to; None for all."""


@dataclass(frozen=True)
class PerformanceTables:
    """`summary` has a row for each defined measure; `outliers` has rows of the estimates."""

    summary: pd.DataFrame
    fits: pd.DataFrame
    failure_records: pd.DataFrame
    outliers: pd.DataFrame

    @property
    def failures(self) -> pd.DataFrame:
        return count_failures(self.failure_records)


@np.errstate(all="ignore")  # an undefined measure becomes NaN, and gets no row
def compute_performance(
    estimates: pd.DataFrame, scoring: MeasureOptions, contrasts: Mapping[str, float]
) -> PerformanceTables:
    """Compute the measures of complete scenarios, from estimates with categorical text columns.

    `contrasts` has an entry for each parameter that is a log hazard ratio.
    """
    fits = FitIndex(estimates)
    names = [*(name for name in MEASURES if name in scoring.measures), *scoring.custom_measures]
    parts = [_stack_statistics(*fits.compute_measures(), names)]
    is_outlier = np.zeros(len(estimates), bool)
    for rows in _split_into_blocks(fits, fits.select_scored_rows(scoring.common)):
        block = _EstimateBlock(fits, rows, scoring.reference, contrasts)
        statistics = block.evaluate_custom_measures(scoring) | {
            name: measure.formula(block.cells)
            for name, measure in MEASURES.items()
            if measure.formula and name in names
        }
        parts.append(_stack_statistics(block.keys, statistics, names))
        if "outliers" in names:
            is_outlier[block.source_rows[block.cells.is_outlier.ravel()]] = True
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.lexsort([columns[name] for name in reversed([*CELL_KEY, "measure"])])
    summary = pd.DataFrame({name: column[order] for name, column in columns.items()})
    for name in CELL_KEY:
        summary[name] = pd.Categorical.from_codes(summary[name], estimates[name].cat.categories)
    summary["measure"] = pd.Categorical.from_codes(summary["measure"], pd.Index(names))
    return PerformanceTables(
        summary, fits.count_by_arm(), fits.list_failures(), estimates[is_outlier]
    )


def combine_parameter_groups(parts: Sequence[PerformanceTables]) -> PerformanceTables:
    """Combine the measures of disjoint groups of parameters, each computed over the same fits."""
    first, *others = parts
    if not others:
        return first
    omissions = [x.failure_records[~x.failure_records["is_fit_failure"]] for x in others]
    return PerformanceTables(
        pd.concat(x.summary for x in parts).sort_values([*CELL_KEY, "measure"], ignore_index=True),
        first.fits,
        pd.concat([first.failure_records, *omissions]),
        pd.concat(x.outliers for x in parts),
    )


def _split_into_blocks(fits: FitIndex, is_scored: BoolArray) -> Iterator[IntArray]:
    """Yield the rows of whole estimands, with similar replicate counts together to limit padding.

    An estimand is a scenario and parameter.
    """
    if not is_scored.any():
        return
    estimands = RowGroups.from_keys(
        fits.scenario[fits.cells.last_rows], fits.parameter[fits.cells.last_rows]
    )
    sizes = np.bincount(estimands.index, fits.cells.sizes).astype(int)
    size_class = np.log2(sizes / estimands.sizes).astype(int)
    order = np.argsort(size_class, kind="stable")
    chunk_index = np.empty_like(sizes)
    chunk_index[order] = np.cumsum(sizes[order]) // _BLOCK_ROW_COUNT
    blocks = RowGroups.from_keys(size_class, chunk_index)
    cell_blocks = blocks.index.astype(np.min_scalar_type(blocks.size))[estimands.index]
    order = np.argsort(cell_blocks[fits.cells.index], kind="stable")
    for rows in np.split(order, np.cumsum(np.bincount(blocks.index, sizes)).astype(int)[:-1]):
        if len(scored_rows := rows[is_scored[rows]]):
            yield scored_rows


class _EstimateBlock:
    """Rows of the estimates as matrices, in which each estimand's replicates are aligned."""

    def __init__(
        self, fits: FitIndex, rows: IntArray, reference: str, contrasts: Mapping[str, float]
    ) -> None:
        self.table = fits.estimates
        scenario, estimator, parameter = keys = [getattr(fits, name)[rows] for name in CELL_KEY]
        estimands = RowGroups.from_keys(scenario, parameter)
        cells = RowGroups.from_keys(estimands.index, estimator)
        replicates = RowGroups.from_keys(estimands.index, fits.replicate[rows])
        widths = estimands.count_rows(replicates.last_rows)
        self.shape = cells.size, int(widths.max())
        check_limit(
            _MAX_MATRIX_SIZE,
            self.shape[0] * self.shape[1],
            "estimators times replicates in one scenario",
            "Give the estimators the same replicate numbers, or summarise fewer at a time.",
        )
        column = replicates.index - (np.cumsum(widths) - widths)[estimands.index]
        self.source_rows = np.full(self.shape[0] * self.shape[1], -1)
        """The table row of each matrix entry, or -1 for padding."""
        self.source_rows[cells.index * self.shape[1] + column] = rows
        self.padding = np.flatnonzero(self.source_rows < 0)
        self.keys = np.column_stack([key[cells.last_rows] for key in keys])
        self.parameters = self.table["parameter"].cat.categories[self.keys[:, 2]]

        estimand = estimands.index[cells.last_rows]
        is_reference = self.table["estimator"].cat.categories[self.keys[:, 1]] == reference
        references = np.full(estimands.size, -1)
        references[estimand[is_reference]] = np.flatnonzero(is_reference)
        truths = self.table["truth"].to_numpy()[rows]
        cell_truths = truths[cells.last_rows]
        # Bits are compared, so that NaN equals NaN.
        is_constant = (truths.view(np.int64) == cell_truths[cells.index].view(np.int64)).all()
        estimate = self.build_matrix("estimate")
        self.cells = EstimateMatrices(
            cell_truths[:, None] if is_constant else self.build_matrix("truth"),
            estimate,
            *complete_intervals(estimate, *map(self.build_matrix, ("se", "lower", "upper"))),
            np.array([contrasts.get(name, np.nan) for name in self.parameters]),
            np.where(references[estimand] < 0, np.arange(cells.size), references[estimand]),
        )

    def build_matrix(self, column: str) -> FloatArray:
        values = np.asarray(self.table[column].to_numpy()[self.source_rows], dtype=float)
        values[self.padding] = np.nan
        return values.reshape(self.shape)

    def evaluate_custom_measures(self, scoring: MeasureOptions) -> dict[str, RowStatistic]:
        if not (measures := scoring.custom_measures):
            return {}
        matrices = (getattr(self.cells, name) for name in INPUT_COLUMNS[1:])
        inputs = np.stack(np.broadcast_arrays(self.build_matrix("replicate"), *matrices), axis=-1)
        results = np.full((len(measures), 3, self.shape[0]), np.nan)
        for cell, parameter in enumerate(self.parameters):
            if scoring.custom_parameters is None or parameter in scoring.custom_parameters:
                rows = inputs[cell, ~np.isnan(self.cells.estimate[cell])]
                results[..., cell] = [evaluate_custom_measure(*m, rows) for m in measures.items()]
        return {name: RowStatistic(*result) for name, result in zip(measures, results, strict=True)}


def _stack_statistics(
    keys: IntArray, statistics: Mapping[str, RowStatistic], names: list[str]
) -> dict[str, FloatArray | IntArray]:
    """Return long-format columns, with a row for each cell and defined measure in `names`."""
    values = np.full((3, len(keys), len(names)), np.nan)
    for index, name in enumerate(names):
        if statistic := statistics.get(name):
            values[:, :, index] = statistic.value, statistic.mcse, statistic.n
    cell, measure = np.nonzero(~np.isnan(values[0]))
    value, mcse, n = values[:, cell, measure]
    key_columns = dict(zip(CELL_KEY, keys[cell].T, strict=True))
    return key_columns | {"measure": measure, "value": value, "mcse": mcse, "n": n.astype(np.int64)}
