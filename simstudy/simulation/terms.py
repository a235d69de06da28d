"""Named columns such as ``time:severe``, and their weighted sums over time."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import chain
from typing import Any

import numpy as np

from simstudy.core.arrays import BoolArray, Column, Columns, FloatArray, IntArray
from simstudy.core.errors import InputError
from simstudy.core.step_function import Covariates, StepFunction
from simstudy.formula import syntax
from simstudy.formula.break_points import find_individual_break_points, find_offset_times
from simstudy.formula.design import IndexedColumns
from simstudy.formula.expression import Expression
from simstudy.formula.factor import Factor
from simstudy.formula.parser import parse_terms
from simstudy.formula.syntax import Call, Constant, Name, Node


@dataclass(frozen=True)
class FactorColumn:
    """One column of one factor. `label` is a category's level or a spline's column number."""

    factor: Factor
    label: str = ""

    @property
    def text(self) -> str:
        return self.factor.expression.label

    @property
    def name(self) -> str:
        return f"{self.text}[{self.label}]" if self.label else self.text

    def evaluate(self, data: Columns, cache: dict[Factor, list[Any]]) -> Any:
        if self.label and self.factor.expression.coding in ("", "C"):
            return match_level(self.factor.expression.evaluate(data), self.label)
        if self.text == "time":
            return data["time"]
        if self.factor not in cache:
            cache[self.factor] = self.factor.encode_columns(data)
        return cache[self.factor][int(self.label or 1) - 1]


type Product = tuple[FactorColumn, ...]
"""The empty product is 1."""


@dataclass(frozen=True)
class ScenarioTerm:
    """A product of factor columns, named like the design column of a fit."""

    columns: Product = ()

    @cached_property
    def name(self) -> str:
        return ":".join(column.name for column in self.columns) or "intercept"

    @cached_property
    def time_varying(self) -> Product:
        return tuple(p for p in self.columns if "time" in p.factor.expression.variables)

    @cached_property
    def covariates(self) -> frozenset[str]:
        names = (name for column in self.columns for name in column.factor.expression.variables)
        return frozenset(names) - {"time"}

    @cached_property
    def breaks(self) -> frozenset[float]:
        """The break points, knots and centres of spikes that all patients share.

        `PanelIntegral` finds any others by subdivision. The term's constants are panel edges too:
        they often are its time scale, and the last digits of a seed's event times depend on them.
        """
        times: set[float] = set()
        for factor in (column.factor for column in self.time_varying):
            expression = factor.expression
            times.update(factor.knots, expression.break_points.times)
            times |= find_offset_times(expression.node) | _list_constants(expression.node)
        return frozenset(times)

    def find_individual_breaks(self, covariates: Columns) -> list[FloatArray]:
        """Return each patient's times of jumps such as that of ``I(time > start)``.

        Subdivision finds a kink, but could miss two jumps that lie between the same nodes.
        """
        nodes = self._nodes_with_jumps
        return [t for node in nodes for t in find_individual_break_points(node, covariates)[0]]

    @cached_property
    def _nodes_with_jumps(self) -> list[Node]:
        expressions = (column.factor.expression for column in self.time_varying)
        return [x.node for x in expressions if x.break_points.has_unlisted_jumps]

    @cached_property
    def power(self) -> float:
        """The power in t = s^power that smooths this term's roots and logarithms of time at 0."""
        roots = (column.factor.expression.node for column in self.time_varying)
        return max(map(_choose_power, chain(*map(syntax.iterate_nodes, roots))), default=1.0)


def _list_constants(node: Node) -> set[float]:
    """Return the numbers in `node`, other than exponents."""
    match node:
        case Constant(float(value)):
            return {value}
        case Call("**", [base, Constant()]):
            return _list_constants(base)
        case Call(_, arguments):
            return set().union(*map(_list_constants, arguments))
    return set()


def _choose_power(node: Node) -> float:
    match node:
        case Call("log" | "log2" | "log10", [Name("time"), *_]):
            return 8.0
        case Call("**", [_, Constant(float(exponent))]) if exponent.is_integer():
            return 1.0
        case Call("sqrt", _) | Call("**", [_, Constant() | Call("/", _)]):
            return 4.0
    return 1.0


