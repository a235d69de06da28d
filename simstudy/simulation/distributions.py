"""Distributions of covariates, entry times, random effects and measurement errors."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from simstudy.core.arrays import Column, Columns, FloatArray, IntArray
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.options import Options
from simstudy.formula.expression import Expression
from simstudy.formula.levels import format_level
from simstudy.numerics.jit import compile_kernel

_KEYS = {  # the required and the optional keys of each distribution
    "normal": ((), ("mean", "sd")),
    "lognormal": ((), ("mean", "sd")),
    "uniform": (("low", "high"), ()),
    "bernoulli": ((), ("p",)),
    "arm": ((), ("p",)),
    "categorical": (("levels",), ("weights",)),
    "discrete": (("values",), ("weights",)),
    "quantiles": (("values",), ()),
    "formula": (("value",), ()),
}
_parse_expression = lru_cache(maxsize=256)(Expression.parse)


class VariableSpec(Options):
    """A patient-level variable. `mean`, `p` and `value` may be expressions of other covariates."""

    distribution: str
    """One of normal, lognormal, uniform, bernoulli, arm, categorical, discrete, quantiles and
    formula."""
    mean: float | str | None = None
    """The mean of a normal variable, or of a lognormal one's logarithm; 0 if omitted."""
    sd: float | None = Field(None, ge=0)
    """The SD of a normal variable, or of a lognormal one's logarithm; 1 if omitted."""
    low: float | None = None
    """The minimum of a uniform variable."""
    high: float | None = None
    """The maximum of a uniform variable."""
    p: float | str | None = None
    """The probability of a 1 for bernoulli, or its exact proportion for arm; 0.5 if omitted."""
    levels: tuple[str, ...] | None = Field(None, min_length=1)
    """The labels of a categorical variable."""
    weights: tuple[float, ...] | None = None
    """The relative frequencies of `levels` or of discrete `values`; equal if omitted."""
    values: tuple[float, ...] | None = Field(None, min_length=1)
    """The values of a discrete variable, or equally spaced quantiles from minimum to maximum."""
    value: float | str | None = None
    """The expression of a formula variable."""
    hidden: bool = False
    """Whether the covariate is omitted from the cohort and from its default formulas."""
    by: str | None = None
    """A discrete covariate. Patients with the same level of it share one draw."""

    @field_validator("distribution")
    @classmethod
    def _validate_distribution(cls, name: str) -> str:
        if name not in _KEYS:
            raise InputError(f"there is no distribution '{name}'. {suggest_choice(name, _KEYS)}")
        return name

    @field_validator("mean", "p", "value", mode="before")
    @classmethod
    def _validate_expression(cls, value: Any) -> Any:
        if isinstance(value, str):
            _parse_expression(value)
        elif not isinstance(value, int | float | None):
            raise InputError(f"give a number or a formula, not {value!r}.")
        return value

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        required, optional = _KEYS[self.distribution]
        specified = {key for key, value in self if value is not None}
        specified -= {"distribution", "hidden", "by"}
        if not set(required) <= specified <= {*required, *optional}:
            keys = " and ".join((*required, *optional))
            raise InputError(f"the distribution '{self.distribution}' takes {keys}.")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise InputError(f"low must not exceed high; got {self.low:g} and {self.high:g}.")
        if isinstance(self.p, float) and not 0 <= self.p <= 1:
            raise InputError(f"p must be from 0 to 1; got {self.p:g}.")
        if isinstance(self.p, str) and self.distribution == "arm":
            raise InputError("an arm is randomised, so p must be a number. Use 'bernoulli'.")
        weights = self.weights
        if weights is not None and (len(weights) != len(self.categories) or min(weights) <= 0):
            raise InputError("give one positive weight for each level.")
        if self.distribution == "quantiles" and np.any(np.diff(self.values or ()) < 0):
            raise InputError("values must be in increasing order.")
        if self.by and any(isinstance(value, str) for value in (self.mean, self.p, self.value)):
            raise InputError("with `by`, give `mean`, `p` and `value` as numbers, not formulas.")
        return self

    @property
    def categories(self) -> tuple[str, ...]:
        """The labels of a discrete variable's values; empty for a continuous variable."""
        if self.distribution in ("bernoulli", "arm"):
            return ("0", "1")
        values = self.values if self.distribution == "discrete" else self.levels
        return tuple(map(format_level, values or ()))

    @property
    def dependencies(self) -> set[str]:
        formulas = [value for value in (self.mean, self.p, self.value) if isinstance(value, str)]
        names = {name for formula in formulas for name in _parse_expression(formula).variables}
        return {self.by} if self.by else names

    def __call__(self, rng: np.random.Generator, size: int, covariates: Columns) -> Column:
        if self.by is None:
            return self._draw_values(rng, size, covariates)
        levels, level_index = np.unique(covariates[self.by], return_inverse=True)
        return self._draw_values(rng, len(levels), {})[level_index]

    def _draw_values(self, rng: np.random.Generator, size: int, covariates: Columns) -> Column:
        def resolve(value: float | str | None, default: float) -> Any:
            if isinstance(value, str):
                return _parse_expression(value).evaluate(covariates)
            return default if value is None else value

        match self.distribution:
            case "normal" | "lognormal":
                normal = resolve(self.mean, 0) + resolve(self.sd, 1) * rng.standard_normal(size)
                return np.asarray(normal if self.distribution == "normal" else np.exp(normal))
            case "uniform":
                return rng.uniform(resolve(self.low, 0), resolve(self.high, 1), size)
            case "bernoulli":
                p = resolve(self.p, 0.5)
                if not np.all((p >= 0) & (p <= 1)):
                    raise InputError(f"p = '{self.p}' must be from 0 to 1 for every patient.")
                return np.asarray(rng.random(size) < p, dtype=float)
            case "arm":
                return np.asarray(rng.permutation(size) < round(resolve(self.p, 0.5) * size), float)
            case "categorical" | "discrete":
                levels = np.array(self.levels, object) if self.levels else np.array(self.values)
                weights = np.array(self.weights or np.ones(len(levels)))
                return np.asarray(rng.choice(levels, size, p=weights / weights.sum()))
            case "quantiles":
                return sample_quantiles(self.values or (), rng, size)
        return np.asarray(resolve(self.value, 0) + np.zeros(size))


