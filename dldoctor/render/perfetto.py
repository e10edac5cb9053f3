"""Render a run in the Chrome Trace Event Format, which Perfetto and chrome://tracing open."""

import itertools
import math
from collections.abc import Iterator

import msgspec

from dldoctor._version import __version__
from dldoctor.formatting import format_count
from dldoctor.records.run import Rows
from dldoctor.render.charts.timeline import TimelineChart, TimelineSegment
from dldoctor.render.charts.trace import RunTrace
from dldoctor.render.charts.usage import UsageSeries

type _EventFields = dict[str, object]

# Thread ids are offsets from the rank's process id, and must be unique across ranks.
_IDS_PER_RANK = 10_000
# The columns of PHASES in the order of a step. They are timed intervals: "before model" includes logging, for example.
_PHASE_NAMES = {
    "wait": "wait",
    "prepare": "before model",
    "model": "model",
    "other": "after model",
    "unknown": "unknown",
}


def render_trace(trace: RunTrace) -> str:
    """Return `trace` as a JSON document with one process per rank and one thread per worker."""
    flow_ids = itertools.count(1)
    events: list[_EventFields] = []
    for timeline, phase_rows in zip(trace.timelines, trace.phase_rows, strict=True):
        events += _iter_rank_events(timeline, flow_ids, trace.has_loader)
        events += _iter_phase_events(phase_rows, _get_process_id(timeline))
    if trace.usage:
        events += _iter_counter_events(trace.usage, _get_process_id(trace.timelines[0]))
    metadata = {"generator": f"dldoctor {__version__}", "coverage": describe_coverage(trace) or "The whole run."}
    return msgspec.json.encode({"otherData": metadata, "traceEvents": events}).decode()


def describe_coverage(trace: RunTrace) -> str:
    """Describe which steps and ranks `trace` contains. Return "" if it omits none."""
    timeline = trace.timelines[0]
    sentences = []
    if timeline.included_step_count < timeline.step_count:
        bookmarks = ", ".join(f"{bookmark.step:,} ({bookmark.name.lower()})" for bookmark in timeline.bookmarks)
        total_steps = format_count(timeline.step_count, "step")
        sentences.append(f"It contains {timeline.included_step_count:,} of {total_steps}, around {bookmarks}.")
    if len(trace.timelines) < trace.rank_count:
        sentences.append(f"It contains the {len(trace.timelines)} of {trace.rank_count} ranks with the longest wait.")
    return " ".join(sentences)


def _get_process_id(timeline: TimelineChart) -> int:
    """Return the process id of the rank of `timeline`, which is also the thread id of its training loop."""
    return (timeline.rank + 1) * _IDS_PER_RANK


def _get_worker_thread_id(pid: int, worker_id: int) -> int:
    return pid + 1 + worker_id


def _iter_rank_events(timeline: TimelineChart, flow_ids: Iterator[int], has_loader: bool) -> Iterator[_EventFields]:
    pid = _get_process_id(timeline)
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {timeline.rank}"}}
    thread_names = {pid: "training loop"}
    for worker_id in timeline.worker_ids:
        name = "dataset" if timeline.in_process else f"worker {worker_id}"
        thread_names[_get_worker_thread_id(pid, worker_id)] = name
    for tid, name in thread_names.items():
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
    for segment in timeline.segments:
        yield from _iter_step_events(segment, pid, has_loader)
        yield from _iter_batch_events(segment, pid, flow_ids)


def _iter_step_events(segment: TimelineSegment, pid: int, has_loader: bool) -> Iterator[_EventFields]:
    """Yield a wait slice and a compute slice for each step, and an instant event at the start of each epoch."""
    previous_epoch = None if segment.first_step == 1 else segment.epoch[0]
    rows = zip(
        segment.request_time.tolist(),
        segment.delivery_time.tolist(),
        segment.end_time.tolist(),
        segment.epoch.tolist(),
        strict=True,
    )
    for step, (request_time, delivery_time, end_time, epoch) in enumerate(rows, segment.first_step):
        if epoch != previous_epoch:
            timestamp_us = _to_microseconds(request_time)
            yield {"ph": "i", "s": "p", "name": f"epoch {epoch}", "pid": pid, "tid": pid, "ts": timestamp_us}
        previous_epoch = epoch
        if has_loader:
            yield _create_slice("wait for data", pid, pid, request_time, delivery_time, {"step": step})
        yield _create_slice("compute" if has_loader else "step", pid, pid, delivery_time, end_time, {"step": step})


