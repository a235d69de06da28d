"""Model matrices that can be evaluated again, at new times and for new patients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import product
from math import prod
from typing import Any, Self

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import Column, Columns, FloatArray, IntArray
from simstudy.core.step_function import Covariates, StepFunction
from simstudy.formula.expression import Expression
from simstudy.formula.factor import Factor
from simstudy.formula.parser import parse_formula

Product = tuple[tuple[Factor, int], ...]
"""A product of single columns of factors. The empty product is 1."""


class IndexedColumns(Mapping[str, Column]):
    """Per-row columns, and per-patient covariates that are indexed by patient on first access."""

    def __init__(self, covariates: Covariates, patient_index: IntArray, varying: Columns) -> None:
        self._covariates, self._patient_index = covariates, patient_index
        self._cache = dict(varying)

    def __getitem__(self, name: str) -> Column:
        if name not in self._cache:
            if isinstance(column := self._covariates[name], StepFunction):
                self._cache[name] = column.evaluate(self._patient_index, self._cache["time"])
            else:
                self._cache[name] = np.asarray(column)[self._patient_index]
        return self._cache[name]

    def __contains__(self, name: object) -> bool:
        return name in self._cache or name in self._covariates

    def __iter__(self) -> Iterator[str]:
        return iter({**self._covariates, **self._cache})

    def __len__(self) -> int:
        return len({**self._covariates, **self._cache})


def evaluate_products(products: tuple[Product, ...], data: Columns) -> list[Any]:
    """Return the value of each product: an array, or 1.0 for the empty one."""
    encoded: dict[Factor, list[Column]] = {}
    values = []
    for parts in products:
        for factor, _ in parts:
            if factor not in encoded:
                encoded[factor] = factor.encode_columns(data)
        columns = [encoded[factor][index] for factor, index in parts]
        values.append(reduce(np.multiply, columns) if columns else 1.0)
    return values


@dataclass(frozen=True)
class Design:
    """The right-hand side of a formula with its levels and knots. It holds no patient rows."""

    formula: str
    factors: tuple[Factor, ...]
    products: tuple[Product, ...]
    """The columns."""

    @classmethod
    def from_data(
        cls,
        formula: str,
        columns: Columns,
        intercept: bool = True,
        distinct_rows: Columns = frozendict(),
    ) -> Design:
        """Derive the columns that R's model.matrix() gives.

        Parameters
        ----------
        formula
            The right-hand side, such as ``time*severe + age``.
        columns
            The data, from which levels, knots and scales are derived.
        intercept
            If False, categories are coded against an intercept that is then left out, as in a
            Cox model.
        distinct_rows
            Some of `columns` without repeated rows, from which levels are derived more quickly.

        Returns
        -------
        Design

        Raises
        ------
        InputError
            If the formula is not allowed, or does not suit the data.
        """
        factors = []
        for expression in parse_formula(formula).expressions:
            is_available = all(map(distinct_rows.__contains__, expression.variables))
            is_enough = is_available and expression.coding in ("", "C")
            factors.append(Factor.from_data(expression, distinct_rows if is_enough else columns))
        return _create_design(formula, tuple(factors), intercept)

    def __hash__(self) -> int:
        return hash(self.formula)  # a key of several caches in every fit, so it must be cheap

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(
            ":".join(factor.names[index] for factor, index in parts) or "intercept"
            for parts in self.products
        )

    @cached_property
    def variables(self) -> tuple[str, ...]:
        names = (name for factor in self.factors for name in factor.expression.variables)
        return tuple(dict.fromkeys(names))

    def build_matrix(self, columns: Columns, rows: int | tuple[int, ...]) -> FloatArray:
        """Return the model matrix. Its last axis is the column, and each column is contiguous."""
        shape = (rows,) if isinstance(rows, int) else rows
        matrix = np.empty((len(self.products), *shape))
        self.fill_matrix(matrix, columns)
        return matrix.transpose(*range(1, matrix.ndim), 0)

    def fill_matrix(self, target: FloatArray, columns: Columns) -> None:
        """Write the model matrix into `target`, whose first axis is the column."""
        for index, values in enumerate(evaluate_products(self.products, columns)):
            target[index] = values

    def evaluate_over_time(
        self, covariates: Covariates, patient_index: IntArray, time: FloatArray
    ) -> FloatArray:
        """Return the model matrix at `patient_index` and `time`, which broadcast together."""
        shape = np.broadcast_shapes(np.shape(patient_index), np.shape(time))
        return self.build_matrix(IndexedColumns(covariates, patient_index, {"time": time}), shape)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values. Columns are listed, so they do not depend on the coding rules."""
        return {
            "formula": self.formula,
            "factors": [factor.to_dict() for factor in self.factors],
            "columns": [
                [[self.factors.index(factor), column] for factor, column in parts]
                for parts in self.products
            ],
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Invert `to_dict`."""
        factors = tuple(map(Factor.from_dict, saved["factors"]))
        products = tuple(
            tuple((factors[index], column) for index, column in parts) for parts in saved["columns"]
        )
        return cls(saved["formula"], factors, products)


@lru_cache(maxsize=256)
def _create_design(formula: str, factors: tuple[Factor, ...], intercept: bool) -> Design:
    """Apply R's contrast rule. It is cached, so that replicates share one design.

    A category drops its reference level if the rest of its term is empty or within an earlier
    term. Without an intercept, the first category keeps it.
    """
    terms = parse_formula(formula).terms
    replaces_intercept = intercept and () not in terms
    products: list[Product] = [()] if intercept and () in terms else []
    earlier_terms: list[set[Expression]] = [set()]
    for term in filter(None, terms):
        choices = []
        for factor in (factor for factor in factors if factor.expression in term):
            rest = set(term) - {factor.expression}
            # A single level is kept, for the estimator to refuse as constant.
            is_contrast = factor.is_categorical and len(factor.names) > 1
            if is_contrast and replaces_intercept:
                is_contrast = replaces_intercept = False
            is_contrast = is_contrast and any(rest <= earlier for earlier in earlier_terms)
            choices.append([(factor, index) for index in range(is_contrast, len(factor.names))])
        column_count = len(products) + prod(map(len, choices))
        limits.check_limit(
            limits.MAX_DESIGN_COLUMNS, column_count, "columns", "Shorten the formula."
        )
        # The factor that the formula names first varies fastest. Names keep the term's own order.
        for parts in product(*reversed(choices)):
            products.append(tuple(sorted(parts, key=lambda part: term.index(part[0].expression))))
        earlier_terms.append(set(term))
    return Design(formula, factors, tuple(products))


def _is_time_dependent(part: tuple[Factor, int]) -> bool:
    return "time" in part[0].expression.variables
