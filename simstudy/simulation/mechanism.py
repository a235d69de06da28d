"""Conversion of a scenario's keys to a true trajectory and hazards."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.estimands import DISCONTINUED
from simstudy.core.options import Options
from simstudy.formula.syntax import split_name
from simstudy.simulation.discontinuation import validate_arm
from simstudy.simulation.distributions import ErrorSpec, Sampler, VariableSpec, sort_covariates
from simstudy.simulation.families import LINKS, TrueFamily
from simstudy.simulation.hazard import ASSOCIATIONS, HazardProcess, TrueBaseline, specifies_rate
from simstudy.simulation.patients import TrueMarker, TrueTrajectories, list_random_effects
from simstudy.simulation.scenario import (
    DISCONTINUATION,
    FRAILTY,
    LOG_SIGMA,
    RECURRENT,
    REFERENCE_TABLES,
    DiscontinuationSpec,
    DropoutSpec,
    RecurrentSpec,
    ScenarioSpec,
    ValueTable,
    VisitSpec,
    expand_families,
)
from simstudy.simulation.terms import ScenarioTerm, drop_zeros, parse_term

OBSERVATION_PROCESSES = ("censoring", "dropout", "visits")
_SPLINE_CALL = re.compile(r"(splines::)?([nb]s|poly)\(.*\)")
_EVENT_RATE = 0.08
_FRAILTY_SD = 0.8
_LOG_SIGMA_SD = 0.44
_INITIAL_LOSS_RATE = 0.1
"""The starting value of calibration for dropout and censoring."""


@dataclass(frozen=True, eq=False)
class Mechanism:
    """A data-generating mechanism. It is independent of `scenario.patients`."""

    scenario: ScenarioSpec
    covariates: Mapping[str, Sampler]
    trajectories: TrueTrajectories
    causes: tuple[str, ...]
    processes: Mapping[str, HazardProcess]
    """The causes, censoring and, where the scenario has them, the other processes."""
    dropout: DropoutSpec | None
    has_schedule: bool
    recurrent: RecurrentSpec | None
    final_visit: VisitSpec | None
    """The schedule, if its last visit ends follow-up."""

    def remove_clustering(self) -> Self:
        """Drop each covariate's `by`. Means stay, without the variance of a few clusters."""
        independent = {
            name: sampler.model_copy(update={"by": None})
            for name, sampler in self.covariates.items()
            if isinstance(sampler, VariableSpec) and sampler.by
        }
        return replace(self, covariates={**self.covariates, **independent})

    @property
    def exposure_columns(self) -> dict[str, str]:
        """The column of visits that holds each discrete marker's exposure, if it has one."""
        specs = self.scenario.measurement.items()
        return {name: _name_exposure_column(name) for name, spec in specs if spec.exposure}

    @property
    def hidden_covariates(self) -> set[str]:
        return {n for n, s in self.covariates.items() if isinstance(s, VariableSpec) and s.hidden}

    @property
    def fixed_columns(self) -> dict[str, str]:
        """The time-varying covariate that each of the cohort's `fixed_columns` summarises."""
        switches = self.scenario.time_varying.items()
        return {column: name for name, x in switches for column in x.name_fixed_columns(name)}

    @property
    def terminal_processes(self) -> tuple[str, ...]:
        """The processes that end follow-up."""
        is_terminal = self.dropout is not None and self.dropout.ends == "follow_up"
        return (*self.causes, "censoring", *(["dropout"] if is_terminal else []))


