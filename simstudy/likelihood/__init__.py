"""The likelihoods, and the posterior of the random effects. Start at `joint.py`."""
