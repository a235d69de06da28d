import numpy as np
import pytest

from simstudy import CysticFibrosis, InputError
from simstudy.plugins.parameter_names import check_parameter_names

GENERATOR = CysticFibrosis(patients=20)


def check_names(names, study_parameters=()):
    covariates = GENERATOR.simulate(np.random.default_rng(1)).covariates
    return check_parameter_names(names, "mine", GENERATOR.truth, study_parameters, covariates)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("assoc.vlaue", "assoc.value"),
        ("assoc_value", "assoc.value"),
        ("Assoc.Value", "assoc.value"),
        ("asoc.value", "assoc.value"),
        ("assoc.value ", "assoc.value"),
        ("association", "assoc.value"),
        ("assoc.fev1", "assoc.value"),
        ("marker.tmie", "marker.time"),
        ("hazard.sever", "hazard.severe"),
        ("simga", "sigma"),
    ],
)
def test_misspelled_name_is_rejected_with_its_correction(name, expected):
    with pytest.raises(InputError, match=f"'mine' returned '{name}'.*Did you mean '{expected}'"):
        check_names([name] if expected == "assoc.value" else [name, "assoc.value"])


@pytest.mark.parametrize(
    "names",
    [
        ["assoc.value", "assoc.value2"],
        ["assoc.slope"],
        ["assoc.value:sex"],
        ["assoc.death.value", "hazard.death.severe"],
        ["extra.assoc.vlaue"],
        ["marker.time:sex"],
        ["auc"],
    ],
)
def test_other_quantity_is_accepted(names):
    assert check_names(names) is None


def test_fit_without_any_study_parameter_is_rejected():
    with pytest.raises(InputError, match=r"'beta'.*`parameters` are assoc\.value"):
        check_names(["beta"], ["assoc.value"])
    with pytest.raises(InputError, match=r"Did you mean 'auc\.2y'"):
        check_names(["auc_2y", "sigma"], ["auc.2y"])
    assert check_names(["assoc.vlaue"], ["assoc.vlaue"]) is None


def test_shared_effect_association_is_not_taken_for_misspelling():
    truths = {"assoc.value": -0.045}
    assert check_parameter_names(["assoc.shared_time"], "plug_in", lambda names: truths) is None
