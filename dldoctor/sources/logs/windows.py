"""Converts rows to windows, which hold the total times of consecutive steps, and merges windows."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dldoctor.records.log import LogWindow
from dldoctor.sources.logs.averaging import compute_interval_means, count_meter_steps
from dldoctor.sources.logs.format_spec import Format
from dldoctor.sources.logs.positions import LogPositions, detect_warm_up
from dldoctor.sources.logs.rows import TIME_COLUMNS, BoolArray, FloatArray, RowArray, get_change_mask

MAX_WINDOW_COUNT = 2000

WindowArray = NDArray[np.void]
"""An array with the fields of `LogWindow`, except that times are totals, so that merging is addition."""

_ADDITIVE_COLUMNS = ("step_count", *TIME_COLUMNS, "epoch_start_count", "epoch_start_s")
_WINDOW_DTYPE = np.dtype([(name, float) for name in ("end_step", "epoch", *_ADDITIVE_COLUMNS)])

_MAX_INTERVALS_PER_WINDOW = 2
_MIN_SLEEP_SHARE = 0.95
"""An epoch start includes the trainer's sleep if its data time is at least this share of the sleep."""
_WINDOWS_PER_E_FOLD = 20
"""The number of merged windows for each increase of a running mean's step count by a factor of e."""


class RowWindows(NamedTuple):
    """One window per row, and masks over them. Warm-up windows are also excluded."""

    windows: WindowArray
    is_warm_up: BoolArray
    is_excluded: BoolArray


def compute_row_windows(rows: RowArray, positions: LogPositions, log_format: Format) -> RowWindows:
    """Compute the total times since the previous row, for each of `rows`. The column `end_step` is not set."""
    statistic = log_format.statistic
    is_warm_up = detect_warm_up(rows, positions, log_format)
    meter_counts = count_meter_steps(positions, statistic, rows["data_s"], is_warm_up)
    if statistic.is_cumulative:
        step_counts = np.where(positions.is_run_start, meter_counts, positions.step_deltas)
        # The first running mean includes steps that precede the log.
        is_excluded = is_warm_up | positions.is_run_start
    else:
        # If lines were removed from the log, the next line must not inherit their weight.
        step_counts = np.minimum(positions.step_deltas, _MAX_INTERVALS_PER_WINDOW * math.ceil(positions.log_interval))
        is_excluded = is_warm_up.copy()

    windows = np.zeros(len(rows), _WINDOW_DTYPE)
    windows["epoch"] = rows["epoch"]
    windows["step_count"] = step_counts
    weights = positions.compute_configured_interval() if log_format.divides_by_interval else step_counts
    for column in TIME_COLUMNS:
        column_statistic = statistic
        column_counts = meter_counts
        if column == "step_s" and log_format.step_statistic:
            column_statistic = log_format.step_statistic
            column_counts = count_meter_steps(positions, column_statistic, rows[column], is_warm_up)
        is_reset = positions.get_reset_mask(column_statistic)
        windows[column] = compute_interval_means(rows[column], column_counts, is_reset, column_statistic) * weights
    return RowWindows(windows, is_warm_up, is_excluded)


def subtract_epoch_sleep(windows: WindowArray, is_epoch_start: BoolArray, sleep_s: float) -> float:
    """Subtract `sleep_s` in place from the epoch-start `windows` that include it. Return the total in seconds."""
    includes_sleep = is_epoch_start & (windows["data_s"] >= _MIN_SLEEP_SHARE * sleep_s)
    max_subtracted_s = np.minimum(windows["data_s"], sleep_s)
    subtracted_s = np.where(includes_sleep, max_subtracted_s, 0)
    for column in TIME_COLUMNS:
        windows[column] = (windows[column] - subtracted_s).clip(min=0)
    return float(subtracted_s.sum())


def set_epoch_start_costs(windows: WindowArray, is_epoch_start: BoolArray, is_steady: BoolArray) -> None:
    """Record in place how much the data time of each epoch-start window exceeds that of the steady `windows`."""
    if not is_epoch_start.any() or not is_steady.any():
        return
    baseline_data_s = windows["data_s"][is_steady].sum() / windows["step_count"][is_steady].sum()
    excess_s = windows["data_s"] - baseline_data_s * windows["step_count"]
    windows["epoch_start_count"] = is_epoch_start
    windows["epoch_start_s"] = np.where(is_epoch_start, excess_s, 0)


def merge_cumulative_windows(row_windows: RowWindows, positions: LogPositions, meter_counts: FloatArray) -> WindowArray:
    """Merge the included windows into groups that grow with `meter_counts`, as a running mean's rounding error does."""
    is_included = ~row_windows.is_excluded
    is_group_start = get_change_mask(np.floor(np.log(meter_counts) * _WINDOWS_PER_E_FOLD))
    is_group_start |= positions.is_run_start | positions.is_epoch_start
    is_group_start |= np.roll(row_windows.is_excluded, 1)
    return _merge_windows(row_windows.windows[is_included], is_group_start[is_included])


def downsample_windows(windows: WindowArray) -> WindowArray:
    """Merge adjacent `windows` so that at most `MAX_WINDOW_COUNT` remain."""
    stride = math.ceil(len(windows) / MAX_WINDOW_COUNT)
    if stride <= 1:
        return windows
    return _merge_windows(windows, np.arange(len(windows)) % stride == 0)


def convert_to_log_window(window: np.void) -> LogWindow:
    """Convert the totals in `window` to means per step."""
    end_step, epoch, step_count, step_s, data_s, min_data_s, epoch_start_count, epoch_start_s = window.item()
    return LogWindow(
        end_step=end_step,
        step_count=step_count,
        step_s=step_s / step_count,
        data_s=data_s / step_count,
        min_data_s=min_data_s / step_count if math.isfinite(min_data_s) else None,
        epoch=int(epoch) if math.isfinite(epoch) else None,
        epoch_start_count=int(epoch_start_count),
        epoch_start_s=epoch_start_s,
    )


def _merge_windows(windows: WindowArray, is_group_start: BoolArray) -> WindowArray:
    """Sum each group of `windows`. A group takes `end_step` and `epoch` from its last window."""
    if not len(windows):
        return windows
    group_starts = np.flatnonzero(is_group_start)
    last_indices = np.append(group_starts[1:], len(windows)) - 1
    merged_windows: WindowArray = windows[last_indices]
    for column in _ADDITIVE_COLUMNS:
        merged_windows[column] = np.add.reduceat(windows[column], group_starts)
    return merged_windows
