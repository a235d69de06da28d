"""Defects that would give a plausible but wrong fit, and the ordinary data that resemble them."""

import numpy as np
import pandas as pd
import pytest
import reference

from simstudy import InputError, Model
from simstudy.cli.fit_flags import LayoutFlags
from simstudy.io.cohorts.missing_codes import detect_missing_codes
from simstudy.io.cohorts.reader import read_cohort

VISITS, PATIENTS = reference.load_tables("cf500")
MODEL = Model(**reference.FORMULAS["cf500"])
AGE = PATIENTS["age_c"] + 15
VISIT_AGE = AGE.to_numpy()[VISITS["id"] - 1]
STATUS = PATIENTS["event"].map({0: "alive", 1: "dead"})


def build_cohort(visits=VISITS, patients=PATIENTS, model=MODEL, **options):
    return read_cohort(visits, patients, model=model, **options)


def set_cells(table, column, values):
    """Return `table` with `values` in `column`, from the row with index 1."""
    cells = table[column].tolist()
    cells[1 : 1 + len(values)] = values
    return table.assign(**{column: cells})


def join_tables(visits=VISITS, patients=PATIENTS):
    return visits.merge(patients.rename(columns={"time": "event_time"}))


@pytest.mark.parametrize("count", [1, 5, 1500])
@pytest.mark.parametrize("code", [9999, 999, 998, 888, 777, 999.9, 99999, -99, -999, -99.9])
def test_code_in_marker_is_refused_until_declared(code, count):
    visits = set_cells(VISITS, "fev1", [code] * count)
    with pytest.raises(InputError, match=f"'fev1' holds {code} for patient.*--missing.*--allow-ex"):
        build_cohort(visits)
    for missing in (code, [code], {"FEV1": code}):
        assert len(build_cohort(visits, missing=missing).visit_time) == len(VISITS) - count
    assert len(build_cohort(visits, allow_extreme="fev1").visit_time) == len(VISITS)


RNG = np.random.default_rng(1)
SAMPLES = {
    "percent": RNG.normal(75, 18, 500).clip(15).round(),
    "litres": RNG.normal(2.8, 0.8, 500).clip(0.4).round(2),
    "bilirubin": RNG.lognormal(0.5, 1, 2000).round(1),
    "log": RNG.normal(0.5, 1, 500),
    "platelets": RNG.lognormal(5.4, 0.45, 2000).round(),
    "binary": RNG.integers(0, 2, 200),
    "stage": RNG.integers(1, 5, 200),
    "count": RNG.poisson(0.8, 300),
    "age": RNG.integers(6, 45, 300),
    "old": RNG.integers(45, 86, 300),
    "sign": [-1, 1] * 50,
    "height": np.arange(150, 195),
    "change": RNG.normal(3, 1.2, 100).clip(0).round(),
}


@pytest.mark.parametrize(
    ("sample", "codes"),
    [
        ("percent", [-1]),
        ("percent", [-9]),
        ("percent", [-99, -9, 888, 999, 9999]),
        ("percent", [10000]),
        ("percent", [float(np.float32(999.9))]),
        ("litres", [9]),
        ("litres", [9.99]),
        ("litres", [88, 99]),
        ("bilirubin", [99]),
        ("bilirubin", [-1]),
        ("log", [np.log(9999)]),
        ("platelets", [9999]),
        ("binary", [9]),
        ("binary", [8, 9]),
        ("binary", [-1]),
        ("binary", [99] * 90),
        ("stage", [9]),
        ("count", [99]),
        ("count", [-1] * 3),
        ("age", [99]),
        ("sign", [9]),
        ("height", [0]),
    ],
)
def test_codes_are_detected(sample, codes):
    assert detect_missing_codes(np.append(SAMPLES[sample], codes) * 1.0) == sorted(set(codes))


@pytest.mark.parametrize(
    ("sample", "values"),
    [
        ("percent", [8, 9, 160]),
        ("bilirubin", [97.3]),
        ("platelets", [999, 1400]),
        ("platelets", [2000]),
        ("binary", [-1] * 90),
        ("count", [9]),
        ("count", [7, 8, 9]),
        ("count", [25]),
        ("old", [99]),
        ("height", [0] * 40),
        ("change", [-1]),
    ],
)
def test_real_extremes_are_not_codes(sample, values):
    assert detect_missing_codes(np.append(SAMPLES[sample], values) * 1.0) == []


