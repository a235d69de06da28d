"""Checking that each marker's values are possible under its family."""

import numpy as np

from simstudy.core.arrays import BoolArray, FloatArray
from simstudy.core.cohort import Cohort
from simstudy.core.defects import DefectList
from simstudy.core.errors import format_list
from simstudy.core.model import MarkerFormula
from simstudy.formula.parser import parse_response
from simstudy.io.cohorts.missing_codes import format_code

COUNT_FAMILIES = ("poisson", "negative_binomial")


def check_discrete_markers(cohort: Cohort, defects: DefectList) -> None:
    """Report the values that are outside the support of a marker's discrete family."""
    for name, marker in cohort.model.markers.items() if cohort.model else ():
        is_discrete = marker.family == "binomial" or marker.family in COUNT_FAMILIES
        if is_discrete and (values := _evaluate_marker(cohort, name)) is not None:
            _check_support(cohort, defects, name, marker, values)


def check_undeclared_families(cohort: Cohort, defects: DefectList) -> None:
    """Report each marker that holds only 0 and 1, unless its family is given."""
    for name, marker in cohort.model.markers.items() if cohort.model else ():
        values = None if marker.has_family else _evaluate_marker(cohort, name)
        if values is not None and _is_binary(values):
            defects.add(
                f"The marker '{name}' holds only 0 and 1, or no and yes, but has no family. Give "
                f"family={{{name!r}: 'binomial'}} (--family \"{name}=binomial\") or, for a linear "
                "model of it, 'gaussian'."
            )


def _evaluate_marker(cohort: Cohort, name: str) -> FloatArray | None:
    """Return the marker at each visit, or None unless it is a function of numeric measurements."""
    if (values := cohort.measurements.get(name)) is None:
        response = parse_response(name)
        columns = [cohort.measurements.get(variable) for variable in response.variables]
        if not columns or any(column is None or column.dtype.kind != "f" for column in columns):
            return None
        values = np.asarray(response.evaluate(cohort.measurements))
    return values if values.dtype.kind in "fiub" else None


def _is_binary(values: FloatArray) -> bool:
    if not len(values) or abs(values[0] - 0.5) > 0.5:  # spares most markers the full scan
        return False
    filled = values[~np.isnan(values)]
    return bool(len(filled) and ((filled == 0) | (filled == 1)).all())


def _check_support(
    cohort: Cohort, defects: DefectList, name: str, marker: MarkerFormula, values: FloatArray
) -> None:
    is_valid: BoolArray
    if marker.family == "binomial":
        support, is_valid = "0 or 1", (values == 0) | (values == 1)
    else:
        support, is_valid = "a count", (values >= 0) & (values == np.floor(values))
    if (is_invalid := ~is_valid & ~np.isnan(values)).any():
        ids = dict.fromkeys(cohort.ids[cohort.visit_patient[is_invalid]].tolist())
        defects.add(
            f"The {marker.family} marker '{name}' must be {support}, but holds "
            f"{format_list(map(format_code, np.unique(values[is_invalid])), 5)} for "
            f"patient{'s' * (len(ids) > 1)} {format_list(ids)}. Recode those values or, if they "
            "are missing-value codes, declare them with missing= (--missing)."
        )
    if cohort.censoring.keys() & parse_response(name).variables:
        defects.add(
            f"The {marker.family} marker '{name}' has censored cells, such as <5, which only a "
            "continuous family allows. Give their exact values, or another `family`."
        )
