import pytest
from runner.studies import (
    assert_estimates_equal,
    create_built_in_study,
    create_stub_study,
    run,
    start_dask_cluster,
)

from simstudy import SimstudyError

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    with start_dask_cluster() as started:
        yield started


def test_dask_backend_matches_local_estimates(cluster, tmp_path):
    there = run(create_built_in_study(), tmp_path / "there", scheduler=cluster.scheduler_address)
    assert_estimates_equal(there, run(create_built_in_study(), tmp_path / "here"))


def test_workers_with_other_code_are_rejected(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("simstudy.runner.cluster.get_build_id", lambda: "simstudy 0.0")
    with pytest.raises(SimstudyError, match="Install the same on both"):
        run(create_stub_study(), tmp_path, scheduler=cluster.scheduler_address)


def test_missing_scheduler_file_is_reported(tmp_path):
    with pytest.raises(SimstudyError, match="no scheduler file"):
        run(create_stub_study(), tmp_path, scheduler=tmp_path / "scheduler.json")