@pytest.mark.parametrize(
    ("table", "column", "code"),
    [
        ("patients", "severe", 9),
        ("patients", "age_c", -99),
        ("patients", "time", 999),
        ("visits", "time", -1),
        ("visits", "time", -99),
        ("visits", "time", 9999),
    ],
)
def test_code_in_covariate_or_time_is_refused_even_with_trim(table, column, code):
    tables = {"visits": VISITS, "patients": PATIENTS}
    tables[table] = set_cells(tables[table], column, [code] * 5)
    with pytest.raises(InputError, match=f"'{column}' holds {code} for patients"):
        build_cohort(**tables, trim=True)
    with pytest.raises(InputError, match=f"'{column}' is empty for patients"):
        build_cohort(**tables, missing={column: code})


def test_code_is_detected_before_a_transform():
    with pytest.raises(InputError, match="'fev1' holds 999 "):
        build_cohort(set_cells(VISITS, "fev1", [999]), model=Model("log(fev1 + 50) ~ time"))


def test_declared_category_may_have_level_nine():
    cohort = build_cohort(
        patients=set_cells(PATIENTS, "severe", [9]), model=Model("fev1 ~ C(severe)")
    )
    assert cohort.covariates["severe"][1] == 9


def test_declared_codes_apply_to_text_but_not_ids():
    cohort = build_cohort(set_cells(VISITS, "fev1", ["not done"]), missing=["Not done", 499])
    assert (len(cohort), len(cohort.visit_time)) == (500, len(VISITS) - 1)
    assert "Missing-value codes in 'fev1': 1." in cohort.notes
    assert cohort.read_options == {"missing": {"*": ["Not done", "499"]}}


def test_placeholder_date_is_refused():
    def convert_to_dates(table):
        days = (table["time"] * 365.25).to_numpy().astype("timedelta64[D]")
        return table.assign(time=(np.datetime64("2010-01-01") + days).astype(str))

    patients = set_cells(convert_to_dates(PATIENTS), "time", ["9999-12-31"]).assign(
        start="2010-01-01"
    )
    with pytest.raises(InputError, match="'time' holds 9999-12-31 for patient 2,"):
        build_cohort(convert_to_dates(VISITS), patients, origin="start")


def test_flags_give_codes_by_column():
    flags = LayoutFlags(missing=["fev1=999,-99", "9999", "fev1=888"], allow_extreme="a, b")
    assert flags.to_options() == {
        "missing": {"fev1": ["999", "-99", "888"], "*": ["9999"]},
        "allow_extreme": ["a", "b"],
    }


@pytest.mark.parametrize("cell", [".", "NaN", "NULL", "-", "null", "?", "n/a", "Unknown", " "])
def test_empty_status_is_not_an_event(cell):
    patients = set_cells(PATIENTS.assign(event=STATUS), "event", [cell])
    with pytest.raises(InputError, match=r"'event' is empty for patient 2\."):
        build_cohort(patients=patients, censored="alive")


def test_dash_can_be_declared_as_censored():
    patients = PATIENTS.assign(event=PATIENTS["event"].map({0: "-", 1: "+"}))
    assert (
        build_cohort(patients=patients, censored="-").status.tolist() == PATIENTS["event"].tolist()
    )


def test_code_or_loss_to_follow_up_is_not_an_event():
    with pytest.raises(InputError, match="'event' holds 9 for patient 2,"):
        build_cohort(patients=set_cells(PATIENTS, "event", [9]), censored=0)
    patients = set_cells(PATIENTS.assign(event=STATUS), "event", ["Lost to follow-up"])
    with pytest.raises(InputError, match="for patient 2, which would count as an event"):
        build_cohort(patients=patients, censored="alive")
    assert len(build_cohort(patients=patients, censored="alive", cause="event").causes) == 2


@pytest.mark.parametrize(
    ("spelling", "variant"),
    [("P{}", "p{}"), ("{}", "00{}"), ("P{}", "P0{}"), ("P{}", "P {}"), ("{}", "{}.0")],
)
def test_id_variants_are_refused_unless_listed(spelling, variant):
    table = join_tables()
    ids = [(variant if row == 1 else spelling).format(id) for row, id in enumerate(table["id"])]
    with pytest.raises(InputError, match=f"leading zeros: '{ids[0]}' and '{ids[1]}'"):
        build_cohort(table.assign(id=ids), None)
    listed = pd.concat([PATIENTS[:1], PATIENTS]).assign(id=pd.unique(np.array(ids)))
    assert len(build_cohort(VISITS.assign(id=ids), listed)) == 501


def test_distinct_compound_ids_are_accepted():
    table = join_tables()
    ids = [f"{id // 20} {id % 20 * 10}" for id in table["id"]]
    assert len(build_cohort(table.assign(id=ids), None)) == 500


