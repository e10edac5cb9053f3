"""Compute the stage breakdown and the loader summary of an attached job from its workers' stack samples."""

import math
from collections import defaultdict

from dldoctor.analysis.breakdown import Breakdown, StackCost, create_stack_cost, sum_seconds
from dldoctor.records.attach import Observation, SampledLoop, WorkerProfile
from dldoctor.records.stack import Stack, Stage
from dldoctor.records.tables import ThreadState
from dldoctor.results import NO_LOADER_NAME, LoaderSummary

_MIN_STACK_SAMPLES = 10
# Minimum share of the sampled time for which unexplained I/O is attributed to native decoders.
_MIN_DECODER_IO_SHARE = 0.15


def summarize_attach_loader(observation: Observation, loop: SampledLoop, breakdown: Breakdown | None) -> LoaderSummary:
    """Summarize the loader of `loop`. The workers' time shares require a `breakdown`."""
    if not loop.has_loader:
        return LoaderSummary(name=NO_LOADER_NAME)
    summary = LoaderSummary(name="DataLoader", workers=loop.worker_count)
    if breakdown is None:
        return summary
    summary.stack_samples = breakdown.stack_sample_count
    # Workers without stacks belong to an idle loader, such as the validation loader.
    workers = [profile for profile in observation.worker_profiles if profile.is_worker and profile.stacks]
    if not workers:
        return summary
    building_s = sum(sum(worker.stacks.values()) for worker in workers)
    summary.busy_share = min(building_s / sum(worker.seconds for worker in workers), 1)
    if all(worker.running_share is not None for worker in workers):
        running_s = sum((worker.running_share or 0) * worker.seconds for worker in workers)
        queued_s = sum((worker.queued_share or 0) * worker.seconds for worker in workers)
        summary.running_share = min(running_s / building_s, 1)
        summary.queued_share = min(queued_s / building_s, 1 - summary.running_share)
        summary.blocked_share = 1 - summary.running_share - summary.queued_share
    return summary


def compute_attach_breakdown(profiles: list[WorkerProfile]) -> Breakdown | None:
    """Merge the stacks of `profiles` into a breakdown, or return None if there are too few stack samples."""
    stack_sample_count = sum(profile.stack_sample_count for profile in profiles)
    if stack_sample_count < _MIN_STACK_SAMPLES:
        return None
    seconds_by_stack: dict[Stack, float] = defaultdict(float)
    for profile in profiles:
        for stack, seconds in profile.stacks.items():
            seconds_by_stack[stack] += seconds
    costs = [create_stack_cost(stack, ThreadState.UNKNOWN, seconds) for stack, seconds in seconds_by_stack.items()]
    return Breakdown(
        costs=_attribute_io_time(costs, profiles),
        sample_count=None,
        stack_sample_count=stack_sample_count,
        margin=1 / math.sqrt(stack_sample_count),
    )


def _attribute_io_time(costs: list[StackCost], profiles: list[WorkerProfile]) -> list[StackCost]:
    """Return `costs` with thread states that match the I/O time of `profiles`.

    Stacks and system calls are sampled separately, so only their totals can be matched. I/O time that no read stack
    explains is inside native decoders, which read their files themselves. Read stacks without matching off-CPU time
    were served from the page cache.
    """
    if any(profile.io_share is None for profile in profiles):
        return costs
    read_s = sum_seconds(cost for cost in costs if cost.stage == Stage.READ)
    if sum(_compute_off_cpu_s(profile) for profile in profiles) < read_s / 2:
        return [create_stack_cost(cost.stack, ThreadState.RUNNING, cost.seconds) for cost in costs]

    sampled_s = sum(profile.seconds for profile in profiles)
    # An idle worker polls its index queue, which counts as I/O.
    idle_s = sampled_s - sum_seconds(costs)
    io_s = sum((profile.io_share or 0) * profile.seconds for profile in profiles) - idle_s
    # Reading a child process's pipe counts as I/O too, and so does a sleep on older Python versions.
    explained_s = read_s + sum_seconds(cost for cost in costs if cost.stack.command or cost.stage == Stage.OTHER)
    decoder_costs = [cost for cost in costs if cost.stage == Stage.DECODE and not cost.stack.command]
    decoder_s = sum_seconds(decoder_costs)
    decoder_io_s = min(io_s - explained_s, decoder_s)
    if decoder_io_s < _MIN_DECODER_IO_SHARE * sampled_s:
        return costs
    io_share = decoder_io_s / decoder_s
    attributed_costs = [cost for cost in costs if cost not in decoder_costs]
    for cost in decoder_costs:
        attributed_costs.append(create_stack_cost(cost.stack, ThreadState.IN_IO, cost.seconds * io_share))
        attributed_costs.append(create_stack_cost(cost.stack, ThreadState.RUNNING, cost.seconds * (1 - io_share)))
    return attributed_costs


def _compute_off_cpu_s(profile: WorkerProfile) -> float:
    return (1 - (profile.running_share or 0) - (profile.queued_share or 0)) * profile.seconds
