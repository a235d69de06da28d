import pytest
from runner.studies import assert_estimates_equal, create_built_in_study, read_estimates, run

import simstudy
from simstudy import InputError
from simstudy.cli.app import app


def merge(*arguments):
    return simstudy.merge(*arguments, summary=False, report=False)


@pytest.fixture(scope="module")
def complete_run(tmp_path_factory):
    return run(create_built_in_study(), tmp_path_factory.mktemp("whole"))


def test_merged_shards_equal_one_run(complete_run, tmp_path):
    shards = [run(create_built_in_study(), tmp_path, shard=(number, 4)) for number in (4, 2, 1, 3)]
    assert sum(shard.computed for shard in shards) == complete_run.computed
    merged = merge(tmp_path)
    assert merged.complete and not merged.missing
    assert_estimates_equal(merged, complete_run)
    assert_estimates_equal(merge(tmp_path), complete_run)


def test_shards_from_separate_directories_may_overlap(complete_run, tmp_path):
    for name, shard in {"a": "1/2", "b": "2/2", "c": "1/3"}.items():
        run(create_built_in_study(), tmp_path / name, shard=shard)
    directories = [tmp_path / name for name in "abc"]
    with pytest.raises(InputError, match="--out"):
        merge(directories)
    assert_estimates_equal(merge(directories, tmp_path / "all"), complete_run)


def test_merge_lists_missing_fits_and_run_computes_them(complete_run, tmp_path, capsys):
    for shard in ("1/3", "3/3"):
        run(create_built_in_study(), tmp_path, shard=shard)
    merged = merge(tmp_path)
    assert not merged.complete and merged.unfinished_shards == ["2/3"]
    assert [gap.replicates for gap in merged.missing] == [[2, 5]] * 8
    with pytest.raises(SystemExit) as exit_info:
        app(["merge", str(tmp_path)])
    printed = capsys.readouterr().out
    assert exit_info.value.code == 1 and "missing 16 fits" in printed and "again: 2/3." in printed
    finished = run(create_built_in_study(), tmp_path)
    assert finished.computed == 16
    assert_estimates_equal(finished, complete_run)


def test_stale_shard_is_not_mixed_in(tmp_path, capsys):
    run(create_built_in_study(), tmp_path, shard="1/2")
    run(
        create_built_in_study(estimators={"last_value": {}, "mixed": {"reml": False}}),
        tmp_path,
        shard="2/2",
    )
    merged = merge(tmp_path)
    assert "other settings" in capsys.readouterr().err
    assert merged.unfinished_shards == ["1/2"]
    assert set(read_estimates(merged).query("estimator == 'mixed'")["replicate"]) == {2, 4, 6}
    assert set(read_estimates(merged).query("estimator != 'mixed'")["replicate"]) == {
        1,
        2,
        3,
        4,
        5,
        6,
    }


def test_shard_skips_fits_stored_in_root_directory(tmp_path):
    run(create_built_in_study(), tmp_path, replicates=4)
    assert run(create_built_in_study(), tmp_path, shard="1/2").computed == 8


def test_more_shards_than_replicates(tmp_path):
    assert run(create_built_in_study(), tmp_path, shard="7/7").computed == 0
    assert len(merge(tmp_path).unfinished_shards) == 6


def test_directory_without_shards_is_rejected(tmp_path):
    with pytest.raises(InputError, match="holds no shards"):
        merge(tmp_path)


def test_directory_arguments_expand_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    run(create_built_in_study(grid={}), "~/shards", shard="1/1", replicates=1)
    merge("~/shards", "~/merged")
    assert (tmp_path / "merged" / "manifest.json").exists()
    assert simstudy.read_run("~/merged").complete
    assert not simstudy.replay("~/merged").notes