@pytest.mark.parametrize("factor", [365.25 / 12 / 7, 7, 12, 52.18, 365.25])
@pytest.mark.parametrize("patient_count", [30, 500])
def test_other_unit_is_refused_in_either_direction(factor, patient_count):
    visits, patients = VISITS[VISITS["id"] <= patient_count], PATIENTS[:patient_count]
    longer = patients.assign(time=patients["time"] * factor)
    with pytest.raises(InputError, match=r"differ in unit or origin.*--same-time-scale"):
        build_cohort(visits, longer)
    assert len(build_cohort(visits, longer, same_time_scale=True)) == patient_count
    with pytest.raises(InputError, match="differ in unit or origin"):
        build_cohort(visits.assign(time=visits["time"] * factor), patients, trim=True)


@pytest.mark.parametrize(
    ("visit_shift", "end_shift", "columns"),
    [
        (0, AGE, {}),
        (0, AGE - AGE.min(), {}),
        (0, AGE, {"entry": AGE}),
        (0, 2010, {}),
        (-3, 0, {}),
        (VISIT_AGE, 0, {}),
    ],
)
def test_other_origin_is_refused(visit_shift, end_shift, columns):
    visits = VISITS.assign(time=VISITS["time"] + visit_shift)
    patients = PATIENTS.assign(time=PATIENTS["time"] + end_shift, **columns)
    with pytest.raises(InputError, match="differ in unit or origin"):
        build_cohort(visits, patients, trim=True)


def test_trim_does_not_hide_another_unit_under_heavy_dropout():
    dropout_time = np.random.default_rng(5).exponential(0.7, 501)[VISITS["id"]]
    visits = VISITS[VISITS["time"] <= dropout_time]
    with pytest.raises(InputError, match="differ in unit or origin"):
        build_cohort(visits.assign(time=visits["time"] * 12), trim=True)


def test_row_without_id_is_reported_once():
    patients = PATIENTS.astype({"id": str}).reindex(range(-1, 500))
    with pytest.raises(InputError, match=r"^The patients table has no id in data rows 1\.$"):
        build_cohort(patients=patients)


def test_isolated_early_visit_is_refused():
    visits = set_cells(VISITS, "time", [-97.3])
    with pytest.raises(InputError, match=r"up to 97\.3 before the start.* patient 1\."):
        build_cohort(visits)
    assert build_cohort(visits, allow_extreme="time").visit_time[0] == -97.3


@pytest.mark.parametrize("step", [1, 2, 10])
def test_duplicate_rows_are_refused(step):
    visits = pd.concat([VISITS, VISITS[::step]])
    with pytest.raises(InputError, match=r"visits repeat another row.*--allow-duplicates"):
        build_cohort(visits)
    assert len(build_cohort(visits, allow_duplicates=True).visit_time) == len(visits)


def test_real_repeated_measurements_are_kept():
    noise = np.random.default_rng(2).normal(0, 1.5, 3 * len(VISITS))
    triplicates = pd.concat([VISITS] * 3).assign(fev1=lambda table: (table["fev1"] + noise).round())
    for visits in (triplicates, pd.concat([VISITS, VISITS[::50]])):
        assert len(build_cohort(visits).visit_time) == len(visits)


@pytest.mark.parametrize("unvisited_proportion", [0, 0.06, 0.2])
@pytest.mark.parametrize("entry_range", [(6, 30), (2, 8), (0, 4), (3, 3)])
def test_immortal_time_is_refused_until_entry_is_given(entry_range, unvisited_proportion):
    rng = np.random.default_rng(3)
    entry = rng.uniform(*entry_range, 500)
    visits = VISITS.assign(time=VISITS["time"] + entry[VISITS["id"] - 1])
    visits = visits[(rng.random(500) >= unvisited_proportion)[VISITS["id"] - 1]]
    patients = PATIENTS.assign(time=PATIENTS["time"] + entry)
    with pytest.raises(InputError, match=r"immortal time.*entry='age_at_entry'"):
        build_cohort(visits, patients.assign(age_at_entry=entry))
    with pytest.raises(InputError, match=r"immortal time.*--entry"):
        build_cohort(visits, patients)
    assert (
        build_cohort(visits, patients.assign(t0=entry), entry="t0").entry.tolist() == entry.tolist()
    )
    assert build_cohort(visits, patients, entry="none").entry is None


