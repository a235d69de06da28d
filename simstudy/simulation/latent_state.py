"""The latent quantities of a simulated cohort, which are hidden from estimators."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.protocols import Generator
from simstudy.simulation.hazard import HazardProcess
from simstudy.simulation.integral import PanelIntegral
from simstudy.simulation.mechanism import Mechanism
from simstudy.simulation.patients import PatientSample

_MAX_START_EDGE_COUNT = 20
"""Up to this many distinct start times are panel edges; more are found by subdivision."""


@dataclass(frozen=True, eq=False)
class LatentState:
    """The `truth` of a simulated cohort: its generator, and each patient's latent values."""

    generator: Generator
    _mechanism: Mechanism
    _patients: PatientSample

    @property
    def random_effects(self) -> FloatArray:
        """A row for each patient, and a column for each term under `sd`, marker by marker.

        Any log error SDs follow those of the trajectories, and any frailty is last.
        """
        return self._patients.random_effects

    @property
    def covariates(self) -> Columns:
        """All fixed covariates, including hidden ones."""
        return self._patients.covariates

    @property
    def breaks(self) -> tuple[float, ...]:
        """The times, common to all patients, at which latent trajectories may be non-smooth."""
        return tuple(sorted(self._patients.trajectories.breaks))

    def latent(self, patient: IntArray, time: FloatArray, marker: str | None = None) -> FloatArray:
        """Evaluate the true marker, without measurement error.

        Parameters
        ----------
        patient : int or array of int
            Patient indices, from 0.
        time : float or array of float
            Broadcasts with `patient`.
        marker : str, optional
            The marker's name. The default is the first.

        Returns
        -------
        ndarray
            m(t), in the broadcast shape.

        Raises
        ------
        InputError
            If `marker` is unknown.
        """
        trajectories = self._patients.trajectories
        marker = trajectories.first_marker if marker is None else marker
        if marker not in trajectories.markers:
            hint = suggest_choice(marker, trajectories.markers)
            raise InputError(f"There is no marker '{marker}'. {hint}")
        patient, time = self._patients.indices[patient], np.asarray(time, dtype=float)
        values = self._patients.compute_latent(marker, patient, time)
        return _broadcast_result(values, patient, time)

    def hazard(self, patient: IntArray, time: FloatArray, cause: str | None = None) -> FloatArray:
        """Evaluate the true hazard.

        Parameters
        ----------
        patient, time : scalar or array
            Patient indices from 0, and times. They broadcast.
        cause : str, optional
            A competing cause. The default is the sum over causes.

        Returns
        -------
        ndarray
            The hazard, in the broadcast shape.

        Raises
        ------
        InputError
            If `cause` is unknown.
        """
        patient, time = self._patients.indices[patient], np.asarray(time, dtype=float)
        hazards = (process.bind_hazard(self._patients) for process in self._select_causes(cause))
        return _broadcast_result(sum(hazard(patient, time) for hazard in hazards), patient, time)

    def risk(
        self,
        patient: IntArray,
        start: float | FloatArray,
        horizon: float | FloatArray,
        cause: str | None = None,
    ) -> FloatArray:
        """Compute the true probability of an event in (start, start + horizon].

        Time-varying covariates follow their true paths, also after the end of follow-up.

        Parameters
        ----------
        patient : int or array of int
            Patient indices, from 0.
        start, horizon : float or array of float
            The patient is event-free at `start`. Both broadcast with `patient`.
        cause : str, optional
            A competing cause, for its cumulative incidence. The default is any cause.

        Returns
        -------
        ndarray
            The probability, in the broadcast shape.

        Raises
        ------
        InputError
            If `cause` is unknown, or `start` or `horizon` is negative or not finite.
        """
        shape = np.broadcast_shapes(np.shape(patient), np.shape(start), np.shape(horizon))
        patient = np.broadcast_to(self._patients.indices[patient], shape).ravel()
        start = np.broadcast_to(start, shape).astype(float).ravel()
        end = start + np.broadcast_to(horizon, shape).ravel()
        if not np.all((start >= 0) & (end >= start) & np.isfinite(end)):
            raise InputError("`start` and `horizon` must be finite and not negative.")
        selected = self._select_causes(cause)
        if not len(patient):
            return np.empty(shape)
        first, last = np.full(len(self._patients), end.max()), np.zeros(len(self._patients))
        np.minimum.at(first, patient, start)
        np.maximum.at(last, patient, end)
        processes = self._select_causes(None)
        cumulatives = [p.integrate_hazard(self._patients, first, last) for p in processes]
        at_start = sum(cumulative.evaluate(patient, start) for cumulative in cumulatives)

        def accumulate(query: IntArray, time: FloatArray) -> FloatArray:
            total = sum(cumulative.evaluate(patient[query], time) for cumulative in cumulatives)
            return np.asarray(np.maximum(total - np.asarray(at_start)[query], 0))

        queries = np.arange(len(patient))
        if len(selected) == len(processes):
            return -np.expm1(-accumulate(queries, end)).reshape(shape)
        process = selected[0]
        hazard = process.bind_hazard(self._patients)
        starts = np.unique(start)
        breaks = {t for p in processes for t in p.find_breaks(self._patients)}
        jumps = (t for p in processes for t in p.find_individual_breaks(self._patients))
        incidence = PanelIntegral(
            lambda query, time: hazard(patient[query], time) * np.exp(-accumulate(query, time)),
            start,
            end,
            breaks.union(starts if len(starts) <= _MAX_START_EDGE_COUNT else ()),
            process.choose_power(self._patients),
            individual_breaks=[times[patient] for times in jumps],
        )
        probability = incidence.evaluate(queries, end) - incidence.evaluate(queries, start)
        return probability.reshape(shape)

    def _select_causes(self, cause: str | None) -> list[HazardProcess]:
        causes = self._mechanism.causes
        if cause not in (None, "event", *causes):
            raise InputError(f"There is no cause '{cause}'. {suggest_choice(str(cause), causes)}")
        return [self._mechanism.processes[c] for c in causes if cause in (None, "event", c)]


def _broadcast_result(values: Any, patient: IntArray, time: FloatArray) -> FloatArray:
    shape = np.broadcast_shapes(np.shape(patient), np.shape(time))
    return np.asarray(values) if np.shape(values) == shape else np.full(shape, values)
