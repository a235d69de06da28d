"""designs-format-1.json holds designs that simstudy 0.1.0 saved, with their names and values."""

import json
from pathlib import Path

import numpy as np
import pytest

from simstudy.formula.design import Design
from simstudy.formula.migration import migrate_design

PATH = Path(__file__).parents[1] / "data" / "formulas" / "designs-format-1.json"
CASES = json.loads(PATH.read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["design"]["formula"])
def test_migrated_design_keeps_its_columns(case, columns):
    migrated = Design.from_dict(migrate_design(case["design"]))
    for design in (migrated, Design.from_dict(json.loads(json.dumps(migrated.to_dict())))):
        assert list(design.names) == case["names"]
        actual = design.build_matrix(columns, len(columns["time"]))[:6]
        np.testing.assert_allclose(actual, case["first_rows"], atol=1e-10)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a*b %in% c", ("intercept", "c", "c:a", "c:b", "c:a:b")),
        ("-1 + a + b", ("a", "b")),
        ("a + 0 + b - 0", ("intercept", "a", "b")),
        ("a + b + c + -b*c", ("intercept", "a")),
        ("(a + b)/c", ("intercept", "a", "b", "a:b:c")),
    ],
)
def test_migrate_design_follows_format_1_operator_rules(formula, expected):
    factor_count = len(set(":".join(expected).split(":")) - {"intercept"})
    factors = [{"levels": [], "knots": []}] * factor_count
    saved = {"formula": formula, "intercept": True, "factors": factors}
    assert Design.from_dict(migrate_design(saved)).names == expected
