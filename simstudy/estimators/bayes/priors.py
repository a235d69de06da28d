"""The prior of a joint model: defaults on the scale of the data, replaced by any of the user's."""

import math
from collections.abc import Mapping

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, suggest_choice
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.bayes.coordinates import PosteriorCoordinates
from simstudy.estimators.bayes.distributions import LKJ, PriorDistribution
from simstudy.likelihood.data import JointData
from simstudy.models.longitudinal import select_measured_visits
from simstudy.models.markers import FRAILTY, LOG_SIGMA

CORRELATIONS = "corr"
"""The name under which all the correlations have their one prior."""

_WIDTH = 2.5  # the prior SD of a linear predictor, in SDs of the marker or on a link's scale
_DEFAULT_CORRELATION_PRIOR = PriorDistribution(LKJ, (2.0,))
_SHAPE_PRIORS = {
    "df": PriorDistribution("gamma", (2.0, 0.1)),
    "size": PriorDistribution("lognormal", (1.0, 2.0)),
}
_SERIAL_PRIOR = PriorDistribution("beta", (2.0, 2.0))
_LOG_RANGE_SD = 1.5


def is_unit_free(key: ParameterKey) -> bool:
    """Return whether a hazard's parameter belongs to a frailty or to a random log sigma."""
    return key.block == "sd" or (key.block == "assoc" and key.term in (FRAILTY, LOG_SIGMA))


