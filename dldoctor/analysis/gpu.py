"""Remove the overhead of dldoctor's GPU profiler from step timings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dldoctor.analysis.gpu_activity import Intervals
from dldoctor.analysis.steps import Steps
from dldoctor.analysis.thresholds import count_warm_up_steps
from dldoctor.records.events import GpuTraced
from dldoctor.records.run import ProcessRecords, Rows


def get_profiler_windows(process: ProcessRecords) -> Intervals:
    """Return the intervals during which the GPU profiler was active in `process`."""
    events = process.get_events(GpuTraced)
    return Intervals(np.array([event.timestamp for event in events]), np.array([event.end_time for event in events]))


def replace_profiled_steps(processes: Sequence[ProcessRecords], steps_by_rank: list[Steps]) -> list[Steps]:
    """Return `steps_by_rank` with the timings that the profiler affected replaced by those of unaffected steps.

    `steps_by_rank` must be aligned across ranks and in the order of `processes`.
    """
    is_affected = np.zeros(len(steps_by_rank[0]), bool)
    for process, steps in zip(processes, steps_by_rank, strict=True):
        is_affected |= _get_affected_step_mask(process, steps)
    if not is_affected.any():
        return steps_by_rank

    epochs = steps_by_rank[0].epoch
    starts_epoch = np.diff(epochs, prepend=epochs[0]) > 0
    replacements = np.flatnonzero(~is_affected & ~starts_epoch)
    if not len(replacements):
        return [replace(steps, compute=np.minimum(steps.compute, np.median(steps.compute))) for steps in steps_by_rank]

    step_indices = np.arange(len(is_affected))
    compute_indices = step_indices.copy()
    compute_indices[is_affected] = np.resize(replacements, is_affected.sum())
    wait_indices = np.where(starts_epoch, step_indices, compute_indices)
    return [
        replace(
            steps,
            compute=steps.compute[compute_indices],
            wait=steps.wait[wait_indices],
            host_wait=steps.host_wait[wait_indices],
        )
        for steps in steps_by_rank
    ]


def _get_affected_step_mask(process: ProcessRecords, steps: Steps) -> Rows:
    """Return a mask of the `steps` that overlap a profiler window, and of those that follow one.

    Workers fill their prefetch queues while the profiler pauses the loop, so the next steps wait too little.
    """
    windows = get_profiler_windows(process)
    if not len(windows):
        return np.zeros(len(steps), bool)
    compute_intervals = Intervals(steps.delivery_time, steps.delivery_time + steps.compute)
    is_profiled = windows.compute_overlap(compute_intervals) > 0
    prefetched_steps = max(
        count_warm_up_steps(loader.info.num_workers, loader.info.prefetch_factor) for loader in process.loaders
    )
    return np.convolve(is_profiled, np.ones(prefetched_steps + 1, bool))[: len(steps)]
