"""The options of a cystic fibrosis scenario. An omitted key has its reference value."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from simstudy.core import limits
from simstudy.core.errors import InputError
from simstudy.core.model import check_marker_names
from simstudy.core.options import Options
from simstudy.simulation.distributions import (
    ConstantOrVariable,
    ErrorSpec,
    RandomEffectsSpec,
    VariableSpec,
)
from simstudy.simulation.families import FamilyName
from simstudy.simulation.switches import SwitchSpec

_DEPENDENCES = {
    "observed": ("observed", -0.05),
    "latent": ("value", -0.05),
    "slope": ("slope", -0.3),
}
"""The association structure and default strength of each value of `depends_on`."""


type ValueTable = dict[str, Any]
"""Numbers, or lists of them, under dotted names. False removes a name."""

RECURRENT = "recurrent"
DISCONTINUATION = "discontinuation"
FRAILTY = "frailty"
LOG_SIGMA = "log_sigma"

_DEFAULT_SERIAL_PROPORTION = 0.5
_MAX_KEY_COUNT = 1000
_MAX_LIST_LENGTH = 100

REFERENCE_TABLES: dict[str, ValueTable] = {
    "marker": {
        "intercept": 82.0,
        "time": -3.2,
        "age_c": -0.6,
        "severe": -8.0,
        "time:severe": -1.1,
    },
    "sd": {"intercept": 15.0, "time": 2.0},
    "corr": {"intercept.time": 0.2},
    "hazard": {"age_c": 0.035, "severe": 0.55},
    "assoc": {"value": -0.045},
}
_COVARIATES: dict[str, ValueTable] = {
    "age_c": {"distribution": "uniform", "low": -9.0, "high": 15.0},
    "severe": {"distribution": "bernoulli", "p": 0.35},
}
_EXAMPLES = {
    "entry": 'entry = { distribution = "uniform", low = 6, high = 30 }',
    "random_effects": 'random_effects.distribution = "t"',
    "errors": 'errors.distribution = "t"',
    "visits": "visits.gap = 0.5",
    "recurrent": 'recurrent = true, or recurrent.time_scale = "gap"',
    "missed": "missed.probability = 0.2",
    "dropout": "dropout.share = 0.2 (of patients), or dropout.rate = 0.2 (a year)",
    "discontinuation": "discontinuation.rate = 0.1",
    "censoring": "censoring.share = 0.2 (of patients), or censoring.rate = 0.2 (a year)",
}
_KEY_SUGGESTIONS = {
    "n": "patients",
    "sample_size": "patients",
    "alpha": "assoc.value",
    "beta": "marker.TERM, such as marker.time",
    "markers": 'response, such as response = ["fev1", "bmi"]',
    "gamma": "hazard.TERM, such as hazard.severe",
}
RESERVED_NAMES = (
    *("id", "time", "event", "cause", "entry", "dropout", "dropout_time", "intercept"),
    *("censored", "censoring", "visits"),
)


def _validate_name(name: str) -> str:
    if not name.isidentifier() or name.lower() in RESERVED_NAMES:
        raise InputError(f"'{name}' cannot be a name. Use an identifier not in {RESERVED_NAMES}.")
    return name


ColumnName = Annotated[str, pydantic.AfterValidator(_validate_name)]


class DependenceSpec(Options):
    """How an observation process depends on the marker."""

    depends_on: Literal["nothing", "observed", "latent", "slope"] | None = None
    """Defaults to "latent" if `strength` is set, and otherwise to "nothing"."""
    strength: float | None = None
    """The log hazard ratio or log odds ratio per unit of the marker or its slope."""

    @property
    def association(self) -> dict[str, float]:
        dependence = self.depends_on or ("nothing" if self.strength is None else "latent")
        if dependence == "nothing":
            return {}
        structure, default = _DEPENDENCES[dependence]
        return {structure: default if self.strength is None else self.strength}


class ScheduleSpec(Options):
    """Scheduled times, the first of which is at entry."""

    gap: float = Field(0.25, gt=0)
    """The time between scheduled visits."""
    jitter: float = Field(0.25, ge=0, le=0.5)
    """The maximum deviation of a scheduled visit, as a proportion of `gap`."""
    times: tuple[float, ...] | None = None
    """Exact times since entry, instead of `gap` and `jitter`."""

    @model_validator(mode="after")
    def _validate_times(self) -> Self:
        if self.times is not None and min(self.times, default=0) < 0:
            raise InputError("times are relative to entry and cannot be negative.")
        return self


class MeasurementSpec(Options):
    """When one marker is measured, and how it is recorded."""

    schedule: ScheduleSpec | None = None
    """The marker's own times, instead of the common visits."""
    missing: float = Field(0.0, ge=0, lt=1)
    """The probability that each measurement is missing, completely at random."""
    absent: float = Field(0.0, ge=0, lt=1)
    """The probability that a patient has no measurement of this marker."""
    lower_limit: float | None = None
    """The lower detection limit. A value below it is recorded as left-censored at the limit."""
    upper_limit: float | None = None
    """The upper detection limit. A value above it is recorded as right-censored at the limit."""
    exposure: ConstantOrVariable | None = None
    """Multiplies the mean of a count, or the odds of a 1. It is drawn for each visit."""

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        lower, upper = self.limits
        if lower >= upper:
            raise InputError(f"lower_limit must be below upper_limit; got {lower:g} and {upper:g}.")
        return self

    @property
    def limits(self) -> tuple[float, float]:
        return (
            -math.inf if self.lower_limit is None else self.lower_limit,
            math.inf if self.upper_limit is None else self.upper_limit,
        )

    @property
    def has_limits(self) -> bool:
        return self.lower_limit is not None or self.upper_limit is not None


