"""The calculator end to end: `simstudy serve`, and its pages in Chromium."""

import http.client
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from browser import launch_chromium, require_module

import simstudy
from simstudy import predict_risk, save_fit
from simstudy.cli.serve import execute_command
from simstudy.copd.result import format_probability
from simstudy.simulation.cf import CysticFibrosis

require_module("shiny")
playwright = require_module("playwright.sync_api")
playwright.expect.set_options(timeout=120_000)  # the first prediction compiles kernels
expect = playwright.expect

VISITS = pd.DataFrame({"time": [0, 1, 2.5], "fev1": [70, 61.5, 52]})


def build_registry_fit():
    """Return a model with two markers, recurrent events and both kinds of changing covariate."""
    values = {
        "marker.fev1.intercept": 82,
        "marker.fev1.time": -3.2,
        "marker.fev1.modulator": 9,
        "marker.bmi.intercept": 21,
        "sigma.fev1": 6,
        "sigma.bmi": 1.5,
        "sd.fev1.intercept": 15,
        "sd.bmi.intercept": 3,
        "corr.fev1.intercept.bmi.intercept": 0.4,
        "baseline.intercept": -2.5,
        "hazard.modulator": -0.7,
        "hazard.I(time > start)": 0.8,
        "assoc.fev1.value": -0.045,
        "assoc.bmi.value": -0.1,
        "baseline.recurrent.intercept": 0,
        "assoc.recurrent.fev1.value": -0.02,
        "assoc.recurrent.bmi.value": 0,
        "sd.frailty": 0.7,
        "assoc.frailty": 0.5,
    }
    return simstudy.stated_model(
        values,
        marker=["fev1 ~ time + modulator", "bmi ~ 1"],
        random="1",
        hazard="modulator + I(time > start)",
        time_varying="modulator",
        recurrent={"baseline": "exponential", "hazard": ""},
        centre={"fev1": 70, "bmi": 20},
    )


@pytest.fixture(scope="module")
def fit_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fits")
    cohort = CysticFibrosis(causes=("death", "transplant")).simulate(np.random.default_rng(3))
    patients = cohort.patients.assign(group=np.where(cohort.patients["severe"], "<i>b</i>", "a"))
    for name, hazard, competing in (("pooled", "age_c", False), ("causes", "group", True)):
        options = {"hazard": hazard, "baseline": "weibull", "competing": competing}
        fit = simstudy.fit(cohort.visits, patients, marker="fev1 ~ time", **options)
        save_fit(fit, directory / f"{name}.json")
    save_fit(build_registry_fit(), directory / "registry.json")
    return directory


