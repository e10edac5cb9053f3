"""Locates each row within its run and its epoch, and detects warm-up and unlogged restarts."""

import math

import numpy as np

from dldoctor.sources.logs.format_spec import INTERVAL_MEAN, LAST_STEP, CounterKind, Format, Statistic
from dldoctor.sources.logs.rows import BoolArray, FloatArray, RowArray, get_change_mask

_OPENCLIP_LOG_INTERVAL = 100
_BATCH_SIZE_ROW_COUNT = 3
_MAX_INTERVALS_TO_FIRST_LINE = 1.5
"""A run whose first line is at a later step was resumed, or the start of its log is missing."""

_MIN_EPOCH_START_COUNT = 2
_MIN_RESUME_WARM_UP_S = 3
_RESUME_OUTLIER_RATIO = 3
_NORMAL_INCREASE_QUANTILE = 0.95

_SHORT_LOG_ROW_COUNT = 10
_FIRST_ROW_OUTLIER_RATIO = 1.2
_SHORT_LOG_FIRST_ROW_OUTLIER_RATIO = 2


class LogPositions:
    """The position of each row in its run and its epoch. A run ends at a restart. Arrays have one item per row.

    Attributes:
        completed_steps: Steps completed in the epoch, or in the run if step numbers continue across epochs.
        step_deltas: Steps since the previous row, at least 1.
        is_run_start: The row is the first of the log or the first after a restart.
        is_fresh_start: The row starts a run at the first logging interval.
        is_epoch_start: The row is the first of an epoch, and not of a run.
        is_consecutive: The row's step number continues from the previous row.
        continues_counter: The row starts the next epoch without resetting the step number.
        log_interval: The typical number of steps between rows.
        steps_per_epoch: The epoch length, if the log states it.
    """

    def __init__(self, rows: RowArray, log_format: Format) -> None:
        self.completed_steps, epoch_lengths = _convert_to_step_counts(rows, log_format.counter_kind)
        self.is_run_start: BoolArray = np.append(True, rows["is_restart"][1:])
        self.is_epoch_start: BoolArray = get_change_mask(np.nan_to_num(rows["epoch"])) & ~self.is_run_start

        deltas = np.diff(self.completed_steps, prepend=0)
        self.continues_counter: BoolArray = (np.diff(rows["epoch"], prepend=math.nan) == 1) & (deltas > 0)
        counter_resets_each_epoch = (deltas[self.is_epoch_start] <= 0).sum() >= self.is_epoch_start.sum() / 2
        is_wrap = self.is_epoch_start & counter_resets_each_epoch
        self.is_consecutive: BoolArray = ~self.is_run_start & ~is_wrap

        log_interval = _estimate_log_interval(deltas[self.is_consecutive], log_format.counter_kind)
        self.log_interval = log_interval or max(float(self.completed_steps[0]), 1)
        is_first_interval = self.completed_steps <= _MAX_INTERVALS_TO_FIRST_LINE * self.log_interval
        self.is_fresh_start: BoolArray = self.is_run_start & is_first_interval

        if log_format.counter_kind is CounterKind.APPROXIMATE_STEPS:
            deltas[:] = self.log_interval
        wrap_deltas = self.completed_steps
        if not log_format.statistic.resets_each_epoch:
            # The statistic also covers the steps after the previous epoch's last line.
            trailing_steps = np.nan_to_num(np.roll(epoch_lengths - self.completed_steps, 1))
            wrap_deltas = wrap_deltas + np.maximum(trailing_steps, 0)
        deltas = np.where(is_wrap, wrap_deltas, deltas)
        deltas = np.where(self.is_run_start, np.minimum(self.completed_steps, self.log_interval), deltas)
        self.step_deltas: FloatArray = np.maximum(deltas, 1)

        has_epoch_length = counter_resets_each_epoch and np.isfinite(rows["epoch"][-1] + epoch_lengths[-1])
        self.steps_per_epoch = int(epoch_lengths[-1]) if has_epoch_length else None

    def get_reset_mask(self, statistic: Statistic) -> BoolArray:
        """Return which rows are the first after the logger resets `statistic`."""
        return self.is_run_start | (self.is_epoch_start & statistic.resets_each_epoch)

    def has_only_first_steps(self, statistic: Statistic) -> bool:
        """Return whether `statistic` covers only first steps, as when an epoch is shorter than the logging interval."""
        covers_previous_epoch = statistic == INTERVAL_MEAN or not statistic.resets_each_epoch
        if covers_previous_epoch or self.steps_per_epoch == 1:
            return False
        return bool(self.is_epoch_start.any() and (self.completed_steps == 1).all())

    def compute_configured_interval(self) -> float:
        """Return the logging interval of a logger that also prints a line at the end of each epoch."""
        is_last_in_epoch = (self.is_epoch_start | self.is_run_start)[1:]
        periodic_steps = self.completed_steps[:-1][~is_last_in_epoch]
        common_divisor = float(np.gcd.reduce(periodic_steps.astype(int))) if len(periodic_steps) > 1 else 0
        return max(common_divisor, self.log_interval)


