"""The keys of a study file."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from simstudy.core.estimands import Estimand, parse_estimand
from simstudy.core.limits import MAX_REPLICATES, check_limit
from simstudy.core.options import Options


class Precision(Options):
    """Add replicates to a scenario until a measure's Monte Carlo SE is small enough."""

    measure: str = "bias"
    """The performance measure whose Monte Carlo SE is the criterion."""
    parameter: str = "assoc.value"
    """The parameter on which `measure` is computed."""
    mcse: float = Field(gt=0)
    """The target Monte Carlo SE, in the unit of `measure`."""
    max_replicates: int = Field(ge=2, le=MAX_REPLICATES)
    """The maximum number of replicates in a scenario."""
    estimators: tuple[str, ...] = ()
    """The estimators that must reach `mcse`; by default, all that estimate `parameter`."""


class StudySettings(Options):
    """The settings that apply to a whole study."""

    title: str = ""
    """The title of the report."""
    question: str = ""
    """The question that the report opens with."""
    seed: int = Field(default=1, ge=0)
    """The seed from which every cohort's random numbers are derived."""
    replicates: int = Field(default=200, ge=1)
    """The number of cohorts in each scenario; with `precision`, the minimum."""
    contrast: float | dict[str, float] = 10.0
    """The marker difference for hazard ratios: one number, or one for each marker."""
    parameters: tuple[str, ...] = ()
    """The parameters that the output leads with, after any estimands; by default, the associations
    and each marker's slope. All parameters are stored."""
    time_limit: float = Field(default=600.0, gt=0)
    """The timeout of one fit in seconds, after which it counts as failed."""
    precision: Precision | None = None
    """A rule that adds replicates until a Monte Carlo SE reaches its target."""
    estimands: dict[str, Estimand] = Field(default_factory=dict)
    """Quantities other than parameters. Each is scored as the parameter ``estimand.NAME``."""

    @field_validator("estimands", mode="before")
    @classmethod
    def _parse_estimands(cls, tables: Any) -> Any:
        if not isinstance(tables, Mapping):
            raise ValueError("give each a name, with a line such as [estimands.fev1_at_2].")
        return {name: parse_estimand(table, str(name)) for name, table in tables.items()}

    @field_validator("seed", "replicates", "time_limit", mode="before")
    @classmethod
    def _reject_boolean(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"give a number, not {str(value).lower()}.")
        return value

    @field_validator("replicates")
    @classmethod
    def _validate_replicates(cls, replicates: int) -> int:
        check_limit(MAX_REPLICATES, replicates, "replicates", "Ask for fewer.")
        return replicates

    @field_validator("contrast", mode="before")
    @classmethod
    def _validate_contrast(cls, contrast: Any) -> Any:
        for value in contrast.values() if isinstance(contrast, dict) else [contrast]:
            if cls._reject_boolean(value) == 0:
                raise ValueError("a contrast of 0 makes every hazard ratio 1. Give one such as 10.")
        return contrast

    @model_validator(mode="after")
    def _validate_replicate_range(self) -> Self:
        if self.precision and not 2 <= self.replicates <= self.precision.max_replicates:
            raise ValueError(
                f"replicates: with [precision] this is the number to start with, so it must lie "
                f"between 2 and max_replicates ({self.precision.max_replicates}), "
                f"not at {self.replicates}."
            )
        return self


class StudyFile(StudySettings):
    """A study as it is written. Generators and estimators validate their own tables."""

    name: str = ""
    """The run's directory name under outputs/; by default, the file's stem."""
    generator: Any = "cf"
    """The generator of cohorts: "cf", "lhs" or "file.py:Class"."""
    scenario: dict[str, Any] = Field(default_factory=dict)
    """The generator's options that all scenarios share."""
    grid: dict[str, Any] = Field(default_factory=dict)
    """The factors, each with its levels. Every combination of levels is a scenario."""
    estimators: dict[str, Any]
    """A table of options for each estimator, or a list of names. The first is the reference."""
    measures: dict[str, Any] = Field(default_factory=dict)
    """Custom performance measures, each as `name = "file.py:function"`."""

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if name.startswith(".") or set(name) & set("/\\:") or not name.isprintable():
            raise ValueError("this names a directory, so use letters, digits, - and _.")
        return name

    @field_validator("estimators", mode="before")
    @classmethod
    def _expand_estimator_names(cls, estimators: Any) -> Any:
        if not estimators:
            raise ValueError("name at least one, with a line such as [estimators.joint].")
        if isinstance(estimators, list | tuple) and all(isinstance(e, str) for e in estimators):
            return {name: {} for name in estimators}
        return estimators
