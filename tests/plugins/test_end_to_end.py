"""One study in which everything is a plug-in."""

import shutil
import sys

import pytest
from runner.studies import assert_estimates_equal, start_dask_cluster

import simstudy

STUDY = f"""
    replicates = 4
    generator = "world.py:World"
    [scenario]
    patients = 40
    errors = {{ use = "world.py:constant_errors" }}
    [grid]
    "errors.size" = [0, 3]
    [estimators.mine]
    use = "mine.py"
    [estimators.theirs]
    command = ['{sys.executable}', "-S", "theirs.py"]
    [measures]
    worst = "world.py:worst"
"""
FILES = {
    "study.toml": STUDY,
    "world.py": """
        import numpy as np
        from simstudy.simulation.cf import CysticFibrosis

        class World:
            def __init__(self, patients, errors):
                self.inner = CysticFibrosis.parse({"patients": patients, "errors": errors})

            def simulate(self, rng):
                return self.inner.simulate(rng)

            def truth(self, parameters):
                return {"error": 0}

            def describe(self):
                return ["Every measurement is off by the same amount."]

        def constant_errors(rng, patient, time, latent, size):
            return np.full(len(time), size)

        def worst(rows):
            return rows["estimate"].max(), 0
    """,
    "mine.py": """
        from helper import SIGN

        def estimate(cohort):
            latent = cohort.truth.latent(cohort.visit_patient, cohort.visit_time)
            return {"error": SIGN * (cohort.measurements["fev1"] - latent).mean()}

        estimate.needs_truth = True
    """,
    "helper.py": "SIGN = 1",
    "theirs.py": "import sys; print('parameter,estimate'); print('seed,' + sys.argv[4])",
}


@pytest.fixture
def study(write):
    return {name: write(f"work/{name}", text) for name, text in FILES.items()}["study.toml"]


def get_worst_values(run):
    rows = run.summary.query("measure == 'worst' and estimator == 'mine'")
    return dict(zip(rows["errors.size"], rows["value"].round(9), strict=True))


def test_plug_ins_run_and_edited_helper_refits_only_its_estimator(study, tmp_path):
    first = simstudy.run(study, tmp_path / "out", jobs=1, report=False)
    assert (first.computed, len(first.failures), get_worst_values(first)) == (16, 0, {0: 0, 3: 3})
    assert simstudy.run(study, tmp_path / "out", jobs=1, report=False).computed == 0
    study.with_name("helper.py").write_text("SIGN = 2")
    second = simstudy.run(study, tmp_path / "out", jobs=1, report=False)
    assert (second.computed, get_worst_values(second)) == (8, {0: 0, 3: 6})


def test_dask_workers_need_none_of_files(study, tmp_path):
    pytest.importorskip("distributed")
    options = {"summary": False, "report": False}
    local = simstudy.run(study, tmp_path / "here", jobs=1, **options)
    loaded = simstudy.load_study(study)
    shutil.rmtree(study.parent)
    with start_dask_cluster() as cluster:
        remote = simstudy.run(
            loaded, tmp_path / "there", scheduler=cluster.scheduler_address, **options
        )
    assert remote.estimates["converged"].all()
    assert_estimates_equal(remote, local)