def _expand_constant(value: Any) -> Any:
    is_constant = isinstance(value, int | float | str) and not isinstance(value, bool)
    return {"distribution": "formula", "value": value} if is_constant else value


ConstantOrVariable = Annotated[VariableSpec, BeforeValidator(_expand_constant)]
"""A distribution, or a number or a formula of the fixed covariates."""

type Sampler = Callable[[np.random.Generator, int, Columns], Any]
"""A `VariableSpec`, or a plug-in with the same arguments (rng, size, covariates)."""


def sample_quantiles(values: Sequence[float], rng: np.random.Generator, size: int) -> FloatArray:
    """Draw by linear interpolation between equally spaced quantiles, from minimum to maximum."""
    return np.asarray(np.interp(rng.random(size), np.linspace(0, 1, len(values)), values))


def sort_covariates(samplers: Mapping[str, Sampler]) -> dict[str, Sampler]:
    """Sort by name, with dependencies first and other plug-ins last."""
    specs = {name: s for name, s in sorted(samplers.items()) if isinstance(s, VariableSpec)}
    dependencies = {name: sorted(spec.dependencies) for name, spec in specs.items()}
    for name, others in dependencies.items():
        for unknown in set(others) - set(samplers):
            hint = suggest_choice(unknown, samplers)
            raise InputError(f"covariates.{name}: there is no covariate '{unknown}'. {hint}")
    try:
        order = [*TopologicalSorter(dependencies).static_order(), *sorted(samplers)]
    except CycleError as error:
        raise InputError(f"covariates: circular definition of {error.args[1]}.") from None
    return {name: samplers[name] for name in order}


def draw_covariates(
    samplers: Mapping[str, Sampler], rng: np.random.Generator, size: int
) -> dict[str, Column]:
    covariates: dict[str, Column] = {}
    for name, sampler in samplers.items():
        values = np.asarray(sampler(rng, size, covariates))
        if values.dtype.kind in "OUS" and values.shape == (size,):
            covariates[name] = values.astype(object)
        else:
            covariates[name] = validate_array(values, (size,), f"covariates.{name}")
    return covariates


def validate_array(values: Any, shape: tuple[int, ...], key: str) -> FloatArray:
    """Return a float copy of the result of a formula or plug-in, if finite and of `shape`."""
    array = np.array(values)
    if array.shape != shape or array.dtype.kind not in "biuf":
        actual = f"{array.dtype} of shape {array.shape}"
        raise InputError(f"{key} must return numbers of shape {shape}; got {actual}.")
    if not np.isfinite(array).all():
        raise InputError(f"{key} returned values that are infinite or undefined.")
    return array.astype(float, copy=False)


