"""True values of a fit's parameters.

A parameter has a true value if the mechanism contains the same estimand. A misspecified model can
still be scored: attenuation due to an omitted covariate is bias. But a linear model has no true
slope if decline is curved, and a hazard ratio has no true value if it changes with time.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, NamedTuple, Self

import numpy as np

from simstudy.core.fitted_parameters import FittedParameters
from simstudy.core.model import Model
from simstudy.core.parameters import ParameterKey, parse_parameter_names
from simstudy.formula.parser import parse_terms, split_formula
from simstudy.formula.syntax import split_name
from simstudy.simulation.distributions import ErrorSpec, RandomEffectsSpec, Sampler, VariableSpec
from simstudy.simulation.families import LINKS
from simstudy.simulation.hazard import ASSOCIATIONS, HazardProcess, TrueBaseline
from simstudy.simulation.mechanism import OBSERVATION_PROCESSES, Mechanism
from simstudy.simulation.scenario import FRAILTY, LOG_SIGMA, RECURRENT
from simstudy.simulation.terms import ScenarioTerm, drop_zeros

type _Columns = dict[ParameterKey, TermSignature]
type _NamedValues = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class TermSignature:
    """The identity of a design column, independent of the order and spacing of its factors."""

    factors: frozenset[str]
    time_factors: frozenset[str]
    """The factors that depend on time or on a time-varying covariate."""
    covariates: frozenset[str]
    is_known: bool
    """Whether every factor depends on time or on a covariate of the scenario."""

    @classmethod
    def parse(cls, name: str, mechanism: Mechanism) -> Self:
        samplers, varying = mechanism.covariates, {*mechanism.scenario.time_varying}
        factors = {re.sub(r"\s", "", part) for part in split_name(name)} - {"intercept"}
        tokens = {f: set(re.findall(r"\w+", re.sub(r"\[[^\]]*\]$", "", f))) for f in factors}
        covariates = {*samplers, *varying} & {token for names in tokens.values() for token in names}
        return cls(
            frozenset(factors),
            frozenset(factor for factor in factors if tokens[factor] & {"time", *varying}),
            _find_roots(covariates, samplers),
            all(names & {"time", *covariates} for names in tokens.values()),
        )

    def absorbs(
        self, omitted: Collection[TermSignature], fitted: Collection[TermSignature]
    ) -> bool:
        """Return whether this column's estimand changes because it absorbs an `omitted` column.

        Without `time:severe`, `time` is an average over the groups. Without `I(time**2)`, `time`
        and the intercept describe a linear approximation. Without `time`, `time:severe` is a slope
        instead of a difference in slopes.
        """
        for missing in omitted:
            if self.covariates <= missing.covariates:
                shapes = [c.time_factors for c in fitted if c.covariates <= missing.covariates]
                same_kind = bool(self.time_factors) == bool(missing.time_factors)
                if same_kind or missing.time_factors not in shapes:
                    return True
            elif self.covariates > missing.covariates and self.time_factors == missing.time_factors:
                return True
        return False


def _find_roots(names: Iterable[str], samplers: Mapping[str, Sampler]) -> frozenset[str]:
    """Return the randomly drawn covariates from which the covariates `names` are computed."""
    roots: set[str] = set()
    for name in names:
        spec = samplers.get(name)
        if isinstance(spec, VariableSpec) and spec.distribution == "formula" and spec.dependencies:
            roots |= _find_roots(spec.dependencies, samplers)
        else:
            roots.add(name)
    return frozenset(roots)


class _FittedMarker(NamedTuple):
    """The longitudinal submodel that a fit has for one marker."""

    response: str
    fixed: str
    random: str
    centre: float
    family: str


class TruthMatcher:
    """Matches a fitted model, identified by its parameter names, to the true model."""

    def __init__(self, mechanism: Mechanism, model: Model, parameters: Sequence[str]) -> None:
        self.mechanism, self.scenario, self.parameters = mechanism, mechanism.scenario, parameters
        self.estimator = parameters.estimator if isinstance(parameters, FittedParameters) else None
        self.process_names = (*mechanism.causes, *OBSERVATION_PROCESSES, RECURRENT)
        self.markers = self._resolve_markers(model)
        """By the label in parameter keys, which is "" in a fit of one marker."""
        self.comparable_markers = {
            x.response: true
            for x in self.markers.values()
            if (true := mechanism.trajectories.markers.get(x.response))
            and true.family.link == LINKS.get(x.family)
        }
        """The true markers that are fitted on their own scale: not transformed, with their link."""
        self.keys = parse_parameter_names(
            parameters, self.process_names, filter(None, self.markers)
        )

    def _resolve_markers(self, model: Model) -> dict[str, _FittedMarker]:
        given = self._get_option("marker", ())
        formulas = list(given) if isinstance(given, list | tuple) else [given]
        if not (formulas and all(isinstance(text, str) and "~" in text for text in formulas)):
            formulas = [marker.formula for marker in model.markers.values()]
        markers = {}
        for response, fixed in map(split_formula, formulas):
            random = self._get_option("random", model.random)
            if isinstance(random, Mapping):
                random = random.get(response, "time")
            centre = self._get_option("centre", model.centre)
            default_family = x.family if (x := model.markers.get(response)) else "gaussian"
            family = self._get_option("family", default_family)
            markers[response if len(formulas) > 1 else ""] = _FittedMarker(
                response,
                fixed,
                random if isinstance(random, str) else "time",
                centre.get(response, 0.0) if isinstance(centre, Mapping) else centre,
                family.get(response, default_family) if isinstance(family, Mapping) else family,
            )
        return markers

    def compute_truths(self) -> dict[str, float]:
        """Return the true value of each parameter that has one. `scenario.truths` overrides."""
        values: dict[str, Any] = dict(self._match_markers())
        for name in self.process_names:
            if (process := self._get_recorded_process(name)) is not None:
                values.update(self._match_hazard([process], name))
        if self.mechanism.recurrent:
            values["sd.frailty"] = self.mechanism.trajectories.frailty_sd or 0.0
        pooled = [self.mechanism.processes[cause] for cause in self.mechanism.causes]
        values |= dict(self._match_hazard(pooled, "")) | self.scenario.truths
        pairs = ((name, values.get(name)) for name in self.parameters)
        return {name: v for name, v in pairs if isinstance(v, float) and math.isfinite(v)}

    def _get_option(self, name: str, default: Any) -> Any:
        value = getattr(self.estimator, name, None)
        return default if value is None else value

    def _select_keys(self, block: str, process: str) -> list[ParameterKey]:
        return [key for key in self.keys if (key.block, key.process) == (block, process)]

    def _parse_column(self, name: str) -> TermSignature:
        return TermSignature.parse(name, self.mechanism)

    def _index_weights(self, weights: Mapping[ScenarioTerm, float]) -> dict[TermSignature, float]:
        return {self._parse_column(term.name): weight for term, weight in weights.items() if weight}

    def _get_fitted_columns(self, block: str, process: str = "", label: str = "") -> _Columns:
        """Return the signatures of fitted columns, excluding those unknown to the scenario.

        A fixed column that replaces its time-varying covariate has the covariate's signature.
        """
        keys = [key for key in self._select_keys(block, process) if key.marker == label]
        names = {name for key in keys for name in re.findall(r"\w+", key.subject)}
        sources = {n: source for n, source in self.mechanism.fixed_columns.items() if n in names}
        counts = Counter([*names, *sources.values()])
        aliases = {name: source for name, source in sources.items() if counts[source] == 1}
        columns = {
            key: self._parse_column(re.sub(r"\w+", lambda m: aliases.get(m[0], m[0]), key.subject))
            for key in keys
        }
        return {key: column for key, column in columns.items() if column.is_known}

    def _infer_unreported(
        self, label: str, terms: Iterable[ScenarioTerm], formula: str
    ) -> set[TermSignature]:
        """Return the `terms` in `formula`, if the fit reports only part of its marker model."""
        if ParameterKey("marker", "intercept", marker=label) in self.keys:
            return set()
        fitted = {frozenset(factor.label for factor in term) for term in parse_terms(formula)}
        return {self._parse_column(t.name) for t in terms if {c.text for c in t.columns} in fitted}

    def _match_markers(self) -> _NamedValues:
        trajectories = self.mechanism.trajectories
        effects: dict[str, int] = {}
        for label, (response, fixed, *_) in self.markers.items():
            if (marker := self.comparable_markers.get(response)) is None:
                continue
            true = self._index_weights(marker.fixed)
            fitted = self._get_fitted_columns("marker", label=label)
            included = {*fitted.values(), *self._infer_unreported(label, marker.fixed, fixed)}
            omitted = true.keys() - included
            if response in self.mechanism.exposure_columns and "offset" not in fixed:
                continue  # the coefficients absorb the exposure
            if marker.extra is None:
                for key, column in fitted.items():
                    if not column.absorbs(omitted, included):
                        yield key.name, true.get(column, 0.0)
                for key, sd, index in self._match_random_effects(label, omitted):
                    yield key.name, sd
                    if index is not None:
                        effects[key.name.removeprefix("sd.")] = index
            yield from self._match_errors(label)
            key = ParameterKey("sd", effects=(LOG_SIGMA,), marker=label)
            if self._has_parametric_errors(response) and self._has_parametric_effects:
                yield key.name, marker.log_sigma_sd or 0.0
                if marker.log_sigma_sd:
                    index = trajectories.effect_indices[response, LOG_SIGMA]
                    effects[key.name.removeprefix("sd.")] = index
        for (first, i), (second, j) in permutations(effects.items(), 2):
            key = ParameterKey("corr", effects=(first, second))
            yield key.name, float(trajectories.correlation[i, j])

    @property
    def _has_parametric_effects(self) -> bool:
        return isinstance(self.scenario.random_effects, RandomEffectsSpec)

    def _has_parametric_errors(self, response: str) -> bool:
        """Return whether the errors have a known SD that does not depend on the latent value."""
        errors = self.comparable_markers[response].family.errors
        return isinstance(errors, ErrorSpec) and not errors.level

    def _match_errors(self, label: str) -> _NamedValues:
        """Yield `sigma` and the parameters under `errors`."""
        fitted = self.markers[label]
        if not self._has_parametric_errors(fitted.response):
            return
        marker = self.comparable_markers[fitted.response]
        family, errors = marker.family, marker.family.errors
        values = {"serial": errors.serial}
        if errors.serial:
            values["range"] = errors.range
        if family.name == "negative_binomial":
            values["size"] = errors.size
        # One error SD for all patients describes a scale mixture, which has other parameters.
        fitted_sd = ParameterKey("sd", effects=(LOG_SIGMA,), marker=label).name
        is_mixture = bool(marker.log_sigma_sd) and fitted_sd not in self.parameters
        # The sum of a t error and a serial error is not t.
        is_t_sum = family.has_t_errors and errors.serial
        sigma_name = ParameterKey("sigma", marker=label).name
        if fitted.family != "student_t" and not is_mixture:
            yield sigma_name, family.error_sd
        elif not (is_mixture or is_t_sum):
            yield sigma_name, family.error_scale
            values["df"] = errors.df if family.has_t_errors else math.inf
        for term, value in values.items():
            yield ParameterKey("errors", term, marker=label).name, value

    def _match_random_effects(
        self, label: str, omitted: Collection[TermSignature]
    ) -> Iterator[tuple[ParameterKey, float, int | None]]:
        """Yield the key, true value and index of each SD that no `omitted` covariate inflates.

        The index into the correlation matrix is None for an effect with no variance.
        """
        trajectories = self.mechanism.trajectories
        response, _, random, *_ = self.markers[label]
        sd = trajectories.markers[response].sd
        true, fitted = self._index_weights(sd), self._get_fitted_columns("sd", label=label)
        missing = true.keys() - fitted.values() - self._infer_unreported(label, sd, random)
        if missing or not self._has_parametric_effects:
            return
        indices = {
            self._parse_column(term.name): trajectories.effect_indices[
                response, f"shared_{term.name}"
            ]
            for term in drop_zeros(sd)
        }
        inflated = {column.time_factors for column in omitted if column.covariates}
        for key, column in fitted.items():
            if column.time_factors not in inflated:
                yield key, true.get(column, 0.0), indices.get(column)

    def _get_recorded_process(self, name: str) -> HazardProcess | None:
        """Return process `name` as recorded, or None if the data do not identify its hazard."""
        scenario, process = self.scenario, self.mechanism.processes.get(name)
        if name != "visits" or process is None:
            return process
        if self.mechanism.has_schedule or scenario.visits.most or self._has_altered_visits():
            return None
        if scenario.missed is None:
            return process
        if any(scenario.missed.association.values()) and scenario.missed.probability:
            return None
        return process.shift_log_rate(math.log1p(-scenario.missed.probability))

    def _has_altered_visits(self) -> bool:
        """Return whether `measurement` adds rows to the visits, or can leave one with no marker."""
        specs = self.scenario.measurement
        incomplete = {name for name, spec in specs.items() if spec.missing or spec.absent}
        has_schedule = any(spec.schedule for spec in specs.values())
        return has_schedule or incomplete == self.mechanism.trajectories.markers.keys()

    def _index_associations(self, process: HazardProcess) -> dict[tuple[str, TermSignature], float]:
        associations = {
            (marker, self._parse_column(f"{structure}:{term.name}")): weight
            for (marker, structure), weights in process.associations.items()
            for term, weight in weights.items()
        }
        observed = self._parse_column("observed")
        return associations | {(m, observed): weight for m, weight in process.observed.items()}

    def _match_hazard(self, processes: Sequence[HazardProcess], name: str) -> _NamedValues:
        """Yield the truths of the sum of `processes`. `name` is "" if they are pooled.

        A marker, frailty or log error SD that the fit omits is like an omitted prognostic factor:
        the coefficients are scored against their conditional values, and the baseline has no truth.
        """
        processes = [process for process in processes if not process.is_zero]
        if not processes or any(process.extra for process in processes):
            return
        true_markers = self.mechanism.trajectories.markers
        centres = {marker.response: marker.centre for marker in self.markers.values()}
        all_associations, *others = map(self._index_associations, processes)
        features = self._index_fitted_features(name)
        associations = {
            (marker, column): weight
            for (marker, column), weight in all_associations.items()
            if (marker, column) in features.values()
            or (marker in centres and LOG_SIGMA not in column.factors)
        }
        has_lag = any("lagged" in column.factors for _, column in associations)
        if (
            any(other != all_associations for other in others)
            or associations.keys() - features.values()
            or (all_associations and centres.keys() - self.comparable_markers.keys())
            or (has_lag and self._get_option("lag", self.scenario.lag) != self.scenario.lag)
        ):
            return  # the fit adjusts for different marker features
        for key, feature in features.items():
            if key.term in (*ASSOCIATIONS, "observed", FRAILTY, LOG_SIGMA) or key.effects:
                yield key.name, associations.get(feature, 0.0)

        first, *rest = (self._index_weights(process.covariates) for process in processes)
        fitted = self._get_fitted_columns("hazard", name)
        unequal = {c for other in rest for c in (*first, *other) if first.get(c) != other.get(c)}
        omitted = (first.keys() - fitted.values()) | unequal
        # A different centre changes the baseline and the main effects of modifiers.
        recentred = [c for m, c in associations if m and centres[m] != true_markers[m].centre]
        modifiers = {covariate for column in recentred for covariate in column.covariates}
        included = [*fitted.values(), self._parse_column("intercept")]
        for key, column in fitted.items():
            if not (column.covariates & modifiers or column.absorbs(omitted, included)):
                yield key.name, first.get(column, 0.0)
        if not (omitted or recentred) and associations == all_associations:
            yield from self._match_baseline(processes, name)

    def _index_fitted_features(self, name: str) -> dict[ParameterKey, tuple[str, TermSignature]]:
        """Return the marker and column of each association in the fitted process `name`."""
        keys = self._select_keys("assoc", name)
        if name == RECURRENT and "sd.frailty" in self.parameters:
            keys.append(ParameterKey("assoc", FRAILTY, process=name))  # it is fixed at 1
        return {
            key: (
                "" if key.term == FRAILTY else self.markers[key.marker].response,
                self._parse_column(f"{key.subject}:{key.modifier or 'intercept'}"),
            )
            for key in keys
            if key.term == FRAILTY or key.marker in self.markers
        }

    def _match_baseline(self, processes: Sequence[HazardProcess], name: str) -> _NamedValues:
        fitted: dict[str, list[str]] = {}
        for key in self._select_keys("baseline", name):
            fitted.setdefault(key.stratum, []).append(key.term)
        is_cause = name in ("", *self.mechanism.causes)
        options = self.estimator if is_cause else getattr(self.estimator, name, None)
        if name == RECURRENT and (recurrent := self.mechanism.recurrent):
            is_constant = all(x.is_constant for x in processes[0].baselines.values())
            time_scale = getattr(options, "time_scale", "calendar")
            if time_scale != recurrent.time_scale and not is_constant:
                return
        knots = getattr(options, "knots", None)
        knots = tuple(knots) if isinstance(knots, list | tuple) else None
        strata, is_stratified = self.scenario.strata, any("" not in p.baselines for p in processes)
        matches_strata = self._get_option("strata", strata) == strata or not is_stratified
        for level, terms in fitted.items():
            candidates = [p.baselines.get("") or p.baselines.get(level) for p in processes]
            baselines = [baseline for baseline in candidates if baseline is not None]
            shapes = {replace(baseline, intercept=0.0) for baseline in baselines}
            if len(baselines) == len(candidates) and len(shapes) == 1 and matches_strata:
                total = float(np.logaddexp.reduce([baseline.intercept for baseline in baselines]))
                pooled = replace(baselines[0], intercept=total)
                for term, value in _reparameterise(terms, pooled, knots):
                    yield ParameterKey("baseline", term, process=name, stratum=level).name, value


def _reparameterise(
    terms: list[str], true: TrueBaseline, knots: tuple[float, ...] | None
) -> _NamedValues:
    """Yield the true baseline in the fit's parameterisation, if its family contains it."""
    pieces = [term for term in terms if term.startswith("piece")]
    if (true.knots and knots != true.knots) or (true.log_rates and not pieces):
        return
    values = {"log_time": true.log_time, "time": true.time}
    values |= {f"spline{index}": value for index, value in enumerate(true.spline, 1)}
    if pieces:
        levels = true.log_rates or (0.0,) * len(pieces)
        values |= {f"piece{index}": true.intercept + level for index, level in enumerate(levels, 1)}
    else:
        values["intercept"] = true.intercept
    if all(term in terms for term, value in values.items() if value):
        for term in terms:
            if re.fullmatch(r"intercept|log_time|time|(piece|spline)\d+", term):
                yield term, values.get(term, 0.0)
