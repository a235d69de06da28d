"""Penalties that turn a supremum at infinity, or on a flat ridge, into a regular maximum.

Each bound's penalty is 0 within it, so an interior maximum is that of the likelihood itself.
"""

import math
from collections.abc import Iterator

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.likelihood.data import JointData
from simstudy.likelihood.marker_data import add_jet
from simstudy.models.joint import JointModel
from simstudy.models.markers import LOG_SIGMA
from simstudy.models.processes import DROPOUT, VISITS
from simstudy.models.serial_errors import SerialErrors
from simstudy.numerics.newton import NewtonState

MAX_LOG_HAZARD_SD = 8.0
"""The bound on an association of dropout or visits, as the SD that it gives their log hazard. A
Weibull time is then a function of the random effects to within 2.5% of the variance of its log."""
MAX_EFFECT_ASSOCIATION = 8.0
"""The bound on the association of a frailty or a log sigma. Without it, an effect of no variance
could act on the terminal hazard alone, where only the shape of the baseline would identify it."""
_MAX_LOG_SHAPE = 8.0  # Student's t is then normal, and a negative binomial Poisson


class Penalties:
    """Those of one cohort's search."""

    def __init__(self, data: JointData) -> None:
        self._data, self._specification = data, data.specification
        self._association_scales: dict[int, float] = {}
        keys = enumerate(
            data.specification.keys if data.specification.markers.log_sigma_effects else ()
        )
        self._log_sigma_associations = [i for i, key in keys if key[:2] == ("assoc", LOG_SIGMA)]

    def bound_associations(self, estimate: FloatArray) -> None:
        """Bound the associations of dropout and visits, given the random effects in `estimate`.

        These can have their maximum at infinity while the other parameters are well determined.
        """
        data, specification = self._data, self._specification
        for hazard, block, history in zip(
            specification.hazards, specification.hazard_slices, data.histories, strict=True
        ):
            for index, key in enumerate(hazard.expansion.terms, block.start):
                if key.block == "assoc" and hazard.process in (DROPOUT, VISITS):
                    theta = estimate.copy()
                    theta[len(specification.markers.keys) :] = 0.0
                    theta[index] = 1.0
                    model = JointModel(specification, theta, np.empty(0))
                    events = history.event_patient, history.event_time
                    _, loadings = model.compute_log_hazard(
                        hazard.process, hazard.get_covariates(data.cohort), *events
                    )
                    norm = float(np.linalg.norm(loadings @ model.cholesky))
                    self._association_scales[index] = norm / math.sqrt(len(loadings))

    def _iterate_excesses(
        self, theta: FloatArray
    ) -> Iterator[tuple[float, list[int], list[float]]]:
        """Yield the excess over each bound, with the indices and values of its gradient."""
        for index, scale in self._association_scales.items():
            slope = math.copysign(scale, theta[index])
            yield slope * theta[index] - MAX_LOG_HAZARD_SD, [index], [slope]
        for index in self._specification.markers.shape_indices.values():
            yield theta[index] - _MAX_LOG_SHAPE, [index], [1.0]
        for index in self._log_sigma_associations:
            yield abs(theta[index]) - MAX_EFFECT_ASSOCIATION, [index], [np.sign(theta[index])]
        for association in self._specification.frailty_indices[1:]:
            pair = [association, self._specification.frailty_indices[0]]
            # This scale outweighs any convexity of the log-likelihood in the association.
            slopes = np.copysign(math.sqrt(len(self._data.cohort)), theta[pair])
            slopes[1] *= -MAX_EFFECT_ASSOCIATION
            yield float(slopes @ theta[pair]), pair, slopes.tolist()

    def _iterate_serial_penalties(self, theta: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
        for index, pair in self._specification.markers.serial_slices.items():
            serial_filter = self._data.marker_data[index].serial_filter
            yield pair, serial_filter.compute_penalty(SerialErrors(*theta[pair]))

    def subtract_from(self, state: NewtonState) -> None:
        """Subtract half of each squared excess, and the penalties of serial errors."""
        for excess, indices, slopes in self._iterate_excesses(state.theta):
            if excess > 0:
                state.value -= excess**2 / 2
                state.gradient[indices] -= np.multiply(excess, slopes)
                state.hessian[np.ix_(indices, indices)] -= np.outer(slopes, slopes)
        for pair, jet in self._iterate_serial_penalties(state.theta):
            add_jet(state, pair, -jet)

    def compute_serial_penalty(self, theta: FloatArray) -> float:
        return float(sum(jet[0] for _, jet in self._iterate_serial_penalties(theta)))

    def list_bounded_indices(self, theta: FloatArray) -> list[int]:
        """Return the parameters at a bound, and all those of a hazard whose association is."""
        bounded = {i for x, indices, _ in self._iterate_excesses(theta) if x > 0 for i in indices}
        keys = self._specification.keys
        processes = {
            keys[index].process for index in bounded.intersection(self._association_scales)
        }
        return [i for i, key in enumerate(keys) if i in bounded or key.process in processes]
