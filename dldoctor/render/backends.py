"""Render a comparison of video backends for the terminal. The HTML template uses the same sentences and cells."""

import os
from collections import Counter
from collections.abc import Iterable

from rich.text import Text

from dldoctor.formatting import format_bytes, format_count, format_percent, format_ratio
from dldoctor.render.screen import create_line, create_paragraph, create_paragraphs, create_table, join_sections
from dldoctor.video.backends import PyAV
from dldoctor.video.benchmark.ranking import (
    MIN_SPEEDUP,
    BackendComparison,
    BackendStatus,
    BackendSummary,
    JobDecoderInfo,
    Recommendation,
    ReencodingSummary,
)
from dldoctor.video.benchmark.results import EXACT_BACKEND, Fault, FaultKind, SamplingPattern

_TABLE_HEADER = ("Backend", "Clips/s", "CPU-ms/clip", "Spread", "Cost", "Peak memory", "Frames")
_TABLE_ALIGNMENT = "<>>>>><"
_MISSING_CELL = "-"
_FAILURE_VERBS = {
    FaultKind.ERROR: "fails",
    FaultKind.CRASH: "crashes",
    FaultKind.TIMEOUT: "hangs",
    FaultKind.MEMORY: "fills memory",
}
_FAULT_VERBS = {
    **_FAILURE_VERBS,
    FaultKind.WRONG_PIXELS: "returns incorrect pixel values",
    FaultKind.SKIPPED: "was skipped",
}
_MAX_LISTED_FAULTS = 2
_MAX_LISTED_VALUES = 3


def render_backend_comparison(comparison: BackendComparison) -> Text:
    fault_lines = create_paragraphs(describe_faults(comparison), "yellow")
    note_lines = create_paragraphs(get_notes(comparison), "dim")
    return join_sections(
        [
            create_paragraphs([describe_videos(comparison), describe_clips(comparison)]),
            _render_table(comparison.backends),
            fault_lines + note_lines,
            _render_reencoding(comparison.reencoding),
            _render_recommendation(comparison),
        ]
    )


def describe_videos(comparison: BackendComparison) -> str:
    videos = comparison.videos
    video_count = format_count(len(videos), "video")
    if comparison.videos_found > len(videos):
        video_count += f" of {comparison.videos_found:,}"
    codecs = _format_most_common(video.codec for video in videos)
    resolutions = _format_most_common(f"{video.width}x{video.height}" for video in videos)
    frame_counts = _format_range(video.frames for video in videos)
    keyframe_intervals = _format_range(video.keyframe_interval for video in videos)
    return f"{video_count}: {codecs}; {resolutions}; {frame_counts} frames; keyframe interval {keyframe_intervals}."


def describe_clips(comparison: BackendComparison) -> str:
    sampling = comparison.sampling
    spacing = f"at stride {sampling.stride}" if sampling.pattern == SamplingPattern.DENSE else "sampled uniformly"
    scale = f"short side {sampling.short_side}" if sampling.short_side else "full size"
    return f"{format_count(comparison.clips, 'clip')} of {format_count(sampling.frames, 'frame')} {spacing}, {scale}."


def format_table_cells(summary: BackendSummary) -> list[str]:
    """Return the cells of `summary` for the columns of `_TABLE_HEADER`."""
    status = _format_status(summary)
    if not summary.cpu_ms_per_clip or not summary.clips_per_s:
        measurement_cells = [_MISSING_CELL] * (len(_TABLE_HEADER) - 2)
        return [summary.label, *measurement_cells, status]
    rate_decimals = 1 if summary.clips_per_s >= 1 else 2
    cpu_decimals = 0 if summary.cpu_ms_per_clip >= 10 else 1
    return [
        summary.label,
        f"{summary.clips_per_s:.{rate_decimals}f}",
        f"{summary.cpu_ms_per_clip:,.{cpu_decimals}f}",
        _MISSING_CELL if summary.spread is None else format_percent(summary.spread),
        _format_relative_cost(summary),
        _MISSING_CELL if summary.peak_memory_bytes is None else format_bytes(summary.peak_memory_bytes),
        status,
    ]


