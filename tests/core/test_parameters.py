import random

import pytest

from simstudy.core.parameters import ParameterKey as Key
from simstudy.core.parameters import parse_parameter_names

SINGLE_MARKER = {
    "marker.age.group": Key("marker", "age.group"),
    "sigma": Key("sigma"),
    "sd.age.c": Key("sd", effects=("age.c",)),
    "sd.time:severe": Key("sd", effects=("time:severe",)),
    "corr.age.c.time:severe": Key("corr", effects=("age.c", "time:severe")),
    "baseline.dropout.piece2[a.b]": Key("baseline", "piece2", process="dropout", stratum="a.b"),
    "hazard.dropout.log(age):sex": Key("hazard", "log(age):sex", process="dropout"),
    "hazard.age.group": Key("hazard", "age.group"),
    "assoc.death.value:site[a:b]": Key("assoc", "value", process="death", modifier="site[a:b]"),
    "assoc.shared_time:severe:age": Key("assoc", "shared", ("time:severe",), modifier="age"),
    "assoc.visits.observed": Key("assoc", "observed", process="visits"),
    "c_index": Key("", "c_index"),
}
SEVERAL_MARKERS = {
    "marker.bmi.time": Key("marker", "time", marker="bmi"),
    "sigma.bmi": Key("sigma", marker="bmi"),
    "sd.bmi.intercept": Key("sd", effects=("intercept",), marker="bmi"),
    "sigma.fev1": Key("sigma", marker="fev1"),
    "sd.fev1.time:severe": Key("sd", effects=("time:severe",), marker="fev1"),
    "corr.fev1.time:severe.bmi.intercept": Key(
        "corr", effects=("fev1.time:severe", "bmi.intercept")
    ),
    "assoc.fev1.shared_time:severe": Key("assoc", "shared", ("time:severe",), marker="fev1"),
    "assoc.dropout.bmi.observed": Key("assoc", "observed", process="dropout", marker="bmi"),
    "assoc.bmi.slope": Key("assoc", "slope", marker="bmi"),
    "assoc.death.bmi.value": Key("assoc", "value", process="death", marker="bmi"),
    "hazard.death.bmi.z": Key("hazard", "bmi.z", process="death"),
    "hazard.bmi.z": Key("hazard", "bmi.z"),
}


@pytest.mark.parametrize("expected", [SINGLE_MARKER, SEVERAL_MARKERS])
def test_parse_parameter_names_inverts_name(expected):
    assert [key.name for key in expected.values()] == list(expected)
    assert parse_parameter_names(expected) == tuple(expected.values())


def test_parse_parameter_names_uses_known_causes():
    (key,) = parse_parameter_names(["hazard.death.age"], ["death"])
    assert key == Key("hazard", "age", process="death")


def test_parse_parameter_names_preserves_any_name():
    rng = random.Random(0)
    blocks = ["marker", "sigma", "sd", "corr", "baseline", "hazard", "assoc", "other"]
    tokens = [".", ".", ":", "[", "]", "(", "value", "shared_", "death", "time"]
    for _ in range(300):
        names = [f"{b}.{''.join(rng.choices(tokens, k=rng.randrange(6)))}" for b in blocks]
        assert [key.name for key in parse_parameter_names(names)] == names
