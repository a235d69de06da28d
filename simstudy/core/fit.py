"""The result of one estimator on one cohort."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypedDict, Unpack
lazy from html import escape

import numpy as np
lazy import pandas as pd

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import FitError, InputError, format_list, suggest_choice
from simstudy.core.hazard_ratios import (
    HazardRatioContext,
    HazardRatioDefinition,
    MarkerContrast,
    check_contrast,
    define_hazard_ratios,
)
from simstudy.core.inference import (
    HazardRatio,
    Interval,
    compute_critical_value,
    compute_t_interval,
    compute_wald_interval,
    hazard_ratio,
)
from simstudy.core.parameters import ParameterKey, parse_parameter_names
lazy from simstudy.core.cohort import Cohort


class FitFields[ModelT](TypedDict, total=False):
    """The optional fields of `Fit` that an estimator sets."""

    estimator: str
    loglik: float
    likelihood: str
    converged: bool
    reason: str
    notes: tuple[str, ...]
    counts: Mapping[str, int]
    model: ModelT
    ratio_context: HazardRatioContext | None
    keys: tuple[ParameterKey, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Fit[ModelT = object]:
    """Estimates with SEs and 95% intervals. The type parameter is the type of `model`.

    Parameters
    ----------
    parameters
        The parameter names.
    estimate, se, lower, upper
        One value for each parameter, with NaN where the estimator gives none.
    covariance
        The covariance matrix of `estimate`, which `contrast` needs.
    """

    parameters: tuple[str, ...]
    estimate: FloatArray
    se: FloatArray
    lower: FloatArray
    upper: FloatArray
    covariance: FloatArray | None = None
    estimator: str = ""
    loglik: float = math.nan
    """The maximised log-likelihood, or NaN if the estimator has none."""
    likelihood: str = ""
    """The outcomes that `loglik` covers. Fits are comparable only if this is equal."""
    degrees: int | None = None
    """The number of parameters that `loglik` is maximised over; None for all."""
    converged: bool = True
    """Whether the estimates are valid. `simstudy.fit` raises `FitError` if they are not."""
    reason: str = ""
    """The failure reason if `converged` is false."""
    notes: tuple[str, ...] = ()
    """Exclusions, assumptions and boundary estimates, as sentences."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The `patients`, `visits` and `events` that were used, and any `clusters` of robust SEs."""
    model: ModelT = None  # type: ignore[assignment]
    """The fitted model, or None if the estimator has none that can predict."""
    cohort: Cohort | None = None
    """The data, for diagnostics. `simstudy.fit` sets it; a saved fit has none."""
    ratio_context: HazardRatioContext | None = None
    """Default contrasts and typical values. `simstudy.fit` sets it, and a saved fit keeps it."""
    keys: tuple[ParameterKey, ...] = ()
    """The key of each of `parameters`. If omitted, it is parsed from the name."""
    contrast_df: Callable[[Mapping[str, float]], float] | None = None
    """Returns the degrees of freedom of a `contrast`, if they depend on its weights."""

    def __post_init__(self) -> None:
        if not self.keys:
            object.__setattr__(self, "keys", parse_parameter_names(self.parameters))

    @staticmethod
    def from_covariance[T](
        parameters: Sequence[str],
        estimate: FloatArray,
        covariance: FloatArray,
        **fields: Unpack[FitFields[T]],
    ) -> Fit[T]:
        """Create a fit with Wald intervals, which are t intervals if `counts` has `clusters`."""
        se = np.sqrt(np.asarray(covariance).diagonal())
        half_width = compute_critical_value(0.95, fields.get("counts", {}).get("clusters", 0)) * se
        lower, upper = estimate - half_width, estimate + half_width
        return Fit(tuple(parameters), estimate, se, lower, upper, covariance, **fields)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """`estimate`, `se`, `lower` and `upper`, indexed by parameter."""
        return pd.DataFrame(
            np.column_stack([self.estimate, self.se, self.lower, self.upper]),
            index=pd.Index(self.parameters, name="parameter"),
            columns=["estimate", "se", "lower", "upper"],
        )

    @property
    def df(self) -> int:
        """The degrees of freedom of `loglik`."""
        return len(self.parameters) if self.degrees is None else self.degrees

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * self.df - 2 * self.loglik

    @property
    def bic(self) -> float:
        """The Bayesian information criterion. Its n counts patients, or a Cox model's events."""
        size = self.counts.get("events" if self.likelihood == "partial" else "patients", math.nan)
        return math.log(size) * self.df - 2 * self.loglik

    def get_index(self, parameter: str) -> int:
        """Return the index of `parameter` in the arrays. Raise `InputError` if it is absent."""
        if parameter not in self.parameters:
            hint = suggest_choice(parameter, self.parameters)
            raise InputError(f"This fit has no parameter '{parameter}'. {hint}")
        return self.parameters.index(parameter)

    def contrast(self, weights: Mapping[str, float], level: float = 0.95) -> Interval:
        """Estimate a linear combination of parameters, with its Wald interval.

        Where the fit's own limits use a t distribution, so does the interval.

        Parameters
        ----------
        weights
            The coefficients of the combination, by parameter name.
        level
            The confidence level.

        Returns
        -------
        Interval
            The `estimate`, `se`, `lower` and `upper`.

        Raises
        ------
        InputError
            If a parameter is unknown, or the fit has no `covariance`.
        """
        if self.covariance is None:
            raise InputError("A contrast needs a covariance matrix, which this fit lacks.")
        indices = [self.get_index(name) for name in weights]
        vector = np.array(list(weights.values()), dtype=float)
        variance = vector @ self.covariance[np.ix_(indices, indices)] @ vector
        estimate = float(vector @ self.estimate[indices])
        if self.contrast_df is not None:
            df = self.contrast_df(weights)
            return compute_t_interval(estimate, float(np.sqrt(variance)), df, level)
        return compute_wald_interval(
            estimate, float(np.sqrt(variance)), level, self.counts.get("clusters", 0)
        )

    def hazard_ratio(
        self, contrast: MarkerContrast = None, parameter: str = "assoc.value"
    ) -> HazardRatio:
        """Compute one row of `hazard_ratios`, optionally for another contrast.

        Parameters
        ----------
        contrast
            The difference in the quantity that `parameter` multiplies. The default is the table's.
            A mapping by marker applies as in `hazard_ratios`.
        parameter
            An `assoc.*` or `hazard.*` parameter.

        Returns
        -------
        HazardRatio
            The `contrast`, `estimate`, `lower` and `upper`.

        Raises
        ------
        InputError
            If `parameter` is no log hazard ratio.
        FitError
            If the fit has not converged.
        """
        check_contrast(contrast)
        by_marker = contrast if isinstance(contrast, Mapping) else None
        definitions = self.define_hazard_ratios(by_marker)
        if parameter not in definitions:
            if parameter not in self.parameters and any(key.marker for key in self.keys):
                raise InputError(
                    f"This fit has several markers, and no parameter '{parameter}'. Set "
                    f"`parameter` to one of: {format_list(definitions, 30)}."
                )
            self.get_index(parameter)
            raise InputError(
                f"'{parameter}' is not a log hazard ratio. This fit has hazard ratios for: "
                f"{format_list(definitions, 30) or 'no parameter'}. For a spline or a polynomial, "
                "combine its coefficients with fit.contrast."
            )
        definition = definitions[parameter]
        if contrast and not isinstance(contrast, Mapping):
            definition = replace(definition, contrast=contrast)
        return self.evaluate_hazard_ratio(definition)

    def hazard_ratios(self, contrast: MarkerContrast = None) -> pd.DataFrame:
        """Tabulate the hazard ratios of the associations, and then of the covariates.

        Parameters
        ----------
        contrast
            The difference in every marker, or a mapping by marker. The default is a power of ten
            near the marker's SD. The contrasts of slopes, areas and random effects scale with it.
            A covariate's is 1.

        Returns
        -------
        DataFrame
            `parameter`, `contrast`, `hazard_ratio`, `lower`, `upper`, `measure`, `event` and
            `adjustment`.

        Raises
        ------
        FitError
            If the fit has not converged.
        """
        rows = []
        for name, definition in self.define_hazard_ratios(contrast).items():
            ratio = self.evaluate_hazard_ratio(definition)
            numbers = ratio.estimate, ratio.lower, ratio.upper
            labels = definition.measure, definition.event, definition.adjustment or ""
            rows.append((name, f"{ratio.contrast:+g} in {definition.quantity}", *numbers, *labels))
        columns = ["parameter", "contrast", "hazard_ratio", "lower", "upper"]
        return pd.DataFrame(rows, columns=[*columns, "measure", "event", "adjustment"])

    def define_hazard_ratios(
        self, contrast: MarkerContrast = None
    ) -> dict[str, HazardRatioDefinition]:
        """Return the definition of each row of `hazard_ratios`."""
        estimates = dict(zip(self.keys, self.estimate.tolist(), strict=True))
        return define_hazard_ratios(estimates, self.estimator, self.ratio_context, contrast)

    def evaluate_hazard_ratio(self, definition: HazardRatioDefinition) -> HazardRatio:
        """Compute a ratio. A single coefficient keeps its own limits, which may be profiled."""
        if not self.converged:
            raise FitError(self.reason or "not converged", "The fit has no hazard ratios.", self)
        indices = [self.get_index(name) for name in definition.weights]
        weights = list(definition.weights.values())
        limits = math.nan, math.nan
        if weights == [1]:
            limits = float(self.lower[indices[0]]), float(self.upper[indices[0]])
        elif self.covariance is not None:
            interval = self.contrast(definition.weights)
            limits = interval.lower, interval.upper
        coefficient = float(self.estimate[indices] @ weights)
        ratio = hazard_ratio(coefficient, contrast=definition.contrast, limits=limits)
        return replace(ratio, label=definition.describe())

    def _format_headline(self) -> str:
        state = "converged" if self.converged else f"not converged ({self.reason})"
        loglik = "" if math.isnan(self.loglik) else f", log-likelihood {self.loglik:.3f}"
        return f"{self.estimator} fit, {state}{loglik}".strip()

    def __repr__(self) -> str:
        return "\n".join([self._format_headline(), self.summary.to_string(), *self.notes])

    def _repr_html_(self) -> str:
        table = self.summary.to_html(float_format="{:.4g}".format)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<p>{escape(self._format_headline())}</p>{table}{notes}"
