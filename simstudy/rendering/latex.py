"""Tables in LaTeX, at a fixed font size and within the text width of the standard classes."""

import re
import textwrap
from collections.abc import Iterable
from functools import lru_cache

import pandas as pd
lazy from pylatexenc.latexencode import unicode_to_latex

from simstudy.rendering.tables import FormattedTable

# Lengths are in points. The text width is that of the class `article`, and the font has 8 points.
_TEXT_WIDTH, _COLUMN_GAP = 345, 6
_MAX_LABEL_WIDTH, _MIN_WRAPPED_WIDTH = 110, 60
_CHARACTER_WIDTHS = (
    dict.fromkeys(" .,:;'!|[]il", 2.9)
    | dict.fromkeys("()fjrst_", 3.4)
    | dict.fromkeys("0123456789aceoz$*/\N{EN DASH}", 4.3)
    | dict.fromkeys("bdghknpquvxy", 4.8)
    | dict.fromkeys("ABCDEFGHIJKLNOPQRSTUVXYZ%&#+-=<>mw", 7.1)
)
"""Upper bounds for Computer Modern, the widest of the usual text fonts."""
_MAX_CHARACTER_WIDTH = 8.8
_MAX_FLOAT_LINES = 44
_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\N{EN DASH}": "--"}
)
_MINUS_SIGN = re.compile(r"(?<![\w-])-(?=\d)")
_UNBROKEN_SEGMENT = re.compile(r"\S{0,6}[_/:]|\S{1,7}|\s")
_MAX_WORD_LENGTH = 14
_FONT_SETTINGS = r"\footnotesize\setlength{\tabcolsep}{3pt}"


def format_latex_table(table: FormattedTable) -> str:
    """Return a booktabs table. Columns that do not fit continue in a table of the same number."""
    body = table.drop_group_columns()
    widths = _choose_column_widths(body)
    parts: list[str] = []
    for columns in body.split_columns(widths, _TEXT_WIDTH, _COLUMN_GAP):
        caption = "Continued." if parts else table.caption
        parts.append(_format_part(table, columns, widths, caption))
    separator = "\\addtocounter{table}{-1}\n"
    return f"% Needs \\usepackage{{booktabs,longtable}}\n{separator.join(parts)}"


def _escape_text(text: str) -> str:
    """The escaping of pandas omits <, > and |, and a [ or * that would extend the line break."""
    text = _MINUS_SIGN.sub("$-$", text.translate(_ESCAPES))
    if text.isascii():
        return text
    return str(unicode_to_latex(text, non_ascii_only=True, unknown_char_warning=False))


@lru_cache(maxsize=4096)
def _estimate_width(text: str) -> float:
    return sum(_CHARACTER_WIDTHS.get(character, _MAX_CHARACTER_WIDTH) for character in text)


def _find_max_width(texts: Iterable[str]) -> float:
    return max(map(_estimate_width, texts), default=0)


def _choose_column_widths(table: FormattedTable) -> list[float]:
    """Return each column's width. Text columns narrow, since they wrap, to make the table fit."""
    widths = [
        min(_find_max_width([*name.split(), *cells]), _TEXT_WIDTH - _MAX_LABEL_WIDTH - _COLUMN_GAP)
        for name, cells in zip(table.cells.columns, table.columns, strict=True)
    ]
    is_text = table.is_text_column
    for limit in range(_TEXT_WIDTH, _MIN_WRAPPED_WIDTH, -5):
        narrowed = [min(x, limit) if text else x for x, text in zip(widths, is_text, strict=True)]
        if sum(narrowed) + _COLUMN_GAP * (len(widths) - 1) <= _TEXT_WIDTH:
            return narrowed
    limit = _MAX_LABEL_WIDTH // max(table.label_count, 1)
    return [min(x, limit) if text else x for x, text in zip(widths, is_text, strict=True)]


def _format_cell(text: str, width: float) -> str:
    """Escape `text`, and wrap it if it is wider than `width`. Long words may break anywhere."""
    if _estimate_width(text) <= width:
        return _escape_text(text)
    words = (
        r"\allowbreak{}".join(map(_escape_text, _UNBROKEN_SEGMENT.findall(word)))
        if len(word) > _MAX_WORD_LENGTH or _estimate_width(word) > width
        else _escape_text(word)
        for word in text.split()
    )
    size = rf"{width / _TEXT_WIDTH:.3f}\linewidth"
    return rf"\parbox[t]{{{size}}}{{\raggedright {' '.join(words)}\strut}}"


def _format_header(name: str, width: float, alignment: str) -> str:
    """Stack the words of `name` in as few lines as fit in `width`."""
    for length in range(len(name), 0, -1):
        lines = textwrap.wrap(name, length, break_long_words=False, break_on_hyphens=False)
        if _find_max_width(lines) <= width:
            text = r"\\".join(map(_escape_text, lines))
            stack = rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"
            return stack if len(lines) > 1 else text
    return _format_cell(name, width)


def _format_part(
    table: FormattedTable, columns: list[int], widths: list[float], caption: str
) -> str:
    """Format the `columns` of the table's body, with a heading row above each row group."""
    body = table.drop_group_columns()
    alignments = {index: "l" if body.is_text_column[index] else "r" for index in columns}
    headers = [_format_header(body.cells.columns[i], widths[i], alignments[i]) for i in columns]
    rows = [[_format_cell(row[index], widths[index]) for index in columns] for row in body.rows]
    line_count = len(caption) // 60 + sum(
        max(_estimate_width(row[index]) // max(widths[index], 1) for index in columns) or 1
        for row in body.rows
    )
    for row, heading in zip(rows, table.headings, strict=True):
        if heading:
            # A box of no width, so that a long heading does not stretch the last column.
            text = rf"\makebox[0pt][l]{{\itshape {_format_cell(heading, _TEXT_WIDTH)}}}"
            row[0] = rf"\addlinespace {text}\\*{'\n'}{row[0]}"
            line_count += 1.5 + _estimate_width(heading) // _TEXT_WIDTH
    is_long = line_count > _MAX_FLOAT_LINES
    table_width = sum(widths[index] for index in columns)
    is_centred = _find_max_width(table.headings) <= table_width
    styler = pd.DataFrame(rows, columns=headers, dtype=object).style.hide()
    with pd.option_context("styler.render.max_elements", len(rows) * len(columns) + 1):
        text = styler.to_latex(  # without the option, pandas drops the rows of a large table
            caption=_format_cell(caption, _TEXT_WIDTH * len(caption)),
            column_format=f"@{{}}{''.join(alignments.values())}@{{}}",
            environment="longtable" if is_long else "table",
            position=("c" if is_centred else "l") if is_long else "htbp",
            position_float="centering" if is_centred and not is_long else None,
            hrules=True,
        )
    if is_long:
        # In LaTeX's first pass, the footer of pandas would otherwise widen the last column.
        text = text.replace("{r}{Continued on next page}", r"{r}{\llap{Continued on next page}}", 1)
        return f"{{{_FONT_SETTINGS}\n{text}}}\n"
    return text.replace(
        "\n\\begin{tabular}{", f"\n\\smallskip{_FONT_SETTINGS}\n\\begin{{tabular}}{{", 1
    )
