"""Diagnose torch.profiler traces: a single trace, several cycles of one process, or one trace per rank."""

from collections.abc import Sequence

import msgspec
import numpy as np

from dldoctor.analysis.gpu_activity import GpuActivity, Intervals
from dldoctor.diagnosis.findings.ranking import rank_findings
from dldoctor.diagnosis.findings.transfer import detect_slow_transfer
from dldoctor.diagnosis.findings.workers import detect_trace_too_few_workers
from dldoctor.diagnosis.trace_ranks import TracedRank, align_traces
from dldoctor.diagnosis.verdict import StepTiming, compute_step_timing, create_inconclusive_timing
from dldoctor.formatting import format_count, format_duration
from dldoctor.records.run import Rows
from dldoctor.records.trace import ProfilerTrace
from dldoctor.results import Diagnosis, Gpu, LoaderSummary, RankSummary, Transfer

# Traces with fewer steps get a note.
_MIN_REPRESENTATIVE_STEPS = 20


def diagnose_traces(traces: Sequence[ProfilerTrace]) -> Diagnosis:
    """Diagnose the job that wrote `traces`. Raise InputError if they belong to different jobs."""
    name = " ".join(trace.name for trace in traces)
    ranks = align_traces(traces)
    step_count = len(ranks[0].steps)
    if not step_count:
        timing = create_inconclusive_timing(
            "The trace shows no complete training step after the first. Profile a few with CPU activity on, "
            "and call the profiler's step() after each."
        )
        gpu = _summarize_gpu_without_steps(traces, ranks[0])
        return Diagnosis(source="trace", name=name, verdict=timing.verdict, reason=timing.reason, gpu=gpu)

    step_s = max(float(rank.steps.seconds.mean()) for rank in ranks)
    activities = [rank.gpu_activity for rank in ranks if len(rank.gpu_work)]
    gpu = _summarize_gpu(traces, activities, step_s)
    transfer = _get_slowest_transfer(activities)
    reason = _get_inconclusive_reason(ranks, step_s)
    if reason:
        timing = create_inconclusive_timing(reason)
        return Diagnosis(
            source="trace",
            name=name,
            verdict=timing.verdict,
            reason=timing.reason,
            steps=step_count,
            transfer=transfer,
            gpu=gpu,
        )

    longest_waits = np.max([rank.wait for rank in ranks], axis=0)
    timing = compute_step_timing(step_s, float(longest_waits.mean()), transfer)
    host_wait_s = max(float(rank.host_wait.mean()) for rank in ranks)
    has_workers = not ranks[0].trace.loader_in_process
    findings = [
        detect_trace_too_few_workers(timing, has_workers=has_workers),
        detect_slow_transfer(timing, transfer, has_workers=has_workers, on_gpu=gpu is not None),
    ]
    return Diagnosis(
        source="trace",
        name=name,
        verdict=timing.verdict,
        steps=step_count,
        step_s=timing.step_s,
        wait_s=timing.wait_s,
        compute_s=timing.compute_s,
        data_wait_share=timing.data_wait_share,
        host_wait_share=host_wait_s / step_s if gpu else None,
        lost_share=timing.lost_share,
        lower_bound=len(ranks) < ranks[0].trace.world_size,
        max_speedup=timing.max_speedup,
        transfer=transfer,
        gpu=gpu,
        loader=LoaderSummary(name="DataLoader", workers=None if has_workers else 0),
        ranks=[_summarize_rank(rank, longest_waits) for rank in ranks] if len(ranks) > 1 else [],
        findings=rank_findings(findings),
        notes=_format_notes(ranks, timing, on_gpu=gpu is not None),
    )


def _get_inconclusive_reason(ranks: list[TracedRank], step_s: float) -> str | None:
    for rank in ranks:
        if rank.host_wait.any():
            continue
        if rank.trace.loader_in_background:
            cause = "a background thread fetches the batches"
        else:
            cause = "they contain no call to a DataLoader"
        return (
            f"Steps take {format_duration(step_s)}, but {cause}, so the wait for data was not measured. "
            "Call dldoctor.wrap() on the object that the training loop iterates."
        )
    return None


def _summarize_gpu(traces: Sequence[ProfilerTrace], activities: list[GpuActivity], step_s: float) -> Gpu | None:
    """Return the least busy of `activities` as shares of `step_s` seconds, with the peak memory of `traces`."""
    if not activities:
        return None
    # The rank that the others wait for spends the least time in NCCL, so its busy share is the least inflated.
    gpu = min((activity.summarize_gpu(step_s) for activity in activities), key=lambda gpu: gpu.busy_share or 0)
    peak_trace = max(traces, key=lambda trace: (trace.peak_memory or 0, trace.device_count))
    return msgspec.structs.replace(
        gpu,
        name=peak_trace.gpu_name,
        peak_memory_bytes=peak_trace.peak_memory,
        total_memory_bytes=peak_trace.total_memory,
    )


def _summarize_gpu_without_steps(traces: Sequence[ProfilerTrace], rank: TracedRank) -> Gpu | None:
    """Summarize the GPU work of the first of `traces` as one step that spans all of it."""
    gpu_work = traces[0].gpu_work
    if not len(gpu_work):
        return None
    intervals = Intervals.from_rows(gpu_work)
    span = Intervals(intervals.starts.min(keepdims=True), intervals.ends.max(keepdims=True))
    span_s = float(span.seconds[0])
    if not span_s:
        return None
    return _summarize_gpu(traces, [GpuActivity(gpu_work, rank.loader_calls, span)], span_s)


def _get_slowest_transfer(activities: list[GpuActivity]) -> Transfer | None:
    transfers = filter(None, (activity.summarize_transfer() for activity in activities))
    return max(transfers, key=lambda transfer: (transfer.exposed_ms_per_step, transfer.ms_per_step), default=None)


def _summarize_rank(rank: TracedRank, longest_waits: Rows) -> RankSummary:
    """Summarize `rank`. `longest_waits` holds each step's longest wait over all ranks, in seconds."""
    wait_s = float(rank.wait.mean())
    return RankSummary(
        rank=rank.trace.rank,
        host=rank.trace.host,
        steps=len(rank.steps),
        wait_s=wait_s,
        peer_wait_s=float(longest_waits.mean()) - wait_s,
        slowest_share=float(longest_waits[rank.wait == longest_waits].sum() / (longest_waits.sum() or 1)),
    )


def _format_notes(ranks: list[TracedRank], timing: StepTiming, *, on_gpu: bool) -> list[str]:
    trace = ranks[0].trace
    step_count = len(ranks[0].steps)
    notes = []
    if step_count < _MIN_REPRESENTATIVE_STEPS:
        notes.append(f"This is based on {format_count(step_count, 'profiled step')}, so it can miss a rare stall.")
    if len(ranks) < trace.world_size:
        notes.append(
            f"The traces cover {len(ranks)} of {trace.world_size} ranks, and a wait for another rank's data "
            "counts as compute. Pass every rank's trace to 'dldoctor report'."
        )
    if not on_gpu:
        notes.append("The trace contains only the host's activity, so the wait is the host's.")
    if trace.device_count > 1:
        notes.append(f"The process used {trace.device_count} GPUs. They count as busy while any of them is.")
    is_mostly_wait = (timing.data_wait_share or 0) * 2 > (timing.lost_share or 0)
    if timing.has_data_bottleneck and is_mostly_wait:
        notes.append("For a breakdown of the loader's time, run the job under 'dldoctor run'.")
    return notes
