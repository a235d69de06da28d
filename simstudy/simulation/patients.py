"""Simulated patients and their latent trajectories."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from simstudy.core.arrays import Columns, FloatArray, IntArray
from simstudy.core.estimands import DISCONTINUED
from simstudy.core.step_function import Covariates
from simstudy.formula.design import IndexedColumns
from simstudy.simulation.discontinuation import DiscontinuedSum, fill_level
from simstudy.simulation.distributions import VariableSpec, compute_matrix_root, validate_array
from simstudy.simulation.families import TrueFamily
from simstudy.simulation.integral import PanelIntegral
from simstudy.simulation.scenario import FRAILTY, LOG_SIGMA, DiscontinuationSpec
from simstudy.simulation.switches import build_path
from simstudy.simulation.terms import ScenarioTerm, TermSum, drop_zeros


@dataclass(frozen=True, eq=False)
class TrueMarker:
    """One marker: fixed terms, random terms, its family, and an optional plug-in curve."""

    fixed: Mapping[ScenarioTerm, float]
    sd: Mapping[ScenarioTerm, float]
    family: TrueFamily
    centre: float
    extra: Any = None
    log_sigma_sd: float | None = None
    """The SD of the random log error SD, if there is one."""


class RandomEffect(NamedTuple):
    """One of the correlated random effects."""

    marker: str
    name: str
    sd: float
    term: ScenarioTerm | None = None
    """The term of the trajectory that it multiplies; None for a log error SD."""

    @property
    def structure(self) -> str:
        """The association structure with which it enters a hazard."""
        return self.name if self.term is None else f"shared_{self.name}"


def list_random_effects(markers: Mapping[str, TrueMarker]) -> list[RandomEffect]:
    """Return the effects of the trajectories, marker by marker, and then the log error SDs."""
    effects = [
        RandomEffect(name, term.name, sd, term)
        for name, marker in markers.items()
        for term, sd in marker.sd.items()
    ]
    return effects + [
        RandomEffect(name, LOG_SIGMA, marker.log_sigma_sd)
        for name, marker in markers.items()
        if marker.log_sigma_sd is not None
    ]


@dataclass(frozen=True, eq=False)
class TrueTrajectories:
    """The latent markers, and the correlation of all their random effects."""

    markers: Mapping[str, TrueMarker]
    correlation: FloatArray
    lag: float
    frailty_sd: float | None = None
    """If there is a frailty, it is independent of `effects`, and the last random effect."""
    discontinuation: DiscontinuationSpec | None = None

    @cached_property
    def first_marker(self) -> str:
        """The marker of the keys and plug-ins that name none."""
        return next(iter(self.markers))

    @cached_property
    def effects(self) -> list[RandomEffect]:
        """The random effects, in the order of `correlation`."""
        return list_random_effects(self.markers)

    @cached_property
    def effect_indices(self) -> dict[tuple[str, str], int]:
        """Each random effect's index, by marker and association structure."""
        indices = {(x.marker, x.structure): index for index, x in enumerate(self.effects)}
        return indices if self.frailty_sd is None else indices | {("", FRAILTY): len(indices)}

    @cached_property
    def covariance_factor(self) -> FloatArray:
        """Multiplies standardised random effects to give them their covariance."""
        return compute_matrix_root(self.correlation) * [effect.sd for effect in self.effects]

    @cached_property
    def terms(self) -> list[ScenarioTerm]:
        return list(dict.fromkeys(t for x in self.markers.values() for t in (*x.fixed, *x.sd)))

    @cached_property
    def breaks(self) -> frozenset[float]:
        return frozenset(time for term in self.terms for time in term.breaks)

    @cached_property
    def power(self) -> float:
        return max(term.power for term in self.terms)


