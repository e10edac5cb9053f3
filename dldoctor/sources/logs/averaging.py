"""Inverts a logger's averaging, to recover the mean time of the steps between consecutive rows."""

import math

import numpy as np

from dldoctor.sources.logs.format_spec import ASSUMED_INTERVAL_MEAN, EPOCH_MEAN, RUN_MEAN, Format, Statistic
from dldoctor.sources.logs.positions import LogPositions
from dldoctor.sources.logs.rows import BoolArray, FloatArray, IndexArray, RowArray

_ROUNDING_ERROR_S = 0.0005

# Thresholds for recognizing the decay of a warm-up in a running mean.
_MIN_DECAY_ROW_COUNT = 5
_NOISE_FLOOR_S = 10 * _ROUNDING_ERROR_S
_MIN_DECAY_RATIO = 3
_MIN_HARMONIC_DECAY_RATIO = 1.2
_MIN_HARMONIC_EARLY_SHARE = 0.35
_MAX_HARMONIC_EARLY_SHARE = 0.85
_MAX_REBOUND_RATIO = 1.1
_MIN_RETAINED_TOTAL_SHARE = 0.9


def infer_statistic(rows: RowArray, positions: LogPositions, log_format: Format) -> Statistic:
    """Return the statistic that the values in `rows` indicate, since users often copy and modify a logger.

    In a running mean the warm-up decays slowly, and continues to decay across epochs unless the meter resets.
    """
    declared_statistic = log_format.statistic
    if declared_statistic == EPOCH_MEAN and np.isnan(rows["epoch"]).all():
        return RUN_MEAN
    may_be_cumulative = declared_statistic in (ASSUMED_INTERVAL_MEAN, EPOCH_MEAN) or log_format.may_be_cumulative
    if not may_be_cumulative or not positions.is_fresh_start[0]:
        return declared_statistic

    in_first_run = _get_first_segment_mask(positions, RUN_MEAN)
    in_first_epoch = _get_first_segment_mask(positions, EPOCH_MEAN)
    step_counts = np.cumsum(positions.step_deltas)
    spans_several_epochs = in_first_run.sum() > in_first_epoch.sum()
    if spans_several_epochs and _has_warm_up_decay(rows["data_s"][in_first_run], step_counts[in_first_run]):
        return RUN_MEAN
    if _has_warm_up_decay(rows["data_s"][in_first_epoch], step_counts[in_first_epoch]):
        return EPOCH_MEAN
    return declared_statistic


def has_unnumbered_running_means(rows: RowArray, positions: LogPositions) -> bool:
    """Return whether `rows` are running means whose first row covers fewer steps than the logging interval.

    Line counts cannot replace step numbers to invert such means.
    """
    means_s = rows["data_s"][_get_first_segment_mask(positions, EPOCH_MEAN)][1:]
    return _has_warm_up_decay(means_s, np.arange(1, len(means_s) + 1, dtype=np.float64))


def count_meter_steps(
    positions: LogPositions, statistic: Statistic, means_s: FloatArray, is_warm_up: BoolArray
) -> FloatArray:
    """Return, for each of the logged `means_s`, the number of steps since the logger reset `statistic`."""
    counts_from_zero = positions.is_run_start & ~positions.continues_counter
    initial_counts = np.where(counts_from_zero, positions.completed_steps, positions.step_deltas)
    if statistic == RUN_MEAN:
        resumed_counts = _estimate_steps_since_resume(means_s, positions.log_interval)
        initial_counts = np.where(positions.is_fresh_start, initial_counts, resumed_counts)
    elif statistic.resets_each_epoch and not statistic.is_cumulative:
        is_resume = is_warm_up & positions.is_run_start & ~positions.is_fresh_start
        initial_counts = np.where(is_resume, 1, initial_counts)
    reset_indices = _get_last_reset_indices(positions.get_reset_mask(statistic))
    elapsed_steps = np.cumsum(positions.step_deltas)
    return np.asarray(initial_counts[reset_indices] + elapsed_steps - elapsed_steps[reset_indices])


