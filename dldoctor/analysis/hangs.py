"""Find the hangs in a run, and exclude them from the records that steady-state costs are computed from."""

from dataclasses import dataclass, replace

import numpy as np

from dldoctor.analysis.steps import Steps
from dldoctor.records import tables
from dldoctor.records.events import HangDetected, SlowSampleDetected
from dldoctor.records.run import LoaderRecords, ProcessRecords, Records, Rows, Run
from dldoctor.records.tables import CallKind

# A wait that recurs this many times at a similar length is normal for the loader, as with large shards.
_RECURRING_WAIT_THRESHOLD = 3
# A wait is similar to a hang if the hang is less than this many times longer.
_SIMILAR_WAIT_RATIO = 3
# A step hung if its wait is at least this share of the shortest hang. The margin covers rounding.
_HUNG_WAIT_SHARE = 0.99
# With gradient accumulation, peers run up to this many more steps before they block on the rank that hung.
_MAX_PEER_LEAD_STEPS = 64


@dataclass(frozen=True, eq=False)
class Hang:
    """A loader call that the watchdog reported."""

    process: ProcessRecords
    loader: LoaderRecords
    event: HangDetected
    seconds: float
    """The duration of the call or, if it never returned, the time until the process's last record."""
    outcome: int | None
    """The CallKind of the call, or None if it never returned."""

    @property
    def recovered(self) -> bool:
        return self.outcome not in (None, CallKind.FAILED)


def find_hangs(run: Run) -> list[Hang]:
    """Return the hangs of `run`, unrecovered ones first and then by length. An interrupted start-up is included."""
    hangs = []
    for process in run.processes:
        loaders_by_id = {loader.info.loader_id: loader for loader in process.loaders}
        last_event_by_call = {
            (event.loader_id, event.request_time): event for event in process.get_events(HangDetected)
        }
        for event in last_event_by_call.values():
            if event.blocked_processes and event.loader_id in loaders_by_id:
                hangs.append(_resolve_hang(process, loaders_by_id[event.loader_id], event))
    return sorted(filter(_is_reportable_hang, hangs), key=lambda hang: (hang.recovered, -hang.seconds))


def exclude_hung_batches(run: Run) -> Run:
    """Return `run` without the worker rows of batches that hung, which would inflate stage and slow-sample costs."""
    hangs = find_hangs(run)
    if not hangs:
        return run
    processes = []
    for process in run.processes:
        loaders = [_exclude_from_loader(loader, hangs) for loader in process.loaders]
        processes.append(replace(process, loaders=loaders))
    return replace(run, processes=processes)


def get_hung_step_mask(run: Run, steps_by_rank: list[Steps]) -> Rows:
    """Return a mask of the aligned steps in which a rank hung, or waited in a collective for a rank that hung."""
    durations = [hang.seconds for hang in find_hangs(run) if hang.recovered]
    if not durations:
        return np.zeros(len(steps_by_rank[0]), bool)
    min_hang_s = min(durations)
    is_hung = np.any([steps.host_wait >= _HUNG_WAIT_SHARE * min_hang_s for steps in steps_by_rank], axis=0)
    follows_hang = np.convolve(is_hung, np.ones(_MAX_PEER_LEAD_STEPS))[: len(is_hung)] > 0
    is_peer_blocked = np.any([steps.compute > min_hang_s / 2 for steps in steps_by_rank], axis=0)
    return np.asarray((is_hung | (follows_hang & is_peer_blocked)) & (steps_by_rank[0].count == 1))


def _resolve_hang(process: ProcessRecords, loader: LoaderRecords, event: HangDetected) -> Hang:
    """Return the hang that `event` reported, with the duration and outcome of its call."""
    calls = loader.get_rows(tables.CALLS)
    matching_calls = calls[calls["timestamp"] == event.request_time]
    if len(matching_calls):
        call = matching_calls[0]
        return Hang(process, loader, event, seconds=float(call["seconds"]), outcome=int(call["kind"]))
    timestamps = [process_event.timestamp for process_event in process.events]
    timestamps += process.get_rows(tables.USAGE)["timestamp"][-1:].tolist()
    return Hang(process, loader, event, seconds=max(timestamps) - event.request_time, outcome=None)


def _is_reportable_hang(hang: Hang) -> bool:
    """Return False if `hang` recovered and was either a slow start-up or a wait that recurs."""
    if not hang.recovered:
        return True
    if hang.event.first_batch:
        return False
    calls = hang.loader.get_rows(tables.CALLS)
    call_indices = np.arange(len(calls))
    epoch_starts = np.flatnonzero(np.r_[True, calls["kind"][1:] == CallKind.OPENED])
    indices_in_epoch = call_indices - epoch_starts[np.searchsorted(epoch_starts, call_indices, "right") - 1]
    # The wait for each worker's first batch of an epoch is start-up, not a recurring wait.
    steady_state_waits = calls["seconds"][indices_in_epoch > max(hang.loader.info.num_workers or 0, 1)]
    similar_wait_count = int(np.count_nonzero(steady_state_waits > hang.seconds / _SIMILAR_WAIT_RATIO))
    return similar_wait_count < _RECURRING_WAIT_THRESHOLD


def _exclude_from_loader(loader: LoaderRecords, hangs: list[Hang]) -> LoaderRecords:
    loader_hangs = [hang for hang in hangs if hang.loader is loader]
    for hang in loader_hangs:
        workers = {worker_id: _exclude_from_worker(worker, hang) for worker_id, worker in loader.workers.items()}
        loader = replace(loader, workers=workers)
    return loader


def _exclude_from_worker(worker: Records, hang: Hang) -> Records:
    """Return `worker` without the rows and slow-sample events of the batches that span most of `hang`."""
    hang_start_time = hang.event.request_time
    hang_end_time = hang_start_time + hang.seconds
    batches = worker.get_rows(tables.BATCHES)
    start_times = batches["timestamp"]
    end_times = start_times + batches["wall"]
    is_hung = np.minimum(end_times, hang_end_time) - np.maximum(start_times, hang_start_time) > hang.seconds / 2
    # `wall` is rounded to float32, so a batch can appear to overlap the next one.
    end_times = np.minimum(end_times, np.r_[start_times[1:], np.inf])
    hung_intervals = list(zip(start_times[is_hung].tolist(), end_times[is_hung].tolist(), strict=True))
    if not hang.recovered:
        # An unfinished batch has no row, but its stack samples were recorded if the training process built it.
        hung_intervals.append((float(end_times.max(initial=0)), np.inf))

    def get_retained_mask(timestamps: Rows) -> Rows:
        is_retained = np.ones(len(timestamps), bool)
        for start_time, end_time in hung_intervals:
            is_retained &= (timestamps < start_time) | (timestamps >= end_time)
        return is_retained

    events = []
    for event in worker.events:
        if not isinstance(event, SlowSampleDetected) or get_retained_mask(np.array([event.timestamp]))[0]:
            events.append(event)
    retained_rows = {name: rows[get_retained_mask(rows["timestamp"])] for name, rows in worker.tables.items()}
    return Records(events=events, tables=retained_rows)
