"""Calibration of rates to target proportions of events, dropout and censoring.

The proportions are means of exact probabilities over a fixed sample of patients, so they are
smooth in the rates and identical on every worker.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError
from simstudy.simulation.measurement import draw_measurements
from simstudy.simulation.mechanism import Mechanism
from simstudy.simulation.sampling import check_entry_proportion, draw_entrants, draw_patients

type _Targets = dict[tuple[str, ...], float]
"""The target proportion of patients for each group of processes."""

_SAMPLE_SIZE, _PILOT_SIZE = 30_000, 1000
"""The large sample gives proportions to about half a percentage point."""
_INTERVAL_COUNT = 12
_MAX_ROUND_COUNT, _MAX_ITERATION_COUNT = 20, 60
_SHIFT_TOLERANCE = 0.02


def calibrate_rates(mechanism: Mechanism) -> Mechanism:
    """Return the mechanism with the rates that give the scenario's target proportions."""
    targets = _get_targets(mechanism)
    if not targets:
        return mechanism
    # The random effects of a sample of entrants depend on the rates, so it is drawn again.
    for _ in range(_MAX_ROUND_COUNT):
        mechanism, max_shift = _solve_rates(mechanism, targets)
        if max_shift < _SHIFT_TOLERANCE or not mechanism.scenario.conditional_on_entry:
            return mechanism
    raise _create_target_error(targets)


def _create_target_error(targets: _Targets) -> InputError:
    requested = ", ".join(f"{p:.0%} {' or '.join(group)}" for group, p in targets.items())
    return InputError(f"No rates give {requested} in this scenario. Reduce the proportions.")


def _solve_rates(mechanism: Mechanism, targets: _Targets) -> tuple[Mechanism, float]:
    """Solve on one sample of patients. Also return the largest change of a log rate."""
    large, small = (_CalibrationSample(mechanism, size) for size in (_SAMPLE_SIZE, _PILOT_SIZE))
    groups = np.array([[name in group for name in large.names] for group in targets], dtype=float)
    target_logits = _compute_logit(np.array(list(targets.values())))

    def compute_error(sample: _CalibrationSample, shifts: FloatArray) -> FloatArray:
        return _compute_logit(groups @ sample.compute_incidence(shifts @ groups)) - target_logits

    # Damped Newton iteration. The small sample gives the starting value and every Jacobian.
    shifts = np.zeros(len(targets))
    for sample, tolerance in ((small, 1e-2), (large, 1e-4)):
        for _ in range(_MAX_ITERATION_COUNT):
            error = compute_error(sample, shifts)
            if np.abs(error).max() < tolerance:
                break
            base = error if sample is small else compute_error(small, shifts)
            changes = [compute_error(small, shifts + h) - base for h in 1e-3 * np.eye(len(shifts))]
            step = np.linalg.lstsq(np.array(changes).T * 1e3, error)[0]
            shifts -= step / max(1, np.abs(step).max() / 2)
        else:
            raise _create_target_error(targets)
    check_entry_proportion(large.compute_entry_probability(shifts @ groups).mean())
    by_name = dict(zip(large.names, (shifts @ groups).round(5).tolist(), strict=True))
    processes = {n: p.shift_log_rate(by_name.get(n, 0.0)) for n, p in mechanism.processes.items()}
    return replace(mechanism, processes=processes), float(np.abs(shifts).max())


def compute_proportions(mechanism: Mechanism) -> dict[str, float]:
    """Return the expected proportion of patients with each cause, censoring and dropout."""
    sample = _CalibrationSample(mechanism, _SAMPLE_SIZE)
    incidence = sample.compute_incidence(np.zeros(len(sample.names)))
    return dict(zip(sample.names, incidence.tolist(), strict=True))


def _get_targets(mechanism: Mechanism) -> _Targets:
    events = mechanism.scenario.events
    targets: _Targets = {}
    if isinstance(events, Mapping):
        targets |= {(cause,): proportion for cause, proportion in events.items()}
    elif events:
        targets[mechanism.causes] = events
    for name, loss in (("censoring", mechanism.scenario.censoring), ("dropout", mechanism.dropout)):
        if loss is not None and loss.share:
            targets[(name,)] = loss.share
    return targets


def _compute_logit(proportion: FloatArray) -> FloatArray:
    proportion = np.clip(proportion, 1e-300, 1 - 1e-15)
    return np.log(proportion / (1 - proportion))


class _CalibrationSample:
    """A fixed sample's cumulative hazards before entry and in each interval of follow-up."""

    def __init__(self, mechanism: Mechanism, size: int) -> None:
        rng = np.random.default_rng(0)
        mechanism = mechanism.remove_clustering()
        has_entered = mechanism.scenario.conditional_on_entry
        if has_entered:
            patients, _, _ = draw_entrants(mechanism, rng, size)
        else:
            patients = draw_patients(mechanism, rng, size)
        exits = (*mechanism.causes, "censoring", "dropout")
        processes = {name: x for name, x in mechanism.processes.items() if name in exits}
        self.names = list(processes)
        self._terminal = np.isin(self.names, mechanism.terminal_processes)
        measurements = None
        if any(process.observed for process in processes.values()):
            measurements = draw_measurements(mechanism, patients, patients.end, rng)
        grid = np.linspace(0, 1, _INTERVAL_COUNT + 1)[:, None] ** 1.5
        times = patients.entry + grid * (patients.end - patients.entry)
        self._before_entry = np.zeros((len(processes), size))
        self._increments = np.empty((len(processes), _INTERVAL_COUNT, size))
        for index, (name, process) in enumerate(processes.items()):
            start = np.zeros(size) if name in mechanism.causes else patients.entry
            cumulative = process.integrate_hazard(patients, start, patients.end, measurements)
            values = cumulative.evaluate(patients.indices[:, None], times.T).T
            self._increments[index] = np.maximum(np.diff(values, axis=0), 0)
            if name in mechanism.causes and not has_entered:
                self._before_entry[index] = values[0]

    def compute_entry_probability(self, shifts: FloatArray) -> FloatArray:
        return np.asarray(np.exp(-(np.exp(shifts) @ self._before_entry)))

    def compute_incidence(self, shifts: FloatArray) -> FloatArray:
        """Return each process's cumulative incidence, with `shifts` added to the log rates."""
        scale, weight = np.exp(shifts), self.compute_entry_probability(shifts)
        weight /= max(weight.sum(), 1e-300)
        incidence = self._accumulate(scale * self._terminal, weight)
        if self._terminal.all():
            return incidence
        # Dropout from spirometry does not compete with the processes that end follow-up.
        return np.where(self._terminal, incidence, self._accumulate(scale, weight))

    def _accumulate(self, scale: FloatArray, weight: FloatArray) -> FloatArray:
        incidence = np.zeros(len(scale))
        for increment in self._increments.transpose(1, 0, 2):
            total = scale @ increment + 1e-300
            exits = -np.expm1(-total) * weight
            incidence += scale * (increment @ (exits / total))
            weight = weight - exits
        return incidence
