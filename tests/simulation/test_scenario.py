"""Scenario validation, plug-ins, commands and shipped studies."""

import pickle
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy import InputError, load_study, simulate
from simstudy.cli.app import app
from simstudy.simulation.cf import CysticFibrosis
from simstudy.study.preview import preview

SITE = {"covariates.site": {"distribution": "categorical", "levels": ["north", "south"]}}
SCENARIO_COUNTS = {
    "cf-quick": 4,
    "cf-core": 36,
    "cf-dropout": 18,
    "cf-measurement": 12,
    "cf-misspecified": 13,
    "cf-competing": 3,
    "cf-small-sample": 6,
    "cf-registry": 2,
    "cf-markers": 4,
    "cf-modulator": 3,
    "cf-exacerbations": 3,
    "cf-infection": 2,
    "cf-counts": 2,
    "cf-outliers": 2,
    "cf-serial": 3,
    "bothwell-2021": 1,
}


def run_command(*arguments):
    app([str(argument) for argument in arguments], result_action="return_value")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"patient": 5}, "Did you mean 'patients'"),
        ({"patients": 10**7}, "scenario.patients"),
        ({"visits.gaps": 1}, "Did you mean 'gap'"),
        ({"visits": 4}, "visits.gap = 0.5"),
        ({"errors.df": 3}, "Set distribution too"),
        ({"random_effects.skewness": 1}, "Set distribution too"),
        ({"dropout": 0.2}, "dropout.share = 0.2"),
        ({"alpha": -0.05}, "Use assoc.value"),
        ({"visits.gap": 1e-7}, "past the limit"),
        ({"visits": {"timing": "scheduled", "strength": -0.1}}, 'timing = "both"'),
        ({"marker.sever": 1}, "marker.sever.*Did you mean 'severe'"),
        ({"marker.time": "fast"}, "give a number"),
        ({"marker.time": [1, 2]}, r"under \[grid\]"),
        ({"marker.time*severe": 1}, "must be one column"),
        ({"marker.time^2": 1}, r"I\(time\^2\)"),
        ({"sd.time**2": 1}, r"I\(time\^2\)"),
        ({"hazard.severe:age_c^3": 1}, r"I\(age_c\^3\)"),
        ({"marker.time:time": 1}, r"I\(time\^2\)"),
        ({"marker.time - 1": 1}, "must be one column"),
        ({"marker.time + 1": 1}, "must be one column"),
        ({"marker.poly(time, 2)": [1, 2]}, "Fix its constants"),
        ({"marker.ns(time, 3)": [1, 2, 3]}, "Fix its constants"),
        ({"marker.ns(time, knots=[2], bounds=[0, 5])": [1]}, "give 2 values"),
        ({"marker.log(time)": 1}, "undefined"),
        ({"marker.__import__('os')": 1}, "not allowed"),
        (SITE | {"marker.site": 1}, r"site\[north\], site\[south\]"),
        ({"sd.time": -1}, "negative SD"),
        ({"sd": {f"I(time**{k})": 1 for k in range(2, 31)}}, "past the limit of 30"),
        ({"corr.intercept.time": 1.2}, "not positive semidefinite"),
        ({"corr.intercept.slope": 0.1}, "Did you mean 'intercept.time'"),
        ({"assoc.values": 1}, "Did you mean 'value'"),
        ({"assoc.death.value": 1}, "no such association, cause or process"),
        ({"hazard.death.severe": 1}, "no marker, cause or process 'death'"),
        ({"baseline": {"rate": 1, "intercept": 0}}, "only one of"),
        ({"baseline": {"knots": [1], "rates": [1]}}, r"k \+ 1 rates"),
        ({"baseline.knots": list(range(1, 200))}, "past the limit of 100"),
        ({"hazard.severe:log(time)": -1}, "too steeply"),
        ({"baseline.shape": 0}, "from 0.05 to 50"),
        ({"baseline.rate": -1}, "cannot be negative"),
        ({"baseline.scale": 1}, "no key 'scale'"),
        ({"baseline.rate[north]": 1}, "not a level"),
        ({"strata": "age_c"}, "a discrete covariate"),
        ({"events": 30}, "such as 0.3"),
        ({"events.death": 0.1}, "not among the causes"),
        ({"causes": ["death", "dropout"]}, "cannot be a name"),
        ({"recruitment": 6}, "longer than the study"),
        ({"entry": {"distribution": "normal"}}, "below 0"),
        ({"covariates.x": {"distribution": "gauss"}}, "no distribution 'gauss'"),
        ({"covariates.x": {"distribution": "uniform"}}, "takes low and high"),
        ({"covariates.x": {"distribution": "formula", "value": "x"}}, "circular definition"),
        ({"covariates.severe.p": "age_c"}, "from 0 to 1"),
        ({"covariates.severe": False, "hazard.severe:x": 1, "marker.x": 1}, "no covariate 'x'"),
        ({"analysis.hazard": "age"}, "Did you mean 'age_c'"),
        ({"errors": lambda rng, patient, time, latent: 1.0}, "errors must return numbers of shape"),
        ({"extra_curve": lambda time, covariates: time * np.nan}, "infinite or undefined"),
        ({"visits": lambda rng, entry, end: ([500], [1])}, "from 0 to 499"),
    ],
)
def test_invalid_scenario_raises_specific_error(keys, message):
    with pytest.raises(InputError, match=message):
        simulate(**keys)


