"""Estimands: the quantities that a study targets, defined without reference to an estimator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.options import Options, flatten_dotted_keys

ESTIMAND_PREFIX = "estimand."
"""The estimand called NAME is stored and scored as the parameter ``estimand.NAME``."""
DISCONTINUED = "discontinued"
"""The time-varying covariate that is 0 until a patient discontinues treatment, and then 1."""

type ArmLevel = float | str


class UnsupportedEstimandError(InputError):
    """An estimator does not target an estimand, or a generator has no truth for it.

    A run does not score that pair, and does not count a failure.
    """


@dataclass(frozen=True)
class EstimandTruth:
    """The true value of an estimand, and its Monte Carlo SE, which is 0 if the value is exact."""

    value: float
    mcse: float = 0.0


class ArmComparison(Options):
    """The treated arm against the control arm, in the population that is randomised at time 0."""

    time: float = Field(gt=0)
    """The time of the comparison, or the end of the period that it covers."""
    treatment: str = "treated"
    """The covariate that holds each patient's arm. It is fixed in time."""
    levels: tuple[ArmLevel, ArmLevel] = (0.0, 1.0)
    """The values of `treatment` in the control arm and in the treated arm."""

    @model_validator(mode="after")
    def _validate_levels(self) -> Self:
        if self.levels[0] == self.levels[1]:
            raise ValueError(f"levels: give two different arms; got {list(self.levels)}.")
        return self

    def _describe_arms(self) -> str:
        control, treated = (x if isinstance(x, str) else f"{x:g}" for x in self.levels)
        return f"{self.treatment} = {treated} against {self.treatment} = {control}"


class MeanDifference(ArmComparison):
    """The difference between arms in the mean of a marker at `time`.

    Parameters
    ----------
    time, treatment, levels
        As in every comparison of arms: the time, the arm's covariate, and its control and treated
        values.
    strategy
        The strategy for the intercurrent events, discontinuation and the terminal event:

        - "treatment_policy": E m(t), with discontinuation as it occurs. The marker's trajectory
          continues after the terminal event.
        - "hypothetical": E m(t), had no patient discontinued or had the terminal event.
        - "while_alive": E(m(t) | T > t), the mean in each arm's survivors, with discontinuation
          as it occurs.

        Under every strategy, patients who drop out or are censored stay in the population.
    marker
        The left-hand side of the marker's formula. It is required if there are several markers.

    References
    ----------
    ICH E9(R1) (2019). Addendum on estimands and sensitivity analysis in clinical trials.

    Kurland and Heagerty (2005). Biostatistics 6, 241-258. doi:10.1093/biostatistics/kxi006.
    """

    type: Literal["mean_difference"] = "mean_difference"
    """The kind of estimand."""
    strategy: Literal["treatment_policy", "hypothetical", "while_alive"] = "treatment_policy"
    """The strategy for discontinuation and the terminal event."""
    marker: str | None = None
    """The left-hand side of the marker's formula, which is required with several markers."""

    def describe(self) -> str:
        """Return the definition as a phrase."""
        condition = {
            "treatment_policy": "regardless of discontinuation, had nobody had the event",
            "hypothetical": "had nobody discontinued or had the event",
            "while_alive": "in patients who are event-free then, regardless of discontinuation",
        }[self.strategy]
        return (
            f"the difference in the mean of {self.marker or 'the marker'} at time {self.time:g}, "
            f"{self._describe_arms()}, {condition}"
        )


class EventComparison(ArmComparison):
    """A comparison of the times to the terminal event, without censoring before `time`."""

    strategy: Literal["treatment_policy", "hypothetical"] = "treatment_policy"
    """With discontinuation as it occurs, or had no patient discontinued."""

    def _describe_measure(self, measure: str) -> str:
        is_hypothetical = self.strategy == "hypothetical"
        condition = (
            "had nobody discontinued" if is_hypothetical else "regardless of discontinuation"
        )
        return f"{measure} up to time {self.time:g}, {self._describe_arms()}, {condition}"


