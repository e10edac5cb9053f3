"""Detect `cores-hidden` and `cpu-oversubscribed`: workers that wait in the run queue."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from dldoctor.analysis.calibration import compute_time_shares, set_worker_count
from dldoctor.analysis.loops import get_loader_location
from dldoctor.analysis.run import compute_saturating_worker_count, compute_worker_curve, select_worker_count
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.context import AttachContext, Detection, RunContext
from dldoctor.diagnosis.findings.storage import is_attach_storage_bound, is_storage_bound
from dldoctor.formatting import format_count, format_percent
from dldoctor.records.stack import Stage
from dldoctor.results import FindingId

# Share of the batch building time spent in the run queue that indicates CPU contention.
QUEUED_SHARE_THRESHOLD = 0.2
# Above this queued share, a stage's wall time is mostly contention.
_INFLATED_COSTS_THRESHOLD = 0.6
_SATURATED_CORES_THRESHOLD = 0.85
_EXTERNAL_CORES_THRESHOLD = 0.25
# CPU time that one decoder or OpenCV thread saves over many on saturated cores. Public reports give 9% to 24%.
_DECODER_THREADING_OVERHEAD = 0.15
# Idle OpenMP threads spin, and each operation waits until the last of them is scheduled.
_TORCH_THREADING_OVERHEAD = 0.5
_MAX_HARMLESS_THREADS = 2


class _ContentionCause(NamedTuple):
    description: str
    advice: catalog.Advice
    speedup: float


def detect_cores_hidden(context: RunContext) -> Detection | None:
    """Detect a cgroup quota or an affinity mask that keeps queued workers off the host's other cores."""
    pipeline = context.pipeline
    usage = context.analysis.cpu_usage
    process_info = context.analysis.job.slowest_rank.process.info
    queued_share = _get_queued_share(context)
    if usage.cores >= process_info.host_cores or queued_share < QUEUED_SHARE_THRESHOLD:
        return None
    cores_per_rank = pipeline.worker_count * pipeline.worker_threads + 1
    target_cores = min(process_info.host_cores, math.ceil(usage.local_rank_count * cores_per_rank))
    if usage.cores < usage.allowed_cores:
        limit_name = "a cgroup quota"
        advice = catalog.advise_cpu_quota(target_cores)
    elif usage.allowed_cores < len(process_info.cores):
        limit_name = "their affinity mask"
        advice = catalog.UNPIN_WORKERS
        target_cores = min(target_cores, len(process_info.cores))
    else:
        limit_name = "the job's affinity mask"
        advice = catalog.advise_job_affinity(target_cores)
    if target_cores <= usage.cores:
        return None
    unrestricted_pipeline = replace(pipeline, cores=target_cores / usage.local_rank_count, external_cores=0)
    finding = advice.create_finding(
        _format_contention(queued_share, f"{limit_name} allows {usage.cores:g} of {process_info.host_cores}"),
        speedup=context.analysis.predict_speedup(unrestricted_pipeline),
    )
    return Detection(finding)


def detect_cpu_oversubscribed(context: RunContext) -> Detection | None:
    """Detect more runnable threads than cores, and report the cause whose fix has the largest speedup."""
    queued_share = _get_queued_share(context)
    if queued_share < QUEUED_SHARE_THRESHOLD or context.has_finding(FindingId.CORES_HIDDEN):
        return None
    if not are_cores_saturated(context):
        return None
    cause = max(_iter_contention_causes(context), key=lambda cause: cause.speedup, default=None)
    if cause is None:
        return None
    finding = cause.advice.create_finding(
        _format_contention(queued_share, cause.description),
        speedup=cause.speedup,
        location=get_loader_location(context.loader_info),
    )
    return Detection(finding, inflates_costs=queued_share > _INFLATED_COSTS_THRESHOLD)


def _iter_contention_causes(context: RunContext) -> Iterator[_ContentionCause]:
    pipeline = context.pipeline
    workload = context.workload
    usage = context.analysis.cpu_usage
    cores = format_count(usage.cores, "core")
    workers = format_count(pipeline.worker_count * usage.local_rank_count, "worker")

    best_worker_count = select_worker_count(pipeline, compute_worker_curve(pipeline))
    if 0 < best_worker_count < pipeline.worker_count:
        yield _ContentionCause(
            f"{workers} compete with the training process for {cores}",
            catalog.advise_fewer_workers(best_worker_count),
            context.analysis.predict_speedup(set_worker_count(pipeline, best_worker_count)),
        )
    if pipeline.external_cores and (usage.external_cores or 0) >= _EXTERNAL_CORES_THRESHOLD * usage.cores:
        yield _ContentionCause(
            f"other programs use {usage.external_cores:.1f} of {cores}",
            catalog.STOP_OTHER_PROGRAMS,
            context.analysis.predict_speedup(replace(pipeline, external_cores=0)),
        )
    if workload is None:
        return
    augment_costs = context.get_costs(Stage.AUGMENT)
    if pipeline.worker_count and workload.torch_thread_count > 1:
        yield _ContentionCause(
            f"{workers} run {workload.torch_thread_count} torch threads each on {cores}",
            catalog.USE_ONE_TORCH_THREAD,
            context.predict_savings_speedup(dict.fromkeys(augment_costs, _TORCH_THREADING_OVERHEAD)),
        )
    elif workload.thread_count > _MAX_HARMLESS_THREADS:
        if pipeline.worker_count < compute_saturating_worker_count(replace(pipeline, worker_threads=1)):
            return
        opencv_costs = [cost for cost in augment_costs if "cv2." in " ".join(cost.stack.referenced_names)]
        threaded_costs = context.get_costs(Stage.DECODE) + opencv_costs
        yield _ContentionCause(
            f"{workers} run up to {workload.thread_count} threads each on {cores}",
            catalog.USE_ONE_DECODER_THREAD,
            context.predict_savings_speedup(dict.fromkeys(threaded_costs, _DECODER_THREADING_OVERHEAD)),
        )


def are_cores_saturated(context: RunContext) -> bool:
    """Return whether the workers, the training loop and other programs leave no core for another worker."""
    pipeline = context.pipeline
    if is_storage_bound(context) and pipeline.worker_count < compute_saturating_worker_count(pipeline):
        return False
    running_s = float(pipeline.running.mean())
    if pipeline.worker_count:
        running_s += pipeline.send_s
    worker_cpu_s = running_s * pipeline.worker_threads
    loop_cpu_s = float(pipeline.compute.mean()) * pipeline.compute_on_core * pipeline.compute_threads
    job_cores = (worker_cpu_s + loop_cpu_s) / (context.timing.step_s or math.inf)
    return job_cores + pipeline.external_cores >= _SATURATED_CORES_THRESHOLD * pipeline.cores


def are_attach_cores_saturated(context: AttachContext) -> bool:
    """Return whether an attached job has no core for another worker."""
    return count_attach_busy_cores(context) >= _SATURATED_CORES_THRESHOLD * context.observation.cores


def count_attach_busy_cores(context: AttachContext) -> float:
    """Return the number of cores that are unavailable to additional workers."""
    job_cores = context.observation.cores_used or 0
    if is_attach_storage_bound(context):
        # Workers that mostly block on storage get the little CPU time they need, however busy other programs are.
        return job_cores
    return max(job_cores, context.observation.cores_busy or 0)


def _get_queued_share(context: RunContext) -> float:
    _, queued_share = compute_time_shares(context.analysis.batches)
    return queued_share or 0


def _format_contention(queued_share: float, cause: str) -> str:
    return f"Workers queue for a core {format_percent(queued_share)} of the time: {cause}."
