"""Sample sizes, compared with generalised least squares."""

import numpy as np
import pytest

from simstudy import InputError
from simstudy.copd import sample_size
from simstudy.core.copd_equations import EQUATIONS
from simstudy.estimators.mixed import Mixed
from simstudy.simulation.lhs import LungHealthStudy


def simulate_cohort(**keys):
    return LungHealthStudy.parse(keys).simulate(np.random.default_rng(1))


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_sample_size_equals_generalised_least_squares(dropout):
    visits, equation = np.array([0, 0.5, 1, 2, 4]), EQUATIONS["full"]
    retention = np.exp(-dropout * visits)
    information = np.zeros((4, 4))
    for count, proportion in enumerate(retention - np.append(retention[1:], 0), 1):
        t = visits[:count]
        z = np.column_stack([t**0, t]) @ equation.cholesky
        covariance = z @ z.T + equation.error_variance * np.eye(count)
        for treated in (0, 1):
            x = np.column_stack([t**0, t, t**2, treated * t])
            information += proportion * x.T @ np.linalg.solve(covariance, x)
    size = sample_size(0.015, visits, power=0.9, dropout=dropout)
    assert size.se == pytest.approx(np.sqrt(np.linalg.inv(information)[3, 3] / size.per_arm))
    fewer = sample_size(0.015, visits, per_arm=size.per_arm - 1, dropout=dropout)
    assert fewer.power < 0.9 <= size.power
    assert sample_size(0, visits, per_arm=100).power == pytest.approx(0.05)


def test_sample_size_uses_variances_of_fit():
    fit = Mixed().fit(simulate_cohort())
    published = sample_size(0.015, range(4)).per_arm
    assert sample_size(0.015, range(4), model=fit).per_arm == pytest.approx(published, rel=0.05)
    with pytest.raises(InputError, match="random intercept and slope"):
        sample_size(0.015, range(4), model=Mixed(random="1").fit(simulate_cohort(patients=300)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"effect": 15}, "litres a year"),
        ({"effect": 0}, "other than 0"),
        ({"power": 80}, "between alpha and 1"),
        ({"power": 0.8, "per_arm": 100}, "either power"),
        ({"visits": [0]}, "years from randomisation"),
        ({"visits": [0, 12, 24, 36]}, "years from randomisation"),
        ({"dropout": 10}, "such as 0.05"),
        ({"model": "ful"}, "Did you mean 'full'"),
    ],
)
def test_sample_size_rejects_invalid_arguments(change, message):
    with pytest.raises(InputError, match=message):
        sample_size(**{"effect": 0.015, "visits": [0, 1, 2]} | change)