def _iter_phase_events(rows: Rows, pid: int) -> Iterator[_EventFields]:
    """Yield a counter of the mean phases of each of the PHASES `rows`, and slices for a row that is a single step."""
    if not len(rows):
        return
    tid = pid + _IDS_PER_RANK - 1
    yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": "phases of timed steps"}}
    columns = [column for column in _PHASE_NAMES if rows[column].any()]
    for row in rows:
        start_time = float(row["timestamp"])
        step_count = int(row["step_count"])
        durations = {_PHASE_NAMES[column]: float(row[column]) for column in columns}
        means_ms = {name: seconds / step_count * 1e3 for name, seconds in durations.items()}
        yield {"ph": "C", "name": "ms per step", "pid": pid, "ts": _to_microseconds(start_time), "args": means_ms}
        if step_count > 1 or row["unknown"]:  # The row has totals, and not the order of their parts.
            continue
        for name, seconds in durations.items():
            if seconds:
                yield _create_slice(name, pid, tid, start_time, start_time + seconds, {})
                start_time += seconds


def _iter_batch_events(segment: TimelineSegment, pid: int, flow_ids: Iterator[int]) -> Iterator[_EventFields]:
    """Yield the slices of each batch, and a flow from the batch to the step that consumed it."""
    compute_midpoints = ((segment.delivery_time + segment.end_time) / 2).tolist()
    rows = zip(
        segment.batch_worker_id.tolist(),
        segment.batch_step.tolist(),
        segment.batch_sample_count.tolist(),
        segment.batch_start_time.tolist(),
        segment.batch_end_time.tolist(),
        segment.batch_collate_s.tolist(),
        strict=True,
    )
    for worker_id, step, sample_count, start_time, end_time, collate_s in rows:
        tid = _get_worker_thread_id(pid, worker_id)
        args = {"samples": sample_count, "step": step or "unknown"}
        yield _create_slice("build batch", pid, tid, start_time, end_time, args)

        collate_start_time = end_time - collate_s
        if _to_microseconds(start_time) < _to_microseconds(collate_start_time) < _to_microseconds(end_time):
            yield _create_slice("collate", pid, tid, collate_start_time, end_time, {})

        step_index = step - segment.first_step
        if 0 <= step_index < len(compute_midpoints):
            # The viewer binds each end of a flow to the slice that encloses its timestamp.
            flow: _EventFields = {"name": "batch", "cat": "batch", "id": next(flow_ids), "pid": pid}
            yield flow | {"ph": "s", "tid": tid, "ts": _to_microseconds((start_time + collate_start_time) / 2)}
            yield flow | {"ph": "f", "bp": "e", "tid": pid, "ts": _to_microseconds(compute_midpoints[step_index])}


def _iter_counter_events(usage: UsageSeries, pid: int) -> Iterator[_EventFields]:
    counters = {
        "cores": {"training": usage.trainer_cores, "workers": usage.workers_cores},
        "memory bytes": {"training": usage.trainer_memory, "workers": usage.workers_memory},
    }
    # The viewer draws a value from its timestamp onwards, so each value is placed at the start of its interval.
    first_start_time = 2 * usage.end_time[0] - usage.end_time[1]
    start_times = [first_start_time, *usage.end_time[:-1].tolist()]
    for counter_name, series in counters.items():
        for series_name, values in series.items():
            if values is None:
                continue
            for start_time, value in zip(start_times, values.tolist(), strict=True):
                if math.isfinite(value):
                    start_us = _to_microseconds(start_time)
                    yield {"ph": "C", "name": counter_name, "pid": pid, "ts": start_us, "args": {series_name: value}}


def _create_slice(
    name: str, pid: int, tid: int, start_time: float, end_time: float, args: _EventFields
) -> _EventFields:
    """Return a complete event. `start_time` and `end_time` are in seconds."""
    start_us = _to_microseconds(start_time)
    duration_us = _to_microseconds(end_time) - start_us
    return {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start_us, "dur": duration_us, "args": args}


def _to_microseconds(seconds: float) -> int:
    """Convert `seconds` to an integer, so that adjacent slices cannot overlap through rounding errors.

    The result is clamped to 0, because the viewer drops events with negative timestamps.
    """
    return max(round(seconds * 1e6), 0)
