"""Failed fits and their reasons, and the selection of the estimates that are scored."""

from functools import cached_property

import numpy as np
import pandas as pd

from simstudy.core.arrays import BoolArray, IntArray
from simstudy.core.limits import MAX_FITS, check_limit
from simstudy.metrics.row_groups import RowGroups, get_category_codes
from simstudy.metrics.row_statistics import RowStatistic, estimate_count, estimate_proportion

CELL_KEY = ["scenario", "estimator", "parameter"]


class FitIndex:
    """An index of the fits in a table of estimates whose text columns are categorical.

    An arm is a scenario and estimator; a fit is an arm and replicate; a cell is an arm and
    parameter. A fit fails if it has no converged, finite estimate. It fails for one parameter if
    it has no estimate of it, and another fit of its arm has a row for it.
    """

    def __init__(self, estimates: pd.DataFrame) -> None:
        self.estimates = estimates
        self.scenario, self.estimator, self.parameter = (
            get_category_codes(estimates[c]) for c in CELL_KEY
        )
        self.replicate = estimates["replicate"].to_numpy()
        is_finite = np.isfinite(estimates["estimate"].to_numpy())
        self.is_usable: BoolArray = estimates["converged"].to_numpy() & is_finite
        self.cells = RowGroups.from_keys(self.scenario, self.estimator, self.parameter)
        self.fits = RowGroups.from_keys(self.scenario, self.estimator, self.replicate)
        self.is_failed = np.zeros(self.fits.size, bool)
        if not self.is_usable.all():
            self.is_failed = self.fits.count_rows(self.is_usable) == 0
        self.arms = RowGroups.from_keys(
            self.scenario[self.fits.last_rows], self.estimator[self.fits.last_rows]
        )
        """A grouping of the fits, not of the rows."""

    @cached_property
    def _cell_arms(self) -> IntArray:
        return self.arms.index[self.fits.index[self.cells.last_rows]]

    @cached_property
    def _cell_failure_counts(self) -> IntArray:
        """The fits without a usable estimate of each cell's parameter, with or without a row."""
        usable_counts = self.cells.sizes - self.cells.count_rows(~self.is_usable)
        return self.arms.sizes[self._cell_arms] - usable_counts

    def select_scored_rows(self, common: bool) -> BoolArray:
        """Return a mask of the usable rows; if `common`, of replicates that no estimator failed."""
        mask: BoolArray = self.is_usable & (self.parameter >= 0)
        if not common:
            return mask
        fit_scenario = self.scenario[self.fits.last_rows]
        arm_counts = np.bincount(fit_scenario[self.arms.last_rows])
        cohorts = RowGroups.from_keys(fit_scenario, self.replicate[self.fits.last_rows])
        is_common = cohorts.count_rows(~self.is_failed)[cohorts.index] == arm_counts[fit_scenario]
        mask &= is_common[self.fits.index]
        estimands = RowGroups.from_keys(self.scenario[mask], self.parameter[mask])
        replicates = RowGroups.from_keys(estimands.index, self.replicate[mask])
        estimator_counts = estimands.count_distinct(self.estimator[mask])
        mask[mask] = replicates.sizes[replicates.index] == estimator_counts[estimands.index]
        return mask

    def compute_measures(self) -> tuple[IntArray, dict[str, RowStatistic]]:
        """Return the `CELL_KEY` codes of each cell, and its failure and timing measures.

        An arm with only failed fits is listed under every parameter of its scenario.
        """
        columns = [getattr(self, name)[self.cells.last_rows] for name in CELL_KEY]
        cells = np.column_stack([*columns, self._cell_arms, self._cell_failure_counts])
        named = cells[cells[:, 2] >= 0]
        is_failed_arm = self.arms.count_rows(self.is_failed) == self.arms.sizes
        if len(unnamed := cells[~np.isin(cells[:, 3], named[:, 3]) & is_failed_arm[cells[:, 3]]]):
            estimands = pd.DataFrame(named)[[0, 2]].drop_duplicates()
            expanded = pd.DataFrame(unnamed).drop(columns=2).merge(estimands, how="left").fillna(-1)
            named = np.vstack([named, expanded.sort_index(axis=1).to_numpy(np.int64)])
        keys, arms, failure_counts = named[:, :3], named[:, 3], named[:, 4]
        return keys, {
            "failures": estimate_count(failure_counts, self.arms.sizes[arms]),
            "failure_rate": estimate_proportion(failure_counts, self.arms.sizes[arms]),
            "seconds": self._compute_mean_seconds(arms),
        }

    def _compute_mean_seconds(self, arms: IntArray) -> RowStatistic:
        seconds = self.estimates["seconds"].to_numpy()[self.fits.last_rows]
        is_timed = ~np.isnan(seconds)
        fit_arms, seconds = self.arms.index[is_timed], seconds[is_timed]
        n = self.arms.count_rows(is_timed)
        mean = np.bincount(fit_arms, seconds, len(n)) / n
        sum_of_squares = np.bincount(fit_arms, (seconds - mean[fit_arms]) ** 2, len(n))
        return RowStatistic(mean[arms], np.sqrt(sum_of_squares / (n * (n - 1)))[arms], n[arms])

    def count_by_arm(self) -> pd.DataFrame:
        """Return the numbers of `fits` and of `failed` fits, by scenario and estimator."""
        arms = self.estimates[CELL_KEY[:2]].iloc[self.fits.last_rows[self.arms.last_rows]]
        return arms.assign(fits=self.arms.sizes, failed=self.arms.count_rows(self.is_failed))

    def list_failures(self) -> pd.DataFrame:
        """Return a row for each failed fit, and for each missing estimate of the other fits.

        `fits` is the size of the arm, and `is_fit_failure` marks the failed fits.
        """
        table = self.estimates[[*CELL_KEY, "reason", "converged", "replicate"]]
        is_missing = ~self.is_usable & ~self.is_failed[self.fits.index] & (self.parameter >= 0)
        omitting_fits, omitted_cells = self._find_omitted_estimates(is_missing)
        rows = np.concatenate([self.fits.last_rows[self.is_failed], np.flatnonzero(is_missing)])
        omitted = table.iloc[self.fits.last_rows[omitting_fits]].assign(
            parameter=table["parameter"].array.take(self.cells.last_rows[omitted_cells]),
            reason="",
            converged=True,
        )
        fits = np.concatenate([self.fits.index[rows], omitting_fits])
        return pd.concat([table.iloc[rows], omitted]).assign(
            is_fit_failure=self.is_failed[fits], fits=self.arms.sizes[self.arms.index[fits]]
        )

    def _find_omitted_estimates(self, is_missing: BoolArray) -> tuple[IntArray, IntArray]:
        """Return the (fit, cell) index pairs that have no row, among fits that did not fail."""
        failed_counts = self.arms.count_rows(self.is_failed)[self._cell_arms]
        has_omission = self._cell_failure_counts > failed_counts + self.cells.count_rows(is_missing)
        cells = np.flatnonzero(has_omission & (self.parameter[self.cells.last_rows] >= 0))
        if not len(cells):
            return cells, cells
        check_limit(
            MAX_FITS,
            int(self.arms.sizes[self._cell_arms[cells]].sum()),
            "estimates of parameters that only some fits report",
            "Report the same parameter names in every fit.",
        )
        fits = np.flatnonzero(~self.is_failed)
        pairs = pd.DataFrame({"fit": fits, "arm": self.arms.index[fits]}).merge(
            pd.DataFrame({"cell": cells, "arm": self._cell_arms[cells]})
        )
        fits, cells = pairs["fit"].to_numpy(), pairs["cell"].to_numpy()
        present_pairs = self.fits.index * self.cells.size + self.cells.index
        is_omitted = ~np.isin(fits * self.cells.size + cells, present_pairs)
        return fits[is_omitted], cells[is_omitted]


def count_failures(records: pd.DataFrame) -> pd.DataFrame:
    """Count the rows of `list_failures` by cell and reason, with the first replicate of each.

    `parameter` is empty if the whole fit failed.
    """
    reason = records["reason"].astype(object).fillna("")
    default_reason = np.where(records["converged"], "no estimate", "did not converge")
    table = records.assign(
        parameter=records["parameter"]
        .astype(object)
        .where(~records["is_fit_failure"], "")
        .fillna(""),
        reason=reason.where(reason != "", default_reason),
    )
    return (
        table.groupby([*CELL_KEY, "reason"], observed=True)
        .agg(failed=("fits", "size"), fits=("fits", "max"), replicate=("replicate", "min"))
        .reset_index()
    )
