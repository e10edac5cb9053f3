"""Find the steps at which the level of a series of step durations changes.

Everything is computed on the means of blocks of steps, and compared by quantile, so that a stall, a checkpoint or an
epoch start moves no level. Indices count measured steps from 0, and spans are half-open.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dldoctor.records.run import Rows

MIN_LEVEL_RATIO = 1.15
MAX_SEGMENTS = 12
_MIN_SEGMENT_BLOCKS = 6
_MAX_SEARCH_BLOCKS = 4096
_MAX_CANDIDATE_SPLITS = 40
# Two spans are compared at block sizes that divide the shorter one into these many blocks. Small blocks isolate rare
# stalls, and large blocks average out frequent ones.
_COMPARISON_BLOCK_COUNTS = (512, 64, 8)
# Two levels differ if their block means do not overlap, except for this share of each, and by this margin.
_OVERLAP_QUANTILE = 0.1
_SEPARATION_MARGIN = 1.03
_REFINEMENT_BLOCKS = 2
_MIN_DURATION_S = 1e-9


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def step_count(self) -> int:
        return self.stop - self.start


class LevelChange(NamedTuple):
    """The median block means of two spans, in seconds per step, and a block size at which they do not overlap."""

    before_s: float
    after_s: float
    block_size: int

    @property
    def midpoint_s(self) -> float:
        return (self.before_s + self.after_s) / 2


@dataclass(frozen=True, eq=False)
class StepSeries:
    """Cumulative step counts and seconds at the edges of rows, each of which is a step or a summary."""

    edges: Rows
    cumulative_s: Rows
    min_block_size: int

    @property
    def step_count(self) -> int:
        return int(self.edges[-1])

    def compute_total(self, span: Span) -> float:
        """Return the seconds that the steps of `span` took."""
        start_s, stop_s = np.interp(span, self.edges, self.cumulative_s)
        return float(stop_s - start_s)

    def compute_mean(self, span: Span) -> float:
        """Return the mean seconds per step in `span`."""
        return self.compute_total(span) / span.step_count

    def compute_block_means(self, span: Span, block_size: int) -> Rows:
        """Return the mean seconds per step of each complete block of `block_size` steps in `span`."""
        block_edges = np.arange(span.start, span.stop + 1, block_size)
        totals = np.diff(np.interp(block_edges, self.edges, self.cumulative_s))
        means: Rows = np.maximum(totals / block_size, _MIN_DURATION_S)
        return means

    def round_block_size(self, step_count: int) -> int:
        """Round `step_count` down to a positive multiple of `min_block_size`."""
        return max(step_count // self.min_block_size, 1) * self.min_block_size


def create_step_series(durations: Rows, counts: Rows, period: int) -> StepSeries:
    """Return the series of rows of `counts` steps of `durations` seconds. Blocks are multiples of `period` steps."""
    # A summary hides the variation among its steps, so it must not count as several blocks.
    min_block_size = math.ceil(int(counts.max()) / period) * period
    edges = np.r_[0, np.cumsum(counts, dtype=np.float64)]
    return StepSeries(edges, np.r_[0, np.cumsum(durations * counts, dtype=np.float64)], min_block_size)


def split_series(series: StepSeries) -> list[Span]:
    """Partition `series` into at most MAX_SEGMENTS spans, each at a different level than its neighbors."""
    whole = Span(0, series.step_count)
    block_size = series.round_block_size(series.step_count // _MAX_SEARCH_BLOCKS + series.min_block_size)
    levels = np.log(series.compute_block_means(whole, block_size))
    if len(levels) < 2 * _MIN_SEGMENT_BLOCKS:
        return [whole]
    level_sums = np.r_[0, np.cumsum(levels)]

    def to_span(start_block: int, stop_block: int) -> Span:
        return Span(start_block * block_size, whole.stop if stop_block == len(levels) else stop_block * block_size)

    @cache
    def describe_split(start: int, split: int, stop: int) -> tuple[bool, float]:
        change = compare_levels(series, to_span(start, split), to_span(split, stop))
        return change is not None, float(_compute_split_gains(level_sums, start, np.array([split]), stop)[0])

    # Oversplit, then undo the splits that separate no levels. A level in the middle of the run needs two at once.
    block_edges = _propose_splits(level_sums)
    while len(block_edges) > 2:
        splits = [describe_split(*block_edges[index : index + 3]) for index in range(len(block_edges) - 2)]
        weakest = min(splits)
        if weakest[0] and len(splits) < MAX_SEGMENTS:
            break
        del block_edges[splits.index(weakest) + 1]
    spans = [to_span(start, stop) for start, stop in pairwise(block_edges)]
    boundaries = [_refine_boundary(series, before, after, block_size) for before, after in pairwise(spans)]
    return [Span(start, stop) for start, stop in pairwise(sorted({0, *boundaries, whole.stop}))]


def compare_levels(series: StepSeries, before: Span, after: Span) -> LevelChange | None:
    """Return the change of level from `before` to `after`, or None if the variation within them explains it."""
    step_count = min(before.step_count, after.step_count)
    if step_count < series.min_block_size:
        return None
    for block_size in sorted({series.round_block_size(step_count // count) for count in _COMPARISON_BLOCK_COUNTS}):
        before_quantiles = _compute_quantiles(series.compute_block_means(before, block_size))
        after_quantiles = _compute_quantiles(series.compute_block_means(after, block_size))
        fast, slow = sorted([before_quantiles, after_quantiles], key=lambda quantiles: quantiles.median)
        if slow.median >= MIN_LEVEL_RATIO * fast.median and slow.low >= _SEPARATION_MARGIN * fast.high:
            return LevelChange(before_quantiles.median, after_quantiles.median, block_size)
    return None


class _Quantiles(NamedTuple):
    low: float
    median: float
    high: float


def _compute_quantiles(block_means: Rows) -> _Quantiles:
    # np.quantile is several times slower on short arrays.
    positions = np.array([_OVERLAP_QUANTILE, 0.5, 1 - _OVERLAP_QUANTILE]) * (len(block_means) - 1)
    quantiles = np.interp(positions, np.arange(len(block_means)), np.sort(block_means))
    return _Quantiles(*quantiles.tolist())


def _propose_splits(level_sums: Rows) -> list[int]:
    """Return the sorted block edges from binary segmentation of the levels with the cumulative sums `level_sums`."""

    @cache
    def find_best_split(start: int, stop: int) -> tuple[float, int]:
        splits = np.arange(start + _MIN_SEGMENT_BLOCKS, stop - _MIN_SEGMENT_BLOCKS + 1)
        if not len(splits):
            return -1, start
        gains = _compute_split_gains(level_sums, start, splits, stop)
        return float(gains.max()), int(splits[gains.argmax()])

    block_edges = [0, len(level_sums) - 1]
    for _ in range(_MAX_CANDIDATE_SPLITS):
        gain, split = max(find_best_split(start, stop) for start, stop in pairwise(block_edges))
        if gain <= 0:
            break
        block_edges = sorted([*block_edges, split])
    return block_edges


def _compute_split_gains(level_sums: Rows, start: int, splits: Rows, stop: int) -> Rows:
    """Return the reduction in squared error from dividing the blocks from `start` to `stop` at each of `splits`."""
    left_counts = splits - start
    right_counts = stop - splits
    left_means = (level_sums[splits] - level_sums[start]) / left_counts
    right_means = (level_sums[stop] - level_sums[splits]) / right_counts
    gains: Rows = (left_means - right_means) ** 2 * left_counts * right_counts / (stop - start)
    return gains


def _refine_boundary(series: StepSeries, before: Span, after: Span, block_size: int) -> int:
    """Return the row edge near the start of `after` that best separates the levels of `before` and `after`."""
    change = compare_levels(series, before, after)
    assert change is not None
    distance = _REFINEMENT_BLOCKS * block_size
    start, stop = np.searchsorted(series.edges, [after.start - distance, after.start + distance + 1])
    edges = series.edges[start:stop]
    excess_s = series.cumulative_s[start:stop] - change.midpoint_s * edges
    return int(edges[excess_s.argmin() if change.after_s > change.before_s else excess_s.argmax()])
