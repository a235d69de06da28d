"""Performance measures of estimators, with Monte Carlo SEs, and accuracy of predictions."""
