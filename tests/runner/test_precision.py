import math

import pytest
from runner.studies import assert_estimates_equal, create_built_in_study, read_estimates, run

import simstudy
from simstudy import InputError

GOAL = {"measure": "bias", "parameter": "marker.time", "mcse": 0.15, "max_replicates": 30}
GRID = {"patients": [15, 60, 400]}


def create_study(**goal):
    return create_built_in_study(
        grid=GRID, estimators=["mixed"], replicates=4, precision=GOAL | goal
    )


def count_replicates(result):
    return read_estimates(result).groupby("scenario")["replicate"].nunique().to_dict()


@pytest.fixture(scope="module")
def precise(tmp_path_factory):
    return run(create_study(), tmp_path_factory.mktemp("precise"))


def test_run_stops_at_first_replicate_count_within_mcse_goal(precise, tmp_path):
    full = run(create_built_in_study(grid=GRID, estimators=["mixed"], replicates=30), tmp_path)
    expected = {}
    for name, rows in read_estimates(full).query("parameter == 'marker.time'").groupby("scenario"):
        size = 4
        while size < 30 and rows[rows["replicate"] <= size]["estimate"].sem() > 0.15:
            size = min(30, math.ceil(1.25 * size))
        expected[name] = size
    assert count_replicates(precise) == expected
    assert len(set(expected.values())) > 1
    assert_estimates_equal(run(create_study(), tmp_path), precise)  # the fits beyond change nothing


def test_replicate_count_is_independent_of_resuming_and_sharding(precise, tmp_path):
    run(create_study(max_replicates=6), tmp_path / "resumed")
    assert_estimates_equal(run(create_study(), tmp_path / "resumed", jobs=2), precise)
    run(create_study(), tmp_path, shard="2/2")
    assert simstudy.merge(tmp_path).unfinished_shards == ["1/2"]
    run(create_study(), tmp_path, shard="1/2")
    assert_estimates_equal(simstudy.merge(tmp_path, report=False), precise)
    assert run(create_study(), tmp_path).computed == 0
    assert not (tmp_path / "earlier").exists()


def test_cap_is_reported(tmp_path, capsys):
    result = run(create_study(mcse=1e-6, max_replicates=6), tmp_path)
    assert set(count_replicates(result).values()) == {6}
    assert "In 3 it is not" in capsys.readouterr().err


def test_full_coverage_does_not_satisfy_mcse_goal(tmp_path):
    result = run(create_study(measure="coverage", mcse=0.05, max_replicates=12), tmp_path)
    assert set(count_replicates(result).values()) == {12}


def test_misspelt_parameter_is_reported(tmp_path):
    with pytest.raises(InputError, match=r"precision\.parameter.*Did you mean 'marker\.time'"):
        run(create_study(parameter="marker.tim"), tmp_path)