class JointPrior:
    """A multivariate normal prior on coefficients, and independent priors on the rest.

    Parameters
    ----------
    coordinates
        The coordinates in which the density is evaluated.
    data
        The cohort, which sets the scales of the defaults.
    information
        The observed information at the maximum of the likelihood. Its blocks for the hazards are
        their terms' cross-products at the events.
    given
        The user's priors by parameter name. The other coefficients keep their marginal prior.
    """

    def __init__(
        self,
        coordinates: PosteriorCoordinates,
        data: JointData,
        information: FloatArray,
        given: Mapping[str, PriorDistribution],
    ) -> None:
        self._coordinates = coordinates
        size = len(information)
        self._mean, self._covariance = np.zeros(size), np.zeros((size, size))
        self._independent: dict[int, PriorDistribution] = {}
        self.units = np.ones(size)
        """A natural magnitude of each reported parameter, which changes with the data's units."""
        self._set_marker_defaults(data)
        self._set_hazard_defaults(data, information)
        self._correlation_prior = given.get(CORRELATIONS, _DEFAULT_CORRELATION_PRIOR)
        for name, distribution in given.items():
            self._set_given_prior(name, distribution)

        is_normal = self._covariance.diagonal() > 0
        is_normal[list(self._independent)] = False
        self._normal_indices = np.flatnonzero(is_normal)
        root = np.linalg.cholesky(self._covariance[np.ix_(is_normal, is_normal)])
        self._whitening = np.linalg.inv(root).T
        # Under LKJ, partial correlations are independent, with shapes that fall by column.
        columns = coordinates.correlation_columns
        later_counts = np.bincount(columns)[columns]
        self._correlation_shapes = self._correlation_prior.arguments[0] + (later_counts - 1) / 2

    def compute_log_density(self, positions: FloatArray) -> FloatArray:
        """Return the log density of the positions on the last axis, up to a constant."""
        coordinates, normal = self._coordinates, self._normal_indices
        standardised = (positions[..., normal] - self._mean[normal]) @ self._whitening
        total = -np.vecdot(standardised, standardised) / 2
        values = coordinates.to_bounded(positions)
        for index, distribution in self._independent.items():
            total += distribution.compute_log_density(values[..., index])
        # The log Jacobians of the positive parameters and of the proportions.
        total += positions[..., coordinates.positive_indices].sum(axis=-1)
        proportions = values[..., coordinates.proportion_indices]
        total += np.log(proportions * (1 - proportions)).sum(axis=-1)
        fisher_z = positions[..., coordinates.correlation_indices]
        return np.asarray(total - 2 * np.logaddexp(fisher_z, -fisher_z) @ self._correlation_shapes)

    def describe(self) -> dict[str, str]:
        """Return each parameter's marginal prior as text, and the correlations' joint one."""
        marginals = dict(self._independent)
        for index in self._normal_indices.tolist():
            sd = math.sqrt(self._covariance[index, index])
            mean = round(self._mean[index] / sd, 9) * sd + 0.0
            marginals[index] = PriorDistribution("normal", (mean, sd))
        names = self._coordinates.specification.names
        texts = {names[index]: str(marginals[index]) for index in sorted(marginals)}
        if len(self._correlation_shapes):
            texts[CORRELATIONS] = str(self._correlation_prior)
        return texts

    def _set_marker_defaults(self, data: JointData) -> None:
        markers, keys = data.specification.markers, data.specification.keys
        sd_indices = self._coordinates.sd_indices
        for index, marker in enumerate(markers.submodels):
            visits = select_measured_visits(marker.response, data.cohort)
            stacked = marker.stack_columns(visits)
            random, fixed = np.split(stacked[:-1], [len(marker.random.names)])
            unit = float(stacked[-1].std()) if marker.family.has_sigma else 1.0
            gram = fixed @ fixed.T / fixed.shape[1]
            constant = np.linalg.solve(gram, fixed.mean(axis=1)) * stacked[-1].mean()
            indices = np.arange(len(keys))[markers.beta_slices[index]]
            self._set_normal(indices.tolist(), constant, gram / unit**2)
            for sd_index, column in zip(
                sd_indices[markers.effect_slices[index]], random, strict=True
            ):
                self._set_half_t(sd_index, unit / math.sqrt(np.mean(column**2)))
            if marker.family.has_sigma:
                self._set_half_t(markers.sigma_indices[index], unit)
            if marker.family.shape_name:
                shape_prior = _SHAPE_PRIORS[marker.family.shape_name]
                self._independent[markers.shape_indices[index]] = shape_prior
            if marker.has_serial_errors:
                self._set_serial_defaults(markers.serial_slices[index].start, visits)
            if marker.has_variability:
                self._set_half_t(sd_indices[markers.log_sigma_effects[index]], 1 / _WIDTH)

    def _set_serial_defaults(self, serial_index: int, visits: Cohort) -> None:
        """Centre the range on the geometric mean of the gaps between a patient's visits."""
        gaps = np.diff(visits.visit_time)[np.diff(visits.visit_patient) == 0]
        log_gap = float(np.log(gaps[gaps > 0]).mean())
        self._independent[serial_index] = _SERIAL_PRIOR
        self._independent[serial_index + 1] = PriorDistribution(
            "lognormal", (log_gap, _LOG_RANGE_SD)
        )
        self.units[serial_index + 1] = math.exp(log_gap)

    def _set_hazard_defaults(self, data: JointData, information: FloatArray) -> None:
        specification = data.specification
        blocks = zip(
            specification.hazards, specification.hazard_slices, data.histories, strict=True
        )
        for hazard, block, history in blocks:
            event_count = len(history.event_time)
            log_rate = math.log(event_count / (history.end - history.start).sum())
            indices = [
                index
                for index in range(block.start, block.stop)
                if not is_unit_free(specification.keys[index])
            ]
            constant = log_rate * np.array(hazard.level_mask)[np.subtract(indices, block.start)]
            self._set_normal(indices, constant, information[np.ix_(indices, indices)] / event_count)
        if specification.frailty_indices:
            self._set_half_t(specification.frailty_indices[0], 1 / _WIDTH)
        for index, key in enumerate(specification.keys):
            if key.block == "assoc" and is_unit_free(key):
                self._independent[index] = PriorDistribution("normal", (0.0, _WIDTH))

    def _set_normal(self, indices: list[int], mean: FloatArray, gram: FloatArray) -> None:
        """Set Zellner's g-prior, which is invariant to the units and origins of the columns."""
        self._mean[indices] = mean
        self._covariance[np.ix_(indices, indices)] = _WIDTH**2 * np.linalg.inv(gram)
        self.units[indices] = 1 / np.sqrt(gram.diagonal())

    def _set_half_t(self, index: int, unit: float) -> None:
        self._independent[index] = PriorDistribution("student_t", (3.0, 0.0, _WIDTH * unit))
        self.units[index] = unit

    def _set_given_prior(self, name: str, distribution: PriorDistribution) -> None:
        names = self._coordinates.specification.names
        if name != CORRELATIONS and name not in names:
            hint = suggest_choice(name, [*names, CORRELATIONS])
            raise InputError(f"`priors` names '{name}', which is no parameter. {hint}")
        is_correlation = name.partition(".")[0] == CORRELATIONS
        if is_correlation or distribution.name == LKJ:
            if (name, distribution.name) != (CORRELATIONS, LKJ):
                raise InputError(
                    f"`priors` has {name} = '{distribution}'. The correlations share one prior: "
                    f"write {CORRELATIONS} = 'lkj(2)', and use lkj for no other parameter."
                )
            return
        index = names.index(name)
        is_proportion = index in self._coordinates.proportion_indices
        is_positive = is_proportion or index in self._coordinates.positive_indices
        lower, upper = distribution.support
        if (lower == 0 and not is_positive) or (upper == 1 and not is_proportion):
            raise InputError(
                f"`priors` has {name} = '{distribution}', but that parameter can be outside "
                f"({lower:g}, {upper:g}). Use normal or student_t."
            )
        self._independent[index] = distribution
