"""Estimate per-step quantities that a summary row lacks from the sample windows around it."""

import numpy as np

from dldoctor.records.call_compaction import WINDOW_STEPS
from dldoctor.records.run import Rows

# A ratio is taken over this many sampled steps on each side of a row.
_NEIGHBOR_STEPS = 16 * WINDOW_STEPS


def get_window_mask(is_summary: Rows) -> Rows:
    """Return a mask of the rows in sample windows. Shorter sequences of single steps are not representative."""
    sequences = np.cumsum(is_summary)
    in_window: Rows = ~is_summary & (np.bincount(sequences)[sequences] > WINDOW_STEPS // 2)
    return in_window


def estimate_local_ratio(numerator: Rows, denominator: Rows, is_sampled: Rows) -> Rows:
    """Return for each row the ratio of the sums over the nearest rows with `is_sampled`, or 1 if it is undefined."""
    sampled_counts = np.cumsum(is_sampled)
    starts = np.maximum(sampled_counts - _NEIGHBOR_STEPS, 0)
    stops = np.minimum(sampled_counts + _NEIGHBOR_STEPS, is_sampled.sum())

    def sum_neighbors(values: Rows) -> Rows:
        cumulative = np.r_[0, np.cumsum(values[is_sampled], dtype=np.float64)]
        return np.asarray(cumulative[stops] - cumulative[starts])

    divisors = sum_neighbors(denominator)
    return np.asarray(np.divide(sum_neighbors(numerator), divisors, out=np.ones(len(divisors)), where=divisors > 0))