class MarginalHazardRatio(EventComparison):
    """The marginal hazard ratio up to `time`. Estimates and truths are its logarithm.

    Marginal hazards are rarely proportional, so it is defined as the limit of the coefficient of a
    Cox model on the arm alone, with arms of equal size and no censoring before `time`.

    Parameters
    ----------
    time, treatment, levels, strategy
        As in `MeanDifference`, without the strategy "while_alive".
    cause
        One cause, for the ratio of cause-specific hazards. By default, any terminal event.

    References
    ----------
    Struthers and Kalbfleisch (1986). Biometrika 73, 363-369. doi:10.1093/biomet/73.2.363.
    """

    type: Literal["marginal_hazard_ratio"] = "marginal_hazard_ratio"
    """The kind of estimand."""
    cause: str | None = None
    """One cause, for the ratio of its cause-specific hazards; by default, any terminal event."""

    def describe(self) -> str:
        """Return the definition as a phrase."""
        event = self.cause or "the event"
        return self._describe_measure(f"the log of the marginal hazard ratio of {event}")


class RiskDifference(EventComparison):
    """The difference between arms in the probability of the event by `time`.

    Parameters
    ----------
    time, treatment, levels, strategy
        As in `MeanDifference`, without the strategy "while_alive".
    cause
        One cause, for the difference in its cumulative incidence. By default, any terminal event.
    """

    type: Literal["risk_difference"] = "risk_difference"
    """The kind of estimand."""
    cause: str | None = None
    """One cause, for its cumulative incidence; by default, any terminal event."""

    def describe(self) -> str:
        """Return the definition as a phrase."""
        return self._describe_measure(f"the difference in the risk of {self.cause or 'the event'}")


class RmstDifference(EventComparison):
    """The difference between arms in restricted mean survival time, E min(T, `time`).

    Parameters
    ----------
    time, treatment, levels, strategy
        As in `MeanDifference`, without the strategy "while_alive".
    """

    type: Literal["rmst_difference"] = "rmst_difference"
    """The kind of estimand."""

    def describe(self) -> str:
        """Return the definition as a phrase."""
        return self._describe_measure("the difference in restricted mean survival time")


class LinearContrast(Options):
    """A linear combination of parameters. Its truth is the same combination of theirs.

    Parameters
    ----------
    weights
        The coefficients by parameter name, such as ``{"marker.time": 1, "marker.time:severe": 1}``.
    """

    type: Literal["contrast"] = "contrast"
    """The kind of estimand."""
    weights: dict[str, float] = Field(min_length=1)
    """The coefficients of the combination, by parameter name."""

    @field_validator("weights", mode="before")
    @classmethod
    def _flatten_weights(cls, weights: Any) -> Any:
        return flatten_dotted_keys(weights)

    def describe(self) -> str:
        """Return the definition as a phrase."""
        terms = " + ".join(f"{weight:g} x {name}" for name, weight in self.weights.items())
        return terms.replace("+ -", "- ")


type TrialEstimand = MeanDifference | MarginalHazardRatio | RiskDifference | RmstDifference
type Estimand = TrialEstimand | LinearContrast

ESTIMAND_TYPES: dict[str, type[Estimand]] = {
    "mean_difference": MeanDifference,
    "marginal_hazard_ratio": MarginalHazardRatio,
    "risk_difference": RiskDifference,
    "rmst_difference": RmstDifference,
    "contrast": LinearContrast,
}


def parse_estimand(source: Estimand | Mapping[str, Any], key_prefix: str = "estimand") -> Estimand:
    """Return the estimand that a table describes, or raise `InputError` that names `key_prefix`."""
    if not isinstance(source, Mapping):
        if isinstance(source, tuple(ESTIMAND_TYPES.values())):
            return source
        raise InputError(
            f'{key_prefix}: give a table, such as {{type = "mean_difference", time = 2}}; '
            f"got {source!r}."
        )
    type_name = str(source.get("type", ""))
    if type_name not in ESTIMAND_TYPES:
        problem = f"there is no type '{type_name}'" if type_name else "this key is required"
        hint = suggest_choice(type_name, ESTIMAND_TYPES)
        raise InputError(f"{key_prefix}.type: {problem}. {hint}")
    return ESTIMAND_TYPES[type_name].parse(source, key_prefix)