@pytest.mark.parametrize("patient_count", [5, 20, 500])
@pytest.mark.parametrize(
    "is_kept",
    [
        VISITS["time"] == 0,
        VISITS["time"] < 1,
        VISITS["time"] > 0.9,
        VISITS.groupby("id").cumcount() % 8 == 0,
        RNG.random(len(VISITS)) < 0.1,
        VISITS["time"] <= RNG.exponential(1, 501)[VISITS["id"]],
    ],
    ids=["baseline", "first year", "late start", "biennial", "sparse", "heavy dropout"],
)
def test_ordinary_visit_patterns_are_accepted(is_kept, patient_count):
    visits = VISITS[is_kept & (VISITS["id"] <= patient_count)]
    assert len(build_cohort(visits, PATIENTS[:patient_count]).visit_time) == len(visits)


def test_trim_accepts_visits_after_a_non_terminal_event_or_a_cut_off():
    event_time = np.random.default_rng(4).exponential(0.7, 500)
    end = np.minimum(PATIENTS["time"], event_time)
    for patients in (
        PATIENTS.assign(time=end, event=end == event_time),
        PATIENTS.assign(time=PATIENTS["time"].clip(upper=1.0)),
    ):
        assert build_cohort(patients=patients, trim=True).status.sum() == patients["event"].sum()


@pytest.mark.parametrize("name", ["cf500", "papworth", "pbc2", "aids", "multivariate", "recurrent"])
def test_reference_cohorts_are_accepted(name):
    visits, patients = reference.load_tables(name)
    covariates = list(patients.columns[3:])
    for column in visits.filter(like="log_"):
        visits[column.removeprefix("log_")] = np.exp(visits[column]).round(1)
    for marker in visits.columns[2:]:
        for tables in ((visits, patients), (join_tables(visits, patients), None)):
            cohort = build_cohort(*tables, Model(f"{marker} ~ time"), keep=covariates)
            assert len(cohort.visit_time) == visits[marker].count()


def test_all_defects_are_listed_at_once():
    visits = set_cells(pd.concat([VISITS, VISITS]), "fev1", [9999])
    visits = set_cells(visits, "id", [1, 777])
    patients = set_cells(set_cells(PATIENTS, "severe", [9]), "age_c", [np.nan])
    patients = set_cells(patients, "event", [np.nan]).assign(time=PATIENTS["time"] * 12)
    with pytest.raises(InputError) as error:
        build_cohort(visits, patients, keep=["sex"])
    expected = [
        "ids, which",
        "9999",
        "'event' is",
        "unit",
        "'severe'",
        "'age_c'",
        "'sex'",
        "repeat",
    ]
    lines = str(error.value).splitlines()
    assert len(lines) == len(expected)
    assert all(any(phrase in line for line in lines) for phrase in expected)


@pytest.mark.parametrize("label", ["Total", "Mean (n=500)", None])
def test_summary_row_is_named(label):
    patients = pd.concat([PATIENTS, PATIENTS.sum().to_frame().T.assign(id=label)])
    with pytest.raises(InputError, match=r"summary row.*data row 501"):
        build_cohort(patients=patients)


@pytest.mark.parametrize(
    "option", ["event", "event_time", "cause", "dropout_time", "allow_extreme"]
)
def test_option_that_names_no_column_is_refused(option):
    with pytest.raises(InputError, match=r"no column:? 'dead'"):
        build_cohort(
            patients=PATIENTS[["id", "age_c", "severe"]], need_outcomes=False, **{option: "dead"}
        )


def read_new_patients(visits, patients, **options):
    return build_cohort(visits, patients, need_outcomes=False, new_patients=True, **options)


@pytest.mark.parametrize("visits", [VISITS[:0], VISITS[:1].assign(fev1=np.nan)])
def test_new_patient_needs_no_measurement(visits):
    cohort = read_new_patients(visits, PATIENTS[:1].drop(columns=["time", "event"]))
    assert (cohort.time.tolist(), len(cohort.visit_time)) == ([0], 0)


def test_saved_options_apply_where_their_columns_exist():
    saved = {"event": "status", "censored": ["alive"], "missing": {"fev1": ["999"]}}
    visits = set_cells(VISITS[VISITS["id"] == 2], "fev1", [999])
    patient = PATIENTS[1:2].drop(columns=["time", "event"])
    cohort = read_new_patients(visits, patient, saved_options=saved)
    assert (cohort.status.tolist(), len(cohort.visit_time)) == ([0], len(visits) - 1)
    assert read_new_patients(visits, patient.assign(status="dead"), saved_options=saved).status == 1


def test_check_cohort_joins_the_defect_list():
    with pytest.raises(InputError, match=r"holds 9999.*\n500 patients"):
        build_cohort(
            set_cells(VISITS, "fev1", [9999]),
            check_cohort=lambda cohort, defects: defects.add(f"{len(cohort)} patients"),
        )
