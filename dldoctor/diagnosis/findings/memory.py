"""Detect `memory-growth`: memory use that will reach a limit."""

from typing import NamedTuple

import numpy as np

from dldoctor.analysis.resources import get_local_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnosis.findings import catalog
from dldoctor.formatting import format_bytes, format_duration, format_percent
from dldoctor.records import tables
from dldoctor.records.events import HeapUsage
from dldoctor.records.run import Rows
from dldoctor.results import Finding

_SHARED_MEMORY_FULL_THRESHOLD = 0.8
# Growth is reported only if memory would run out within this time.
_MAX_TIME_TO_LIMIT_S = 24 * 3600
# Without heap statistics, growth in a shorter run may be the allocator warming up.
_ALLOCATOR_WARM_UP_S = 60
# Growth is attributed to the allocator if its free heap grows at more than this share of the rate.
_FREE_HEAP_THRESHOLD = 1 / 3
_MAX_HEAP_EVENTS = 6
# Criteria for steady growth. The run is split into segments of equal duration.
_MIN_READINGS = 6
_MIN_INCREASING_SHARE = 0.6
_MIN_GROWTH_BYTES = 100e6
_SEGMENT_COUNT = 3
_MIN_SEGMENT_GROWTH_RATIO = 0.4


class _MemoryColumn(NamedTuple):
    name: str
    subject: str
    advice: catalog.Advice


_MEMORY_COLUMNS = (
    _MemoryColumn("workers_memory", "The workers' memory", catalog.FIND_WORKER_LEAK),
    _MemoryColumn("workers_private_memory", "The workers' memory", catalog.FIND_WORKER_LEAK),
    _MemoryColumn("shared_memory", "Shared memory", catalog.CLONE_RETAINED_TENSORS),
    _MemoryColumn("trainer_memory", "The training process's memory", catalog.FIND_TRAINER_LEAK),
)


def detect_memory_growth(analysis: RunAnalysis) -> Finding | None:
    """Detect nearly full shared memory, or steady memory growth, on the slowest rank."""
    job = analysis.job
    process = job.slowest_rank.process
    usage = process.get_rows(tables.USAGE)
    shared_limit_bytes = process.info.shared_memory_limit or np.inf
    finding = _detect_full_shared_memory(usage, shared_limit_bytes)
    if finding:
        return finding
    delivery_times = job.steps[job.ranks.index(job.slowest_rank)].delivery_time
    if not len(delivery_times):
        return None
    usage = usage[(usage["timestamp"] >= delivery_times[0]) & (usage["timestamp"] <= delivery_times[-1])]
    for column in _MEMORY_COLUMNS:
        finding = _detect_column_growth(analysis, usage, column, shared_limit_bytes)
        if finding:
            return finding
    return None


def _detect_full_shared_memory(usage: Rows, limit_bytes: float) -> Finding | None:
    used_shares = np.nan_to_num(usage["shared_memory"], posinf=0).astype(float) / limit_bytes
    peak_share = used_shares.max(initial=0)
    if not peak_share > _SHARED_MEMORY_FULL_THRESHOLD:
        return None
    # The loader did not cause the use before the first batch, such as a staged dataset.
    initial_share = used_shares[0]
    if peak_share - initial_share <= (1 - initial_share) / 2:
        return None
    return catalog.ENLARGE_SHARED_MEMORY.create_finding(
        f"Shared memory reached {format_percent(min(peak_share, 1))} of its {format_bytes(limit_bytes)}. "
        "When it is full, workers crash."
    )


def _detect_column_growth(
    analysis: RunAnalysis, usage: Rows, column: _MemoryColumn, shared_limit_bytes: float
) -> Finding | None:
    bytes_per_s = _compute_steady_growth_rate(usage["timestamp"], usage[column.name].astype(np.float64))
    if not bytes_per_s:
        return None
    advice = column.advice
    free_bytes = float(usage["free_memory"][-1])
    if column.name == "shared_memory":
        free_bytes = min(free_bytes, shared_limit_bytes - float(usage[column.name][-1]))
    else:
        duration_s = float(usage["timestamp"][-1] - usage["timestamp"][0])
        free_heap_rate = _compute_free_heap_growth_rate(analysis, in_workers=column.name != "trainer_memory")
        if free_heap_rate is None:
            may_plateau = duration_s < _ALLOCATOR_WARM_UP_S
        else:
            may_plateau = free_heap_rate > _FREE_HEAP_THRESHOLD * bytes_per_s
        bytes_per_s *= len(get_local_ranks(analysis.job))
        # An allocator's free pages eventually plateau, so they count only when they are near the limit.
        if may_plateau and bytes_per_s * duration_s < free_bytes:
            return None
        if may_plateau and free_heap_rate:
            advice = catalog.CONFIGURE_ALLOCATOR
    time_to_limit_s = free_bytes / bytes_per_s
    if not 0 <= time_to_limit_s < _MAX_TIME_TO_LIMIT_S:
        return None
    return advice.create_finding(
        f"{column.subject} grows by {format_bytes(bytes_per_s * 60)} per minute. "
        f"At that rate the remaining {format_bytes(free_bytes)} last {format_duration(time_to_limit_s)}."
    )


def _compute_free_heap_growth_rate(analysis: RunAnalysis, *, in_workers: bool) -> float | None:
    """Return the bytes per second freed but not returned to the OS, in the workers or in the training process.

    Return None if unknown. Only processes that build batches record their heap usage.
    """
    source = analysis.job.slowest_rank.source
    if source is None or bool(source.loader.info.num_workers) != in_workers:
        return None
    rates = []
    for worker in source.loader.workers.values():
        events = worker.get_events(HeapUsage)[-_MAX_HEAP_EVENTS:]
        if events and events[-1].timestamp > events[0].timestamp:
            growth_bytes = events[-1].free_bytes - events[0].free_bytes
            rates.append(growth_bytes / (events[-1].timestamp - events[0].timestamp))
    return sum(rates) if rates else None


def _compute_steady_growth_rate(timestamps: Rows, used_bytes: Rows) -> float | None:
    """Return the bytes per second in the last segment, or None unless all segments grew at a similar rate.

    Caches and allocators grow at first and then plateau.
    """
    is_valid = np.isfinite(used_bytes) & (used_bytes > 0)
    timestamps = timestamps[is_valid]
    used_bytes = used_bytes[is_valid]
    if len(timestamps) < _MIN_READINGS or timestamps[-1] <= timestamps[0]:
        return None
    if np.count_nonzero(np.diff(used_bytes) > 0) < _MIN_INCREASING_SHARE * len(used_bytes):
        return None
    boundaries = np.linspace(timestamps[0], timestamps[-1], _SEGMENT_COUNT + 1)
    segment_growth = np.diff(np.interp(boundaries, timestamps, used_bytes))
    if segment_growth.sum() < _MIN_GROWTH_BYTES:
        return None
    if segment_growth.min() < _MIN_SEGMENT_GROWTH_RATIO * segment_growth.mean():
        return None
    segment_s = (timestamps[-1] - timestamps[0]) / _SEGMENT_COUNT
    return float(segment_growth[-1] / segment_s)
