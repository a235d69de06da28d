"""Types that all packages share: cohorts, formulas, fits, parameter keys and errors."""
