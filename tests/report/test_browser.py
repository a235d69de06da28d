"""The pages of a study and of a check, in Chromium."""

import json
import re
import shutil
from base64 import b64decode
from io import StringIO
from pathlib import Path

import docx
import numpy as np
import pandas as pd
import pytest
from browser import launch_chromium
from PIL import Image
from rich.console import Console

import simstudy
from simstudy.benchmark.contract import ClauseResult
from simstudy.benchmark.gates import BiasScales, Gate
from simstudy.benchmark.saving import prepare_verdict_directory, save_verdict
from simstudy.benchmark.verdict import Verdict
from simstudy.cli.summarize import print_headline
from simstudy.report import sections
from simstudy.report.page import write_report
from simstudy.report.results import read_results

STUBS = Path(__file__).parents[1] / "runner" / "stub_estimators.py"
SCRIPT = "<script>document.title='owned'</script>"
PRINTED_WIDTH_PIXELS = 680  # A4, which is narrower than US Letter, less the margins
LEVELS = [f"a_long_level_name_{index}" for index in range(13)]


@pytest.fixture(scope="module")
def study_run(tmp_path_factory):
    study = {
        "title": f"A study {SCRIPT}",
        "question": '<img src="missing.png" onerror="alert(1)">?',
        "replicates": 30,
        "generator": f"{STUBS}:Normal",
        "parameters": ["mean", "assoc.value"],
        "grid": {"kind": {SCRIPT: {"mean": 0.0}, "=1+1": {"mean": 2.0}}},
        "estimators": {
            "<b>mean": {"use": f"{STUBS}:estimate_mean"},
            "noisy": {"use": f"{STUBS}:estimate_noisy_mean"},
        },
    }
    return simstudy.run(study, out=tmp_path_factory.mktemp("run"), jobs=1, progress=False)


@pytest.fixture
def copied_run(study_run, tmp_path, monkeypatch):
    """A run whose pages are quick to write, since they omit the diagnostic plots."""
    monkeypatch.setattr(sections, "list_diagnostic_items", lambda results: ())
    return Path(shutil.copytree(study_run.directory, tmp_path / "run"))


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    # The page's content security policy would hide a missing escape.
    with browser.new_page(offline=True, bypass_csp=True) as page:
        yield page


@pytest.fixture(scope="module")
def large_grid_directory(simulate_estimates, tmp_path_factory):
    """A page of 13 scenarios: a truth of 0, two without a truth, and ten with increasing bias."""
    table = simulate_estimates({"kind": LEVELS}, 100, [("only", 0)])
    table["estimate"] += 0.04 * (table["kind"].map(LEVELS.index) - 2).clip(lower=0)
    table.loc[table["kind"] == LEVELS[0], ["estimate", "truth"]] -= 0.5
    table.loc[table["kind"].isin(LEVELS[1:3]), "truth"] = np.nan
    directory = tmp_path_factory.mktemp("large_grid")
    write_report(read_results(table, by="kind"), directory / "report.html")
    return directory


def open_figure(page, caption):
    """Replace the page by the figure with `caption`. Return each text with its centre's x and y."""
    source = page.locator("figure", has_text=caption).locator("img").get_attribute("src")
    page.set_content(b64decode(source.partition(",")[2]).decode())
    # Matplotlib draws each text as paths, in a group that has the text as a comment.
    return page.locator("g[id^=text_]").evaluate_all("""groups => groups.map(group => {
        const box = group.getBoundingClientRect();
        const comment = document.createTreeWalker(group, NodeFilter.SHOW_COMMENT).nextNode();
        return [comment.data.trim(), box.x + box.width / 2, box.y + box.height / 2];
    })""")


def open_report(page, directory):
    page.goto((directory / "report.html").as_uri())


def test_report_opens_with_answer_offline_and_escapes_text(page, study_run):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_report(page, study_run.directory)
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.locator("script").count() == 0 and page.title() == f"A study {SCRIPT}"
    assert SCRIPT in page.locator("table").first.inner_text()
    answer = page.inner_text("#answer")
    assert "noisy is unbiased (no intervals)" in answer and "<b>mean" in answer
    selectors = ".question", "#answer", "figure", "#findings"
    offsets = [page.locator(selector).first.bounding_box()["y"] for selector in selectors]
    assert offsets == sorted(offsets)
    assert min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 0
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_report_prints_every_table_with_stable_numbers(page, study_run):
    open_report(page, study_run.directory)
    tables = page.locator("table").all()
    assert not all(table.is_visible() for table in tables)
    page.set_viewport_size({"width": PRINTED_WIDTH_PIXELS, "height": 900})
    page.emulate_media(media="print")
    assert page.evaluate("[...document.querySelectorAll('table')].every(t => t.checkVisibility())")
    assert page.evaluate("document.documentElement.scrollWidth") == PRINTED_WIDTH_PIXELS
    labels = [text.partition(".")[0] for text in page.locator("caption").all_text_contents()]
    assert labels == [f"Table {number}" for number in range(1, len(tables) + 1)]


def test_nested_loop_plot_names_each_step_beneath_its_marker(page, large_grid_directory):
    open_report(page, large_grid_directory)
    label_x = {text: x for text, x, _ in open_figure(page, "nested-loop plot")}
    markers = page.locator("g[id^=line2d] g[clip-path] > use")
    boxes = markers.evaluate_all("markers => markers.map(x => x.getBoundingClientRect().toJSON())")
    marker_x = [box["x"] + box["width"] / 2 for box in boxes]
    scored_levels = [LEVELS[0], *LEVELS[3:]]
    assert set(LEVELS) <= set(label_x)
    assert [label_x[level] for level in scored_levels] == pytest.approx(marker_x, abs=3)


