"""Compute the CPU, memory and disk usage of the slowest rank's host during the measured steps."""

from dataclasses import dataclass

import numpy as np

from dldoctor.analysis.loops import Rank
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.thresholds import get_valid_duration_mask
from dldoctor.records import tables
from dldoctor.records.events import WorkerStarted
from dldoctor.records.run import Rows
from dldoctor.results import Resources

_MIN_CORES = 0.01
# Bounds a rate that is computed from corrupt rows.
_MAX_USAGE_RATE = 1e15


@dataclass(frozen=True, kw_only=True)
class CpuUsage:
    """The available cores and the mean number of busy cores on one host. None means not measured."""

    local_rank_count: int
    allowed_cores: int
    """The size of the union of the workers' affinity masks."""
    cores: float
    """`allowed_cores`, limited by the cgroup quota."""
    trainer_cores: float | None
    """Used by the slowest rank's training process."""
    trainer_queued_share: float | None
    """The share of time that this process spent in the run queue."""
    job_cores: float | None
    """Used by all training processes and workers."""
    external_cores: float | None
    """Used by other programs, among the job's cores."""


def compute_cpu_usage(job: AlignedRanks) -> CpuUsage:
    """Return the CPU usage on the host of the slowest rank of `job`."""
    slowest_rank = job.slowest_rank
    local_ranks = get_local_ranks(job)
    core_ids = set()
    for rank in local_ranks:
        core_ids.update(_get_worker_affinity(rank))
    allowed_cores = len(core_ids) or 1
    core_quota = slowest_rank.process.info.core_quota or allowed_cores

    trainer_cores = [compute_usage_rate(rank, job, "trainer_cpu") for rank in local_ranks]
    job_cores = None
    external_cores = None
    if None not in trainer_cores:
        job_cores = sum(filter(None, trainer_cores)) + sum(_compute_worker_cores(rank, job) for rank in local_ranks)
        busy_cores = compute_usage_rate(slowest_rank, job, "busy_cpu")
        if busy_cores is not None:
            external_cores = max(busy_cores - job_cores, 0)
    return CpuUsage(
        local_rank_count=len(local_ranks),
        allowed_cores=allowed_cores,
        cores=max(min(allowed_cores, core_quota), _MIN_CORES),
        trainer_cores=trainer_cores[local_ranks.index(slowest_rank)],
        trainer_queued_share=compute_usage_rate(slowest_rank, job, "trainer_queued"),
        job_cores=job_cores,
        external_cores=external_cores,
    )


def summarize_resources(job: AlignedRanks, cpu_usage: CpuUsage) -> Resources:
    """Return the resource usage of `job`, summed over the ranks on the slowest rank's host."""
    local_ranks = get_local_ranks(job)
    peak_memory = [_get_peak_memory(rank.process.get_rows(tables.USAGE)) for rank in local_ranks]
    read_rates = [compute_usage_rate(rank, job, "disk_read") for rank in local_ranks]
    return Resources(
        usable_cores=cpu_usage.cores,
        host_cores=job.slowest_rank.process.info.host_cores,
        cores_used=cpu_usage.job_cores,
        peak_memory_bytes=None if None in peak_memory else sum(filter(None, peak_memory)),
        disk_read_bytes_per_s=None if None in read_rates else sum(filter(None, read_rates)),
    )


def get_local_ranks(job: AlignedRanks) -> list[Rank]:
    """Return the ranks of `job` on the slowest rank's host."""
    return [rank for rank in job.ranks if rank.process.info.host == job.slowest_rank.process.info.host]


def has_worker_threads(rank: Rank) -> bool:
    """Return whether the workers of `rank` are threads of its training process, whose CPU time includes theirs."""
    events = rank.source.loader.get_worker_events(WorkerStarted) if rank.source else []
    return any(event.pid == rank.process.info.pid for event in events)


def compute_usage_rate(rank: Rank, job: AlignedRanks, column: str) -> float | None:
    """Return the increase per second of the cumulative usage `column` during the measured steps of `rank`."""
    delivery_times = job.get_steps(rank).delivery_time
    if not len(delivery_times):
        return None
    usage = rank.process.get_rows(tables.USAGE)
    during_steps = (usage["timestamp"] >= delivery_times[0]) & (usage["timestamp"] <= delivery_times[-1])
    usage = usage[during_steps & np.isfinite(usage[column])]
    is_hang_free = job.get_hang_free_mask(rank, usage["timestamp"])
    elapsed_s = np.diff(usage["timestamp"])[is_hang_free].sum()
    if elapsed_s <= 0:
        return None
    return float(np.clip(np.diff(usage[column])[is_hang_free].sum() / elapsed_s, 0, _MAX_USAGE_RATE))


def _compute_worker_cores(rank: Rank, job: AlignedRanks) -> float:
    """Return the mean number of cores that the workers of `rank` used.

    A fork server's workers may start and exit between two usage rows, so their batches' CPU time is a lower bound.
    """
    sampled_cores = compute_usage_rate(rank, job, "workers_cpu") or 0
    delivery_times = job.get_steps(rank).delivery_time
    is_hang_free = job.get_hang_free_mask(rank, delivery_times)
    elapsed_s = np.diff(delivery_times)[is_hang_free].sum()
    if not (rank.source and rank.source.loader.info.num_workers and elapsed_s > 0) or has_worker_threads(rank):
        return sampled_cores
    batches = rank.source.loader.get_worker_rows(tables.BATCHES)
    during_steps = np.r_[False, is_hang_free, False][np.searchsorted(delivery_times, batches["timestamp"], "right")]
    during_steps &= batches["timestamp"] + batches["wall"] <= delivery_times[-1]
    cpu_s = batches["cpu"][during_steps & get_valid_duration_mask(batches["cpu"])].sum(dtype=float)
    return max(sampled_cores, float(cpu_s / elapsed_s))


def _get_worker_affinity(rank: Rank) -> set[int]:
    """Return the core ids that the workers of `rank` may use, or the training process's if no worker started."""
    core_ids: set[int] = set()
    if rank.source:
        for event in rank.source.loader.get_worker_events(WorkerStarted):
            core_ids.update(event.cores)
    return core_ids or set(rank.process.info.cores)


def _get_peak_memory(usage: Rows) -> int | None:
    """Return the peak bytes of the training process plus its workers' peak private bytes."""
    if len(usage) < 2:  # The first row precedes any work.
        return None
    trainer_bytes = float(np.nan_to_num(usage["trainer_memory"], posinf=0).max())
    worker_bytes = float(np.nan_to_num(usage["workers_private_memory"], posinf=0).max())
    return int(trainer_bytes + worker_bytes)
