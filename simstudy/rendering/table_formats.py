"""The file formats of a table."""

import re
from collections.abc import Sequence
from io import BytesIO

from simstudy.io.tables import write_csv_stream
from simstudy.rendering.latex import format_latex_table
from simstudy.rendering.tables import FormattedTable
lazy from simstudy.rendering.word import format_word_document

TABLE_FORMATS = ("csv", "md", "tex", "docx")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def serialize_tables(tables: Sequence[FormattedTable], file_format: str) -> bytes:
    """Return the content of a file in one of `TABLE_FORMATS`. A CSV file holds one table."""
    if file_format == "docx":
        return format_word_document(tables)
    if file_format == "csv":
        (table,), content = tables, BytesIO()
        write_csv_stream(table.cells if table.values is None else table.values, content)
        return content.getvalue()
    format_table = format_latex_table if file_format == "tex" else format_markdown_table
    return "\n".join(map(format_table, tables)).encode()


def format_markdown_table(table: FormattedTable) -> str:
    """Return the caption and a pipe table."""
    cells = table.sparse_cells.map(_escape_markdown).rename(columns=_escape_markdown)
    alignments = ["left" if is_text else "right" for is_text in table.is_text_column]
    body = cells.to_markdown(index=False, disable_numparse=True, colalign=alignments)
    return f"{_escape_markdown(table.caption)}\n\n{body}\n"


def _escape_markdown(cell: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell).translate(_HTML_ESCAPES)
