"""Downsample the wait and compute time of every step to several resolutions, preserving the maximum wait."""

import math

import numpy as np
from msgspec import Struct

from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.records.log import LogRecord
from dldoctor.records.run import Rows

_MAX_FINEST_BINS = 16_000
_MAX_COARSEST_BINS = 150
_DOWNSAMPLING_FACTOR = 3
_MAX_EPOCH_MARKERS = 2_000
_MIN_DIVISOR = 1e-9  # A bin of log windows can contain zero steps.


class StepTimeLevel(Struct, kw_only=True):
    """One resolution of the series. Each array has one element per bin; durations are per step."""

    last_step: Rows
    compute_s: Rows
    wait_s: Rows
    max_wait_s: Rows
    """Shows a single stall, which the mean would hide."""


class StepTimeSeries(Struct, kw_only=True):
    """The wait and compute time over a whole run or log."""

    warm_up_steps: float
    """The number of initial steps that the series, like the verdict, excludes."""
    levels: list[StepTimeLevel]
    """Ordered from the finest resolution to the coarsest."""
    epoch_boundaries: Rows
    """The last step before each new epoch."""
    epoch_numbers: Rows
    unit: str = "step"
    is_averaged: bool = False
    """The source reports means over several steps, as most logs do."""


def build_run_step_times(job: AlignedRanks) -> StepTimeSeries | None:
    """Return the series of a recorded run, or None if `job` has fewer than two steps."""
    if len(job.wait) < 2:
        return None
    # Step numbers match the timeline, which also includes hung steps and steps that other ranks did not run.
    all_steps = job.slowest_rank.loop.steps
    aligned_steps = job.steps[job.ranks.index(job.slowest_rank)]
    epoch_starts = _downsample_epoch_starts(aligned_steps.epoch_starts[1:])
    epoch_start_rows = np.searchsorted(all_steps.epoch, aligned_steps.epoch[epoch_starts])
    last_steps = aligned_steps.number + aligned_steps.count
    # Bins have about equal step counts, although the rows of a long run do not.
    positions = (np.cumsum(aligned_steps.count) - aligned_steps.count) / aligned_steps.count.mean()
    max_wait = job.wait
    for steps in job.steps:
        exposed_shares = steps.wait / steps.host_wait.clip(min=_MIN_DIVISOR)
        rank_max_wait = steps.max_wait * exposed_shares
        max_wait = np.maximum(max_wait, rank_max_wait)
    return StepTimeSeries(
        warm_up_steps=int(aligned_steps.number[0]),
        levels=_build_levels(last_steps, aligned_steps.count, job.compute, job.wait, max_wait, positions),
        epoch_boundaries=aligned_steps.number[epoch_starts],
        epoch_numbers=all_steps.epoch_numbers[epoch_start_rows],
    )


def build_log_step_times(record: LogRecord) -> StepTimeSeries | None:
    """Return the series of a training log, or None if `record` has fewer than two windows."""
    if len(record.windows) < 2:
        return None
    rows = [
        (window.end_step, window.step_count, window.step_s, window.data_s, window.epoch, window.epoch_start_count)
        for window in record.windows
    ]
    last_steps, step_counts, step_s, data_s, epochs, epoch_start_counts = np.array(rows, float).T
    wait_s = np.minimum(data_s, step_s)
    starts_epoch = (np.diff(np.nan_to_num(epochs)) != 0) | (epoch_start_counts[1:] > 0)
    epoch_starts = _downsample_epoch_starts(np.flatnonzero(starts_epoch) + 1)
    return StepTimeSeries(
        warm_up_steps=max(float(last_steps[0] - step_counts[0]), 0),
        levels=_build_levels(last_steps, step_counts, step_s - wait_s, wait_s, wait_s, np.arange(len(rows))),
        epoch_boundaries=last_steps[epoch_starts - 1],
        epoch_numbers=epochs[epoch_starts],
        unit="step" if record.has_step_numbers else "line",
        is_averaged=bool((step_counts > 1).any()),
    )


def _downsample_epoch_starts(epoch_starts: Rows) -> Rows:
    stride = len(epoch_starts) // _MAX_EPOCH_MARKERS + 1
    return epoch_starts[::stride]


def _build_levels(
    last_steps: Rows, step_counts: Rows, compute_s: Rows, wait_s: Rows, max_wait_s: Rows, positions: Rows
) -> list[StepTimeLevel]:
    """Bin the per-step means `compute_s` and `wait_s`, weighted by `step_counts`, at each resolution.

    `positions` range from 0 to the number of rows, and each bin covers an equal interval of them.
    """
    total_compute_s = np.multiply(compute_s, step_counts, dtype=float)
    total_wait_s = np.multiply(wait_s, step_counts, dtype=float)
    bin_size = math.ceil(len(step_counts) / _MAX_FINEST_BINS)
    levels = []
    while True:
        bin_starts = np.flatnonzero(np.diff(positions // bin_size, prepend=-1))
        steps_per_bin = np.add.reduceat(step_counts, bin_starts).clip(_MIN_DIVISOR)
        levels.append(
            StepTimeLevel(
                last_step=np.maximum.reduceat(last_steps, bin_starts),
                compute_s=np.add.reduceat(total_compute_s, bin_starts) / steps_per_bin,
                wait_s=np.add.reduceat(total_wait_s, bin_starts) / steps_per_bin,
                max_wait_s=np.maximum.reduceat(max_wait_s, bin_starts),
            )
        )
        if len(bin_starts) <= _MAX_COARSEST_BINS:
            return levels
        bin_size *= _DOWNSAMPLING_FACTOR
