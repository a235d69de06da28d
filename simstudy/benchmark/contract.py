"""The behaviour required of every estimator, apart from its accuracy. It takes about five fits."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import count
from typing import Any

import numpy as np

from simstudy.benchmark import edge_cases
from simstudy.benchmark.suite import DEFAULT_SUITE, Suite, load_suite
from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.errors import FitError, SimstudyError, format_list
from simstudy.core.fit import Fit
from simstudy.core.protocols import Estimator
from simstudy.plugins import load_estimator, serialize_for_workers
from simstudy.plugins.conversion import INVALID_RESULT_REASON
from simstudy.plugins.estimands import EstimandAnalysis
from simstudy.plugins.estimators import create_estimator_input
from simstudy.plugins.parameter_names import NAME_PATTERN
from simstudy.plugins.references import describe_error
from simstudy.plugins.serialization import is_built_in
from simstudy.runner.pool import WorkerPool, WorkerStoppedError
from simstudy.runner.worker import SetStep, TaskHandler
from simstudy.study.load import StudySource

_MAX_ATTEMPT_COUNT = 10
"""Cohorts to try for one successful fit. The failure rate itself is gated by the suite."""
_REPEAT_TOLERANCE, _ROW_ORDER_TOLERANCE = 1e-9, 0.01
"""In SEs. Another row order changes the rounding, and hence where an optimiser stops."""
_TYPO_SIMILARITY = 0.85
"""Matches assoc.vlaue, but not marker.time:severe or assoc.slope."""
_NAMING_HINT = (
    "FEV1's log hazard ratio is 'assoc.value' and its slope 'marker.time'. Others start with "
    "marker., hazard., assoc., baseline., sd. or corr., and anything else with extra."
)


@dataclass(frozen=True)
class ClauseResult:
    """The result of one clause of the contract.

    Attributes
    ----------
    check
        The name of the clause.
    problem
        The violation and its remedy; empty if the clause passed.
    """

    check: str
    problem: str = ""

    @property
    def passed(self) -> bool:
        return not self.problem


def check_contract(
    estimator: object,
    options: Mapping[str, Any] | None = None,
    *,
    suite: StudySource = DEFAULT_SUITE,
) -> list[ClauseResult]:
    """Test an estimator against each clause of the contract, in the current process.

    Parameters
    ----------
    estimator, options, suite
        As for `simstudy.check`.

    Returns
    -------
    list of ClauseResult
        One for each clause, or only the first if no fit succeeds.

    Raises
    ------
    InputError
        If the estimator cannot be loaded with `options`.
    """
    return list(evaluate_clauses(load_estimator(estimator, options), load_suite(suite)))


def assert_contract(
    estimator: object,
    options: Mapping[str, Any] | None = None,
    *,
    suite: StudySource = DEFAULT_SUITE,
) -> None:
    """Assert that an estimator satisfies the contract, for use in a test suite.

    Parameters
    ----------
    estimator, options, suite
        As for `simstudy.check`.

    Raises
    ------
    AssertionError
        With the name and problem of each violated clause.
    InputError
        If the estimator cannot be loaded with `options`.
    """
    __tracebackhide__ = True
    clauses = check_contract(estimator, options, suite=suite)
    if failed := [clause for clause in clauses if not clause.passed]:
        raise AssertionError("\n".join(f"{clause.check}: {clause.problem}" for clause in failed))


def evaluate_clauses(
    estimator: Estimator, suite: Suite, on_fit: Callable[[], None] = lambda: None
) -> Iterator[ClauseResult]:
    """Yield the result of each clause, stopping after the first if no fit succeeds."""
    tester = _ContractTester(estimator, suite, on_fit)
    for name, check_clause in CLAUSES.items():
        yield (result := ClauseResult(name, check_clause(tester)))
        if name == "gives estimates" and not result.passed:
            return


def check_contract_in_worker(
    estimator: Estimator, suite: Suite, time_limit: float
) -> list[ClauseResult]:
    """Report a crash, or a fit that exceeds `time_limit` seconds, as a violated clause."""
    # The worker needs only the first case. Loading the comparators would import their code.
    study = replace(
        suite.study,
        scenarios=suite.study.scenarios[:1],
        estimators={"estimator": estimator},
        measures={},
        source={},
    )
    payload = serialize_for_workers((estimator, replace(suite, study=study)), "the estimator")
    results: list[ClauseResult] = []
    with closing(WorkerPool(_create_task_handler, time_limit)) as pool:
        try:  # `+=` keeps the results that precede an error
            results += pool.run_task(payload)
        except WorkerStoppedError as error:
            clause = list(CLAUSES)[len(results)]
            problem = "The estimator ended its process, by a crash or by calling exit."
            if error.timed_out:
                problem = f"A fit exceeded the time limit of {time_limit:g} s."
            context = " The cohort had no events." if clause == "fails cleanly" else ""
            results.append(ClauseResult(clause, problem + context))
    return results


def _create_task_handler() -> TaskHandler:
    def handle_task(payload: bytes, set_step: SetStep) -> Iterator[ClauseResult]:
        steps = count(1)
        estimator, suite = pickle.loads(payload)
        return evaluate_clauses(estimator, suite, lambda: set_step(next(steps)))

    return handle_task


class _ContractTester:
    """Each `check_` method returns its clause's problem, or an empty string.

    `check_gives_estimates` runs first, and sets `cohort`, `seed` and `first_fit`.
    """

    def __init__(self, estimator: Estimator, suite: Suite, on_fit: Callable[[], None]) -> None:
        self.estimator = estimator
        self.suite = suite
        self.on_fit = on_fit
        self.modified_fields: list[str] = []

    def try_fit(self, cohort: Cohort, stream: int = 0) -> Fit | BaseException:
        copy = edge_cases.create_writable_copy(create_estimator_input(self.estimator, cohort))
        self.on_fit()
        try:
            with warnings.catch_warnings(action="ignore"):
                rng = np.random.default_rng([self.seed, stream])
                fit = self.estimator.fit(copy, rng)
                if not fit.converged:
                    return FitError(fit.reason or "not converged")
                analysis = EstimandAnalysis(self.estimator, fit, cohort, rng)
                return analysis.extend_fit(self.suite.study.settings.estimands).fit
        except (Exception, SystemExit) as error:
            return error
        finally:
            self.modified_fields += edge_cases.find_modified_fields(cohort, copy)

    def compute_distance(self, fit: Fit | BaseException) -> FloatArray:
        """Return absolute differences from the summary of `first_fit`; infinite where missing."""
        expected, names = self.first_fit.summary.to_numpy(), list(self.first_fit.parameters)
        if isinstance(fit, BaseException) or set(fit.parameters) != set(names):
            return np.full(expected.shape, np.inf)
        actual = fit.summary.loc[names].to_numpy()
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(np.abs(expected - actual), nan=np.inf, posinf=np.inf)
        is_extra = np.char.startswith(names, "extra.")[:, None]  # such as a timing
        is_equal = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        return np.where(is_equal | is_extra, 0.0, distance)

    @property
    def scale(self) -> FloatArray:
        """Each parameter's SE or, if it has none, a tenth of its magnitude."""
        fit = self.first_fit
        return np.where(fit.se > 0, fit.se, np.nan_to_num(np.abs(fit.estimate)) / 10)[:, None]

    def describe_difference(self, fit: Fit | BaseException, tolerance: FloatArray) -> str:
        """Describe the first difference from `first_fit` that exceeds `tolerance`, if any."""
        if isinstance(fit, BaseException):
            return f"the fit failed ({_format_exception(fit)})"
        if set(fit.parameters) != set(self.first_fit.parameters):
            return "the fit returned different parameters"
        for row, column in np.argwhere(self.compute_distance(fit) > tolerance):
            name, field = self.first_fit.parameters[row], fit.summary.columns[column]
            old, new = self.first_fit.summary.loc[name, field], fit.summary.loc[name, field]
            return f"{name}'s {field} changed from {old:.8g} to {new:.8g}"
        return ""

    def check_gives_estimates(self) -> str:
        for replicate in range(1, _MAX_ATTEMPT_COUNT + 1):
            self.cohort = self.suite.study.simulate_cohort(replicate=replicate)
            self.seed = replicate
            result = self.try_fit(self.cohort)
            if isinstance(result, Fit):
                self.first_fit: Fit = result
                return ""
            if isinstance(result, FitError) and result.reason == INVALID_RESULT_REASON:
                return result.detail
            message = _format_exception(result)
        return f"The fit failed on all {_MAX_ATTEMPT_COUNT} easy cohorts. Last error: {message}"

    def check_names(self) -> str:
        names = self.first_fit.parameters
        missing = [name for name in self.suite.parameters if name not in names]
        for name in names:
            if name in self.suite.parameters or is_built_in(self.estimator):
                continue
            matches = get_close_matches(name.lower(), missing, n=1, cutoff=_TYPO_SIMILARITY)
            if matches or not NAME_PATTERN.fullmatch(name):
                hint = f"Did you mean '{matches[0]}'?" if matches else _NAMING_HINT
                return f"'{name}' is not a valid parameter name. {hint}"
        if len(missing) == len(self.suite.parameters):
            return (
                f"It returns {format_list(names)}, but the suite needs {' or '.join(missing)}. "
                "Return one of them, or choose another `suite`."
            )
        return ""

    def check_standard_errors(self) -> str:
        table = self.first_fit.summary
        for name, (estimate, _, lower, upper) in table[
            table.index.isin(self.suite.parameters)
        ].iterrows():
            if not np.isfinite(estimate):
                return f"{name} is {estimate}. Omit parameters that are not estimated."
            if np.isnan(lower):
                return f"{name} has no SE or interval. Return (estimate, se) with 0 < se < inf."
            if not lower <= estimate <= upper or not 0 < upper - lower < np.inf:
                return f"{name} is {estimate:.4g}, but its interval is {lower:.4g} to {upper:.4g}."
        return ""

    def check_repeatability(self) -> str:
        # A fit of another cohort exposes retained state.
        self.try_fit(self.suite.study.simulate_cohort(replicate=_MAX_ATTEMPT_COUNT + 1))
        change = self.describe_difference(self.try_fit(self.cohort), _REPEAT_TOLERANCE * self.scale)
        return change and (
            f"On the same cohort with the same seed, {change}. Draw random numbers only from "
            "rng (or SEED, in a command), and keep no state between fits."
        )

    def check_row_order(self) -> str:
        order = np.random.default_rng(0).permutation(len(self.cohort))
        shuffled_fit = self.try_fit(edge_cases.permute_patients(self.cohort, order))
        tolerance = _ROW_ORDER_TOLERANCE * self.scale
        if self.describe_difference(shuffled_fit, tolerance):
            # For a bootstrap, shuffling acts as a new seed, so allow ten times a seed's effect.
            distances = [self.compute_distance(self.try_fit(self.cohort, i)) for i in range(1, 7)]
            finite = [distance for distance in distances if np.isfinite(distance).any()]
            if isinstance(shuffled_fit, BaseException) and len(finite) < len(distances):
                return ""
            tolerance = tolerance + 10 * np.max(finite, axis=0, initial=0)
        change = self.describe_difference(shuffled_fit, tolerance)
        return change and f"With shuffled patients, {change}. Join tables on id, not by position."

    def check_clean_failure(self) -> str:
        result = self.try_fit(edge_cases.censor_all_events(self.cohort))
        remedy = 'Raise simstudy.FitError("no events") instead.'
        if isinstance(result, SystemExit):
            return f"With no events, it tried to exit the process. {remedy}"
        if isinstance(result, Fit):
            for key, estimate in zip(result.keys, result.estimate, strict=True):
                # Dropout and visits, as in assoc.dropout.value, still have events.
                is_event_term = not key.process and "." not in key.term
                if key.is_hazard_coefficient and is_event_term and np.isfinite(estimate):
                    return f"With no events, it returned {key.name} = {estimate:.4g}. {remedy}"
        return ""

    def check_input_unmodified(self) -> str:
        fields = [f"cohort.{name}" for name in dict.fromkeys(self.modified_fields)]
        return f"It modified {format_list(fields)}. Modify a .copy() instead." if fields else ""


def _format_exception(error: BaseException) -> str:
    return str(error) if isinstance(error, SimstudyError) else describe_error(error)


CLAUSES = {
    "gives estimates": _ContractTester.check_gives_estimates,
    "valid names": _ContractTester.check_names,
    "valid SEs": _ContractTester.check_standard_errors,
    "repeatable": _ContractTester.check_repeatability,
    "ignores row order": _ContractTester.check_row_order,
    "fails cleanly": _ContractTester.check_clean_failure,
    "leaves its input alone": _ContractTester.check_input_unmodified,
}
BLOCKING_CLAUSES = ("gives estimates", "valid names")
"""The suite cannot run if one of these is violated."""
