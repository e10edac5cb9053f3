"""Build the headline and the rows that describe the mean step, for the terminal, HTML and Markdown reports."""

from typing import NamedTuple

from dldoctor.diagnosis.verdict import LARGE_OTHER_SHARE
from dldoctor.formatting import format_duration, format_percent, format_ratio
from dldoctor.render.messages import format_location, has_loader
from dldoctor.results import Diagnosis, Verdict

OTHER_LINES_TITLE = "Lines that are neither input nor model (share of the step)"
SEGMENT_HEADER = ("Steps", "Step time", "Lost to data")

# A lower bound below this share says too little to be reported as "at least".
_MIN_LOWER_BOUND_SHARE = 0.05
# The headline names a part of the lost time only if it is at least this share of the step.
_MIN_NAMED_SHARE = 0.01


class StepPhase(NamedTuple):
    """The mean duration of one phase of a step. `name` is also its CSS class."""

    name: str
    seconds: float


def format_headline(diagnosis: Diagnosis) -> str:
    """Return the sentences that follow the verdict label."""
    if diagnosis.lost_share is None:
        return diagnosis.reason or ""
    sentences = [_describe_lost_time(diagnosis, diagnosis.lost_share)]
    if diagnosis.verdict == Verdict.COMPUTE_BOUND:
        if not diagnosis.lower_bound and not any(finding.speedup for finding in diagnosis.findings):
            sentences.append(f"{'The loader' if has_loader(diagnosis) else 'Input'} is not the bottleneck.")
        sentences += _describe_other_time(diagnosis)
    elif diagnosis.max_speedup is not None:
        fix = "A perfect loader" if has_loader(diagnosis) and not has_preparation(diagnosis) else "Removing that"
        sentences.append(f"{fix} would give {format_ratio(diagnosis.max_speedup)}.")
    return " ".join(sentences)


def get_step_phases(diagnosis: Diagnosis) -> list[StepPhase]:
    """Return the measured phases of the mean step. Their durations sum to `diagnosis.step_s`.

    If the model's time was not measured, "compute" is all that is not lost to data.
    """
    phases = diagnosis.phases
    if phases is None or phases.model_s is None:
        exposed_ms = diagnosis.transfer.exposed_ms_per_step if diagnosis.transfer else None
        transfer_s = None if exposed_ms is None else exposed_ms / 1e3
        durations = {"wait": diagnosis.wait_s, "transfer": transfer_s, "compute": diagnosis.compute_s}
    else:
        durations = {
            "wait": phases.wait_s,
            "prepare": phases.prepare_s,
            "transfer": phases.transfer_s,
            "model": phases.model_s,
            "other": phases.other_s,
        }
    if not has_loader(diagnosis) and not durations["wait"]:
        del durations["wait"]
    return [StepPhase(name, seconds) for name, seconds in durations.items() if seconds is not None]


def build_segment_rows(diagnosis: Diagnosis) -> list[tuple[str, ...]]:
    """Return the cells of each segment in the order of `SEGMENT_HEADER`, or no rows if the throughput was steady."""
    if len(diagnosis.segments) <= 1:
        return []
    rows: list[tuple[str, ...]] = []
    for segment in diagnosis.segments:
        lost_share = "not measured" if segment.lost_share is None else format_percent(segment.lost_share)
        rows.append((f"{segment.first_step:,} to {segment.last_step:,}", format_duration(segment.step_s), lost_share))
    return rows


def has_preparation(diagnosis: Diagnosis) -> bool:
    """Return whether the loop spends enough of the step preparing input for the report to say so."""
    return _get_prepare_share(diagnosis) >= _MIN_NAMED_SHARE


def _get_prepare_share(diagnosis: Diagnosis) -> float:
    if diagnosis.source == "attach":  # It measures shares only, and no transfer.
        return (diagnosis.lost_share or 0) - (diagnosis.data_wait_share or 0)
    if diagnosis.phases and diagnosis.step_s:
        return (diagnosis.phases.prepare_s or 0) / diagnosis.step_s
    return 0


def _describe_lost_time(diagnosis: Diagnosis, lost_share: float) -> str:
    subject = "Training" if diagnosis.host_wait_share is None else "The GPU"
    share = format_percent(lost_share)
    prefix = ""
    if diagnosis.lower_bound and lost_share < _MIN_LOWER_BOUND_SHARE:
        prefix = "As far as this source shows, "
        subject = subject[0].lower() + subject[1:]
    elif diagnosis.lower_bound:
        share = f"at least {share}"

    if not has_preparation(diagnosis):
        return f"{prefix}{subject} waits for data {share} of each step."
    prepare_share = _get_prepare_share(diagnosis)
    wait_share = lost_share - prepare_share
    if wait_share < _MIN_NAMED_SHARE:
        return f"{prefix}{subject} loses {share} of each step to preparing data in the loop."
    return (
        f"{prefix}{subject} loses {share} of each step to data: {format_percent(wait_share)} waiting for it and "
        f"{format_percent(prepare_share)} preparing it in the loop."
    )


def _describe_other_time(diagnosis: Diagnosis) -> list[str]:
    """Return a sentence on the time that is neither input nor model, if it is a large share of the step."""
    phases = diagnosis.phases
    lines = diagnosis.other_lines
    if phases and phases.model_s is not None and diagnosis.step_s:
        other_share = phases.other_s / diagnosis.step_s
    else:
        other_share = sum(line.share for line in lines)
    if not lines and other_share < LARGE_OTHER_SHARE:
        return []
    clause = f"{format_percent(other_share)} of each step is neither input nor model"
    if not lines:
        return [f"{clause}, and too few stack samples show its lines."]
    return [f"{clause}, led by {format_location(lines[0].location) if lines[0].location else lines[0].name}."]
