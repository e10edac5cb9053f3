"""Detect `too-few-workers` in a run, an attached job or a trace."""

import math

from dldoctor.analysis.calibration import compute_time_shares, set_worker_count
from dldoctor.analysis.loops import get_loader_location
from dldoctor.analysis.resources import has_worker_threads
from dldoctor.analysis.run import MAX_WORKERS, compute_worker_curve, select_worker_count
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import (
    MIN_REMAINING_SHARE,
    SPEEDUP_TOLERANCE,
    AttachContext,
    Detection,
    RunContext,
)
from dldoctor.diagnosis.findings.cpu import QUEUED_SHARE_THRESHOLD, are_cores_saturated, count_attach_busy_cores
from dldoctor.diagnosis.findings.storage import is_attach_storage_bound, is_storage_bound
from dldoctor.diagnosis.verdict import StepTiming
from dldoctor.formatting import format_count, format_duration
from dldoctor.records import tables
from dldoctor.records.attach import Observation
from dldoctor.results import Finding, FindingId, GainKind

# Additional workers may use this share of the free memory.
_MAX_FREE_MEMORY_SHARE = 0.5
_MIN_CORES_PER_WORKER = 0.05
# A worker is added if the idle cores cover all but this share of its CPU demand.
_WORKER_ROUNDING_MARGIN = 0.25
_GIL_BOUND_CORES = (0.7, 1.2)


def detect_too_few_workers(context: RunContext) -> Detection | None:
    """Detect a run whose simulation is faster with more workers, within the idle cores and the free memory."""
    pipeline = context.pipeline
    if pipeline.worker_count and are_cores_saturated(context):
        return None
    if has_worker_threads(context.analysis.job.slowest_rank) and _may_be_gil_bound(context):
        return None
    max_worker_count = _compute_memory_worker_limit(context)
    curve = {count: step_s for count, step_s in compute_worker_curve(pipeline).items() if count <= max_worker_count}
    target_count = select_worker_count(pipeline, curve)
    if target_count <= pipeline.worker_count:
        return None
    speedup = context.predict_speedup(set_worker_count(pipeline, target_count))
    for earlier in context.findings:
        if earlier.id == FindingId.STRAGGLER_RANK and (earlier.speedup or 1) * SPEEDUP_TOLERANCE >= speedup:
            return None  # More workers would only compensate for that rank.

    configured_count = context.loader_info.num_workers or 0
    has_unused_workers = 0 < pipeline.worker_count < configured_count
    batch_time = format_duration(float(context.analysis.batches["wall"].mean()))
    if not pipeline.worker_count:
        evidence = f"With num_workers=0 the loop builds each batch itself, in {batch_time}, and trains only in between."
    elif has_unused_workers:
        evidence = (
            f"Only {pipeline.worker_count} of {configured_count} workers get any data, and a batch takes {batch_time}."
        )
    else:
        evidence = (
            f"A batch takes {batch_time}, too long for {format_count(configured_count, 'worker')}, and cores are idle."
        )
    advice = catalog.advise_more_workers(
        target_count,
        has_workers=pipeline.worker_count > 0,
        has_multiple_epochs=pipeline.epoch_count > 1,
        needs_more_shards=has_unused_workers,
        is_storage_bound=is_storage_bound(context),
        is_stream=context.loader_info.streaming and pipeline.worker_count == configured_count,
    )
    location = get_loader_location(context.loader_info)
    return Detection(advice.create_finding(evidence, speedup=speedup, location=location))


def _may_be_gil_bound(context: RunContext) -> bool:
    """Return whether the training process uses one core. The simulation would take a wait for the GIL as I/O."""
    low, high = _GIL_BOUND_CORES
    usage = context.analysis.cpu_usage
    queued_share = compute_time_shares(context.analysis.batches).queued or 0
    cores = usage.trainer_cores or 0
    return cores < high and cores + queued_share * context.pipeline.worker_count > low


