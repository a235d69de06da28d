"""The changes to a built-in generator under which an estimand or a parameter is 0."""

import re

from simstudy.core.estimands import Estimand, LinearContrast
from simstudy.core.protocols import Generator
from simstudy.simulation.cf import CysticFibrosis
from simstudy.simulation.lhs import LungHealthStudy

_COEFFICIENT_TABLES = ("marker", "hazard", "assoc")
_NO_TREATMENT_EFFECT = {"treatment.slope": 0.0, "treatment.share": 0.0, "treatment.rate_ratio": 1.0}


def find_null_values(generator: Generator, estimand: Estimand) -> dict[str, float]:
    """Return the scenario values of the null hypothesis, or none if they are unknown.

    They remove every effect of the arm for a comparison of arms, or else a contrast's terms.
    """
    if isinstance(generator, LungHealthStudy):
        is_arm_effect = not isinstance(estimand, LinearContrast) or all(
            "treated" in name for name in estimand.weights
        )
        return dict(_NO_TREATMENT_EFFECT) if generator.treatment and is_arm_effect else {}
    if not isinstance(generator, CysticFibrosis):
        return {}
    keys = [
        f"{table}.{name}"
        for table in _COEFFICIENT_TABLES
        for name, value in getattr(generator, table).items()
        if value is not False
    ]
    if isinstance(estimand, LinearContrast):
        return {key: 0.0 for key in keys if key in estimand.weights}
    arm = re.compile(rf"\b{re.escape(estimand.treatment)}\b")
    return {key: 0.0 for key in keys if arm.search(key)}
