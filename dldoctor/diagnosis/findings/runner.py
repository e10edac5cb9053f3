"""Run the detectors of each source, and rank their findings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnosis.findings import (
    augment,
    collate,
    cpu,
    decode,
    epoch_startup,
    handoff,
    lines,
    memory,
    samples,
    sharding,
    storage,
    straggler,
    workers,
)
from dldoctor.diagnosis.findings.context import SPEEDUP_TOLERANCE, AttachContext, Detection, FindingContext, RunContext
from dldoctor.diagnosis.findings.ranking import is_reportable, rank_findings
from dldoctor.diagnosis.findings.transfer import detect_slow_transfer
from dldoctor.diagnosis.findings.wont_help import CORES_SATURATED_MESSAGE, list_ineffective_fixes
from dldoctor.diagnosis.verdict import StepTiming
from dldoctor.results import Finding, GainKind, LoaderSummary, SlowSample, Transfer

type Detector[Context: FindingContext] = Callable[[Context], Detection | None]

# Most specific first: a finding claims the costs that it explains, and later detectors get only the remainder.
RUN_DETECTORS: list[Detector[RunContext]] = [
    straggler.detect_straggler_rank,
    cpu.detect_cores_hidden,
    cpu.detect_cpu_oversubscribed,
    workers.detect_too_few_workers,
    epoch_startup.detect_epoch_startup,
    samples.detect_slow_samples,
    storage.detect_slow_storage,
    decode.detect_wasted_decode,
    augment.detect_augment_before_downscale,
    decode.detect_oversized_source,
    handoff.detect_slow_handoff,
    collate.detect_slow_collate,
    lines.detect_slow_line,
    decode.detect_slow_decode,
    augment.detect_slow_augment,
]
ATTACH_DETECTORS: list[Detector[AttachContext]] = [
    storage.detect_slow_storage,
    collate.detect_slow_collate,
    lines.detect_slow_line,
    decode.detect_slow_decode,
    augment.detect_slow_augment,
]
# Workers below this busy share have idle time, so cheaper samples would not shorten the wait.
_BUSY_WORKER_THRESHOLD = 0.7


@dataclass(frozen=True, kw_only=True)
class DetectorResults:
    """Ranked findings, and the sentences for the `Diagnosis` fields of the same names."""

    findings: list[Finding] = field(default_factory=list)
    wont_help: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def run_detectors[Context: FindingContext](context: Context, detectors: Iterable[Detector[Context]]) -> Context:
    """Run `detectors` in order, and return a copy of `context` with the accepted findings and their claims applied."""
    for detector in detectors:
        detection = detector(context)
        if detection is None or not is_reportable(detection.finding) or context.has_finding(detection.finding.id):
            continue
        claimed_costs = set(detection.claimed_costs)
        unclaimed_costs = [cost for cost in context.unclaimed_costs if cost not in claimed_costs]
        if detection.claims_outlier_time:
            unclaimed_costs = [replace(cost, seconds=cost.seconds - cost.tail_s) for cost in unclaimed_costs]
        context = replace(
            context,
            findings=(*context.findings, detection.finding),
            unclaimed_costs=unclaimed_costs,
            has_inflated_costs=context.has_inflated_costs or detection.inflates_costs,
        )
    return context


def detect_run_findings(
    analysis: RunAnalysis,
    timing: StepTiming,
    *,
    loader: LoaderSummary,
    slow_samples: Sequence[SlowSample],
    transfer: Transfer | None,
    on_gpu: bool,
) -> DetectorResults:
    """Detect every finding of a recorded run except hangs."""
    # These three apply to any verdict and any run length.
    sharding_check = sharding.detect_unsharded_data(analysis)
    findings = [
        sharding_check.finding,
        memory.detect_memory_growth(analysis),
        detect_slow_transfer(timing, transfer, has_workers=loader.workers != 0, on_gpu=on_gpu),
    ]
    wont_help = []
    if timing.is_conclusive and analysis.pipeline and analysis.source:
        context = RunContext(
            timing=timing,
            loader=loader,
            breakdown=analysis.breakdown,
            workload=analysis.workload,
            unclaimed_costs=analysis.breakdown.costs if analysis.breakdown else [],
            analysis=analysis,
            pipeline=analysis.pipeline,
            loader_info=analysis.source.loader.info,
            slow_samples=slow_samples,
        )
        context = run_detectors(context, RUN_DETECTORS)
        findings += [_qualify_for_concurrent_loaders(finding, context) for finding in context.findings]
        wont_help = list_ineffective_fixes(context)
    notes = [sharding_check.note] if sharding_check.note else []
    return DetectorResults(findings=rank_findings(findings), wont_help=wont_help, notes=notes)


def _qualify_for_concurrent_loaders(finding: Finding, context: RunContext) -> Finding:
    """Return `finding` as an upper bound if a concurrently iterated loader would be the bottleneck after its fix."""
    for loop in context.analysis.job.slowest_rank.concurrent_loops:
        if not loop.loader.info.num_workers:
            continue
        intervals = straggler.compute_batch_intervals(loop)
        if intervals is None:
            continue
        if intervals.mean() * (finding.speedup or 1) > SPEEDUP_TOLERANCE * context.pipeline.step_s:
            fix = (
                f"{finding.fix} The loader of {loop.loader.info.name} must speed up too, or it will be the bottleneck."
            )
            finding = msgspec.structs.replace(finding, fix=fix, gain=GainKind.AT_MOST)
    return finding


def detect_attach_findings(context: AttachContext) -> DetectorResults:
    """Detect every finding of an attached job except hangs."""
    if not context.timing.has_data_bottleneck:
        return DetectorResults()
    findings = [
        straggler.detect_attach_straggler_rank(context),
        epoch_startup.detect_attach_epoch_startup(context),
        handoff.detect_attach_slow_handoff(context),
    ]
    wont_help = []
    has_workers = context.loop.worker_count > 0
    has_idle_workers = has_workers and (context.loader.busy_share or 0) < _BUSY_WORKER_THRESHOLD
    if context.breakdown and not has_idle_workers:
        if has_workers and cpu.are_attach_cores_saturated(context):
            wont_help.append(CORES_SATURATED_MESSAGE)
        else:
            findings.append(workers.detect_attach_too_few_workers(context))
        findings += run_detectors(context, ATTACH_DETECTORS).findings
    ranked_findings = rank_findings(findings)
    notes = []
    if not ranked_findings:
        notes.append("Stack samples do not show the cause. 'dldoctor run' or wrap() measures more.")
    return DetectorResults(findings=ranked_findings, wont_help=wont_help, notes=notes)
