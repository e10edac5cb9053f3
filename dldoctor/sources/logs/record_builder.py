"""Builds a `LogRecord` from parsed rows, in bounded memory.

A long log is processed in slices. Each slice is handled like a log that starts mid-run.
"""

import math

import numpy as np
from msgspec.structs import replace

from dldoctor.records.log import LogRecord
from dldoctor.sources.logs import messages
from dldoctor.sources.logs.averaging import count_meter_steps, has_unnumbered_running_means, infer_statistic
from dldoctor.sources.logs.field_inference import FieldInterpretation, FieldMeaning, infer_field_interpretation
from dldoctor.sources.logs.format_spec import (
    ASSUMED_INTERVAL_MEAN,
    EPOCH_MEAN,
    LAST_STEP,
    MEDIAN,
    SINCE_PREVIOUS_LINE,
    CounterKind,
    Format,
    TimeFields,
)
from dldoctor.sources.logs.positions import LogPositions, detect_unlogged_resumes
from dldoctor.sources.logs.ranks import is_epoch_counter, merge_ranks
from dldoctor.sources.logs.rows import ParsedBlock, RowArray
from dldoctor.sources.logs.timestamps import MIN_TIMESTAMP_SPAN_S, TIMESTAMP_RESOLUTION_S, compute_timestamp_deltas
from dldoctor.sources.logs.windows import (
    WindowArray,
    compute_row_windows,
    convert_to_log_window,
    downsample_windows,
    merge_cumulative_windows,
    set_epoch_start_costs,
    subtract_epoch_sleep,
)

SLICE_ROW_COUNT = 100_000
_MIN_STEPS_TO_DILUTE_WARM_UP = 50
"""A row that averages this many steps is used despite its warm-up, if the log has no other usable row."""


