"""Statistics over the timed reads of a benchmark."""

import math
from collections import defaultdict
from fractions import Fraction
from statistics import mean, variance
from typing import NamedTuple

from dldoctor.video.benchmark.results import ReadMeasurement

# A backend is timed only if the clips that are common to all timed backends remain at least this share of all clips.
_MIN_COMMON_CLIP_SHARE = Fraction(2, 3)
# Two-sided 95% critical values of Student's t, indexed by degrees of freedom. Larger samples use the last value.
_T_CRITICAL_VALUES = (math.inf, 12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2)


class ComparableMeasurements(NamedTuple):
    by_backend: dict[str, list[ReadMeasurement]]
    clip_count: int


class TimingSummary(NamedTuple):
    cpu_ms_per_clip: float
    clips_per_s: float
    peak_memory_bytes: int
    spread: float | None  # None if no clip was repeated.


def select_comparable_measurements(measurements: list[ReadMeasurement]) -> ComparableMeasurements:
    """Return the `measurements` of the clips that every timed backend read, omitting backends with too few clips."""
    clips_by_backend: dict[str, set[int]] = defaultdict(set)
    for measurement in measurements:
        clips_by_backend[measurement.backend].add(measurement.clip)
    common_clips = {measurement.clip for measurement in measurements}
    min_clip_count = _MIN_COMMON_CLIP_SHARE * len(common_clips)
    by_backend: dict[str, list[ReadMeasurement]] = {}
    for backend_name, clips in sorted(clips_by_backend.items(), key=lambda item: -len(item[1])):
        if len(common_clips & clips) >= min_clip_count:
            common_clips &= clips
            by_backend[backend_name] = []
    for measurement in measurements:
        if measurement.backend in by_backend and measurement.clip in common_clips:
            by_backend[measurement.backend].append(measurement)
    return ComparableMeasurements(by_backend, len(common_clips))


def summarize_timings(measurements: list[ReadMeasurement]) -> TimingSummary:
    """Average one backend's `measurements`. Each clip has equal weight, regardless of its number of repeats."""
    cpu_times_by_clip = defaultdict(list)
    wall_times_by_clip = defaultdict(list)
    for measurement in measurements:
        cpu_times_by_clip[measurement.clip].append(measurement.cpu_s)
        wall_times_by_clip[measurement.clip].append(measurement.wall_s)
    spread = None
    repeated_cpu_times = [times for times in cpu_times_by_clip.values() if len(times) > 1 and any(times)]
    if repeated_cpu_times:
        variance_sum = sum(variance(times) for times in repeated_cpu_times)
        squared_mean_sum = sum(mean(times) ** 2 for times in repeated_cpu_times)
        spread = math.sqrt(variance_sum / squared_mean_sum)
    return TimingSummary(
        cpu_ms_per_clip=1e3 * mean(mean(times) for times in cpu_times_by_clip.values()),
        clips_per_s=1 / mean(mean(times) for times in wall_times_by_clip.values()),
        peak_memory_bytes=max(measurement.peak_memory_bytes for measurement in measurements),
        spread=spread,
    )


def is_tie(measurements: list[ReadMeasurement], other_measurements: list[ReadMeasurement], min_ratio: float) -> bool:
    """Return whether two backends' CPU times differ by less than `min_ratio`, or insignificantly at the 95% level.

    Reads of the same clip in the same round are paired.
    """
    other_by_round = {(other.clip, other.repeat): other.cpu_s for other in other_measurements}
    cpu_times = []
    other_cpu_times = []
    for measurement in measurements:
        other_cpu_s = other_by_round.get((measurement.clip, measurement.repeat))
        if other_cpu_s is not None:
            cpu_times.append(measurement.cpu_s)
            other_cpu_times.append(other_cpu_s)
    pair_count = len(cpu_times)
    if pair_count < 2:
        return True
    ratio = mean(cpu_times) / mean(other_cpu_times)
    residuals = [cpu_s - ratio * other_s for cpu_s, other_s in zip(cpu_times, other_cpu_times, strict=True)]
    relative_standard_error = math.sqrt(variance(residuals) / pair_count) / mean(cpu_times)
    critical_value = _T_CRITICAL_VALUES[min(pair_count, len(_T_CRITICAL_VALUES)) - 1]
    return abs(math.log(ratio)) < max(math.log(min_ratio), critical_value * relative_standard_error)
