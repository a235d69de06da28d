"""Studies of several markers: stored names, contrasts, reports and previews."""

import math

import numpy as np
import pytest
from variants import TWO_MARKERS

import simstudy
from simstudy import InputError, load_study
from simstudy.plugins.parameter_names import check_parameter_names
from simstudy.report.ademp import build_estimand_table, describe_methods
from simstudy.report.results import read_results
from simstudy.runner.manifest import compute_settings_key

STUDY = {
    "replicates": 2,
    "scenario": TWO_MARKERS | {"patients": 150},
    "estimators": {
        "joint": {"baseline": "weibull", "association": {"bmi": ["value"]}},
        "bmi_alone": {"use": "joint", "baseline": "weibull", "marker": "bmi ~ time + severe"},
    },
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return simstudy.run(STUDY, tmp_path_factory.mktemp("run"), jobs=1, report=False, progress=False)


def test_one_marker_fit_is_stored_under_its_marker(run):
    rows = run.estimates.query("replicate == 1")
    joint, alone = (
        rows[rows["estimator"] == x].set_index("parameter") for x in STUDY["estimators"]
    )
    assert set(alone.index) < set(joint.index)
    assert alone.loc[["assoc.bmi.value", "sigma.bmi"], "truth"].tolist() == [-0.15, 0.8]
    study = load_study(STUDY)
    expected = study.estimators["bmi_alone"].fit(study.simulate_cohort())
    assert alone["estimate"].tolist() == pytest.approx(expected.estimate.tolist())


@pytest.mark.parametrize(
    ("contrast", "fev1", "bmi"), [(None, 10, 1), (5, 5, 5), ({"bmi": 2}, 1, 2)]
)
def test_hazard_ratios_use_each_markers_contrast(run, contrast, fev1, bmi):
    summary = simstudy.summarize(run, contrast=contrast)
    rows = summary.query("estimator == 'joint' and measure == 'hr_truth'")
    expected = {
        "assoc.fev1.value": math.exp(-0.045 * fev1),
        "assoc.bmi.value": math.exp(-0.15 * bmi),
    }
    assert rows.set_index("parameter")["value"].to_dict() == pytest.approx(expected)


def test_misspelled_marker_in_contrast_is_reported(run):
    with pytest.raises(InputError, match=r"`contrast` names 'bim'.*bmi"):
        load_study(STUDY | {"contrast": {"bim": 1}})
    with pytest.raises(InputError, match="contrast of 0"):
        load_study(STUDY | {"contrast": {"bmi": 0}})
    assert "'bim'" in read_results(run, contrast={"bim": 1}).notes[0]


def test_report_describes_each_marker(run):
    results = read_results(run)
    expected = {"assoc.fev1.value", "assoc.bmi.value", "marker.fev1.time", "marker.bmi.time"}
    assert set(results.primary_parameters) == expected
    meanings = build_estimand_table(results).cells.set_index("Parameter")["Meaning"]
    assert meanings["marker.bmi.time"].startswith("bmi: the marker's mean change")
    assert 'association.bmi = ["value"]' in describe_methods(results)[0][2]


def test_settings_key_depends_on_options_by_marker():
    options = [{"centre": {"bmi": 20}}, {"centre": {"bmi": 21}}, {"centre": {"fev1": 20}}]
    options += [{"association": {"bmi": []}}, {"association": {"bmi": "slope"}}, {}]
    studies = (load_study(STUDY | {"estimators": {"joint": keys}}) for keys in options * 2)
    keys = [compute_settings_key("joint", study.estimators["joint"]) for study in studies]
    assert len(set(keys)) == len(options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("assoc.bmi.vlaue", "assoc.bmi.value"),
        ("assoc.bim.value", "assoc.bmi.value"),
        ("assoc.bmi", "assoc.bmi.value"),
        ("marker.bmi.tmie", "marker.bmi.time"),
        ("simga.bmi", "sigma.bmi"),
    ],
)
def test_misspelled_name_is_corrected_for_its_marker(name, expected):
    get_truths = load_study(STUDY).scenarios[0].generator.truth
    with pytest.raises(InputError, match=f"Did you mean '{expected}'"):
        check_parameter_names(
            [name, "assoc.fev1.value"], "mine", get_truths, markers=["fev1", "bmi"]
        )


def test_preview_plots_each_marker_without_its_missing_values():
    figure = simstudy.preview(patients=4000, **TWO_MARKERS, measurement={"bmi": {"missing": 0.5}})
    (axes,) = (axes for axes in figure.axes if axes.get_title() == "Mean bmi")
    for line in axes.lines:
        assert np.asarray(line.get_ydata()) == pytest.approx(20.2, abs=1)
    assert len(axes.lines) == 2
