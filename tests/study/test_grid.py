import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simstudy.study.grid import expand_grid, flatten_table, merge_flat_tables

KEYS = st.sampled_from(["a", "b.x", "b.y", "c.d.e"])
GRIDS = st.dictionaries(KEYS, st.lists(st.integers(-9, 9), min_size=1, max_size=3, unique=True))


@given(GRIDS, st.randoms())
def test_order_changes_no_scenario(grid, random):
    names = random.sample(list(grid), len(grid))
    shuffled = {name: random.sample(grid[name], len(grid[name])) for name in names}
    first, second = (
        {p.name: list(p.overrides.items()) for p in expand_grid(g)} for g in (grid, shuffled)
    )
    assert first == second and len(first) == math.prod(map(len, grid.values()))


@given(GRIDS)
def test_dotted_keys_need_no_quotes(grid):
    unquoted = expand_grid(merge_flat_tables(flatten_table(grid, "")), options="abc")
    assert {p.name for p in unquoted} == {p.name for p in expand_grid(grid)}


@pytest.mark.parametrize("factor", ["kind", "causes"])
def test_named_levels_may_hold_lists(factor):
    points = expand_grid({factor: {"two": {"causes": ["a", "b"]}}}, options=["causes"])
    assert [(p.factors, p.overrides) for p in points] == [
        ({factor: "two"}, {("causes",): ["a", "b"]})
    ]


def test_tables_merge_and_other_values_replace():
    base = flatten_table({"a": {"x": 1, "y": 2}, "b": {"x": 1}, "c": False}, "")
    over = flatten_table({"a.x": 5, "b": False, "c.z": [1]}, "")
    assert merge_flat_tables(base, over) == {"a": {"x": 5, "y": 2}, "b": False, "c": {"z": [1]}}
    assert merge_flat_tables(base, flatten_table({"a": {}}, "")) == merge_flat_tables(base)


def test_false_and_zero_are_different_levels():
    assert [point.name for point in expand_grid({"a": [False, 0]})] == ["a=false", "a=0"]