def test_removing_covariate_removes_its_terms():
    cohort = simulate(**{"covariates.severe": False, "sd.time": False})
    assert cohort.model == simstudy.Model("fev1 ~ time + age_c", "age_c", "1", 70)


def test_model_copy_does_not_reuse_cached_mechanism():
    first = CysticFibrosis(events=0.2)
    assert first.compute_proportions()["events"] == pytest.approx(0.2, abs=1e-3)
    assert first.model_copy(update={"events": 0.6}).compute_proportions()[
        "events"
    ] == pytest.approx(0.6, abs=1e-3)
    assert (
        "severe"
        in CysticFibrosis(hazard={"severe": 0}).simulate(np.random.default_rng()).model.hazard
    )
    assert (
        CysticFibrosis(hazard={"severe": False}).simulate(np.random.default_rng()).model.hazard
        == "age_c"
    )


def test_key_order_does_not_affect_cohort():
    keys = {"covariates.b": {"distribution": "normal"}, "covariates.a": {"distribution": "arm"}}
    keys |= {"marker.b": 1, "marker.a": 2, "sd.I(time**2)": 0.1, "sd.I(time**3)": 0.01}
    assert simulate(**keys).visits.equals(simulate(**dict(reversed(keys.items()))).visits)


def test_cohort_with_latent_state_can_be_pickled():
    cohort = simulate(assoc={"area": -0.01}, patients=5)
    assert pickle.loads(pickle.dumps(cohort)).truth.risk(1, 0, 2) == cohort.truth.risk(1, 0, 2)


def test_plugins_from_study_file_are_applied(tmp_path):
    (tmp_path / "parts.py").write_text(
        "import numpy as np\n"
        "def doubled(rng, size, covariates): return 2 * covariates['age_c']\n"
        "def none(rng, size, covariates): return np.zeros((size, 2))\n"
        "def offset(rng, patient, time, latent, by): return np.full(len(time), by)\n"
        "def twice(rng, entry, end): return [*range(len(end))] * 2, [*end, *entry]\n"
        "def wave(time, covariates): return np.sin(time) * covariates['x']\n"
        "def floor(time, latent, covariates): return np.where(latent < 60, 1.0, 0.0)\n"
    )
    (tmp_path / "study.toml").write_text(
        "estimators = ['joint']\n[scenario]\nassoc.slope = -0.1\n"
        "covariates.x.use = 'parts.py:doubled'\nrandom_effects.use = 'parts.py:none'\n"
        "errors = { use = 'parts.py:offset', by = 3.0 }\nvisits.use = 'parts.py:twice'\n"
        "extra_curve.use = 'parts.py:wave'\nextra_hazard.use = 'parts.py:floor'\n"
    )
    cohort = simulate(tmp_path / "study.toml", patients=50)
    rows = cohort.visits.merge(cohort.patients, on="id", suffixes=("", "_end"))
    assert set(rows["time"]) == {0, 5}
    line = "82 - 0.6 * age_c - 8 * severe - (3.2 + 1.1 * severe) * time + sin(time) * 2 * age_c"
    assert rows["fev1"].to_numpy() == pytest.approx(rows.eval(line).to_numpy() + 3)
    table = cohort.patients.assign(time=4.0)
    value, slope = table.eval(line), table.eval("-3.2 - 1.1 * severe + cos(time) * x")
    log_hazard_ratio = (
        table.eval("0.035 * age_c + 0.55 * severe") - 0.045 * (value - 70) - 0.1 * slope
    )
    expected = 0.08 * np.exp(log_hazard_ratio + (value < 60)).to_numpy()
    assert cohort.truth.hazard(np.arange(50), 4.0) == pytest.approx(expected, rel=1e-7)


