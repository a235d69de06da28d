import functools
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from simstudy.core.errors import InputError
from simstudy.plugins import load_estimator, load_object, run_estimator, serialize_for_workers
from simstudy.study.settings_hash import hash_settings

MEAN = """
    def estimate(cohort, rng, shift=0):
        return {"marker.intercept": (cohort.visits["fev1"].mean() + shift, 1.0)}
"""
WITH_HELPERS = """
    from __future__ import annotations
    import dataclasses, functools
    import helper
    from tools.scale import FACTOR

    @functools.cache
    def one():
        return 1

    @dataclasses.dataclass(frozen=True)
    class Mine:
        shift: float = 0

        def fit(self, cohort, rng):
            from late import EXTRA
            return {"x": helper.base() * FACTOR + EXTRA + self.shift * one()}
"""


def hash_estimator(estimator):
    return hash_settings(estimator, "estimator")


def get_first_estimate(estimator, cohort):
    return run_estimator(estimator, cohort, np.random.default_rng(1)).estimate[0]


@pytest.fixture
def with_helpers(write):
    write("work/helper.py", "def base(): return 100")
    write("work/tools/scale.py", "FACTOR = 2")
    write("work/late.py", "EXTRA = 10")
    return write("work/mine.py", WITH_HELPERS).parent


def run_python(code, directory, payload=b""):
    done = subprocess.run([sys.executable, "-c", code], input=payload, cwd=directory, stdout=-1)
    assert done.returncode == 0
    return done.stdout.decode().strip()


@pytest.mark.parametrize("use", ["mine.py:estimate", "mine.py", "mine:estimate", "./mine.py"])
def test_every_spelling_of_file_loads(use, write, tmp_path, cohort):
    write("mine.py", MEAN)
    assert get_first_estimate(load_estimator(use, {"shift": 2}, tmp_path), cohort) == 67


@pytest.mark.parametrize(
    "function",
    [
        lambda cohort: {"n": len(cohort)},
        lambda data, generator: {"n": len(data) + 0 * generator.random()},
        lambda visits, patients: {"n": len(visits) - patients["event"].sum() + 1},
        lambda patients, seed: {"n": len(patients) * isinstance(seed, int)},
        lambda cohort, extra=3, *, rng: {"n": extra + 0 * rng.random()},
        lambda *arguments: {"n": len(arguments[0]) + 0 * arguments[1].random()},
        functools.partial(lambda cohort, rng, n: {"n": n}, n=3),
    ],
)
def test_arguments_follow_signature(function, cohort):
    assert get_first_estimate(load_estimator(function), cohort) == 3


def test_run_estimator_passes_truth_only_with_needs_truth(cohort):
    def report_truth(cohort):
        return {"seen": cohort.truth is not None}

    assert get_first_estimate(load_estimator(report_truth), cohort) == 0
    report_truth.needs_truth = True
    assert get_first_estimate(load_estimator(report_truth), cohort) == 1


def test_run_estimator_isolates_cohort_mutations(cohort):
    def mutate_cohort(cohort):
        cohort.visits["fev1"] = 0.0
        del cohort.covariates["severe"]
        return {"x": 1}

    get_first_estimate(load_estimator(mutate_cohort), cohort)
    assert cohort.visits["fev1"].sum() == 260
    assert "severe" in cohort.covariates


def test_plug_in_works_in_process_that_lacks_its_files(with_helpers, tmp_path):
    estimator = load_estimator("mine.py:Mine", {"shift": 1}, with_helpers)
    nested = {"parts": [load_object("mine.py:Mine", with_helpers)(shift=5)]}
    payload, expected = pickle.dumps((estimator, nested)), hash_estimator(estimator)
    shutil.rmtree(with_helpers)
    code = """if True:
        import pickle, sys
        from simstudy.study.settings_hash import hash_settings
        estimator, nested = pickle.loads(pickle.dumps(pickle.load(sys.stdin.buffer)))
        print(estimator.fit(None, None).estimate[0], nested["parts"][0].fit(None, None)["x"])
        print(hash_settings(estimator, ""))
    """
    assert run_python(code, tmp_path, payload).split() == ["211.0", "215", expected]


def test_imported_function_unpickles_without_its_module(write, tmp_path, monkeypatch):
    write("lib/far_helper.py", "def base(): return 4")
    write("lib/far.py", "import far_helper\ndef f(cohort): return {'x': far_helper.base()}")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    payload = serialize_for_workers(load_estimator("far:f", {}, tmp_path), "f")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).fit(None, None).estimate[0])"
    assert run_python(code, tmp_path, payload) == "4.0"


def test_two_plug_ins_keep_their_own_helpers(write, tmp_path, cohort):
    for value in (1, 2):
        write(f"{value}/helper.py", f"X = {value}")
        write(f"{value}/mine.py", "import helper\ndef f(cohort): return {'x': helper.X}")
    loaded = [load_estimator(f"{value}/mine.py", {}, tmp_path) for value in (1, 2)]
    assert [get_first_estimate(item, cohort) for item in loaded] == [1, 2]


def test_file_named_after_library_can_import_it(write, tmp_path, cohort):
    write("numpy.py", "import numpy\ndef f(cohort): return {'x': numpy.pi}")
    assert get_first_estimate(load_estimator("numpy.py", {}, tmp_path), cohort) == np.pi


