"""Diagnose a recorded run."""

from dldoctor.analysis.gpu_idle import compute_idle_per_call
from dldoctor.analysis.gpu_summary import summarize_gpu_usage
from dldoctor.analysis.phases import find_step_phases, summarize_phases
from dldoctor.analysis.ranks import AlignedRanks, align_ranks
from dldoctor.analysis.resources import summarize_resources
from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnosis import run_phases
from dldoctor.diagnosis.findings.hangs import detect_hangs
from dldoctor.diagnosis.findings.ranking import rank_findings
from dldoctor.diagnosis.findings.runner import detect_run_findings
from dldoctor.diagnosis.findings.samples import exclude_healthy_samples
from dldoctor.diagnosis.findings.slowdown import detect_slowdown
from dldoctor.diagnosis.findings.validation import detect_slow_validation
from dldoctor.diagnosis.run_notes import format_gpu_notes, format_rank_notes
from dldoctor.diagnosis.run_segments import summarize_segments
from dldoctor.diagnosis.run_summary import collect_slow_samples, summarize_loader, summarize_stages
from dldoctor.diagnosis.verdict import (
    StepTiming,
    compute_phase_timing,
    create_inconclusive_timing,
    reject_compute_bound,
)
from dldoctor.formatting import format_count, format_duration, format_percent
from dldoctor.records.run import Run
from dldoctor.results import Diagnosis

# Stage shares with a larger margin of error get a note.
_STAGE_MARGIN_THRESHOLD = 0.08
# Unexplained time inside next() gets a note if it exceeds both. Less may be only the thread's wake-up latency.
_SERIAL_TIME_THRESHOLD_S = 0.003
_SERIAL_WAIT_SHARE_THRESHOLD = 0.3


def diagnose_run(run: Run) -> Diagnosis:
    """Analyze and diagnose `run`."""
    job = align_ranks(run)
    return diagnose_analysis(run, RunAnalysis(job) if job else None)


def diagnose_analysis(run: Run, analysis: RunAnalysis | None) -> Diagnosis:
    """Diagnose `run` from its `analysis`, which is None if no loader delivered a batch."""
    hangs = detect_hangs(run)
    notes = [*run.notes, *hangs.notes]
    if analysis is None:
        timing = create_inconclusive_timing("No batches were recorded.")
        return Diagnosis(
            source="run",
            name=run.name,
            verdict=timing.verdict,
            reason=timing.reason,
            findings=hangs.findings,
            notes=notes,
        )

    job = analysis.job
    notes += format_rank_notes(job)
    transfer = None
    gpu = None
    step_phases = None
    phases = None
    loader_info = job.slowest_rank.loop.loader.info
    reason = _get_inconclusive_reason(job)
    if reason:
        timing = create_inconclusive_timing(reason)
    else:
        gpu_summary = summarize_gpu_usage(job)
        transfer = gpu_summary.transfer
        gpu = gpu_summary.gpu
        notes += format_gpu_notes(gpu_summary)
        exposed_ms = transfer.exposed_ms_per_step if transfer else None
        exposed_transfer_s = None if exposed_ms is None else exposed_ms / 1e3
        step_phases = find_step_phases(job, exposed_transfer_s)
        phases = summarize_phases(job, step_phases, exposed_transfer_s)
        timing = compute_phase_timing(job.step_s, phases)
        if reason := run_phases.get_phase_inconclusive_reason(step_phases, loader_info, job.step_s):
            timing = reject_compute_bound(timing, reason)

    loader = summarize_loader(analysis, timing.step_s)
    slow_samples = exclude_healthy_samples(collect_slow_samples(analysis), analysis)
    results = detect_run_findings(
        analysis, timing, loader=loader, slow_samples=slow_samples, transfer=transfer, on_gpu=gpu is not None
    )
    loop_findings = run_phases.detect_loop_findings(analysis, timing, step_phases)
    findings = rank_findings([*hangs.findings, *results.findings, *loop_findings, detect_slowdown(analysis, timing)])
    notes += results.notes
    notes += _format_measurement_notes(analysis, timing, has_findings=bool(findings))
    findings = rank_findings([*findings, *detect_slow_validation(run, job)])
    breakdown = run_phases.select_breakdown(analysis, step_phases)
    reports_ranks = timing.is_conclusive and job.world_size > 1
    host_wait_share = _compute_host_wait_share(job) if timing.is_conclusive else None
    if hangs.findings and timing.lost_share is not None:
        share = format_percent(timing.lost_share)
        reason = f"A batch hung or a worker died. In the other steps, training waits for data {share} of the time."
        timing = reject_compute_bound(timing, reason)
    return Diagnosis(
        source="run",
        name=run.name,
        verdict=timing.verdict,
        reason=timing.reason,
        steps=job.step_count,
        step_s=timing.step_s,
        wait_s=timing.wait_s,
        compute_s=timing.compute_s,
        phases=phases,
        segments=summarize_segments(analysis, timing),
        data_wait_share=timing.data_wait_share,
        host_wait_share=host_wait_share,
        lost_share=timing.lost_share,
        lower_bound=reports_ranks and len(job.ranks) < job.world_size,
        max_speedup=timing.max_speedup,
        stages=summarize_stages(breakdown, analysis.workload if breakdown is analysis.breakdown else None)
        if breakdown
        else None,
        transforms=breakdown.rank_transforms() if breakdown else [],
        lines=breakdown.rank_lines() if breakdown else [],
        other_lines=run_phases.rank_other_lines(step_phases, phases, job.step_s),
        slow_samples=slow_samples,
        transfer=transfer,
        gpu=gpu,
        loader=loader,
        other_loaders=job.slowest_rank.other_loaders,
        resources=summarize_resources(job, analysis.cpu_usage),
        ranks=job.summarize_ranks() if reports_ranks else [],
        findings=findings,
        wont_help=results.wont_help,
        notes=notes,
    )


