import shutil
import subprocess

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from simstudy.rendering.latex import format_latex_table
from simstudy.rendering.table_formats import format_markdown_table
from simstudy.rendering.tables import FormattedTable
from simstudy.report.tables import performance_table

SPECIAL_CHARACTERS = r"<b>a|b</b> *c* _d_ $5 & 10% [x](y) #1 ~^\input{z}"


def test_format_markdown_table_escapes_text(simulate_estimates):
    text = format_markdown_table(
        performance_table(simulate_estimates({"kind": [SPECIAL_CHARACTERS, "plain"]}))
    )
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert SPECIAL_CHARACTERS in [
        "".join(child.content for child in children) for children in inline
    ]


def test_format_latex_table_escapes_text_and_minus_signs():
    table = FormattedTable(
        pd.DataFrame({"a_b": [r"\input{x} 5% & cf-2"], "v": ["-0.5 (0.1)"]}), "$", 1
    )
    assert r"\textbackslash{}input\{x\} 5\% \& cf-2 & $-$0.5 (0.1) \\" in format_latex_table(table)
    assert r"\caption{\$}" in format_latex_table(table)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_format_latex_table_output_compiles(simulate_estimates, tmp_path):
    grids = {"kind": [SPECIAL_CHARACTERS, "[a]", "*", "ΔF508 ≥ 1", "W" * 90]}, {"size": range(25)}
    body = "".join(
        format_latex_table(performance_table(simulate_estimates(grid))) for grid in grids
    )
    assert "longtable" in body and "tabular" in body
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,longtable}"
        f"\\begin{{document}}\n{body}\\end{{document}}"
    )
    line = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(line, cwd=tmp_path, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout


@pytest.mark.parametrize("row_count", [0, 1, 50])
def test_table_formatters_keep_cells_verbatim(row_count):
    cells = pd.DataFrame({"id": ["007"] * row_count, "value": ["1.50"] * row_count}, dtype=str)
    table = FormattedTable(cells, "Caption", 1)
    assert format_latex_table(table).count("007 & 1.50") == row_count
    assert format_markdown_table(table).replace(" ", "").count("|007|1.50|") == row_count
