"""Compute the duration, cost and global batch size of a full training run."""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct

from dldoctor.analysis.loops import Loop
from dldoctor.analysis.run import RunAnalysis
from dldoctor.records import tables
from dldoctor.records.tables import CallKind
from dldoctor.results import Diagnosis, FindingId, GainKind, Gpu

_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The settings that determine a job's global batch size and epoch length."""

    rank_count: int
    batch_size: int
    """Samples per step on each rank."""
    accumulation_steps: int
    epoch_steps: int | None

    @property
    def global_batch_size(self) -> int:
        return self.rank_count * self.batch_size * self.accumulation_steps

    def rescale(self, rank_count: int | None, batch_size: int | None, is_sharded: bool) -> TrainingConfig:
        """Return a copy with `rank_count` and `batch_size`, where given. More ranks shorten only a sharded epoch."""
        config = replace(self, rank_count=rank_count or self.rank_count, batch_size=batch_size or self.batch_size)
        if not self.epoch_steps:
            return config
        step_size_ratio = config.batch_size / self.batch_size
        if is_sharded:
            step_size_ratio *= config.rank_count / self.rank_count
        return replace(config, epoch_steps=math.ceil(self.epoch_steps / step_size_ratio))


class Plan(Struct, frozen=True, kw_only=True):
    """The duration and cost of a full run. Its fields are the JSON contract."""

    name: str
    wall_s: float
    data_wait_share: float
    gpu_hours: float | None
    gpu_hours_waiting: float | None
    cost: float | None
    cost_of_waiting: float | None


@dataclass(frozen=True, kw_only=True)
class FixEstimate:
    """The predicted effect of applying the fixes of `finding_ids`."""

    finding_ids: list[FindingId]
    step_speedup: float
    epoch_step_reduction: float
    """The factor by which sharding reduces the steps per epoch."""
    is_upper_bound: bool


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """An upper bound on GPU memory at `batch_size`, assuming that all of it grows with the batch."""

    batch_size: int
    peak_bytes: int | None = None
    fits: bool | None = None


@dataclass(frozen=True, kw_only=True)
class BatchScaling:
    """The change in global batch size between two configurations, and the settings that would avoid it."""

    recorded: TrainingConfig
    requested: TrainingConfig
    batch_size_to_keep: int | None
    """The per-rank batch size that preserves the recorded global batch size, if an integer does."""
    accumulation_to_keep: int | None
    """The accumulation steps that preserve it at the requested batch size, if an integer does."""
    requested_memory: MemoryEstimate
    larger_batch_memory: list[MemoryEstimate]
    """Estimates for the requested batch size and `batch_size_to_keep`, where they exceed the recorded one."""

    @property
    def learning_rate_factor(self) -> float:
        """The factor given by the linear scaling rule."""
        return self.requested.global_batch_size / self.recorded.global_batch_size


def get_recorded_config(analysis: RunAnalysis) -> TrainingConfig:
    """Return the configuration of the run in `analysis`, inferring what its loader did not declare."""
    loop = analysis.source or analysis.job.slowest_rank.loop
    batch_size = loop.loader.info.batch_size
    if not batch_size:
        batch_size = round(float(analysis.batches["samples"].mean())) if len(analysis.batches) else 1
    steps = analysis.job.steps[0]
    update_indices = np.flatnonzero(steps.optimizer_steps)
    # A summary does not record which of its steps updated the model.
    is_exact = np.diff(np.cumsum(steps.is_summary)[update_indices]) == 0
    update_intervals = np.diff(update_indices)[is_exact & ~steps.is_summary[update_indices[:-1]]]
    return TrainingConfig(
        rank_count=analysis.job.world_size,
        batch_size=max(batch_size, 1),
        accumulation_steps=int(np.median(update_intervals)) if len(update_intervals) else 1,
        epoch_steps=_infer_epoch_steps(loop),
    )


def get_duplication_factor(diagnosis: Diagnosis) -> float | None:
    """Return how many ranks read each sample if `diagnosis` found unsharded data, and None otherwise."""
    return next((finding.speedup for finding in diagnosis.findings if finding.id == FindingId.UNSHARDED_DATA), None)


