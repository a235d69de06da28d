"""Minus the log density of a measurement, up to terms that are linear in its predictors."""

import math
from enum import IntEnum
from typing import NamedTuple

from simstudy.numerics.jit import compile_subroutine
from simstudy.numerics.simd import SimdVector, broadcast, select_max

_MIN_NORMAL_DEVIATE = -19.0  # below it the normal tail is its asymptote, to within 0.3%
_MIN_MAJORIZER_RATIO = 0.6  # a curvature above half of a majorizer's makes every step an ascent


class LossFunction(IntEnum):
    """A function of s, a measurement's linear predictor over its scale."""

    SQUARE = 0
    """s^2 / 2, for a normal error."""
    LOG_SQUARE = 1
    """log(1 + s^2), for Student's t."""
    LOG_TAIL = 2
    """-log Phi(s), for a normal value past a detection limit."""
    SOFTPLUS = 3
    """log(1 + exp(s)), for a binomial or negative binomial count."""
    EXPONENTIAL = 4
    """exp(s), for a Poisson count."""


class Loss(NamedTuple):
    value: SimdVector
    slope: SimdVector
    curvature: SimdVector
    search_curvature: SimdVector
    """A positive substitute for `curvature`, with the sign of the third derivative."""


@compile_subroutine
def evaluate_loss(function: int, s: SimdVector) -> Loss:
    one = broadcast(1.0)
    if function == LossFunction.SQUARE.value:
        return Loss(s * s / 2.0, s, one, one)
    if function == LossFunction.LOG_SQUARE.value:
        majorizer = 2.0 / (1.0 + s * s)
        curvature = majorizer * (majorizer - 1.0)
        search_curvature = select_max(curvature, _MIN_MAJORIZER_RATIO * majorizer)
        return Loss(math.log(1.0 + s * s), majorizer * s, curvature, search_curvature)
    if function == LossFunction.LOG_TAIL.value:
        clipped = select_max(s, _MIN_NORMAL_DEVIATE)
        excess_ratio = select_max(s / _MIN_NORMAL_DEVIATE, 1.0)
        tail = math.erfc(-math.sqrt(0.5) * clipped) / 2.0
        mills_ratio = math.exp(-0.5 * clipped * clipped) / (math.sqrt(math.tau) * tail)
        value = (s * s - clipped * clipped) / 2.0 - math.log(tail / excess_ratio)
        curvature = mills_ratio * (mills_ratio + clipped)
        return Loss(value, -mills_ratio * excess_ratio, curvature, -curvature)
    if function == LossFunction.SOFTPLUS.value:
        odds = math.exp(math.copysign(s, -one))  # of the less probable outcome
        complement = 1.0 / (1.0 + odds)
        probability = 0.5 + math.copysign(complement - 0.5, s)
        curvature = odds * complement * complement
        value = select_max(s, 0.0) + math.log(1.0 + odds)
        return Loss(value, probability, curvature, math.copysign(curvature, -s))
    rate = math.exp(s)
    return Loss(rate, rate, rate, rate)