def describe_faults(comparison: BackendComparison) -> list[str]:
    """Return one sentence per backend with faults. It lists the worst fault of each file, largest offset first."""
    sentences = []
    for summary in comparison.backends:
        worst_by_path: dict[str, Fault] = {}
        for fault in sorted(summary.faults, key=lambda fault: -abs(fault.offset or 0)):
            worst_by_path.setdefault(fault.path, fault)
        faults = list(worst_by_path.values())
        if not faults:
            continue
        clauses = [_describe_fault(fault) for fault in faults[:_MAX_LISTED_FAULTS]]
        if omitted_faults := faults[_MAX_LISTED_FAULTS:]:
            clauses.append(f"and on {format_count(len(omitted_faults), 'more file')}")
        sentences.append(f"{summary.label} {'; '.join(clauses)}.")
    return sentences


def get_notes(comparison: BackendComparison) -> list[str]:
    """Return sentences on the limitations of the measurements."""
    notes = []
    if untimed_count := comparison.clips - comparison.clips_timed:
        notes.append(f"The timings exclude {format_count(untimed_count, 'clip')} that some backend did not read.")
    long_videos = [video for video in comparison.videos if video.frames_used < video.frames]
    if long_videos:
        frames_used = _format_range(video.frames_used for video in long_videos)
        notes.append(
            f"Clips come from the first {frames_used} frames of {format_count(len(long_videos), 'long video')}. "
            "The first read of a later frame is slower if the file is not MP4 or MOV."
        )
    if comparison.job:
        notes.append("A run does not record which frames the job samples; set --pattern and --stride to match.")
    if comparison.unreadable:
        notes.append(f"Skipped {format_count(len(comparison.unreadable), 'file')}: {comparison.unreadable[0]}.")
    if len(comparison.videos) + len(comparison.unreadable) < comparison.videos_found:
        notes.append("Frames were validated on this sample only. Increase --seconds to include more videos.")
    return notes


def describe_reencoding(reencoding: ReencodingSummary) -> str:
    recipe = reencoding.recipe
    scale = f"at most {recipe.short_side}p" if recipe.short_side else "the same size"
    settings = f"{scale}, a keyframe every {recipe.keyframe_interval} frames"
    subject = f"Re-encoding {format_count(reencoding.files, 'video')} ({settings})"
    costs = f"from {reencoding.cpu_ms_before:,.0f} to {reencoding.cpu_ms_after:,.0f} CPU-ms per clip"
    if not reencoding.has_gain:
        return f"{subject} gave no speedup: the cost changed {costs}."
    sizes = f"from {format_bytes(reencoding.bytes_before)} to {format_bytes(reencoding.bytes_after)}"
    speedup = format_ratio(reencoding.speedup)
    sentences = [f"{subject} made reading {speedup} faster, {costs}, and changed the size on disk {sizes}."]
    if reencoding.training_speedup:
        training_speedup = format_ratio(reencoding.training_speedup)
        sentences.append(f"With {PyAV.label} on the copies, training would be {training_speedup} faster.")
    if reencoding.worthwhile:
        sentences.append("Re-encoding is lossy, so check accuracy.")
    else:
        sentences.append("The speedup is too small to justify re-encoding.")
    return " ".join(sentences)


def describe_recommendation(comparison: BackendComparison) -> list[str]:
    """Return the headline, followed by sentences on the recorded job's speedups if there is a job."""
    recommendation = comparison.recommendation
    job = comparison.job
    if recommendation is None:
        return ["No backend read these videos correctly, so none is recommended."]
    if job and recommendation.keep_current:
        headline = f"Keep {job.library}: switching would make training less than {MIN_SPEEDUP - 1:.0%} faster."
    else:
        headline = _describe_selected_backend(recommendation)
    if comparison.reencoding and comparison.reencoding.worthwhile:
        # Only the exact backend was measured on the copies.
        uses_exact_backend = recommendation.backend == EXACT_BACKEND and not recommendation.keep_current
        qualifier = "again" if uses_exact_backend else f"with {PyAV.label}"
        headline += f" Re-encode to read {format_ratio(comparison.reencoding.speedup)} faster {qualifier}."
    if job is None:
        return [headline]
    return [headline, *_describe_job_speedups(job, comparison.backends, recommendation.backend)]


