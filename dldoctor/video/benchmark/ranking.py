"""Rank video backends by CPU time and recommend one. The Struct fields are the keys of the JSON output."""

import math
from collections.abc import Callable
from enum import StrEnum
from statistics import mean
from typing import NamedTuple

from msgspec import Struct

from dldoctor.video.benchmark.clip_sampling import generate_example_code
from dldoctor.video.benchmark.results import (
    EXACT_BACKEND,
    BackendInfo,
    BenchmarkResult,
    Fault,
    FaultKind,
    ReadMeasurement,
    Recipe,
    Sampling,
    Video,
)
from dldoctor.video.benchmark.timing import is_tie, select_comparable_measurements, summarize_timings

# A smaller speedup does not justify a code change, even if it is statistically significant.
MIN_SPEEDUP = 1.05
# Re-encoding is lossy and takes hours, so it requires a larger speedup.
_MIN_REENCODING_SPEEDUP = 1.5
# A smaller speedup rounds to 1.00x.
_MIN_REPORTED_TRAINING_SPEEDUP = 1.005
_NAIVE_PYAV_BACKEND = "pyav-naive"
# Library name -> the backend that approximates a job's use of it, where the two names differ.
_PROXY_BACKENDS = {"pyav": _NAIVE_PYAV_BACKEND, "decord": "decord-default"}


class BackendStatus(StrEnum):
    CORRECT = "right"
    INCORRECT = "wrong"
    FAILED = "failed"
    SKIPPED = "skipped"
    UNAVAILABLE = "unavailable"


class DecodeProfile(NamedTuple):
    """The decoding cost of a recorded job."""

    library: str
    frames_decoded: float | None  # Per sample.
    decode_share: float
    decode_ms_per_sample: float
    # Maps a decode speedup to the training speedup, or to None if that cannot be predicted.
    predict_training_speedup: Callable[[float], float | None]


class BackendSummary(Struct, kw_only=True):
    name: str
    label: str
    status: BackendStatus
    unavailable: str | None = None
    clips_per_s: float | None = None
    cpu_ms_per_clip: float | None = None
    # The standard deviation between reads of the same clip, as a share of its CPU time.
    spread: float | None = None
    peak_memory_bytes: int | None = None
    # CPU time relative to the fastest correct backend.
    relative_cost: float | None = None
    tied_with_best: bool = False
    faults: list[Fault] = []
    # Speedups relative to the recorded job.
    decode_speedup: float | None = None
    training_speedup: float | None = None

    @property
    def has_decode_gain(self) -> bool:
        return self.decode_speedup is not None and self.decode_speedup >= MIN_SPEEDUP

    @property
    def has_training_gain(self) -> bool:
        return self.training_speedup is not None and self.training_speedup >= _MIN_REPORTED_TRAINING_SPEEDUP


class ReencodingSummary(Struct, kw_only=True):
    recipe: Recipe
    files: int
    cpu_ms_before: float
    cpu_ms_after: float
    speedup: float
    bytes_before: int
    bytes_after: int
    size_ratio: float
    # Speedup of the exact backend on the re-encoded files, relative to the recorded job.
    training_speedup: float | None = None
    worthwhile: bool = False

    @property
    def has_gain(self) -> bool:
        return self.speedup >= MIN_SPEEDUP


class JobDecoderInfo(Struct, kw_only=True):
    library: str
    decode_share: float
    # The backend that approximates the job's decoding code, or None if it was not timed.
    stand_in: str | None


class Recommendation(Struct, kw_only=True):
    backend: str
    label: str
    # Whether the recorded job's decoder is correct, and switching would gain less than MIN_SPEEDUP.
    keep_current: bool
    ties: list[str]
    # Label of each significantly slower backend -> its CPU time relative to the recommended backend.
    speedups: dict[str, float]
    code: str


class BackendComparison(Struct, kw_only=True):
    sampling: Sampling
    videos_found: int
    videos: list[Video]
    unreadable: list[str]
    clips: int
    clips_timed: int
    backends: list[BackendSummary]  # Fastest first.
    reencoding: ReencodingSummary | None
    job: JobDecoderInfo | None
    recommendation: Recommendation | None


