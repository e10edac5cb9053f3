"""Fit a Pipeline to a recorded job, so that simulating it unchanged reproduces the measured step time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dldoctor.analysis.breakdown import Breakdown, StackCost, sum_seconds
from dldoctor.analysis.intervals import compute_gap_seconds
from dldoctor.analysis.loops import Loop
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.resources import CpuUsage, has_worker_threads
from dldoctor.analysis.simulation import SIMULATED_STEPS, Pipeline, Residual, downsample_by_quantile
from dldoctor.analysis.steady_state import (
    collect_steady_state_rows,
    compute_outlier_seconds,
    get_discontinuity_times,
    get_steady_state_rows,
)
from dldoctor.analysis.summaries import get_window_mask
from dldoctor.analysis.thresholds import DEFAULT_PREFETCH_FACTOR, get_valid_duration_mask
from dldoctor.analysis.workload import WorkloadSummary
from dldoctor.records import tables
from dldoctor.records.events import BatchFreed
from dldoctor.records.run import LoaderRecords, Rows
from dldoctor.records.tables import CallKind

# Estimates for a job that ran without workers, where these costs could not be measured.
COPY_S_PER_BYTE = 1e-9
_RECEIVE_S_PER_TENSOR = 4e-4
_WORKER_START_S = 0.03
# Each tensor takes a round trip to its worker, so an uncontended receive lasts up to this multiple of its CPU time.
_MAX_RECEIVE_WALL_TO_CPU_RATIO = 3
# compute_trimmed_mean() drops one value in this many.
_VALUES_PER_TRIMMED_VALUE = 50

# A report runs many simulations, and each one sorts the batches.
_MAX_BATCHES = 10 * SIMULATED_STEPS
# Lower CPU use by other programs is measurement noise.
_MIN_EXTERNAL_CORES = 0.15
# Stack samples replace the clocks as the measure of blocked time if CPU time exceeds this share of wall time, or if
# the off-CPU time exceeds this multiple of the sampled blocked time.
_CPU_BOUND_SHARE_THRESHOLD = 0.9
_OFF_CPU_RATIO_THRESHOLD = 1.5

# The loop's run-queue delay is attributed to compute only if compute uses the CPU for more than this share of its
# time and is longer than this share of the wait. The delay then accounts for at most the third share of compute.
_MIN_COMPUTE_CPU_SHARE = 0.1
_MIN_COMPUTE_TO_WAIT_RATIO = 0.1
_MAX_COMPUTE_QUEUED_SHARE = 0.9

# Workers that are busy for more than this share of the time are the bottleneck.
_BUSY_WORKER_THRESHOLD = 0.8
_MAX_BATCH_COST_CORRECTION = 1.25
_BATCH_COST_ITERATIONS = 2
# Stalls are irregular if outliers exceed this share of the batch time, and significant above this share of a step.
_OUTLIER_SHARE_THRESHOLD = 0.02
_STALL_SHARE_THRESHOLD = 0.02
# The fit has converged when the simulated step is within this share of the measured one.
_STEP_TOLERANCE = 0.005
_SERIAL_TIME_ITERATIONS = 3

# Bounds that keep divisors positive.
_MIN_WALL_S = 1e-9
_MIN_BATCH_S = 1e-12
_MIN_RUNNING_SHARE = 0.01
_MAX_QUEUED_SHARE = 0.99


class TimeShares(NamedTuple):
    """CPU time and run-queue delay as shares of wall time. None means not measured."""

    cpu: float | None
    queued: float | None


@dataclass(frozen=True, kw_only=True)
class _BatchCosts:
    """The cost of each batch without CPU contention. The first three fields are as in Pipeline."""

    running: Rows
    blocked: Rows
    worker_threads: float
    slowdown: float
    """The factor by which run-queue delay lengthened the recorded on-CPU time."""


def fit_pipeline(
    job: AlignedRanks, source: Loop, breakdown: Breakdown | None, workload: WorkloadSummary | None, cpu_usage: CpuUsage
) -> Pipeline | None:
    """Return a model of `job` and its DataLoader loop `source`, or None if `source` has no timed batches."""
    batches = collect_steady_state_rows([source], tables.BATCHES)
    batches = batches[np.argsort(batches["timestamp"], kind="stable")]
    if not len(batches) or not batches["wall"].sum():
        return None
    costs = _compute_batch_costs(batches, breakdown, cpu_usage)
    outlier_seconds = compute_outlier_seconds(batches)
    tail = (costs.running + costs.blocked) * outlier_seconds / np.maximum(batches["wall"], _MIN_WALL_S)
    running, blocked, tail = downsample_by_quantile([costs.running, costs.blocked, tail], _MAX_BATCHES)
    (compute,) = downsample_by_quantile([_expand_compute(job)], _MAX_BATCHES)
    epoch_count = max(job.steps[0].epoch_count, 1)
    pipeline = Pipeline(
        running=running,
        blocked=blocked,
        tail_share=tail / (running + blocked).clip(min=_MIN_BATCH_S),
        compute=compute,
        worker_count=_count_active_workers(source.loader),
        cores=cpu_usage.cores / cpu_usage.local_rank_count,
        prefetch_factor=max(source.loader.info.prefetch_factor or DEFAULT_PREFETCH_FACTOR, 1),
        worker_threads=costs.worker_threads,
        external_cores=_compute_competing_cores(job, cpu_usage) * costs.slowdown / cpu_usage.local_rank_count,
        startup_s=_compute_startup_seconds(source.loader),
        epoch_steps=math.ceil((job.step_count + job.warm_up_step_count) / epoch_count),
        epoch_count=epoch_count,
    )
    pipeline = _fit_trainer_cpu(pipeline, job, cpu_usage)
    pipeline = _fit_ipc_costs(pipeline, source.loader, workload)
    pipeline = replace(pipeline, send_s=pipeline.send_s + compute_gap_seconds(source))

    # Attribute the remaining error to the batches, to time inside next(), or else to stalls that were not simulated.
    has_outliers = outlier_seconds.sum() > _OUTLIER_SHARE_THRESHOLD * batches["wall"].sum()
    has_irregular_stalls = job.world_size > 1 or has_outliers
    if pipeline.worker_count and (compute_busy_share(job, source) or 0) > _BUSY_WORKER_THRESHOLD:
        pipeline = _fit_batch_cost_scale(pipeline, job.step_s)
    elif not (has_irregular_stalls and pipeline.wait_s > _STALL_SHARE_THRESHOLD * job.step_s):
        pipeline = _fit_serial_time(pipeline, job.step_s)
    residual = Residual(
        seconds=max(job.step_s - pipeline.step_s, -pipeline.wait_s),
        baseline_wait_s=pipeline.wait_s,
        baseline_stddev_s=pipeline.batch_stddev_s,
    )
    return replace(pipeline, residual=residual)


def set_worker_count(pipeline: Pipeline, worker_count: int) -> Pipeline:
    """Return `pipeline` with `worker_count` workers. They start sequentially, so more of them lengthen start-up."""
    if not pipeline.worker_count:
        startup_s = pipeline.startup_s + _WORKER_START_S * worker_count
    elif worker_count:
        startup_s = pipeline.startup_s * max(worker_count / pipeline.worker_count, 1)
    else:
        startup_s = 0
    return replace(pipeline, worker_count=worker_count, startup_s=startup_s)


def apply_savings(pipeline: Pipeline, breakdown: Breakdown, savings: Iterable[tuple[StackCost, float]]) -> Pipeline:
    """Return `pipeline` after `savings`, which pairs each cost of `breakdown` with the share of it to remove."""
    savings = list(savings)

    def compute_remaining_share(blocked: bool) -> float:
        total_s = sum_seconds(cost for cost in breakdown.costs if cost.blocked == blocked)
        saved_s = sum(cost.seconds * share for cost, share in savings if cost.blocked == blocked)
        return max(1 - saved_s / (total_s or 1), 0)

    running_scale = compute_remaining_share(blocked=False)
    has_blocked_costs = any(cost.blocked for cost in breakdown.costs)
    blocked_scale = compute_remaining_share(blocked=True) if has_blocked_costs else running_scale
    return pipeline.scale_batch_costs(running_scale, blocked_scale)


def compute_busy_share(job: AlignedRanks, source: Loop) -> float | None:
    """Return the share of time that the workers of `source` spent on batches, between an epoch's first and last."""
    rank = next(rank for rank in job.ranks if rank.source is source)
    gaps = [(gap.timestamp, gap.end_time) for gap in job.gaps.get(rank.process.rank, [])]
    break_times = np.union1d(get_discontinuity_times(source.loader), np.ravel(gaps))
    gap_s = compute_gap_seconds(source)
    busy_s = 0.0
    elapsed_s = 0.0
    for worker in source.loader.workers.values():
        batches = get_steady_state_rows(source, worker, tables.BATCHES)
        is_consecutive = np.diff(np.searchsorted(break_times, batches["timestamp"])) == 0
        is_counted = is_consecutive & job.get_hang_free_mask(rank, batches["timestamp"])
        busy_s += float(batches["wall"][:-1][is_counted].sum())
        busy_s += gap_s * int(is_counted.sum())
        elapsed_s += float(np.diff(batches["timestamp"])[is_counted].sum())
    return min(busy_s / elapsed_s, 1) if elapsed_s > 0 else None


