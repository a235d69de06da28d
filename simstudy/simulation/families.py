"""The distribution of a marker's measurements, given its latent value."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.errors import InputError
from simstudy.simulation.distributions import ErrorSpec, validate_array

type FamilyName = Literal["gaussian", "student_t", "binomial", "poisson", "negative_binomial"]

LINKS = {
    "gaussian": "identity",
    "student_t": "identity",
    "binomial": "logit",
    "poisson": "log",
    "negative_binomial": "log",
}
_MAX_LOG_COUNT = 25.0


@dataclass(frozen=True, eq=False)
class TrueFamily:
    """A family and its dispersion parameters."""

    name: FamilyName
    sigma: float
    """The SD of Gaussian errors, or the scale of Student-t errors. Other families have 0."""
    errors: Any
    """An `ErrorSpec`, or a plug-in that draws additive errors."""

    @property
    def link(self) -> str:
        return LINKS[self.name]

    @property
    def is_continuous(self) -> bool:
        return self.link == "identity"

    @property
    def has_t_errors(self) -> bool:
        return self.name == "student_t" or self.errors.distribution == "t"

    @property
    def error_sd(self) -> float:
        """The SD of the errors, which is infinite for Student-t errors with `df` up to 2."""
        if self.name != "student_t":
            return self.sigma
        df = self.errors.df
        return self.sigma * math.sqrt(df / (df - 2)) if df > 2 else math.inf

    @property
    def error_scale(self) -> float:
        """The scale of t errors, or the SD of others."""
        if self.errors.distribution != "t":
            return self.sigma
        return self.sigma * math.sqrt((self.errors.df - 2) / self.errors.df)

    def draw_errors(
        self,
        rng: np.random.Generator,
        patient: IntArray,
        time: FloatArray,
        latent: FloatArray,
        centre: float,
    ) -> FloatArray:
        """Draw the additive errors of a continuous marker, at sorted visits."""
        if not isinstance(self.errors, ErrorSpec):
            result = self.errors(rng, patient.copy(), time.copy(), latent.copy())
            return validate_array(result, time.shape, "errors")
        if self.name == "student_t":
            return self.sigma * rng.standard_t(self.errors.df, len(time))
        return self.sigma * self.errors.draw_standardised(rng, patient, time, latent - centre)

    def draw_discrete(self, rng: np.random.Generator, linear_predictor: FloatArray) -> FloatArray:
        """Draw 0/1 values or counts. `linear_predictor` includes any offset."""
        size = len(linear_predictor)
        if self.name == "binomial":
            return (rng.logistic(size=size) < linear_predictor).astype(float)
        if (largest := linear_predictor.max(initial=0)) > _MAX_LOG_COUNT:
            raise InputError(
                f"A count marker has the mean exp({largest:.3g}). Give its `marker` and `sd` "
                "values on the log scale."
            )
        mean = np.exp(linear_predictor)
        if self.name == "negative_binomial":
            mean *= rng.standard_gamma(self.errors.size, size) / self.errors.size
        return rng.poisson(mean).astype(float)

    def validate_errors(self) -> None:
        """Raise `InputError` if `errors` has a key that this family does not use."""
        if not isinstance(self.errors, ErrorSpec):
            if self.name != "gaussian":
                raise InputError(f"a plug-in needs the family 'gaussian', not '{self.name}'.")
            return
        allowed = {
            "gaussian": {"distribution", "df", "serial", "range", "level"},
            "student_t": {"df"},
            "negative_binomial": {"size"},
        }.get(self.name, set())
        for key in self.errors.model_dump(exclude_defaults=True).keys() - allowed:
            raise InputError(f"{key} has no effect with the family '{self.name}'. Remove it.")
        if self.name == "gaussian":
            self.errors.validate_gaussian_keys()
