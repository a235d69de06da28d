import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy import InputError, Model, read_cohort
from tests import reference

DIRECTORY = reference.DATA_DIRECTORY / "tmerge"
PATIENTS, CHANGES, INTERVALS = (
    pd.read_csv(DIRECTORY / f"{name}.csv") for name in ("patients", "changes", "intervals")
)
VISITS = pd.DataFrame(
    [
        (row.id, time, 80 - time + row.id / 7)
        for row in PATIENTS.itertuples()
        for time in np.linspace(row.entry, row.time - 0.01, 5).round(2)
    ],
    columns=["id", "time", "fev1"],
)
MODEL = Model("fev1 ~ time + dose", "age + sex + modulator")


def build_cohort(time_varying=CHANGES, patients=PATIENTS, visits=VISITS, **options):
    return read_cohort(visits, patients, model=MODEL, time_varying=time_varying, **options)


def set_cell(table, row, column, value):
    table = table.astype({column: object})
    table.loc[row, column] = value
    return table.infer_objects()


def assert_matches_tmerge(cohort, transform=lambda time, patient_index: time):
    """Compare with the value that R gives each interval, just inside both of its ends."""
    patient_index, all_patients = INTERVALS["id"].to_numpy() - 1, np.arange(len(PATIENTS))
    assert cohort.covariate_paths.keys() == {"dose", "modulator"}
    for name, path in cohort.covariate_paths.items():
        for time in (INTERVALS["tstart"] + 0.001, INTERVALS["tstop"] - 0.001):
            values = path.evaluate(patient_index, transform(time.to_numpy(), patient_index))
            assert values.tolist() == INTERVALS[name].tolist()
    assert cohort.time == pytest.approx(transform(PATIENTS["time"].to_numpy(), all_patients))
    assert cohort.entry == pytest.approx(transform(PATIENTS["entry"].to_numpy(), all_patients))
    assert cohort.status.tolist() == PATIENTS["event"].tolist()
    assert cohort.covariates["sex"].tolist() == PATIENTS["sex"].tolist()


@pytest.mark.parametrize(
    "table",
    [
        CHANGES,
        DIRECTORY / "changes.csv",
        DIRECTORY / "intervals.csv",
        CHANGES.sample(frac=1, random_state=0),
        CHANGES.astype({"id": float}).astype(str).rename(columns=str.upper),
        pd.concat([CHANGES, CHANGES]),
        INTERVALS.merge(PATIENTS[["id", "time", "event"]]),
        CHANGES.assign(start=CHANGES["id"], stop=20),
    ],
)
def test_time_varying_table_matches_tmerge(table):
    assert_matches_tmerge(build_cohort(table))


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("tstart", "tstop", "death"), {"event": "death"}),
        (("Start", "Stop", "event"), {}),
        (("_t0", "_t", "_d"), {}),
        (("from", "to", "event"), {"start": "from", "stop": "to"}),
    ],
)
def test_intervals_serve_as_patients_or_time_varying_table(names, options):
    table = INTERVALS.rename(columns=dict(zip(("tstart", "tstop", "death"), names, strict=True)))
    table = table.sample(frac=1, random_state=0).sort_values("id")
    assert_matches_tmerge(build_cohort(None, table, **options))
    assert_matches_tmerge(build_cohort(table, **{**options, "event": "event"}))


def test_intervals_may_repeat_the_outcome_or_label_it():
    assert_matches_tmerge(build_cohort(None, INTERVALS.merge(PATIENTS[["id", "time", "event"]])))
    labelled = INTERVALS.assign(event=INTERVALS["death"].map({0: "censor", 1: "death"}))
    assert_matches_tmerge(build_cohort(None, labelled, censored="censor"))


def test_start_and_stop_beside_an_end_of_follow_up_are_covariates():
    patients = PATIENTS.drop(columns="entry").assign(start=1.0, stop=PATIENTS["time"])
    cohort = read_cohort(VISITS, patients, model=Model("fev1 ~ I(time > start)"))
    assert cohort.entry is None
    assert cohort.covariates["start"].tolist() == [1.0] * len(PATIENTS)


def test_workbook_sheets_and_directory_supply_the_table(tmp_path):
    path = tmp_path / "cohort.xlsx"
    with pd.ExcelWriter(path) as writer:
        for name, table in {
            "visits": VISITS,
            "patients": PATIENTS,
            "time_varying": CHANGES,
        }.items():
            table.to_excel(writer, sheet_name=name, index=False)
            table.to_csv(tmp_path / f"{name}.csv", index=False)
        INTERVALS.to_excel(writer, sheet_name="Drugs", index=False)
    assert_matches_tmerge(build_cohort(path, path, path))
    assert_matches_tmerge(build_cohort(f"{path}#drugs", path, path))
    assert_matches_tmerge(build_cohort(None, None, tmp_path))


