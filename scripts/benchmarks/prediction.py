"""Dynamic prediction and its scoring, beside R JM's survfitJM."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import simstudy
from benchmarks.cohorts import FORMULAS, create_generator, simulate_cohort, write_cohort_files
from benchmarks.harness import (
    SEED,
    BenchmarkCase,
    get_temp_directory,
    prepare_command,
    prepare_r_peer,
)
from benchmarks.joint import format_r_read_script
from simstudy import score_risks
from simstudy.prediction.estimator import PredictionEstimator

# Both predict years 2, 3 and 4 for every patient, from the visits of the first year.
FIT_IN_R = f"""
    mixed <- lme({FORMULAS["marker"]}, random = ~ time | id, data = v,
                 control = list(opt = "optim"))
    cox <- coxph(Surv(time, event) ~ {FORMULAS["hazard"]}, p, x = TRUE)
    fit <- jointModel(mixed, cox, timeVar = "time", method = "weibull-PH-aGH")
    known <- v[v$time <= 1, ]
"""
PREDICT_IN_R = "survfitJM(fit, known, survTimes = 2:4, last.time = rep(1, nrow(p)), M = 200)"


def generate_cases(patient_count: int, is_dense: bool) -> Iterator[BenchmarkCase]:
    cohort, files = (
        simulate_cohort(patient_count, is_dense),
        write_cohort_files(patient_count, is_dense),
    )
    fit, fit_path = simstudy.fit(cohort, baseline="weibull"), get_temp_directory() / "fit.json"
    tables = {"visits": cohort.visits, "patients": cohort.patients.drop(columns=["time", "event"])}
    predict_risk = partial(simstudy.predict_risk, **tables, now=1, draws=200)
    peer = prepare_r_peer(["JM"], format_r_read_script(*files) + FIT_IN_R, PREDICT_IN_R, 1)
    yield BenchmarkCase(
        "risks, 200 draws",
        partial(predict_risk, fit),
        {"survfitJM": peer} if patient_count <= 500 else {},
    )
    yield BenchmarkCase("risks, no intervals", partial(predict_risk, fit, draws=0))
    yield BenchmarkCase("risks, spline baseline", partial(predict_risk, simstudy.fit(cohort)))
    competing_generator = create_generator(500, is_dense, causes=["transplant", "death"])
    competing = simstudy.fit(
        competing_generator.simulate(np.random.default_rng(SEED)), competing=True
    )
    yield BenchmarkCase("risks, competing causes", partial(predict_risk, competing))
    yield BenchmarkCase(
        "marker, 200 draws", partial(simstudy.predict_marker, fit, **tables, now=1, draws=200)
    )
    recurrent_cohort = simstudy.simulate("cf-exacerbations", 1, patients=patient_count)
    for time_scale in ("calendar", "gap"):
        recurrent_fit = simstudy.fit(recurrent_cohort, recurrent={"time_scale": time_scale})
        yield BenchmarkCase(
            f"recurrent events, {time_scale} time",
            partial(
                simstudy.predict_recurrent_events, recurrent_fit, recurrent_cohort, now=1, draws=200
            ),
        )
    yield BenchmarkCase("plot", partial(simstudy.plot_prediction, fit, **tables, patient=1))

    simstudy.save_fit(fit, fit_path, overwrite=True)
    yield BenchmarkCase("save", partial(simstudy.save_fit, fit, fit_path, overwrite=True))
    yield BenchmarkCase("load", partial(simstudy.load_fit, fit_path))
    options = ("--draws", 200, "--out", "risks.csv", "--overwrite")
    yield BenchmarkCase("simstudy predict", prepare_command("predict", fit_path, *files, *options))

    baseline_risk = predict_risk(fit, now=0, horizons=3, draws=0)["risk"]
    yield BenchmarkCase(
        "score_risks", partial(score_risks, baseline_risk, cohort.time, cohort.status, 3)
    )
    for scorer in (
        PredictionEstimator(method="joint", baseline="weibull"),
        PredictionEstimator(method="landmark"),
    ):
        run = partial(scorer.fit, cohort, np.random.default_rng(SEED))
        yield BenchmarkCase(f"prediction, {scorer.method}", run)
