"""Association structures: the linear operators by which a hazard depends on the latent marker.

A new one is a subclass of `AssociationStructure` and an entry in `ASSOCIATIONS`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError
from simstudy.core.parameters import ParameterKey
from simstudy.core.step_function import StepFunction
from simstudy.formula.design import Product
from simstudy.formula.expression import Expression
from simstudy.formula.factor import Factor
from simstudy.models.longitudinal import evaluate_response, select_measured_visits
from simstudy.models.markers import LOG_SIGMA, MarkerSet
from simstudy.models.time_parts import (
    TimeParts,
    find_common_break_points,
    find_individual_break_points,
    merge_times,
    pad_times,
)
from simstudy.numerics.quadrature import build_legendre_rule, build_time_rule, split_intervals

_TIME: Product = ((Factor(Expression.from_column("time")), 0),)
_COMPLEX_STEP = 1e-30
_AREA_NODE_COUNT, _AREA_POWER = 12, 2


class Feature(NamedTuple):
    """A function of time in a log hazard: a structure applied to the time part of a column."""

    structure: AssociationStructure
    time_part: Product = ()


class HazardTerm(NamedTuple):
    """The product of `scale`, a feature, a patient's constant, and at most one beta or effect."""

    feature: Feature | str
    """Text names a column of the baseline."""
    constant: Product = ()
    beta_index: int | None = None
    effect_index: int | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class AssociationStructure:
    """The base class, which expands the operator over the columns of the marker's designs."""

    name: ClassVar[str]
    needs_lag: ClassVar[bool] = False
    differentiates: ClassVar[bool] = False
    lag: float = 0.0

    @classmethod
    def from_lag(cls, lag: float) -> Self:
        """Keep `lag` only if it applies, so that equal structures compare equal."""
        return cls(lag if cls.needs_lag else 0.0)

    def apply_to(self, time_part: Product) -> Feature | None:
        """Return the feature, simplified so that equal features merge. None stands for 0."""
        return Feature(self, time_part) if time_part else CONSTANT

    def evaluate_features(self, parts: TimeParts, time: FloatArray) -> list[Any]:
        raise NotImplementedError

    def expand_terms(
        self, markers: MarkerSet, index: int
    ) -> Iterator[tuple[ParameterKey, list[HazardTerm]]]:
        """Yield each coefficient for the marker at `index`, with the terms that it multiplies."""
        marker, terms = markers.submodels[index], []
        if markers.centres[index] and (feature := self.apply_to(())):
            terms.append(HazardTerm(feature, scale=-markers.centres[index]))
        for beta, column in enumerate(marker.fixed.products, markers.beta_slices[index].start):
            time_part, constant = markers.split_column(column)
            if feature := self.apply_to(time_part):
                terms.append(HazardTerm(feature, constant, beta_index=beta))
        for effect, column in enumerate(marker.random.products, markers.effect_slices[index].start):
            time_part, constant = markers.split_column(column)
            if feature := self.apply_to(time_part):
                terms.append(HazardTerm(feature, constant, effect_index=effect))
        if not terms:
            raise InputError(
                f"The association '{self.name}' needs `time` in the formula of {marker.response}."
            )
        yield ParameterKey("assoc", self.name), terms


class CurrentValue(AssociationStructure):
    name = "value"

    def evaluate_features(self, parts: TimeParts, time: FloatArray) -> list[Any]:
        return parts.evaluate(time)


CONSTANT, TIME = Feature(CurrentValue()), Feature(CurrentValue(), _TIME)


class CurrentSlope(AssociationStructure):
    name, differentiates = "slope", True

    def apply_to(self, time_part: Product) -> Feature | None:
        if not any("time" in factor.expression.variables for factor, _ in time_part):
            return None  # a step function has no slope between its steps
        return CONSTANT if time_part == _TIME else Feature(self, time_part)

    def evaluate_features(self, parts: TimeParts, time: FloatArray) -> list[Any]:
        return [np.imag(x) / _COMPLEX_STEP for x in parts.evaluate(time + _COMPLEX_STEP * 1j)]


