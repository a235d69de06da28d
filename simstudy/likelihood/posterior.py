"""The posterior of each patient's random effects, from the likelihood's own integrand."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import InputError, format_list
from simstudy.likelihood.data import JointData
from simstudy.likelihood.integrand import (
    KernelInput,
    align_axes,
    build_integrand,
    evaluate_integrand,
    find_mode,
    move_to_grid_point,
    move_to_point,
)
from simstudy.likelihood.packing import HazardRows
from simstudy.likelihood.rules import RULES, QuadratureRule, build_grid, select_rules
from simstudy.likelihood.sufficient_statistics import SufficientStatistics
from simstudy.models.joint import JointModel
from simstudy.numerics.jit import compile_kernel
from simstudy.numerics.simd import (
    LANE_COUNT,
    add_scaled,
    allocate_vectors,
    broadcast,
    get_packed_index,
    to_pointer,
    unpack_blocks,
)

_FIRST_LEVEL = 1
_MAX_BATCH_POINTS = 500_000  # patients times points, which bounds the memory
_MAX_BATCH_PATIENTS = 2048


class Tolerance(NamedTuple):
    """Limits on the change of a result of order 1 between two quadrature rules."""

    target: float = 5e-6
    """Refinement stops below it."""
    maximum: float = 5e-4
    """The finest rule must be below it, and so must a rule that random draws use."""


class Posterior:
    """The distribution of v given each patient's history up to `cohort.time`.

    Points are arrays (theta, block, point, item, lane), whose items are a weight and then v.
    """

    def __init__(self, model: JointModel, cohort: Cohort, rule: QuadratureRule) -> None:
        self.model = model
        self.rule = rule
        statistics = tuple(
            SufficientStatistics.from_model(marker, cohort) for marker in model.markers
        )
        self.data = JointData(model.specification, cohort, statistics)
        self._history_rows, _ = self.data.build_history_rows(rule, model.theta)

    def pack_rows(self, future_rows: Sequence[HazardRows] = ()) -> KernelInput:
        """Lay out the history, and then the unobserved `future_rows`."""
        rows = [*self._history_rows, *future_rows]
        return self.data.pack_rows(rows, self.model.theta, has_marker=True)[1]

    def compute_points(self, inputs: KernelInput) -> tuple[FloatArray, FloatArray]:
        """Return the quadrature points of a result of `pack_rows`, under the model's own theta.

        The second result is the covariance of v about each point, in the directions that no row
        depends on. The weights of a patient sum to 1.
        """
        grid = build_grid(self.rule, inputs.rank, False, inputs.groups is not None)
        points = allocate_vectors(len(inputs.blocks), len(grid), inputs.size)
        covariances = allocate_vectors(len(inputs.blocks), inputs.size, inputs.size)
        parameters = self.data.kernel_parameters.evaluate(self.model.theta)
        _fill_quadrature_points(inputs, parameters, grid, points, covariances)
        return points[None], covariances

    def draw_points(self, thetas: FloatArray, proposals: FloatArray) -> FloatArray:
        """Return an importance sample under each of `thetas`.

        `proposals` is (theta, point, item). Its items are the reciprocal of the proposal density,
        and then coordinates in SDs of the normal approximation at the patient's mode. A weight is
        relative to that approximation's integral, so that all `thetas` count about equally.
        """
        inputs = self.pack_rows()
        points = allocate_vectors(len(thetas), len(inputs.blocks), *proposals.shape[1:])
        parameters = self.data.kernel_parameters.evaluate(thetas)
        _fill_random_points(inputs, parameters, proposals, points)
        return points

    def find_modes(self, thetas: FloatArray) -> FloatArray:
        """Return the mode of u, with the shape (patient, theta, effect)."""
        origins = np.zeros((len(thetas), 1, len(self.model.cholesky) + 1))
        return self.unpack_effects(thetas, self.draw_points(thetas, origins))[:, :, 0]

    def unpack_effects(self, thetas: FloatArray, points: FloatArray) -> FloatArray:
        """Return u at `points`, with the shape (patient, theta, point, effect)."""
        cholesky = self.model.specification.markers.get_cholesky(thetas)
        effects = cholesky[:, None, None] @ points[:, :, :, 1:]
        return unpack_blocks(effects.swapaxes(0, 1), len(self.data.cohort))

    def compute_nodes(self) -> WeightedNodes:
        """Return the quadrature of u under the model's own parameters."""
        point_blocks, covariance_blocks = self.compute_points(self.pack_rows())
        points = unpack_blocks(point_blocks[0], len(self.data.cohort))
        covariance = unpack_blocks(covariance_blocks, len(self.data.cohort))
        cholesky = self.model.cholesky
        return WeightedNodes(
            points[..., 1:] @ cholesky.T,
            points[..., 0],
            cholesky @ covariance[:, 1:, 1:] @ cholesky.T,
        )


class WeightedNodes(NamedTuple):
    """A mixture of normal distributions of u for each patient. A hazard is constant within each."""

    nodes: FloatArray
    """(patient, node, effect): the means."""
    weights: FloatArray
    covariance: FloatArray
    """(patient, effect, effect): the same about each node."""

    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        """Return each patient's mean and covariance."""
        mean = np.vecmat(self.weights, self.nodes)
        deviations = self.nodes - mean[:, None]
        return mean, (deviations.mT * self.weights[:, None]) @ deviations + self.covariance


