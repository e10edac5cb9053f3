"""Detect `slow-validation` by running the training loader's detectors on each validation loader."""

from dldoctor.analysis.loops import get_loader_location
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.run import RunAnalysis
from dldoctor.analysis.validation import ValidationAnalysis, analyze_validation
from dldoctor.diagnosis.findings import catalog
from dldoctor.diagnosis.findings.costs import format_location_suffix
from dldoctor.diagnosis.findings.runner import detect_run_findings
from dldoctor.diagnosis.run_summary import collect_slow_samples, summarize_loader
from dldoctor.diagnosis.verdict import PARTLY_DATA_BOUND_THRESHOLD, compute_step_timing
from dldoctor.formatting import format_duration, format_percent
from dldoctor.records.run import Run
from dldoctor.results import Finding, GainKind

# A fix with a predicted gain is preferred to one with only an upper bound if it saves this share of that bound.
_MIN_PREDICTED_SAVING_RATIO = 0.5


def detect_slow_validation(run: Run, job: AlignedRanks) -> list[Finding]:
    """Return a finding for each validation loader of `job` whose wait is a large part of the epoch."""
    return [
        _create_finding(validation)
        for validation in analyze_validation(run, job)
        if validation.wait_s >= PARTLY_DATA_BOUND_THRESHOLD * validation.epoch_s
    ]


def _create_finding(validation: ValidationAnalysis) -> Finding:
    analysis = validation.analysis
    loader_info = analysis.job.slowest_rank.loop.loader.info
    location = get_loader_location(loader_info)
    evidence = (
        f"Validation takes {format_duration(validation.pass_s)} of each {format_duration(validation.epoch_s)} epoch, "
        f"and waits for data {format_percent(validation.wait_s / validation.pass_s)} of that time."
    )
    cause = _find_top_cause(analysis)
    if cause is None or cause.speedup is None:
        return catalog.REDUCE_VALIDATION.create_finding(evidence + _format_top_line(analysis), location=location)
    evidence += f" {cause.evidence}"
    if cause.location in (None, location):
        evidence += _format_top_line(analysis)
    if cause.gain == GainKind.AT_MOST:
        evidence += " The gain is an upper bound."
    return catalog.advise_slow_validation(cause.fix).create_finding(
        evidence,
        speedup=validation.compute_epoch_speedup(cause.speedup),
        location=cause.location or location,
        gain=GainKind.PER_EPOCH,
    )


def _find_top_cause(analysis: RunAnalysis) -> Finding | None:
    """Return the finding that shortens the steps of `analysis` most, preferring a prediction to an upper bound."""
    timing = compute_step_timing(analysis.job.step_s, analysis.job.wait_s)
    results = detect_run_findings(
        analysis,
        timing,
        loader=summarize_loader(analysis, timing.step_s),
        slow_samples=collect_slow_samples(analysis),
        transfer=None,
        on_gpu=False,
    )
    causes = [finding for finding in results.findings if finding.speedup and finding.gain != GainKind.PER_EPOCH]
    if not causes:
        return None
    min_saved_share = _MIN_PREDICTED_SAVING_RATIO * _compute_saved_share(causes[0])
    for cause in causes:
        if cause.gain == GainKind.PREDICTED and _compute_saved_share(cause) >= min_saved_share:
            return cause
    return causes[0]


def _compute_saved_share(finding: Finding) -> float:
    """Return the share of the step time that the fix of `finding` removes."""
    return 1 - 1 / (finding.speedup or 1)


def _format_top_line(analysis: RunAnalysis) -> str:
    """Return a sentence on the costliest line, with a leading space, or "" if no line was measured."""
    lines = analysis.breakdown.rank_lines() if analysis.breakdown else []
    if not lines:
        return ""
    line = lines[0]
    return f" `{line.name}`{format_location_suffix(line.location)} is {format_percent(line.share)} of a sample's cost."
