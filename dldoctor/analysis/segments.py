"""Split a job's steps into segments of steady throughput, and find a lasting drop in throughput among them."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from dldoctor.analysis.change_points import (
    MIN_LEVEL_RATIO,
    LevelChange,
    Span,
    StepSeries,
    compare_levels,
    create_step_series,
    split_series,
)
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.step_range import StepRange

_MIN_BLOCK_STEPS = 4
# Over less than _SUSTAINED_S, the step time on a shared machine varies by more than MIN_LEVEL_RATIO.
_SUSTAINED_S = 30
_MIN_BRIEF_RATIO = 1.5
_MIN_BRIEF_S = 1
# A drop must add this share to the run's time, unless it has lasted _SUSTAINED_S and continues.
_MIN_ADDED_SHARE = 0.05
# The segment before a drop must have this many steps, or this share of the length of the rest of the run.
_LONG_BASELINE_STEPS = 1000
_MIN_BASELINE_LENGTH_SHARE = 0.1
# A drop is one of a series of bursts if a window of this share of its length elsewhere is mostly as slow.
_RECURRENCE_LENGTH_SHARE = 0.2
_MIN_RECURRENCE_BLOCKS = 2
_RECURRENCE_SLOW_SHARE = 0.7


@dataclass(frozen=True, kw_only=True)
class Slowdown:
    """A drop in throughput that does not recur."""

    before: StepRange
    """The segment that precedes the drop."""
    after: StepRange
    """The steps from the drop until throughput recovered or the run ended."""
    added_s: float
    """The time that `after` took beyond the rate of `before`."""


@dataclass(frozen=True)
class Segmentation:
    segments: list[StepRange]
    slowdown: Slowdown | None = None
    slowest_segment: StepRange | None = None
    """None if there is only one segment."""


def segment_job(job: AlignedRanks) -> Segmentation:
    """Return the segments of the measured steps of `job`, and the slowdown that added the most time."""
    steps = job.steps[0]
    if not len(steps):
        return Segmentation([])
    series = create_step_series(job.duration, steps.count, _get_block_period(job))

    def get_step_number(index: int) -> int:
        row = np.searchsorted(series.edges, index, "right") - 1
        return int(steps.number[row] + index - series.edges[row]) + 1

    def to_step_range(span: Span) -> StepRange:
        return StepRange(get_step_number(span.start), get_step_number(span.stop - 1))

    spans = split_series(series)
    slowdowns = []
    for index, before in enumerate(spans[:-1]):
        if after := _find_slow_span(series, before, spans[index + 1 :]):
            added_s = _compute_added_seconds(series, before, after)
            slowdowns.append(Slowdown(before=to_step_range(before), after=to_step_range(after), added_s=added_s))
    return Segmentation(
        segments=[to_step_range(span) for span in spans],
        slowdown=max(slowdowns, key=lambda slowdown: slowdown.added_s, default=None),
        slowest_segment=to_step_range(max(spans, key=series.compute_mean)) if len(spans) > 1 else None,
    )


def _get_block_period(job: AlignedRanks) -> int:
    """Return the steps in whole rounds of the workers. A starved loop waits only once per round."""
    source = job.slowest_rank.source
    worker_count = max((source.loader.info.num_workers if source else None) or 1, 1)
    return worker_count if 2 * worker_count > _MIN_BLOCK_STEPS else _MIN_BLOCK_STEPS


def _find_slow_span(series: StepSeries, before: Span, later_spans: list[Span]) -> Span | None:
    """Return the initial `later_spans`, merged, if they are a slowdown relative to `before`."""
    change = compare_levels(series, before, later_spans[0])
    if change is None or change.after_s < change.before_s:
        return None
    slow_spans = list(takewhile(lambda span: series.compute_mean(span) > change.midpoint_s, later_spans))
    if not slow_spans:
        return None
    after = Span(before.stop, slow_spans[-1].stop)
    slows_again = any(series.compute_mean(span) > change.midpoint_s for span in later_spans[len(slow_spans) :])
    if slows_again or _is_recurring(series, after, change) or not _is_baseline(series, before, after):
        return None
    return after if _is_significant(series, before, after, change) else None


def _is_baseline(series: StepSeries, before: Span, after: Span) -> bool:
    """Return whether `before` shows the job's earlier rate, instead of a brief fast interval of a noisy job."""
    is_long = before.step_count >= _LONG_BASELINE_STEPS and series.compute_total(before) >= _SUSTAINED_S
    if not is_long and before.step_count < _MIN_BASELINE_LENGTH_SHARE * (series.step_count - before.step_count):
        return False
    return compare_levels(series, before, after) is not None


def _compute_added_seconds(series: StepSeries, before: Span, after: Span) -> float:
    return series.compute_total(after) - series.compute_mean(before) * after.step_count


def _is_significant(series: StepSeries, before: Span, after: Span, change: LevelChange) -> bool:
    """Return whether the drop from `before` to `after` is large and long enough to report."""
    after_s = series.compute_total(after)
    is_sustained = after_s >= _SUSTAINED_S
    # The medians exclude stalls, and the means are the figures that the report shows.
    median_s = float(np.median(series.compute_block_means(after, change.block_size)))
    min_ratio = MIN_LEVEL_RATIO if min(after_s, series.compute_total(before)) >= _SUSTAINED_S else _MIN_BRIEF_RATIO
    if median_s < min_ratio * change.before_s:
        return False
    if series.compute_mean(after) < MIN_LEVEL_RATIO * series.compute_mean(before):
        return False
    added_s = _compute_added_seconds(series, before, after)
    is_costly = added_s >= _MIN_ADDED_SHARE * (series.compute_total(Span(0, series.step_count)) - added_s)
    if after.stop < series.step_count:
        return is_sustained and is_costly
    return is_sustained or (is_costly and after_s >= _MIN_BRIEF_S)


def _is_recurring(series: StepSeries, after: Span, change: LevelChange) -> bool:
    """Return whether the job was also about as slow as in `after` for a comparable time outside it."""
    window_blocks = round(after.step_count * _RECURRENCE_LENGTH_SHARE / change.block_size)
    window_blocks = max(window_blocks, _MIN_RECURRENCE_BLOCKS)
    for span in (Span(0, after.start), Span(after.stop, series.step_count)):
        is_slow = series.compute_block_means(span, change.block_size) > change.midpoint_s
        slow_counts = np.r_[0, np.cumsum(is_slow)]
        window_counts = slow_counts[window_blocks:] - slow_counts[:-window_blocks]
        if window_counts.max(initial=0) >= _RECURRENCE_SLOW_SHARE * window_blocks:
            return True
    return False