def match_level(values: Column, label: str) -> BoolArray:
    """Return where `values` has the level `label`."""
    if values.dtype.kind in "OU":
        return np.asarray(values == label)
    label = {"FALSE": "0", "TRUE": "1"}.get(label, label)
    if not re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", label):
        raise InputError(f"'{label}' cannot be a level of a covariate that holds numbers.")
    return np.asarray(np.real(values) == float(label))


@lru_cache(maxsize=1024)
def parse_term(name: str) -> ScenarioTerm:
    """Parse a column's name, such as ``time:site[north]``."""
    if name in ("intercept", ""):
        return ScenarioTerm()
    columns = tuple(_parse_column(part) for part in syntax.split_name(name))
    if repeated := [column.text for column in columns if columns.count(column) > 1]:
        raise InputError(f"'{name}' repeats a factor. Write I({repeated[0]}^2) for a square.")
    return ScenarioTerm(columns)


def _parse_column(part: str) -> FactorColumn:
    match_result = re.fullmatch(r"(.*\)|\w+)\[(.+)\]", part)
    text, label = match_result.groups() if match_result else (part, "")
    terms, node = parse_terms(text), syntax.parse_syntax(text)
    if len(terms) != 2 or syntax.is_operator(node):
        raise InputError(f"'{part}' must be one column, such as time, I(time^2) or site[north].")
    expression = Expression.parse(terms[1][0].label)
    if expression.coding in ("", "C"):
        if expression.coding and not label:
            raise InputError(f"Name one level of '{part}', as in {part}[2].")
        return FactorColumn(Factor(expression), label)
    if expression.needs_data:
        raise InputError(
            f"'{text}' would differ between cohorts. Fix its constants, as in "
            "ns(time, knots=[2], bounds=[0, 5]), poly(time, 2, raw=TRUE) or scale(age, 18, 10)."
        )
    column = FactorColumn(Factor.from_data(expression, {}), label)
    if column.name not in column.factor.names:
        raise InputError(
            f"'{text}' has {len(column.factor.names)} columns. Give a list of as many values."
        )
    return column


def _evaluate_product(columns: Product, data: Columns, cache: dict[Factor, list[Any]]) -> Any:
    return reduce(np.multiply, (column.evaluate(data, cache) for column in columns))


class TermSum:
    """A weighted sum of terms. A weight is one number, or one for each patient."""

    def __init__(
        self, weights: Iterable[tuple[ScenarioTerm, Any]], covariates: Covariates, size: int
    ) -> None:
        self.covariates = covariates
        self.weights: dict[Product, FloatArray] = {(): np.zeros(size)}
        fixed = {name: x for name, x in covariates.items() if not isinstance(x, StepFunction)}
        for term, weight in weights:
            varying = tuple(
                column
                for column in term.columns
                if not fixed.keys() >= set(column.factor.expression.variables)
            )
            if constant := tuple(column for column in term.columns if column not in varying):
                weight = weight * _evaluate_product(constant, fixed, {})
            self.weights[varying] = self.weights.get(varying, np.zeros(size)) + weight

    def evaluate(self, patient: IntArray, time: Any) -> Any:
        """Return the sum. Arguments broadcast; a constant sum has the shape of `patient`."""
        data = IndexedColumns(self.covariates, patient, {"time": time})
        cache: dict[Factor, list[Any]] = {}
        total = self.weights[()][patient]
        for columns, weight in self.weights.items():
            if columns:
                total = total + weight[patient] * _evaluate_product(columns, data, cache)
        return total

    def differentiate(self, patient: IntArray, time: FloatArray) -> Any:
        """Return the derivative in time by complex-step differentiation."""
        data = IndexedColumns(self.covariates, patient, {"time": time + 1e-100j})
        cache: dict[Factor, list[Any]] = {}
        total = np.zeros(np.shape(patient))
        for columns, weight in self.weights.items():
            if [column.name for column in columns] == ["time"]:
                total = total + weight[patient]
            elif columns:
                derivative = np.imag(_evaluate_product(columns, data, cache)) * 1e100
                total = total + weight[patient] * derivative
        return total


def drop_zeros(weights: Mapping[ScenarioTerm, float]) -> dict[ScenarioTerm, float]:
    return {term: weight for term, weight in weights.items() if weight}
