"""The options of the joint estimator."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from simstudy.core.errors import suggest_choice
from simstudy.core.options import Options
from simstudy.estimators.formulas import SerialOptions
from simstudy.formula.parser import get_formula_variables
from simstudy.models.associations import ASSOCIATIONS, LastObservedValue
from simstudy.models.baselines import BASELINES


def _split_names(value: Any) -> Any:
    """Accept "value, slope" as well as a list. Commas within brackets do not separate."""
    return re.split(r",(?![^()]*\))", value) if isinstance(value, str) else value


def _validate_baseline(name: str) -> str:
    if name not in BASELINES:
        raise ValueError(f"there is no baseline '{name}'. {suggest_choice(name, BASELINES)}")
    return name


def _expand_switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


NameList = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
BaselineName = Annotated[str, AfterValidator(_validate_baseline)]


class HazardOptions(Options):
    """The form of one process's hazard."""

    baseline: BaselineName = "spline"
    """The baseline hazard: exponential, weibull, gompertz, piecewise or spline."""
    knots: StrictInt | tuple[float, ...] | None = None
    """The number of inner knots, or their times. A spline's list includes its boundary knots."""
    association: NameList | dict[str, NameList] = ("value",)
    """The association structures, for every marker or by marker. An omitted marker has `value`."""

    @field_validator("association")
    @classmethod
    def _expand_associations(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {marker: cls._expand_associations(names) for marker, names in given.items()}
        expanded = []
        for text in given:
            name, *interaction = (part.strip() for part in re.split("([:*])", text, maxsplit=1))
            if name not in ASSOCIATIONS:
                hint = suggest_choice(name, ASSOCIATIONS)
                raise ValueError(f"there is no association structure '{name}'. {hint}")
            if not interaction or interaction[0] == "*":
                expanded.append(name)
            if interaction:
                if not get_formula_variables(interaction[1]):
                    raise ValueError(f"'{text}' needs a covariate, as in 'value:severe'.")
                expanded.append(f"{name}:{interaction[1]}")
        return tuple(dict.fromkeys(expanded))

    @model_validator(mode="after")
    def _validate_knots(self) -> Self:
        if self.knots is not None:
            BASELINES[self.baseline].validate_knots(self.knots)
        return self

    def list_associations(self, marker: str | None = None) -> list[tuple[str, str]]:
        """Return the structures of one marker or of all, each with its modifier's formula or ""."""
        texts = self.association
        if isinstance(texts, dict):
            texts = texts.get(marker, ("value",)) if marker else sum(texts.values(), ())
        return [text.partition(":")[::2] for text in texts]


class DropoutOptions(HazardOptions):
    """The hazard of leaving spirometry."""

    baseline: BaselineName = "weibull"
    hazard: str = ""
    """The covariates of dropout, as the right-hand side of a formula."""


class VisitProcessOptions(HazardOptions):
    """The intensity of visits."""

    baseline: BaselineName = "exponential"
    hazard: str = ""
    """The covariates of the intensity, as the right-hand side of a formula."""


class RecurrentOptions(HazardOptions):
    """The intensity of recurrent events."""

    baseline: BaselineName = "weibull"
    hazard: str | None = None
    """The covariates of the intensity; by default, those of the terminal hazard."""
    time_scale: Literal["calendar", "gap"] = "calendar"
    """With "gap", the baseline restarts at the end of each episode."""
    frailty: bool = True
    """Whether it shares a normal frailty with the terminal hazards."""


class JointOptions(SerialOptions, HazardOptions):
    lag: float | None = Field(default=None, gt=0)
    """The delay of the `lagged` association, in the unit of time."""
    competing: bool = False
    """Whether each cause has its own hazard; otherwise all causes are one event."""
    strata: str | None = None
    """A column whose levels each have their own baseline hazard."""
    dropout: Annotated[DropoutOptions | None, BeforeValidator(_expand_switch)] = None
    """True or a table, to model dropout as a hazard on the same trajectory."""
    visits: Annotated[VisitProcessOptions | None, BeforeValidator(_expand_switch)] = None
    """True or a table, to model the visit times; `visit_process` in `simstudy.fit`."""
    recurrent: RecurrentOptions | Literal[False] | None = None
    """True or a table, to model recurrent events; by default, true if the cohort has them."""
    variability: bool | NameList = False
    """Whether each patient has a random log sigma: for every marker with a sigma, or for these."""
    correlated: bool = True
    """Whether the random effects of different markers may be correlated."""
    robust: bool = False
    """Whether the SEs are sandwich SEs."""
    cluster: str | None = None
    """A column of groups of patients, for cluster-robust SEs."""
    profile: NameList = ()
    """The coefficients, or `sigma`, that get profile-likelihood intervals."""
    nodes: int = Field(default=3, ge=1, le=15)
    """The minimum number of quadrature nodes in each dimension. More are used as needed."""

    @field_validator("recurrent", mode="wrap")
    @classmethod
    def _validate_recurrent(cls, given: Any, _: Any) -> Any:
        """Validate a table as such, so that errors do not also name the other types."""
        if given is None or given is False:
            return given
        return RecurrentOptions.model_validate({} if given is True else given)

    @model_validator(mode="after")
    def _validate_associations(self) -> Self:
        pairs = [x for form in (self, self.recurrent) if form for x in form.list_associations()]
        if any(name == LastObservedValue.name for name, _ in pairs):
            raise ValueError("the association 'observed' is for `dropout` and `visits` only.")
        for name, _ in self._list_all_associations():
            if self.lag is None and ASSOCIATIONS[name].needs_lag:
                raise ValueError(f"the association '{name}' needs `lag`, in the unit of time.")
        return self

    def _list_all_associations(self) -> list[tuple[str, str]]:
        forms = (self, self.recurrent, self.dropout, self.visits)
        return [pair for form in forms if form for pair in form.list_associations()]

    @property
    def variables(self) -> tuple[str, ...]:
        """The covariates that the options name outside the marker, random and hazard formulas."""
        formulas = [modifier for _, modifier in self._list_all_associations()]
        formulas += [x.hazard or "" for x in (self.recurrent, self.dropout, self.visits) if x]
        names = [name for formula in formulas for name in get_formula_variables(formula)]
        return tuple(dict.fromkeys([*names, *filter(None, [self.strata, self.cluster])]))
