"""One Cox regression for each cause, on fixed and time-dependent columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.errors import FitError
from simstudy.estimators.cox.columns import Intervals
from simstudy.estimators.cox.optimizer import DEFAULT_TOLERANCE, find_maximum
from simstudy.estimators.cox.panels import ColumnPanels
from simstudy.estimators.cox.partial_likelihood import PartialLikelihood
from simstudy.estimators.cox.risk_sets import EventTimes
from simstudy.estimators.cox.terms import CoxTerms

ROUNDING_FACTOR = 1 + 1e-9
"""With it, a time of 0.1 + 0.2 is on a landmark or a horizon of 0.3."""


@dataclass(frozen=True, eq=False)
class RiskPeriods:
    """Periods (`start`, `end`] at risk: one per patient, per landmark or per recurrent event."""

    patient_index: IntArray
    start: FloatArray
    end: FloatArray
    event_masks: Mapping[str, BoolArray]
    """By process, the periods that end in its event. Pooled causes have the name ""."""
    stratum: IntArray | None = None

    @cached_property
    def events(self) -> dict[str, EventTimes]:
        """Each process's event times."""
        events = {}
        for process, has_event in self.event_masks.items():
            events[process] = EventTimes(self.start, self.end, has_event, self.stratum)
            if not len(events[process]):
                suffix = f"'{process}'. Pool the causes." if process else "the event."
                raise FitError("no events", f"No patient at risk had {suffix}")
        return events

    @property
    def event_count(self) -> int:
        return sum(len(events.patient) for events in self.events.values())

    def list_patients_at_risk(self) -> IntArray:
        """Return the indices of the patients who have some time at risk."""
        return np.flatnonzero(np.bincount(self.patient_index[self.start < self.end]))


class ProcessFit(NamedTuple):
    """The likelihood of one process, and the index in `keys` of each of its coefficients."""

    likelihood: PartialLikelihood
    indices: IntArray


class CoxRegression:
    """The maximum partial likelihood estimates, from zero or from the values `initial`."""

    def __init__(
        self,
        periods: RiskPeriods,
        terms: CoxTerms,
        initial: FloatArray | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
    ) -> None:
        self.periods, self.terms = periods, terms
        self.keys = tuple(
            key._replace(process=process) for process in periods.events for key in terms.keys
        )
        self.names = [key.name for key in self.keys]
        self.estimate: FloatArray = np.zeros(len(self.keys)) if initial is None else initial.copy()
        self.covariance: FloatArray = np.zeros((len(self.keys), len(self.keys)))
        """The inverse of the observed information."""
        self.loglik = 0.0
        self.processes: list[ProcessFit] = []

        columns = list(terms.varying.values())
        rows = columns[0].intervals if len(columns) == 1 else None
        if rows is None:
            changes = [times for column in columns for times in column.changes]
            rows = Intervals.from_changes(periods.start, periods.end, changes)
        self.rows = rows
        # The likelihood takes the fixed columns first.
        order = np.array([key in terms.varying for key in terms.keys]).argsort(kind="stable")
        for process_index, events in enumerate(periods.events.values()):
            indices = process_index * len(order) + order
            likelihood = PartialLikelihood(events, terms.fixed, ColumnPanels(events, rows, columns))
            self.processes.append(ProcessFit(likelihood, indices))
            if not terms.keys:  # the model is its baseline hazard
                continue
            names = [self.names[index] for index in indices.tolist()]
            state = find_maximum(likelihood, names, self.estimate[indices], tolerance)
            self.estimate[indices] = state.predicted_theta
            self.covariance[indices[:, None], indices] = state.covariance
            self.loglik += state.predicted_maximum

    def compute_influence(self, patient_count: int) -> FloatArray:
        """Return each patient's first-order effect on the estimates, for sandwich SEs."""
        scores = np.empty((len(self.keys), patient_count))
        for likelihood, indices in self.processes:
            residuals = likelihood.compute_score_residuals(self.estimate[indices])
            for index, column in zip(indices, residuals.T, strict=True):
                scores[index] = np.bincount(self.periods.patient_index, column, patient_count)
        return scores.T @ self.covariance
