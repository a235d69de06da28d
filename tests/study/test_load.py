import pickle
import re

import pytest

from simstudy import InputError, load_study
from simstudy.simulation.cf import CysticFibrosis
from simstudy.study.shipped import list_shipped_studies

CLEAN = """\
title = "Étude"
replicates = 50
[scenario]
patients = 100
visits.gap = 0.5
[grid]
"assoc.value" = [0, -0.045]
[grid.missing]
none = {}
latent = { "dropout.depends_on" = "latent" }
[estimators.joint]
baseline = "weibull"
[estimators.robust_cox]
use = "last_value"
robust = true
"""


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.toml"
    path.write_bytes(text.encode(encoding))
    return load_study(path)


def test_file_becomes_scenarios_and_estimators(tmp_path):
    study = load(tmp_path, CLEAN)
    assert (study.name, study.settings.title, study.settings.replicates) == ("mine", "Étude", 50)
    last = study.scenarios[-1]
    assert len(study.scenarios) == 4 and last.name == "assoc.value=-0.045, missing=latent"
    assert last.factors == {"assoc.value": -0.045, "missing": "latent"}
    assert (last.generator.patients, last.generator.visits.gap) == (100, 0.5)
    assert last.generator.dropout.depends_on == "latent"
    assert study.scenarios[0].generator.dropout is None
    assert study.estimators["robust_cox"].robust and study.estimators["joint"].baseline == "weibull"
    assert load_study(tmp_path / "mine").name == "mine"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace('"assoc.value"', "assoc.value").replace("visits.gap", '"visits.gap"'),
        CLEAN.replace('"dropout.depends_on"', "dropout.depends_on"),
        CLEAN.replace("= 50", '= "50"').replace("[0,", "[0.0,"),
    ],
)
def test_other_ways_to_save_or_type_it_give_same_study(tmp_path, text):
    clean, other = load(tmp_path, CLEAN), load(tmp_path, text)
    assert other.settings == clean.settings and other.estimators == clean.estimators
    assert [(s.name, s.seed) for s in other.scenarios] == [
        (s.name, s.seed) for s in clean.scenarios
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates", "Replicate", "Replicate: unknown key. Did you mean 'replicates'?"),
        ("= 50", "= 2.5", "replicates: "),
        ("= 50", "= true", "replicates: give a number"),
        ("= 50", "= 50\ncontrast = 0", "contrast: "),
        ("= 50", "= 50\nname = '../up'", "name: "),
        ("= 50", "= 50\ngenerator = 'cff'", "generator: There is no generator 'cff'"),
        ("patients", "patient", "scenario.patient: unknown key. Did you mean 'patients'?"),
        ("= 100", "= -1", "scenario.patients: "),
        ("0.5", "0.5\n'visits.gap' = 1", "scenario.visits.gap: this key is set twice"),
        ("0.5", "0,5", "line 5"),
        ('"weibull"', "\u201cweibull\u201d", "curly quotes"),
        ('"last_value"', '"C:\\Users\\own.py"', "paths with /"),
        ('"assoc.value"', "sigm", "grid: sigm: unknown key. Did you mean 'sigma'?"),
        ("[0, -0.045]", "0", "grid.assoc.value: give a list"),
        ("[0, -0.045]", "[]", "grid.assoc.value: give a list"),
        ("[0, -0.045]", "[0, 0.0]", "0 is listed twice"),
        ("none = {}", "none = {assoc.value = 1}", "both set assoc.value"),
        ("grid.missing", "grid.estimator", "grid.estimator: results have a column"),
        ("true", "true\nseed = 4", "robust_cox.seed: this is a key of the whole study. Move it"),
        ('"assoc.value"', "joint.knots", "list it again under another name"),
        ("baseline =", "basline =", "estimators.joint.basline: unknown key"),
        ('"last_value"', '"lastvalue"', "estimators.robust_cox: There is no estimator"),
        ("true", "true\n[measures]\nmine = 'absent.py:f'", "measures.mine: There is no file"),
        ("true", "true\n[precision]\nmcse = 1\nmax_replicates = 9", "number to start with"),
        (
            "true",
            "true\n[precision]\nmcse = 1\nmax_replicates = 99\nmeasure = 'bais'",
            "precision.measure: there is no 'bais'. Did you mean 'bias'?",
        ),
    ],
)
def test_errors_name_file_and_key(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"(?s)In mine.toml:.*{re.escape(message)}"):
        load(tmp_path, CLEAN.replace(old, new))


def test_load_study_lists_each_error_once(tmp_path):
    with pytest.raises(InputError) as caught:
        load(tmp_path, CLEAN.replace("patients", "patient").replace("robust =", "robus ="))
    assert str(caught.value).count("unknown key") == 2


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_reported(tmp_path, encoding):
    with pytest.raises(InputError, match="UTF-8"):
        load(tmp_path, CLEAN, encoding)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\n" + "".join(f"k{k} = [1, 2, 3]\n" for k in range(900)), "scenarios is past"),
        ("[scenario]\n" + "a." * 100 + "a = 1\n", "levels in scenario is past"),
        ("a = " + "[" * 9999 + "]" * 9999 + "\n", "nested too deeply"),
        ("#" * 2_000_000 + "\n", "bytes is past"),
    ],
    ids=["grid", "tables", "lists", "size"],
)
def test_load_study_enforces_limits(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text + "[estimators.joint]")


def test_component_is_bound_to_its_keys_and_picklable(tmp_path):
    (tmp_path / "parts.py").write_text("def wave(*_, height):\n    return height\n")
    part = "[scenario.extra_curve]\nuse = 'parts.py:wave'\n[grid]\nextra_curve.height = [1, 2]\n"
    study = load(tmp_path, part + "[estimators.mixed]")
    curves = [pickle.loads(pickle.dumps(s.generator.extra_curve)) for s in study.scenarios]
    assert [curve() for curve in curves] == [1, 2]
    with pytest.raises(InputError, match=r"extra_curve: .*'heigth'"):
        load(tmp_path, part.replace("height", "heigth") + "[estimators.mixed]")


def test_generator_object_can_be_varied():
    given = CysticFibrosis(patients=70, dropout={"depends_on": "latent"})
    study = load_study({"generator": given, "grid": {"sigma": [2]}, "estimators": ["mixed"]})
    assert study.scenarios[0].generator == given.model_copy(update={"sigma": 2.0})


def test_scenario_is_found_by_name_number_or_parts(tmp_path):
    study = load(tmp_path, CLEAN)
    second = study.scenarios[1]
    for which in (second.name, 2, "2", "missing = latent,assoc.value=0"):
        assert study.get_scenario(which) is second
    for which, message in {
        0: "from 1 to 4",
        "missing=none": "fits 2",
        "x=1": "no scenario",
    }.items():
        with pytest.raises(InputError, match=message):
            study.get_scenario(which)


@pytest.mark.parametrize("name", list_shipped_studies())
def test_shipped_studies_load_by_name(name):
    assert load_study(name).settings.question


def test_unknown_study_gets_hint():
    with pytest.raises(InputError, match="Did you mean 'cf-quick'"):
        load_study("cf_quick")
