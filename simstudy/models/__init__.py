"""What a model is: submodels, random effects, hazards and their parameters."""
