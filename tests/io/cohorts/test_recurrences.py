import numpy as np
import pandas as pd
import pytest

from simstudy import InputError, Model, read_cohort
from tests import reference

MODEL = Model("fev1 ~ time")
VISITS = pd.DataFrame({"id": [1, 1, 2, 3], "time": [0, 1, 0, 0], "fev1": [80.5, 78, 60, 70]})
PATIENTS = pd.DataFrame({"id": [1, 2, 3], "time": [4.0, 3, 5], "event": [1, 0, 0]})
EVENTS = pd.DataFrame({"id": [3, 1, 1], "time": [4.5, 2, 0.5], "end": [5.5, 2.25, 0.75]})
EXPECTED = {"id": [1, 1, 3], "time": [0.5, 2, 4.5], "end": [0.75, 2.25, 5.5]}


def read_events(events, patients=PATIENTS, visits=VISITS, **options):
    cohort = read_cohort(visits, patients, model=MODEL, recurrent_events=events, **options)
    return cohort.recurrent_events.to_dict("list")


@pytest.mark.parametrize(
    ("events", "options"),
    [
        (EVENTS, {}),
        (EVENTS.rename(columns={"id": "ID", "time": " Time", "end": "STOP"}), {}),
        (EVENTS.astype({"id": str}), {}),
        (EVENTS.astype({"id": float}).set_index("id"), {}),
        (EVENTS.reindex([0, 7, 1, 2]), {}),
        (pd.concat([EVENTS, pd.DataFrame({"id": [2]})]), {}),
        (EVENTS.set_axis(["id", "a", "b"], axis=1), {"recurrent_time": "a", "recurrent_end": "b"}),
    ],
)
def test_reshaped_table_gives_same_events(events, options):
    assert read_events(events, **options) == EXPECTED


def test_event_without_end_has_no_duration():
    assert read_events(EVENTS[["id", "time"]])["end"] == EXPECTED["time"]
    assert read_events(EVENTS.assign(end=[np.nan, 2.25, 0.75]))["end"] == [0.75, 2.25, 4.5]


def test_directory_and_empty_file_are_read(tmp_path):
    for name, table in {"visits": VISITS, "patients": PATIENTS, "recurrent_events": EVENTS}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    assert read_cohort(tmp_path, model=MODEL).recurrences.end.tolist() == EXPECTED["end"]
    (tmp_path / "recurrent_events.csv").write_text("id,time,end\n")
    assert len(read_cohort(tmp_path, model=MODEL).recurrences) == 0
    assert read_events(pd.DataFrame(columns=["id", "time"]))["time"] == []


def test_dates_and_age_scale_apply_to_events():
    origins = pd.Series(pd.to_datetime(["2020-01-13", "2021-03-01", "2019-07-20"]), [1, 2, 3])

    def convert_to_dates(table):
        origin = table["id"].map(origins)
        days = {x: pd.to_timedelta(table[x] * 28, "D") for x in ("time", "end") if x in table}
        dates = {name: (origin + x).dt.strftime("%d/%m/%Y") for name, x in days.items()}
        return table.assign(**dates, enrolled=origin)

    tables = map(convert_to_dates, (EVENTS, PATIENTS, VISITS))
    actual = read_events(*tables, origin="enrolled", unit="weeks")
    assert (actual["time"], actual["end"]) == ([2, 8, 18], [3, 9, 22])
    actual = read_events(EVENTS, PATIENTS.assign(age=[10, 20, 30]), entry_age="age")
    assert (actual["time"], actual["end"]) == ([10.5, 12, 34.5], [10.75, 12.25, 35.5])


def test_rounding_error_at_end_of_follow_up_is_removed():
    events = pd.DataFrame({"id": [2], "time": np.float32([3.7])})
    actual = read_events(events, PATIENTS.assign(time=[4, 3.7, 5]))
    assert actual["time"] == actual["end"] == [3.7]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": [5.25, 2, 0.5]}, "outside follow-up, after its end, for patient 3"),
        ({"time": [4.5, 2, -2], "end": [5, 3, -1.5]}, "before its start, for patient 1"),
        ({"time": [4.5, 2, 0]}, "under way at entry for patient 1"),
        ({"time": [4.5, 0.5, 0.5]}, "duplicate events, with one id and time, for patient 1"),
        ({"end": [5.5, 2.25, 2.1]}, "overlapping episodes for patient 1"),
        ({"end": [5.5, 2.25, 2]}, "overlapping episodes for patient 1"),
        ({"end": [0.1, 2.25, 0.75]}, "an 'end' before its 'time' for patient 3"),
        ({"end": [np.inf, 2.25, 0.75]}, "an infinite 'end' for patient 3"),
        ({"end": [9999, 2.25, 0.75]}, "'end' holds 9999 for patient 3"),
        ({"time": [np.nan, 2, 0.5]}, "an empty 'time' for patient 3"),
        ({"time": ["soon", 2, 0.5]}, "must hold numbers, but holds 'soon'"),
        ({"id": [4, 1, 1]}, "lacks these ids, which have recurrent events: 4"),
        ({"status": [0, 1, 2]}, "rows whose 'status' is 0 for patient 3"),
        ({"event": ["Death", "mild", "severe"]}, "rows whose 'event' is Death for patient 3"),
    ],
)
def test_defect_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        read_events(EVENTS.assign(**columns))


def test_trim_excludes_and_counts_events_outside_follow_up():
    events = pd.DataFrame({"id": [1, 1, 1, 1], "time": [-2, 0, 4, 4.5]})
    cohort = read_cohort(VISITS, PATIENTS, model=MODEL, recurrent_events=events, trim=True)
    assert cohort.recurrences.time.tolist() == [4]
    assert sum(note.startswith("Recurrent events left out") for note in cohort.notes) == 3


def test_follow_up_without_outcomes_extends_to_last_event():
    options = {"model": MODEL, "need_outcomes": False, "new_patients": True}
    cohort = read_cohort(VISITS, recurrent_events=EVENTS, **options)
    assert cohort.time.tolist() == [2, 0, 4.5]
    assert len(cohort.recurrences) == 3


@pytest.mark.parametrize("factor", [1 / 365.25, 1 / 12, 12, 365.25])
def test_events_in_another_unit_are_refused_despite_trim(factor):
    visits, patients = reference.load_tables("recurrent")
    events = reference.load_recurrent_events()
    assert len(read_events(events, patients, visits)["time"]) == len(events)
    with pytest.raises(InputError, match="seem to differ in unit or origin"):
        read_events(events.assign(time=events["time"] * factor), patients, visits, trim=True)
