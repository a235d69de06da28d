import pytest

from simstudy.core.shell import format_command, split_command


def test_windows_commands_keep_backslashes_and_use_double_quotes(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert split_command(r"Rscript examples\two_stage.R") == ["Rscript", r"examples\two_stage.R"]
    assert split_command(r""""C:\My R\Rscript" it's.R""") == [r"C:\My R\Rscript", "it's.R"]
    assert format_command(["run", r"my dir\a.toml", r"b\c"]) == r'run "my dir\a.toml" b\c'
    assert format_command(["R&D"]) == "R^&D"


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_split_command_inverts_format_command(monkeypatch, platform):
    monkeypatch.setattr("sys.platform", platform)
    arguments = ["simstudy", "--marker", "fev1 ~ time * (a + b)", "it's", "a b\\", ""]
    assert split_command(format_command(arguments)) == arguments