def iterate_batches(
    model: JointModel, levels: IntArray, point_count: int = 0
) -> Iterator[tuple[IntArray, QuadratureRule]]:
    """Group the patients by their index in `RULES`, in batches of bounded memory.

    A patient whose level is negative is left out. `point_count` is by default that of the rule.
    """
    for level in np.unique(levels[levels >= 0]):
        indices = np.flatnonzero(levels == level)
        count = point_count or len(build_grid(RULES[level], model.specification.rank))
        size = min(max(_MAX_BATCH_POINTS // count, LANE_COUNT), _MAX_BATCH_PATIENTS)
        for start in range(0, len(indices), size):
            yield indices[start : start + size], RULES[level]


def refine_until_converged(
    model: JointModel,
    cohort: Cohort,
    compute: Callable[[IntArray, QuadratureRule], FloatArray],
    tolerance: Tolerance,
) -> tuple[FloatArray, IntArray]:
    """Apply ever finer rules to each patient until the results stop changing.

    `compute` maps patient indices and a rule to their results. Return the last results, and each
    patient's first index in `RULES` that is accurate enough for random draws.
    """
    rank = model.specification.compute_rank(cohort)
    results = np.empty(0)
    levels = np.full(len(cohort), _FIRST_LEVEL)
    errors = np.full(len(cohort), np.inf)
    for level in range(_FIRST_LEVEL, len(select_rules(rank))):
        if (is_converged := errors < tolerance.target).all():
            break
        point_count = len(build_grid(RULES[level], rank))
        for indices, rule in iterate_batches(model, np.where(is_converged, -1, level), point_count):
            finer = compute(indices, rule)
            if not results.size:
                results = np.full((len(cohort), *finer.shape[1:]), np.inf)
            errors[indices] = np.abs(finer - results[indices]).reshape(len(indices), -1).max(axis=1)
            results[indices] = finer
        levels[~(errors < tolerance.maximum)] = level
    if len(failed_ids := cohort.ids[~(errors < tolerance.maximum)]):
        raise InputError(
            f"Quadrature did not converge for patients {format_list(failed_ids)}, "
            "whose hazard is extreme. Check that their times, measurements and covariates are in "
            "the units of the fit."
        )
    return results, levels


def compute_posterior_moments(
    model: JointModel, cohort: Cohort
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Return each patient's mean and covariance of u, and the level of `refine_until_converged`.

    They leave out a frailty, whose skewed posterior would need finer rules.
    """
    effects = slice(len(model.specification.markers.random_effects))
    scale = np.linalg.norm(model.cholesky[effects], axis=1).clip(min=1e-100)

    def compute_scaled_moments(indices: IntArray, rule: QuadratureRule) -> FloatArray:
        nodes = Posterior(model, cohort.select_patients(indices), rule).compute_nodes()
        mean, covariance = nodes.compute_moments()
        scaled_covariance = covariance[:, effects, effects] / np.outer(scale, scale)
        return np.hstack([mean[:, None, effects] / scale, scaled_covariance])

    moments, levels = refine_until_converged(
        model, cohort, compute_scaled_moments, choose_tolerance(model)
    )
    return moments[:, 0] * scale, moments[:, 1:] * np.outer(scale, scale), levels


def choose_tolerance(model: JointModel) -> Tolerance:
    """Return a wider tolerance if a frailty or a marker that is not normal adds dimensions."""
    markers = model.specification.markers
    if markers.has_frailty or not all(marker.is_normal for marker in markers.submodels):
        return Tolerance(2e-4, 5e-3)
    return Tolerance()


@compile_kernel
def _fill_quadrature_points(
    inputs: KernelInput,
    parameters: FloatArray,
    grid: FloatArray,
    points: FloatArray,
    covariances: FloatArray,
) -> None:
    for block in range(len(inputs.blocks)):
        f = build_integrand(inputs, block, parameters)
        maximum, _ = find_mode(f)
        align_axes(f, inputs.rank)
        covariance = to_pointer(covariances[block])
        for c in range(f.size):
            for d in range(f.size):
                covariance[c * f.size + d] = f.work.normal_covariance[get_packed_index(c, d)]
        output, mass = to_pointer(points[block]), broadcast(0.0)
        for index in range(len(grid)):
            weight = move_to_grid_point(f, f.groups, grid, index)
            add_scaled(output + index * f.size, broadcast(1.0), f.work.x, f.size)
            output[index * f.size] = weight * math.exp(evaluate_integrand(f) - maximum)
            mass += output[index * f.size]
        for index in range(len(grid)):
            output[index * f.size] /= mass


@compile_kernel
def _fill_random_points(
    inputs: KernelInput, parameters: FloatArray, proposals: FloatArray, points: FloatArray
) -> None:
    for block in range(len(inputs.blocks)):
        for draw in range(len(parameters)):
            f = build_integrand(inputs, block, parameters[draw])
            maximum, _ = find_mode(f)
            output = to_pointer(points[draw, block])
            for index in range(proposals.shape[1]):
                proposal = proposals[draw, index]
                move_to_point(f, proposal)
                add_scaled(output, broadcast(1.0), f.work.x, f.size)
                output[0] = proposal[0] * math.exp(evaluate_integrand(f) - maximum)
                output = output + f.size
