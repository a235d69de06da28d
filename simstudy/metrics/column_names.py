"""The names that statistical software gives to the columns of a table of estimates."""

import re

COLUMN_ALIASES = {
    "parameter": "parameter parameters param parm term",
    "estimate": "estimate estimates est coef coefficient",
    "se": "se ses secoef stderr stderror standarderror bse",
    "lower": "lower lcl lowercl cilower lowerci conflow coeflower95 lower95 min95 25 0025",
    "upper": "upper ucl uppercl ciupper upperci confhigh coefupper95 upper95 max95 975 0975",
    "df": "df dof",
    "converged": "converged",
    "reason": "reason",
}
"""Those of broom, emmeans, lifelines, statsmodels and Stata, after `normalize_column_name`."""


def normalize_column_name(name: object) -> str:
    """Return the lower-case letters and digits of `name`."""
    return re.sub(r"[\W_]", "", str(name).lower())
