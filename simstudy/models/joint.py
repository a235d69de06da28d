"""The joint model: a longitudinal submodel, and hazards that depend on its random effects."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, format_list
from simstudy.core.parameters import ParameterKey
from simstudy.core.step_function import Covariates
from simstudy.formula.design import Design, IndexedColumns, evaluate_products
from simstudy.models.hazard import FRAILTY_SD, Hazard
from simstudy.models.longitudinal import MixedModel, get_censoring
from simstudy.models.markers import FRAILTY, MarkerSet, make_slices


@dataclass(frozen=True)
class JointSpecification:
    """A joint model's form, with the terminal hazards first.

    Its unconstrained parameter vector, theta, holds the markers' parameters and then
    each hazard's coefficients. Those of a frailty multiply a standard normal effect, so that a
    frailty of no variance is a regular point; `to_reported` divides them by its SD.
    """

    markers: MarkerSet
    hazards: tuple[Hazard, ...]

    @cached_property
    def keys(self) -> tuple[ParameterKey, ...]:
        """The parameters as a fit reports them: with sigma, SDs and correlations."""
        return *self.markers.keys, *(
            key for hazard in self.hazards for key in hazard.expansion.terms
        )

    @cached_property
    def names(self) -> list[str]:
        return [key.name for key in self.keys]

    @cached_property
    def hazard_slices(self) -> tuple[slice, ...]:
        return make_slices([len(x.expansion.terms) for x in self.hazards], len(self.markers.keys))

    @cached_property
    def rank(self) -> int:
        """A bound on the dimension of the subspace in which the posterior is not normal."""
        count = sum(hazard.expansion.effect_feature_count for hazard in self.hazards)
        for marker in self.markers.submodels:
            count += 0 if marker.is_normal else len(marker.random.names) + marker.has_variability
        return max(1, min(count, self.markers.effect_count))

    @cached_property
    def entry_rank(self) -> int:
        """`rank`, given only survival to entry."""
        count = sum(x.expansion.effect_feature_count for x in self.hazards if x.is_terminal)
        return max(1, min(count, self.markers.effect_count))

    def compute_rank(self, cohort: Cohort) -> int:
        """Return `rank`, with the effects of the markers that have censored values in `cohort`."""
        count = self.rank
        for marker in self.markers.submodels if cohort.censoring else ():
            if marker.is_normal and get_censoring(marker.response, cohort) is not None:
                count += len(marker.random.names)
        return min(count, self.markers.effect_count)

    @cached_property
    def frailty_indices(self) -> list[int]:
        """The index of a frailty's SD, and then those of its associations."""
        if not self.markers.has_frailty:
            return []
        keys = enumerate(self.keys)
        associations = [i for i, key in keys if key.block == "assoc" and key.term == FRAILTY]
        return [self.keys.index(FRAILTY_SD), *associations]

    @cached_property
    def regular_indices(self) -> IntArray:
        """The parameters that always have an SE: coefficients and sigma."""
        is_regular = np.ones(len(self.keys), bool)
        is_regular[self.markers.sigma_slice.stop : len(self.markers.keys)] = False
        is_regular[self.frailty_indices] = False
        return np.flatnonzero(is_regular)

    @cached_property
    def hazard_coefficient_indices(self) -> IntArray:
        """The hazards' parameters, other than those of a frailty."""
        return self.regular_indices[self.markers.sigma_slice.stop :]

    def to_reported(self, theta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the values of `keys`, and their Jacobian."""
        values, jacobian = self.markers.to_reported(theta)
        if self.frailty_indices:
            sd, *associations = self.frailty_indices
            inverse = 1 / theta[sd] if theta[sd] else 0.0
            values[sd], jacobian[sd, sd] = abs(theta[sd]), np.sign(theta[sd])
            values[associations] *= inverse
            jacobian[associations, associations] = inverse
            jacobian[associations, sd] = -values[associations] * inverse
        return values, jacobian

    def from_reported(self, values: FloatArray) -> FloatArray:
        """Invert `to_reported`."""
        theta = self.markers.from_reported(values)
        if self.frailty_indices:
            sd, *associations = self.frailty_indices
            if values[sd] < 0:
                raise InputError(f"{FRAILTY_SD.name} must be at least 0; got {values[sd]:g}.")
            theta[associations] *= values[sd]
        return theta


@dataclass(frozen=True, eq=False)
class JointModel:
    """A specification with values for its parameters. It holds no patient rows."""

    specification: JointSpecification
    theta: FloatArray
    covariance: FloatArray
    """That of `theta`, which is unconstrained, so that normal draws are valid."""
    follow_up: float = math.inf
    """The latest time in the data, past which predictions are extrapolations."""
    first_entry: float = 0.0
    """The earliest time at risk in the data."""
    posterior_draws: FloatArray | None = None
    """Equally weighted draws of `theta` from a Bayesian fit, one in each row, in random order."""

    @cached_property
    def markers(self) -> tuple[MixedModel, ...]:
        """Each marker's marginal model."""
        return self.specification.markers.build_marginal_models(self.theta)

    @property
    def marker(self) -> MixedModel:
        """The model of the only marker."""
        if len(self.markers) > 1:
            names = format_list(marker.response for marker in self.markers)
            raise InputError(
                f"This needs a model with one marker, and the fit has several: {names}."
            )
        return self.markers[0]

    @cached_property
    def cholesky(self) -> FloatArray:
        """The Cholesky factor of all the random effects."""
        return self.specification.markers.get_cholesky(self.theta)

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        return self.specification.hazards

    @property
    def processes(self) -> tuple[str, ...]:
        return tuple(hazard.process for hazard in self.hazards)

    @property
    def causes(self) -> tuple[str, ...]:
        """The processes that end follow-up."""
        return tuple(hazard.process for hazard in self.hazards if hazard.is_terminal)

    @property
    def designs(self) -> list[Design]:
        """Every formula in the model, with its levels and knots."""
        designs: list[Design | None] = [
            x for marker in self.markers for x in (marker.fixed, marker.random)
        ]
        for hazard in self.hazards:
            designs += [
                hazard.covariates,
                hazard.strata,
                *(x.modifier for x in hazard.associations),
            ]
        return [design for design in designs if design]

    @property
    def variables(self) -> tuple[str, ...]:
        """The covariates that a patient needs."""
        names = (name for design in self.designs for name in design.variables)
        return tuple(name for name in dict.fromkeys(names) if name != "time")

    @property
    def lag(self) -> float:
        """The lag of the lagged associations, or 0 if there is none."""
        return max(
            (x.structure.lag for hazard in self.hazards for x in hazard.associations), default=0.0
        )

    @property
    def break_points(self) -> tuple[float, ...]:
        """The times at which a hazard may jump or have a kink."""
        return tuple(sorted({time for hazard in self.hazards for time in hazard.break_points}))

    def compute_log_hazard(
        self, process: str, covariates: Covariates, patient_index: IntArray, time: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return (offset, loadings), such that log h = offset + loadings @ u.

        `patient_index` indexes `covariates`, from `Hazard.get_covariates`,
        and broadcasts with `time`. A recurrent hazard applies only after `get_renewal_times`.
        """
        index = self.processes.index(process)
        hazard = self.hazards[index]
        coefficients = self.theta[self.specification.hazard_slices[index]]
        features = hazard.evaluate_features(covariates, patient_index, np.asarray(time, float))
        columns = IndexedColumns(covariates, patient_index, {})
        result = np.zeros((len(self.cholesky) + 1, *features.shape[1:]))
        for coefficient, terms in zip(coefficients, hazard.expansion.terms.values(), strict=True):
            constants = evaluate_products(tuple(term.constant for term in terms), columns)
            for term, constant in zip(terms, constants, strict=True):
                beta = 1.0 if term.beta_index is None else self.theta[term.beta_index]
                feature = features[hazard.expansion.feature_indices[term.feature]]
                row = -1 if term.effect_index is None else term.effect_index
                result[row] += coefficient * beta * term.scale * constant * feature
        return result[-1], np.moveaxis(result[:-1], 0, -1)
