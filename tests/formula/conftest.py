import json
from pathlib import Path

import numpy as np
import pytest

from simstudy.formula.levels import mark_level_order, mark_logical


@pytest.fixture(scope="session")
def columns():
    """The data of scripts/write_model_matrices.R, typed as a cohort holds them."""
    path = Path(__file__).parents[1] / "data" / "formulas" / "model-matrices.json"
    stored = json.loads(path.read_text(encoding="utf-8"))
    data = {
        name: np.array(values, dtype=object if isinstance(values[0], str) else float)
        for name, values in stored["data"].items()
    }
    data["stage"] = mark_level_order(data["stage"], stored["stage_levels"])
    return data | {name: mark_logical(data[name]) for name in ("g", "h")}