class LogRecordBuilder:
    """Accumulates the rows of one log that match `log_format`."""

    def __init__(self, log_format: Format, log_name: str) -> None:
        self.format = log_format
        self.line_count = 0
        self._pending_rows: list[RowArray] = []
        self._slice_windows: list[WindowArray] = []
        self._end_step: float | None = None
        self._timestamp_total_s = 0.0
        self._timestamp_step_count = 0.0
        self._interpretation: FieldInterpretation | None = None
        if log_format.time_fields is TimeFields.COMPUTE_AND_DATA:
            self._interpretation = FieldInterpretation(FieldMeaning.STEP_EXCLUDES_DATA)
        self._record = LogRecord(
            name=log_name,
            format=log_format.name,
            value_description=log_format.statistic.description,
            has_step_numbers=log_format.step_number is not None,
            covers_all_ranks=log_format.covers_all_ranks,
            has_medians=log_format.statistic == MEDIAN,
            has_single_steps=log_format.statistic == LAST_STEP,
            has_data_time=log_format.time_fields is not TimeFields.STEP_AND_COMPUTE,
            caveat=log_format.caveat,
        )

    def add_block(self, parsed_block: ParsedBlock) -> None:
        """Append `parsed_block`, first processing the pending rows if they fill a slice."""
        rows, validation_line_count = parsed_block
        self.line_count += len(rows) + validation_line_count
        self._record.validation_line_count += validation_line_count
        if not len(rows):
            return
        if sum(map(len, self._pending_rows)) >= SLICE_ROW_COUNT:
            self._process_slice()
        self._pending_rows.append(rows)

    def build_record(self) -> LogRecord:
        """Process the pending rows and return the record."""
        record = self._record
        if self._pending_rows:
            self._process_slice()
        if self._slice_windows and not record.error:
            windows = downsample_windows(np.concatenate(self._slice_windows))
            record.windows = [convert_to_log_window(window) for window in windows]
        if self._timestamp_total_s >= MIN_TIMESTAMP_SPAN_S:
            record.timestamp_step_s = self._timestamp_total_s / self._timestamp_step_count
        return record

    @property
    def _is_first_slice(self) -> bool:
        return not self._slice_windows

    def _process_slice(self) -> None:
        """Convert the pending rows to windows, and update the record's counters."""
        rows = np.concatenate(self._pending_rows)
        self._pending_rows = []
        rows["step_s"] *= self.format.step_scale
        self._fill_missing_step_numbers(rows)
        rows, rank_count = merge_ranks(rows, self.format)
        positions = LogPositions(rows, self.format)
        is_resume = detect_unlogged_resumes(rows, positions)
        if is_resume.any():
            rows["is_restart"] |= is_resume
            positions = LogPositions(rows, self.format)

        if self._is_first_slice:
            self._infer_statistic(rows, positions)
            self._infer_fields(rows, positions)
        if self._interpretation:
            self._interpretation.normalize_rows(rows)
        elif self.format.time_fields is TimeFields.STEP_AND_COMPUTE:
            rows["data_s"] = (rows["step_s"] - rows["data_s"]).clip(min=0)
            rows["min_data_s"] = math.nan

        record = self._record
        if positions.has_only_first_steps(self.format.statistic):
            record.error = messages.ONLY_FIRST_STEPS
        record.ranks_printed = max(record.ranks_printed, rank_count)
        record.steps_per_epoch = positions.steps_per_epoch
        record.restart_count += int(positions.is_run_start[1:].sum())
        windows = downsample_windows(self._compute_windows(rows, positions))
        self._slice_windows.append(windows)
        if self.format.timestamp:
            self._accumulate_timestamps(rows, positions, windows)

    def _fill_missing_step_numbers(self, rows: RowArray) -> None:
        """Number `rows` consecutively, in place, if the log has no step numbers."""
        may_count_epochs = self.format.counter_kind is CounterKind.STEPS_OR_EPOCHS
        if self._is_first_slice and may_count_epochs and is_epoch_counter(rows):
            self._record.has_step_numbers = False
        if self._record.has_step_numbers:
            return
        if self.format.step_number:
            rows["epoch"] = rows["step"]
            rows["total"] = math.nan
        if self._is_first_slice and self.format.statistic == EPOCH_MEAN:
            self.format = replace(self.format, statistic=ASSUMED_INTERVAL_MEAN)
        rows["step"] = np.arange(len(rows)) + (self._end_step or 0) + 1

    def _infer_statistic(self, rows: RowArray, positions: LogPositions) -> None:
        """Replace the format's statistic with the one that `rows` indicate."""
        record = self._record
        statistic = infer_statistic(rows, positions, self.format)
        self.format = replace(self.format, statistic=statistic)
        record.value_description = statistic.description
        if record.has_step_numbers:
            record.has_single_steps &= positions.log_interval > 1
        elif statistic == ASSUMED_INTERVAL_MEAN and has_unnumbered_running_means(rows, positions):
            record.error = messages.UNNUMBERED_RUNNING_MEANS

    def _infer_fields(self, rows: RowArray, positions: LogPositions) -> None:
        """Infer from `rows` what the time fields contain, if the format does not specify it, and report the result."""
        if self.format.time_fields is TimeFields.UNKNOWN:
            windows, _, is_excluded = compute_row_windows(rows, positions, self.format)
            is_steady = ~is_excluded & ~positions.is_epoch_start & positions.is_consecutive
            elapsed_s = compute_timestamp_deltas(rows)[is_steady]
            self._interpretation = infer_field_interpretation(
                rows, windows[is_steady], elapsed_s, positions.log_interval, self.format
            )
        if self._interpretation is None or self._record.error:
            return
        message = messages.describe_interpretation(self._interpretation)
        if self._interpretation.error:
            self._record.error = message
        else:
            self._record.notes.append(message)

    def _compute_windows(self, rows: RowArray, positions: LogPositions) -> WindowArray:
        """Return the windows of `rows` without warm-up, numbered to follow the previous slice."""
        row_windows = compute_row_windows(rows, positions, self.format)
        windows, is_warm_up, is_excluded = row_windows
        elapsed_steps = np.cumsum(positions.step_deltas)
        if self._end_step is None:
            self._end_step = float(positions.completed_steps[0] - elapsed_steps[0])
        windows["end_step"] = elapsed_steps + self._end_step
        self._end_step = float(windows["end_step"][-1])

        if self._is_first_slice and is_excluded.all() and positions.completed_steps[-1] >= _MIN_STEPS_TO_DILUTE_WARM_UP:
            is_excluded[-1] = False
            is_warm_up[-1] = False
            self._record.notes.append(messages.WARM_UP_MAY_BE_INCLUDED)
        self._record.warm_up_line_count += int(is_warm_up.sum())

        statistic = self.format.statistic
        includes_first_step = positions.is_epoch_start & ~is_excluded
        if statistic.window_steps != SINCE_PREVIOUS_LINE:
            includes_first_step &= positions.step_deltas <= statistic.window_steps
        if self.format.epoch_sleep_s:
            self._record.sleep_s += subtract_epoch_sleep(windows, includes_first_step, self.format.epoch_sleep_s)
        set_epoch_start_costs(windows, includes_first_step, is_steady=~positions.is_epoch_start & ~is_excluded)

        if statistic.is_cumulative or self.format.step_statistic:
            cumulative_statistic = self.format.step_statistic or statistic
            meter_counts = count_meter_steps(positions, cumulative_statistic, rows["data_s"], is_warm_up)
            return merge_cumulative_windows(row_windows, positions, meter_counts)
        return windows[~is_excluded]

    def _accumulate_timestamps(self, rows: RowArray, positions: LogPositions, windows: WindowArray) -> None:
        """Add one slice to the totals from which `LogRecord.timestamp_step_s` is computed."""
        elapsed_s = compute_timestamp_deltas(rows)
        is_valid = positions.is_consecutive & np.isfinite(elapsed_s)
        if self._record.has_single_steps:
            self._timestamp_total_s += float(elapsed_s[is_valid].sum())
            self._timestamp_step_count += float(positions.step_deltas[is_valid].sum())
        elif is_valid.any():
            # The median ignores the intervals that contain a validation pass.
            unlogged_s = (elapsed_s - TIMESTAMP_RESOLUTION_S) / positions.step_deltas - rows["step_s"]
            median_unlogged_s = max(float(np.median(unlogged_s[is_valid])), 0)
            step_count = float(windows["step_count"].sum())
            self._timestamp_total_s += float(windows["step_s"].sum()) + median_unlogged_s * step_count
            self._timestamp_step_count += step_count