def convert_to_dates(table, *names):
    """Write each time as a date, at 100 days a unit from an origin that differs by patient."""
    origin = pd.Timestamp("2010-01-01") + pd.to_timedelta(40 * table["id"], "D")
    dates = {x: origin + pd.to_timedelta((100 * table[x]).round(), "D") for x in names}
    dates["origin"] = origin
    return table.assign(**{name: x.dt.strftime("%d.%m.%Y") for name, x in dates.items()})


def test_dates_origin_unit_and_entry_age_apply():
    visits, patients = convert_to_dates(VISITS, "time"), convert_to_dates(PATIENTS, "entry", "time")
    intervals = convert_to_dates(INTERVALS, "tstart", "tstop").rename(columns={"death": "event"})
    ages = PATIENTS["age"].to_numpy()
    for tables in ((convert_to_dates(CHANGES, "time"), patients), (None, intervals)):
        cohort = build_cohort(*tables, visits, origin="origin", unit="weeks")
        assert_matches_tmerge(cohort, lambda time, _: 100 * time / 7)
        cohort = build_cohort(*tables, visits, origin="origin", entry_age="age")
        assert_matches_tmerge(cohort, lambda time, index: 100 * time / 365.25 + ages[index])


def test_rows_after_follow_up_are_ignored():
    late = PATIENTS[["id"]].assign(time=PATIENTS["time"] + 100, modulator=7, dose=9999)
    cohort = build_cohort(pd.concat([CHANGES, late, late.assign(dose="unknown")]))
    assert cohort.time_varying.equals(build_cohort().time_varying)


def test_new_patients_keep_rows_after_the_last_visit():
    visits = VISITS.groupby("id").head(1)
    patients = PATIENTS.drop(columns=["time", "event"])
    cohort = build_cohort(CHANGES, patients, visits, need_outcomes=False, new_patients=True)
    assert len(cohort.time_varying) == len(CHANGES)


def test_declared_code_is_no_change():
    extra = pd.DataFrame({"id": [1], "time": [1.0], "dose": [-99]})
    table = pd.concat([CHANGES, extra])
    with pytest.raises(InputError, match="'dose' holds -99 for patient 1,"):
        build_cohort(table)
    assert_matches_tmerge(build_cohort(table, missing={"dose": -99}))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CHANGES[CHANGES["id"] != 3], "no row for patient 3"),
        (CHANGES.iloc[:0], "no row for patients 1, 2"),
        (CHANGES.assign(dose=CHANGES["dose"].where(CHANGES["id"] != 2)), "no value for patient 2"),
        (CHANGES.iloc[1:], "first value after entry for patient 1"),
        (set_cell(CHANGES, 0, "dose", np.nan), "'dose' has its first value after entry"),
        (pd.concat([CHANGES, CHANGES[:1].assign(dose=15)]), "two different values at one time"),
        (pd.concat([CHANGES, CHANGES[:1].assign(id=77)]), "have time_varying rows: 77"),
        (pd.concat([CHANGES, pd.DataFrame({"id": ["Total"], "dose": [500]})]), "summary row"),
        (set_cell(CHANGES, 1, "time", np.nan), "a value with an empty 'time' for patient 1"),
        (set_cell(CHANGES, 1, "time", -99), "'time' holds -99 for patient 1"),
        (set_cell(CHANGES, 1, "dose", np.inf), "'dose' is infinite for patient 1"),
        (CHANGES.assign(age=CHANGES["time"] + 20), "both have a column 'age'"),
        (CHANGES.rename(columns={"time": "day"}), r"no column 'time'.*--start"),
        (CHANGES.assign(time="2020-01-31"), "holds dates but .* time_varying table and the visits"),
    ],
)
def test_defective_time_varying_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        build_cohort(table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (INTERVALS.drop(index=1), "a gap between intervals for patient 1"),
        (set_cell(INTERVALS, 0, "tstop", 3.0), "overlapping intervals for patient 1"),
        (pd.concat([INTERVALS, INTERVALS[:1]]), "overlapping intervals for patient 1"),
        (set_cell(INTERVALS, 0, "tstop", 0.1), "'tstop' before its 'tstart' for patient 1"),
        (set_cell(INTERVALS, 0, "tstop", np.nan), "an empty 'tstop' for patient 1"),
        (set_cell(INTERVALS, 1, "tstart", np.nan), "'tstart'.* for patient 1"),
        (set_cell(INTERVALS, 0, "dose", np.nan), "first value after entry for patient 1"),
    ],
)
def test_defective_intervals_are_refused_in_either_table(table, message):
    with pytest.raises(InputError, match=message):
        build_cohort(table)
    with pytest.raises(InputError, match=message):
        build_cohort(None, table, event="death")


def test_intervals_must_reach_the_end_and_have_one_event():
    with pytest.raises(InputError, match="a gap before the end of follow-up for patient 12"):
        build_cohort(INTERVALS[:-1])
    with pytest.raises(InputError, match=r"an event before the last .* for patient 1\."):
        build_cohort(None, set_cell(INTERVALS, 0, "death", 1), event="death")
    with pytest.raises(InputError, match=r"'age' must have one value a patient.* patient 1\."):
        build_cohort(None, set_cell(INTERVALS, 0, "age", 20), event="death", entry_age="age")


