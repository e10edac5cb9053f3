"""Compute statistics over the windows of a training log. Times are in seconds."""

from collections.abc import Sequence
from statistics import median_low, quantiles

from dldoctor.records.log import LogWindow

# An epoch start counts for at most this multiple of the median epoch start.
_MAX_EPOCH_START_RATIO = 3
_MIN_WINDOWS = 10
_OUTLIER_WAIT_RATIO = 10
# Data time is anticorrelated with compute time if its interquartile range exceeds both this multiple of the
# step time's and this share of the mean step time.
_SPREAD_RATIO_THRESHOLD = 2
_SPREAD_SHARE_THRESHOLD = 0.15


def count_steps(windows: Sequence[LogWindow]) -> float:
    return sum(window.step_count for window in windows)


def sum_step_seconds(windows: Sequence[LogWindow]) -> float:
    return sum(window.step_s * window.step_count for window in windows)


def compute_mean_step_s(windows: Sequence[LogWindow]) -> float:
    return sum_step_seconds(windows) / count_steps(windows)


def compute_mean_data_s(windows: Sequence[LogWindow]) -> float:
    return sum(compute_total_wait_s(window) for window in windows) / count_steps(windows)


def compute_total_wait_s(window: LogWindow) -> float:
    return window.data_s * window.step_count


def compute_wait_share(windows: Sequence[LogWindow]) -> float:
    """Return the mean data time divided by the mean step time. Rounding in the log can make it exceed 1."""
    return compute_mean_data_s(windows) / (compute_mean_step_s(windows) or 1)


def compute_log_speedup(windows: Sequence[LogWindow], saved_s: float) -> float | None:
    """Return the speedup from removing `saved_s` from the total time of `windows`, or None if nothing remains."""
    total_s = sum_step_seconds(windows)
    return total_s / (total_s - saved_s) if saved_s < total_s else None


def compute_epoch_start_s(windows: Sequence[LogWindow]) -> float | None:
    """Return the mean extra wait of an epoch start, or None if `windows` contain none.

    Outliers are capped, because a one-time cost such as an unlogged resume does not recur in each epoch.
    """
    start_windows = [window for window in windows if window.epoch_start_count]
    if not start_windows:
        return None
    median_s = median_low(window.epoch_start_s / window.epoch_start_count for window in start_windows)
    max_start_s = _MAX_EPOCH_START_RATIO * median_s
    total_s = sum(min(window.epoch_start_s, max_start_s * window.epoch_start_count) for window in start_windows)
    return max(total_s, 0) / sum(window.epoch_start_count for window in start_windows)


def find_outlier_window(windows: Sequence[LogWindow]) -> LogWindow | None:
    """Return the mid-epoch window whose total wait far exceeds that of any other, if there are enough `windows`."""
    if len(windows) < _MIN_WINDOWS:
        return None
    second_longest, longest = sorted(windows, key=compute_total_wait_s)[-2:]
    if longest.epoch_start_count:
        return None
    if compute_total_wait_s(longest) > _OUTLIER_WAIT_RATIO * compute_total_wait_s(second_longest):
        return longest
    return None


def has_hidden_peer_waits(windows: Sequence[LogWindow]) -> bool:
    """Return whether the data time varies while the step time does not.

    When a rank waits for a peer, its compute time grows by as much as its data time shrinks.
    """
    if len(windows) < _MIN_WINDOWS:
        return False
    data_spread_s = _compute_interquartile_range([window.data_s for window in windows])
    step_spread_s = _compute_interquartile_range([window.step_s for window in windows])
    return data_spread_s > max(
        _SPREAD_RATIO_THRESHOLD * step_spread_s, _SPREAD_SHARE_THRESHOLD * compute_mean_step_s(windows)
    )


def _compute_interquartile_range(values: list[float]) -> float:
    lower_quartile, _, upper_quartile = quantiles(values, n=4)
    return upper_quartile - lower_quartile