@pytest.fixture(scope="module")
def server(fit_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    command = ["serve", fit_directory / "pooled.json", "--port", "0", "--no-browser"]
    environment = {"TMPDIR": str(directory), "PYTHONPATH": str(Path(simstudy.__file__).parents[1])}
    with subprocess.Popen(
        [sys.executable, "-m", "simstudy", *command],
        cwd=directory,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            address = re.search(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())
            assert address, "it listens on loopback by default"
            yield SimpleNamespace(url=address[0], port=int(address[1]), directory=directory)
        finally:
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
    assert process.returncode == 0 and "Traceback" not in errors, errors


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def shared_page(browser):
    """One tab for all tests, since a new one loads Shiny's scripts again."""
    return browser.new_page()


@pytest.fixture
def page(shared_page, server):
    """Open the calculator, and assert afterwards that it leaked nothing and left no file."""
    page, requested, errors = shared_page, [], []
    listeners = {
        "request": lambda request: requested.append(request.url),
        "pageerror": lambda error: errors.append(error),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(server.url)
    expect(page.get_by_text("Describe the patient")).to_be_visible()
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not errors
    assert page.url == f"{server.url}/"
    assert [url for url in requested if not url.startswith((server.url, "data:"))] == []
    assert [path for path in server.directory.rglob("*") if path.is_file()] == []


def get_field(page, label):
    return page.get_by_label(re.compile(f"^{label}")).locator("visible=true")


def fill_fields(page, texts):
    for label, text in texts.items():
        get_field(page, label).fill(text)


def expect_message(page, label, text, is_error=True):
    """Wait for the message beside a field, as a screen reader gets it."""
    field = get_field(page, label)
    expect(field).to_have_accessible_description(re.compile(re.escape(text)))
    expect(field).to_have_attribute("aria-invalid", str(is_error).lower())


def expect_risks(page, expected):
    """Wait until the page's table shows the rows of `predict_risk`."""
    lines = [
        f"{time:g}{format_probability(risk)}{format_probability(lower)} to "
        f"{format_probability(upper)}"
        for _, rows in expected.assign(time=expected["now"] + expected["horizon"]).groupby(
            "cause", sort=False
        )
        for time, risk, lower, upper in rows[["time", "risk", "lower", "upper"]].to_numpy()
    ]
    expect(page.locator("#risks tbody tr")).to_contain_text(lines)


def read_table_rows(page, table):
    """Return the numbers of each table row, by its label."""
    lines = [line.split("\t") for line in page.locator(f"{table} tbody tr").all_inner_texts()]
    return {
        name: [float(number) for number in re.findall(r"-?[\d.]+", " ".join(cells))]
        for name, *cells in lines
    }


def download_file(page, label):
    with page.expect_download() as event:
        page.get_by_role("link", name=label).click()
    return event.value.path()


def list_overflowing_elements(page):
    return page.evaluate(
        """[document.documentElement, ...document.querySelectorAll(".scroll")]
            .filter(element => element.scrollWidth > element.clientWidth + 1)
            .map(element => element.innerText.slice(0, 80))"""
    )


def open_copd_example(page):
    page.get_by_role("tab", name="FEV1 in COPD").click()
    page.get_by_role("button", name="Fill in the paper's example").click()
    expect(page.locator("#headline")).to_be_visible()


def test_copd_example_matches_publication_and_is_marked_once_edited(page):
    open_copd_example(page)
    rows = read_table_rows(page, "#headline")
    published = {  # continued smoking, and then quitting
        "Change, mL a year": [-70, -40],
        "95% interval, latent": [-128, -11, -98, 18],
        "Mild at year 11": [9, 37],
        "Moderate at year 11": [84, 63],
        "Severe at year 11": [7, 0],
    }
    for name, expected in published.items():
        assert rows[name] == pytest.approx(expected, abs=1), name
    assert rows["95% interval, measured"][:2] == [-132, -7]

    get_field(page, "Age").fill("66")
    expect_message(page, "Age", "Age is outside the 35 to 60 years", is_error=False)
    expect_message(page, "O'Connor", "still the example's value", is_error=False)
    expect(page.locator(".inputs")).to_contain_text("-12.73This is still the example's value")
    page.get_by_role("button", name="Clear the form").click()
    expect(page.get_by_text("How will this smoker's FEV1 change?")).to_be_visible()
    expect(get_field(page, "O'Connor")).to_have_value("")


def test_copd_numbers_are_read_as_typed(page):
    page.get_by_role("tab", name="FEV1 in COPD").click()
    get_field(page, "Sex").select_option("Male")
    typed = {"Age": "55", "Weight": "75", "Height": "170", "Gain": "0,1", "Earlier": "-1\t2800"}
    fill_fields(page, typed | {"O'Connor": "\N{MINUS SIGN}12.73"})
    expect_message(page, "FEV1 after", "Enter a value.")
    get_field(page, "FEV1 after").press_sequentially("2,75")
    get_field(page, "FEV1 after").hover()
    page.mouse.wheel(0, 100)
    page.wait_for_function("scrollY > 0")
    patient = {"age": 55, "weight": 75, "height": 1.7, "jump": 0.1, "fev1": 2.75, "sex": "male"}
    expected = simstudy.predict_copd(
        **patient, smoking="continuous", oconnor=-12.73, measurements={-1: 2.8}, compare=True
    )
    expect(page.locator("#headline")).to_contain_text(expected.format_summary().iloc[2, 1])
    table = pd.read_csv(download_file(page, "Download as CSV"))
    np.testing.assert_allclose(table["mean"], expected.years["mean"], rtol=1e-12)
    assert set(table["input: Height, m"]) == {1.7}

    fill_fields(page, {"Gain": "0,1 L", "Height": "67", "Earlier": "1 <b>x</b>"})
    expect_message(page, "Gain", "'0,1 L' is not a number")
    expect_message(page, "Height", "in metres, or 120 to 230, in cm; got 67")
    expect_message(page, "Earlier", "'<b>x</b>' is not a number")
    expect(page.locator("#copd_result").locator(".tile, img, table")).to_have_count(0)


def test_copd_page_fits_a_phone_and_a_printed_page(page):
    page.set_viewport_size({"width": 390, "height": 800})
    open_copd_example(page)
    assert list_overflowing_elements(page) == []
    scales = page.locator("figure img").evaluate_all(
        """images => Promise.all(images.map(
            image => image.decode().then(() => image.width / image.naturalWidth)))"""
    )
    assert len(scales) == 2 and min(scales) > 0.95  # the smallest text is 8 pt

    page.set_viewport_size({"width": 700, "height": 800})  # A4 within its margins
    page.emulate_media(media="print")
    try:
        assert list_overflowing_elements(page) == []
        expect(page.locator(".inputs:visible")).to_contain_text("Weight, kg75")
        expect(page.locator(":is(input, textarea, button, a):visible")).to_have_count(0)
    finally:
        page.emulate_media(media="null")


def test_risk_page_matches_predict_risk_and_saves_its_inputs(page, fit_directory):
    expect(get_field(page, "age_c")).to_have_accessible_description(
        re.compile(r"-\d+ to \d+ in the fit\. It enters: the event hazard")
    )
    fill_fields(page, {"age_c": "4", "Measurements": "FEV1,time\n70,0\n61.5,1\n\n52,2.5\n"})
    expected = predict_risk(fit_directory / "pooled.json", VISITS.assign(age_c=4))
    expect_risks(page, expected)
    expect(page.get_by_role("alert")).to_contain_text("3 ahead: outside the fitted follow-up")
    expect(page.get_by_role("status")).to_contain_text("Risk of the event by time 5.5")
    table = pd.read_csv(download_file(page, "Download as CSV"))
    np.testing.assert_allclose(table["risk"], expected["risk"], rtol=1e-12)
    assert set(table["input: Measurements: time, fev1"]) == {"0, 70; 1, 61.5; 2.5, 52"}
    document = download_file(page, "Download as a page").read_text("utf-8")
    for text in (">61.5</td>", "pooled.json", "assoc.value", "data:image/svg+xml"):
        assert text in document

    get_field(page, "Event-free until").fill("2")
    expect_message(page, "Event-free until", "The last record is at time 2.5")
    expect(page.locator("#risks")).to_have_count(0)
    page.get_by_role("link", name="Event-free until").click()
    expect(get_field(page, "Event-free until")).to_be_focused()
    get_field(page, "Measurements").fill("")
    patient = pd.DataFrame({"time": [0], "fev1": [np.nan], "age_c": 4})
    expect_risks(page, predict_risk(fit_directory / "pooled.json", patient, now=2))


def test_risk_page_rejects_extreme_values_unless_accepted(page, fit_directory):
    fill_fields(page, {"age_c": "60", "Measurements": "0 2,7\n1 2,5"})
    expect_message(page, "age_c", "'age_c' is 60")
    expect_message(page, "Measurements", "'fev1' is 2.7, 2.5")
    get_field(page, "Measurements").fill("0 70\n1 9999\n2 66\n3 61")
    expect_message(page, "Measurements", "9999")
    assert "--" not in page.get_by_role("alert").inner_text()
    fill_fields(page, {"age_c": "40,5", "Measurements": "0 70\n1 61,5\n2,5 52"})
    expect_message(page, "age_c", 'tick "Accept extreme values"')
    get_field(page, "Accept extreme values").check()
    patient = VISITS.assign(age_c=40.5)
    expect_risks(page, predict_risk(fit_directory / "pooled.json", patient, allow_extreme="age_c"))


def test_wrong_file_keeps_the_fit_and_the_patient(page, fit_directory):
    fill_fields(page, {"age_c": "4", "Measurements": "0 70"})
    expect(page.locator("#risks")).to_be_visible()
    damaged = (fit_directory / "causes.json").read_bytes().replace(b'"theta"', b'"other"')
    for content, message in {b"[1]": "is not a saved fit", damaged: "lacks the entry"}.items():
        file = {"name": "notes.json", "mimeType": "text/plain", "buffer": content}
        get_field(page, "Open").set_input_files(file)
        expect(page.get_by_role("alert")).to_contain_text(re.compile(f"'notes.json'.*{message}"))
    expect(page.locator("#risk_fit")).to_contain_text("pooled.json")
    expect(get_field(page, "age_c")).to_have_value("4")
    expect(page.locator("#risks")).to_be_visible()

    get_field(page, "Open").set_input_files(fit_directory / "causes.json")
    get_field(page, "group").select_option("<i>b</i>")
    get_field(page, "Measurements").fill(VISITS.to_csv(sep=" ", header=False, index=False))
    expect_risks(page, predict_risk(fit_directory / "causes.json", VISITS.assign(group="<i>b</i>")))
    expect(page.locator("main i")).to_have_count(0)
    expect(page.get_by_text("This file cannot be opened")).to_have_count(0)


def test_risk_page_takes_a_registry_model(page, fit_directory):
    get_field(page, "Open").set_input_files(fit_directory / "registry.json")
    texts = {"modulator": "0 0\n0,5 1\n3 0", "start": "4", "Recurrent events": "0,8\n1.7"}
    fill_fields(page, texts | {"Measurements: time, fev1, bmi": "0 70 19\n1\t\t18\n2 52 NA"})
    visits = pd.DataFrame({"time": [0, 1, 2], "fev1": [70, None, 52], "bmi": [19, 18, None]})
    arguments = {
        "fit": fit_directory / "registry.json",
        "visits": visits.assign(start=4),
        "time_varying": pd.DataFrame({"time": [0, 0.5], "modulator": [0, 1]}),
        "future_covariates": pd.DataFrame({"time": [3], "modulator": [0], "start": [4]}),
        "recurrent_events": pd.DataFrame({"time": [0.8, 1.7]}),
    }
    expect_risks(page, predict_risk(**arguments))
    counts = simstudy.predict_recurrent_events(**arguments)["expected_count"]
    expect(page.locator("#recurrent tbody tr")).to_contain_text([f"{x:.2f} (" for x in counts])
    expect(page.locator("#markers caption")).to_have_text(["fev1", "bmi"])


def test_every_control_has_a_name_and_shows_keyboard_focus(page):
    expect(get_field(page, "age_c")).to_be_visible()
    for tab_name in ("Risk from a joint fit", "FEV1 in COPD"):
        page.get_by_role("tab", name=tab_name).click()
        controls = page.locator(".controls").locator(":is(input, select, textarea, button):visible")
        get_focus = """element => ({
            name: (element.labels[0] ?? element).innerText,
            hasOutline: getComputedStyle(element).outlineStyle === "solid",
            isFocused: element === document.activeElement})"""
        for control in controls.all():
            page.keyboard.press("Tab")
            focus = control.evaluate(get_focus)
            assert focus["name"] and focus["hasOutline"] and focus["isFocused"], focus


def test_lost_connection_removes_the_result(page):
    fill_fields(page, {"age_c": "4", "Measurements": "0 70"})
    expect(page.locator("#risks")).to_be_visible()
    page.evaluate("Shiny.shinyapp.$socket.close()")
    expect(page.get_by_role("alert")).to_contain_text("Disconnected")
    expect(page.locator("#risks")).to_have_count(0)


def test_server_rejects_other_hosts_and_origins(server):
    def get_status(path="/", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            return response.status

    websocket_headers = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    assert get_status() == get_status(Host="localhost:9000") == 200
    assert get_status(Host="other.invalid") == 403
    assert get_status("/websocket/", Origin=server.url, **websocket_headers) == 101
    assert get_status("/websocket/", Origin="http://other.invalid", **websocket_headers) == 403


def test_serve_reports_occupied_port_and_missing_extra(server, monkeypatch):
    with pytest.raises(simstudy.InputError, match="Choose another --port"):
        execute_command(port=server.port, browser=False)
    monkeypatch.setitem(sys.modules, "shiny", None)
    with pytest.raises(simstudy.SimstudyError, match=r'pip install "\.\[web\]"'):
        execute_command(port=server.port, browser=False)
