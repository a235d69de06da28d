"""A survival submodel: log h(t) = log h0(t) + w' gamma + the sum of alpha x association(t)."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, cast

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.parameters import ParameterKey
from simstudy.core.step_function import Covariates, StepFunction
from simstudy.formula.design import Design, Product
from simstudy.models.associations import (
    CONSTANT,
    TIME,
    AssociationStructure,
    CurrentValue,
    Feature,
    HazardTerm,
    LastObservedValue,
)
from simstudy.models.baselines import INTERCEPT, LINEAR_TIME, LOG_TIME, Baseline
from simstudy.models.markers import FRAILTY, MarkerSet
from simstudy.models.processes import COMPOSITE, DROPOUT, RECURRENT, VISITS, build_renewal_path
from simstudy.models.time_parts import (
    IndividualTimes,
    TimeParts,
    find_common_break_points,
    find_individual_break_points,
)

RENEWAL = "time of renewal"
"""The covariate of a recurrent hazard that holds `build_renewal_path`."""
FRAILTY_SD = ParameterKey("sd", effects=(FRAILTY,))


class Association(NamedTuple):
    structure: AssociationStructure
    modifier: Design | None = None
    """The covariates that it interacts with."""
    marker_index: int = 0


@dataclass(frozen=True, eq=False)
class HazardExpansion:
    """A log hazard as a sum of simple terms. It has no knots, so replicates share it."""

    markers: MarkerSet
    terms: dict[ParameterKey, list[HazardTerm]]
    """The terms that each coefficient multiplies."""

    @cached_property
    def feature_indices(self) -> dict[Feature | str, int]:
        features = dict.fromkeys(term.feature for terms in self.terms.values() for term in terms)
        return {feature: index for index, feature in enumerate(features)}

    @cached_property
    def effect_feature_count(self) -> int:
        """The number of features that multiply a random effect."""
        return len(
            {
                x.feature
                for terms in self.terms.values()
                for x in terms
                if x.effect_index is not None
            }
        )

    @cached_property
    def has_individual_break_points(self) -> bool:
        """Whether a time part reads a column other than `time`, or has break points without end."""
        expressions = (
            x.expression for _, parts, _ in self.feature_groups for part in parts for x, _ in part
        )
        return any(x.variables != ("time",) or any(x.break_points[1:]) for x in expressions)

    @cached_property
    def feature_groups(self) -> list[tuple[AssociationStructure, tuple[Product, ...], list[int]]]:
        """Each structure with the time parts that it applies to, and their features' indices."""
        groups: dict[AssociationStructure, dict[Product, int]] = {}
        for feature, index in self.feature_indices.items():
            if isinstance(feature, Feature):
                groups.setdefault(feature.structure, {})[feature.time_part] = index
        return [(key, tuple(parts), list(parts.values())) for key, parts in groups.items()]


