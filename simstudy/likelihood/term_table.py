"""A joint model's log integrand as a table of terms, which is all that the kernels know of it.

With u = F v and x = (1, v), a patient's log integrand is linear in a few local coefficients. Each
multiplies one feature and one monomial x[c] x[d]. Each is a sum of terms, and a term is the product
of a patient's constant and up to three parameters. `KernelParameters` makes that so, and ends
with a 1 for unused factors.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.formula.design import Product
from simstudy.likelihood.kernel_parameters import get_kernel_parameters
from simstudy.models.families import NegativeBinomial, StudentT
from simstudy.models.hazard import HazardExpansion

_TERM = np.dtype(
    [
        ("scale", float),
        *((name, int) for name in ("coefficient", "constant")),
        *((f"{kind}_{slot}", int) for kind in ("parameter", "entry") for slot in "abc"),
    ]
)
_COEFFICIENT = np.dtype([("feature", int), ("c", int), ("d", int), ("monomial", int)])
_JACOBIAN_ENTRY = np.dtype([("parameter", int), ("coefficient", int)])
_UNIT_CONSTANT = 0

type _Sum = list[tuple[int, tuple[int, ...], float]]
"""Terms of a coefficient: the index in x, the parameters and the scale."""


class _Coefficient(NamedTuple):
    """A local coefficient. Only the marker's, whose one feature is 1, have d > 0."""

    process: int
    feature: int
    c: int = 0
    d: int = 0


class _Term(NamedTuple):
    coefficient: _Coefficient
    constant: int
    parameters: tuple[int, ...]
    scale: float


