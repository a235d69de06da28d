"""The values of a Cox model's time-dependent columns at every event time, as panels."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.errors import FitError
from simstudy.estimators.cox.columns import Intervals, TimeDependentColumn
from simstudy.estimators.cox.risk_sets import EventTimes, PanelRows, RiskPanel

_NODE_COUNT = 16
_ANGLES = np.linspace(np.pi, 0, _NODE_COUNT)
_CHEBYSHEV = (1 + np.cos(_ANGLES)) / 2
_BARYCENTRIC = (-1.0) ** np.arange(_NODE_COUNT) * np.r_[0.5, np.ones(_NODE_COUNT - 2), 0.5]
_LAST_COEFFICIENTS = _BARYCENTRIC * np.cos(_ANGLES) ** [[0], [1]] * 2 / (_NODE_COUNT - 1)
_TOLERANCE = 1e-10  # relative interpolation error
_ROUNDING_ERROR = 1e-13
_MAX_COUNT_TO_REFINE_ALL = 4_000_000
_MAX_VALUE_COUNT = 100_000_000  # 800 MB for each column
_BATCH_ROW_COUNT = 2048  # keeps the temporary arrays of 16 nodes in the processor's cache


class ColumnPanels:
    """Each row's columns, minus `centre`, at every event time, without evaluating every pair.

    Step functions need one value for each row. Trajectories, and their exponentials, are
    polynomials to rounding accuracy on a panel of event times, so that 16 Chebyshev nodes
    represent all its times. Where they are not, as around a kink, the panel is halved, until its
    nodes are the event times themselves.
    """

    def __init__(
        self, events: EventTimes, rows: Intervals, columns: Sequence[TimeDependentColumn]
    ) -> None:
        self._times = events.times
        self._curves = [column.bind(rows) for column in columns]
        self._is_split = any(column.changes for column in columns)
        self._value_count = 0
        used = events.find_index_ranges(rows.patient, rows.start)
        event_rows = np.bincount(used.patient).cumsum()[events.patient] - 1
        self.event_row_index: IntArray = used.row_index[event_rows]
        """For each event, the row that ends in it."""
        first_times = events.times[used.first]
        self.centre: FloatArray = np.zeros(len(columns))
        if all(column.is_step for column in columns):
            values = self._evaluate(used.row_index, first_times)
            self.centre = values.sum(axis=1) / values.shape[1]
            values -= self.centre[:, None]
            self.event_values: FloatArray = values[:, event_rows]
            """For each column and event, the value of the event's patient."""
            span, basis = slice(0, len(events)), np.ones((1, len(events)))
            self.panels = [RiskPanel(span, used, first_times[None], values[:, None], basis)]
            return
        for k, column in enumerate(columns):
            if column.is_step:  # constant at every node, also those outside the row
                by_row = np.empty(len(rows.patient))
                by_row[used.row_index] = self._curves[k](used.row_index, first_times)
                self._curves[k] = partial(_get_row_values, by_row)
        values = self._evaluate(self.event_row_index, events.times[events.time_index])
        self.centre = values.sum(axis=1) / values.shape[1]
        self.event_values = values - self.centre[:, None]
        self._tolerances = {
            k: _TOLERANCE * (values[k].max() - values[k].min())
            + _ROUNDING_ERROR * abs(self.centre[k])
            for k, column in enumerate(columns)
            if not column.is_step
        }
        is_edge = events.strata[1:] != events.strata[:-1]
        if breaks := sorted(time for column in columns for time in column.breaks):
            is_edge |= np.diff(np.searchsorted(breaks, events.times)) != 0
        edges = [0, *(is_edge.nonzero()[0] + 1).tolist(), len(events)]
        self.panels = self._build_panels(edges, used)

    def compute_weights(self, coefficients: FloatArray) -> list[tuple[RiskPanel, FloatArray]]:
        """Return each panel with exp(`coefficients` x its values)."""
        accepted, pending = [], self.panels[::-1]
        while pending:
            panel = pending.pop()
            weights = _exponentiate_values(panel, coefficients)
            if panel.is_interpolated:
                is_inexact = _find_inexact_rows(weights, _TOLERANCE * weights.min(axis=0))
                # Weights that overflow belong to a step that the line search will reject.
                if is_inexact.any() and np.isfinite(weights).all():
                    pending += self._refine_panel(panel, is_inexact)
                    continue
            accepted.append((panel, weights))
        self.panels = [panel for panel, _ in accepted]
        return accepted

    def _evaluate(self, index: IntArray, time: FloatArray) -> FloatArray:
        values = np.empty((len(self._curves), *np.broadcast(index, time).shape))
        for k, curve in enumerate(self._curves):
            np.subtract(curve(index, time), self.centre[k], out=values[k])
        return values

    def _build_panels(self, edges: list[int], rows: PanelRows) -> list[RiskPanel]:
        """Cover `edges` with panels on which `rows` are polynomials."""
        panels = []
        for low, high in pairwise(edges):
            first, stop = np.maximum(rows.first, low), np.minimum(rows.stop, high)
            (used,) = (first < stop).nonzero()
            if len(used):
                clipped = rows._replace(first=first, stop=stop).select(used)
                panel = self._build_panel(slice(low, high), clipped)
                is_inexact = self._check_interpolation(panel)
                panels += self._refine_panel(panel, is_inexact) if is_inexact.any() else [panel]
        return panels

    def _build_panel(self, span: slice, rows: PanelRows) -> RiskPanel:
        times, index = self._times[span], rows.row_index
        if len(times) <= _NODE_COUNT:  # a trajectory may be undefined outside the risk period
            time_index = np.arange(span.start, span.stop)[:, None].clip(rows.first, rows.stop - 1)
            nodes, basis = self._times[time_index], np.eye(len(times))
        else:
            nodes = (times[0] * (1 - _CHEBYSHEV) + times[-1] * _CHEBYSHEV)[:, None]
            gap = (times - nodes) / (times[-1] - times[0])
            basis = _BARYCENTRIC[:, None] / np.where(gap == 0, 1e-100, gap)
            basis /= basis.sum(axis=0)
        self._value_count += len(nodes) * len(index)
        if self._value_count > _MAX_VALUE_COUNT:
            raise FitError(
                "curves too rough",
                f"They need over {_MAX_VALUE_COUNT:,} values. Smooth them, or use fewer patients.",
            )
        values = np.empty((len(self._curves), len(nodes), len(index)))
        for batch in list_row_batches(len(index)):
            batch_nodes = nodes if nodes.shape[1] == 1 else nodes[:, batch]
            for k, curve in enumerate(self._curves):
                batch_values = curve(index[None, batch], batch_nodes)
                np.subtract(batch_values, self.centre[k], out=values[k, :, batch])
        return RiskPanel(span, rows, nodes, values, basis)

    def _check_interpolation(self, panel: RiskPanel) -> BoolArray:
        """Mark the rows on which the nodes do not represent some trajectory."""
        rows = panel.rows
        is_inexact = np.zeros(len(rows.patient), bool)
        for k, common_tolerance in self._tolerances.items() if panel.is_interpolated else ():
            values = panel.values[k]
            tolerance = common_tolerance + _ROUNDING_ERROR * np.abs(values[0])
            is_inexact |= _find_inexact_rows(values, tolerance)
            # A short row can lie between two nodes, which then miss both its discontinuities.
            for time_index in (rows.first, rows.stop - 1) if self._is_split else ():
                exact = self._curves[k](rows.row_index, self._times[time_index]) - self.centre[k]
                basis = panel.basis.take(time_index - panel.span.start, axis=1)
                is_inexact |= ~(np.abs(np.einsum("nr,nr->r", basis, values) - exact) <= tolerance)
        return is_inexact

    def _refine_panel(self, panel: RiskPanel, is_inexact: BoolArray) -> list[RiskPanel]:
        # Other rows may have undetected features between the nodes: refine all if it is cheap.
        if self._value_count < _MAX_COUNT_TO_REFINE_ALL:
            is_inexact = np.ones_like(is_inexact)
        self._value_count -= len(panel.basis) * int(is_inexact.sum())
        span, is_exact = panel.span, ~is_inexact
        edges = [span.start, (span.start + span.stop) // 2, span.stop]
        panels = self._build_panels(edges, panel.rows.select(is_inexact))
        if is_exact.any():
            rows, values = panel.rows.select(is_exact), panel.values[..., is_exact]
            panels.append(RiskPanel(span, rows, panel.node_times, values, panel.basis))
        return panels


def list_row_batches(row_count: int) -> list[slice]:
    """Split the rows of a panel into batches."""
    starts = range(0, row_count, _BATCH_ROW_COUNT)
    return [slice(start, start + _BATCH_ROW_COUNT) for start in starts]


def _get_row_values(by_row: FloatArray, index: IntArray, time: FloatArray) -> FloatArray:
    return by_row[index]


def _exponentiate_values(panel: RiskPanel, coefficients: FloatArray) -> FloatArray:
    if not any(coefficients.tolist()):
        return np.ones(panel.values.shape[1:])
    exponent = coefficients[0] * panel.values[0]
    for k in range(1, len(coefficients)):
        exponent += coefficients[k] * panel.values[k]
    weights: FloatArray = np.exp(exponent, out=exponent)
    return weights


def _find_inexact_rows(values: FloatArray, tolerance: FloatArray) -> BoolArray:
    """Mark the rows whose last two Chebyshev coefficients are not negligible, or are NaN."""
    last, previous = np.abs(_LAST_COEFFICIENTS @ values)
    return np.asarray(~(last + previous <= tolerance))