def compute_time_shares(batches: Rows) -> TimeShares:
    """Return the shares of CPU time and run-queue delay, over the `batches` for which each was measured."""

    def compute_share(column: str) -> float | None:
        measured = batches[get_valid_duration_mask(batches[column])]
        wall_s = float(measured["wall"].sum(dtype=np.float64))
        return float(measured[column].sum(dtype=np.float64)) / wall_s if wall_s else None

    return TimeShares(cpu=compute_share("cpu"), queued=compute_share("queued"))


def compute_trimmed_mean(rows: Rows, column: str = "seconds") -> float | None:
    """Return the mean of `rows[column]` without the largest 2% of values, or None if no value is valid.

    A worker's first send includes socket setup and imports, so at least one of three or more values is dropped.
    """
    seconds = np.sort(rows[column][get_valid_duration_mask(rows[column])])
    if len(seconds) > 2:
        seconds = seconds[: -max(len(seconds) // _VALUES_PER_TRIMMED_VALUE, 1)]
    return float(seconds.mean()) if len(seconds) else None


def _expand_compute(job: AlignedRanks) -> Rows:
    """Return compute times of `job` with equal weights: one per step, or one per evenly spaced group of steps."""
    if not job.is_summary.any():
        return job.compute.astype(np.float64)
    counts = job.steps[0].count
    edges = np.linspace(0, job.step_count, len(counts) + 1)
    cumulative_s = np.interp(edges, np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(job.compute * counts, dtype=float)])
    return np.asarray(np.diff(cumulative_s) / np.diff(edges))


def _count_active_workers(loader: LoaderRecords) -> int:
    """Return the number of worker processes of `loader` that built a batch."""
    if not loader.info.num_workers:
        return 0
    return sum(1 for worker in loader.workers.values() if len(worker.get_rows(tables.BATCHES)))


def _compute_competing_cores(job: AlignedRanks, cpu_usage: CpuUsage) -> float:
    """Return the number of cores that other programs take from `job`, beyond those that its quota leaves idle."""
    if cpu_usage.allowed_cores < len(job.slowest_rank.process.info.cores):
        return 0  # The external load may be on cores outside the workers' affinity masks.
    cores = (cpu_usage.external_cores or 0) - (cpu_usage.allowed_cores - cpu_usage.cores)
    return cores if cores > _MIN_EXTERNAL_CORES else 0


def _compute_batch_costs(batches: Rows, breakdown: Breakdown | None, cpu_usage: CpuUsage) -> _BatchCosts:
    """Split the wall time of `batches` into running and blocked time, discarding run-queue delay."""
    shares = compute_time_shares(batches)
    cpu_share = 1 if shares.cpu is None else shares.cpu
    queued_share = min(shares.queued or 0, _MAX_QUEUED_SHARE)
    wall = batches["wall"].astype(np.float64)
    has_cpu = get_valid_duration_mask(batches["cpu"])
    cpu = wall * cpu_share
    cpu[has_cpu] = batches["cpu"][has_cpu]
    has_queued = batches["queued"] >= 0
    queued = wall * queued_share
    queued[has_queued] = batches["queued"].clip(max=wall)[has_queued]
    blocked = (wall - queued - cpu).clip(min=0)
    if breakdown:
        # Off-CPU time that stacks do not show as blocked is a wait for helper threads that are in the run queue.
        sampled_blocked_s = wall.sum() * breakdown.compute_share(cost for cost in breakdown.costs if cost.blocked)
        if cpu_share > _CPU_BOUND_SHARE_THRESHOLD or blocked.sum() > _OFF_CPU_RATIO_THRESHOLD * sampled_blocked_s:
            blocked = wall * sampled_blocked_s / wall.sum()
    on_cpu_s = (wall - queued - blocked).clip(min=0).sum()
    worker_threads = float(np.clip(cpu.sum() / (on_cpu_s or 1), 1, max(cpu_usage.cores, 1)))
    running_share = max(min(cpu_share, 1 - queued_share), _MIN_RUNNING_SHARE)
    return _BatchCosts(
        running=cpu / worker_threads,
        blocked=blocked,
        worker_threads=worker_threads,
        slowdown=1 + queued_share / running_share,
    )


def _get_sampled_call_mask(calls: Rows) -> Rows:
    """Return a mask of the `calls` in sample windows, or of all if the windows contain no later epoch start."""
    in_window = get_window_mask(calls["kind"] == CallKind.SUMMARIZED)
    has_restart = np.count_nonzero(in_window & (calls["kind"] == CallKind.OPENED)) > 1
    return in_window if has_restart else np.ones(len(calls), bool)


def _compute_startup_seconds(loader: LoaderRecords) -> float:
    """Return the mean seconds from an epoch's last batch until every worker has started on the next epoch."""
    calls = loader.get_rows(tables.CALLS)
    # An iter() call outside a sample window has no worker rows, and was retained for its length.
    iter_calls = calls[(calls["kind"] == CallKind.OPENED) & _get_sampled_call_mask(calls)]
    if not len(iter_calls):
        return 0
    iter_times = iter_calls["timestamp"]
    startup_seconds = iter_calls["seconds"].astype(np.float64)
    break_times = np.append(get_discontinuity_times(loader), np.inf)
    break_indices = np.searchsorted(break_times, iter_times, "right")
    end_times = break_times.take(break_indices, mode="clip")
    if loader.info.num_workers:
        for worker in loader.workers.values():
            batch_times = np.append(worker.get_rows(tables.BATCHES)["timestamp"], np.inf)
            batch_indices = np.searchsorted(batch_times, iter_times)
            first_batch_times = batch_times.take(batch_indices, mode="clip")
            in_epoch = first_batch_times < end_times
            delays_s = first_batch_times - iter_times
            delays_s = np.where(in_epoch, delays_s, 0)
            startup_seconds = np.maximum(startup_seconds, delays_s)
    if len(startup_seconds) > 1:
        startup_seconds = startup_seconds[1:]  # The first epoch's start-up is part of the warm-up.
    shutdown_seconds = calls["seconds"][calls["kind"] == CallKind.EXHAUSTED]
    shutdown_s = shutdown_seconds.mean() if len(shutdown_seconds) else 0
    return float(startup_seconds.mean() + shutdown_s)


def _fit_trainer_cpu(pipeline: Pipeline, job: AlignedRanks, cpu_usage: CpuUsage) -> Pipeline:
    """Add the training loop's CPU demand to `pipeline`, and remove the loop's run-queue delay from compute."""
    compute_s = float(pipeline.compute.mean())
    if cpu_usage.trainer_cores is None or not compute_s:
        return pipeline
    cpu_s = cpu_usage.trainer_cores * job.step_s
    uncontended_s = compute_s
    if not pipeline.worker_count or has_worker_threads(job.slowest_rank):
        cpu_s = max(cpu_s - float(pipeline.running.mean()) * pipeline.worker_threads, 0)
    elif cpu_s / compute_s > _MIN_COMPUTE_CPU_SHARE and compute_s > _MIN_COMPUTE_TO_WAIT_RATIO * job.wait_s:
        # Otherwise the loop mostly sleeps, and its run-queue delay falls in next() and in collectives.
        queued_s = (cpu_usage.trainer_queued_share or 0) * job.step_s
        uncontended_s -= min(queued_s, _MAX_COMPUTE_QUEUED_SHARE * compute_s)
    uncontended_s = max(uncontended_s, min(cpu_s / pipeline.cores, compute_s))
    return replace(
        pipeline,
        compute=pipeline.compute * (uncontended_s / compute_s),
        compute_on_core=min(cpu_s / uncontended_s, 1),
        compute_threads=max(cpu_s / uncontended_s, 1),
    )


def _fit_ipc_costs(pipeline: Pipeline, loader: LoaderRecords, workload: WorkloadSummary | None) -> Pipeline:
    """Add the costs of the worker-to-main-process transfer. Without workers, estimate them from `workload`."""
    if not pipeline.worker_count:
        batch_bytes = workload.batch_bytes if workload else 0
        tensor_count = workload.tensor_count if workload else 1
        return replace(pipeline, send_s=batch_bytes * COPY_S_PER_BYTE, receive_s=tensor_count * _RECEIVE_S_PER_TENSOR)
    send_s = compute_trimmed_mean(loader.get_worker_rows(tables.SENDS), "cpu") or 0
    receives = loader.get_rows(tables.RECEIVES)
    receive_wall_s = compute_trimmed_mean(receives) or 0
    receive_cpu_s = compute_trimmed_mean(receives, "cpu") or 0
    receive_s = min(receive_wall_s, _MAX_RECEIVE_WALL_TO_CPU_RATIO * receive_cpu_s)
    if pin_s := compute_trimmed_mean(loader.get_rows(tables.PINS)):
        return replace(pipeline, send_s=send_s, pin_thread_s=receive_s + pin_s)
    deallocation_s = float(np.median([event.cpu for event in loader.get_events(BatchFreed)] or 0))
    return replace(pipeline, send_s=send_s, receive_s=receive_s + deallocation_s, gil_wait_s=receive_wall_s - receive_s)


def _fit_batch_cost_scale(pipeline: Pipeline, measured_step_s: float) -> Pipeline:
    """Scale the batch costs of `pipeline`, within limits, so that its step time approaches `measured_step_s`."""
    scale = 1.0
    fitted = pipeline
    for _ in range(_BATCH_COST_ITERATIONS):
        scale *= measured_step_s / (fitted.step_s or measured_step_s)
        scale = float(np.clip(scale, 1 / _MAX_BATCH_COST_CORRECTION, _MAX_BATCH_COST_CORRECTION))
        fitted = replace(pipeline.scale_batch_costs(scale, scale), gil_wait_s=pipeline.gil_wait_s)
    return fitted


def _fit_serial_time(pipeline: Pipeline, measured_step_s: float) -> Pipeline:
    """Increase `pipeline.serial_s` until the step time reaches `measured_step_s`."""
    for _ in range(_SERIAL_TIME_ITERATIONS):
        error_s = measured_step_s - pipeline.step_s
        if error_s > _STEP_TOLERANCE * measured_step_s:
            pipeline = replace(pipeline, serial_s=pipeline.serial_s + error_s)
    return pipeline
