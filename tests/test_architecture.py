"""Structural rules of the package that import-linter's layers do not cover."""

import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import simstudy

PACKAGE_DIRECTORY = Path(simstudy.__file__).parent


def test_modules_have_no_import_cycle():
    """Lazy imports and imports for type checking count too."""
    graph = grimp.build_graph("simstudy", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "simstudy.benchmark" in imports["simstudy"]  # a lazy import
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the modules


def test_class_names_are_unique():
    paths_by_name = defaultdict(list)
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for name in re.findall(r"^class _?(\w+)", path.read_text(encoding="utf-8"), re.MULTILINE):
            paths_by_name[name].append(path.relative_to(PACKAGE_DIRECTORY).as_posix())
    assert "Cohort" in paths_by_name
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}
