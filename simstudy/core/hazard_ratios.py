"""Which linear combination of coefficients each hazard ratio is, and how it is described."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from simstudy.core.errors import InputError
from simstudy.core.model import check_marker_names
from simstudy.core.parameters import PRODUCT_SEPARATOR, ParameterKey

type MarkerContrast = float | Mapping[str, float] | None
"""A difference in every marker, or differences by marker. None selects the defaults."""

_LEVEL = re.compile(r"(.+\)|[^\[]+)\[.*\]")
_CALL = re.compile(r"[\w.:]+\(.*\)")
_VARIABLE = re.compile(r"""'[^']*'|"[^"]*"|`([^`]+)`|(?<![\w.])([^\W\d][\w.]*+)(?!\(|\s*=[^=])""")
_BASIS = re.compile(r"(?:\w+::)?(?:ns|bs|poly)\(")
_MARKER_BY_ESTIMATOR = {
    **dict.fromkeys(["joint", "joint_bayes", "stated", "oracle"], "{latent}"),
    **dict.fromkeys(["two_stage", "regression_calibration", "multiple_imputation"], "{latent}"),
    "last_value": "the latest observed {marker}",
    "landmark": "{marker} at the landmark",
    "separate": "the first observed {marker}",
    "cox": "{marker}",
}
_QUANTITY_BY_ASSOCIATION = {
    "lagged": "the earlier {lagged}",
    "slope": "the slope of {latent}",
    "area": "the area under {latent}",
    "observed": "the latest observed {marker}",
    "log_sigma": "the log of the within-patient SD of {marker}",
    "frailty": "the frailty",
}
_LATENT_PREFIX_BY_FAMILY = {
    "binomial": "the log odds of",
    "poisson": "the log mean of",
    "negative_binomial": "the log mean of",
}
_FRAILTY_SD = ParameterKey("sd", effects=("frailty",))
_LOG_SIGMA_CONTRAST = 0.1
"""An SD that is about 10% larger, in any unit of the marker."""
LEVEL_STRUCTURES = ("value", "lagged", "observed")
"""The association structures whose quantity is a value of the marker, minus its centre."""


class TermColumn(NamedTuple):
    """One factor of a product term: an association structure, or a column of a covariate."""

    name: str
    """Such as ``value``, ``age`` or ``site[b]``."""
    expression: str
    """`name` without its level. It distinguishes the associations of different markers."""
    variables: frozenset[str] = frozenset()
    is_association: bool = False
    is_basis: bool = False
    """Whether it is one column of a spline or of an orthogonal polynomial."""
    is_power: bool = False
    marker: str = ""
    """An association's marker, in a model that has several."""

    @property
    def is_time(self) -> bool:
        """Whether it is a function of time alone, whose main effect is in the baseline hazard."""
        return self.variables == {"time"}


def list_term_columns(key: ParameterKey) -> list[TermColumn]:
    """List the factors that a hazard coefficient multiplies, the association structure first."""
    is_association = key.block == "assoc"
    structure = key._replace(modifier="").name
    columns = [TermColumn(key.subject, structure, is_association=True, marker=key.marker)]
    columns *= is_association
    for name in filter(None, PRODUCT_SEPARATOR.split(key.modifier if is_association else key.term)):
        expression = match[1] if (match := _LEVEL.fullmatch(name)) else name
        if not _CALL.fullmatch(expression):
            columns.append(TermColumn(name, expression, frozenset([expression])))
            continue
        variables = frozenset(quoted or bare for quoted, bare in _VARIABLE.findall(expression))
        is_basis, is_power = bool(_BASIS.match(expression)), "*" in expression or "^" in expression
        columns.append(TermColumn(name, expression, variables - {""}, False, is_basis, is_power))
    return columns


