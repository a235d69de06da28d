"""The manual as a site: sphinx-build -W docs build/manual."""

import re
import sys
from pathlib import Path

from pygments.lexers import TextLexer
from sphinx.application import Sphinx
from sphinx.ext.napoleon import Config, NumpyDocstring

import simstudy

sys.path.append(str(Path(__file__).parent / "extensions"))

project = "simstudy"
release = simstudy.__version__
copyright = "The simstudy authors"

extensions = [
    "cyclopts.ext.sphinx",
    "myst_parser",
    "sphinx.ext.autodoc",
    "study_keys",
]
myst_enable_extensions = ["deflist", "dollarmath"]
myst_heading_anchors = 4
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_title = "simstudy"
smartquotes = False  # quotes and dashes in docstrings are code
mathjax4_config = {"output": {"linebreaks": {"inline": False}}}

TITLED_FENCE = re.compile(r'^```(\w+) title="([^"]+)"$', re.MULTILINE)
DOCSTRING_STYLE = Config(napoleon_use_param=False, napoleon_use_rtype=False)


def convert_docstring(
    _app: Sphinx, kind: str, _name: str, _object: object, _options: object, lines: list[str]
) -> None:
    """Convert NumPy's sections. Napoleon's own hook reads an attribute as `type: description`."""
    if kind not in ("attribute", "property"):
        lines[:] = NumpyDocstring(lines, DOCSTRING_STYLE).lines()


def add_file_captions(_app: Sphinx, _page: str, source: list[str]) -> None:
    """Show the file name of a titled code block, which MyST ignores."""
    source[0] = TITLED_FENCE.sub(r"```{code-block} \1\n:caption: \2\n", source[0])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_file_captions)
    app.connect("autodoc-process-docstring", convert_docstring)
    app.add_lexer("csv", TextLexer)
