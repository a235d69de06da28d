"""Log baseline hazards. A new one is a subclass of `Baseline` and an entry in `BASELINES`."""

from bisect import bisect
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError
from simstudy.numerics.restricted_cubic import evaluate_restricted_cubic

MAX_KNOTS = 30
INTERCEPT, LINEAR_TIME, LOG_TIME = "intercept", "time", "log_time"

type Knots = int | tuple[float, ...] | None
"""A number of inner knots, their times, or None for a number that suits the events."""


@dataclass(frozen=True)
class Baseline:
    """log h0(t) as a linear combination of named columns."""

    name: ClassVar[str]
    knots: tuple[float, ...] = ()
    flat_until: float = 0.0
    """Before this time the columns in log time keep their value at it."""

    @classmethod
    def validate_knots(cls, knots: int | tuple[float, ...]) -> None:
        raise ValueError(f"knots need a piecewise or spline baseline, not {cls.name}.")

    @classmethod
    def from_events(cls, knots: Knots, event_times: FloatArray, event_count: int) -> Self:
        """Choose knots for `event_times`. `event_count` is that of the smallest stratum."""
        return cls()

    @property
    def column_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def level_names(self) -> tuple[str, ...]:
        """The columns that sum to 1."""
        return (INTERCEPT,)

    @property
    def break_points(self) -> tuple[float, ...]:
        """The times at which quadrature is split."""
        return ()

    def evaluate_columns(self, time: FloatArray) -> dict[str, FloatArray]:
        """Return the columns other than `INTERCEPT` and `LINEAR_TIME`, which associations share."""
        return {}


class ExponentialBaseline(Baseline):
    name, column_names = "exponential", (INTERCEPT,)


class GompertzBaseline(Baseline):
    name, column_names = "gompertz", (INTERCEPT, LINEAR_TIME)


class WeibullBaseline(Baseline):
    name = "weibull"

    @property
    def column_names(self) -> tuple[str, ...]:
        return INTERCEPT, LOG_TIME, *(f"spline{index}" for index in range(1, len(self.knots) - 1))

    @property
    def break_points(self) -> tuple[float, ...]:
        inner_knots = self.knots[1:-1]  # little time at risk lies beyond the boundary knots
        return (self.flat_until, *inner_knots) if self.flat_until else inner_knots

    def evaluate_columns(self, time: FloatArray) -> dict[str, FloatArray]:
        log_time = np.log(np.maximum(time, self.flat_until or 1e-300))
        splines = evaluate_restricted_cubic(log_time, np.log(self.knots)) if self.knots else []
        return dict(zip(self.column_names[1:], [log_time, *splines], strict=True))


class _KnottedBaseline(Baseline):
    event_thresholds: ClassVar[tuple[int, ...]]
    """The event counts from which the default has one more inner knot."""

    @classmethod
    def validate_knots(cls, knots: int | tuple[float, ...]) -> None:
        if not 0 <= (knots if isinstance(knots, int) else len(knots)) <= MAX_KNOTS:
            raise ValueError(f"give from 0 to {MAX_KNOTS} knots.")
        if isinstance(knots, tuple) and any(b <= a for a, b in pairwise((0, *knots))):
            raise ValueError("knots must be positive times, in increasing order.")

    @classmethod
    def from_events(cls, knots: Knots, event_times: FloatArray, event_count: int) -> Self:
        if isinstance(knots, tuple):
            return cls(knots)
        if not len(event_times):
            raise InputError(
                f"Without data, a {cls.name} baseline needs `knots` as a list of times."
            )
        inner_count = bisect(cls.event_thresholds, event_count) if knots is None else knots
        ranks = (len(event_times) - 1) * np.arange(inner_count + 2) // (inner_count + 1)
        return cls(cls.select_knots(np.sort(event_times)[ranks].tolist()))

    @staticmethod
    def select_knots(quantiles: list[float]) -> tuple[float, ...]:
        """Choose from equally spaced quantiles of the event times, which include both extremes."""
        raise NotImplementedError


class SplineBaseline(_KnottedBaseline, WeibullBaseline):
    """The Weibull plus a restricted cubic spline in log time."""

    name, event_thresholds = "spline", (30, 100, 300, 1000)

    @classmethod
    def validate_knots(cls, knots: int | tuple[float, ...]) -> None:
        super().validate_knots(knots)
        if isinstance(knots, tuple) and len(knots) < 3:
            raise ValueError("a spline's knots are two boundaries and at least one between.")

    @staticmethod
    def select_knots(quantiles: list[float]) -> tuple[float, ...]:
        return tuple(sorted(set(quantiles))) if len(set(quantiles)) > 2 else ()


class PiecewiseBaseline(_KnottedBaseline):
    """A constant on each interval between knots, closed on the right."""

    name, event_thresholds = "piecewise", (20, 50, 100, 200, 400, 800)

    @staticmethod
    def select_knots(quantiles: list[float]) -> tuple[float, ...]:
        return tuple(sorted(set(quantiles[1:]) - {quantiles[-1]}))

    @property
    def column_names(self) -> tuple[str, ...]:
        return tuple(f"piece{index + 1}" for index in range(len(self.knots) + 1))

    level_names = column_names

    @property
    def break_points(self) -> tuple[float, ...]:
        return self.knots

    def evaluate_columns(self, time: FloatArray) -> dict[str, FloatArray]:
        piece = np.searchsorted(self.knots, time)
        return {name: 1.0 * (piece == index) for index, name in enumerate(self.column_names)}


BASELINES: dict[str, type[Baseline]] = {
    baseline.name: baseline
    for baseline in (
        ExponentialBaseline,
        WeibullBaseline,
        GompertzBaseline,
        PiecewiseBaseline,
        SplineBaseline,
    )
}
