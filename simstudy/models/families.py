"""The distributions of a measurement, given its predictor: the latent marker plus any offset."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
lazy from scipy import special, stats

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError

_CONTINUITY_CORRECTION = 0.5


@dataclass(frozen=True)
class Family:
    """The base class, with an identity link and an error scale, sigma."""

    name: ClassVar[str]
    has_sigma: ClassVar[bool] = True
    shape_name: ClassVar[str] = ""
    """The name of a further positive parameter, if there is one."""

    def check_values(self, response: str, values: FloatArray) -> None:
        """Raise `InputError` if `values`, the measurements of `response`, are impossible."""

    def linearize(self, values: FloatArray, offsets: FloatArray) -> FloatArray:
        """Return a working response on the scale of the latent marker, for starting values."""
        return values

    def compute_mean(self, predictor: FloatArray) -> FloatArray:
        """Apply the inverse of the link function."""
        return predictor

    def build_distribution(self, predictor: Any, sigma: Any, shape: Any) -> Any:
        """Return the frozen SciPy distribution of a measurement. The arguments broadcast."""
        raise NotImplementedError


class Gaussian(Family):
    name = "gaussian"

    def build_distribution(self, predictor: Any, sigma: Any, shape: Any) -> Any:
        return stats.norm(predictor, sigma)


class StudentT(Family):
    name, shape_name = "student_t", "df"

    def build_distribution(self, predictor: Any, sigma: Any, shape: Any) -> Any:
        return stats.t(shape, predictor, sigma)


class Binomial(Family):
    name, has_sigma = "binomial", False

    def check_values(self, response: str, values: FloatArray) -> None:
        if len(invalid := values[(values != 0) & (values != 1)]):
            raise InputError(
                f"The binomial marker '{response}' must be 0 or 1; got {invalid[0]:g}. Recode it, "
                "or choose another `family`."
            )

    def linearize(self, values: FloatArray, offsets: FloatArray) -> FloatArray:
        mean = (values.sum() + _CONTINUITY_CORRECTION) / (len(values) + 1)
        logits: FloatArray = np.log(mean / (1 - mean)) + (values - mean) / (mean * (1 - mean))
        return logits - offsets

    def compute_mean(self, predictor: FloatArray) -> FloatArray:
        return special.expit(predictor)

    def build_distribution(self, predictor: Any, sigma: Any, shape: Any) -> Any:
        return stats.bernoulli(self.compute_mean(predictor))


class Poisson(Family):
    name, has_sigma = "poisson", False

    def check_values(self, response: str, values: FloatArray) -> None:
        if len(invalid := values[(values < 0) | (values % 1 != 0)]):
            raise InputError(
                f"The {self.name} marker '{response}' must be a count; got {invalid[0]:g}. For a "
                "rate, give the count, and add offset(log(exposure)) to its formula."
            )

    def linearize(self, values: FloatArray, offsets: FloatArray) -> FloatArray:
        correction = min(_CONTINUITY_CORRECTION, values.mean() if values.any() else 1.0)
        return np.log(values + correction) - offsets

    def compute_mean(self, predictor: FloatArray) -> FloatArray:
        return np.exp(predictor)

    def build_distribution(self, predictor: Any, sigma: Any, shape: Any) -> Any:
        return stats.poisson(self.compute_mean(predictor))


class NegativeBinomial(Poisson):
    """A count with the variance mean + mean^2 / size."""

    name, shape_name = "negative_binomial", "size"

    def build_distribution(self, predictor: Any, sigma: Any, shape: Any) -> Any:
        return stats.nbinom(shape, shape / (shape + self.compute_mean(predictor)))


GAUSSIAN = Gaussian()
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (GAUSSIAN, StudentT(), Binomial(), Poisson(), NegativeBinomial())
}