class VisitSpec(DependenceSpec, ScheduleSpec):
    """Visit times: one at entry, then scheduled visits, a Poisson process, or both."""

    timing: Literal["scheduled", "random", "both"] | None = None
    """Defaults to "random" if visits have a rate or a dependence, and otherwise to "scheduled"."""
    rate: float | None = Field(None, gt=0)
    """The rate of random visits where the marker equals `centre`. Defaults to 1 / gap."""
    most: int | None = Field(None, ge=1)
    """The maximum number of visits of a patient, including the first."""
    final: bool = False
    """Whether a visit is due at `follow_up`, with jitter, and ends that patient's follow-up."""

    @model_validator(mode="after")
    def _validate_visits(self) -> Self:
        if self.depends_on == "observed":
            raise InputError("visits can depend on 'latent' or 'slope', but not on 'observed'.")
        return self


class MissedVisitSpec(DependenceSpec):
    """A logistic model for missing any visit after the first."""

    probability: float = Field(0.2, ge=0, lt=1)
    """The probability where the marker equals `centre`."""


class LossSpec(DependenceSpec):
    """The hazard of a process that ends observation."""

    rate: float = Field(0.1, ge=0)
    """The hazard where the marker equals `centre`."""
    share: float | None = Field(None, ge=0, lt=1)
    """The target proportion of patients, to which the rate is calibrated."""


class CensoringSpec(LossSpec):
    """Loss to follow-up, which the data do not distinguish from administrative censoring."""

    rate: float = Field(0.04, ge=0)
    quantiles: tuple[PositiveFloat, ...] | None = Field(None, min_length=2)
    """Equally spaced quantiles of a censoring time since entry, in addition to `rate`."""


class DropoutSpec(LossSpec):
    """Dropout, whose time is recorded in the cohort."""

    ends: Literal["follow_up", "spirometry"] = "follow_up"
    """What dropout ends. With "spirometry", events are still recorded."""


class DiscontinuationSpec(DependenceSpec):
    """Discontinuation of the assigned treatment, in either arm. Follow-up continues."""

    rate: float = Field(0.1, ge=0)
    """The hazard where the marker equals `centre`."""
    treatment: str = "treated"
    """The covariate that holds each patient's arm."""
    control: float | str = 0.0
    """The level of `treatment` whose terms apply after discontinuation."""
    effect: Literal["lost", "kept"] = "lost"
    """Whether a marker keeps the difference from the control arm that it has accrued."""

    @model_validator(mode="after")
    def _validate_dependence(self) -> Self:
        if self.depends_on == "observed":
            raise InputError("it can depend on 'latent' or 'slope', but not on 'observed'.")
        return self


class RecurrentSpec(Options):
    """Recurrent events, such as exacerbations."""

    rate: float = Field(1.0, ge=0)
    """The hazard where the marker equals `centre` and the frailty is 0."""
    time_scale: Literal["calendar", "gap"] = "calendar"
    """The baseline's time. Gap time starts at entry, and again at the end of each episode."""
    frailty: bool = True
    """Whether the log hazard has a normal frailty, whose SD is `sd.frailty`."""
    duration: ConstantOrVariable | None = None
    """The length of each episode, during which the patient is not at risk."""