def detect_unlogged_resumes(rows: RowArray, positions: LogPositions) -> BoolArray:
    """Return which `rows` start an epoch far more slowly than other epoch starts and normal variation explain."""
    step_s = rows["step_s"]
    is_start = positions.is_epoch_start
    if is_start.sum() < _MIN_EPOCH_START_COUNT:
        return np.zeros(len(rows), bool)
    excess_s = step_s - np.median(step_s[~is_start])
    median_start_excess_s = np.quantile(excess_s[is_start], 0.5, method="lower")
    increases_s = np.diff(step_s, prepend=step_s[0])
    normal_increase_s = np.quantile(increases_s[~is_start], _NORMAL_INCREASE_QUANTILE)
    return np.asarray(
        is_start
        & (excess_s > _RESUME_OUTLIER_RATIO * median_start_excess_s)
        & (excess_s * positions.step_deltas > _MIN_RESUME_WARM_UP_S)
        & (increases_s > _RESUME_OUTLIER_RATIO * normal_increase_s)
        & (increases_s > step_s / 2)
    )


def detect_warm_up(rows: RowArray, positions: LogPositions, log_format: Format) -> BoolArray:
    """Return which `rows` include the first step of a run."""
    if log_format.statistic == LAST_STEP:
        return np.asarray(positions.is_run_start & (positions.completed_steps == 1))
    is_warm_up: BoolArray = positions.is_fresh_start | rows["is_restart"]
    is_warm_up |= positions.completed_steps <= log_format.warm_up_steps
    if len(rows) > 1:
        # A log that starts mid-run may be from a resumed run, whose first row is an outlier.
        ratio = _FIRST_ROW_OUTLIER_RATIO if len(rows) > _SHORT_LOG_ROW_COUNT else _SHORT_LOG_FIRST_ROW_OUTLIER_RATIO
        is_warm_up[0] |= rows["step_s"][0] > ratio * rows["step_s"][1:].max()
    return is_warm_up


def _convert_to_step_counts(rows: RowArray, counter_kind: CounterKind) -> tuple[FloatArray, FloatArray]:
    """Return the completed steps and the epoch length of each of `rows`, both in steps."""
    steps = rows["step"]
    epoch_lengths = rows["total"]
    has_step_zero = steps.min() == 0
    if counter_kind is CounterKind.SAMPLES:
        batch_size = max(np.gcd.reduce(steps[:_BATCH_SIZE_ROW_COUNT].astype(int)), 1)
        if has_step_zero:
            # Zero-based releases do not log the batch size, but their logging interval is fixed.
            batch_size = batch_size / _OPENCLIP_LOG_INTERVAL
        steps = steps / batch_size
        epoch_lengths = epoch_lengths / batch_size
    offset = 1 if has_step_zero or counter_kind is CounterKind.ZERO_BASED_STEPS else 0
    return steps + offset, epoch_lengths


def _estimate_log_interval(step_deltas: FloatArray, counter_kind: CounterKind) -> float:
    """Return the typical value of `step_deltas`, or 0 if it is empty."""
    if not len(step_deltas):
        return 0
    if counter_kind is CounterKind.APPROXIMATE_STEPS:
        return float(np.mean(step_deltas))
    return float(np.median(step_deltas))