class RandomEffectsSpec(Options):
    """The distribution of the random effects, standardised to mean 0 and unit covariance."""

    distribution: Literal["normal", "t", "skewed", "mixture"] = "normal"
    """The shape of the distribution."""
    df: float = Field(4.0, gt=2)
    """The degrees of freedom of the t distribution."""
    skewness: float = Field(-1.5, ge=-10, le=10)
    """The skewness of the skewed distribution's gamma variables, before they are correlated."""
    share: float = Field(0.2, gt=0, lt=1)
    """The proportion of a mixture in the class with the lower level and faster decline."""
    separation: float = Field(3.0, ge=0)
    """The distance between a mixture's classes, in within-class SDs."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        _require_key(self, "distribution", "df", "skewness", "share", "separation")
        return self

    def draw_standardised(self, rng: np.random.Generator, size: int, count: int) -> FloatArray:
        """Draw `size` rows of `count` uncorrelated columns with variance 1."""
        if self.distribution == "skewed" and abs(self.skewness) > 1e-6:
            shape = 4 / self.skewness**2
            return (rng.standard_gamma(shape, (size, count)) - shape) * self.skewness / 2
        normal = rng.standard_normal((size, count))
        if self.distribution == "t":
            return normal * _draw_t_scale(rng, self.df, (size, 1))
        if self.distribution == "mixture":
            normal -= self.separation * ((rng.random((size, 1)) < self.share) - self.share)
            between_variance = self.separation**2 * self.share * (1 - self.share)
            return normal @ np.linalg.inv(compute_matrix_root(np.eye(count) + between_variance))
        return normal


class ErrorSpec(Options):
    """The distribution of the measurement errors."""

    distribution: Literal["normal", "t"] = "normal"
    """The shape of the part that is not serially correlated."""
    df: float = Field(4.0, gt=0)
    """The degrees of freedom of t errors, or of a Student-t marker."""
    size: float = Field(2.0, gt=0)
    """A negative binomial count with mean mu has variance mu + mu^2 / size."""
    serial: float = Field(0.0, ge=0, le=1)
    """The proportion of the variance that is serially correlated."""
    range: float = Field(1.0, gt=0)
    """The time lag at which the serial correlation is 1/e."""
    level: float = 0.0
    """The change in log SD for each point of latent marker above the centre."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        _require_key(self, "serial", "range")
        return self

    def validate_gaussian_keys(self) -> None:
        """Raise `InputError` unless `df` gives t errors with a finite SD, or is omitted."""
        _require_key(self, "distribution", "df")
        if self.df <= 2:
            raise InputError(f"df must be above 2 for `sigma` to be an SD; got {self.df:g}.")

    def draw_standardised(
        self, rng: np.random.Generator, patient: IntArray, time: FloatArray, centred: FloatArray
    ) -> FloatArray:
        """Draw errors for sorted visits, with SD 1 where the `centred` latent marker is 0."""
        errors = rng.standard_normal(size := len(time))
        if self.distribution == "t":
            errors *= _draw_t_scale(rng, self.df, size)
        if self.serial:
            gap = np.where(np.diff(patient, prepend=-1) == 0, np.diff(time, prepend=0.0), np.inf)
            serial = rng.standard_normal(size)
            _filter_autoregressive(np.exp(-gap / self.range), serial)
            errors = math.sqrt(1 - self.serial) * errors + math.sqrt(self.serial) * serial
        return errors * np.exp(self.level * centred) if self.level else errors


def compute_matrix_root(matrix: FloatArray) -> FloatArray:
    """Return the symmetric square root, which exists for a singular matrix too."""
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T)


def _require_key(spec: Options, required: str, *dependents: str) -> None:
    for key in dependents:
        if key in spec.model_fields_set and required not in spec.model_fields_set:
            raise InputError(f"{key} has no effect without {required}. Set {required} too.")


def _draw_t_scale(rng: np.random.Generator, df: float, shape: Any) -> FloatArray:
    return np.asarray(np.sqrt((df - 2) / rng.chisquare(df, shape)))


@compile_kernel
def _filter_autoregressive(correlation: FloatArray, innovations: FloatArray) -> None:
    """Overwrite `innovations` with the process that they drive."""
    value = 0.0
    for i in range(len(innovations)):
        value = correlation[i] * value + math.sqrt(1 - correlation[i] ** 2) * innovations[i]
        innovations[i] = value