def rank_backends(result: BenchmarkResult, profile: DecodeProfile | None = None) -> BackendComparison:
    """Rank the backends in `result`. With the `profile` of a recorded job, also predict that job's speedups."""
    measurements, timed_clip_count = select_comparable_measurements(result.measurements)
    summaries = [_summarize_backend(info, result.faults, measurements.get(info.name)) for info in result.backend_infos]
    summaries.sort(key=_get_sort_key)
    _set_relative_costs(summaries, measurements)
    reencoding = _summarize_reencoding(result)
    job = None
    if profile:
        proxy = _find_proxy_backend(profile.library, summaries)
        if proxy:
            _set_job_speedups(profile, proxy, result.videos, summaries, reencoding)
        proxy_name = proxy.name if proxy else None
        job = JobDecoderInfo(library=profile.library, decode_share=profile.decode_share, stand_in=proxy_name)
    return BackendComparison(
        sampling=result.sampling,
        videos_found=result.videos_found,
        videos=result.videos,
        unreadable=result.unreadable,
        clips=len({measurement.clip for measurement in result.measurements}),
        clips_timed=timed_clip_count,
        backends=summaries,
        reencoding=reencoding,
        job=job,
        recommendation=_recommend_backend(result, summaries, measurements, job),
    )


def _summarize_backend(
    info: BackendInfo, all_faults: list[Fault], measurements: list[ReadMeasurement] | None
) -> BackendSummary:
    faults = [fault for fault in all_faults if fault.backend == info.name]
    summary = BackendSummary(
        name=info.name, label=info.label, status=_get_status(info, faults), unavailable=info.unavailable, faults=faults
    )
    if measurements:
        timings = summarize_timings(measurements)
        summary.cpu_ms_per_clip = timings.cpu_ms_per_clip
        summary.clips_per_s = timings.clips_per_s
        summary.peak_memory_bytes = timings.peak_memory_bytes
        summary.spread = timings.spread
    return summary


def _get_status(info: BackendInfo, faults: list[Fault]) -> BackendStatus:
    if info.unavailable:
        return BackendStatus.UNAVAILABLE
    kinds = {fault.kind for fault in faults}
    if not kinds:
        return BackendStatus.CORRECT
    if kinds & {FaultKind.WRONG_FRAMES, FaultKind.WRONG_PIXELS}:
        return BackendStatus.INCORRECT
    if kinds == {FaultKind.SKIPPED}:
        return BackendStatus.SKIPPED
    return BackendStatus.FAILED


def _get_sort_key(summary: BackendSummary) -> tuple[float, bool]:
    """Order backends by CPU time, followed by the untimed and then the unavailable backends."""
    return summary.cpu_ms_per_clip or math.inf, summary.status == BackendStatus.UNAVAILABLE


def _select_candidates(summaries: list[BackendSummary]) -> list[BackendSummary]:
    """Return the `summaries` that can be recommended: those that are correct and timed."""
    return [summary for summary in summaries if summary.status == BackendStatus.CORRECT and summary.cpu_ms_per_clip]


def _set_relative_costs(summaries: list[BackendSummary], measurements: dict[str, list[ReadMeasurement]]) -> None:
    """Set `relative_cost` and `tied_with_best` on the sorted `summaries`."""
    candidates = _select_candidates(summaries)
    if not candidates:
        return
    best = candidates[0]
    for summary in summaries:
        if summary.cpu_ms_per_clip and best.cpu_ms_per_clip:
            summary.relative_cost = summary.cpu_ms_per_clip / best.cpu_ms_per_clip
            if summary is not best:
                summary.tied_with_best = is_tie(measurements[summary.name], measurements[best.name], MIN_SPEEDUP)


