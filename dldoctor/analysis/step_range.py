"""Restrict a job to a range of its steps, so that every analysis covers only those steps."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dldoctor.analysis.loops import Loop, Rank, find_training_loop
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.steps import Steps
from dldoctor.records import events, tables
from dldoctor.records.row_compaction import TOTALS_TABLES
from dldoctor.records.run import LoaderRecords, ProcessRecords, Records, Rows

# Events that describe one moment. All others describe the whole run.
_POINT_EVENTS = (events.SlowSampleDetected, events.HangDetected, events.WorkerFailed, events.HeapUsage)
_INTERVAL_EVENTS = (events.RecordsDropped, events.GpuTraced)
# A row of these tables sums batches over an unknown interval, so a range has only those of its sample windows.
_TOTALS_TABLE_NAMES = {table.name for table in TOTALS_TABLES.values()}
# A step's start is computed from float32 durations, so it may be slightly later than its first call's timestamp.
_ROUNDING_TOLERANCE_S = 1e-5


class StepRange(NamedTuple):
    """The steps from `first` to `last`, inclusive. The training loop's first step, which is warm-up, is number 1."""

    first: int
    last: int


class _TimeRange(NamedTuple):
    """The half-open interval from `start_time` to `end_time` on one host's clock."""

    start_time: float
    end_time: float

    def get_mask(self, timestamps: Rows) -> Rows:
        return (timestamps >= self.start_time) & (timestamps < self.end_time)

    def contains(self, timestamp: float) -> bool:
        return self.start_time <= timestamp < self.end_time


def get_measured_range(job: AlignedRanks) -> StepRange:
    """Return the first and the last measured step of `job`, which must have one."""
    steps = job.steps[0]
    return StepRange(int(steps.number[0]) + 1, int(steps.number[-1] + steps.count[-1]))


def select_steps(job: AlignedRanks, step_range: StepRange) -> AlignedRanks:
    """Return `job` with only the aligned steps in `step_range`. Its ranks keep all their records."""
    return replace(
        job,
        steps=[_slice_steps(steps, step_range) for steps in job.steps],
        hung_steps=[_slice_steps(steps, step_range) for steps in job.hung_steps],
        warm_up_step_count=max(job.warm_up_step_count - (step_range.first - 1), 0),
    )


def restrict_job(job: AlignedRanks, step_range: StepRange) -> AlignedRanks:
    """Return `job` with only the steps and the records of `step_range`, which must contain a measured step."""
    selected = select_steps(job, step_range)
    measured_range = get_measured_range(job)
    includes_start = step_range.first <= measured_range.first
    includes_end = step_range.last >= measured_range.last
    if includes_start and includes_end:
        return job
    ranks = []
    for rank, steps, hung_steps in zip(job.ranks, selected.steps, selected.hung_steps, strict=True):
        start_time, end_time = _get_time_range(steps, hung_steps)
        time_range = _TimeRange(-math.inf if includes_start else start_time, math.inf if includes_end else end_time)
        ranks.append(_restrict_rank(rank, time_range))
    return replace(selected, ranks=ranks, abnormal_exits=job.abnormal_exits if includes_end else [])


def _slice_steps(steps: Steps, step_range: StepRange) -> Steps:
    """Return the `steps` in `step_range`. A summary that it covers in part keeps its means."""
    start_numbers = np.maximum(steps.number, step_range.first - 1)
    counts = (steps.number + steps.count).clip(max=step_range.last) - start_numbers
    indices = np.flatnonzero(counts > 0)
    selected = steps[indices]
    skipped_counts = start_numbers[indices] - selected.number
    return replace(
        selected,
        number=start_numbers[indices],
        count=counts[indices],
        delivery_time=selected.delivery_time + skipped_counts * selected.duration,
        summarized_epoch_count=selected.summarized_epoch_count * counts[indices] // selected.count,
    )


