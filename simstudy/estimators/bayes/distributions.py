"""The prior distributions that a user can name, as in ``normal(0, 1)``."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError, suggest_choice


class _PriorFamily(NamedTuple):
    argument_names: tuple[str, ...]
    """All but "location" must be positive."""
    log_density: Callable[..., FloatArray]
    """Up to a constant, as a function of the values and then the arguments."""
    support: tuple[float, float] = (-math.inf, math.inf)


LKJ = "lkj"
_FAMILIES = {
    "normal": _PriorFamily(
        ("location", "scale"), lambda x, location, scale: -(((x - location) / scale) ** 2) / 2
    ),
    "student_t": _PriorFamily(
        ("df", "location", "scale"),
        lambda x, df, location, scale: -(df + 1) / 2 * np.log1p(((x - location) / scale) ** 2 / df),
    ),
    "lognormal": _PriorFamily(
        ("location", "scale"),
        lambda x, location, scale: -np.log(x) - ((np.log(x) - location) / scale) ** 2 / 2,
        support=(0.0, math.inf),
    ),
    "gamma": _PriorFamily(
        ("shape", "rate"),
        lambda x, shape, rate: (shape - 1) * np.log(x) - rate * x,
        support=(0.0, math.inf),
    ),
    "beta": _PriorFamily(
        ("shape1", "shape2"),
        lambda x, shape1, shape2: (shape1 - 1) * np.log(x) + (shape2 - 1) * np.log1p(-x),
        support=(0.0, 1.0),
    ),
    LKJ: _PriorFamily(("shape",), lambda x, shape: (shape - 1) * np.log1p(-(x**2))),
}


class PriorDistribution(NamedTuple):
    """A family with its arguments. On a bounded parameter, it is truncated to the valid range."""

    name: str
    arguments: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> PriorDistribution:
        """Read a call such as ``student_t(3, 0, 2.5)``, or raise `InputError`."""
        match = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text)
        if not match:
            raise InputError(f"write a prior as in 'normal(0, 1)'; got {text!r}.")
        name = match[1]
        if name not in _FAMILIES:
            raise InputError(f"there is no prior '{name}'. {suggest_choice(name, _FAMILIES)}")
        names = _FAMILIES[name].argument_names
        try:
            arguments = dict(zip(names, map(float, match[2].split(",")), strict=True))
        except ValueError:
            raise InputError(
                f"write {name}({', '.join(names)}) with numbers; got {text!r}."
            ) from None
        for argument, value in arguments.items():
            if not math.isfinite(value):
                raise InputError(f"in {text!r}, {argument} must be finite.")
            if value <= 0 and argument != "location":
                raise InputError(f"in {text!r}, {argument} must be above 0.")
        return cls(name, tuple(arguments.values()))

    @property
    def support(self) -> tuple[float, float]:
        return _FAMILIES[self.name].support

    def compute_log_density(self, values: FloatArray) -> FloatArray:
        """Return the log density up to a constant. That of LKJ is for a single correlation."""
        return _FAMILIES[self.name].log_density(values, *self.arguments)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{value:.4g}' for value in self.arguments)})"
