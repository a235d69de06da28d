import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy import InputError, Model, read_cohort
from simstudy.io.cohorts.missing_codes import detect_missing_codes

VISITS = pd.DataFrame({"id": [2, 2, 1, 1], "time": [1, 0, 1, 0]})
PATIENTS = pd.DataFrame({"id": [1, 2], "time": [4.0, 3], "event": [1, 0]})


def read_marker(cells, family="gaussian", formula="y ~ time", **options):
    visits = VISITS.assign(y=cells, exposure=[0.5, 1, 2, 1])
    return read_cohort(visits, PATIENTS, model=Model(formula, family=family), **options)


@pytest.mark.parametrize(
    "cells",
    [
        ["<5", "7.5", ">1000", "20"],
        ["< 5", "7,5", "≥1000", " 20"],
        ["<=5.0", 7.5, ">= 1e3", 20],
        pd.Categorical(["≤5", "7.5", ">1,000.0", "20"]),
    ],
)
def test_censored_cells_follow_their_visits(cells):
    cohort = read_marker(cells)
    assert cohort.measurements["y"].tolist() == [20, 1000, 7.5, 5]
    assert cohort.censoring["y"].tolist() == [0, 1, 0, -1]
    assert cohort.visits["y"].tolist() == ["20.0", ">1000.0", "7.5", "<5.0"]
    again = read_cohort(cohort.visits, cohort.patients, model=cohort.model)
    assert again.censoring["y"].tolist() == [0, 1, 0, -1]


def test_decimal_option_resolves_ambiguous_censored_cells():
    cells = ["<1.699", "3.204", "2.500", "4.125"]
    assert read_marker(cells, decimal=".").measurements["y"].tolist() == [4.125, 2.5, 3.204, 1.699]


def test_excluded_censored_cell_leaves_no_censoring():
    assert not read_marker(["<5", 6, 7, 8], missing={"y": "<5"}).censoring
    assert not read_marker(["5", "6", "NA", 8]).censoring


@pytest.mark.parametrize(
    "cells",
    [[1, 0, np.nan, 1], ["Yes", "no", "", "YES"], [True, False, None, True], ["Y", "N", "NA", "y"]],
)
def test_binary_marker_needs_family_to_be_fitted(cells):
    assert read_marker(cells, "binomial").measurements["y"].tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="has no family"):
        simstudy.fit(VISITS.assign(y=cells), PATIENTS, marker="y ~ time")
    with pytest.raises(InputError, match="has no family"):
        simstudy.fit(read_cohort(VISITS.assign(y=cells), PATIENTS, model=Model("y ~ time")))


@pytest.mark.parametrize(
    ("cells", "family", "message"),
    [
        ([1, 2, 1, 1], "binomial", "must be 0 or 1, but holds 2 for patient 2"),
        ([1, 2, 2.5, 0], "poisson", "must be a count, but holds 2.5 for patient 1"),
        ([1, 2, -2, 0], "negative_binomial", "must be a count, but holds -2 for patient 1"),
        ([1, 2, ">10", 0], "poisson", "has censored cells"),
    ],
)
def test_value_outside_support_is_refused(cells, family, message):
    with pytest.raises(InputError, match=message):
        read_marker(cells, family)


def test_offset_column_is_kept_by_visit():
    cohort = read_marker([0, 3, 1, 2], "poisson", "y ~ time + offset(log(exposure))")
    assert cohort.measurements["exposure"].tolist() == [1, 2, 1, 0.5]


def test_overdispersed_counts_have_no_missing_value_codes():
    rng = np.random.default_rng(0)
    for _ in range(1000):
        patient_effects = rng.normal(rng.uniform(-3, 3), rng.uniform(0, 1.5), rng.integers(10, 200))
        size = rng.choice([0.3, 1, 1000])
        means = np.exp(patient_effects).repeat(rng.integers(2, 10))
        counts = rng.negative_binomial(size, size / (size + means)).astype(float)
        assert not detect_missing_codes(counts, "count")


@pytest.mark.parametrize("codes", [[99], [999], [-9], [99, 99, 99], [9999, 9999]])
def test_missing_value_code_among_counts_is_detected(codes):
    counts = np.random.default_rng(0).poisson(1.5, 500)
    assert detect_missing_codes(np.append(counts, codes).astype(float), "count") == codes[:1]
