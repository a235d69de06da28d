import numpy as np
import pytest

from simstudy import Cohort, InputError, Model
from simstudy.core.cohort import Recurrences


def build_cohort():
    return Cohort(
        ids=np.array([10, 20, 30]),
        time=np.array([5.0, 6.0, 7.0]),
        status=np.array([0, 1, 0]),
        covariates={},
        visit_patient=np.array([0, 0, 1, 2]),
        visit_time=np.array([0.0, 1.0, 0.0, 0.0]),
        measurements={"crp": np.array([5.0, 7.0, 8.0, 100.0])},
        recurrences=Recurrences(np.array([0, 0, 1]), np.array([1.0, 3, 2]), np.array([2.0, 3, 9])),
        censoring={"crp": np.array([-1, 0, 0, 1], np.int8)},
    )


def test_selection_keeps_recurrences_and_censoring():
    selected = build_cohort().select_patients(np.array([2, 1, 0, 1]))
    assert selected.recurrences.patient_index.tolist() == [1, 2, 2, 3]
    assert selected.recurrent_events.to_dict("list") == {
        "id": [20, 10, 10, 20],
        "time": [2, 1, 3, 2],
        "end": [9, 2, 3, 9],
    }
    assert selected.censoring["crp"].tolist() == [1, 0, -1, 0, 0]
    first_visits = selected.select_visits(selected.visit_time == 0)
    assert first_visits.censoring["crp"].tolist() == [1, 0, -1, 0]
    assert len(first_visits.recurrences) == 4


def test_family_by_marker():
    markers = Model(["fev1 ~ time", "infected ~ time"], family={"infected": "binomial"}).markers
    assert [(x.family, x.has_family) for x in markers.values()] == [
        ("gaussian", False),
        ("binomial", True),
    ]
    with pytest.raises(InputError, match="Did you mean 'binomial'"):
        Model("infected ~ time", family="binomal")