@dataclass(frozen=True)
class MarkerScale:
    """One marker's default contrasts and typical values, by association structure."""

    centre: float
    contrasts: Mapping[str, float]
    typical_values: Mapping[str, float] = field(default_factory=dict)
    """For the structures in an interaction. The area is that of the marker minus `centre`."""
    discrete_family: str = ""
    """The family of a binary or count marker, whose contrasts are on the scale of its link."""

    def rescale_contrasts(self, contrast: float | None) -> Self:
        """Scale all contrasts so that the marker's own is `contrast`, unless that is None."""
        if contrast is None:
            return self
        default = self.contrasts["value"]
        return replace(
            self, contrasts={name: x / default * contrast for name, x in self.contrasts.items()}
        )

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read the JSON values of the fields."""
        contrasts = _parse_numbers(saved["contrasts"])
        if min(contrasts["value"], *contrasts.values()) <= 0:
            raise ValueError("a default contrast is not positive")
        typical_values = _parse_numbers(saved["typical_values"])
        family = str(saved.get("discrete_family", ""))
        return cls(float(saved["centre"]), contrasts, typical_values, family)


@dataclass(frozen=True)
class HazardRatioContext:
    """The summaries of a cohort that hazard ratios need. It holds no patient's row."""

    markers: Mapping[str, MarkerScale]
    causes: tuple[str, ...] = ("event",)
    """The causes, or the name of the only event's column."""
    strata: str | None = None
    typical_covariates: Mapping[str, float] = field(default_factory=dict)
    """By continuous column in an interaction. Functions of time are evaluated at its ``time``."""
    time_varying: tuple[str, ...] = ()
    """The time-varying covariates."""

    def get_marker(self, label: str) -> tuple[str, MarkerScale]:
        """Return the name and scale for `ParameterKey.marker`, which a single marker leaves out."""
        name = label or next(iter(self.markers))
        return name, self.markers[name]

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON values."""
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. Damaged input raises KeyError, TypeError or ValueError."""
        markers = {name: MarkerScale.from_dict(x) for name, x in dict(saved["markers"]).items()}
        if not markers:
            raise ValueError("`markers` is empty")
        return cls(
            markers,
            tuple(map(str, saved["causes"])),
            saved["strata"] and str(saved["strata"]),
            _parse_numbers(saved["typical_covariates"]),
            tuple(map(str, saved["time_varying"])),
        )


def _parse_numbers(saved: Mapping[str, Any]) -> dict[str, float]:
    numbers = {name: float(value) for name, value in dict(saved).items()}
    if not all(map(math.isfinite, numbers.values())):
        raise ValueError("a contrast or typical value is not finite")
    return numbers


@dataclass(frozen=True)
class HazardRatioDefinition:
    """A ratio exp(contrast x sum of weight x coefficient), with the text that labels it."""

    weights: Mapping[str, float]
    contrast: float
    quantity: str
    """What the contrast is in, with the values at which interacting terms are held."""
    measure: str
    """Such as ``hazard ratio`` or ``ratio of hazard ratios``."""
    event: str
    adjusted_for: tuple[str, ...] | None
    """None where a user's estimator does not report its covariates."""
    is_association: bool

    @property
    def adjustment(self) -> str | None:
        """``unadjusted`` or ``adjusted for ...``; None if unknown."""
        if self.adjusted_for is None:
            return None
        return f"adjusted for {', '.join(self.adjusted_for)}" if self.adjusted_for else "unadjusted"

    def describe(self) -> str:
        """Format the label of the ratio."""
        prefix = (
            "" if self.adjusted_for is None else "adjusted " if self.adjusted_for else "unadjusted "
        )
        event = "" if self.event == "event" else f" ({self.event})"
        return f"{prefix}{self.measure}{event} for {self.contrast:+g} in {self.quantity}"


def check_contrast(contrast: MarkerContrast) -> None:
    """Raise `InputError` unless each value of `contrast` is None, or finite and not 0."""
    for value in contrast.values() if isinstance(contrast, Mapping) else [contrast]:
        if value is not None and not (math.isfinite(value) and value):
            raise InputError(f"`contrast` must be a finite number other than 0; got {value}.")


