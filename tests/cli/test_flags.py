import pytest

from simstudy import InputError
from simstudy.cli.fit_flags import EstimatorFlags
from simstudy.cli.flags import parse_marker_numbers, parse_marker_values

MARKERS = ["fev1.pp", "log(bmi)"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (None, None),
        (["ns(time, df=2)"], "ns(time, df=2)"),
        (["log(bmi) = ns(time, df=2)"], {"log(bmi)": "ns(time, df=2)"}),
        (["`fev1.pp`=1", "time"], {"fev1.pp": "1", "log(bmi)": "time"}),
    ],
)
def test_parse_marker_values(texts, expected):
    assert parse_marker_values("--random", texts, MARKERS) == expected


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1", "time"], "twice for all markers"),
        (["fev1.pp=1", "fev1.pp=time"], "twice for 'fev1.pp'"),
        (["fev1=1"], "'fev1', which is no marker"),
        (["fev1.pp=1,log(bmi)=1"], "takes VALUE or MARKER=VALUE"),
        (["fev1.pp="], "takes VALUE or MARKER=VALUE"),
    ],
)
def test_parse_marker_values_rejects_ambiguous_flags(texts, message):
    with pytest.raises(InputError, match=message):
        parse_marker_values("--random", texts, MARKERS)


def test_parse_marker_numbers_without_marker_names():
    assert parse_marker_numbers("--contrast", ["-10"]) == -10
    assert parse_marker_numbers("--contrast", ["fev1=10", "bmi=2"]) == {"fev1": 10, "bmi": 2}
    with pytest.raises(InputError, match="once for all markers"):
        parse_marker_numbers("--contrast", ["10", "bmi=2"])
    with pytest.raises(InputError, match="not 'two'"):
        parse_marker_numbers("--contrast", ["bmi=two"])


def test_association_by_marker_merges_with_set():
    flags = EstimatorFlags(association=["fev1.pp=slope"], set=["association.log(bmi)=area"])
    assert flags.to_options(MARKERS) == {"association": {"fev1.pp": "slope", "log(bmi)": "area"}}
