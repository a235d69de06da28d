import json
import pickle
import shutil
import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from simstudy.core.cohort import Recurrences
from simstudy.core.errors import FitError, InputError
from simstudy.core.model import Model
from simstudy.core.step_function import StepFunction
from simstudy.plugins import load_estimator, run_estimator
from simstudy.study.settings_hash import hash_settings

PYTHON = [sys.executable, "-S"]
ECHO = """
    import csv, os, sys
    import helper
    visits, patients, out, seed, *flags = sys.argv[1:]
    rows = {
        "mean": sum(float(row["fev1"]) for row in csv.DictReader(open(visits))) / 4,
        "time": list(csv.DictReader(open(patients)))[1]["time"],
        "seed": seed,
        os.environ["SIMSTUDY_MARKER"]: helper.X + float(open("data/number.txt").read()),
        **dict.fromkeys(flags, 0),
    }
    csv.writer(open(out, "w")).writerows([("parameter", "estimate"), *rows.items()])
"""


def fit(estimator, cohort, seed=1):
    return run_estimator(estimator, cohort, np.random.default_rng(seed))


@pytest.fixture
def directory(write):
    write("work/helper.py", "X = 1")
    write("work/data/number.txt", "2")
    return write("work/echo.py", ECHO).parent


def hash_estimator(estimator):
    return hash_settings(estimator, "estimator")


def load(directory, **options):
    return load_estimator("name", {"command": [*PYTHON, "echo.py"], **options}, directory)


def test_command_gets_exact_data_seed_and_options_with_no_shell(directory, cohort):
    payload = pickle.dumps(load(directory, note="$HOME; echo *", knots=[1, 2]))
    shutil.rmtree(directory)
    first, again, other = (
        fit(pickle.loads(payload), cohort, seed).summary["estimate"].to_dict() for seed in (1, 1, 2)
    )
    assert first == again
    assert first.pop("seed") != other["seed"]
    flags = {"--knots=[1, 2]": 0, "--note=$HOME; echo *": 0}
    assert first == {"mean": 65, "time": 1 / 3, "fev1 ~ time": 3, **flags}


def test_command_gets_every_formula_and_time_varying_table(write, tmp_path, cohort):
    record = tmp_path / "record.json"
    script = f"""
        import json, os
        variables = {{k[9:]: v for k, v in os.environ.items() if k.startswith("SIMSTUDY_")}}
        for name in ("TIME_VARYING", "RECURRENT_EVENTS"):
            if path := variables[name]:
                variables[name] = open(path).read().split()
        json.dump(variables, open({str(record)!r}, "w"))
        print("parameter,estimate\\na,1")
    """
    estimator = load_estimator([*PYTHON, write("record.py", script).name], {}, tmp_path)
    fit(estimator, cohort)
    expected = {"MARKER": "fev1 ~ time", "HAZARD": "severe", "RANDOM": "time", "CENTRE": "0.0"}
    no_tables = {"TIME_VARYING": "", "RECURRENT_EVENTS": ""}
    assert json.loads(record.read_text()).items() >= (expected | no_tables).items()

    model = Model(("fev1 ~ time +\ndrug", "bmi ~ time"), "drug", {"bmi": "1"}, {"fev1": 70})
    path = StepFunction(np.array([0, 0, 1, 2]), np.array([0, 0.5, 0, 0]), np.array([0, 1, 0, 1]))
    model = replace(model, family={"bmi": "student_t"})
    events = Recurrences(np.array([1]), np.array([0.25]), np.array([0.5]))
    fit(estimator, replace(cohort, model=model, covariate_paths={"drug": path}, recurrences=events))
    expected = {
        "MARKER": "fev1 ~ time + drug\nbmi ~ time",
        "HAZARD": "drug",
        "RANDOM": "time\n1",
        "CENTRE": "70\n0.0",
        "FAMILY": "gaussian\nstudent_t",
        "RECURRENT_EVENTS": ["id,time,end", "b,0.25,0.5"],
        "TIME_VARYING": ["id,time,drug", "a,0,0", "a,0.5,1", "b,0,0", "c,0,1"],
    }
    assert json.loads(record.read_text()).items() >= expected.items()


@pytest.mark.parametrize("file", ["echo.py", "helper.py", "data/number.txt"])
def test_settings_hash_follows_every_file_that_command_can_see(file, directory, tmp_path):
    before = hash_estimator(load(directory))
    assert hash_estimator(load(shutil.copytree(directory, tmp_path / "moved"))) == before
    assert hash_estimator(load(directory, k=1)) != before
    with (directory / file).open("a") as stream:
        stream.write("\n")
    assert hash_estimator(load(directory)) != before