def test_all_defects_are_listed_at_once():
    table = INTERVALS.drop(index=1).query("id != 3").assign(sex="f")
    table.loc[table["id"] == 5, "dose"] = np.nan
    with pytest.raises(InputError) as error:
        build_cohort(table, visits=set_cell(VISITS, 0, "fev1", 9999))
    for text in ("gap between", "no row for patient 3", "column 'sex'", "no value", "9999"):
        assert text in str(error.value)


@pytest.fixture(scope="module")
def registry():
    visits, patients = reference.load_tables("cf500")
    starts = np.random.default_rng(0).uniform(0, patients["time"].max(), len(patients))
    rows = patients[["id"]]
    changes = pd.concat([rows.assign(time=0, modulator=0), rows.assign(time=starts, modulator=1)])
    return visits, patients, changes


@pytest.mark.parametrize("factor", [12, 52, 365.25, 1 / 12, 1 / 365.25])
def test_other_time_unit_is_refused(registry, factor):
    visits, patients, changes = registry
    changes = changes[changes["time"] < patients["time"].reindex(changes.index)]
    model = Model("fev1 ~ time", "modulator")
    read_cohort(visits, patients, model=model, time_varying=changes)
    changes = changes.assign(time=changes["time"] * factor)
    with pytest.raises(InputError, match=r"time_varying table's 'time' .* differ in unit"):
        read_cohort(visits, patients, model=model, time_varying=changes)
    read_cohort(visits, patients, model=model, time_varying=changes, same_time_scale=True)


@pytest.mark.parametrize("factor", [0.1, 2])
def test_early_or_late_changes_are_accepted(registry, factor):
    visits, patients, changes = registry
    changes = changes.assign(time=changes["time"] * factor)
    cohort = read_cohort(visits, patients, model=Model("fev1 ~ modulator"), time_varying=changes)
    expected_count = (changes["time"].to_numpy()[len(patients) :] <= patients["time"]).sum()
    assert len(cohort.covariate_paths["modulator"].list_changes()[0]) == expected_count


@pytest.mark.parametrize("estimator", ["joint", "two_stage"])
def test_visits_table_serves_as_time_varying_table(registry, estimator):
    visits, patients, _ = registry
    visits = visits.assign(modulator=(visits["time"] > 1 + visits["id"] % 5).astype(int))
    options = {"marker": "fev1 ~ time + modulator", "hazard": "modulator", "estimator": estimator}
    with pytest.raises(InputError, match=r"changes from visit to visit.*time_varying"):
        simstudy.fit(visits, patients, **options)
    fit = simstudy.fit(visits, patients, time_varying=visits, **options)
    changes = visits.drop_duplicates(["id", "modulator"])[["id", "time", "modulator"]]
    expected = simstudy.fit(visits, patients, time_varying=changes, **options)
    assert fit.estimate.tolist() == expected.estimate.tolist()
    with pytest.raises(InputError, match="visits and time_varying tables both have"):
        simstudy.fit(visits.assign(modulator=0), patients, time_varying=changes, **options)


@pytest.mark.parametrize("never", [99, 99999])
def test_break_point_after_follow_up_means_never(registry, never):
    visits, patients, changes = registry
    starts = changes["time"].to_numpy()[len(patients) :]
    starts = np.where(starts < patients["time"], starts, never)
    term = "I(time > start)"
    options = {"marker": f"fev1 ~ time + {term}", "hazard": term, "baseline": "weibull"}
    fit = simstudy.fit(visits, patients.assign(start=starts), **options)
    options |= {"marker": "fev1 ~ time + modulator", "hazard": "modulator"}
    expected = simstudy.fit(visits, patients, time_varying=changes, **options)
    assert fit.estimate == pytest.approx(expected.estimate, rel=1e-4)


def test_break_point_must_be_filled_and_is_checked_if_it_has_another_use():
    with pytest.raises(InputError, match="never happens, give a time after"):
        read_cohort(VISITS, PATIENTS.assign(start=np.nan), model=Model("fev1 ~ I(time > start)"))
    patients = PATIENTS.assign(start=[-99, 9999, *np.linspace(1, 5, 10)])
    with pytest.raises(InputError, match="'start' holds -99 for"):
        read_cohort(VISITS, patients, model=Model("fev1 ~ I(time > start)"))
    model = Model("fev1 ~ I(time > start)", "start")
    with pytest.raises(InputError, match="'start' holds 9999"):
        read_cohort(VISITS, PATIENTS.assign(start=[9999, *np.linspace(1, 5, 11)]), model=model)


def test_notes_report_empty_cells_and_an_unused_table():
    assert any("Empty cells of 'dose', read as no change" in x for x in build_cohort().notes)
    cohort = read_cohort(VISITS, PATIENTS, model=Model("fev1 ~ time"), time_varying=CHANGES)
    assert "The model uses no covariate of the time_varying table." in cohort.notes
