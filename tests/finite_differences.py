"""A likelihood's derivatives against central differences."""

import numpy as np


def assert_derivatives_match(likelihood, theta):
    state, step = likelihood.evaluate(theta), 1e-5
    pairs = [
        (likelihood.evaluate(theta + offset), likelihood.evaluate(theta - offset))
        for offset in step * np.eye(len(theta))
    ]
    gradient = [(upper.value - lower.value) / (2 * step) for upper, lower in pairs]
    hessian = [(upper.gradient - lower.gradient) / (2 * step) for upper, lower in pairs]
    scale = np.sqrt(np.abs(state.hessian.diagonal())) + 1
    np.testing.assert_allclose(state.gradient / scale, gradient / scale, atol=1e-4)
    scale_products = np.outer(scale, scale)
    np.testing.assert_allclose(state.hessian / scale_products, hessian / scale_products, atol=1e-3)
