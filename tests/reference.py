"""Cohorts with reference results.

`cf500` and `recurrent` are synthetic and are committed. The others are third-party data, so their
tests run only where SIMSTUDY_REFERENCE, or a directory beside the checkout, supplies them.
"""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

DATA_DIRECTORY = Path(__file__).parent / "data"
EXTERNAL_DIRECTORY = Path(
    os.environ.get("SIMSTUDY_REFERENCE", DATA_DIRECTORY.parents[2] / "shared" / "reference")
)
FORMULAS = {
    "cf500": {"marker": "fev1 ~ time*severe + age_c", "hazard": "age_c + severe"},
    "papworth": {"marker": "fev1 ~ time", "hazard": ""},
    "pbc2": {"marker": "log_bili ~ time", "hazard": "dpen + age"},
    "aids": {"marker": "cd4 ~ time + time:ddI", "hazard": "ddI"},
}
JOINT_CASES = {
    "binary_marker": {
        "marker": ["log_bili ~ time", "albumin ~ time", "hepatomegaly ~ time"],
        "hazard": "dpen + age",
        "random": {"hepatomegaly": "1"},
        "family": {"hepatomegaly": "binomial"},
    },
    "recurrent": {"marker": "fev1 ~ time", "hazard": "severe"},
}
"""The formulas of the cases that only the joint model fits, with Weibull baselines."""


def get_directory(name):
    is_committed = name in ("cf500", "recurrent")
    directory_name = "multivariate" if name == "binary_marker" else name
    path = (DATA_DIRECTORY if is_committed else EXTERNAL_DIRECTORY) / directory_name
    if not path.exists():
        pytest.skip(f"the {name} data are not redistributable; set SIMSTUDY_REFERENCE to use them")
    return path


def load_tables(name):
    visits, patients = (
        pd.read_csv(get_directory(name) / f"{part}.csv") for part in ("visits", "patients")
    )
    if name == "pbc2":
        patients["dpen"] = (patients["drug"] == "D-penicil").astype(int)
    if name == "aids":
        patients["ddI"] = (patients["drug"] == "ddI").astype(int)
    return visits, patients


def load_recurrent_events():
    return pd.read_csv(get_directory("recurrent") / "recurrent_events.csv")


def load_expected(name):
    return json.loads((get_directory(name) / "expected.json").read_text())


def assert_estimate_matches(fit, parameter, target):
    """Assert that the estimate is within 0.01 SE of `target`, and its SE within 1%."""
    row = fit.summary.loc[parameter]
    assert row["estimate"] == pytest.approx(target["estimate"], abs=0.01 * target["se"]), parameter
    assert row["se"] == pytest.approx(target["se"], rel=0.01), parameter
