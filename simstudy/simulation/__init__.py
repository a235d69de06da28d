"""Data-generating mechanisms. They share no hazard code with the estimators."""