def test_command_copies_listed_files(write, tmp_path, cohort):
    write("lib/deep/x", "7")
    code = "print('parameter,estimate'); print('a,' + open('lib/deep/x').read())"
    with pytest.raises(FitError, match="No such file"):
        fit(load_estimator([*PYTHON, "-c", code], {}, tmp_path), cohort)
    listed = load_estimator([*PYTHON, "-c", code], {"files": ["lib"]}, tmp_path)
    assert fit(listed, cohort).estimate == [7]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize("word", ["../bin/fit", "{directory}/bin/fit"])
def test_command_accepts_script_as_program_with_placeholders(word, write, tmp_path, cohort):
    script = '#!/bin/sh\necho "parameter,estimate"\necho "$1,$(grep -c . ${2#--data=})"\n'
    write("bin/fit", script).chmod(0o700)
    line = [word.format(directory=tmp_path), "lines", "--data={visits}"]
    estimator = load_estimator(line, {}, write("study/study.toml", "").parent)
    assert fit(estimator, cohort).summary["estimate"].to_dict() == {"lines": 5}


@pytest.mark.parametrize(
    "text",
    [
        'parameter,estimate,se\n"a",-0.5,0.25\n"b",2,NA\n',
        '"","Estimate","Std. Error"\n"a",-0.5,0.25\n"b",2,NA\n',
        '"";"parameter";"estimate";"se"\n"1";"a";-0,5;0,25\n"2";"b";2;NA\n',
        "Fitting the model\nterm\testimate\tstd.error\tconverged\n"
        "a\t-5e-01\t0.25\tTRUE\nb\t2\t\tTRUE\n",
    ],
)
def test_tables_are_read_as_r_writes_them(text, cohort):
    result = fit(load_estimator([*PYTHON, "-c", f"print({text!r})"]), cohort)
    assert result.parameters == ("a", "b")
    np.testing.assert_array_equal([result.estimate, result.se], [[-0.5, 2], [0.25, np.nan]])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit('singular matrix')", "exit code 1: singular matrix"),
        ("pass", "invalid result: The command wrote 0 bytes"),
        ("print('a,b'); print('1,2')", "invalid result: The table has no 'estimate'"),
    ],
)
def test_failed_command_is_reported_failure(code, message, cohort):
    with pytest.raises(FitError, match=message):
        fit(load_estimator([*PYTHON, "-c", code]), cohort)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_time_limit_ends_commands_children_too(tmp_path, cohort):
    record = tmp_path / "pid"
    line = ["sh", "-c", f"sleep 60 & echo $! > {record}; wait"]
    with pytest.raises(FitError, match="timed out"):
        fit(load_estimator(line, {"timeout": 1}), cohort)
    assert wait_for_exit(int(record.read_text()))


def wait_for_exit(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "Rscript fit.R"}, "give a list of words"),
        ({"command": []}, "command: "),
        ({"command": ["no-such-program"]}, "no program 'no-such-program' on PATH"),
        ({"command": ["./absent"]}, "there is no file"),
        ({"command": [*PYTHON, "absent.py"]}, "there is no file"),
        ({"command": PYTHON, "timeout": 0}, "timeout: "),
        ({"command": PYTHON, "files": ["*.R"]}, "nothing matches"),
    ],
)
def test_load_command_reports_invalid_options(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_estimator("name", options, tmp_path)


def fit_output(text, cohort):
    return fit(load_estimator([*PYTHON, "-c", f"print({text!r})"]), cohort)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("parameter,estimate\nassoc.value,1\nTotal,1", r"row 2 \(Total"),
        ("parameter,estimate\nmean,9\nassoc.value,1\nsigma,2", r"row 1 \(mean"),
        ("estimate,term,converged\n1,a,TRUE\n2,b,TRUE\n3,Total,\n1.5,Mean,", "Total.*Mean"),
        ('"","Estimate"\n"a",1\n"b",2\n"Grand total",3', "Grand total"),
    ],
)
def test_command_reports_summary_row(text, expected, cohort):
    with pytest.raises(FitError, match=f"summary row.*{expected}"):
        fit_output(text, cohort)


@pytest.mark.parametrize("names", [("median", "sd", "mean"), ("assoc.value", "extra.total", "n")])
def test_command_accepts_parameters_named_after_statistics(names, cohort):
    text = "parameter,estimate\n{},1\n{},3\n{},2".format(*names)
    assert fit_output(text, cohort).parameters == names
