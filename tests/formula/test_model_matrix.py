"""Design matrices against R's. scripts/write_model_matrices.R regenerates the expected values."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from simstudy.formula.design import Design

PATH = Path(__file__).parents[1] / "data" / "formulas" / "model-matrices.json"
MATRICES = json.loads(PATH.read_text(encoding="utf-8"))["matrices"]


@pytest.mark.parametrize("formula", MATRICES)
def test_design_matches_model_matrix(formula, columns):
    expected = np.column_stack(list(MATRICES[formula].values()))
    design = Design.from_data(formula, columns)
    np.testing.assert_allclose(design.build_matrix(columns, len(expected)), expected, atol=1e-9)
    assert len(set(design.names)) == len(design.names)

    # A stored design codes new rows with what it learnt from the old ones.
    first_rows = {name: values[:2] for name, values in columns.items()}
    saved = json.loads(json.dumps(design.to_dict()))
    for restored in (Design.from_dict(saved), pickle.loads(pickle.dumps(design))):
        assert restored == design
        np.testing.assert_allclose(restored.build_matrix(first_rows, 2), expected[:2], atol=1e-9)


@pytest.mark.parametrize(
    "formula", [text for text in MATRICES if "time" in text and "> 2" not in text]
)
def test_complex_step_matches_central_difference(formula, columns):
    design, time = Design.from_data(formula, columns), columns["time"] + 0.0031
    for parts in design.products:
        for factor, index in (pair for pair in parts if "time" in pair[0].expression.variables):
            stepped, above, below = (
                factor.encode_columns(columns | {"time": time + step})[index]
                for step in (1e-30j, 1e-6, -1e-6)
            )
            np.testing.assert_allclose(stepped.imag * 1e30, (above - below) / 2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("g + I(age>18)", ("g", "I(age > 18)")),
        ("time:as.numeric(g) + as.numeric(I(age>18))", ("I(age > 18)", "time:g")),
        ("time:g", ("time:g[FALSE]", "time:g")),
        ("sex + time:sex", ("sex[m]", "time:sex[f]", "time:sex[m]")),
        ("genotype", ("genotype[none]", "genotype[Other]")),
        ("stage", ("stage[absent]", "stage[mild]")),
        ("C(dose, reference=2)", ("C(dose, reference=2)[1]", "C(dose, reference=2)[10]")),
        ("I(time^2) + I((age-1)*-2)", ("I(time**2)", "I((age - 1) * -2)")),
        ("cut(age, c(0,18,Inf))", ("cut(age, c(0, 18, Inf))[(18,Inf]]",)),
        ("0 + sex", ("sex[m]",)),
    ],
)
def test_design_names_columns_without_intercept(formula, expected, columns):
    assert Design.from_data(formula, columns, intercept=False).names == expected
