"""Tables as a Word document."""

from collections.abc import Iterable
from copy import deepcopy
from functools import cache
from io import BytesIO

import docx
from docx.document import Document
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls, qn
from docx.shared import Inches, Pt
from docx.table import Table, _Row

from simstudy.rendering.tables import FormattedTable

_TEXT_WIDTH_INCHES = 6.5
_TABLE_STYLE, _CELL_STYLE = "Table Grid", "No Spacing"
_USED_STYLES = {"Normal", "Normal Table", "Caption", _TABLE_STYLE, _CELL_STYLE}
_CELL_PADDING = 2
"""In characters."""


def format_word_document(tables: Iterable[FormattedTable]) -> bytes:
    """Return a .docx file with each table under its caption."""
    document = docx.Document(BytesIO(_create_template()))
    for table in tables:
        document.add_paragraph(table.caption, "Caption")
        _add_table(document, table)
    content = BytesIO()
    document.save(content)
    return content.getvalue()


@cache
def _create_template() -> bytes:
    """Return the default template without its unused parts, which are most of a file's cost."""
    document = docx.Document()
    for relationships in (document.part.rels, document.part.package.rels):
        for key, relationship in list(relationships.items()):
            kind = relationship.reltype
            if kind == RELATIONSHIP_TYPE.THUMBNAIL or kind.endswith("stylesWithEffects"):
                del relationships[key]
    for style in list(document.styles):
        if style.name not in _USED_STYLES:
            style.delete()
    document.styles[_CELL_STYLE].font.size = Pt(8)
    document.styles["Caption"].paragraph_format.space_before = Pt(12)
    document.styles["Caption"].paragraph_format.keep_with_next = True
    document.sections[0].left_margin = document.sections[0].right_margin = Inches(1)
    document.core_properties.author = document.core_properties.comments = ""
    content = BytesIO()
    document.save(content)
    return content.getvalue()


def _add_table(document: Document, table: FormattedTable) -> None:
    body = table.drop_group_columns()
    word_table = document.add_table(0, len(body.columns), _TABLE_STYLE)
    lengths = [
        _CELL_PADDING + min(max(map(len, ["", *name.split(), *cells])), 40)
        for name, cells in zip(body.cells.columns, body.columns, strict=True)
    ]
    for column, length in zip(word_table.columns, lengths, strict=True):
        column.width = Inches(_TEXT_WIDTH_INCHES * length / sum(lengths))

    header = _add_row(word_table, body.cells.columns, body.is_text_column, is_bold=True)
    header._tr.get_or_add_trPr().append(parse_xml(f"<w:tblHeader {nsdecls('w')}/>"))
    # Copying a row is 50 times faster than building one. The space preserves white space.
    body_row = _add_row(word_table, " " * len(lengths), body.is_text_column)
    heading_row = word_table.add_row()
    heading_row.cells[0].merge(heading_row.cells[-1])
    paragraph = heading_row.cells[0].paragraphs[0]
    paragraph.style = _CELL_STYLE
    paragraph.paragraph_format.keep_with_next = True
    paragraph.add_run(" ").italic = True

    def append_copy(prototype: _Row, texts: Iterable[str]) -> None:
        element = deepcopy(prototype._tr)
        for text_element, text in zip(element.iter(qn("w:t")), texts, strict=True):
            text_element.text = text
        word_table._tbl.append(element)

    for heading, cells in zip(table.headings, body.rows, strict=True):
        if heading:
            append_copy(heading_row, [heading])
        append_copy(body_row, cells)
    for prototype in (body_row, heading_row):
        word_table._tbl.remove(prototype._tr)


def _add_row(
    table: Table, texts: Iterable[str], is_text_column: list[bool], *, is_bold: bool | None = None
) -> _Row:
    row: _Row = table.add_row()  # type: ignore[no-untyped-call]
    style = table.part.get_style_id(_CELL_STYLE, WD_STYLE_TYPE.PARAGRAPH)
    for cell, text, is_text in zip(row.cells, texts, is_text_column, strict=True):
        paragraph = cell.paragraphs[0]
        paragraph._p.style = style
        paragraph.alignment = None if is_text else WD_ALIGN_PARAGRAPH.RIGHT
        paragraph.add_run(text).bold = is_bold
    return row
