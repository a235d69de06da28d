"""The coarsest quadrature rule that is accurate over a posterior, which takes many evaluations."""

from collections.abc import Iterator

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.estimators.joint.optimizer import JointMaximum
from simstudy.likelihood.joint import JointLikelihood
from simstudy.likelihood.kernel import GRADIENT, HESSIAN, VALUE
from simstudy.likelihood.rules import select_rules
from simstudy.numerics.newton import NewtonState


class CorrectedLikelihood:
    """A likelihood under a coarse rule, less the part of its error that is linear near `centre`.

    The error is measured against `reference`, the same likelihood under a finer rule. The rows of
    `steps` are finite-difference steps that span the parameter space.
    """

    def __init__(
        self,
        coarse: JointLikelihood,
        reference: JointLikelihood,
        centre: FloatArray,
        steps: FloatArray,
    ) -> None:
        self._coarse, self._reference, self._centre = coarse, reference, centre
        gradient = reference.evaluate(centre, GRADIENT).gradient
        self._gradient_correction = gradient - coarse.evaluate(centre, GRADIENT).gradient
        # The rule's nodes move with theta, so its gradient is not the slope of its value.
        differences = [
            coarse.evaluate(centre + step, VALUE).value
            - coarse.evaluate(centre - step, VALUE).value
            for step in steps
        ]
        self._slope_correction = gradient - np.linalg.solve(steps, np.array(differences) / 2)

    def evaluate(self, theta: FloatArray, order: int = HESSIAN) -> NewtonState:
        state = self._coarse.evaluate(theta, order)
        state.value += float(self._slope_correction @ (theta - self._centre))
        state.gradient += self._gradient_correction
        return state

    def measure_errors(self, thetas: FloatArray) -> FloatArray:
        """Return the relative error of the likelihood at each row, up to a constant factor."""
        log_ratios = [
            self._reference.evaluate(theta, VALUE).value - self.evaluate(theta, VALUE).value
            for theta in thetas
        ]
        errors: FloatArray = np.abs(np.expm1(np.array(log_ratios) - np.nanmedian(log_ratios)))
        return np.nan_to_num(errors, nan=1.0)


def iterate_likelihoods(
    maximum: JointMaximum, min_nodes: int, centre: FloatArray, steps: FloatArray
) -> Iterator[CorrectedLikelihood]:
    """Yield ever finer rules. No reference is coarser than the rule of `maximum`."""
    data = maximum.likelihood.data
    # That of `maximum` keeps coarser rules for patients who need no more near its estimate.
    reference = JointLikelihood(data, maximum.likelihood.rule, centre)
    rules = select_rules(data.rank, min_nodes)
    for index, rule in enumerate(rules[:-1]):
        if rule == reference.rule:
            coarse = reference
            reference = JointLikelihood(data, rules[index + 1], centre)
        else:
            coarse = JointLikelihood(data, rule, centre)
        yield CorrectedLikelihood(coarse, reference, centre, steps)
