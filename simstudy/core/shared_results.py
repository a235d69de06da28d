"""Sharing intermediate results among the estimators that a run applies to one cohort."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from functools import wraps
from typing import Any, NamedTuple, cast

from simstudy.core.cohort import Cohort

_DATA_FIELDS = tuple(field.name for field in fields(Cohort) if field.name != "truth")


class _SharedResult(NamedTuple):
    key: tuple[object, ...]
    value: object
    seconds: float


class SharedResults:
    """The results that are computed from one `cohort`, with the time that each took."""

    def __init__(self, cohort: Cohort) -> None:
        self._cohort = cohort
        self._results: list[_SharedResult] = []
        self.saved_seconds = 0.0
        """The time that reused results have saved since `activate` was last entered."""

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the methods that have `share_within_replicate` use these results."""
        self.saved_seconds = 0.0
        token = _active_results.set(self)
        try:
            yield
        finally:
            _active_results.reset(token)

    def get_result(self, method: Callable[..., object], options: Any, cohort: Cohort) -> object:
        """Return ``method(options, cohort)``, computed once if `cohort` holds the shared data."""
        if any(getattr(cohort, name) is not getattr(self._cohort, name) for name in _DATA_FIELDS):
            return method(options, cohort)
        key = method, type(options), vars(options)
        for result in self._results:
            if result.key == key:
                self.saved_seconds += result.seconds
                return result.value
        start_time = time.perf_counter()
        value = method(options, cohort)
        self._results.append(_SharedResult(key, value, time.perf_counter() - start_time))
        return value


_active_results: ContextVar[SharedResults | None] = ContextVar("shared_results", default=None)


def share_within_replicate[OptionsT, ResultT](
    method: Callable[[OptionsT, Cohort], ResultT],
) -> Callable[[OptionsT, Cohort], ResultT]:
    """Decorate a method whose result depends only on the options and the cohort's data.

    In a run, estimators with equal options then share its result, which they must not modify.
    """

    @wraps(method)
    def call_method(options: OptionsT, cohort: Cohort) -> ResultT:
        if (results := _active_results.get()) is None:
            return method(options, cohort)
        return cast("ResultT", results.get_result(method, options, cohort))

    return call_method
