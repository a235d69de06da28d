"""The levels of a categorical column: their labels, their order, and how an array declares them.

A declaration is dtype metadata. It survives indexing, copying and pickling, and code that does not
build design matrices sees an ordinary array.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from simstudy.core.arrays import Column

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def mark_level_order(values: Column, levels: Iterable[str]) -> Column:
    """Return the text column `values` with a declared level order, the reference first."""
    return values.astype(np.dtype(object, metadata={"levels": tuple(levels)}))


def mark_logical(values: Column) -> Column:
    """Return `values` as 0.0 and 1.0 (NaN if empty), declared to be true/false."""
    return values.astype(np.dtype(float, metadata={"logical": True}))


def is_logical(values: Column) -> bool:
    """Return whether `values` is boolean, or was declared by `mark_logical`."""
    return values.dtype == bool or "logical" in (values.dtype.metadata or ())


def get_level_order(values: Column) -> tuple[str, ...]:
    """Return the levels declared by `mark_level_order`, or an empty tuple."""
    metadata = values.dtype.metadata
    return metadata.get("levels", ()) if metadata else ()


def format_level(value: Any) -> str:
    """Return the label of a level, which is the same for 2 and 2.0."""
    if isinstance(value, complex):
        value = value.real
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def sort_levels(levels: Iterable[str]) -> list[str]:
    """Sort labels as R sorts a column that it has read from a file, in an English locale."""
    labels = list(levels)
    if all(map(_NUMBER.fullmatch, labels)):
        return sorted(labels, key=lambda label: (float(label), label))
    return sorted(labels, key=_compute_collation_key)


def _compute_collation_key(label: str) -> tuple[list[tuple[bool, int, str]], str, str]:
    """Order punctuation before digits and letters. Accents, then case, only break ties."""
    folded = unicodedata.normalize("NFKD", label.casefold())
    punctuation = " _-,;:!?.'\"()[]{}@*/\\&#%`^+<=>|~$"  # in Unicode collation order
    primary = [
        (character not in punctuation, punctuation.find(character), character)
        for character in folded
        if not unicodedata.combining(character)
    ]
    return primary, folded, label.swapcase()