def _compute_memory_worker_limit(context: RunContext) -> float:
    """Return the largest worker count per rank that the free memory allows, or infinity if it was not measured."""
    worker_count = context.pipeline.worker_count
    usage = context.analysis.job.slowest_rank.process.get_rows(tables.USAGE)
    usage = usage[(usage["workers_private_memory"] > 0) & (usage["free_memory"] > 0)]
    if not len(usage) or not worker_count:
        return math.inf
    bytes_per_worker = float(usage["workers_private_memory"].max()) / worker_count
    available_bytes = float(usage["free_memory"].min()) * _MAX_FREE_MEMORY_SHARE
    return worker_count + available_bytes / (bytes_per_worker * context.analysis.cpu_usage.local_rank_count)


def detect_attach_too_few_workers(context: AttachContext) -> Finding | None:
    """Detect an attached job that has idle cores for more workers."""
    observation = context.observation
    loop = context.loop
    loader = context.loader
    if loop.worker_count and (loader.running_share is None or (loader.queued_share or 0) >= QUEUED_SHARE_THRESHOLD):
        return None
    idle_cores = max(observation.cores - count_attach_busy_cores(context), 0) / len(observation.loops)
    cores_per_worker = _estimate_cores_per_worker(observation)
    # A loop without workers builds batches during its wait, which equals that fraction of one worker.
    effective_count = loop.worker_count or loop.wait_share
    required_count = math.ceil(effective_count / max(1 - loop.wait_share, MIN_REMAINING_SHARE))
    cpu_limit = int(max(loop.worker_count, 1) + idle_cores / cores_per_worker + _WORKER_ROUNDING_MARGIN)
    target_count = min(required_count, cpu_limit, MAX_WORKERS)
    if target_count <= loop.worker_count or (not loop.worker_count and idle_cores < cores_per_worker / 2):
        return None

    storage_bound = is_attach_storage_bound(context)
    workers = format_count(loop.worker_count, "worker")
    if not loop.worker_count:
        evidence = "With num_workers=0 the loop builds each batch itself, and trains only in between."
    elif storage_bound:
        evidence = f"{workers} cannot keep up, and most of the time is blocked on storage."
    else:
        evidence = f"{workers} cannot keep up, and {idle_cores:.1f} cores are idle."
    advice = catalog.advise_more_workers(
        target_count,
        has_workers=loop.worker_count > 0,
        is_memory_unknown=True,
        is_storage_bound=storage_bound,
        is_stream=not _has_getitem_frame(observation),
    )
    speedup = context.estimate_speedup(1 - effective_count / target_count)
    return advice.create_finding(evidence, speedup=speedup, gain=GainKind.AT_MOST)


def _estimate_cores_per_worker(observation: Observation) -> float:
    """Estimate the cores that one busy worker uses, including its threads and child processes."""
    profiles = [profile for profile in observation.worker_profiles if profile.is_worker]
    busy_share = 1.0
    if profiles:
        building_s = sum(sum(profile.stacks.values()) for profile in profiles)
        busy_share = building_s / sum(profile.seconds for profile in profiles)
    busy_worker_count = sum(max(loop.worker_count, 1) for loop in observation.loops) * busy_share
    return max((observation.cores_used or 1) / max(busy_worker_count, 1), _MIN_CORES_PER_WORKER)


def _has_getitem_frame(observation: Observation) -> bool:
    """Return whether any stack is in `__getitem__` or `__getitems__`, which identifies a map-style dataset."""
    for profile in observation.worker_profiles:
        for stack in profile.stacks:
            if any(frame.function.startswith("__getitem") for frame in stack.frames):
                return True
    return False


def detect_trace_too_few_workers(timing: StepTiming, *, has_workers: bool) -> Finding | None:
    """Detect a traced loader with num_workers=0. A trace does not show any other worker count."""
    if has_workers or not timing.step_s or not timing.wait_s or timing.wait_s >= timing.step_s:
        return None
    return catalog.advise_more_workers(None, has_workers=False).create_finding(
        f"With no workers, building batches takes {format_duration(timing.wait_s)} of each step.",
        speedup=timing.step_s / (timing.step_s - timing.wait_s),
        gain=GainKind.AT_MOST,
    )
