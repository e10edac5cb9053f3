"""Format the report notes about a run's ranks and GPU from the values that analysis returns."""

from dldoctor.analysis.gpu_summary import GpuSummary
from dldoctor.analysis.ranks import AbnormalExit, AlignedRanks, format_ranks
from dldoctor.formatting import format_bytes, format_count, format_duration
from dldoctor.records.events import TraceSkipReason

_MIN_WEIGHT_BYTES = 1e6
_FORCE_TRACE = "set DLDOCTOR_GPU_TRACE=1 to trace it anyway"
_NOT_TRACED_MESSAGE = "it is traced only in the last steps of a run with --steps, or with DLDOCTOR_GPU_TRACE=1"
_TRACE_SKIP_MESSAGES: dict[str, str] = {
    TraceSkipReason.DISABLED: "DLDOCTOR_GPU_TRACE is 0",
    TraceSkipReason.UNSUPPORTED: "this build of torch cannot trace the GPU",
    TraceSkipReason.EXTERNAL_PROFILER: "another GPU profiler is attached",
    TraceSkipReason.USER_PROFILER: "the job has its own profiler; 'dldoctor report' reads its trace",
    TraceSkipReason.CONFLICT: "the job started its own profiler or CUDA graph capture",
    TraceSkipReason.NO_GPU_WORK: "the profiler recorded no GPU work over two whole steps",
    TraceSkipReason.CUDA_GRAPHS: f"the job uses CUDA graphs, which tracing can break; {_FORCE_TRACE}",
}


def format_rank_notes(job: AlignedRanks) -> list[str]:
    """Return notes on the missing ranks, abnormal exits, restarts, ignored processes, hung steps and gaps of `job`."""
    notes = []
    if job.missing_ranks:
        notes.append(
            f"No records from {format_ranks(job.missing_ranks)} of {job.world_size}, so the wait may be longer. "
            "Pass every host's run directory to 'dldoctor report'."
        )
    for abnormal_exit in job.abnormal_exits:
        notes.append(_format_abnormal_exit(abnormal_exit, job.world_size))
    if job.restarted_process_count:
        processes = format_count(job.restarted_process_count, "earlier process", "earlier processes")
        notes.append(f"The job was restarted. The figures are of its latest attempt, without {processes}.")
    if job.ignored_process_count:
        processes = format_count(job.ignored_process_count, "other process", "other processes")
        notes.append(f"Loaders in {processes} are excluded.")
    if job.slowest_rank.source and job.slowest_rank.loop.loader.info.is_implicit:
        notes.append(
            "A thread or process iterates the DataLoader for the training loop. The verdict is from the loop's own "
            "wait, and the effect of other loader settings is not predicted."
        )
    if job.hung_step_count:
        notes.append(f"The figures exclude {format_count(job.hung_step_count, 'step')} that hung.")
    if job.gaps:
        notes.append(_format_gaps(job))
    return notes


def format_gpu_notes(summary: GpuSummary) -> list[str]:
    """Return notes on suspected weight offloading and on the GPU figures that `summary` lacks."""
    notes = []
    if summary.offload:
        notes.append(
            f"Each step copies {format_bytes(summary.offload.copied_bytes_per_step)} to the GPU, "
            f"but a batch's arrays hold {format_bytes(summary.offload.batch_bytes)}. "
            "The difference may be offloaded weights, so it does not count as time lost to data."
        )
    if summary.weight_bytes_per_step >= _MIN_WEIGHT_BYTES:
        notes.append(
            f"Each step copies {format_bytes(summary.weight_bytes_per_step)} to the GPU inside the model, "
            "as offloading does. That does not count as time lost to data."
        )
    if summary.gpu and summary.gpu.busy_share is None:
        subject = "The GPU's busy share was" if summary.transfer else "The GPU's busy share and the copies to it were"
        reason = summary.untraced_reason or _NOT_TRACED_MESSAGE
        reason = _TRACE_SKIP_MESSAGES.get(reason, reason)
        notes.append(f"{subject} not measured: {reason}.")
    return notes


def _format_gaps(job: AlignedRanks) -> str:
    gaps = job.gaps
    gap_s = max(sum(gap.end_time - gap.timestamp for gap in rank_gaps) for rank_gaps in gaps.values())
    ranks = f" on {format_ranks(list(gaps))}" if job.world_size > 1 else ""
    return (
        f"The recording has a gap of {format_duration(gap_s)}{ranks}: records were dropped because they could not be "
        "written in time. The figures exclude the steps in it."
    )


def _format_abnormal_exit(abnormal_exit: AbnormalExit, world_size: int) -> str:
    subject = format_ranks(abnormal_exit.ranks).capitalize() if world_size > 1 else "The job"
    if abnormal_exit.error:
        outcome = f"ended with {abnormal_exit.error}"
    elif len(abnormal_exit.ranks) > 1:
        outcome = "died or were killed"
    else:
        outcome = "died or was killed"
    return f"{subject} {outcome} after {format_count(abnormal_exit.step_count, 'step')}."