@dataclass(frozen=True)
class Hazard:
    """The hazard of one process."""

    process: str
    baseline: Baseline
    covariates: Design
    strata: Design | None
    associations: tuple[Association, ...]
    markers: MarkerSet
    is_gap_time: bool = False
    """Whether the baseline is a function of the time since the last renewal."""

    @property
    def is_terminal(self) -> bool:
        return self.process not in (RECURRENT, DROPOUT, VISITS)

    @cached_property
    def expansion(self) -> HazardExpansion:
        form = self.covariates, self.strata, self.associations, self.markers, self.is_gap_time
        return _expand_hazard(self.process, self.baseline.column_names, *form)

    @cached_property
    def level_mask(self) -> list[bool]:
        """The coefficients that, raised together by 1, raise the log hazard by 1."""
        names = self.baseline.level_names
        return [key.block == "baseline" and key.term in names for key in self.expansion.terms]

    @cached_property
    def break_points(self) -> tuple[float, ...]:
        """The times at which the log hazard may jump or have a kink."""
        times = set(() if self.is_gap_time else self.baseline.break_points)
        for structure, parts, _ in self.expansion.feature_groups:
            common = find_common_break_points(parts) | ({0.0} if structure.lag else set())
            times |= {time + structure.lag for time in common}
        return tuple(sorted(times))

    def get_covariates(self, cohort: Cohort) -> Covariates:
        """Return the covariates that the hazard reads. A step counts only after its time."""
        covariates = dict(cohort.get_covariates(left_limits=True))
        if self.process == RECURRENT:
            covariates[RENEWAL] = build_renewal_path(cohort)
        for structure, _, index in self.associations:
            if isinstance(structure, LastObservedValue):
                response = self.markers.submodels[index].response
                centre = self.markers.centres[index]
                covariates[structure.get_column_name(response)] = structure.build_path(
                    response, centre, cohort
                )
        return covariates

    def find_individual_break_points(self, covariates: Covariates) -> list[IndividualTimes]:
        """Return the further break points that differ between patients."""
        points = self._find_renewal_break_points(covariates) if self.process == RECURRENT else []
        if self.expansion.has_individual_break_points:
            points += [
                (patient_index, time + structure.lag)
                for structure, parts, _ in self.expansion.feature_groups
                for patient_index, time in find_individual_break_points(
                    parts, covariates, structure.differentiates
                )
            ]
        return points

    def _find_renewal_break_points(self, covariates: Covariates) -> list[IndividualTimes]:
        """Return the ends of the episodes, and in gap time each event and each knot after it."""
        path = cast("StepFunction", covariates[RENEWAL])
        patient_index, renewal = path.patient_index, path.values
        is_event = np.diff(patient_index, prepend=-1) == 0
        is_break = is_event & (self.is_gap_time | (renewal > path.time))
        points = [(patient_index[is_break], times[is_break]) for times in (path.time, renewal)]
        next_event = np.where(np.roll(is_event, -1), np.roll(path.time, -1), np.inf)
        for knot in self.baseline.break_points if self.is_gap_time else ():
            is_reached = renewal + knot < next_event
            points.append((patient_index[is_reached], renewal[is_reached] + knot))
        return points

    def get_renewal_times(
        self, covariates: Covariates, patient_index: IntArray, time: FloatArray
    ) -> FloatArray:
        """Return when a recurrent hazard last resumed or, during an episode, when it will."""
        return cast("StepFunction", covariates[RENEWAL]).evaluate(patient_index, time)

    def get_shape_at_zero(self, coefficients: FloatArray) -> float | None:
        """Return the smallest k for which a stratum's baseline is t^(k - 1) near 0, if any is."""
        pairs = zip(self.expansion.terms, coefficients.tolist(), strict=True)
        shapes = [1 + x for key, x in pairs if key.block == "baseline" and key.term == LOG_TIME]
        return min(shapes) if shapes and not self.baseline.flat_until else None

    def evaluate_features(
        self, covariates: Covariates, patient_index: IntArray, time: FloatArray
    ) -> FloatArray:
        """Return the features on a new first axis. `patient_index` and `time` broadcast."""
        indices = self.expansion.feature_indices
        features = np.empty((len(indices), *np.broadcast(patient_index, time).shape))
        if self.is_gap_time:
            gap = np.maximum(time - self.get_renewal_times(covariates, patient_index, time), 0.0)
            baseline_columns = {LINEAR_TIME: gap, **self.baseline.evaluate_columns(gap)}
        else:
            baseline_columns = self.baseline.evaluate_columns(time)
        for name in baseline_columns.keys() & indices:
            features[indices[name]] = baseline_columns[name]
        for structure, parts, group in self.expansion.feature_groups:
            columns = structure.evaluate_features(TimeParts(parts, covariates, patient_index), time)
            for index, column in zip(group, columns, strict=True):
                features[index] = column
        return features


@lru_cache(maxsize=256)
def _expand_hazard(
    process: str,
    baseline_columns: tuple[str, ...],
    covariates: Design,
    strata: Design | None,
    associations: tuple[Association, ...],
    markers: MarkerSet,
    is_gap_time: bool,
) -> HazardExpansion:
    terms: dict[ParameterKey, list[HazardTerm]] = {}
    shared_features = {INTERCEPT: CONSTANT} | ({} if is_gap_time else {LINEAR_TIME: TIME})
    for indicator in strata.products if strata else [()]:
        stratum = "".join(factor.levels[index] for factor, index in indicator)
        for name in baseline_columns:
            feature = shared_features.get(name) or name
            terms[ParameterKey("baseline", name, stratum=stratum)] = [
                HazardTerm(feature, indicator)
            ]
    for name, column in zip(covariates.names, covariates.products, strict=True):
        time_part, constant = markers.split_column(column)
        terms[ParameterKey("hazard", name)] = [
            HazardTerm(Feature(CurrentValue(), time_part), constant)
        ]
    for structure, modifier, index in associations:
        columns = zip(modifier.names, modifier.products, strict=True) if modifier else [("", ())]
        for name, column in columns:
            for key, plain_terms in structure.expand_terms(markers, index):
                terms[key._replace(modifier=name, marker=markers.labels[index])] = [
                    term._replace(constant=term.constant + column) for term in plain_terms
                ]
    label = "" if process == COMPOSITE else process
    terms = {key._replace(process=label): value for key, value in terms.items()}
    if markers.has_frailty and process not in (DROPOUT, VISITS):
        key = FRAILTY_SD if process == RECURRENT else ParameterKey("assoc", FRAILTY, process=label)
        terms[key] = [HazardTerm(CONSTANT, effect_index=markers.effect_count - 1)]
    return HazardExpansion(markers, terms)