@pytest.mark.parametrize(
    ("file", "text", "result"),
    [
        ("helper.py", "def base(): return 101", 212),
        ("tools/scale.py", "FACTOR = 3", 310),
        ("late.py", "EXTRA = 11", 211),
    ],
)
def test_editing_helper_changes_settings_hash_but_not_what_is_loaded(
    file, text, result, with_helpers, cohort
):
    before = load_estimator("mine.py:Mine", {}, with_helpers)
    (with_helpers / file).write_text(text)
    after = load_estimator("mine.py:Mine", {}, with_helpers)
    assert hash_estimator(before) != hash_estimator(after)
    assert (get_first_estimate(before, cohort), get_first_estimate(after, cohort)) == (210, result)


def test_settings_hash_follows_options_but_not_directory(with_helpers, tmp_path):
    def compute_hash(directory, **options):
        return hash_estimator(load_estimator("mine.py:Mine", options, directory))

    moved = shutil.copytree(with_helpers, tmp_path / "moved")
    (moved / "unrelated.py").write_text("x = 1")
    assert (
        compute_hash(moved, shift=1)
        == compute_hash(with_helpers, shift=1)
        != compute_hash(with_helpers, shift=2)
    )


def test_settings_hash_of_live_code_follows_all_that_it_uses():
    def compute_hash(source):
        namespace = {"__name__": "__main__", "np": np}
        exec(source, namespace)
        return hash_estimator(load_estimator(namespace["f"]))

    source = """if True:
        K, TABLE = 1, np.arange(3000)
        def g(x=5): return x + 2
        class C:
            def m(self): return 7
        def make(n):
            return lambda cohort: {"x": g() * K + n + TABLE[0] + C().m()}
        f = make(4)
    """
    edits = [("= 1,", "= 9,"), ("3000", "3001"), ("x=5", "x=6"), ("+ 2", "- 2"), ("(4)", "(5)")]
    prints = {compute_hash(source.replace(*edit)) for edit in [*edits, ("return 7", "return 8")]}
    assert compute_hash(source) == compute_hash(source)
    assert len(prints | {compute_hash(source)}) == 7


def test_settings_hash_of_script_code_is_equal_across_processes(write, tmp_path):
    source = """
        import dataclasses, numpy as np, pandas as pd
        from simstudy.plugins import load_estimator
        from simstudy.study.settings_hash import hash_settings
        TABLE = pd.DataFrame({"a": ["x", "y"], "b": [1.0, 2.0]})
        @dataclasses.dataclass(frozen=True)
        class Estimator:
            shift: float = 0
            def fit(self, cohort, rng):
                return {"x": np.mean(TABLE["b"]) * ("a" in {"a", "b", "c"}) + self.shift}
        print(hash_settings(load_estimator(Estimator, {"shift": 1}), ""))
    """
    scripts = write("a.py", source), write("other/b.py", "\n" + source)
    digests = {subprocess.check_output([sys.executable, script]) for script in scripts}
    assert len(digests) == 1


def test_installed_entry_point_is_found_by_name(write, tmp_path, monkeypatch, cohort):
    write("site-packages/rival_package.py", MEAN)
    write("site-packages/rival-1.dist-info/METADATA", "Name: rival\nVersion: 1")
    points = "[simstudy.estimators]\nrival = rival_package:estimate"
    write("site-packages/rival-1.dist-info/entry_points.txt", points)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert get_first_estimate(load_estimator("rival", {"shift": 1}), cohort) == 66
    with pytest.raises(InputError, match="Did you mean 'rival'"):
        load_estimator("rivall")


@pytest.mark.parametrize(
    ("text", "use", "options", "message"),
    [
        (MEAN, "jiont", {}, "Did you mean 'joint'"),
        (MEAN, "mien.py", {}, "Did you mean 'mine.py'"),
        (MEAN, "mine.py:estimat", {}, "Did you mean 'estimate'"),
        (MEAN, "mine.py", {"shfit": 1}, "shfit: unknown key. Did you mean 'shift'"),
        (MEAN, "nowhere:f", {}, "No module named 'nowhere'"),
        (MEAN, "fit.R", {}, "There is no file"),
        ("", "mine.py", {}, "defines no function"),
        ("def a(c): pass\ndef b(c): pass", "mine.py", {}, "defines a, b. Name one"),
        ("def f(cohort, rng, k): pass", "mine.py", {}, "k: this key is required"),
        ("def f(): pass", "mine.py", {}, "must take the cohort"),
        ("x = 3", "mine.py:x", {}, "is no estimator"),
        ("class C: pass", "mine.py", {}, "a method fit"),
        ("x = 1\n1 / 0", "mine.py:x", {}, r"ZeroDivisionError.*mine.py, line 2"),
        ("def f(:", "mine.py:f", {}, r"SyntaxError.*mine.py, line 1"),
        ("raise SystemExit(0)", "mine.py:f", {}, "SystemExit"),
    ],
)
def test_load_estimator_reports_invalid_input(text, use, options, message, write, tmp_path):
    write("mine.py", text)
    with pytest.raises(InputError, match=message):
        load_estimator(use, options, tmp_path)
