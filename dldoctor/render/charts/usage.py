"""Build the CPU and memory time series, summed over the job's processes on the slowest rank's host."""

import numpy as np
from msgspec import Struct

from dldoctor.analysis.resources import get_local_ranks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.records import tables
from dldoctor.records.run import Rows
from dldoctor.render.charts.timeline import compute_time_origin

_MAX_INTERVALS = 400
_MIN_INTERVAL_EDGES = 3
_MIN_INTERVAL_S = 0.4
"""CPU time has a resolution of 10 ms, so a rate over a shorter interval is mostly quantization noise."""


class UsageSeries(Struct, kw_only=True):
    """Each array has one element per interval. NaN marks an unmeasured value, and None an unmeasured series."""

    end_time: Rows
    """Seconds since the start of training."""
    usable_cores: float
    trainer_cores: Rows | None
    workers_cores: Rows | None
    trainer_memory: Rows | None
    """The maximum in the interval, in bytes."""
    workers_memory: Rows | None
    """The bytes not shared with the training process. This is expensive to measure, so most values are NaN."""


@np.errstate(invalid="ignore", over="ignore")  # A corrupt file can contain any bit pattern.
def build_usage_series(analysis: RunAnalysis) -> UsageSeries | None:
    """Return the usage during training, or None if it covers fewer than two intervals."""
    job = analysis.job
    rank = job.slowest_rank
    start_time = compute_time_origin(job, rank)
    end_time = rank.loop.steps.delivery_time[-1] + rank.loop.steps.compute[-1]
    rows = rank.process.get_rows(tables.USAGE)
    rows = rows[(rows["timestamp"] >= start_time) & (rows["timestamp"] <= end_time)]
    timestamps = rows["timestamp"]
    if len(timestamps) < _MIN_INTERVAL_EDGES:
        return None
    interval_s = max((timestamps[-1] - timestamps[0]) / _MAX_INTERVALS, _MIN_INTERVAL_S)
    _, edge_indices = np.unique((timestamps - timestamps[0]) // interval_s, return_index=True)
    if len(edge_indices) < _MIN_INTERVAL_EDGES:
        return None
    peer_tables = [peer.process.get_rows(tables.USAGE) for peer in get_local_ranks(job) if peer is not rank]

    def sum_over_ranks(column: str) -> Rows:
        total: Rows = rows[column].astype(np.float64)
        for peer_rows in peer_tables:
            total += _interpolate_column(peer_rows, column, timestamps)
        return total

    def compute_cores_used(column: str) -> Rows | None:
        cpu_s = np.diff(sum_over_ranks(column)[edge_indices])
        return _discard_if_unmeasured((cpu_s / np.diff(timestamps[edge_indices])).clip(0))

    def compute_peak_memory(column: str) -> Rows | None:
        return _discard_if_unmeasured(np.fmax.reduceat(sum_over_ranks(column)[1:], edge_indices[:-1]).round())

    has_workers = bool(analysis.source and analysis.source.loader.info.num_workers)
    return UsageSeries(
        end_time=timestamps[edge_indices[1:]] - start_time,
        usable_cores=analysis.cpu_usage.cores,
        trainer_cores=compute_cores_used("trainer_cpu"),
        workers_cores=compute_cores_used("workers_cpu") if has_workers else None,
        trainer_memory=compute_peak_memory("trainer_memory"),
        workers_memory=compute_peak_memory("workers_private_memory") if has_workers else None,
    )


def _interpolate_column(rows: Rows, column: str, timestamps: Rows) -> Rows:
    """Interpolate the finite values of `rows[column]` at `timestamps`. Return all NaN if there are none."""
    finite_rows = rows[np.isfinite(rows[column])]
    if not len(finite_rows):
        return np.full(len(timestamps), np.nan)
    values: Rows = np.interp(timestamps, finite_rows["timestamp"], finite_rows[column])
    return values


def _discard_if_unmeasured(values: Rows) -> Rows | None:
    return values if np.isfinite(values).any() else None