def test_simulate_reproduces_cohort_of_run():
    study = load_study("cf-quick")
    assert simulate("cf-quick", 2, 7).visits.equals(study.simulate_cohort(2, 7).visits)
    assert not simulate("cf-quick", 2, 7, seed=2).visits.equals(study.simulate_cohort(2, 7).visits)
    assert len(simulate("cf-quick", "sigma=12, visits.gap=1", patients=30)) == 30


def test_simulated_files_and_cohort_give_same_fit(tmp_path, capsys):
    keys = {"causes": ["transplant", "death"], "dropout.ends": "spirometry", "entry.low": 0}
    keys |= {"entry.high": 2, "entry.distribution": "uniform"}
    settings = [argument for key, value in keys.items() for argument in ("--set", f"{key}={value}")]
    run_command("simulate", "cf-quick", "--out", tmp_path, "--patients", 300, *settings)
    arguments = shlex.split(capsys.readouterr().out.partition("To fit them:")[2])
    options = {"baseline": "weibull", "competing": True, "dropout": True, "centre": 70}
    from_files = simstudy.fit(
        arguments[2], arguments[3], marker=arguments[5], hazard=arguments[7], **options
    )
    direct = simstudy.fit(simulate("cf-quick", patients=300, **keys), **options)
    pd.testing.assert_frame_equal(
        from_files.summary, direct.summary, check_like=True, rtol=1e-3, atol=1e-5
    )
    with pytest.raises(InputError, match="--overwrite"):
        run_command("simulate", "--out", tmp_path)


def test_preview_matches_scenario(tmp_path, capsys):
    constant_hazard = {"assoc.value": 0, "hazard": {"age_c": 0, "severe": 0}, "dropout.rate": 0.1}
    _, means, events, states = preview(**constant_hazard).axes
    time, risk = events.lines[0].get_data()
    assert risk == pytest.approx(1 - np.exp(-0.08 * time), abs=0.03)
    time, latent = means.lines[1].get_data()
    assert latent == pytest.approx(77.4 - 3.585 * time, abs=1.2)
    assert len(states.collections) == 4
    run_command("preview", "copd-trial", "--out", tmp_path / "trial.png")
    assert (tmp_path / "trial.png").read_bytes().startswith(b"\x89PNG")
    output = capsys.readouterr().out
    assert "simulated smokers" in output
    assert re.search(r"fev1 from 0\.\d+ to 4\.\d+", output)


def test_preview_title_gives_the_marker_range():
    values = simulate(patients=4000).measurements["fev1"]
    assert (
        f"fev1 from {values.min():.3g} to {values.max():.3g}"
        in preview(patients=4000).get_suptitle()
    )


@pytest.mark.parametrize("scenario", [1, 2])
def test_registry_fev1_is_physiologically_possible(scenario):
    values = simulate("cf-registry", scenario, patients=3000).measurements["fev1"]
    assert 0 < values.min() < values.max() < 150


@pytest.mark.parametrize("name", SCENARIO_COUNTS)
def test_shipped_study_has_question_and_converges(name):
    study = load_study(name)
    assert study.settings.question.endswith("?")
    assert len(study.scenarios) == SCENARIO_COUNTS[name]
    scenario = study.scenarios[-1]
    assert all(sentence.endswith(".") for sentence in scenario.generator.describe())
    cohort, reported = study.simulate_cohort(scenario), set()
    for estimator in study.estimators.values():
        fit = estimator.fit(cohort, np.random.default_rng(0))
        assert fit.converged
        reported |= set(fit.parameters)
    assert reported >= set(study.settings.parameters)
