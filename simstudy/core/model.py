"""The formulas of an analysis."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from simstudy.core.errors import InputError, suggest_choice


class _DefaultCentre(float):
    """The 0 that applies when no centre is given."""


class _DefaultFamily(str):
    """The "gaussian" that applies when no family is given."""


_DEFAULT_CENTRE = _DefaultCentre()
_DEFAULT_FAMILY = _DefaultFamily("gaussian")
_MARKER_DEFAULTS = frozendict(random="time", centre=_DEFAULT_CENTRE, family=_DEFAULT_FAMILY)

FAMILY_NAMES = ("gaussian", "binomial", "poisson", "negative_binomial", "student_t")


class MarkerFormula(NamedTuple):
    """The part of a `Model` that concerns one marker."""

    formula: str
    random: str
    centre: float
    family: str = _DEFAULT_FAMILY

    @property
    def has_centre(self) -> bool:
        """Whether `centre` was given. A model that depends on it accepts no default."""
        return not isinstance(self.centre, _DefaultCentre)

    @property
    def has_family(self) -> bool:
        """Whether `family` was given. A 0/1 marker accepts no default."""
        return not isinstance(self.family, _DefaultFamily)


@dataclass(frozen=True)
class Model:
    """The formulas of the longitudinal and survival submodels.

    Parameters
    ----------
    marker
        The longitudinal submodel's formula, such as ``fev1 ~ time*severe + age_c``, or a
        sequence with one formula for each of several markers.
    hazard
        The covariates of the survival submodel, as a right-hand side.
    random
        The random effects, as a right-hand side. It has an intercept unless it starts with ``0 +``.
    centre
        The marker value at which the baseline hazard applies.
    family
        The distribution of a measurement: "gaussian", "student_t", "binomial" (0/1, with a logit
        link), or "poisson" or "negative_binomial" (counts, with a log link).

    `random`, `centre` and `family` apply to every marker, or are mappings from markers' names.
    """

    marker: str | tuple[str, ...]
    hazard: str = ""
    random: str | Mapping[str, str] = "time"
    centre: float | Mapping[str, float] = _DEFAULT_CENTRE
    family: str | Mapping[str, str] = _DEFAULT_FAMILY

    def __post_init__(self) -> None:
        formulas = (self.marker,) if isinstance(self.marker, str) else tuple(self.marker)
        object.__setattr__(self, "marker", formulas[0] if len(formulas) == 1 else formulas)
        names = [_get_response(formula) for formula in formulas]
        if len(set(names)) < max(len(names), 1):
            raise InputError(f"`marker` needs one formula for each marker; got {list(formulas)}.")
        for option, default in _MARKER_DEFAULTS.items():
            if isinstance(given := getattr(self, option), Mapping):
                check_marker_names(option, given, names)
                value = given.get(names[0], default) if len(names) == 1 else frozendict(given)
                object.__setattr__(self, option, value)
        for family in self.family.values() if isinstance(self.family, Mapping) else [self.family]:
            if family not in FAMILY_NAMES:
                raise InputError(
                    f"`family` cannot be {family!r}. {suggest_choice(str(family), FAMILY_NAMES)}"
                )

    @property
    def markers(self) -> Mapping[str, MarkerFormula]:
        """Each marker's formulas, centre and family, by the left-hand side of its formula."""
        markers = {}
        for formula in (self.marker,) if isinstance(self.marker, str) else self.marker:
            name = _get_response(formula)
            markers[name] = MarkerFormula(
                formula,
                _get_marker_value(self.random, name, "time"),
                _get_marker_value(self.centre, name, _DEFAULT_CENTRE),
                _get_marker_value(self.family, name, _DEFAULT_FAMILY),
            )
        return markers


@dataclass(frozen=True)
class HazardOnlyModel(Model):
    """The formulas of an analysis that reads no marker, such as a plain Cox model."""

    marker: tuple[()] = ()

    def __post_init__(self) -> None:
        pass


def check_marker_names(option: str, given: Iterable[str], names: Collection[str]) -> None:
    """Raise unless each key in `given`, a value of `option` by marker, is one of `names`."""
    for name in set(given).difference(names):
        raise InputError(
            f"`{option}` names '{name}', which is no marker. {suggest_choice(name, names)}"
        )


def _get_marker_value(given: Any, name: str, default: Any) -> Any:
    """Return one marker's value of an option, whose mapping `Model` has frozen."""
    return given.get(name, default) if isinstance(given, frozendict) else given


def _get_response(formula: str) -> str:
    return formula.partition("~")[0].strip().strip("`")
