"""A random number generator that exposes the draws behind event times."""

import numpy as np


class RecordingRng:
    """Wraps an RNG and records its exponential draws, the thresholds of the cumulative hazards."""

    def __init__(self, seed):
        self.rng, self.thresholds = np.random.default_rng(seed), []

    def standard_exponential(self, size):
        self.thresholds.append(self.rng.standard_exponential(size))
        return self.thresholds[-1]

    def __getattr__(self, name):
        return getattr(self.rng, name)