@dataclass(eq=False)
class PatientSample:
    """Covariates, random effects and observation windows, before any event is drawn."""

    trajectories: TrueTrajectories
    covariates: Columns
    """The covariates that are fixed in time."""
    intervals: Mapping[str, FloatArray]
    """For each time-varying covariate, each patient's [start, stop) in which it is 1."""
    random_effects: FloatArray
    entry: FloatArray
    end: FloatArray
    """The planned end of follow-up."""
    _areas: dict[str, tuple[float, PanelIntegral]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.indices = np.arange(len(self))
        self.paths = {name: build_path(bounds) for name, bounds in self.intervals.items()}
        self._curves = {name: self._build_curve(name) for name in self.trajectories.markers}

    def _build_curve(self, marker: str) -> TermSum | DiscontinuedSum:
        fixed = drop_zeros(self.trajectories.markers[marker].fixed)
        random = [
            (effect.term, self.random_effects[:, index])
            for index, effect in enumerate(self.trajectories.effects)
            if effect.marker == marker and effect.term is not None
        ]
        return self.build_sum([*fixed.items(), *random], is_marker=True)

    def __len__(self) -> int:
        return len(self.random_effects)

    def select_patients(self, index: IntArray) -> Self:
        """Return the patients at `index`, which may repeat."""
        return replace(
            self,
            covariates={name: values[index] for name, values in self.covariates.items()},
            intervals={name: bounds[index] for name, bounds in self.intervals.items()},
            random_effects=self.random_effects[index],
            entry=self.entry[index],
            end=self.end[index],
        )

    @property
    def discontinuation_time(self) -> FloatArray:
        """Infinite for a patient who never discontinues treatment."""
        if self.trajectories.discontinuation is None:
            return np.full(len(self), np.inf)
        return self.intervals[DISCONTINUED][:, 0]

    def replace_discontinuation(self, time: float | FloatArray) -> Self:
        """Return the same patients with these times of discontinuation, if the scenario has it."""
        if self.trajectories.discontinuation is None:
            return self
        bounds = np.full((len(self), 2), np.inf)
        bounds[:, 0] = time
        return replace(self, intervals={**self.intervals, DISCONTINUED: bounds})

    @property
    def varying_covariates(self) -> set[str]:
        """The covariates whose terms change during follow-up."""
        spec = self.trajectories.discontinuation
        return {*self.paths, spec.treatment} if spec else {*self.paths}

    def build_sum(
        self, weights: Collection[tuple[ScenarioTerm, Any]], is_marker: bool = False
    ) -> TermSum | DiscontinuedSum:
        """Return a weighted sum of terms in the fixed and time-varying covariates."""
        covariates: Covariates = {**self.covariates, **self.paths}
        assigned = TermSum(weights, covariates, len(self))
        spec = self.trajectories.discontinuation
        if spec is None or not any(spec.treatment in term.covariates for term, _ in weights):
            return assigned
        control_covariates = {**covariates, spec.treatment: fill_level(spec.control, len(self))}
        return DiscontinuedSum(
            assigned,
            TermSum(weights, control_covariates, len(self)),
            stop=self.discontinuation_time,
            keeps_difference=is_marker and spec.effect == "kept",
        )

    def find_individual_breaks(self, terms: Iterable[ScenarioTerm]) -> list[FloatArray]:
        """Return each patient's times at which a time-varying covariate or one of `terms` jumps."""
        jumps = (term.find_individual_breaks(self.covariates) for term in terms)
        return list(chain(*(bounds.T for bounds in self.intervals.values()), *jumps))

    def compute_latent(self, marker: str, patient: IntArray, time: FloatArray) -> Any:
        """Return the latent value of `marker`. `patient` and `time` broadcast."""
        value = self._curves[marker].evaluate(patient, time)
        has_extra = self.trajectories.markers[marker].extra
        return value + self._evaluate_extra(marker, patient, time) if has_extra else value

    def compute_feature(self, marker: str, name: str, patient: IntArray, time: FloatArray) -> Any:
        """Return the feature of the trajectory that `assoc.MARKER.NAME` multiplies."""
        if (index := self.trajectories.effect_indices.get((marker, name))) is not None:
            return self.random_effects[patient, index]
        true = self.trajectories.markers[marker]
        match name:
            case "value":
                return self.compute_latent(marker, patient, time) - true.centre
            case "lagged":
                lagged_time = np.maximum(time - self.trajectories.lag, 0)
                return self.compute_feature(marker, "value", patient, lagged_time)
            case "slope":
                slope = self._curves[marker].differentiate(patient, time)
                if true.extra:
                    return slope + self._differentiate_extra(marker, patient, time)
                return slope
        return self._integrate_value(marker, float(np.max(time))).evaluate(patient, time)

    def draw_for_rows(
        self, spec: VariableSpec, key: str, patient: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        """Draw the variable `key` once for each element of `patient`."""
        covariates = {name: self.covariates[name][patient] for name in spec.dependencies}
        return validate_array(spec(rng, len(patient), covariates), patient.shape, key)

    def call_plugin(
        self, function: Any, key: str, patient: IntArray, time: FloatArray, *arguments: FloatArray
    ) -> FloatArray:
        """Call `function` with flat arrays of equal length, followed by the fixed covariates."""
        patient, *arrays = np.broadcast_arrays(patient, time, *arguments)
        covariates = IndexedColumns(self.covariates, patient.ravel(), {})
        values = function(*(array.flatten() for array in arrays), covariates)
        return validate_array(values, (patient.size,), key).reshape(patient.shape)

    def _evaluate_extra(self, marker: str, patient: IntArray, time: FloatArray) -> FloatArray:
        extra = self.trajectories.markers[marker].extra
        return self.call_plugin(extra, "extra_curve", patient, time)

    def _differentiate_extra(self, marker: str, patient: IntArray, time: FloatArray) -> FloatArray:
        """Use a forward difference, because a plug-in need not accept complex times."""
        step = 1e-6 * self.end.max()
        f0, f1, f2 = (self._evaluate_extra(marker, patient, time + k * step) for k in range(3))
        return np.asarray((4 * f1 - 3 * f0 - f2) / (2 * step))

    def _integrate_value(self, marker: str, time: float) -> PanelIntegral:
        """Return the integral of the centred marker from 0, cached and valid up to `time`."""
        if marker not in self._areas or self._areas[marker][0] < time:
            end, trajectories = max(time, self.end.max()), self.trajectories
            integral = PanelIntegral(
                partial(self.compute_feature, marker, "value"),
                np.zeros(len(self)),
                np.full(len(self), end),
                trajectories.breaks,
                trajectories.power,
                individual_breaks=self.find_individual_breaks(trajectories.terms),
            )
            self._areas[marker] = end, integral
        return self._areas[marker][1]


def concatenate_samples(samples: Sequence[PatientSample]) -> PatientSample:
    """Return the patients of all `samples`, in order."""
    first = samples[0]
    return PatientSample(
        first.trajectories,
        {name: np.concatenate([x.covariates[name] for x in samples]) for name in first.covariates},
        {name: np.concatenate([x.intervals[name] for x in samples]) for name in first.intervals},
        np.concatenate([x.random_effects for x in samples]),
        np.concatenate([x.entry for x in samples]),
        np.concatenate([x.end for x in samples]),
    )
