"""The likelihood-ratio test of two nested fits."""

import math
from dataclasses import dataclass

lazy from scipy.special import chdtrc

from simstudy.analysis.nesting import check_nesting
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit

_QUADRATURE_TOLERANCE = 0.02


@dataclass(frozen=True)
class LikelihoodRatio:
    """Twice the gain in log-likelihood, with its degrees of freedom and p-value."""

    statistic: float
    df: int
    p_value: float
    boundary: bool = False
    """Whether the null hypothesis sets a variance to 0, so that `p_value` is from a mixture."""
    extra_df: int = 0
    """What the mixture adds to `df` when the larger model adds a frailty or `variability`."""


def likelihood_ratio_test(first: Fit, second: Fit) -> LikelihoodRatio:
    """Test a model against a larger one that contains it.

    If the larger model has more random effects, serial errors, or a Student-t or negative binomial
    family, the null distribution is the equal mixture of chi-squared distributions with ``df - 1``
    and ``df`` degrees of freedom. That is asymptotically exact for one added random effect or
    shape, and gives an upper bound on the p-value for several. It is approximate for serial
    errors, whose range has no value under the null hypothesis. The associations of an added frailty
    or random log sigma have none either; `extra_df` keeps the p-value an upper bound.

    Parameters
    ----------
    first, second
        Results of `simstudy.fit` for the same data, in either order.

    Returns
    -------
    LikelihoodRatio
        The `statistic`, `df` and `p_value`, and whether the null hypothesis is on a `boundary`.

    Raises
    ------
    InputError
        If the data differ, a fit has `cluster`, or neither model is a special case of the other.

    References
    ----------
    Stram and Lee (1994), Biometrics 50, 1171-1177. Kodde and Palm (1986), Econometrica 54,
    1243-1248.
    """
    null, alternative = sorted((first, second), key=lambda fit: fit.df)
    statistic = 2 * (alternative.loglik - null.loglik)
    if not (null.converged and alternative.converged and math.isfinite(statistic)):
        raise InputError("A likelihood-ratio test needs two converged fits with a finite `loglik`.")
    if "clusters" in null.counts or "clusters" in alternative.counts:
        raise InputError(
            "A likelihood-ratio test needs independent patients, and is invalid with `cluster`. "
            "Use the larger fit's intervals, or its `contrast` method."
        )
    if null.likelihood != alternative.likelihood or null.counts != alternative.counts:
        raise InputError(
            f"The likelihoods are not comparable: {null.likelihood} {dict(null.counts)} and "
            f"{alternative.likelihood} {dict(alternative.counts)}. Fit both models to one cohort "
            "with one estimator and the same markers in the same order, and mixed models with "
            "reml=False."
        )
    boundary, extra_df = check_nesting(null, alternative)
    df = alternative.df - null.df
    if df == 0:
        raise InputError(f"Both models have {null.df} parameters, so there is nothing to test.")
    # A shape that is held at its finite bound falls just short of the limiting family.
    has_bounded_shape = any(
        key.block == "errors" and key not in null.keys and math.isnan(se)
        for key, se in zip(alternative.keys, alternative.se, strict=True)
    )
    if statistic < -_QUADRATURE_TOLERANCE and not has_bounded_shape:
        raise InputError(
            f"The larger model's `loglik` is {-statistic / 2:.3g} below the smaller one's, so it "
            "is not at its maximum. Fit both with more `nodes`."
        )
    statistic = max(statistic, 0.0)
    p_value = chdtrc(df + extra_df, statistic)
    if boundary and statistic > 0:
        p_value = (p_value + chdtrc(df + extra_df - 1, statistic)) / 2
    return LikelihoodRatio(statistic, df, float(p_value), boundary, extra_df)
