"""Summarize the loader, the stages and the slow samples of a recorded run."""

from dldoctor.analysis.breakdown import Breakdown
from dldoctor.analysis.calibration import compute_busy_share, compute_time_shares, compute_trimmed_mean
from dldoctor.analysis.loops import get_loader_location
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.workload import WorkloadSummary
from dldoctor.records import tables
from dldoctor.records.events import SlowSampleDetected
from dldoctor.records.run import Rows
from dldoctor.records.stack import Stage
from dldoctor.results import LoaderSummary, SlowSample, StageCost

_MAX_SLOW_SAMPLES = 20


def summarize_loader(analysis: RunAnalysis, step_s: float | None) -> LoaderSummary:
    """Summarize the training loader. `step_s` is the mean step time in seconds, or None if it is unknown."""
    source = analysis.source
    batches = analysis.batches
    info = (source or analysis.job.slowest_rank.loop).loader.info
    summary = LoaderSummary(
        name=info.name, location=get_loader_location(info), workers=info.num_workers, batch_size=info.batch_size
    )
    sample_count = int(batches["samples"].sum())
    if source is None or not sample_count:
        return summary
    summary.ms_per_sample = float(batches["wall"].sum(dtype=float)) / sample_count * 1e3
    if step_s:
        summary.samples_per_s = sample_count / len(batches) * analysis.job.world_size / step_s
    if info.num_workers:
        summary.busy_share = compute_busy_share(analysis.job, source)
    cpu_share, queued_share = compute_time_shares(batches)
    summary.queued_share = queued_share
    if cpu_share is not None:
        summary.running_share = max(min(cpu_share, 1 - (queued_share or 0)), 0)
        if queued_share is not None:
            summary.blocked_share = max(1 - summary.running_share - queued_share, 0)
    summary.send_ms_per_batch = _compute_mean_ms(source.loader.get_worker_rows(tables.SENDS))
    summary.receive_ms_per_batch = _compute_mean_ms(source.loader.get_rows(tables.RECEIVES))
    summary.pin_ms_per_batch = _compute_mean_ms(source.loader.get_rows(tables.PINS))
    if analysis.workload and analysis.workload.batch_bytes:
        summary.bytes_per_batch = analysis.workload.batch_bytes
    if analysis.breakdown:
        summary.stack_samples = analysis.breakdown.stack_sample_count
    return summary


def _compute_mean_ms(rows: Rows) -> float | None:
    mean_s = compute_trimmed_mean(rows)
    return None if mean_s is None else mean_s * 1e3


def collect_slow_samples(analysis: RunAnalysis) -> list[SlowSample]:
    """Return the slowest samples in descending order of time, each with its longest occurrence."""
    events: list[SlowSampleDetected] = []
    for source in analysis.sources:
        events += source.loader.get_worker_events(SlowSampleDetected)
    events.sort(key=lambda event: event.seconds)
    longest_events = {(event.index, event.file): event for event in events}
    samples = [
        SlowSample(index=event.index, file=event.file, seconds=event.seconds) for event in longest_events.values()
    ]
    samples.sort(key=lambda sample: -sample.seconds)
    return samples[:_MAX_SLOW_SAMPLES]


def summarize_stages(breakdown: Breakdown, workload: WorkloadSummary | None = None) -> dict[str, StageCost]:
    """Return the cost of each stage. The decode stage's detail names the library and what `workload` decodes."""
    details = [breakdown.get_decoder_library(), _format_decode_workload(workload) if workload else None]
    stages = breakdown.summarize_stages()
    stages[Stage.DECODE].detail = ", ".join(detail for detail in details if detail) or None
    return stages


def _format_decode_workload(workload: WorkloadSummary) -> str | None:
    frame_count = workload.frames_decoded or workload.frames_returned
    if workload.delivered and frame_count:
        # Most libraries expose only the frames that they return, not those that they decode to reach them.
        verb = "decoded" if workload.frames_decoded else "read"
        return f"{frame_count:,.0f} frames {verb} for {workload.delivered.frames:,.0f} delivered"
    if workload.source_size:
        height, width = workload.source_size
        return f"{height}x{width}"
    return None
