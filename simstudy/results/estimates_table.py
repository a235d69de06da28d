"""Conversion of stored fits to the table of estimates, in chunks that fit in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core.arrays import IntArray
from simstudy.results.fit_store import FitStore, get_cell_key

_TEXT = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    [
        ("scenario", _TEXT),
        ("replicate", pa.int64()),
        ("estimator", _TEXT),
        ("parameter", _TEXT),
        *((name, pa.float64()) for name in ("truth", "estimate", "se", "lower", "upper")),
        ("converged", pa.bool_()),
        ("reason", _TEXT),
        ("seconds", pa.float64()),
        ("detail", _TEXT),
    ]
)
TEXT_COLUMNS = [field.name for field in SCHEMA if field.type == _TEXT]
_FITS_PER_CHUNK = 20_000

ManifestEntry = Mapping[str, Any]


def iter_estimate_tables(
    store: FitStore, scenarios: Iterable[ManifestEntry], estimators: Mapping[str, ManifestEntry]
) -> Iterator[pa.Table]:
    """Yield one row per parameter of each fit, ordered by scenario, replicate and estimator."""
    step = max(1, _FITS_PER_CHUNK // len(estimators))
    rows: list[tuple[Any, ...]] = []
    keys = {name: entry["key"] for name, entry in estimators.items()}
    for scenario in scenarios:
        cells = {get_cell_key(scenario["key"], key): name for name, key in keys.items()}
        for first in range(1, scenario["replicates"] + 1, step):
            last = min(first + step - 1, scenario["replicates"])
            records = [record for cell in cells for record in store.list_records(cell, first, last)]
            records.sort(key=attrgetter("replicate"))
            rows += [(scenario["name"], cells[record.cell], *record[1:-1]) for record in records]
            if len(rows) >= _FITS_PER_CHUNK:
                yield _build_table(rows)
                rows = []
    yield _build_table(rows) if rows else SCHEMA.empty_table()


def select_parameters(table: pa.Table, parameters: Sequence[str]) -> pa.Table:
    """Return the rows of `parameters`, and rows that stand for the fits with no estimate of them.

    These have no parameter. They copy a fit's first row and its first row with a finite estimate.
    """
    table = table.combine_chunks()
    if not table.num_rows:
        return table
    is_first = np.diff(table["replicate"].to_numpy(), prepend=0) != 0
    for name in ("scenario", "estimator"):
        is_first |= np.diff(table[name].chunk(0).indices.to_numpy(), prepend=-1) != 0
    is_finite = np.isfinite(table["estimate"].to_numpy())
    is_selected = pc.is_in(table["parameter"], pa.array(parameters, pa.string())).to_numpy()
    fit_index = np.cumsum(is_first)
    is_represented = np.bincount(fit_index, is_selected & is_finite)[fit_index] > 0
    fit_rows = table.filter(~is_represented & (is_first | (is_finite & ~np.roll(is_finite, 1))))
    fit_rows = fit_rows.set_column(
        SCHEMA.get_field_index("parameter"), "parameter", pa.nulls(fit_rows.num_rows, _TEXT)
    )
    return pa.concat_tables([table.filter(is_selected), fit_rows])


def _build_table(rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    """Expand fits, each with its scenario and estimator names, to one row per parameter."""
    fields = zip(*rows, strict=True)
    scenarios, estimators, replicate, seconds, layouts, blobs, reasons, details = fields
    layout_indices = {text: index for index, text in enumerate(dict.fromkeys(layouts))}
    pairs = [json.loads(text) for text in layout_indices]
    layout = np.array([layout_indices[text] for text in layouts])
    sizes = np.array([len(pair_index) for pair_index in pairs])
    row_counts = sizes[layout]
    fit_index = np.repeat(np.arange(len(rows)), row_counts)
    row_offset = np.arange(len(fit_index)) - (row_counts.cumsum() - row_counts)[fit_index]
    pair_index = (sizes.cumsum() - sizes)[layout][fit_index] + row_offset
    parameters, truths = zip(*(item for items in pairs for item in items), strict=True)
    numbers = np.frombuffer(b"".join(blobs), "<f8").reshape(-1, 4)
    columns = [
        _encode_text(scenarios, fit_index),
        np.array(replicate)[fit_index],
        _encode_text(estimators, fit_index),
        _encode_text(parameters, pair_index),
        np.array(truths, dtype=float)[pair_index],
        *numbers.T,
        np.array([not reason for reason in reasons])[fit_index],
        _encode_text(reasons, fit_index),
        np.array(seconds)[fit_index],
        _encode_text(details, fit_index),
    ]
    return pa.table(columns, schema=SCHEMA)


def _encode_text(values: Sequence[str | None], rows: IntArray) -> pa.Array:
    return pa.array(values, pa.string()).dictionary_encode().take(rows)
