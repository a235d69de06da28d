import itertools

import numpy as np
import pandas as pd
import pytest


def _simulate_estimates(grid=None, replicates=60, biases=(("good", 0.0), ("biased", 0.1)), seed=1):
    """Correlated normal estimators with an SE of about 0.1. A factor `truth` is the truth."""
    rng, frames = np.random.default_rng(seed), []
    for levels in itertools.product(*(grid or {}).values()):
        factors = {"truth": 0.5} | dict(zip(grid or {}, levels, strict=True))
        common_noise = rng.normal(size=replicates)
        for name, bias in biases:
            noise = 0.08 * common_noise + 0.06 * rng.normal(size=replicates)
            columns = {
                "replicate": np.arange(1, replicates + 1),
                "estimator": name,
                "estimate": factors["truth"] + bias + noise,
                "se": 0.1 * np.exp(0.1 * rng.normal(size=replicates)),
            }
            frames.append(pd.DataFrame(columns | factors))
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="session")
def simulate_estimates():
    return _simulate_estimates
