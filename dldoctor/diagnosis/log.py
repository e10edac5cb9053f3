"""Diagnose a training log: the verdict, its reliability, and what the log does not show."""

from typing import NamedTuple

from msgspec import Struct

from dldoctor.diagnosis.findings.epoch_startup import detect_log_epoch_startup
from dldoctor.diagnosis.findings.ranking import rank_findings
from dldoctor.diagnosis.findings.sharding import detect_log_unsharded_data
from dldoctor.diagnosis.findings.straggler import detect_log_straggler_rank
from dldoctor.diagnosis.log_notes import format_parsing_notes, format_wait_pattern_notes
from dldoctor.diagnosis.log_statistics import (
    compute_epoch_start_s,
    compute_mean_data_s,
    compute_mean_step_s,
    compute_total_wait_s,
    compute_wait_share,
    count_steps,
    find_outlier_window,
    has_hidden_peer_waits,
)
from dldoctor.diagnosis.verdict import (
    StepTiming,
    compute_step_timing,
    compute_verdict,
    create_inconclusive_timing,
    reject_compute_bound,
)
from dldoctor.formatting import format_duration, format_percent
from dldoctor.records.log import LogRecord
from dldoctor.results import Diagnosis, Transfer, Verdict

_MIN_STEPS = 3
# The logged step time and the step time from timestamps agree if they are within this factor.
_TIMESTAMP_TOLERANCE = 1.25
_RUN_COMMAND = "`dldoctor run train.py ARGS`"


class JobParameters(Struct, frozen=True):
    """Job settings that the user provides because the log lacks them."""

    gpus: int | None = None
    batch_size: int | None = None
    """Per GPU."""
    dataset_size: int | None = None


class LogDiagnosis(Diagnosis, frozen=True, kw_only=True):
    """A diagnosis with the additional fields of a log."""

    format: str | None = None
    ranks_printed: int | None = None
    steps_per_epoch: int | None = None
    epoch_s: float | None = None
    best_epoch_s: float | None = None
    """The epoch time with no data wait."""
    epoch_start_s: float | None = None
    """The wait that one epoch start adds."""


class _CheckedTiming(NamedTuple):
    timing: StepTiming
    notes: list[str]
    has_unlogged_time: bool
    """The timestamps show longer steps than the log prints."""


class _WaitCoverage(NamedTuple):
    is_lower_bound: bool
    notes: list[str]


def diagnose_log(record: LogRecord, job: JobParameters) -> LogDiagnosis:
    """Diagnose the parsed log `record` of a job with the settings `job`."""
    sharding_check = detect_log_unsharded_data(
        record.steps_per_epoch, gpu_count=job.gpus, batch_size=job.batch_size, dataset_size=job.dataset_size
    )
    reason = _get_inconclusive_reason(record)
    if reason:
        timing = create_inconclusive_timing(reason)
        return LogDiagnosis(
            source="log",
            name=record.name,
            verdict=timing.verdict,
            reason=timing.reason,
            findings=rank_findings([sharding_check.finding]),
            notes=[*format_parsing_notes(record), f"{_RUN_COMMAND} measures the wait itself."],
            format=record.format,
            steps_per_epoch=record.steps_per_epoch,
        )

    windows = record.windows
    timing, timestamp_notes, has_unlogged_time = _compute_checked_timing(record)
    hidden_stall_reason = _get_hidden_stall_reason(record)
    if hidden_stall_reason:
        timing = reject_compute_bound(
            timing, f"The log shows little wait, but {hidden_stall_reason}. {_RUN_COMMAND} measures every step."
        )
    coverage = _check_wait_coverage(record, job)

    notes = format_wait_pattern_notes(windows) if timing.has_data_bottleneck else []
    notes += [*format_parsing_notes(record), *timestamp_notes, *coverage.notes]
    if record.caveat and timing.has_data_bottleneck:
        notes.append(record.caveat)
    if sharding_check.note:
        notes.append(sharding_check.note)
    if timing.has_data_bottleneck:
        notes.append(f"A log does not show which stage is slow; {_RUN_COMMAND} does.")

    epoch_s = None
    best_epoch_s = None
    if record.steps_per_epoch and timing.is_conclusive and not has_unlogged_time:
        assert timing.step_s is not None and timing.compute_s is not None
        epoch_s = record.steps_per_epoch * timing.step_s
        best_epoch_s = record.steps_per_epoch * timing.compute_s
    findings = [sharding_check.finding, detect_log_straggler_rank(windows), detect_log_epoch_startup(windows)]
    return LogDiagnosis(
        source="log",
        name=record.name,
        verdict=timing.verdict,
        reason=timing.reason,
        steps=round(count_steps(windows)) if record.has_step_numbers else None,
        step_s=timing.step_s,
        wait_s=timing.wait_s,
        compute_s=timing.compute_s,
        data_wait_share=timing.data_wait_share,
        lost_share=timing.lost_share,
        lower_bound=has_unlogged_time or coverage.is_lower_bound,
        max_speedup=timing.max_speedup,
        transfer=None if record.transfer_s is None else Transfer(ms_per_step=record.transfer_s * 1e3),
        findings=rank_findings(findings),
        notes=notes,
        format=record.format,
        ranks_printed=record.ranks_printed,
        steps_per_epoch=record.steps_per_epoch,
        epoch_s=epoch_s,
        best_epoch_s=best_epoch_s,
        epoch_start_s=compute_epoch_start_s(windows),
    )


