"""Measures step times from the timestamps of log lines, independently of the logged times."""

import math

import numpy as np

from dldoctor.sources.logs.rows import FloatArray, RowArray

TIMESTAMP_RESOLUTION_S = 1
MIN_TIMESTAMP_SPAN_S = 30
"""Timestamps that span less time are too coarse to use."""

_SECONDS_PER_DAY = 86400
_MAX_DECREASING_SHARE = 0.1


def compute_timestamp_deltas(rows: RowArray) -> FloatArray:
    """Return the seconds between each of `rows` and its predecessor.

    All values are NaN if the timestamps often decrease, as an ETA does.
    """
    deltas_s = np.diff(rows["timestamp_s"], prepend=math.nan) % _SECONDS_PER_DAY
    decrease_count = (deltas_s > _SECONDS_PER_DAY / 2).sum()
    if decrease_count > _MAX_DECREASING_SHARE * np.isfinite(deltas_s).sum():
        return np.full(len(rows), math.nan)
    return deltas_s