def test_report_states_scenario_counts_type_i_error_and_missing_truth(page, large_grid_directory):
    open_report(page, large_grid_directory)
    table = page.locator("table", has_text="over 13 scenarios, or over the number in [ ]")
    texts = (table.locator(tag).all_inner_texts() for tag in ("th", "td"))
    cells = dict(zip(*texts, strict=True))
    assert cells["Bias"].endswith(" [11]") and cells["Failed"] == "0 of 1,300"
    assert cells["Type I error, %"].endswith(" [1]") and cells["Power, %"].endswith(" [12]")
    labels = [text for text, _, _ in open_figure(page, "Figure 1.")]
    assert "only: no truth" in labels and not any("failed" in label for label in labels)


def test_report_orders_panels_as_caption_states(page, large_grid_directory):
    open_report(page, large_grid_directory)
    texts = open_figure(page, "from the lowest mean coverage to the highest")
    titles = sorted((round(y), x, text) for text, x, y in texts if text.startswith("kind = "))
    indices = [LEVELS.index(text.removeprefix("kind = ")) for _, _, text in titles]
    assert len(indices) == 4 and indices == sorted(indices, reverse=True)


def test_report_shows_widest_table_whole_and_prints_groups_unbroken(page, large_grid_directory):
    open_report(page, large_grid_directory)
    page.set_viewport_size({"width": 1280, "height": 900})
    page.get_by_text("estimate in every scenario").click()
    table = page.locator("details[open] .scroll")
    assert table.evaluate("element => element.scrollWidth - element.clientWidth") == 0
    page.emulate_media(media="print")
    rules = table.locator("tbody tr").evaluate_all(
        "rows => rows.map(row => getComputedStyle(row).breakBefore)"
    )
    assert rules == ["auto", "avoid"] * len(LEVELS)


def test_report_downloads_table_and_figure_in_each_format(page, study_run, tmp_path):
    open_report(page, study_run.directory)
    paths = {}
    for link in page.get_by_role("link", name=re.compile("Download (Table|Figure) 1 as")).all():
        with page.expect_download() as download:
            link.click()
        path = tmp_path / download.value.suggested_filename
        download.value.save_as(path)
        paths[path.suffix] = path
    assert set(paths) == {".csv", ".tex", ".docx", ".pdf", ".svg", ".png"}
    table = pd.read_csv(paths[".csv"])
    expected = study_run.results.get_measure_rows("bias", "mean")["value"]
    assert table["Bias"].tolist() == pytest.approx(expected.tolist(), rel=1e-12)
    assert table["kind"].iloc[-1] == "'=1+1"
    rows = docx.Document(paths[".docx"]).tables[0].rows
    assert [row.cells[0].text for row in rows[:3]] == ["Estimator", f"kind = {SCRIPT}", "<b>mean"]
    assert b"/FontFile2" in paths[".pdf"].read_bytes()
    with Image.open(paths[".png"]) as image:
        assert image.width == 7.2 * 300


def test_report_states_options_and_agrees_with_summary(page, copied_run):
    results = read_results(copied_run, common=True, contrast=-10, reference="noisy")
    write_report(results)
    open_report(page, copied_run)
    assert "--common --contrast -10 --reference noisy" in page.inner_text("main")
    assert "summary.csv" in page.inner_text("#summary")
    saved = pd.read_csv(copied_run / "summary.csv")
    assert saved["value"].tolist() == pytest.approx(results.summary["value"].tolist())


def test_check_page_opens_with_latest_verdict(page, copied_run):
    gate = Gate("bias", "easy", "mean", 0.3, 0.01, 0.05, -0.08, 0.08)
    gates = [gate, Gate("failures", "easy", "", 0, 0, 0.02, 0, 0.05)]
    scales = BiasScales({("easy", "mean"): 2.0})
    verdict = Verdict("noisy", None, 1, 30, [ClauseResult("runs", "")], gates, scales=scales)
    save_verdict(verdict, copied_run, read_results(copied_run))
    open_report(page, copied_run)
    assert re.match(r"FAIL: noisy.*mean is biased", page.inner_text("h1 + *"), re.DOTALL)
    assert "FAIL 30.0 [-8.0, 8.0]" in page.inner_text("main")
    assert "No fit has estimated" not in page.inner_text("main")
    assert "FAIL 30.0" in verdict._repr_html_()

    broken = Verdict("broken", None, 1, 30, [ClauseResult("runs", f"It raised {SCRIPT}")])
    save_verdict(broken, copied_run)
    write_report(copied_run)
    open_report(page, copied_run)
    text = page.inner_text("main")
    assert "FAIL: broken" in text and SCRIPT in text and "noisy" not in text
    assert re.search(r"Checked at \d{4}-\d\d-\d\d", text)
    assert json.loads((copied_run / "verdict.json").read_text())["estimator"] == "broken"


def test_prepare_verdict_directory_removes_only_files_of_a_check(tmp_path):
    save_verdict(Verdict("broken", None, 1, 30, [ClauseResult("runs", "No.")]), tmp_path)
    prepare_verdict_directory(tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "report.html").write_text("A user's page")
    with pytest.raises(simstudy.InputError, match="would replace"):
        prepare_verdict_directory(tmp_path)


def test_run_has_html_form_and_short_headline(study_run):
    html = study_run._repr_html_()
    assert "<table>" in html and "&lt;b&gt;mean" in html and "<script>" not in html
    console = Console(file=StringIO(), width=200)
    print_headline(study_run.results, console)
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= 44 and max(map(len, lines)) <= 100
    assert "Coverage" in console.file.getvalue()
