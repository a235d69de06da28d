import pytest
import reference

import simstudy


@pytest.fixture(scope="session")
def joint_fit():
    return simstudy.fit(*reference.load_tables("cf500"), **reference.FORMULAS["cf500"])


@pytest.fixture
def saved_path(joint_fit, tmp_path):
    simstudy.save_fit(joint_fit, tmp_path / "fit.json")
    return tmp_path / "fit.json"
