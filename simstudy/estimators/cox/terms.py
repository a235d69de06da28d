"""The terms of a Cox model: the columns of a hazard formula, and those of the markers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from simstudy.core.arrays import FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.parameters import ParameterKey
from simstudy.estimators.cox.columns import Intervals, TimeDependentColumn, Trajectory
from simstudy.estimators.formulas import build_hazard_design
from simstudy.formula.design import IndexedColumns, Product, evaluate_products

_MIN_RESIDUAL_PROPORTION = 1e-10  # of a column's sum of squares; below it, the column is redundant


@dataclass(frozen=True, eq=False)
class CoxTerms:
    """The covariates of a Cox model. `keys` has the order in which they are reported."""

    keys: tuple[ParameterKey, ...]
    fixed: FloatArray
    """A row for each risk period, and a column for each key that is not in `varying`."""
    varying: Mapping[ParameterKey, TimeDependentColumn] = field(default_factory=dict)
    absorbed: tuple[str, ...] = ()
    """The columns that are omitted because they depend on time alone."""

    @classmethod
    def from_formula(cls, cohort: Cohort, formula: str) -> Self:
        """Evaluate a hazard formula, with one risk period for each patient of `cohort`."""
        design, matrix = build_hazard_design(cohort, formula)
        keys, fixed_indices, absorbed = [], [], []
        varying = {}
        for index, (name, product) in enumerate(zip(design.names, design.products, strict=True)):
            variables = get_product_variables(product)
            if variables == {"time"}:
                absorbed.append(name)
                continue
            keys.append(ParameterKey("hazard", name))
            if variables.isdisjoint({"time", *cohort.covariate_paths}):
                fixed_indices.append(index)
            else:
                bind = partial(_bind_product, product, cohort)
                factors = [factor for factor, _ in product]
                varying[keys[-1]] = TimeDependentColumn.from_factors(bind, factors, cohort)
        return cls(tuple(keys), matrix[: len(cohort), fixed_indices], varying, tuple(absorbed))

    def add_markers(self, markers: Mapping[str, TimeDependentColumn]) -> CoxTerms:
        """Return these terms, followed by a current-value association for each marker."""
        columns = dict(zip(list_association_keys(markers), markers.values(), strict=True))
        varying = {**self.varying, **columns}
        return CoxTerms((*self.keys, *columns), self.fixed, varying, self.absorbed)


def list_association_keys(markers: Collection[str]) -> list[ParameterKey]:
    """Return the key of each marker's coefficient. A single marker is not named in it."""
    return [ParameterKey("assoc", "value", marker=x if len(markers) > 1 else "") for x in markers]


def get_product_variables(product: Product) -> set[str]:
    """Return the variables that a design column reads."""
    return {variable for factor, _ in product for variable in factor.expression.variables}


def select_independent_columns(basis: FloatArray, candidates: FloatArray) -> list[int]:
    """Return the indices of the `candidates` that `basis` and the earlier ones do not span."""
    columns = np.vstack([basis, candidates])
    gram = columns @ columns.T
    thresholds = _MIN_RESIDUAL_PROPORTION * gram.diagonal()
    selected = []
    for index in range(len(gram)):
        if index < len(basis) or gram[index, index] > thresholds[index]:
            gram = gram - np.outer(gram[index], gram[index] / gram[index, index])
            selected.append(index - len(basis))
    return selected[len(basis) :]


def _bind_product(product: Product, cohort: Cohort, rows: Intervals) -> Trajectory:
    covariates = rows.get_covariates(cohort)
    return lambda index, time: evaluate_products(
        (product,), IndexedColumns(covariates, index, {"time": time})
    )[0]
