"""Self-contained HTML pages, with all user-supplied text escaped.

A template starts with ``{% extends "page.html" %}``, fills ``{% block content %}`` and is given a
`title`. It can use ``{{ frame | formatted("caption") | table("name") }}``,
``{{ fig | figure("name", "caption") }}`` and ``{{ number | rounded }}``. A table or a figure gets
a number, and a download link for each file format.
"""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import replace
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
lazy from matplotlib.figure import Figure

from simstudy.core.version import __version__
from simstudy.rendering.rounding import format_cell
from simstudy.rendering.tables import FormattedTable
lazy from simstudy.rendering.style import serialize_figure
lazy from simstudy.rendering.table_formats import serialize_tables

_FORMATS = {
    "csv": ("CSV", "text/csv"),
    "tex": ("LaTeX", "application/x-tex"),
    "docx": ("Word", "application/vnd.openxmlformats-officedocument.wordprocessingml.document"),
    "pdf": ("PDF", "application/pdf"),
    "svg": ("SVG", "image/svg+xml"),
    "png": ("PNG", "image/png"),
}
"""The label and media type of each file format."""
_IMAGE = Markup('<img alt="{}" style="width:{:.0f}px" src="{}">')
_PIXELS_PER_INCH = 120


def render_page(template: Path, **context: Any) -> str:
    """Render the Jinja `template` with `context`. The caller must write the result as UTF-8."""
    # CSS counters skip the content of a closed <details>, so the numbers are in the text.
    table_numbers, figure_numbers = count(1), count(1)

    def render_table(table: FormattedTable, name: str) -> Markup:
        label = f"Table {next(table_numbers)}"
        files = {suffix: serialize_tables([table], suffix) for suffix in ("csv", "tex", "docx")}
        numbered = replace(table, caption=f"{label}. {table.caption}")
        links = _render_links(label, name, files)
        return Markup('<div class="table">{}{}</div>').format(Markup(numbered), links)

    def render_figure(figure: Figure, name: str, caption: str) -> Markup:
        label, files = f"Figure {next(figure_numbers)}", serialize_figure(figure)
        return Markup(
            '<figure><div class="scroll" tabindex="0">{}</div>'
            "<figcaption>{}. {}</figcaption></figure>{}"
        ).format(
            _render_image(figure, files["svg"], caption),
            label,
            caption,
            _render_links(label, name, files),
        )

    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent / "templates"]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        formatted=FormattedTable.from_frame,
        table=render_table,
        figure=render_figure,
        rounded=format_cell,
    )
    return environment.get_template(template.name).render(version=__version__, **context)


def create_file_stem(name: str) -> str:
    """Return `name` without the characters that a file system or `\\includegraphics` rejects."""
    return re.sub(r"[^\w-]+", "_", name)[:100]


def embed_figure(figure: Figure, caption: str) -> Markup:
    """Return a captioned, embedded SVG image. Draw dense points with ``rasterized=True``."""
    content = BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    image = _render_image(figure, content.getvalue(), caption)
    return Markup("<figure>{}<figcaption>{}</figcaption></figure>").format(image, caption)


def render_html_table(frame: pd.DataFrame, caption: str = "", labels: int | None = None) -> Markup:
    """Render `frame` without its index. The first `labels` columns are left-aligned."""
    return Markup(FormattedTable.from_frame(frame, caption, labels))


def _encode_data_url(content: bytes, suffix: str) -> Markup:
    return Markup(f"data:{_FORMATS[suffix][1]};base64,{b64encode(content).decode()}")


def _render_image(figure: Figure, svg: bytes, description: str) -> Markup:
    width = figure.get_figwidth() * _PIXELS_PER_INCH
    return _IMAGE.format(description, width, _encode_data_url(svg, "svg"))


def _render_links(label: str, name: str, files: Mapping[str, bytes]) -> Markup:
    """Return a link that saves each of `files`, which are keyed by their suffix."""
    links = (
        Markup('<a download="{0}.{1}" aria-label="Download {2} as {3}" href="{4}">{3}</a>').format(
            create_file_stem(name),
            suffix,
            label,
            _FORMATS[suffix][0],
            _encode_data_url(content, suffix),
        )
        for suffix, content in files.items()
    )
    return Markup('<p class="downloads">Download: {}</p>').format(Markup(" ").join(links))