class TermTable:
    """The terms of an integrand.

    Its processes are the groups of measurement rows of the markers at `marker_indices`, the hazards
    at `hazard_indices`, and then the normal markers if `has_marker`. Indices may repeat. A
    patient's constants are the columns in `list_constants`, and then the jet of each normal
    marker's Z'[Z X y].
    """

    def __init__(
        self,
        expansions: tuple[HazardExpansion, ...],
        marker_indices: tuple[int, ...],
        hazard_indices: tuple[int, ...],
        has_marker: bool,
    ) -> None:
        self._markers, self._constants = expansions[0].markers, list_constants(expansions)
        # For each row of F: the index in x, and the factors, of each nonzero entry.
        self._cholesky_rows: list[list[tuple[int, tuple[int, ...]]]] = [
            [] for _ in self._markers.random_effects.sd_keys
        ]
        entries = np.transpose(self._markers.random_effects.entry_indices).tolist()
        for parameter, (row, column) in enumerate(entries, self._markers.cholesky_slice.start):
            self._cholesky_rows[row].append((column + 1, (parameter,)))
        if self._markers.has_frailty:
            self._cholesky_rows.append([(self._markers.effect_count, ())])
        sizes = [len(self._markers.keys), *(len(expansion.terms) for expansion in expansions)]
        self._layout = get_kernel_parameters(self._markers, sum(sizes))
        self.parameter_count = self._layout.count
        blocks = [key.block for expansion in expansions for key in expansion.terms]
        self.association_indices = sizes[0] + np.flatnonzero(np.isin(blocks, ("assoc", "sd")))
        terms: list[_Term] = []
        for process, index in enumerate(marker_indices):
            terms += self._iterate_measurement_terms(process, index)
        for process, index in enumerate(hazard_indices, len(marker_indices)):
            terms += self._iterate_hazard_terms(process, expansions[index], sum(sizes[: index + 1]))
        if has_marker:
            terms += self._iterate_marker_terms(len(marker_indices) + len(hazard_indices))
        self._set_arrays(sorted(terms))

    def _iterate_hazard_terms(
        self, process: int, expansion: HazardExpansion, offset: int
    ) -> Iterator[_Term]:
        for parameter, terms in enumerate(expansion.terms.values(), offset):
            for term in terms:
                feature = expansion.feature_indices[term.feature]
                constant = self._constants.index(term.constant)
                if term.effect_index is not None:
                    entries = self._cholesky_rows[term.effect_index]
                else:
                    entries = [(0, () if term.beta_index is None else (term.beta_index,))]
                for c, factors in entries:
                    coefficient = _Coefficient(process, feature, c)
                    yield _Term(coefficient, constant, (parameter, *factors), term.scale)

    def _iterate_measurement_terms(self, process: int, index: int) -> Iterator[_Term]:
        """Yield the coefficients of the features of `MeasurementRows`, its log scale and shape."""
        markers, submodel = self._markers, self._markers.submodels[index]
        family = submodel.family
        betas = range(markers.beta_slices[index].start, markers.beta_slices[index].stop)
        rows = self._cholesky_rows[markers.effect_slices[index]]
        features: list[_Sum] = [[(c, factors, 1.0) for c, factors in row] for row in rows]
        features += [[(0, (beta,), 1.0)] for beta in betas]
        features.append([(0, (), 1.0)])
        if submodel.has_serial_errors:
            features = [
                [(c, (*factors, parameter), scale) for c, factors, scale in entries]
                for parameter in self._layout.jet_indices[index]
                for entries in features
            ]
        log_scale: _Sum = []
        if family.has_sigma:
            log_scale.append((0, (markers.sigma_indices[index],), 1.0))
        if index in markers.log_sigma_effects:
            row = self._cholesky_rows[markers.log_sigma_effects[index]]
            log_scale += [(c, factors, 1.0) for c, factors in row]
        if isinstance(family, StudentT):
            log_scale.append((0, (markers.shape_indices[index],), 0.5))
        if isinstance(family, NegativeBinomial):
            features.append([(0, (markers.shape_indices[index],), -1.0)])
        features.append(log_scale)
        if family.shape_name:
            features.append([(0, (self._layout.shape_indices[index],), 1.0)])
        for feature, entries in enumerate(features):
            for c, factors, scale in entries:
                yield _Term(_Coefficient(process, feature, c), _UNIT_CONSTANT, factors, scale)

    def _iterate_marker_terms(self, process: int) -> Iterator[_Term]:
        """Expand each normal marker's precision x (u'Z'(y - X beta) - u'Z'Z u / 2)."""
        markers, zz = self._markers, len(self._constants)
        precisions = [
            (index, precision)
            for index, jet in self._layout.jet_indices.items()
            for precision in jet
            if markers.submodels[index].is_normal
        ]
        for index, precision in precisions:
            betas, rows = (
                markers.beta_slices[index],
                self._cholesky_rows[markers.effect_slices[index]],
            )
            for row in rows:
                zx, zy = zz + len(rows), zz + len(rows) + betas.stop - betas.start
                for c, entry in row:
                    factors, linear = (precision, *entry), _Coefficient(process, 0, c)
                    yield _Term(linear, zy, factors, 1.0)
                    for offset, beta in enumerate(range(betas.start, betas.stop)):
                        yield _Term(linear, zx + offset, (*factors, beta), -1.0)
                    for offset, other_row in enumerate(rows):
                        for d, other_entry in (pair for pair in other_row if pair[0] <= c):
                            scale = -0.5 if c == d else -1.0
                            yield _Term(
                                linear._replace(d=d), zz + offset, (*factors, *other_entry), scale
                            )
                zz = zy + 1

    def _set_arrays(self, terms: list[_Term]) -> None:
        coefficients = _enumerate_sorted(term.coefficient for term in terms)
        self.features = _enumerate_sorted(key[:2] for key in coefficients)
        """The index of each pair (process, feature) that is in use."""
        self.coefficients = np.array(
            [(self.features[p, f], c, d, c * (c + 1) // 2 + d) for p, f, c, d in coefficients],
            _COEFFICIENT,
        )
        entries = _enumerate_sorted(
            (parameter, coefficients[term.coefficient])
            for term in terms
            for parameter in term.parameters
        )
        self.jacobian_entries = np.array(list(entries), _JACOBIAN_ENTRY)
        """The nonzero derivatives of coefficients in parameters, sorted by parameter."""
        records = []
        for term in terms:
            coefficient = coefficients[term.coefficient]
            slots = (*term.parameters, *[self.parameter_count] * 3)[:3]
            slot_entries = [entries.get((slot, coefficient), len(entries)) for slot in slots]
            records.append((term.scale, coefficient, term.constant, *slots, *slot_entries))
        self.terms = np.array(records, _TERM)


get_term_table = lru_cache(maxsize=256)(TermTable)


@lru_cache(maxsize=256)
def list_constants(expansions: tuple[HazardExpansion, ...]) -> tuple[Product, ...]:
    """Return 1, and the distinct columns of patients' covariates that the hazards use."""
    terms = (
        term for expansion in expansions for group in expansion.terms.values() for term in group
    )
    return tuple(dict.fromkeys([(), *(term.constant for term in terms)]))


def _enumerate_sorted(keys: Iterable[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    return {key: index for index, key in enumerate(sorted(set(keys)))}