def compute_interval_means(
    means_s: FloatArray, step_counts: FloatArray, is_reset: BoolArray, statistic: Statistic
) -> FloatArray:
    """Convert `means_s`, each over `step_counts` steps since a reset, to means since the previous row.

    A value is unchanged at a reset, and where the window of `statistic` no longer extends back to the reset.
    """
    totals_s = means_s * step_counts
    if statistic.is_cumulative:
        totals_s = _make_monotonic(totals_s, is_reset)
    interval_means_s = np.diff(totals_s, prepend=0) / np.maximum(np.diff(step_counts, prepend=0), 1)
    is_invertible = ~is_reset & (step_counts <= statistic.window_steps)
    return np.where(is_invertible, np.maximum(interval_means_s, 0), means_s)


def _estimate_steps_since_resume(means_s: FloatArray, log_interval: float) -> FloatArray:
    """Estimate the meter's step count from the decay rate of `means_s`, since a resume invalidates the step number.

    If the log only starts mid-run, the estimate is too low. That has no effect, as the means are then nearly constant.
    """
    decreases_s = -np.diff(means_s, append=[means_s[-1]] * 2)
    curvatures_s = decreases_s[:-1] - decreases_s[1:]
    estimates = 2 * log_interval * decreases_s[1:] / np.where(curvatures_s > 0, curvatures_s, math.inf)
    return np.asarray(np.clip(estimates, 1, max(log_interval, 1)))


def _has_warm_up_decay(means_s: FloatArray, step_counts: FloatArray) -> bool:
    """Return whether `means_s` decays like a running mean over `step_counts` steps that includes a warm-up.

    The decay must be nearly monotonic, either large or proportional to 1/n, and imply totals that do not decrease.
    """
    if len(means_s) < _MIN_DECAY_ROW_COUNT:
        return False
    total_decay_s = means_s[1] - means_s[-1]
    early_decay_s = means_s[1] - means_s[3]
    is_harmonic = _MIN_HARMONIC_EARLY_SHARE * total_decay_s < early_decay_s < _MAX_HARMONIC_EARLY_SHARE * total_decay_s
    min_ratio = _MIN_HARMONIC_DECAY_RATIO if is_harmonic else _MIN_DECAY_RATIO
    if means_s[1] < min_ratio * (means_s[-1] + _NOISE_FLOOR_S):
        return False
    is_monotonic = means_s <= _MAX_REBOUND_RATIO * np.minimum.accumulate(means_s) + _ROUNDING_ERROR_S
    peak_totals_s = np.maximum.accumulate(means_s * step_counts)
    retains_total = (means_s + _ROUNDING_ERROR_S) * step_counts >= _MIN_RETAINED_TOTAL_SHARE * peak_totals_s
    return bool((is_monotonic & retains_total).all())


def _get_first_segment_mask(positions: LogPositions, statistic: Statistic) -> BoolArray:
    """Return which rows precede the second reset of `statistic`."""
    return np.asarray(np.cumsum(positions.get_reset_mask(statistic)) == 1)


def _get_last_reset_indices(is_reset: BoolArray) -> IndexArray:
    """Return, for each row, the index of the most recent row at which `is_reset` is set."""
    return np.maximum.accumulate(np.where(is_reset, np.arange(len(is_reset)), 0))


def _make_monotonic(totals_s: FloatArray, is_reset: BoolArray) -> FloatArray:
    """Make `totals_s` non-decreasing between resets, preserving the first and last total of each segment.

    The totals fluctuate because each is a rounded mean multiplied by a large step count.
    """
    totals_s = np.maximum(totals_s, totals_s[_get_last_reset_indices(is_reset)])
    segment_peaks_s = np.maximum.reduceat(totals_s, np.flatnonzero(is_reset))
    # The offsets separate the segments, so that one pass handles all of them.
    offsets_s = (np.cumsum(segment_peaks_s) - segment_peaks_s)[np.cumsum(is_reset) - 1]
    return np.asarray(np.minimum.accumulate((totals_s + offsets_s)[::-1])[::-1] - offsets_s)
