"""Properties of all commands."""

import subprocess
import sys

import pytest

from simstudy import InputError
from simstudy.cli.app import COMMANDS, app
from simstudy.models.baselines import BASELINES, WeibullBaseline


def test_help_of_every_command_imports_no_numerical_library():
    code = (
        "import sys; from simstudy.cli.app import COMMANDS, app\n"
        "for name in COMMANDS: app.help_print([name])\n"
        "assert not {'numpy', 'pandas', 'pydantic'} & sys.modules.keys()"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Usage: simstudy") == len(COMMANDS)


@pytest.mark.parametrize(("command", "text"), [("fit", "The exit code is 1"), ("replay", "code 1")])
def test_command_help_shows_long_description(command, text):
    arguments = [sys.executable, "-m", "simstudy", command, "--help"]
    assert text in " ".join(subprocess.check_output(arguments, text=True).split())


def test_fit_accepts_every_registered_baseline(monkeypatch):
    arguments = ["fit", "absent.csv", "--marker", "fev1 ~ time", "--baseline", "custom"]
    with pytest.raises(InputError, match="no baseline 'custom'"):
        app(arguments)
    monkeypatch.setitem(BASELINES, "custom", WeibullBaseline)
    with pytest.raises(InputError, match=r"absent\.csv"):
        app(arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "fit.json", ".", "--out", "visits.csv"],
        ["fit", "a.csv", "--marker", "y ~ 1", "--time-varying", "b.csv", "--out", "b.csv"],
        ["predict", "fit.json", ".", "--time-varying", "b.csv", "--out", "b.csv"],
        ["predict", "fit.json", ".", "--future-covariates", "b.csv", "--out", "b.csv"],
        ["fit", ".", "--marker", "y ~ 1", "--out", "time_varying.csv"],
        ["predict", "fit.json", ".", "--out", "time_varying.csv"],
        ["summarize", "book.xlsx#estimates", "--export", "book.xlsx"],
    ],
)
def test_output_cannot_replace_input(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("visits.csv", "patients.csv", "time_varying.csv", "book.xlsx"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="is an input"):
        app([*arguments, "--overwrite"])
