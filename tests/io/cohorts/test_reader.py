import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy import InputError, Model
from simstudy.core import limits
from simstudy.io.cohorts.reader import read_cohort

MODEL = Model("fev1 ~ time + age", "age + sex")
VISITS = pd.DataFrame(
    {"id": [1, 1, 2, 2, 3], "time": [0, 1, 0, 0.5, 0], "fev1": [80, 78, 60, 55, 90.0]}
)
PATIENTS = pd.DataFrame(
    {
        "id": [1, 2, 3],
        "time": [2, 0.5, 3],
        "event": [1, 1, 0],
        "age": [10, 20.5, 30],
        "sex": ["f", "m", "f"],
    }
)
LONG = VISITS.merge(PATIENTS.rename(columns={"time": "event_time"}))


def build_cohort(visits=VISITS, patients=PATIENTS, model=MODEL, **options):
    return read_cohort(visits, patients, model=model, **options)


def assert_expected_cohort(cohort):
    assert cohort.patients.drop(columns="id").to_dict("list") == PATIENTS.drop(
        columns="id"
    ).to_dict("list")
    assert cohort.visit_patient.tolist() == [0, 0, 1, 1, 2]
    assert cohort.visits.drop(columns="id").to_dict("list") == VISITS.drop(columns="id").to_dict(
        "list"
    )


def test_read_cohort_accepts_two_tables_or_one_long_table():
    assert_expected_cohort(build_cohort())
    assert_expected_cohort(build_cohort(LONG, None))
    assert_expected_cohort(build_cohort(VISITS.astype({"id": float}).astype(str)))
    assert_expected_cohort(build_cohort(VISITS.set_index("id"), PATIENTS.set_index("id")))
    assert_expected_cohort(build_cohort(VISITS.convert_dtypes(), PATIENTS.convert_dtypes()))
    assert_expected_cohort(build_cohort(VISITS.astype(str), PATIENTS.astype({"id": float})))


def test_long_table_accepts_outcome_in_one_row():
    is_last = ~LONG["id"].duplicated(keep="last")
    table = LONG.assign(
        event=LONG["event"].where(is_last), event_time=LONG["event_time"].where(is_last)
    )
    assert_expected_cohort(build_cohort(table, None))


def test_read_cohort_selects_both_sheets_of_a_workbook(tmp_path):
    path = tmp_path / "cohort.xlsx"
    with pd.ExcelWriter(path) as book:
        PATIENTS.to_excel(book, sheet_name="Patients", index=False)
        VISITS.to_excel(book, sheet_name="Visits", index=False)
    assert_expected_cohort(build_cohort(path, path))


def test_read_cohort_copies_input_columns():
    visits, patients = VISITS.copy(), PATIENTS.copy()
    cohort = build_cohort(visits, patients)
    visits.loc[0, ["time", "fev1"]], patients.loc[0, ["id", "time", "age"]] = 9, 9
    assert_expected_cohort(cohort)
    assert cohort.ids.tolist() == [1, 2, 3]


def test_custom_column_names_apply_to_formulas():
    visits = VISITS.set_axis(["Subject", "Years", "FEV1 "], axis=1)
    patients = PATIENTS.set_axis(["PID", "Follow Up", "dead", "AGE", "Sex"], axis=1)
    model = Model("fev1 ~ years + I(years^2) + age", "age + sex", "years")
    names = {"id": "pid", "visit_id": "subject", "time": "years", "event_time": "follow_up"}
    cohort = build_cohort(visits, patients, model, event="dead", **names)
    assert_expected_cohort(cohort)
    assert cohort.model == Model("fev1 ~ time + I(time^2) + age", "age + sex", "time")


@given(st.permutations(range(7)))
def test_cohort_is_invariant_to_row_order_with_tied_times(order):
    visits = pd.concat([VISITS, VISITS[:2].assign(fev1=[70, 99])]).iloc[list(order)]
    assert build_cohort(visits).measurements["fev1"].tolist() == [70, 80, 78, 99, 60, 55, 90]