_SPEC_TYPES: dict[str, type[Options]] = {
    "entry": VariableSpec,
    "random_effects": RandomEffectsSpec,
    "visits": VisitSpec,
}


class AnalysisSpec(Options):
    """Default formulas for the estimators, overriding those of the true model."""

    marker: str | tuple[str, ...] | None = None
    """The marker's formula, or a list for several markers."""
    hazard: str | None = None
    """The covariates of the terminal event."""
    random: str | dict[str, str] | None = None
    """The terms with random effects, for every marker or by marker."""


def _create_table_field(key: str) -> Any:
    return Field(default_factory=lambda: dict(REFERENCE_TABLES.get(key, {})))


class ScenarioSpec(Options):
    """The options of `CysticFibrosis`. Fields typed `Any` also accept a plug-in function."""

    patients: int = Field(500, ge=1, le=limits.MAX_PATIENTS)
    """The number of patients in a cohort."""
    follow_up: float = Field(5.0, gt=0)
    """The longest time from entry to the end of the study."""
    recruitment: float = Field(0.0, ge=0)
    """The period over which patients join uniformly. The study ends for all at once."""
    entry: Any = None
    """The distribution of delayed entry times, or a plug-in."""
    conditional_on_entry: bool = False
    """Whether `entry` and `covariates` describe those who enter, not everyone at time 0."""
    covariates: ValueTable = Field(
        default_factory=lambda: {name: VariableSpec(**keys) for name, keys in _COVARIATES.items()}
    )
    """The distribution of each fixed covariate, or a plug-in. False removes a covariate."""
    time_varying: dict[ColumnName, SwitchSpec] = Field(default_factory=dict)
    """The exogenous 0/1 covariates that change over time, by name."""

    response: ColumnName | tuple[ColumnName, ...] = "fev1"
    """The markers. A key that names no marker applies to the first."""
    family: FamilyName | dict[str, FamilyName] = "gaussian"
    """The distribution of a measurement, for every marker or by marker."""
    variability: bool | tuple[str, ...] | None = None
    """The markers with a random log error SD. By default, those with a key `sd.log_sigma`."""
    serial: Literal["exponential"] | dict[str, Literal["exponential"]] | None = None
    """The markers whose `errors.serial` defaults to a positive value."""
    marker: ValueTable = _create_table_field("marker")
    """The fixed effects of the latent marker, by term."""
    sd: ValueTable = _create_table_field("sd")
    """The SDs of the random effects, by term."""
    corr: ValueTable = _create_table_field("corr")
    """The correlations of the random effects, by pair of terms; 0 for an omitted pair."""
    sigma: NonNegativeFloat | dict[str, NonNegativeFloat] = 6.0
    """The SD of measurement error, or its scale for a Student-t marker."""
    random_effects: Any = Field(default_factory=RandomEffectsSpec)
    """The distribution of the random effects, or a plug-in."""
    errors: Any = Field(default_factory=ErrorSpec, validate_default=True)
    """The distribution of the errors or a plug-in, for the first marker or by marker."""
    extra_curve: Any = None
    """A plug-in whose value is added to the first latent marker."""

    causes: tuple[ColumnName, ...] = Field((), max_length=10)
    """The names of competing causes."""
    events: Any = None
    """The target proportion of patients with an event, in total or by cause, to which the baseline
    rate is calibrated."""
    baseline: ValueTable = _create_table_field("baseline")
    """The parameters of the baseline hazard, whose names select its form."""
    strata: str | None = None
    """A discrete covariate whose levels can have their own `baseline` keys."""
    hazard: ValueTable = _create_table_field("hazard")
    """The log hazard ratios of the covariates, by term."""
    assoc: ValueTable = _create_table_field("assoc")
    """The log hazard ratios of the association structures."""
    centre: float | dict[str, float] = 70.0
    """The marker value at which the baseline hazard applies."""
    lag: float = Field(1.0, ge=0)
    """The delay of the `lagged` association."""
    extra_hazard: Any = None
    """A plug-in whose value is added to each cause's log hazard."""
    recurrent: RecurrentSpec | Literal[False] | None = None
    """By default, there are recurrent events if `baseline`, `hazard` or `assoc` has their keys."""

    visits: Any = Field(default_factory=VisitSpec)
    """The visit times, or a plug-in."""
    measurement: dict[str, MeasurementSpec] = Field(default_factory=dict)
    """The schedule, missingness, detection limits and exposure of each marker."""
    missed: MissedVisitSpec | None = None
    """The probability of missing a visit; by default, no visit is missed."""
    dropout: DropoutSpec | None = None
    """The hazard of dropout; by default, there is none."""
    discontinuation: DiscontinuationSpec | Literal[False] | None = None
    """The hazard of discontinuing treatment; by default, there is none."""
    censoring: CensoringSpec = Field(default_factory=CensoringSpec)
    """The hazard of loss to follow-up."""

    analysis: AnalysisSpec = Field(default_factory=AnalysisSpec)
    """The estimators' default formulas, where they differ from the true model's."""
    truths: ValueTable = _create_table_field("truths")
    """True values by parameter name, which override the derived ones. False means no truth."""

    @model_validator(mode="before")
    @classmethod
    def _reject_foreign_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, Mapping) else ():
            if replacement := _KEY_SUGGESTIONS.get(str(key).lower()):
                raise InputError(f"'{key}' is not a scenario key. Use {replacement}.")
        return value

    @field_validator(*REFERENCE_TABLES, "baseline", "truths", mode="before")
    @classmethod
    def _merge_with_reference(cls, value: Any, info: ValidationInfo) -> ValueTable:
        table = dict(_flatten_table(value))
        limits.check_limit(_MAX_KEY_COUNT, len(table), "keys", "Use fewer terms.")
        return REFERENCE_TABLES.get(info.field_name or "", {}) | dict(sorted(table.items()))

    @field_validator("covariates", mode="before")
    @classmethod
    def _parse_covariates(cls, value: Any) -> ValueTable:
        if not isinstance(value, Mapping):
            raise InputError('give a table, as in covariates.male.distribution = "bernoulli".')
        limits.check_limit(limits.MAX_DESIGN_COLUMNS, len(value), "covariates", "Use fewer.")
        samplers = {}
        for name in dict.fromkeys([*_COVARIATES, *sorted(value)]):
            sampler = value.get(_validate_name(name), {})
            if isinstance(sampler, Mapping):
                defaults = _COVARIATES.get(name, {})
                distribution = sampler.get("distribution", defaults.get("distribution"))
                inherits = distribution == defaults.get("distribution")
                sampler = VariableSpec.parse({**defaults, **sampler} if inherits else sampler, name)
            elif not (sampler is False or callable(sampler)):
                raise InputError(f"{name}: give a table with its distribution, or false.")
            samplers[name] = sampler
        return samplers

    @field_validator("response", "family", "variability", "serial", "sigma", "centre", mode="wrap")
    @classmethod
    def _validate_union(cls, value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        """Report one error, instead of one for each member of the field's union type."""
        try:
            return handler(value)
        except pydantic.ValidationError as error:
            defect = error.errors()[-1 if isinstance(value, Mapping | list | tuple) else 0]
            message = defect.get("ctx", {}).get("error") or f"{defect['msg']}, not {value!r}."
            raise InputError(str(message)) from None

    @field_validator("time_varying", "measurement", mode="before")
    @classmethod
    def _sort_tables(cls, value: Any) -> Any:
        """Drop entries that are false. Sorting makes cohorts independent of the order of keys."""
        if not isinstance(value, Mapping):
            return value
        return {name: value[name] for name in sorted(value) if value[name] is not False}

    @field_validator(*_SPEC_TYPES, mode="before")
    @classmethod
    def _parse_spec_or_plugin(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        spec_type = _SPEC_TYPES[name]
        if isinstance(value, Mapping):
            return spec_type.parse(value)
        if isinstance(value, spec_type) or callable(value):
            return value
        if spec_type is VariableSpec and (value is None or value is False):
            return None
        raise InputError(f"give a table, not {value!r}. For example: {_EXAMPLES[name]}.")

    @field_validator("errors", mode="before")
    @classmethod
    def _parse_errors(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, ErrorSpec):
            value = value.model_dump(exclude_unset=True)
        if not (isinstance(value, Mapping) or callable(value)):
            raise InputError(f"give a table, not {value!r}. For example: {_EXAMPLES['errors']}.")
        if not {"response", "family", "serial"} <= info.data.keys():
            return value  # their own errors are reported
        families = expand_families(info.data["response"], info.data["family"])
        return _parse_error_tables(value, families, info.data["serial"])

    @field_validator(RECURRENT, DISCONTINUATION, mode="before")
    @classmethod
    def _parse_optional_process(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        spec_type = RecurrentSpec if name == RECURRENT else DiscontinuationSpec
        if value is True or isinstance(value, Mapping):
            return spec_type.parse({} if value is True else value)
        if not (value is None or value is False or isinstance(value, spec_type)):
            raise InputError(f"give a table, not {value!r}. For example: {_EXAMPLES[name]}.")
        return value

    @field_validator("missed", "dropout", "censoring", mode="before")
    @classmethod
    def _expand_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        if isinstance(value, bool):
            return {} if value else {"rate": 0} if name == "censoring" else None
        if not isinstance(value, Mapping | Options | None):
            raise InputError(f"give a table, not {value!r}. For example: {_EXAMPLES[name]}.")
        return value

    @field_validator("extra_curve", "extra_hazard")
    @classmethod
    def _validate_plugin(cls, value: Any) -> Any:
        if not (value is None or callable(value)):
            raise InputError('name a function, as in {use = "parts.py:name"}.')
        return value

    @field_validator("events")
    @classmethod
    def _validate_proportions(cls, value: Any) -> Any:
        if value is None or value is False:
            return None
        proportions = list(value.values()) if isinstance(value, Mapping) else [value]
        if not (all(_is_number(p) and p > 0 for p in proportions) and sum(proportions) < 1):
            raise InputError(f"give a proportion such as 0.3, or a table by cause; not {value!r}.")
        return dict(sorted(value.items())) if isinstance(value, Mapping) else value


def expand_families(
    response: str | tuple[str, ...], family: FamilyName | Mapping[str, FamilyName]
) -> dict[str, FamilyName]:
    """Return the family of each marker."""
    names = (response,) if isinstance(response, str) else response
    if not names or len(set(names)) < len(names):
        raise InputError(f"response: name one or more different markers; got {list(names)}.")
    if isinstance(family, str):
        return dict.fromkeys(names, family)
    check_marker_names("family", family, names)
    return {name: family.get(name, "gaussian") for name in names}


def _parse_error_tables(value: Any, families: Mapping[str, FamilyName], serial: Any) -> Any:
    """Return the errors of the first marker, or a table by marker if another has keys."""
    first_marker = next(iter(families))
    tables: dict[str, Any] = {first_marker: value}
    if isinstance(value, Mapping):
        tables = {n: value[n] for n in families if not isinstance(value.get(n, 0), str | Real)}
        unprefixed = {key: item for key, item in value.items() if key not in tables}
        prefixed = tables.setdefault(first_marker, {})
        if unprefixed and (not isinstance(prefixed, Mapping) or unprefixed.keys() & prefixed):
            raise InputError(f"errors and errors.{first_marker} set the same keys. Give one.")
        if unprefixed:
            tables[first_marker] = {**unprefixed, **prefixed}
    if isinstance(serial, str):
        serial = [name for name, family in families.items() if family == "gaussian"] or families
    check_marker_names("serial", serial or (), families)
    for name in serial or ():
        if callable(table := tables.get(name, {})):
            raise InputError("a plug-in draws the errors, so `serial` has no effect. Remove it.")
        tables[name] = {"serial": _DEFAULT_SERIAL_PROPORTION, **dict(table)}
        if not tables[name]["serial"]:
            raise InputError(f"`serial` selects {name}, whose errors.serial is 0. Set it above 0.")
    specs = {
        name: table if callable(table) else ErrorSpec.parse(table, name * (name != first_marker))
        for name, table in tables.items()
    }
    return specs if len(specs) > 1 else specs[first_marker]


def _flatten_table(table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(table, Mapping):
        raise InputError(f"give a table of names and numbers, not {table!r}.")
    for name, value in table.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{key}.")
        elif value is False:
            yield key, value
        elif _is_number(value):
            yield key, float(value)
        elif isinstance(value, list | tuple) and all(map(_is_number, value)):
            limits.check_limit(_MAX_LIST_LENGTH, len(value), f"values in {key}", "Use fewer.")
            yield key, [float(item) for item in value]
        else:
            raise InputError(f"{key}: give a number, or false to remove it; not {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