def create_plan(
    name: str, wall_s: float, data_wait_share: float, gpu_count: int | None, gpu_hour_cost: float | None
) -> Plan:
    """Return the plan for a run of `wall_s` seconds. GPU-hours need `gpu_count`; a cost also needs `gpu_hour_cost`."""
    gpu_hours = None if gpu_count is None else gpu_count * wall_s / _SECONDS_PER_HOUR
    cost = None if gpu_hours is None or gpu_hour_cost is None else gpu_hours * gpu_hour_cost
    return Plan(
        name=name,
        wall_s=wall_s,
        data_wait_share=data_wait_share,
        gpu_hours=gpu_hours,
        gpu_hours_waiting=None if gpu_hours is None else gpu_hours * data_wait_share,
        cost=cost,
        cost_of_waiting=None if cost is None else cost * data_wait_share,
    )


def estimate_fixes(diagnosis: Diagnosis, by_epochs: bool) -> FixEstimate | None:
    """Return the effect of sharding the data and of the top other fix, or None if `diagnosis` has neither.

    Further fixes overlap the top one, so their gains are not added. Sharding shortens only a run whose length is
    given in epochs (`by_epochs`).
    """
    duplication_factor = get_duplication_factor(diagnosis) if by_epochs else None
    finding_ids = [FindingId.UNSHARDED_DATA] if duplication_factor else []
    step_speedup = 1.0
    is_upper_bound = False
    for finding in diagnosis.findings:
        if finding.speedup and finding.gain != GainKind.PER_EPOCH:
            finding_ids.append(finding.id)
            step_speedup = finding.speedup
            is_upper_bound = finding.gain == GainKind.AT_MOST
            break
    if not finding_ids:
        return None
    return FixEstimate(
        finding_ids=finding_ids,
        step_speedup=step_speedup,
        epoch_step_reduction=duplication_factor or 1,
        is_upper_bound=is_upper_bound,
    )


def create_fixed_plan(
    name: str, baseline: Plan, fixes: FixEstimate, gpu_count: int | None, gpu_hour_cost: float | None
) -> Plan:
    """Return the plan that `baseline` becomes after `fixes`."""
    wall_s = baseline.wall_s / fixes.step_speedup / fixes.epoch_step_reduction
    data_wait_share = max(1 - (1 - baseline.data_wait_share) * fixes.step_speedup, 0)
    return create_plan(name, wall_s, data_wait_share, gpu_count, gpu_hour_cost)


def compute_batch_scaling(recorded: TrainingConfig, requested: TrainingConfig, gpu: Gpu | None) -> BatchScaling:
    """Compare the global batch sizes of `recorded` and `requested`, and estimate memory from the recorded `gpu`."""
    target = recorded.global_batch_size
    batch_size_to_keep = _divide_exactly(target, requested.rank_count * requested.accumulation_steps)
    batch_sizes = {requested.batch_size, batch_size_to_keep or 0}
    larger_batch_sizes = sorted(size for size in batch_sizes if size > recorded.batch_size)
    return BatchScaling(
        recorded=recorded,
        requested=requested,
        batch_size_to_keep=batch_size_to_keep,
        accumulation_to_keep=_divide_exactly(target, requested.rank_count * requested.batch_size),
        requested_memory=_estimate_memory(gpu, recorded.batch_size, requested.batch_size),
        larger_batch_memory=[_estimate_memory(gpu, recorded.batch_size, size) for size in larger_batch_sizes],
    )


def _infer_epoch_steps(loop: Loop) -> int | None:
    """Return the loader's declared length, or else the longest epoch of `loop` if an epoch ended."""
    if loop.loader.info.epoch_steps is not None:
        return loop.loader.info.epoch_steps
    was_exhausted = (loop.loader.get_rows(tables.CALLS)["kind"] == CallKind.EXHAUSTED).any()
    if loop.steps.epoch_count > 1 or was_exhausted:
        return int(loop.steps.epoch_lengths.max())
    return None


def _divide_exactly(dividend: int, divisor: int) -> int | None:
    """Return the quotient, or None if there is a remainder."""
    return None if dividend % divisor else dividend // divisor


def _estimate_memory(gpu: Gpu | None, recorded_batch_size: int, batch_size: int) -> MemoryEstimate:
    if not gpu or not gpu.peak_memory_bytes:
        return MemoryEstimate(batch_size=batch_size)
    # The allocator reserves more than the tensors hold, and it is the reservation that must fit.
    recorded_bytes = max(gpu.peak_memory_bytes, gpu.peak_reserved_bytes or 0)
    peak_bytes = round(recorded_bytes * max(batch_size / recorded_batch_size, 1))
    fits = peak_bytes <= gpu.total_memory_bytes if gpu.total_memory_bytes else None
    return MemoryEstimate(batch_size=batch_size, peak_bytes=peak_bytes, fits=fits)
