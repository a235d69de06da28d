"""The true hazards of events, recurrences, dropout, censoring and visits, and their baselines."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray, IntArray
from simstudy.core.errors import InputError, suggest_choice
from simstudy.numerics.restricted_cubic import evaluate_restricted_cubic
from simstudy.simulation.integral import LinearIntegral, PanelIntegral, ScaledIntegral, TimeIntegral
from simstudy.simulation.patients import PatientSample
from simstudy.simulation.terms import ScenarioTerm, drop_zeros, match_level

ASSOCIATIONS = ("value", "slope", "area", "lagged")
"""The association structures that change with time. The others are random effects."""
_KEYS = ("rate", "intercept", "shape", "log_time", "time", "knots", "rates", "piece1", "spline1")
_RATE_KEYS, _SHAPE_KEYS = "rate|intercept|rates|piece[0-9]+", "shape|log_time"
"""Patterns of keys that are alternative parameterisations of the same quantity."""
_MIN_SHAPE, _MAX_SHAPE = 0.05, 50
"""The range of Weibull shapes. Event times underflow below it."""
_MAX_LOG_HAZARD = 600.0
"""Below overflow, but above any Weibull log hazard near time 0."""
_MAX_LOG_MULTIPLIER = 100
"""Caps the effect of the last measurement, so that its product with a hazard is finite."""
_MAX_SEGMENT_COUNT = 12


class Measurements(NamedTuple):
    """Visits, sorted by patient and time. NaN is a marker that is not measured at a visit."""

    patient: IntArray
    time: FloatArray
    values: Mapping[str, FloatArray]

    def select_rows(self, rows: BoolArray | IntArray) -> Measurements:
        values = {name: column[rows] for name, column in self.values.items()}
        return Measurements(self.patient[rows], self.time[rows], values)


@dataclass(frozen=True)
class TrueBaseline:
    """log h0 = intercept + log_time log t + time t, plus a step function or a spline of log t."""

    intercept: float = 0.0
    log_time: float = 0.0
    time: float = 0.0
    knots: tuple[float, ...] = ()
    log_rates: tuple[float, ...] = ()
    spline: tuple[float, ...] = ()

    @classmethod
    def from_layers(cls, layers: Sequence[Mapping[str, Any]]) -> Self:
        """Merge tables of baseline keys. Later tables override any equivalent earlier key."""
        keys: dict[str, Any] = {}
        for layer in layers:
            _validate_keys(layer)
            for pattern in (_RATE_KEYS, _SHAPE_KEYS):
                equivalents = {re.sub("[0-9]+", "1", k) for k in layer if re.fullmatch(pattern, k)}
                if len(equivalents) > 1:
                    raise InputError(f"give only one of {' and '.join(sorted(equivalents))}.")
                if equivalents:
                    keys = {k: value for k, value in keys.items() if not re.fullmatch(pattern, k)}
            keys |= layer
        shape = keys.get("shape", keys.get("log_time", 0.0) + 1)
        if not _MIN_SHAPE <= shape <= _MAX_SHAPE:
            raise InputError(f"shape (log_time + 1) must be from 0.05 to 50; got {shape:g}.")
        log_rates = tuple(map(_compute_log, keys.get("rates", ()))) or _get_series(keys, "piece")
        spline, knots = _get_series(keys, "spline"), tuple(keys.get("knots", ()))
        if not all(np.diff((0, *knots)) > 0):
            raise InputError(f"knots must be positive and increasing; got {list(knots)}.")
        if (
            (log_rates and len(log_rates) != len(knots) + 1)
            or (spline and len(spline) != len(knots) - 2)
            or (knots and not (log_rates or spline))
        ):
            raise InputError("k knots need k + 1 rates, or k - 2 coefficients spline1, ...")
        level = _compute_log(keys["rate"] * shape) if "rate" in keys else keys.get("intercept", 0.0)
        log_time = keys.get("log_time", shape - 1)
        return cls(level, log_time, keys.get("time", 0.0), knots, log_rates, spline)

    @property
    def is_constant(self) -> bool:
        return not (self.log_time or self.time or self.knots)

    def compute_log_hazard(self, time: FloatArray) -> Any:
        total: Any = self.intercept
        if self.time:
            total = total + self.time * time
        if self.log_time:
            total = total + self.log_time * np.log(time)
        if self.log_rates:
            total = total + np.array(self.log_rates)[np.searchsorted(self.knots, time)]
        if self.spline:
            columns = evaluate_restricted_cubic(np.log(time), np.log(self.knots))
            total = total + sum(c * column for c, column in zip(self.spline, columns, strict=True))
        return total


def specifies_rate(layer: Mapping[str, Any]) -> bool:
    return any(re.fullmatch(_RATE_KEYS, key) for key in layer)


def _compute_log(rate: float) -> float:
    return math.log(rate) if rate else -math.inf


def _validate_keys(layer: Mapping[str, Any]) -> None:
    for key, value in layer.items():
        if re.sub("[0-9]+$", "1", key) not in _KEYS:
            raise InputError(f"there is no key '{key}'. {suggest_choice(key, _KEYS)}")
        if isinstance(value, list) != (key in ("knots", "rates")):
            raise InputError(f"{key} must be a {'number' if isinstance(value, list) else 'list'}.")
        if key in ("rate", "rates") and np.min(value, initial=0) < 0:
            raise InputError(f"{key} cannot be negative; got {value}.")


def _get_series(keys: Mapping[str, Any], prefix: str) -> tuple[float, ...]:
    names = [f"{prefix}{index + 1}" for index in range(sum(key.startswith(prefix) for key in keys))]
    if missing := [name for name in names if name not in keys]:
        raise InputError(f"{missing[0]} is missing.")
    return tuple(keys[name] for name in names)


@dataclass(frozen=True, eq=False)
class HazardProcess:
    """log h = log baseline + covariate terms + each association structure times its modifiers."""

    baselines: Mapping[str, TrueBaseline]
    """By level of `strata`; an unstratified baseline has the key ""."""
    strata: str | None
    covariates: Mapping[ScenarioTerm, float]
    associations: Mapping[tuple[str, str], Mapping[ScenarioTerm, float]]
    """The non-zero coefficients by marker and association structure, and by modifying term. The
    frailty has the marker ""."""
    observed: Mapping[str, float] = field(default_factory=dict)
    """The non-zero coefficients of the last measurement, by marker."""
    extra: Any = None

    def shift_log_rate(self, shift: float) -> Self:
        """Return this process with its hazard multiplied by exp(`shift`)."""
        shifted = {k: replace(b, intercept=b.intercept + shift) for k, b in self.baselines.items()}
        return replace(self, baselines=shifted)

    @cached_property
    def is_zero(self) -> bool:
        return all(baseline.intercept == -math.inf for baseline in self.baselines.values())

    def bind_hazard(self, patients: PatientSample) -> Callable[..., FloatArray]:
        """Return the hazard as a function of patient and time, without the `observed` term.

        An optional third argument is a gap time, at which the baseline is evaluated instead.
        """
        data, first_marker = patients.covariates, patients.trajectories.first_marker
        covariate_sum = patients.build_sum(drop_zeros(self.covariates).items())
        modifiers = {key: patients.build_sum(w.items()) for key, w in self.associations.items()}
        (_, first), *rest = self.baselines.items()
        others = [(match_level(data[str(self.strata)], level), h0) for level, h0 in rest]

        def compute_hazard(
            patient: IntArray, time: FloatArray, gap: FloatArray | None = None
        ) -> FloatArray:
            clock = time if gap is None else gap
            total = first.compute_log_hazard(clock)
            for in_stratum, baseline in others:
                total = np.where(in_stratum[patient], baseline.compute_log_hazard(clock), total)
            total = total + covariate_sum.evaluate(patient, time)
            for (marker, name), modifier in modifiers.items():
                feature = patients.compute_feature(marker, name, patient, time)
                total = total + modifier.evaluate(patient, time) * feature
            if self.extra:
                latent = patients.compute_latent(first_marker, patient, time)
                extra = patients.call_plugin(self.extra, "extra_hazard", patient, time, latent)
                total = total + extra
            return np.asarray(np.exp(np.minimum(total, _MAX_LOG_HAZARD)))

        return compute_hazard

    def integrate_hazard(
        self,
        patients: PatientSample,
        start: FloatArray,
        end: FloatArray,
        measurements: Measurements | None = None,
        threshold: FloatArray | None = None,
    ) -> TimeIntegral:
        """Return the cumulative hazard, up to a constant, between `start` and `end`."""
        hazard = self.bind_hazard(patients)
        varying = patients.varying_covariates
        if self._is_constant and not any(varying & term.covariates for term in self._terms):
            cumulative: TimeIntegral = LinearIntegral(hazard(patients.indices, end))
        else:
            breaks, power = self.find_breaks(patients), self.choose_power(patients)
            individual = self.find_individual_breaks(patients)
            cumulative = PanelIntegral(hazard, start, end, breaks, power, threshold, individual)
        if self.observed and measurements is not None:
            patient, time, values = measurements
            markers, log_multiplier = patients.trajectories.markers, np.zeros(len(time))
            for name, weight in self.observed.items():
                centred = values[name] - markers[name].centre
                log_multiplier += weight * _carry_forward(patient, centred)
            multiplier = np.exp(np.minimum(log_multiplier, _MAX_LOG_MULTIPLIER))
            return ScaledIntegral(cumulative, len(patients), patient, time, multiplier)
        return cumulative

    def bind_gap_integral(self, patients: PatientSample) -> Callable[..., PanelIntegral]:
        """Return a function that integrates over gap time, for a baseline that restarts.

        It takes patient indices and their origins, ends and thresholds. The integral is indexed
        by position in those arrays.
        """
        hazard = self.bind_hazard(patients)
        power = self.choose_power(patients)
        term_breaks = self._find_term_breaks(patients)
        individual_breaks = self.find_individual_breaks(patients)

        def integrate(
            patient: IntArray, origin: FloatArray, end: FloatArray, threshold: FloatArray
        ) -> PanelIntegral:
            breaks: list[Any] = [
                *sorted(term_breaks),
                *(times[patient] for times in individual_breaks),
            ]
            return PanelIntegral(
                lambda row, gap: hazard(patient[row], origin[row] + gap, gap),
                np.zeros(len(patient)),
                end - origin,
                self._knots,
                power,
                threshold,
                [time - origin for time in breaks],
            )

        return integrate

    def find_individual_breaks(self, patients: PatientSample) -> list[FloatArray]:
        """Return the times of jumps that differ between patients."""
        trajectories = patients.trajectories
        breaks = patients.find_individual_breaks([*self._terms, *trajectories.terms])
        if "lagged" in self._structures:
            breaks += [times + trajectories.lag for times in breaks]
        return breaks

    def find_breaks(self, patients: PatientSample) -> set[float]:
        """Return non-smooth points, and extra edges if the time scale exceeds follow-up."""
        last_time, max_follow_up = patients.end.max(), (patients.end - patients.entry).max()
        segment_count = min(round(last_time / max_follow_up), _MAX_SEGMENT_COUNT)
        edges = {last_time * index / segment_count for index in range(1, segment_count)}
        return self._knots | self._find_term_breaks(patients) | edges

    def _find_term_breaks(self, patients: PatientSample) -> set[float]:
        trajectories = patients.trajectories
        breaks = {time for term in self._terms for time in term.breaks}
        if self._structures & {"value", "slope", "area"} or self.extra:
            breaks |= trajectories.breaks
        if "lagged" in self._structures:
            breaks |= {time + trajectories.lag for time in (0.0, *trajectories.breaks)}
        return breaks

    def choose_power(self, patients: PatientSample) -> float:
        """Return the power for which t = s^power makes t^(shape - 1) dt polynomial in s."""
        shape, *others = sorted({baseline.log_time + 1 for baseline in self.baselines.values()})
        term_power = max([patients.trajectories.power, *(term.power for term in self._terms)])
        if self.extra or term_power > 1:
            actual_shape = self._estimate_shape(patients)
            if _MIN_SHAPE <= actual_shape < min(shape, 1) - 1e-3:
                return max(4 / actual_shape, term_power)
        if not any(value % 1 for value in (shape, *others)):
            return term_power
        min_power = 4 if others else 5 * shape / (shape + 1)  # any high power is smooth
        return math.ceil(max(min_power, shape * term_power)) / shape

    def _estimate_shape(self, patients: PatientSample) -> float:
        """Return the smallest k for which a patient's hazard behaves as t^(k - 1) near time 0."""
        times = patients.end.max() * np.array([[1e-13, 1e-12]])
        hazard = self.bind_hazard(patients)(patients.indices[:, None], times)
        hazard = np.broadcast_to(hazard, (len(patients), 2))
        first, second = np.log10(hazard[(hazard > 0).all(axis=1)]).T
        return round(1 + float((second - first).min(initial=0)), 6)

    @cached_property
    def _knots(self) -> set[float]:
        return {knot for baseline in self.baselines.values() for knot in baseline.knots}

    @cached_property
    def _structures(self) -> set[str]:
        return {structure for _, structure in self.associations}

    @cached_property
    def _terms(self) -> list[ScenarioTerm]:
        return [*drop_zeros(self.covariates), *chain(*self.associations.values())]

    @cached_property
    def _is_constant(self) -> bool:
        return (
            all(baseline.is_constant for baseline in self.baselines.values())
            and self._structures.isdisjoint(ASSOCIATIONS)
            and not any(term.time_varying for term in self._terms)
            and not self.extra
        )


def _carry_forward(patient: IntArray, values: FloatArray) -> FloatArray:
    """Replace each NaN in `values` by the patient's previous value, or by 0 if there is none."""
    is_source = ~np.isnan(values) | (np.diff(patient, prepend=-1) > 0)
    source_rows = np.maximum.accumulate(np.where(is_source, np.arange(len(values)), 0))
    return np.nan_to_num(values[source_rows])