def round_to_contrast(standard_deviation: float) -> float:
    """Return a power of ten near an SD: 10 for percent predicted, and 1 for litres."""
    if not 0 < standard_deviation < math.inf:
        return 1.0
    return 10.0 ** round(math.log10(standard_deviation) - 0.2)


def round_to_scale(value: float, standard_deviation: float) -> float:
    """Round to a tenth of the default contrast, so that the printed value is the one used."""
    digits = 1 - round(math.log10(round_to_contrast(standard_deviation)))
    return float(f"{round(float(value), digits) + 0.0:g}")


def define_hazard_ratios(
    estimates: Mapping[ParameterKey, float],
    estimator: str,
    context: HazardRatioContext | None,
    marker_contrast: MarkerContrast = None,
) -> dict[str, HazardRatioDefinition]:
    """Define the hazard ratios of a fit: the associations', then the covariates'.

    Parameters
    ----------
    estimates
        The estimates, by parameter.
    estimator
        The estimator's name, which determines whether the marker is latent or observed.
    context
        Without it, contrasts derive from the fitted SDs.
    marker_contrast
        The contrast in each marker. Those of other association structures scale with it.

    Returns
    -------
    dict
        Definitions by parameter name. The marker's ratio within a group of an interaction has a
        key such as ``assoc.value + assoc.value:severe``. A coefficient that is no log hazard
        ratio, such as a spline's, has no entry.
    """
    check_contrast(marker_contrast)
    if context is None:
        labels = dict.fromkeys(key.marker for key in estimates if key.marker) or [""]
        context = HazardRatioContext(
            {x or "marker": MarkerScale(0.0, _infer_contrasts(estimates, x)) for x in labels}
        )
    contrasts = (
        marker_contrast
        if isinstance(marker_contrast, Mapping)
        else dict.fromkeys(context.markers, marker_contrast)
    )
    check_marker_names("contrast", contrasts, context.markers)
    scales = {name: x.rescale_contrasts(contrasts.get(name)) for name, x in context.markers.items()}
    context = replace(context, markers=scales)
    keys = [key for key in estimates if key.is_hazard_coefficient]
    definitions: dict[str, HazardRatioDefinition] = {}
    for process in dict.fromkeys(key.process for key in keys):
        terms = {key.name: list_term_columns(key) for key in keys if key.process == process}
        has_frailty = process == "recurrent" and _FRAILTY_SD in estimates
        predictor = _LinearPredictor(process, terms, context, estimator, has_frailty)
        definitions.update(predictor.define_ratios())
    return dict(sorted(definitions.items(), key=lambda item: not item[1].is_association))


def derive_ratio_context(
    estimates: Mapping[ParameterKey, float],
    centres: Mapping[str, float],
    strata: str | None,
    time_varying: Iterable[str] = (),
) -> HazardRatioContext:
    """Build the context of a joint model without data. A marker's typical value is its intercept.

    Parameters
    ----------
    estimates
        The model's values, by parameter.
    centres
        The centre of every marker, by name.
    strata, time_varying
        The column that stratifies the baseline hazard, and the time-varying covariates.

    Returns
    -------
    HazardRatioContext
    """
    scales = {}
    for name, centre in centres.items():
        label = name if len(centres) > 1 else ""
        contrasts, typical_values = _infer_contrasts(estimates, label), {}
        intercept = estimates.get(ParameterKey("marker", "intercept", marker=label))
        if intercept is not None:
            intercept = round_to_scale(intercept, contrasts["value"])
            typical_values = dict.fromkeys(LEVEL_STRUCTURES, intercept)
        scales[name] = MarkerScale(centre, contrasts, typical_values)
    return HazardRatioContext(scales, strata=strata, time_varying=tuple(sorted(time_varying)))


