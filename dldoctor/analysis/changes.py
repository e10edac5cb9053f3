"""Measure what differs between two step ranges of one job."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dldoctor.analysis.breakdown import StackCost, compute_breakdown, group_costs, sum_seconds
from dldoctor.analysis.calibration import compute_time_shares
from dldoctor.analysis.gpu_summary import summarize_gpu_usage
from dldoctor.analysis.phases import StepPhases, find_step_phases, summarize_phases
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.resources import compute_cpu_usage, compute_usage_rate
from dldoctor.analysis.steady_state import collect_steady_state_rows
from dldoctor.records import tables
from dldoctor.results import Phases

# A rank is slowed if its wait rose by this share of the rise in step time, and unaffected below the second share.
_SLOWED_RANK_SHARE = 0.5
_UNAFFECTED_RANK_SHARE = 0.2


class Change(NamedTuple):
    """One quantity in the earlier and the later range."""

    before: float
    after: float

    @property
    def increase(self) -> float:
        return self.after - self.before


class CostChange(NamedTuple):
    """The seconds in a group of stacks, and the group's largest cost in the later range."""

    seconds: Change
    top_cost: StackCost


class MeasuredPhases(NamedTuple):
    summary: Phases
    details: StepPhases | None


@dataclass(frozen=True, kw_only=True)
class BatchProfile:
    """The cost of building batches. Times are in seconds per sample."""

    wall_s: float
    step_cost_s: float
    """The mean batch time divided by the worker count: the shortest step that the loader sustains."""
    queued_s: float | None
    blocked_s: float | None
    costs: list[StackCost]
    """Empty if there are too few stack samples."""
    margin_s: float
    """The sampling error of the sum of any group of `costs`."""


@dataclass(frozen=True, kw_only=True)
class RangeProfile:
    """The measurements of one step range that are compared. None means not measured."""

    step_s: float
    phases: MeasuredPhases
    batches: BatchProfile | None
    trainer_queued_s: float | None
    """The training process's run-queue delay per step."""
    external_cores: float | None
    disk_bytes_per_step: float | None
    used_memory: float | None
    """The median bytes of one training process and its workers."""
    free_memory: float | None


def measure_phases(job: AlignedRanks) -> MeasuredPhases:
    """Return the phases of the mean aligned step of `job`."""
    transfer = summarize_gpu_usage(job).transfer
    exposed_ms = transfer.exposed_ms_per_step if transfer else None
    exposed_transfer_s = None if exposed_ms is None else exposed_ms / 1e3
    details = find_step_phases(job, exposed_transfer_s)
    return MeasuredPhases(summarize_phases(job, details, exposed_transfer_s), details)


def find_slowed_ranks(before: AlignedRanks, after: AlignedRanks) -> list[int]:
    """Return the indices of the ranks whose wait rose from `before` to `after`, if no other rank's did."""
    step_increase_s = after.step_s - before.step_s
    slowed_indices = []
    for index, (before_steps, after_steps) in enumerate(zip(before.steps, after.steps, strict=True)):
        increase_s = after.compute_mean(after_steps.wait) - before.compute_mean(before_steps.wait)
        if increase_s >= _SLOWED_RANK_SHARE * step_increase_s:
            slowed_indices.append(index)
        elif increase_s > _UNAFFECTED_RANK_SHARE * step_increase_s:
            return []
    return slowed_indices if len(slowed_indices) < len(after.ranks) else []


def profile_range(job: AlignedRanks, rank_indices: Sequence[int]) -> RangeProfile:
    """Measure the restricted `job`. Batches are those of `rank_indices`, and resources those of the first of them."""
    rank = job.ranks[rank_indices[0]]
    queued_share = compute_usage_rate(rank, job, "trainer_queued")
    disk_bytes_per_s = compute_usage_rate(rank, job, "disk_read")
    usage = rank.process.get_rows(tables.USAGE)

    def compute_median(column: str) -> float | None:
        values = usage[column][np.isfinite(usage[column])]
        return float(np.median(values)) if len(values) else None

    trainer_memory = compute_median("trainer_memory")
    worker_memory = compute_median("workers_private_memory") or 0
    return RangeProfile(
        step_s=job.step_s,
        phases=measure_phases(job),
        batches=_profile_batches(job, rank_indices),
        trainer_queued_s=None if queued_share is None else queued_share * job.step_s,
        external_cores=compute_cpu_usage(job).external_cores if _is_on_slowest_host(job, rank_indices[0]) else None,
        disk_bytes_per_step=None if disk_bytes_per_s is None else disk_bytes_per_s * job.step_s,
        used_memory=None if trainer_memory is None else trainer_memory + worker_memory,
        free_memory=compute_median("free_memory"),
    )


def _is_on_slowest_host(job: AlignedRanks, rank_index: int) -> bool:
    return job.ranks[rank_index].process.info.host == job.slowest_rank.process.info.host


def _profile_batches(job: AlignedRanks, rank_indices: Sequence[int]) -> BatchProfile | None:
    sources = [source for index in rank_indices if (source := job.ranks[index].source)]
    batches = collect_steady_state_rows(sources, tables.BATCHES)
    sample_count = int(batches["samples"].sum())
    if not sample_count:
        return None
    wall_s = float(batches["wall"].sum(dtype=np.float64)) / sample_count
    cpu_share, queued_share = compute_time_shares(batches)
    blocked_s = None
    if cpu_share is not None and queued_share is not None:
        blocked_s = max(1 - cpu_share - queued_share, 0) * wall_s
    breakdown = compute_breakdown(sources)
    costs = []
    if breakdown:
        scale = wall_s / breakdown.total_s
        costs = [replace(cost, seconds=cost.seconds * scale) for cost in breakdown.costs]
    return BatchProfile(
        wall_s=wall_s,
        step_cost_s=wall_s * sample_count / len(batches) / (sources[0].loader.info.num_workers or 1),
        queued_s=None if queued_share is None else queued_share * wall_s,
        blocked_s=blocked_s,
        costs=costs,
        margin_s=wall_s * (breakdown.margin if breakdown else 1),
    )


def find_largest_increase(
    before: Sequence[StackCost], after: Sequence[StackCost], key: Callable[[StackCost], Hashable]
) -> CostChange | None:
    """Return the group of costs with equal `key` whose seconds rose the most from `before` to `after`."""
    before_seconds: dict[Hashable, float] = defaultdict(float)
    for cost in before:
        before_seconds[key(cost)] += cost.seconds
    changes = [
        CostChange(Change(before_seconds[key(group[0])], sum_seconds(group)), group[0])
        for group in group_costs(after, key)
    ]
    return max(changes, key=lambda change: change.seconds.increase, default=None)
