"""Locating the header below the titles and comments of a text file or a worksheet."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from simstudy.io.cells import FORMULA_START, MISSING_NUMBER

HEADER_SEARCH_ROWS = 100

type NamePredicate = Callable[[str], bool]

_NUMERIC = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eET]*")  # a number or a date


def find_header_index(
    rows: Sequence[Sequence[str]], is_expected: NamePredicate, separator: str = ","
) -> int:
    """Return the first row with the most words. A name that `is_expected` breaks ties."""
    widths = Counter(len(row) for row in rows if any(row))
    modal_width = max(widths, key=lambda width: (widths[width], width), default=0)
    best_index, best_score = 0, (0, False)
    for index, row in enumerate(rows):
        if not row or best_score >= (len(row), True):
            continue
        is_comment = row[0].startswith("#") and (len(row) != modal_width or separator == " ")
        is_sentence = len(row) > modal_width and (
            separator == " " or any(cell.count(" ") > 1 for cell in row)
        )
        words = [cell for cell in row if not (cell in MISSING_NUMBER or _NUMERIC.fullmatch(cell))]
        score = len(words), any(map(is_expected, words))
        if score > best_score and not is_comment and not is_sentence:
            best_index, best_score = index, score
    return best_index


def format_column_name(cell: str, index: int) -> str:
    """Undo the escaping of a formula, and number a column that has no name."""
    return re.sub(f"^'(?={FORMULA_START})", "", cell) or f"column {index + 1}"
