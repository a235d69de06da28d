import math

import numpy as np
import pytest

from simstudy import Fit, hazard_ratio


def build_fit(count, loglik, **fields):
    names = [f"p{index}" for index in range(count)]
    covariance = np.eye(count) * 3 + 1
    estimate = np.arange(1.0, count + 1)
    return Fit.from_covariance(names, estimate, covariance, loglik=loglik, **fields)


def test_hazard_ratio_matches_known_values():
    ratio = hazard_ratio(-0.045, se=0.018)
    assert [round(x, 3) for x in (ratio.estimate, ratio.lower, ratio.upper)] == [
        0.638,
        0.448,
        0.907,
    ]
    assert round(hazard_ratio(-0.030, contrast=5).estimate, 3) == 0.861
    assert str(ratio) == "hazard ratio for a contrast of +10: 0.638 (95% CI 0.448 to 0.907)"


def test_hazard_ratio_sorts_limits_for_negative_contrast():
    ratio = hazard_ratio(-0.045, se=0.018, contrast=-10)
    assert (ratio.lower, ratio.upper) == pytest.approx((1 / 0.907, 1 / 0.448), rel=2e-3)


def test_contrast_uses_covariance():
    interval = build_fit(3, 0).contrast({"p2": 1, "p0": -1}, level=0.9)
    assert (interval.estimate, interval.se) == pytest.approx((2, 6**0.5))
    assert interval.upper == pytest.approx(2 + 1.644854 * 6**0.5)


def test_aic_and_bic_match_definitions():
    fit = build_fit(3, -10.0, counts={"patients": 50, "events": 7})
    assert (fit.aic, fit.bic) == pytest.approx((26, 20 + 3 * math.log(50)))