def _describe_selected_backend(recommendation: Recommendation) -> str:
    sentences = [f"Use {recommendation.label}."]
    if recommendation.ties:
        sentences.append(f"It ties with {' and '.join(recommendation.ties)}.")
    speedups = list(recommendation.speedups.items())
    if speedups:
        label, speedup = speedups[0]
        sentence = f"It takes {format_ratio(speedup)} less CPU than {label}"
        if len(speedups) > 1:
            label, speedup = speedups[-1]
            sentence += f", and {format_ratio(speedup)} less than {label}"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def _describe_job_speedups(job: JobDecoderInfo, summaries: list[BackendSummary], recommended_name: str) -> list[str]:
    if not job.stand_in:
        return [f"The job decodes with {job.library}, which was not timed, so the speedup is unknown."]
    sentences = []
    # decord is described even if it is not recommended, because PyAV versus decord is the most common question.
    for summary in sorted(summaries, key=lambda summary: summary.name != recommended_name):
        if summary.name in (recommended_name, "decord") and summary.name != job.stand_in and summary.decode_speedup:
            sentences.append(_describe_job_speedup(job, summary))
    return sentences


def _describe_job_speedup(job: JobDecoderInfo, summary: BackendSummary) -> str:
    if summary.decode_speedup is None or not summary.has_decode_gain:
        return f"{summary.label} decodes no faster than the job's {job.library} code."
    gain = f"{summary.label} decodes {format_ratio(summary.decode_speedup)} faster than the job's {job.library} code"
    share = f"decode is {format_percent(job.decode_share)} of the cost"
    if summary.training_speedup is None:
        return f"{gain}, and {share}. The training speedup is unknown."
    if not summary.has_training_gain:
        return f"{gain}, which makes training no faster: {share}, but is not the bottleneck."
    return f"{gain}, which makes training {format_ratio(summary.training_speedup)} faster, because {share}."


def _describe_fault(fault: Fault) -> str:
    file_name = os.path.basename(fault.path)
    if fault.kind == FaultKind.WRONG_FRAMES and fault.index is not None and fault.offset is not None:
        return (
            f"is off by up to {format_count(abs(fault.offset), 'frame')} on {file_name} ({fault.wrong_frames} of "
            f"{fault.checked_frames} incorrect: requested {fault.index}, returned {fault.index + fault.offset})"
        )
    return f"{_FAULT_VERBS[fault.kind]} on {file_name} ({fault.detail})"


def _render_table(summaries: list[BackendSummary]) -> list[Text]:
    rows = [format_table_cells(summary) for summary in summaries if not summary.unavailable]
    lines = create_table(_TABLE_HEADER, rows, _TABLE_ALIGNMENT)
    label_width = max(len(summary.label) for summary in summaries) + 2
    for summary in summaries:
        if summary.unavailable:
            lines += create_paragraph(summary.unavailable, "dim", summary.label.ljust(label_width), " " * label_width)
    return lines


def _render_reencoding(reencoding: ReencodingSummary | None) -> list[Text]:
    if reencoding is None:
        return []
    return create_paragraph(describe_reencoding(reencoding)) + _render_code(reencoding.recipe.command)


def _render_recommendation(comparison: BackendComparison) -> list[Text]:
    headline, *details = describe_recommendation(comparison)
    lines = create_paragraph(headline, "bold") + create_paragraphs(details)
    recommendation = comparison.recommendation
    if recommendation and not recommendation.keep_current:
        lines += [Text(), *_render_code(recommendation.code)]
    return lines


def _render_code(code: str) -> list[Text]:
    return [create_line(line, "cyan") for line in code.splitlines()]


def _format_status(summary: BackendSummary) -> str:
    if summary.status == BackendStatus.INCORRECT:
        return summary.status.upper()
    for fault in reversed(summary.faults):
        if fault.kind in _FAILURE_VERBS:
            return _FAILURE_VERBS[fault.kind]
    return summary.status.value


def _format_relative_cost(summary: BackendSummary) -> str:
    if summary.tied_with_best:
        return "tie"
    if summary.relative_cost is None:
        return _MISSING_CELL
    if summary.relative_cost == 1:
        return "best"
    return format_ratio(summary.relative_cost)


def _format_most_common(values: Iterable[str]) -> str:
    distinct_values = [value for value, _ in Counter(values).most_common()]
    text = ", ".join(distinct_values[:_MAX_LISTED_VALUES])
    if omitted_values := distinct_values[_MAX_LISTED_VALUES:]:
        text += f" and {len(omitted_values)} more"
    return text


def _format_range(values: Iterable[float]) -> str:
    rounded_values = [round(value) for value in values]
    minimum = min(rounded_values)
    maximum = max(rounded_values)
    if minimum == maximum:
        return f"{minimum:,}"
    return f"{minimum:,} to {maximum:,}"
