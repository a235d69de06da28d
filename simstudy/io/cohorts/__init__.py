"""Building and validating a cohort from tables."""