def _get_time_range(*step_groups: Steps) -> _TimeRange:
    """Return the interval from the first request to the end of the last step in `step_groups`."""
    start_times = []
    end_times = []
    for steps in filter(len, step_groups):
        request_times = steps.delivery_time - steps.host_wait
        start_times.append(float(request_times[0]))
        end_times.append(float(request_times[-1] + steps.duration[-1] * steps.count[-1]))
    return _TimeRange(min(start_times) - _ROUNDING_TOLERANCE_S, max(end_times) - _ROUNDING_TOLERANCE_S)


def _restrict_rank(rank: Rank, time_range: _TimeRange) -> Rank:
    """Return `rank` with the records of `time_range`, and with the same main and source loops."""
    loaders = {loader: _restrict_loader(loader, time_range) for loader in rank.process.loaders}
    process = replace(_restrict_process(rank.process, time_range), loaders=list(loaders.values()))

    def restrict_loop(loop: Loop) -> Loop:
        steps = loop.steps
        last_delivery_times = steps.delivery_time + (steps.count - 1) * steps.duration
        in_range = (last_delivery_times >= time_range.start_time) & (steps.delivery_time < time_range.end_time)
        loader = loaders.get(loop.loader) or _restrict_loader(loop.loader, time_range)  # It may be another process's.
        return replace(loop, loader=loader, steps=steps[in_range])

    main_loop = restrict_loop(rank.loop)
    source = main_loop if rank.source is rank.loop else rank.source and restrict_loop(rank.source)
    # The other loops are those that ran during the range. A range inside one summary has no calls to find them by.
    restricted = find_training_loop(process) or replace(rank, other_loaders=[])
    concurrent_loops = [restrict_loop(loop) for loop in rank.concurrent_loops]
    return replace(
        restricted,
        process=process,
        loop=main_loop,
        source=source,
        concurrent_loops=concurrent_loops,
        validation_loops=[],  # A range need not hold whole epochs, so it gives no gain per epoch.
    )


def _restrict_process(process: ProcessRecords, time_range: _TimeRange) -> ProcessRecords:
    restricted = _restrict_records(process, time_range)
    # A profiler window is used whole or not at all, depending on its GpuTraced event.
    restricted.tables[tables.GPU_WORK.name] = process.get_rows(tables.GPU_WORK)
    return restricted


def _restrict_loader(loader: LoaderRecords, time_range: _TimeRange) -> LoaderRecords:
    workers = {worker_id: _restrict_worker(worker, time_range) for worker_id, worker in loader.workers.items()}
    return replace(_restrict_records(loader, time_range), workers=workers)


def _restrict_worker(worker: Records, time_range: _TimeRange) -> Records:
    """Return the records of the batches that `worker` completed in `time_range`, since steps wait for those."""
    batches = worker.get_rows(tables.BATCHES)
    start_times = batches["timestamp"]
    end_times = start_times + batches["wall"]

    def move_to_batch_start(time: float) -> float:
        return float(start_times[(start_times < time) & (end_times > time + _ROUNDING_TOLERANCE_S)].min(initial=time))

    return _restrict_records(worker, _TimeRange(*map(move_to_batch_start, time_range)))


def _restrict_records[R: Records](records: R, time_range: _TimeRange) -> R:
    rows_by_table = {
        name: rows[time_range.get_mask(rows["timestamp"])]
        for name, rows in records.tables.items()
        if name not in _TOTALS_TABLE_NAMES
    }
    return replace(records, events=_select_events(records, time_range), tables=rows_by_table)


def _select_events(records: Records, time_range: _TimeRange) -> list[events.Event]:
    """Return the events of `records` that apply to `time_range`."""
    statistics = [
        event for event in records.get_events(events.BatchStatistics) if event.timestamp < time_range.end_time
    ]
    selected = []
    for event in records.events:
        if isinstance(event, _POINT_EVENTS):
            applies = time_range.contains(event.timestamp)
        elif isinstance(event, _INTERVAL_EVENTS):
            applies = event.timestamp < time_range.end_time and event.end_time > time_range.start_time
        elif isinstance(event, events.BatchStatistics):  # These are rare, so the latest one applies until the next.
            applies = time_range.contains(event.timestamp) or (bool(statistics) and event is statistics[-1])
        else:
            applies = True
        if applies:
            selected.append(event)
    return selected