def _summarize_reencoding(result: BenchmarkResult) -> ReencodingSummary | None:
    copies = result.reencode_measurements
    if not result.recipe or not copies:
        return None
    cpu_s_before = mean(copy.cpu_s_before for copy in copies)
    cpu_s_after = mean(copy.cpu_s_after for copy in copies)
    bytes_before = sum(copy.bytes_before for copy in copies)
    bytes_after = sum(copy.bytes_after for copy in copies)
    speedup = cpu_s_before / cpu_s_after
    return ReencodingSummary(
        recipe=result.recipe,
        files=len(copies),
        cpu_ms_before=1e3 * cpu_s_before,
        cpu_ms_after=1e3 * cpu_s_after,
        speedup=speedup,
        bytes_before=bytes_before,
        bytes_after=bytes_after,
        size_ratio=bytes_after / bytes_before,
        worthwhile=speedup >= _MIN_REENCODING_SPEEDUP,
    )


def _find_proxy_backend(library: str, summaries: list[BackendSummary]) -> BackendSummary | None:
    """Return the timed backend that approximates a job that decodes with `library`, if there is one."""
    proxy_name = _PROXY_BACKENDS.get(library.lower(), library.lower())
    for summary in summaries:
        if summary.name == proxy_name and summary.cpu_ms_per_clip is not None:
            return summary
    return None


def _set_job_speedups(
    profile: DecodeProfile,
    proxy: BackendSummary,
    videos: list[Video],
    summaries: list[BackendSummary],
    reencoding: ReencodingSummary | None,
) -> None:
    """Set the speedups of `summaries` and `reencoding` relative to the job, whose cost is estimated from `proxy`."""
    assert proxy.cpu_ms_per_clip is not None
    job_cpu_ms = proxy.cpu_ms_per_clip
    if proxy.name == _NAIVE_PYAV_BACKEND and profile.frames_decoded:  # The job may seek or stop early.
        job_cpu_ms *= min(profile.frames_decoded / mean(video.frames for video in videos), 1)
    # The job's code may be faster than the proxy, and cannot save more time than it spends on decoding.
    job_cpu_ms = min(job_cpu_ms, profile.decode_ms_per_sample or math.inf)
    for summary in summaries:
        if summary.status != BackendStatus.CORRECT or not summary.cpu_ms_per_clip:
            continue
        summary.decode_speedup = 1.0 if summary is proxy else job_cpu_ms / summary.cpu_ms_per_clip
        summary.training_speedup = profile.predict_training_speedup(summary.decode_speedup)
        if reencoding and summary.name == EXACT_BACKEND:
            reencoding.training_speedup = profile.predict_training_speedup(summary.decode_speedup * reencoding.speedup)
            if reencoding.training_speedup and summary.training_speedup:
                additional_speedup = reencoding.training_speedup / max(summary.training_speedup, 1)
                if additional_speedup < MIN_SPEEDUP:
                    reencoding.worthwhile = False


def _recommend_backend(
    result: BenchmarkResult,
    summaries: list[BackendSummary],
    measurements: dict[str, list[ReadMeasurement]],
    job: JobDecoderInfo | None,
) -> Recommendation | None:
    candidates = _select_candidates(summaries)
    if not candidates:
        return None
    baseline_names = {info.name for info in result.backend_infos if info.is_baseline}
    tied_candidates = [summary for summary in candidates if summary is candidates[0] or summary.tied_with_best]
    # In a tie, prefer the exact backend, which is also correct on the files that were not sampled.
    selected = min(tied_candidates, key=lambda summary: (summary.name != EXACT_BACKEND, summary.name in baseline_names))

    speedups = {}
    for summary in summaries:
        if not summary.relative_cost or not selected.relative_cost or summary.relative_cost <= selected.relative_cost:
            continue
        if not is_tie(measurements[summary.name], measurements[selected.name], MIN_SPEEDUP):
            speedups[summary.label] = summary.relative_cost / selected.relative_cost

    job_speedup = selected.training_speedup or selected.decode_speedup
    is_job_decoder_correct = job is not None and any(summary.name == job.stand_in for summary in candidates)
    return Recommendation(
        backend=selected.name,
        label=selected.label,
        keep_current=is_job_decoder_correct and job_speedup is not None and job_speedup < MIN_SPEEDUP,
        ties=[summary.label for summary in tied_candidates if summary is not selected],
        speedups=speedups,
        code=generate_example_code(selected.name, result.sampling),
    )