def _name_exposure_column(marker: str) -> str:
    return f"{marker}_exposure"


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    """Prefix `key` to the message of any `InputError` in this block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


class MechanismBuilder:
    """Validates the tables of a scenario and converts them to a `Mechanism`."""

    def __init__(self, scenario: ScenarioSpec) -> None:
        self.scenario = scenario
        self.samplers = {n: s for n, s in scenario.covariates.items() if s is not False}
        self.causes = scenario.causes or ("event",)
        self.families = expand_families(scenario.response, scenario.family)
        self.marker_names = tuple(self.families)
        self.process_names: tuple[str, ...] = (*self.causes, *OBSERVATION_PROCESSES)
        self.recurrent = self._add_optional_process(RECURRENT, RecurrentSpec)
        self.discontinuation = self._add_optional_process(DISCONTINUATION, DiscontinuationSpec)
        self._validate_names()
        self.sd_table = dict(scenario.sd)
        self.frailty_sd = self._extract_frailty_sd()
        self.markers = self._build_markers()

    def build(self) -> Mechanism:
        scenario = self.scenario
        self._validate_scenario()
        self._validate_variables()
        trajectories = TrueTrajectories(
            self.markers,
            self._build_correlation(),
            scenario.lag,
            self.frailty_sd,
            self.discontinuation,
        )
        processes = {cause: self._build_process(cause, _EVENT_RATE, {}) for cause in self.causes}
        if self.recurrent:
            processes[RECURRENT] = self._build_process(RECURRENT, self.recurrent.rate, {})
        if spec := self.discontinuation:
            self._validate_discontinuation(spec)
            process = self._build_process(DISCONTINUATION, spec.rate, spec.association)
            processes[DISCONTINUATION] = process
        dropout = scenario.dropout or (DropoutSpec() if self._has_keys("dropout") else None)
        for name, loss in (("censoring", scenario.censoring), ("dropout", dropout)):
            if loss is not None:
                rate = loss.rate if loss.share is None else _INITIAL_LOSS_RATE * (loss.share > 0)
                processes[name] = self._build_process(name, rate, loss.association)
        visits, timing = scenario.visits, None
        if isinstance(visits, VisitSpec):
            has_rate = visits.association or visits.rate or self._has_keys("visits")
            timing = visits.timing or ("random" if has_rate else "scheduled")
            if timing != "scheduled":
                rate = visits.rate or 1 / visits.gap
                processes["visits"] = self._build_process("visits", rate, visits.association)
            elif has_rate:
                raise InputError('visits: scheduled visits have no rate. Set timing = "both".')
            if visits.times is not None and timing == "random":
                raise InputError('visits: random visits have no fixed times. Set timing = "both".')
        elif self._has_keys("visits"):
            raise InputError("visits: a plug-in sets the visits, so they have no hazard keys.")
        order = sort_covariates(self.samplers)
        return Mechanism(
            scenario,
            order,
            trajectories,
            self.causes,
            processes,
            dropout,
            has_schedule=timing != "random",
            recurrent=self.recurrent,
            final_visit=self._resolve_final_visit(),
        )

    def _add_optional_process[T: Options](self, name: str, spec_type: type[T]) -> T | None:
        """Return the options of process `name`, which its keys imply unless it is false."""
        given: T | Literal[False] | None = getattr(self.scenario, name)
        if name in (*self.causes, *self.marker_names):
            if given:
                raise InputError(f"{name}: a cause or a marker has this name. Rename it.")
            return None
        if given is None and self._has_keys(name):
            given = spec_type()
        if given is not None:
            self.process_names += (name,)
        return given or None

    def _validate_discontinuation(self, spec: DiscontinuationSpec) -> None:
        scenario = self.scenario
        with prefix_errors(DISCONTINUATION):
            validate_arm(self.samplers, spec.treatment, spec.control)
            if scenario.strata == spec.treatment:
                raise InputError("a stratum cannot change. Give the arms' hazards under `hazard`.")
            if DISCONTINUED in (*scenario.covariates, *scenario.time_varying, *self.marker_names):
                raise InputError(f"the name '{DISCONTINUED}' is in use. Rename that column.")

    def _resolve_final_visit(self) -> VisitSpec | None:
        scenario, visits = self.scenario, self.scenario.visits
        if not (isinstance(visits, VisitSpec) and visits.final):
            return None
        if visits.times is not None or scenario.recruitment or scenario.censoring.quantiles:
            raise InputError(
                "visits.final: it cannot be combined with visits.times, recruitment or "
                "censoring.quantiles."
            )
        if visits.gap > scenario.follow_up:
            raise InputError("visits.final: visits.gap cannot be longer than follow_up.")
        return visits

    def _extract_frailty_sd(self) -> float | None:
        """Remove `sd.frailty` from `sd_table`. Return it, or None if there is no frailty."""
        if RECURRENT not in self.process_names:
            if FRAILTY in self.sd_table and FRAILTY not in self.scenario.covariates:
                raise InputError(
                    "sd.frailty: only recurrent events have one. Set recurrent = true."
                )
            return None
        sd = _read_sd("sd.frailty", self.sd_table.pop(FRAILTY, _FRAILTY_SD))
        return sd if self.recurrent and self.recurrent.frailty else None

    def _validate_names(self) -> None:
        names, switches = self.marker_names, self.scenario.time_varying
        for name in self.samplers.keys() & names:
            raise InputError(f"response: '{name}' is also a covariate. Rename one.")
        if len(names) > 1:
            for name in set(self.causes).intersection(names):
                raise InputError(f"response: '{name}' is also a cause. Rename one.")
        used = {*self.scenario.covariates, *names}
        for name, switch in switches.items():
            columns = {name, *switch.name_fixed_columns(name)}
            for column in columns & used:
                raise InputError(f"time_varying.{name}: the name '{column}' is in use. Rename one.")
            used |= columns
        self._validate_marker_keys("measurement", self.scenario.measurement)
        for name, measurement in self.scenario.measurement.items():
            link = LINKS[self.families[name]]
            if measurement.has_limits and link != "identity":
                raise InputError(f"measurement.{name}: only a continuous marker has limits.")
            if measurement.exposure and link == "identity":
                raise InputError(f"measurement.{name}: only a discrete marker has an exposure.")
            if measurement.exposure and (column := _name_exposure_column(name)) in used:
                raise InputError(f"measurement.{name}: the name '{column}' is in use. Rename one.")
        if (spec := self.scenario.measurement.get(names[0])) and spec.schedule:
            raise InputError(f"measurement.{names[0]}: set the first marker's times in `visits`.")

    def _validate_marker_keys(self, key: str, names: Iterable[str]) -> None:
        for name in set(names).difference(self.marker_names):
            hint = suggest_choice(name, self.marker_names)
            raise InputError(f"{key}.{name}: this marker is not in `response`. {hint}")

    def _build_markers(self) -> dict[str, TrueMarker]:
        scenario, markers = self.scenario, {}
        fixed = self._group_by_marker("marker", scenario.marker)
        sd = self._group_by_marker("sd", self.sd_table)
        families = self._build_families()
        log_sigma_sd = self._extract_log_sigma_sds(sd, families)
        centre = self._expand_by_marker("centre", scenario.centre)
        for name in self.marker_names:
            markers[name] = marker = TrueMarker(
                self._parse_terms(self._format_key("marker", name), fixed[name]),
                self._parse_terms(key := self._format_key("sd", name), sd[name]),
                families[name],
                centre[name],
                scenario.extra_curve if name == self.marker_names[0] else None,
                log_sigma_sd.get(name),
            )
            if not marker.sd or min(marker.sd.values()) < 0:
                raise InputError(f"{key}: give at least one random effect, and no negative SD.")
        with prefix_errors("sd"):
            count = len(list_random_effects(markers))
            limits.check_limit(limits.MAX_RANDOM_EFFECTS, count, "random effects", "Remove some.")
        return markers

    def _build_families(self) -> dict[str, TrueFamily]:
        scenario, families = self.scenario, {}
        sigma = self._expand_by_marker("sigma", scenario.sigma)
        errors = scenario.errors
        errors = errors if isinstance(errors, Mapping) else {self.marker_names[0]: errors}
        for name, family_name in self.families.items():
            family = TrueFamily(family_name, sigma[name], errors.get(name, ErrorSpec()))
            with prefix_errors(self._format_key("errors", name)):
                family.validate_errors()
            if not family.is_continuous:
                if isinstance(scenario.sigma, Mapping) and name in scenario.sigma:
                    raise InputError(f"sigma.{name}: the family '{family_name}' has no sigma.")
                family = replace(family, sigma=0.0)
            families[name] = family
        return families

    def _extract_log_sigma_sds(
        self, sd: Mapping[str, ValueTable], families: Mapping[str, TrueFamily]
    ) -> dict[str, float]:
        """Remove `log_sigma` from each table of `sd`. Return it for markers with variability."""
        given = {name: x.pop(LOG_SIGMA) for name, x in sd.items() if LOG_SIGMA in x}
        selected = self.scenario.variability
        if selected is None:
            selected = tuple(given)
        elif selected is True:
            selected = tuple(n for n, x in families.items() if x.is_continuous) or tuple(families)
        self._validate_marker_keys("variability", selected or ())
        values = {}
        for name in selected or ():
            if not families[name].is_continuous:
                raise InputError(f"variability: a {families[name].name} marker has no error SD.")
            key = f"{self._format_key('sd', name)}.{LOG_SIGMA}"
            if (value := _read_sd(key, given.get(name, _LOG_SIGMA_SD))) is not None:
                values[name] = value
        return values

    def _is_disabled(self, marker: str, effect: str) -> bool:
        """Return whether an option has removed this effect, and with it every key that uses it."""
        scenario = self.scenario
        if effect == FRAILTY:
            return RECURRENT in self.process_names and self.frailty_sd is None
        is_removed = scenario.variability is not None or any(
            scenario.sd.get(key) is False for key in (LOG_SIGMA, f"{marker}.{LOG_SIGMA}")
        )
        return effect == LOG_SIGMA and is_removed and self.markers[marker].log_sigma_sd is None

    def _format_key(self, table: str, marker: str) -> str:
        return table if marker == self.marker_names[0] else f"{table}.{marker}"

    def _expand_by_marker(self, key: str, value: float | Mapping[str, float]) -> dict[str, float]:
        """Return `value` by marker. Markers differ in units, so they share no value.

        It defaults to 0 for a discrete marker, whose link has no unit.
        """
        names = self.marker_names
        values = dict(value) if isinstance(value, Mapping) else {names[0]: value}
        self._validate_marker_keys(key, values)
        continuous = [name for name in names if LINKS[self.families[name]] == "identity"]
        if not values.keys() >= set(continuous):
            keys = ", ".join(f"{key}.{name}" for name in continuous)
            raise InputError(f"{key}: give a value for each marker: {keys}.")
        return dict.fromkeys(names, 0.0) | values

    def _group_by_marker(self, table: str, *layers: ValueTable) -> dict[str, ValueTable]:
        """Group keys by their prefix, or under the first marker. Later layers override."""
        tables: dict[str, ValueTable] = {name: {} for name in self.marker_names}
        for layer in layers:
            prefixed = []
            for key, value in layer.items():
                marker, dot, rest = key.partition(".")
                if dot and marker in tables:
                    prefixed.append((marker, rest, value))
                else:
                    tables[self.marker_names[0]][key] = value
            # Every marker has the order of terms of the reference design: intercept, time, others.
            prefixed.sort(key=lambda item: (item[1] != "intercept", item[1] != "time"))
            defaults = REFERENCE_TABLES[table] if layer is layers[0] else {}
            for marker, key, value in prefixed:
                if marker == self.marker_names[0] and _is_overridden(layer, defaults, key):
                    raise InputError(
                        f"{table}.{marker}.{key}: {table}.{key} is the same parameter. Give one."
                    )
                tables[marker][key] = value
        return tables

    def _validate_variables(self) -> None:
        """Check the covariates that `entry`, `time_varying` and each `by` refer to."""
        scenario = self.scenario
        variables = {"entry": scenario.entry} | {
            f"time_varying.{name}.{key}": spec
            for name, switch in scenario.time_varying.items()
            for key, spec in switch.variables.items()
        }
        variables |= {
            f"measurement.{n}.exposure": x.exposure for n, x in scenario.measurement.items()
        }
        variables["recurrent.duration"] = self.recurrent and self.recurrent.duration
        variables |= {f"covariates.{name}": sampler for name, sampler in self.samplers.items()}
        for key, spec in variables.items():
            if not isinstance(spec, VariableSpec):
                continue
            for name in spec.dependencies - set(self.samplers):
                hint = suggest_choice(name, self.samplers)
                raise InputError(f"{key}: there is no covariate '{name}'. {hint}")
            if spec.by is None:
                continue
            if not getattr(self.samplers[spec.by], "categories", ()):
                raise InputError(f"{key}.by: '{spec.by}' must be a discrete covariate.")
            if not key.startswith("covariates."):
                raise InputError(f"{key}.by: put `by` in a covariate, and use that in a formula.")
            if scenario.entry is not None and not scenario.conditional_on_entry:
                raise InputError(f"{key}.by: with `entry`, set conditional_on_entry = true.")

    def _validate_scenario(self) -> None:
        scenario = self.scenario
        if scenario.recruitment > scenario.follow_up:
            raise InputError("recruitment: it cannot be longer than the study (follow_up).")
        if len(set(self.causes)) < len(self.causes) or len(scenario.causes) == 1:
            raise InputError("causes: name two or more different causes, or leave this key out.")
        for cause in scenario.events if isinstance(scenario.events, Mapping) else ():
            if cause not in self.causes:
                hint = suggest_choice(cause, self.causes)
                raise InputError(f"events.{cause}: this is not among the causes. {hint}")

    def _parse_terms(self, table: str, values: ValueTable) -> dict[ScenarioTerm, float]:
        """Parse the coefficients of `table`, omitting terms that use a removed covariate."""
        removed = self.scenario.covariates.keys() - self.samplers.keys()
        if self.scenario.discontinuation is False:
            removed |= {DISCONTINUED} - {*self.samplers, *self.scenario.time_varying}
        weights: dict[ScenarioTerm, float] = {}
        for key, value in values.items():
            with prefix_errors(f"{table}.{key}"):
                for name, weight in _expand_spline(key, value):
                    term = parse_term(name)
                    if term.covariates & removed:
                        continue
                    self._validate_term(term)
                    for duplicate in [t for t in weights if set(t.columns) == set(term.columns)]:
                        del weights[duplicate]  # severe:time overrides time:severe
                    if weight is not False:
                        weights[term] = weight
        return weights

    def _validate_term(self, term: ScenarioTerm) -> None:
        switches = [*self.scenario.time_varying, *([DISCONTINUED] if self.discontinuation else [])]
        covariates = [*self.samplers, *switches]
        for name in term.covariates.difference(covariates):
            first, dot, _ = name.partition(".")
            prefixes = [*self.process_names, *self.marker_names]
            choices = prefixes if dot else ["intercept", "time", *covariates]
            category = "marker, cause or process" if dot else "covariate"
            raise InputError(f"there is no {category} '{first}'. {suggest_choice(first, choices)}")
        for column in term.columns:
            sampler = self.samplers.get(column.text)
            if column.label and column.text in switches:
                raise InputError(f"'{column.name}' is not a column. Use {column.text}.")
            if isinstance(sampler, VariableSpec) and column.label not in (sampler.levels or ("",)):
                names = ", ".join(f"{column.text}[{level}]" for level in sampler.levels or ())
                raise InputError(f"'{column.name}' is not a column. Use {names or column.text}.")

    def _build_correlation(self) -> FloatArray:
        effects = list(enumerate(list_random_effects(self.markers)))
        names = {f"{x.marker}.{x.name}": index for index, x in effects}
        short_names = {x.name: index for index, x in effects if x.marker == self.marker_names[0]}
        long_pairs, short_pairs = (
            {f"{a}.{b}": (i, j) for a, i in labels.items() for b, j in labels.items()}
            for labels in (names, short_names)
        )
        pairs = long_pairs if len(self.markers) > 1 else short_pairs
        indices = {
            re.sub(r"\s", "", pair): (i, j)
            for pair, (i, j) in (long_pairs | short_pairs).items()
            if i != j
        }
        correlation = np.eye(len(names))
        given_keys: dict[frozenset[int], str] = {}
        for key, value in self.scenario.corr.items():
            index = indices.get(re.sub(r"\s", "", key))
            if index is None and key != "intercept.time" and not self._has_disabled_effect(key):
                hint = suggest_choice(key, [pair for pair, (i, j) in pairs.items() if i < j])
                raise InputError(f"corr.{key}: this is not a pair of the terms under sd. {hint}")
            if isinstance(value, list):
                raise InputError(f"corr.{key}: give one number.")
            if index is not None:
                if len(self.markers) > 1 and _is_overridden(
                    self.scenario.corr, REFERENCE_TABLES["corr"], key
                ):
                    other = given_keys.setdefault(frozenset(index), key)
                    if other != key:
                        raise InputError(
                            f"corr.{key}: corr.{other} is the same parameter. Give one."
                        )
                correlation[index] = correlation[index[::-1]] = value
        if np.linalg.eigvalsh(correlation)[0] < -1e-9:
            raise InputError("corr: the matrix is not positive semidefinite. Use values nearer 0.")
        return correlation

    def _has_disabled_effect(self, pair: str) -> bool:
        parts = [self.marker_names[0], *pair.split(".")]
        return any(
            effect == LOG_SIGMA
            and self._is_disabled(prefix if prefix in self.markers else parts[0], effect)
            for prefix, effect in pairwise(parts)
        )

    def _has_keys(self, process: str) -> bool:
        tables = self.scenario.baseline, self.scenario.hazard, self.scenario.assoc
        return any(self._split_table(table, process)[1] for table in tables)

    def _split_table(self, table: ValueTable, process: str) -> tuple[ValueTable, ValueTable]:
        """Split `table` into the keys common to all causes and those specific to `process`."""
        common, specific = {}, {}
        for key, value in table.items():
            first, dot, rest = key.partition(".")
            if dot and first == process:
                specific[rest] = value
            elif process in self.causes and not (dot and first in self.process_names):
                common[key] = value
        return common, specific

    def _build_process(self, name: str, rate: float, dependence: ValueTable) -> HazardProcess:
        common, specific = self._split_table(self.scenario.hazard, name)
        covariates = self._parse_terms("hazard", common | specific)
        if ScenarioTerm() in covariates:
            raise InputError("hazard.intercept: set baseline.intercept or baseline.rate instead.")
        common, specific = self._split_table(self.scenario.assoc, name)
        associations: dict[tuple[str, str], dict[ScenarioTerm, float]] = {}
        observed = {}
        for marker, keys in self._group_by_marker("assoc", common, dependence, specific).items():
            if name in ("dropout", "censoring") and (weight := keys.pop("observed", 0.0)):
                if isinstance(weight, list):
                    raise InputError(f"assoc.{name}.observed: give one number.")
                observed[marker] = weight
            associations |= self._parse_associations(marker, keys)
        if name == RECURRENT and ("", FRAILTY) in associations:
            raise InputError("assoc.recurrent.frailty: this is always 1. Set sd.frailty.")
        if name == RECURRENT and self.frailty_sd:
            associations["", FRAILTY] = {ScenarioTerm(): 1.0}
        strata = self.scenario.strata
        extra = self.scenario.extra_hazard if name in self.causes else None
        baselines = self._build_baselines(name, rate)
        return HazardProcess(baselines, strata, covariates, associations, observed, extra)

    def _parse_associations(
        self, marker: str, associations: ValueTable
    ) -> dict[tuple[str, str], dict[ScenarioTerm, float]]:
        prefix = self._format_key("assoc", marker)
        effects = list_random_effects({marker: self.markers[marker]})
        names = [*ASSOCIATIONS, *(effect.structure for effect in effects)]
        if self.frailty_sd is not None and marker == self.marker_names[0]:
            names.append(FRAILTY)
        structures = {name.replace(" ", ""): name for name in names}
        tables: dict[str, ValueTable] = {}
        for key, value in associations.items():
            first, *rest = split_name(key)
            structure = structures.get(first.replace(" ", ""))
            if self._is_disabled(marker, first):
                continue
            if structure is None:
                hint = suggest_choice(first.partition(".")[0], [*names, *self.marker_names[1:]])
                raise InputError(f"{prefix}.{key}: no such association, cause or process. {hint}")
            tables.setdefault(structure, {})[":".join(rest) or "intercept"] = value
        weights = {s: drop_zeros(self._parse_terms(f"{prefix}.{s}", t)) for s, t in tables.items()}
        return {("" if s == FRAILTY else marker, s): terms for s, terms in weights.items() if terms}

    def _build_baselines(self, name: str, rate: float) -> dict[str, TrueBaseline]:
        levels = self._get_strata_levels()
        baselines = {}
        with prefix_errors("baseline" if name == "event" else f"baseline.{name}"):
            tables = self._split_table(self.scenario.baseline, name)
            common, specific = (_group_by_level(table, levels) for table in tables)
            for level in levels:
                layers = [{"rate": rate}, common[""], common[level], specific[""], specific[level]]
                baseline = TrueBaseline.from_layers(layers)
                if name in self.causes and not specifies_rate(specific[""] | specific[level]):
                    intercept = baseline.intercept - math.log(len(self.causes))
                    baseline = replace(baseline, intercept=intercept)
                baselines[level] = baseline
        return baselines if len(set(baselines.values())) > 1 else {"": baseline}

    def _get_strata_levels(self) -> tuple[str, ...]:
        strata = self.scenario.strata
        if strata is None:
            return ("",)
        sampler = self.samplers.get(strata)
        if not (isinstance(sampler, VariableSpec) and sampler.categories):
            raise InputError(f"strata: '{strata}' must be a discrete covariate.")
        return sampler.categories


def _read_sd(key: str, value: Any) -> float | None:
    """Return the SD under `key`, or None if it is false."""
    if isinstance(value, list) or value < 0:
        raise InputError(f"{key}: give one number that is not negative; got {value}.")
    return None if value is False else float(value)


def _is_overridden(table: ValueTable, defaults: ValueTable, key: str) -> bool:
    """Return whether `table` gives `key` a value other than its default, without removing it."""
    return key in table and table[key] is not False and table[key] != defaults.get(key)


def _expand_spline(key: str, value: Any) -> list[tuple[str, Any]]:
    """Expand a list of coefficients to the columns of the spline in `key`."""
    if not isinstance(value, list):
        return [(key, value)]
    parts = split_name(key)
    splines = [index for index, part in enumerate(parts) if _SPLINE_CALL.fullmatch(part)]
    if len(splines) != 1:
        raise InputError("give one number. To try several, put this key under [grid].")
    index = splines[0]
    if len(value) != (count := len(parse_term(f"{parts[index]}[1]").columns[0].factor.names)):
        raise InputError(f"this spline has {count} columns, so give {count} values.")
    return [
        (":".join([*parts[:index], f"{parts[index]}[{column}]", *parts[index + 1 :]]), weight)
        for column, weight in enumerate(value, 1)
    ]


def _group_by_level(table: ValueTable, levels: tuple[str, ...]) -> dict[str, ValueTable]:
    tables: dict[str, ValueTable] = {level: {} for level in ("", *levels)}
    for key, value in table.items():
        name, _, level = key.removesuffix("]").partition("[")
        if level not in tables:
            raise InputError(f"'{level}' is not a level of the `strata` covariate.")
        if value is not False:
            tables[level][name] = value
    return tables
