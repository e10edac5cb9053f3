"""Group torch.profiler traces by rank, and align the ranks' steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dldoctor.analysis.gpu_activity import GpuActivity, Intervals
from dldoctor.errors import InputError
from dldoctor.records.run import Rows
from dldoctor.records.trace import ProfilerTrace

# The last step is incomplete if its compute time is below this share of the median.
_INCOMPLETE_STEP_THRESHOLD = 0.1
# Separates concatenated traces, so that their intervals cannot overlap.
_TRACE_SPACING_S = 1


@dataclass(frozen=True, eq=False)
class TracedRank:
    """The concatenated traces of one process."""

    trace: ProfilerTrace
    """The earliest trace."""
    step_numbers: Rows
    steps: Intervals
    loader_calls: Intervals
    gpu_work: Rows

    @cached_property
    def gpu_activity(self) -> GpuActivity:
        return GpuActivity(self.gpu_work, self.loader_calls, self.steps)

    @cached_property
    def host_wait(self) -> Rows:
        """For each step, the seconds inside a loader call."""
        return self.loader_calls.compute_overlap(self.steps)

    @cached_property
    def wait(self) -> Rows:
        """For each step, the seconds inside a loader call during which the GPU was idle."""
        return self.gpu_activity.compute_idle_waits()

    def select_steps(self, step_numbers: Rows) -> TracedRank:
        """Return a copy with only the steps in `step_numbers`."""
        _, indices, _ = np.intersect1d(self.step_numbers, step_numbers, return_indices=True)
        return replace(self, step_numbers=self.step_numbers[indices], steps=self.steps[indices])


def align_traces(traces: Sequence[ProfilerTrace]) -> list[TracedRank]:
    """Return one entry per rank in `traces`, in rank order, with only the steps that all ranks traced.

    Raise InputError if the traces do not belong to one job and one profiler cycle.
    """
    if len({trace.world_size for trace in traces}) > 1:
        raise InputError("these traces are of jobs with different numbers of ranks; report each job separately")
    ranks = []
    for rank_number in sorted({trace.rank for trace in traces}):
        ranks.append(_concatenate_traces([trace for trace in traces if trace.rank == rank_number]))
    common_numbers = ranks[0].step_numbers
    for rank in ranks:
        common_numbers = np.intersect1d(common_numbers, rank.step_numbers)
    if not len(common_numbers) and any(len(rank.step_numbers) for rank in ranks):
        raise InputError("these ranks' traces have no step in common; pass traces of the same profiler cycle")
    return [rank.select_steps(common_numbers) for rank in ranks]


def _concatenate_traces(traces: list[ProfilerTrace]) -> TracedRank:
    """Concatenate one rank's `traces` in chronological order on a single time axis."""
    traces = sorted(traces, key=lambda trace: trace.origin_s)
    step_numbers = np.empty(0, int)
    steps = Intervals(np.empty(0), np.empty(0))
    loader_calls = Intervals(np.empty(0), np.empty(0))
    gpu_work_parts = []
    offset_s = 0.0
    for trace in traces:
        trace_step_numbers, trace_steps = _extract_steps(trace)
        if np.isin(trace_step_numbers, step_numbers).any():
            raise InputError(
                f"{trace.name} repeats steps of rank {trace.rank} that another trace contains; "
                "report each job's traces separately"
            )
        step_numbers = np.concatenate([step_numbers, trace_step_numbers])
        steps |= _shift_intervals(trace_steps, offset_s)
        loader_calls |= _shift_intervals(Intervals.from_rows(trace.waits), offset_s)
        gpu_work = trace.gpu_work.copy()
        gpu_work["timestamp"] += offset_s
        gpu_work["launch_time"] += offset_s
        gpu_work_parts.append(gpu_work)
        all_intervals = steps | loader_calls | Intervals.from_rows(gpu_work)
        offset_s = all_intervals.ends.max(initial=offset_s) + _TRACE_SPACING_S
    return TracedRank(traces[0], step_numbers, steps, loader_calls, np.concatenate(gpu_work_parts))


def _shift_intervals(intervals: Intervals, offset_s: float) -> Intervals:
    return Intervals(intervals.starts + offset_s, intervals.ends + offset_s)


def _extract_steps(trace: ProfilerTrace) -> tuple[Rows, Intervals]:
    """Return the numbers and intervals of the complete steps of `trace`. Without step marks, use its loader calls."""
    loader_calls = Intervals.from_rows(trace.waits)
    if len(trace.steps):
        step_numbers = trace.steps["number"]
        steps = Intervals.from_rows(trace.steps)
    else:
        request_times = loader_calls.merge_overlaps().starts
        steps = Intervals(request_times[:-1], request_times[1:])
        step_numbers = np.arange(len(steps))
    # Step 0 includes worker start-up and cuDNN's algorithm search.
    if len(step_numbers) and step_numbers[0] == 0:
        step_numbers = step_numbers[1:]
        steps = steps[1:]
    # The last step is incomplete if the loop ended, and stopped the profiler, during it.
    compute_s = steps.seconds - loader_calls.compute_overlap(steps)
    if len(compute_s) > 1 and compute_s[-1] < _INCOMPLETE_STEP_THRESHOLD * np.median(compute_s[:-1]):
        step_numbers = step_numbers[:-1]
        steps = steps[:-1]
    has_duration = steps.seconds > 0
    return step_numbers[has_duration], steps[has_duration]
