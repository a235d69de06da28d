"""The manual's examples run, each page in a separate directory, and its links resolve."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import simstudy

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
CODE_BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
PRELUDE = """
from pathlib import Path as _Path
from simstudy.cli.app import app as _app

def _run_command(arguments):
    try:
        _app(arguments)
    except SystemExit as error:
        assert not error.code, arguments

def _write_file(name, text):
    _Path(name).parent.mkdir(parents=True, exist_ok=True)
    _Path(name).write_text(text, encoding="utf-8")
"""


def extract_examples(page):
    """Yield the examples as Python. Titled blocks are files; `console` and `pycon` are not run."""
    for language, title, body in CODE_BLOCK.findall(page.read_text(encoding="utf-8")):
        if title:
            yield f"_write_file({title!r}, {body!r})"
        elif language == "python":
            yield body
        elif language == "sh":
            for line in body.replace("\\\n", " ").splitlines():
                if line.startswith("simstudy "):
                    yield f"_run_command({shlex.split(line, comments=True)[1:]!r})"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(extract_examples(p))], ids=lambda page: page.stem
)
def test_examples_run(page, tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", "\n".join([PRELUDE, *extract_examples(page)])],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]


def list_anchors(page):
    text = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    text = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.parent.name != "reference":  # Sphinx checks the generated pages
            assert anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("name", simstudy.__all__)
def test_public_name_has_docstring_and_reference_entry(name):
    assert getattr(simstudy, name).__doc__
    assert f"`{name}" in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    reference = (ROOT / "docs" / "reference" / "python.md").read_text(encoding="utf-8")
    assert re.search(rf"^\.\. auto\w+:: {name}\b", reference, re.MULTILINE)
