import pandas as pd
import pytest

from simstudy import InputError, Model
from simstudy.io.cohorts.reader import read_cohort

DATES = pd.DataFrame(
    {
        "start": ["2020-01-02", "2020-01-02", "2021-03-04"],
        "time": ["2020-01-02", "2020-02-29", "2021-03-05"],
        "event_time": ["2021-01-02", "2021-01-02", "2021-04-04"],
    }
).apply(pd.to_datetime)


def build_cohort(dates, /, **options):
    table = dates.assign(id=[1, 1, 2], fev1=[80, 70, 60], event=[1, 1, 0])
    return read_cohort(table, model=Model("fev1 ~ time"), **{"origin": "start"} | options)


def format_dates(date_format, dates=DATES):
    return dates.apply(lambda column: column.dt.strftime(date_format))


def assert_expected_days(cohort):
    assert (cohort.visit_time.tolist(), cohort.time.tolist()) == ([0, 58, 1], [366, 31])


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d%b%Y",
        "%Y%m%d",
        "%Y-%m-%dT14:30:00Z",
        "%m/%d/%Y 2:30 PM",
    ],
)
def test_dates_parse_in_each_supported_format(date_format):
    assert_expected_days(build_cohort(format_dates(date_format), unit="days"))


def test_typed_dates_parse_from_frames_and_files(tmp_path):
    assert_expected_days(build_cohort(DATES, unit="days"))
    assert_expected_days(build_cohort(DATES.apply(lambda c: c.dt.date), unit="days"))
    assert_expected_days(
        build_cohort(DATES.apply(lambda c: c.dt.tz_localize("Asia/Tokyo")), unit="days")
    )
    assert_expected_days(build_cohort(format_dates("%Y%m%d").astype(int), unit="days"))
    table = DATES.assign(id=[1, 1, 2], fev1=[80, 70, 60], event=[1, 1, 0])
    table.to_excel(tmp_path / "t.xlsx")
    table.to_parquet(tmp_path / "t.parquet")
    for name in ("t.xlsx", "t.parquet"):
        options = {"model": Model("fev1 ~ time"), "origin": "start", "unit": "days"}
        assert_expected_days(read_cohort(tmp_path / name, **options))


def test_durations_become_years():
    durations = DATES.sub(DATES["start"], axis=0)
    assert build_cohort(durations, origin=None).time.tolist() == [366 / 365.25, 31 / 365.25]


def test_origin_accepts_first_visit_or_birth_date():
    assert build_cohort(DATES, origin="first_visit", unit="days").time.tolist() == [366, 30]
    born = DATES.assign(born=pd.Timestamp("2000-01-02"))
    assert build_cohort(born, origin="born", entry="start").entry[0] == 20
    with pytest.raises(InputError, match="came under observation"):
        build_cohort(born, origin="born")


def test_ambiguous_day_month_order_requires_option():
    dates = format_dates("%d/%m/%Y").replace("29/02/2020", "01/03/2020")
    with pytest.raises(InputError, match="day first or month first"):
        build_cohort(dates)
    assert build_cohort(dates, dates="dmy", unit="days").visit_time.tolist() == [0, 59, 1]


@pytest.mark.parametrize(
    ("dates", "options", "message"),
    [
        (DATES, {"origin": None}, "holds dates. Name the column with the date of time 0"),
        (DATES, {"origin": "none"}, "no column 'none'"),
        (DATES, {"event_time": "first_visit"}, "no column 'first_visit'"),
        (format_dates("%d/%m/%y"), {}, "four-digit year"),
        (format_dates("%d/%m/%Y"), {"dates": "mdy"}, "'29/02/2020'"),
        (format_dates("%Y-%m-%d").replace("2020-02-29", "29/02/2020"), {}, "the others: '29/02"),
        (format_dates("%Y-%m-%d").replace("2020-02-29", "2020-02-30"), {}, "'2020-02-30'"),
        (DATES.assign(event_time=[1, 1, 2]), {}, "'time' holds dates but 'event_time' holds"),
        ((DATES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1), {}, "serial numbers"),
    ],
)
def test_invalid_dates_are_refused(dates, options, message):
    with pytest.raises(InputError, match=message):
        build_cohort(dates, **options)