class CumulativeEffect(AssociationStructure):
    """The integral of the centred marker from time 0."""

    name = "area"

    def apply_to(self, time_part: Product) -> Feature | None:
        return Feature(self, time_part) if time_part else TIME

    def evaluate_features(self, parts: TimeParts, time: FloatArray) -> list[Any]:
        if parts.products == (_TIME,):
            return [time * time / 2]
        knots = {
            knot
            for part in parts.products
            for factor, _ in part
            for knot in factor.knots
            if knot > 0
        }
        common = sorted(knots | find_common_break_points(parts.products))
        individual = merge_times(find_individual_break_points(parts.products, parts.covariates))
        time = np.broadcast_arrays(time, parts.patient_index)[0]
        edges = split_intervals(0 * time, time, common, pad_times(individual, parts.patient_index))
        areas: list[Any] = [0.0] * len(parts.products)
        # One node at a time, as `time` may already hold every node of every patient.
        for node, weight in np.transpose(build_legendre_rule(_AREA_NODE_COUNT))[..., None]:
            rules = [((node, weight), _AREA_POWER)] * (len(edges) - 1)
            for times, weights in zip(*build_time_rule(edges, rules), strict=True):
                areas = [a + weights * x for a, x in zip(areas, parts.evaluate(times), strict=True)]
        return areas


class LaggedValue(AssociationStructure):
    """The value `lag` earlier, and until then the value at time 0."""

    name, needs_lag = "lagged", True

    def evaluate_features(self, parts: TimeParts, time: FloatArray) -> list[Any]:
        return parts.evaluate(np.maximum(time - self.lag, 0.0))


class SharedEffects(AssociationStructure):
    """Each random effect, with a coefficient of its own."""

    name = "shared"

    def apply_to(self, time_part: Product) -> Feature | None:
        return None

    def expand_terms(
        self, markers: MarkerSet, index: int
    ) -> Iterator[tuple[ParameterKey, list[HazardTerm]]]:
        names, first = markers.submodels[index].random.names, markers.effect_slices[index].start
        for effect, name in enumerate(names, first):
            yield (
                ParameterKey("assoc", self.name, (name,)),
                [HazardTerm(CONSTANT, effect_index=effect)],
            )


class Variability(AssociationStructure):
    """The patient's random log sigma."""

    name = LOG_SIGMA

    def apply_to(self, time_part: Product) -> Feature | None:
        return None

    def expand_terms(
        self, markers: MarkerSet, index: int
    ) -> Iterator[tuple[ParameterKey, list[HazardTerm]]]:
        if index not in markers.log_sigma_effects:
            response = markers.submodels[index].response
            raise InputError(f"The association '{self.name}' needs `variability` for {response}.")
        term = HazardTerm(CONSTANT, effect_index=markers.log_sigma_effects[index])
        yield ParameterKey("assoc", self.name), [term]


class LastObservedValue(AssociationStructure):
    """The latest earlier measurement, less the centre; 0 before the first. It makes dropout MAR."""

    name = "observed"

    @staticmethod
    def get_column_name(response: str) -> str:
        return f"last observed {response}"

    def expand_terms(
        self, markers: MarkerSet, index: int
    ) -> Iterator[tuple[ParameterKey, list[HazardTerm]]]:
        column = Expression.from_column(self.get_column_name(markers.submodels[index].response))
        yield (
            ParameterKey("assoc", self.name),
            [HazardTerm(Feature(CurrentValue(), ((Factor(column), 0),)))],
        )

    @staticmethod
    def build_path(response: str, centre: float, cohort: Cohort) -> StepFunction:
        """Return the column that `get_column_name` names. Measurements at one time are averaged."""
        visits = select_measured_visits(response, cohort)
        patient_index = np.append(np.arange(len(cohort)), visits.visit_patient)
        time = np.append(np.full(len(cohort), -np.finfo(float).max), visits.visit_time)
        values = np.append(np.zeros(len(cohort)), evaluate_response(response, visits) - centre)
        keys, group = np.unique(patient_index + 1j * time, return_inverse=True)
        means = np.bincount(group, values) / np.bincount(group)
        return StepFunction(keys.real.astype(np.int64), keys.imag, means, is_left_continuous=True)


ASSOCIATIONS: dict[str, type[AssociationStructure]] = {
    structure.name: structure
    for structure in (
        CurrentValue,
        CurrentSlope,
        CumulativeEffect,
        LaggedValue,
        SharedEffects,
        Variability,
        LastObservedValue,
    )
}