@pytest.mark.parametrize(
    ("codes", "options", "status", "causes"),
    [
        (["Yes", "yes ", "NO"], {}, [1, 1, 0], ("event",)),
        ([True, True, False], {}, [1, 1, 0], ("event",)),
        ([2, 2, 1], {"censored": 1}, [1, 1, 0], ("event",)),
        ([2.0, 1.0, 0.0], {"censored": 0}, [2, 1, 0], ("1", "2")),
        (["tx", "dead", "Alive"], {"censored": "alive"}, [2, 1, 0], ("dead", "tx")),
        (["lost", "dead", "alive"], {"censored": ["alive", "lost"]}, [0, 1, 0], ("event",)),
        ([1, 1, 0], {"cause": "why"}, [2, 1, 0], ("dead", "tx")),
    ],
)
def test_event_codes_map_to_status_and_causes(codes, options, status, causes):
    cohort = build_cohort(
        patients=PATIENTS.assign(event=codes, why=["tx", "dead", None]), **options
    )
    assert (cohort.status.tolist(), cohort.causes) == (status, causes)


@pytest.mark.parametrize(
    ("columns", "options", "time", "dropout"),
    [
        ({"dropout_time": [1.5, 0.5, 3], "dropout": [1, 0, 1]}, {}, [1.5, 0.5, 3], [1, 0, 1]),
        ({"dropout_time": [1.5, None, 3]}, {}, [1.5, 0.5, 3], [1, 0, 1]),
        ({"dropout_time": [1.5, 0.5, 3]}, {}, [1.5, 0.5, 3], [1, 0, 0]),
        ({"left": ["no", "no", "yes"]}, {"dropout_event": "left"}, [2, 0.5, 3], [0, 0, 1]),
    ],
)
def test_dropout_columns_map_to_time_and_indicator(columns, options, time, dropout):
    cohort = build_cohort(patients=PATIENTS.assign(**columns), **options)
    assert (cohort.dropout_time.tolist(), cohort.dropout.tolist()) == (time, dropout)


def test_age_time_scale_options_are_equivalent():
    visits = VISITS.assign(time=VISITS["time"] + LONG["age"])
    patients = PATIENTS.assign(time=PATIENTS["time"] + PATIENTS["age"])
    for cohort in (
        build_cohort(entry_age="age"),
        build_cohort(visits, patients, entry="age"),
        build_cohort(visits, patients, entry="first_visit"),
    ):
        assert cohort.entry.tolist() == [10, 20.5, 30]
        assert cohort.time.tolist() == [12, 21, 33]
        assert cohort.visit_time.tolist() == [10, 11, 20.5, 21, 30]
    with pytest.raises(InputError, match="92% of follow-up comes before"):
        build_cohort(visits, patients)
    assert build_cohort(visits, patients, entry="none").entry is None


def test_trim_drops_late_visits_and_keeps_screening_visits():
    cohort = build_cohort(VISITS.assign(time=[-1, 1, 0, 0.6, 0]), trim=True)
    assert cohort.measurements["fev1"].tolist() == [80, 78, 60, 90]
    assert cohort.notes == (
        "Visits left out because they are after the event, censoring or dropout: 1.",
        "Visits before the start of follow-up, all kept: 1.",
    )


def test_rounding_error_does_not_put_a_visit_after_the_event():
    assert build_cohort(VISITS.assign(time=[0, 1, 0, np.nextafter(0.5, 1), 0])).visit_time[3] == 0.5


def test_visit_covariates_are_constant_or_time_varying():
    visits = VISITS.assign(arm=["a", "a", "b", "b", "a"], infected=[0, 1, 0, 0, 1])
    cohort = build_cohort(visits, model=Model("fev1 ~ time + infected", "arm"))
    assert cohort.covariates["arm"].tolist() == ["a", "b", "a"]
    assert cohort.measurements["infected"].tolist() == [0, 1, 0, 0, 1]


def test_declared_category_accepts_numeric_labels():
    cohort = build_cohort(
        patients=PATIENTS.assign(stage=["1", "2", "3a"]), model=Model("fev1 ~ C(stage)")
    )
    assert cohort.covariates["stage"].tolist() == ["1", "2", "3a"]


def test_visits_suffice_without_need_outcomes():
    cohort = build_cohort(VISITS, None, Model("fev1 ~ time"), need_outcomes=False)
    assert (cohort.time.tolist(), cohort.status.any()) == ([1, 0.5, 0], False)


