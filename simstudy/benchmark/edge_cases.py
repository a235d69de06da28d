"""Modified cohorts for the contract, and detection of an estimator's writes to its input."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import wraps
from typing import Any

import numpy as np

from simstudy.core.arrays import Column, FloatArray, IntArray
from simstudy.core.cohort import Cohort, CohortTruth, Recurrences
from simstudy.core.step_function import StepFunction


def create_writable_copy(cohort: Cohort) -> Cohort:
    """Return a deep copy in which a write succeeds, so that it can be detected."""
    copy = replace(deepcopy(cohort.remove_truth()), truth=cohort.truth)
    for column in _collect_arrays(copy).values():
        column.flags.writeable = True
    return copy


def find_modified_fields(before: Cohort, after: Cohort) -> list[str]:
    """Return the fields that differ, as Python expressions such as `measurements['fev1']`."""
    old, new = _collect_arrays(before), _collect_arrays(after)
    arrays = [name for name in old | new if not _are_equal(old.get(name), new.get(name))]
    cached_tables = [name for name in ("visits", "patients") if name in vars(after)]
    return arrays or [n for n in cached_tables if not getattr(before, n).equals(getattr(after, n))]


def _are_equal(first: Column | None, second: Column | None) -> bool:
    if first is None or second is None:
        return False
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def _collect_arrays(value: object, path: str = "") -> dict[str, Column]:
    """Return the arrays in a cohort or a part of it, by their expressions."""
    parts: dict[str, object] = {}
    if isinstance(value, np.ndarray):
        return {path.removeprefix("."): value}
    if isinstance(value, dict):
        parts = {f"{path}[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, Cohort | Recurrences | StepFunction):
        parts = {f"{path}.{field.name}": getattr(value, field.name) for field in fields(value)}
    return {
        name: array
        for key, part in parts.items()
        for name, array in _collect_arrays(part, key).items()
    }


def permute_patients(cohort: Cohort, order: IntArray) -> Cohort:
    """Return the patients in `order`, with their ids and the order of their visits unchanged."""
    truth = cohort.truth and _PermutedTruth(cohort.truth, order)
    return replace(cohort.select_patients(order), truth=truth)


def censor_all_events(cohort: Cohort) -> Cohort:
    """Return a cohort with no information about the hazard ratios."""
    return replace(cohort, status=np.zeros_like(cohort.status))


@dataclass(frozen=True)
class _PermutedTruth:
    original: CohortTruth
    order: IntArray

    @property
    def generator(self) -> Any:
        return self.original.generator

    @property
    def latent(self) -> Callable[..., FloatArray]:
        @wraps(self.original.latent)  # its signature shows whether it takes a marker's name
        def evaluate_latent(patient: IntArray, *args: Any, **kwargs: Any) -> FloatArray:
            return self.original.latent(self.order[patient], *args, **kwargs)

        return evaluate_latent

    def risk(self, patient: IntArray, *args: Any, **kwargs: Any) -> Any:
        return self.original.risk(self.order[patient], *args, **kwargs)  # type: ignore[attr-defined]