def _infer_contrasts(estimates: Mapping[ParameterKey, float], label: str) -> dict[str, float]:
    """Derive one marker's contrasts from the parameters of a model that has no data."""
    values = {
        key._replace(marker="").name: x for key, x in estimates.items() if key.marker == label
    }
    marker_sd = math.hypot(values.get("sd.intercept", 0), values.get("sigma", 0)) or 10.0
    slope_sd = values.get("sd.time") or abs(values.get("marker.time", 0)) or marker_sd / 10
    # The time in which slopes change the marker by one SD stands in for the follow-up.
    sds = dict.fromkeys(LEVEL_STRUCTURES, marker_sd)
    sds |= {"slope": slope_sd, "area": marker_sd * marker_sd / slope_sd}
    sds |= get_shared_sds(estimates, label)
    return {name: round_to_contrast(sd) for name, sd in sds.items()}


def get_shared_sds(estimates: Mapping[ParameterKey, float], label: str) -> dict[str, float]:
    """Return the SD of each effect of the marker `label` that has a shared association."""
    keys = [key for key in estimates if key.marker == label]
    sds = {key.effects: estimates[key] for key in keys if key.block == "sd"}
    return {k.subject: sds[k.effects] for k in keys if k.block == "assoc" and k.effects in sds}


@dataclass(frozen=True)
class _LinearPredictor:
    """The terms of one process's log hazard."""

    process: str
    terms: Mapping[str, Sequence[TermColumn]]
    context: HazardRatioContext
    estimator: str
    has_frailty_offset: bool
    """Whether the log hazard also has the frailty, with a coefficient of 1 and so no term."""

    def define_ratios(self) -> Iterator[tuple[str, HazardRatioDefinition]]:
        parameter_by_columns = {frozenset(term): name for name, term in self.terms.items()}
        for name, term in self.terms.items():
            if all(column.is_time for column in term):  # part of the baseline hazard
                continue
            is_group_association = term[0].is_association and self._are_indicators(term[1:])
            if not (is_group_association or all(map(self._can_vary_alone, term))):
                continue
            # Without the lower-order term, an indicator selects a group instead of contrasting two.
            groups = [
                column
                for column in term
                if self._are_indicators([column])
                and frozenset(term) - {column} not in parameter_by_columns
                and not all(other.is_time for other in term if other != column)
            ]
            varied = [column for column in term if column not in groups]
            if all(column.is_time for column in varied):
                varied, groups = list(term), []
            varied.sort(key=lambda column: column.is_time)
            yield name, self._define_ratio(varied, groups)
            main = parameter_by_columns.get(frozenset(term[:1]))
            is_two_way = term[0].is_association and len(varied) == 2
            if is_two_way and main and self._are_indicators(varied[1:]):
                yield f"{main} + {name}", self._define_ratio(varied[:1], term[1:])

    def _are_indicators(self, columns: Iterable[TermColumn]) -> bool:
        return not any(
            column.is_association
            or column.is_basis
            or column.name in self.context.typical_covariates
            for column in columns
        )

    def _can_vary_alone(self, column: TermColumn) -> bool:
        """Whether the column's variable enters no spline, polynomial or recoded interaction."""
        # A column such as `I(time > start)` varies through `start`, at a fixed time.
        variables = column.variables if column.is_time else column.variables - {"time"}
        return not column.is_basis and not any(
            other.is_basis or other.is_power or column.is_power or len(term) > 1
            for term in self.terms.values()
            for other in term
            if other.expression != column.expression and other.variables & variables
        )

    def _define_ratio(
        self, varied: Sequence[TermColumn], groups: Sequence[TermColumn]
    ) -> HazardRatioDefinition:
        """Define the mixed difference in the `varied` columns, where those in `groups` are 1."""
        weights, conditions = {}, {}
        for name, term in self.terms.items():
            changes = {column: self._get_change(column, varied) for column in term}
            if sum(map(abs, changes.values())) < len(varied):
                continue
            weight = 1.0
            for column, change in changes.items():
                if change:
                    weight *= change
                else:
                    value, conditions[column] = self._get_held_value(column, column in groups)
                    weight *= value
            if weight:
                weights[name] = weight

        first, *others = varied
        quantity = self._describe_column(first)
        quantity += "".join(f", per +1 in {self._describe_column(column)}" for column in others)
        selected = {column.expression for column in groups}  # their other levels are implied
        texts = [
            text
            for column, text in conditions.items()
            if column in groups or column.expression not in selected
        ]
        if texts:
            quantity += f", where {' and '.join(dict.fromkeys(texts))}"
        _, scale = self.context.get_marker(first.marker)
        contrasts = {**scale.contrasts, "log_sigma": _LOG_SIGMA_CONTRAST}
        contrast = contrasts.get(first.name, 1.0) if first.is_association else 1.0
        measure = "rate ratio" if self.process in ("visits", "recurrent") else "hazard ratio"
        return HazardRatioDefinition(
            weights,
            contrast,
            quantity,
            f"ratio of {measure}s" if others else measure,
            self._describe_event(),
            self._list_adjustments(varied),
            first.is_association,
        )

    def _get_change(self, column: TermColumn, varied: Sequence[TermColumn]) -> int:
        """Return 1 for a varied column, -1 for the indicator of its reference level, else 0."""
        if column in varied:
            return 1
        main_effects = {term[0] for term in self.terms.values() if len(term) == 1}
        is_level = any(
            other in main_effects
            and (other.expression, other.variables) == (column.expression, column.variables)
            for other in varied
        )
        return -int(is_level and column not in main_effects)

    def _get_held_value(self, column: TermColumn, is_group: bool) -> tuple[float, str]:
        """Return the value at which an interacting column is held, and its description."""
        covariates, quantity = self.context.typical_covariates, self._describe_column(column)
        if not column.is_association:
            value = covariates.get(column.name, float(is_group))
            if column.is_time and column.name in covariates:
                return value, f"time is {covariates['time']:g}"
            return value, f"{quantity} is {value:g}"
        _, scale = self.context.get_marker(column.marker)
        is_centred = column.name in LEVEL_STRUCTURES
        if column.name not in scale.typical_values:
            return 0.0, f"{quantity} is {'at `centre`' if is_centred else 0}"
        value = scale.typical_values[column.name]
        if column.name == "area" and scale.centre:
            quantity += f" minus {scale.centre:g}"
        return value - scale.centre * is_centred, f"{quantity} is {value:g}"

    def _describe_column(self, column: TermColumn) -> str:
        if not column.is_association:
            is_fixed = column.variables.isdisjoint(self.context.time_varying)
            return column.name if is_fixed else f"current {column.name}"
        marker, scale = self.context.get_marker(column.marker)
        latent = f"{_LATENT_PREFIX_BY_FAMILY.get(scale.discrete_family, 'latent')} {marker}"
        current = _MARKER_BY_ESTIMATOR.get(self.estimator, "{marker}")
        if template := {"value": current, **_QUANTITY_BY_ASSOCIATION}.get(column.name):
            return template.format(marker=marker, latent=latent, lagged=latent.removeprefix("the "))
        effect = column.name.replace("shared_", "the random effect of ", 1)
        return f"{effect} on {marker}" if column.marker else effect

    def _describe_event(self) -> str:
        causes = self.context.causes
        if self.process or len(causes) == 1:
            return self.process or causes[0]
        return f"{' or '.join(causes)}, pooled" if self._is_built_in else "event"

    def _list_adjustments(self, varied: Sequence[TermColumn]) -> tuple[str, ...] | None:
        excluded = {column.expression for column in varied}
        names = [
            self._describe_column(
                column if column.is_association else column._replace(name=column.expression)
            )
            for term in self.terms.values()
            for column in term
            if column.expression not in excluded and not column.is_time
        ]
        if self.has_frailty_offset:
            names.append(_QUANTITY_BY_ASSOCIATION["frailty"])
        if self.context.strata and self.process not in ("recurrent", "dropout", "visits"):
            names.append(f"strata of {self.context.strata}")
        return tuple(dict.fromkeys(names)) if names or self._is_built_in else None

    @property
    def _is_built_in(self) -> bool:
        return self.estimator in _MARKER_BY_ESTIMATOR
