"""All the markers of a model, and the layout of their parameters."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, count, pairwise

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError
from simstudy.core.parameters import ParameterKey
from simstudy.formula.design import Product
from simstudy.models.longitudinal import LongitudinalSubmodel, MixedModel
from simstudy.models.random_effects import RandomEffects
from simstudy.models.serial_errors import SerialErrors

LOG_SIGMA, FRAILTY = "log_sigma", "frailty"


@dataclass(frozen=True)
class MarkerSet:
    """Longitudinal submodels with their joint random effects.

    The parameters are each marker's beta, each log sigma, the other parameters of the errors, and
    the entries of the Cholesky factor. The random effects are each marker's, then each random log
    sigma, and then any frailty.
    """

    submodels: tuple[LongitudinalSubmodel, ...]
    centres: tuple[float, ...]
    """The value of each marker at which the baseline hazards apply."""
    is_block_diagonal: bool = False
    time_varying: frozenset[str] = frozenset()
    """The model's time-varying covariates."""
    has_frailty: bool = False
    """Whether the hazards share an independent standard normal effect. Its scale is theirs."""

    def __len__(self) -> int:
        return len(self.submodels)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The markers' names in parameter keys. A single marker has none."""
        return tuple(marker.response for marker in self.submodels) if len(self) > 1 else ("",)

    @cached_property
    def random_effects(self) -> RandomEffects:
        """All but the frailty."""
        pairs = list(zip(self.labels, self.submodels, strict=True))
        effects = [(label, name) for label, x in pairs for name in x.random.names]
        effects += [(label, LOG_SIGMA) for label, x in pairs if x.has_variability]
        keys = (ParameterKey("sd", effects=(name,), marker=label) for label, name in effects)
        return RandomEffects(tuple(keys), self.is_block_diagonal)

    @cached_property
    def effect_count(self) -> int:
        return len(self.random_effects) + self.has_frailty

    @cached_property
    def keys(self) -> tuple[ParameterKey, ...]:
        pairs = list(zip(self.labels, self.submodels, strict=True))
        return (
            *(
                ParameterKey("marker", name, marker=label)
                for label, x in pairs
                for name in x.fixed.names
            ),
            *(ParameterKey("sigma", marker=label) for label, x in pairs if x.family.has_sigma),
            *(
                ParameterKey("errors", name, marker=label)
                for label, x in pairs
                for name in x.error_names
            ),
            *self.random_effects.keys,
        )

    @cached_property
    def beta_slices(self) -> tuple[slice, ...]:
        return make_slices([len(marker.fixed.names) for marker in self.submodels])

    @cached_property
    def effect_slices(self) -> tuple[slice, ...]:
        return make_slices([len(marker.random.names) for marker in self.submodels])

    @cached_property
    def log_sigma_effects(self) -> dict[int, int]:
        """For the index of each marker with variability, the index of its random log sigma."""
        indices = (index for index, x in enumerate(self.submodels) if x.has_variability)
        return dict(zip(indices, count(self.effect_slices[-1].stop)))

    @cached_property
    def sigma_indices(self) -> dict[int, int]:
        """For the index of each marker that has a sigma, the index of that parameter."""
        indices = (index for index, x in enumerate(self.submodels) if x.family.has_sigma)
        return dict(zip(indices, count(self.beta_slices[-1].stop)))

    @cached_property
    def sigma_slice(self) -> slice:
        start = self.beta_slices[-1].stop
        return slice(start, start + len(self.sigma_indices))

    @cached_property
    def error_slices(self) -> tuple[slice, ...]:
        return make_slices([len(x.error_names) for x in self.submodels], self.sigma_slice.stop)

    @cached_property
    def shape_indices(self) -> dict[int, int]:
        """For the index of each marker whose family has a shape, the index of that parameter."""
        pairs = enumerate(zip(self.submodels, self.error_slices, strict=True))
        return {index: block.start for index, (x, block) in pairs if x.family.shape_name}

    @cached_property
    def serial_slices(self) -> dict[int, slice]:
        """For the index of each marker with serial errors, the parameters of `SerialErrors`."""
        pairs = enumerate(zip(self.submodels, self.error_slices, strict=True))
        return {index: block for index, (x, block) in pairs if x.has_serial_errors}

    @cached_property
    def log_indices(self) -> list[int]:
        """The parameters that are the logarithms of their reported values."""
        return [*self.sigma_indices.values(), *self.shape_indices.values()]

    @cached_property
    def cholesky_slice(self) -> slice:
        return slice(self.error_slices[-1].stop, len(self.keys))

    def split_column(self, column: Product) -> tuple[Product, Product]:
        """Return the factors of a design column that vary in time, and those that do not."""
        names = self.time_varying | {"time"}
        constant = tuple(pair for pair in column if names.isdisjoint(pair[0].expression.variables))
        return tuple(pair for pair in column if pair not in constant), constant

    def get_cholesky(self, theta: FloatArray) -> FloatArray:
        """Return the Cholesky factor of all the random effects. Leading axes are kept."""
        size = self.effect_count
        cholesky = np.zeros((*theta.shape[:-1], size, size))
        cholesky[..., -1, -1] = 1.0  # a frailty's
        cholesky[..., *self.random_effects.entry_indices] = theta[..., self.cholesky_slice]
        return cholesky

    def to_reported(self, theta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the values of `keys` and their Jacobian. Any later parameters are unchanged."""
        effects, block = self.random_effects, self.cholesky_slice
        values, jacobian = theta.copy(), np.eye(len(theta))
        for index in self.log_indices:
            values[index] = jacobian[index, index] = np.exp(theta[index])
        values[block], jacobian[block, block] = effects.to_reported(
            effects.to_cholesky(theta[block])
        )
        for block in self.serial_slices.values():
            values[block], jacobian[block, block] = SerialErrors(*theta[block]).to_reported()
        return values, jacobian

    def from_reported(self, values: FloatArray) -> FloatArray:
        """Invert `to_reported`."""
        theta = values.copy()
        for index in self.log_indices:
            if values[index] <= 0:
                raise InputError(f"{self.keys[index].name} must be above 0; got {values[index]:g}.")
            theta[index] = np.log(values[index])
        for block in self.serial_slices.values():
            proportion, time_range = values[block]
            if not (0 <= proportion <= 1 and time_range > 0):
                names = [key.name for key in self.keys[block]]
                raise InputError(f"{names[0]} must be in [0, 1], and {names[1]} above 0.")
            theta[block] = SerialErrors.from_reported(proportion, time_range).theta
        theta[self.cholesky_slice] = self.random_effects.from_reported(values[self.cholesky_slice])
        return theta

    def build_marginal_models(self, theta: FloatArray) -> tuple[MixedModel, ...]:
        """Return each marker's own mixed model under `theta`."""
        cholesky, models = self.get_cholesky(theta), []
        for index, marker in enumerate(self.submodels):
            rows = cholesky[self.effect_slices[index]]
            factor = np.linalg.qr(rows.T).R.T if index else rows[:, : len(rows)]
            log_sigma = theta[self.sigma_indices[index]] if marker.family.has_sigma else np.nan
            beta, errors = theta[self.beta_slices[index]], theta[self.error_slices[index]]
            models.append(marker.with_values(beta, factor, float(np.exp(log_sigma)), errors))
        return tuple(models)


get_marker_set = lru_cache(maxsize=256)(MarkerSet)
"""Replicates share one instance, and so its cached properties."""


def make_slices(sizes: list[int], start: int = 0) -> tuple[slice, ...]:
    """Return consecutive slices of these sizes."""
    return tuple(slice(*ends) for ends in pairwise(accumulate(sizes, initial=start)))
