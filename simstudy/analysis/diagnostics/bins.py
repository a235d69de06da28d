"""Quantile bins of a variable, and means within them."""

import numpy as np

from simstudy.core.arrays import FloatArray, IntArray


def assign_bins(values: FloatArray, max_count: int = 10, min_size: int = 20) -> IntArray:
    """Return codes from 0 for quantile bins. Equal values are in the same bin."""
    count = max(1, min(max_count, len(values) // min_size))
    ranks = np.arange(1, count) * (len(values) - 1) // count
    ordered = np.sort(values)
    edges = np.unique(ordered[ranks])
    codes = np.zeros(len(values), np.int8)
    for edge in edges[edges < ordered[-1]]:  # several times faster than a binary search
        codes += values > edge
    return codes.astype(np.int64)


def compute_bin_means(codes: IntArray, values: FloatArray) -> FloatArray:
    return np.asarray(np.bincount(codes, values) / np.bincount(codes))
