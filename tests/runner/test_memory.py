"""Scoring a scenario one group of parameters at a time."""

import numpy as np
import pandas as pd
import pytest
from runner.studies import create_stub_study, run

from simstudy import FitError
from simstudy.report import origin
from simstudy.report.results import read_results


def estimate_erratically(cohort, rng):
    """Fail, omit a parameter or give NaN for the first one, each in some replicates."""
    if rng.random() < 0.2:
        raise FitError("no events")
    estimates = {"extra.a": np.nan if rng.random() < 0.3 else 1.0, "extra.b": rng.normal()}
    return estimates | ({"mean": (rng.normal(), 1.0)} if rng.random() < 0.8 else {})


def estimate_one_parameter(cohort, rng):
    if rng.random() > 0.9:
        raise FitError("no events")
    return {"extra.c": rng.standard_cauchy() ** 3}


def fail_always(cohort):
    raise FitError("singular")


def sort_rows(table):
    return table.sort_values(list(table), ignore_index=True)


@pytest.fixture(scope="module")
def erratic_run(tmp_path_factory):
    study = create_stub_study(replicates=40, grid={"mean": [0, 1]})
    functions = estimate_erratically, estimate_one_parameter
    study["estimators"] |= {function.__name__: function for function in functions}
    with_failure = study | {"estimators": study["estimators"] | {"broken": fail_always}}
    return {
        common: run(source, tmp_path_factory.mktemp("run"))
        for common, source in {True: study, False: with_failure}.items()
    }


@pytest.mark.parametrize("common", [False, True])
def test_scoring_by_parameter_equals_scoring_whole_scenarios(erratic_run, common, monkeypatch):
    expected = read_results(erratic_run[common], common=common)
    tables = {x: getattr(expected, x) for x in ("summary", "failures", "fits", "outliers")}
    monkeypatch.setattr(origin, "_MAX_BATCH_FITS", 1)
    monkeypatch.setattr(origin, "_MAX_PART_ROWS", 1)
    actual = read_results(erratic_run[common], common=common)
    for parts in actual.origin.read_batches():
        assert [part["parameter"].nunique() for part in parts] == [1] * 5
    for name, table in tables.items():
        assert len(table)
        pd.testing.assert_frame_equal(sort_rows(getattr(actual, name)), sort_rows(table))