@pytest.mark.parametrize(
    ("visits", "patients", "options", "message"),
    [
        ({"id": [1, None, 2, 2, 3]}, {}, {}, "visits table has no id in data rows 2"),
        ({}, {"id": [1, None, 3]}, {}, "patients table has no id in data rows 2"),
        ({"id": ["01", "01", "2", "2", "3"]}, {}, {}, "lacks these ids, which have visits: 01"),
        ({"time": [0, None, 0, 0.5, 0]}, {}, {}, "'time' is empty for patient 1"),
        ({"fev1": [80, np.inf, 1, 1, 1]}, {}, {}, "'fev1' is infinite for patient 1"),
        ({"fev1": [80, "<LOD", 1, 1, 1]}, {}, {}, "'<LOD'. A value past a detection limit"),
        ({"fev1": np.nan}, {}, {}, "'fev1' is empty"),
        ({"age": [10, 11, 20.5, 21, 30]}, {}, {}, "Both tables have a column 'age'.*patients 1, 2"),
        ({}, {"time": [2, -1, 3]}, {}, "ends before it starts for patient 2"),
        ({}, {"time": [730, 183, 1096]}, {}, "differ in unit or origin.* 366 times"),
        ({}, {"time": [2, "about 0.5", 3]}, {}, "'time' must hold numbers"),
        ({}, {"sex": ["f", ".", "m"]}, {}, "'sex' is empty for patient 2"),
        ({}, {"event": [1, None, 0]}, {}, "'event' is empty for patient 2"),
        ({}, {"event": [2, 2, 1]}, {}, "holds 1, 2.*censored"),
        ({}, {"event": ["dead", "dead", "alive"]}, {"censored": "alve"}, "censored names alve"),
        ({}, {"event": ["dead", "Dead", "no"]}, {"censored": "no"}, "both 'Dead' and 'dead'"),
        ({}, {"why": ["a", None, None]}, {"cause": "why"}, "'why' is empty for patient 2"),
        ({}, {"why": ["a", "b", "b"]}, {"cause": "why"}, "patient 3, who had no event"),
        ({}, {"age": [10, "2O", 30]}, {}, "'age' must hold numbers, but holds '2O'"),
        ({}, {"age": ["1", "2", "3"]}, {}, r"as text.*C\(age\)"),
        ({}, {"sex": ["f", "m", "F"]}, {}, "both 'F' and 'f'"),
        ({}, {"dropout_time": [0.5, None, None]}, {}, "or dropout for patient 1"),
        ({}, {"dropout_time": [2.5, None, None]}, {}, "Dropout is outside follow-up"),
        ({}, {"left": [1, 0, 0]}, {"dropout_event": "left"}, "When did patient 1 drop out"),
        ({}, {}, {"event": "evnt"}, "no column 'evnt'. Did you mean 'event'"),
        ({}, {}, {"keep": ["sexx"]}, "no column 'sexx'. Did you mean 'sex'"),
        ({}, {}, {"orign": "x"}, "Did you mean 'origin'"),
    ],
)
def test_error_message_identifies_defect(visits, patients, options, message):
    with pytest.raises(InputError, match=message):
        build_cohort(VISITS.assign(**visits), PATIENTS.assign(**patients), **options)


def test_outcome_that_changes_within_a_patient_is_refused():
    with pytest.raises(InputError, match=r"'event' must have one value a patient.*patient 1"):
        build_cohort(LONG.assign(event=[0, 1, 1, 1, 0]), None)


@pytest.mark.parametrize("limit", ["MAX_PATIENTS", "MAX_VISITS"])
@pytest.mark.parametrize("tables", [(VISITS, PATIENTS), (LONG, None)])
def test_cohort_past_the_limits_is_refused(monkeypatch, limit, tables):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=f"{limit[4:].lower()} is past the limit of 2"):
        build_cohort(*tables)


@pytest.mark.parametrize("is_long", [False, True])
def test_keep_all_retains_parsable_columns(is_long):
    visits = VISITS.assign(weight=[50, None, 60, 61, 70])
    patients = PATIENTS.assign(site=["a", None, "b"], born=pd.Timestamp("2000-01-01"))
    long = visits.merge(patients.rename(columns={"time": "event_time"}))
    tables = (long, None) if is_long else (visits, patients)
    cohort = build_cohort(*tables, Model("FEV1 ~ time + AGE"), keep_all=True)
    assert (list(cohort.covariates), list(cohort.measurements)) == (
        ["AGE", "sex", "site"],
        ["FEV1", "weight"],
    )
    assert cohort.covariates["site"].tolist() == ["a", None, "b"]