def _get_inconclusive_reason(job: AlignedRanks) -> str | None:
    if job.slowest_rank.loop.in_background:
        return (
            "A background thread fetches the batches, so the training loop's wait was not measured. "
            "Call dldoctor.wrap() on the object that the training loop iterates."
        )
    if job.step_count < job.required_step_count or not job.step_s:
        step_count = min(rank.loop.steps.step_count for rank in job.ranks)
        return (
            f"Only {format_count(step_count, 'step')} recorded. "
            f"The first {job.warm_up_step_count} are warm-up, and a verdict needs {job.required_step_count} more."
        )
    return None


def _compute_host_wait_share(job: AlignedRanks) -> float | None:
    """Return the largest share of the step that a rank spends inside next(), or None if the GPU was not timed."""
    if compute_idle_per_call(job.slowest_rank.loop.loader) is None:
        return None
    host_wait_s = max(job.compute_mean(steps.host_wait) for steps in job.steps)
    return min(host_wait_s / job.step_s, 1)


def _format_measurement_notes(analysis: RunAnalysis, timing: StepTiming, *, has_findings: bool) -> list[str]:
    """Return notes on what the run could not measure or explain."""
    job = analysis.job
    notes = []
    if timing.has_data_bottleneck:
        if analysis.source is None and not has_findings:
            notes.append("This iterable is not a DataLoader, so only its wait was measured.")
        elif analysis.source and analysis.breakdown is None:
            notes.append("The stages were not measured: too little time was spent building batches.")
        elif analysis.breakdown and analysis.breakdown.margin > _STAGE_MARGIN_THRESHOLD:
            notes.append(
                f"Stage shares have a margin of error of {analysis.breakdown.margin * 100:.0f} percentage points; "
                "record more steps."
            )
        serial_s = analysis.pipeline.serial_s if analysis.pipeline else 0
        if not has_findings and serial_s > max(_SERIAL_WAIT_SHARE_THRESHOLD * job.wait_s, _SERIAL_TIME_THRESHOLD_S):
            notes.append(
                f"{format_duration(serial_s)} of each wait is spent outside the dataset and the transfer from the "
                "worker: in the sampler, in a wrapper around the loader, or in another loader."
            )
    if timing.is_conclusive and not job.slowest_rank.loop.is_training:
        notes.append("No backward pass or optimizer step was detected in this loop.")
    return notes