def sort_by_lost_share(diagnoses: list[LogDiagnosis]) -> list[LogDiagnosis]:
    """Return `diagnoses` by descending `lost_share`, with the inconclusive ones last."""
    return sorted(diagnoses, key=lambda diagnosis: 1 if diagnosis.lost_share is None else -diagnosis.lost_share)


def _get_inconclusive_reason(record: LogRecord) -> str | None:
    windows = record.windows
    if record.error:
        return record.error
    if not windows and record.validation_line_count and not record.warm_up_line_count:
        return "Its timing lines are all validation or epoch summaries, which do not describe training steps."
    if count_steps(windows) < _MIN_STEPS:
        return "The log ends too soon after the warm-up. Let the job print a few more lines."
    if compute_mean_step_s(windows) <= 0:
        return "Its step times are all printed as 0. Print them with more decimals."
    wait_share = min(compute_wait_share(windows), 1)
    percentage = format_percent(wait_share)
    if not record.has_data_time:
        return f"The log gives no data time. The {percentage} of a step outside GPU work is an upper bound."
    verdict = compute_verdict(wait_share)
    if record.upper_bound_reason and verdict != Verdict.COMPUTE_BOUND:
        return f"{record.upper_bound_reason}, so the {percentage} that it shows is only an upper bound."
    outlier = find_outlier_window(windows)
    if outlier:
        other_windows = [window for window in windows if window is not outlier]
        if compute_verdict(compute_wait_share(other_windows)) != verdict:
            return (
                f"The verdict depends on one outlier, a wait of {format_duration(compute_total_wait_s(outlier))}, "
                "which may be a resume's warm-up or a real stall. "
                "Pipe in the lines after it: `tail -n N LOG | dldoctor logs -`."
            )
    return None


def _compute_checked_timing(record: LogRecord) -> _CheckedTiming:
    """Compute the timing of `record`, and reconcile it with the step time from its timestamps."""
    step_s = compute_mean_step_s(record.windows)
    wait_s = compute_mean_data_s(record.windows)
    timing = compute_step_timing(step_s, wait_s)
    timestamp_step_s = record.timestamp_step_s
    if not timestamp_step_s:
        return _CheckedTiming(timing, [], has_unlogged_time=False)
    mismatch = (
        f"The logged steps take {format_duration(step_s)}, "
        f"but timestamps put the mean at {format_duration(timestamp_step_s)}"
    )
    if step_s > _TIMESTAMP_TOLERANCE * timestamp_step_s:
        compute_s = step_s - wait_s
        timing = compute_step_timing(timestamp_step_s, max(timestamp_step_s - compute_s, 0))
        note = f"{mismatch}: the logged steps coincide with stalls, so timestamps are used."
        return _CheckedTiming(timing, [note], has_unlogged_time=False)
    if timestamp_step_s > _TIMESTAMP_TOLERANCE * step_s:
        note = f"{mismatch}: time is lost between the logged steps, perhaps to data loading."
        timing = reject_compute_bound(timing, note)
        return _CheckedTiming(timing, [note] if timing.is_conclusive else [], has_unlogged_time=True)
    return _CheckedTiming(timing, [], has_unlogged_time=False)


def _get_hidden_stall_reason(record: LogRecord) -> str | None:
    """Return a clause on how the logger of `record` can hide stalls, or None if it cannot."""
    if record.has_medians:
        return "medians hide stalls that occur every few steps"
    if record.has_single_steps and not record.timestamp_step_s:
        return "a stall between two logged steps is not measured"
    return None


def _check_wait_coverage(record: LogRecord, job: JobParameters) -> _WaitCoverage:
    """Check whether `record` can miss waits, in unlogged steps or on unlogged ranks."""
    reasons = []
    hidden_stall_reason = _get_hidden_stall_reason(record)
    if hidden_stall_reason:
        reasons.append(hidden_stall_reason)
    world_size = job.gpus or record.world_size
    if not record.covers_all_ranks:
        if world_size and world_size > record.ranks_printed:
            reasons.append(
                f"the log shows {record.ranks_printed} of {world_size} ranks, and a wait on another counts as compute"
            )
        elif not world_size and record.ranks_printed == 1:
            if has_hidden_peer_waits(record.windows):
                reasons.append("the step time is steady while the wait varies, as when unlogged ranks stall")
            elif not reasons:
                note = "If the job has several ranks, this is one rank's share and so a lower bound."
                return _WaitCoverage(is_lower_bound=False, notes=[note])
    if not reasons:
        return _WaitCoverage(is_lower_bound=False, notes=[])
    return _WaitCoverage(is_lower_bound=True, notes=[f"The share is a lower bound: {'; '.join(reasons)}."])
