"""Each hazard ratio equals a plain coefficient of the same model in another parameterisation."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import reference

import simstudy
from simstudy import InputError
from simstudy.analysis.formatting import format_hazard_ratios
from simstudy.core.hazard_ratios import HazardRatioContext, derive_ratio_context, list_term_columns
from simstudy.core.parameters import parse_parameter_names

VISITS, PATIENTS = reference.load_tables("cf500")
PATIENTS = PATIENTS.assign(
    site=np.array(["a", "b", "c"])[PATIENTS["id"] % 3],
    age=PATIENTS["age_c"] + 20,
    mild=1 - PATIENTS["severe"],
    cause=np.where(PATIENTS["event"], np.where(PATIENTS["id"] % 2, "death", "transplant"), None),
)
SINGLE_CAUSE = PATIENTS.drop(columns="cause")
OPTIONS = reference.FORMULAS["cf500"] | {"baseline": "weibull"}


@cache
def fit_model(**options):
    return simstudy.fit(VISITS, SINGLE_CAUSE, **OPTIONS | options)


def get_numbers(ratio):
    return [ratio.estimate, ratio.lower, ratio.upper]


def exponentiate(fit, parameter, contrast=1):
    return np.exp(contrast * fit.summary.loc[parameter, ["estimate", "lower", "upper"]].to_numpy())


@pytest.mark.parametrize(("divisor", "contrast"), [(1, 10), (30, 1), (0.03, 1000)])
def test_default_contrast_is_the_tables_also_after_saving(tmp_path, divisor, contrast):
    visits = VISITS.assign(fev1=VISITS["fev1"] / divisor)
    fit = simstudy.fit(visits, SINGLE_CAUSE, **OPTIONS, association="value*severe, slope")
    simstudy.save_fit(fit, tmp_path / "fit.json")
    loaded = simstudy.load_fit(tmp_path / "fit.json")
    assert fit.hazard_ratio().contrast == contrast
    for row in fit.hazard_ratios().itertuples():
        expected = [row.hazard_ratio, row.lower, row.upper]
        assert get_numbers(fit.hazard_ratio(parameter=row.parameter)) == expected
        assert get_numbers(loaded.hazard_ratio(parameter=row.parameter)) == pytest.approx(expected)


def test_covariate_contrast_is_one_unit():
    ratio = fit_model().hazard_ratio(parameter="hazard.severe")
    assert get_numbers(ratio) == pytest.approx(exponentiate(fit_model(), "hazard.severe"))


def test_fit_without_context_derives_contrasts_from_its_parameters():
    visits = VISITS.assign(fev1=VISITS["fev1"] / 30)
    fit = simstudy.fit(visits, SINGLE_CAUSE, **OPTIONS, association="value, slope")
    bare = replace(fit, ratio_context=None, cohort=None)
    assert bare.hazard_ratios()["hazard_ratio"].equals(fit.hazard_ratios()["hazard_ratio"])


def test_inferred_context_holds_marker_at_its_intercept():
    fit = fit_model(association="value*severe", centre=40)
    estimates = fit.summary["estimate"].to_dict()
    context = derive_ratio_context(
        dict(zip(fit.keys, fit.estimate, strict=True)), {"fev1": 40}, None
    )
    inferred = replace(fit, ratio_context=context)
    refit = fit_model(association="value*severe", centre=round(estimates["marker.intercept"]))
    ratio = inferred.hazard_ratio(parameter="hazard.severe")
    assert get_numbers(ratio) == pytest.approx(exponentiate(refit, "hazard.severe"), rel=1e-3)


@pytest.mark.parametrize(
    ("hazard", "parameter"),
    [
        ("severe", "sigma"),
        ("severe", "marker.time"),
        ("severe", "baseline.log_time"),
        ("ns(age, 3)", "hazard.ns(age, 3)[1]"),
        ("age + I(age**2)", "hazard.age"),
    ],
)
def test_parameter_that_is_no_log_hazard_ratio_is_refused(hazard, parameter):
    fit = fit_model(hazard=hazard)
    assert parameter not in set(fit.hazard_ratios()["parameter"])
    with pytest.raises(InputError, match="is not a log hazard ratio"):
        fit.hazard_ratio(parameter=parameter)


@pytest.mark.parametrize("contrast", [0, float("nan")])
def test_invalid_contrast_is_refused(contrast):
    with pytest.raises(InputError, match="other than 0"):
        fit_model().hazard_ratio(contrast)


@pytest.mark.parametrize("association", ["slope", "area", "shared", "slope*severe"])
@pytest.mark.parametrize("time_scale", [1000, 0.01])
def test_ratios_do_not_depend_on_time_unit(association, time_scale):
    tables = (table.assign(time=table["time"] * time_scale) for table in (VISITS, SINGLE_CAUSE))
    options = {"association": association, "centre": 70}
    actual = simstudy.fit(*tables, **OPTIONS, **options).hazard_ratios()
    expected = fit_model(**options).hazard_ratios()
    columns = ["hazard_ratio", "lower", "upper"]
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=2e-3)


def test_marker_contrast_scales_slope_contrast():
    table = fit_model(association="value, slope").hazard_ratios(-5)
    assert table["contrast"][:2].tolist() == [
        "-5 in latent fev1",
        "-0.5 in the slope of latent fev1",
    ]


@pytest.mark.parametrize("centre", [0, 40])
@pytest.mark.parametrize(
    ("association", "hazard", "parameter"),
    [("value*severe", "severe", "hazard.severe"), ("value:site", "site", "hazard.site[b]")],
)
def test_covariate_ratio_equals_refit_centred_at_typical_marker(
    association, hazard, parameter, centre
):
    typical_value = round(VISITS["fev1"].median())
    options = {"association": association, "hazard": hazard}
    ratio = fit_model(**options, centre=centre).hazard_ratio(parameter=parameter)
    expected = exponentiate(fit_model(**options, centre=typical_value), parameter)
    assert get_numbers(ratio) == pytest.approx(expected, rel=1e-3)
    assert f"where latent fev1 is {typical_value}:" in str(ratio)


def test_interaction_is_ratio_of_the_groups_hazard_ratios():
    table = fit_model(association="value*severe").hazard_ratios().set_index("parameter")
    mild, interaction, severe = table.iloc[:3].itertuples()
    assert (mild.measure, interaction.measure) == ("hazard ratio", "ratio of hazard ratios")
    assert interaction.hazard_ratio == pytest.approx(severe.hazard_ratio / mild.hazard_ratio)
    assert severe.contrast == "+10 in latent fev1, where severe is 1"
    recoded = fit_model(association="value*mild", hazard="age_c + mild")
    expected = exponentiate(recoded, "assoc.value", 10)
    assert [severe.hazard_ratio, severe.lower, severe.upper] == pytest.approx(expected, rel=1e-3)


def test_continuous_modifier_is_held_at_its_median():
    median = round(PATIENTS["age"].median())
    fit = fit_model(association="value*age", hazard="age*severe")
    shifted = SINGLE_CAUSE.assign(age=PATIENTS["age"] - median)
    refit = simstudy.fit(
        VISITS, shifted, **OPTIONS | {"association": "value*age", "hazard": "age*severe"}
    )
    for parameter, contrast in [("assoc.value", 10), ("hazard.severe", 1)]:
        ratio = fit.hazard_ratio(parameter=parameter)
        assert get_numbers(ratio) == pytest.approx(
            exponentiate(refit, parameter, contrast), rel=1e-3
        )
        assert f"where age is {median}:" in str(ratio)


def test_sentences_name_the_adjustment():
    assert format_hazard_ratios(fit_model(), None) == [
        "Adjusted hazard ratio for +10 in latent fev1: 0.644 (95% CI 0.592 to 0.701); "
        "adjusted for age_c, severe"
    ]
    assert format_hazard_ratios(fit_model(hazard=""), None)[0].startswith("Unadjusted hazard ratio")
    stratified = fit_model(hazard="", strata="site").hazard_ratios()
    assert stratified["adjustment"].tolist() == ["adjusted for strata of site"]


def test_pooled_causes_are_announced_by_every_estimator():
    results = simstudy.compare(VISITS, PATIENTS, **OPTIONS)
    assert set(results.hazard_ratios()["event"]) == {"death or transplant, pooled"}
    assert all("are pooled" in fit.notes[-1] for fit in results.fits.values())
    assert "-5 in the latest observed fev1" in str(results.fits["last_value"].hazard_ratio(-5))
    competing = simstudy.compare(VISITS, PATIENTS, **OPTIONS, competing=True)
    assert set(competing.hazard_ratios()["event"]) == {"death", "transplant"}
    assert not any("pooled" in note for fit in competing.fits.values() for note in fit.notes)


def test_single_event_is_named_by_its_column():
    patients = SINGLE_CAUSE.rename(columns={"event": "died"})
    fit = simstudy.fit(VISITS, patients, **OPTIONS, event="died")
    assert str(fit.hazard_ratio()).startswith("adjusted hazard ratio (died) for +10")


def test_users_estimator_is_not_described_as_latent_or_adjusted():
    def estimate_association(patients):
        return {"assoc.value": (-0.045, 0.018)}

    fit = simstudy.fit(VISITS, PATIENTS, marker="fev1 ~ time", estimator=estimate_association)
    assert str(fit.hazard_ratio()) == "hazard ratio for +10 in fev1: 0.638 (95% CI 0.448 to 0.907)"


def test_context_round_trips_through_json():
    context = fit_model(association="value*age", hazard="age*severe").ratio_context
    assert HazardRatioContext.from_dict(json.loads(json.dumps(context.to_dict()))) == context


@pytest.mark.parametrize(
    ("parameter", "process", "columns"),
    [
        ("hazard.age.group", "", ["age.group"]),
        ("hazard.death.age.group", "death", ["age.group"]),
        ("assoc.death.value:site[a:b]", "death", ["value", "site[a:b]"]),
        ("assoc.shared_time:severe", "", ["shared_time:severe"]),
        ("assoc.shared_time:age", "", ["shared_time", "age"]),
        ("hazard.dropout.log(age):severe", "dropout", ["log(age)", "severe"]),
    ],
)
def test_list_term_columns_splits_process_and_columns(parameter, process, columns):
    others = ["assoc.death.value", "baseline.dropout.intercept", "sd.time", "sd.time:severe"]
    key = parse_parameter_names([parameter, *others])[0]
    assert (key.process, [column.name for column in list_term_columns(key)]) == (process, columns)
