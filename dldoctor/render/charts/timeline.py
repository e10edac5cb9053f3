"""Build the timeline of a rank's steps and batches. A long run is reduced to segments around bookmarked steps."""

import numpy as np
from msgspec import Struct

from dldoctor.analysis.loops import Rank
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.steps import Steps
from dldoctor.analysis.summaries import get_window_mask
from dldoctor.records.run import Rows
from dldoctor.render.charts.links import UNLINKED, LinkedBatches, link_batches

_MAX_PAGE_STEPS = 4_000
_MIN_VIEWPORT_STEPS = 14
_VIEWPORT_STEPS_PER_WORKER = 3
# These limit the batches that overlap a segment but belong to none of its steps, such as validation batches.
_EXTRA_BATCHES_PER_STEP = 3
_EXTRA_BATCHES_PER_SEGMENT = 500


class Bookmark(Struct):
    """A step that the page has a button for. Step numbers start at 1."""

    name: str
    step: int


class TimelineSegment(Struct, kw_only=True):
    """Consecutive steps and the batches that overlap them. Times are seconds since the start of training.

    The `batch_*` arrays have one element per batch, and the others one element per step.
    """

    first_step: int
    request_time: Rows
    delivery_time: Rows
    end_time: Rows
    wait_s: Rows
    """The wait that the verdict uses: with GPU timing, only the part in which the GPU was idle."""
    epoch: Rows
    batch_worker_id: Rows
    batch_start_time: Rows
    batch_end_time: Rows
    batch_collate_s: Rows
    batch_sample_count: Rows
    batch_step: Rows
    """The number of the step that consumed the batch, or 0 if it is unknown."""


class TimelineChart(Struct, kw_only=True):
    """The timeline of one rank."""

    rank: int
    step_count: int
    included_step_count: int
    viewport_step_count: int
    worker_ids: list[int]
    in_process: bool
    """The loader has num_workers=0."""
    in_order: bool
    bookmarks: list[Bookmark]
    """The page opens at the first bookmark."""
    segments: list[TimelineSegment]


def build_timeline(job: AlignedRanks, rank: Rank, max_steps: int = _MAX_PAGE_STEPS) -> TimelineChart:
    """Return the timeline of `rank`, with at most `max_steps` steps. All ranks of `job` get the same bookmarks."""
    steps = rank.loop.steps
    source = rank.source
    worker_ids = sorted(source.loader.workers) if source else []
    viewport_step_count = max(_MIN_VIEWPORT_STEPS, _VIEWPORT_STEPS_PER_WORKER * len(worker_ids))
    bookmarks = _select_bookmarks(job.slowest_rank.loop.steps, job.warm_up_step_count, viewport_step_count)
    step_ranges = _select_step_ranges(bookmarks, steps, max_steps)
    batches = link_batches(rank)
    time_origin = compute_time_origin(job, rank)
    return TimelineChart(
        rank=rank.process.rank,
        step_count=steps.step_count,
        included_step_count=sum(map(len, step_ranges)),
        viewport_step_count=viewport_step_count,
        worker_ids=worker_ids,
        in_process=source is not None and not source.loader.info.num_workers,
        in_order=source is None or source.loader.info.in_order,
        bookmarks=bookmarks,
        segments=[_build_segment(steps, batches, step_range, time_origin) for step_range in step_ranges],
    )


def compute_time_origin(job: AlignedRanks, rank: Rank) -> float:
    """Return the start of training in seconds on the clock of the host of `rank`.

    The clock of another host is aligned with that of the slowest rank's host by the end times of their steps.
    """
    steps = job.steps[_find_ranks_on_same_host(job, rank)[0]]
    reference_steps = job.steps[_find_ranks_on_same_host(job, job.slowest_rank)[0]]
    if steps is reference_steps or not len(steps):
        return _find_first_request_time(job, rank)
    # All ranks end a step at the same time, regardless of which one waited for its batch.
    end_times = steps.delivery_time + steps.compute
    reference_end_times = reference_steps.delivery_time + reference_steps.compute
    clock_offset_s = float(np.median(end_times - reference_end_times))
    return _find_first_request_time(job, job.slowest_rank) + clock_offset_s


def _find_ranks_on_same_host(job: AlignedRanks, rank: Rank) -> list[int]:
    """Return the indices into `job.ranks` of the ranks on the host of `rank`."""
    return [index for index, peer in enumerate(job.ranks) if peer.process.info.host == rank.process.info.host]


def _find_first_request_time(job: AlignedRanks, rank: Rank) -> float:
    """Return the earliest time at which a rank on the host of `rank` requested a batch."""
    request_times = []
    for index in _find_ranks_on_same_host(job, rank):
        steps = job.ranks[index].loop.steps
        request_times.append(float(steps.delivery_time[0] - steps.host_wait[0]))
    return min(request_times)


def _select_bookmarks(steps: Steps, warm_up_step_count: int, viewport_step_count: int) -> list[Bookmark]:
    start = Bookmark("Start", 1)
    if len(steps) <= warm_up_step_count + viewport_step_count:
        return [start]
    # Windows are ranked by wall-clock time, so that one with a validation pass or a checkpoint is not the median.
    window_durations = np.diff(steps.delivery_time[warm_up_step_count::viewport_step_count])
    windows = np.argsort(window_durations, kind="stable")
    if steps.is_summary.any():
        summary_counts = np.cumsum(~get_window_mask(steps.is_summary))[warm_up_step_count::viewport_step_count]
        is_sampled = np.diff(summary_counts)[windows] == 0
        windows = windows[is_sampled] if is_sampled.any() else windows
    median_window = int(windows[(len(windows) - 1) // 2])
    typical_index = warm_up_step_count + median_window * viewport_step_count + viewport_step_count // 2
    single_waits = np.where(steps.is_summary, 0, steps.wait)
    longest_wait_index = warm_up_step_count + int(single_waits[warm_up_step_count:].argmax())
    indices = {"Typical": typical_index, "Longest wait": longest_wait_index}
    epoch_starts = steps.epoch_starts[~steps.is_summary[steps.epoch_starts]]
    if len(epoch_starts) > 1:
        indices["New epoch"] = int(epoch_starts[len(epoch_starts) // 2])
    return [*(Bookmark(name, int(steps.number[index]) + 1) for name, index in indices.items()), start]


def _select_step_ranges(bookmarks: list[Bookmark], steps: Steps, max_steps: int) -> list[range]:
    """Return sorted, disjoint ranges of single steps' rows around `bookmarks`, with at most `max_steps` in total."""
    if len(steps) <= max_steps and not steps.is_summary.any():
        return [range(len(steps))]
    limits = np.r_[-1, np.flatnonzero(steps.is_summary), len(steps)]
    step_ranges: list[range] = []
    for step in sorted(bookmark.step for bookmark in bookmarks):
        index = int(np.searchsorted(steps.number, step - 1, "right")) - 1
        if steps.is_summary[index]:
            continue
        limit_index = int(np.searchsorted(limits, index))
        min_start = int(limits[limit_index - 1]) + 1
        max_stop = int(limits[limit_index])
        length = min(max_steps // len(bookmarks), max_stop - min_start)
        start = min(max(index + 1 - length // 2, min_start), max_stop - length)
        stop = start + length
        if step_ranges and start <= step_ranges[-1].stop:
            start = step_ranges.pop().start
        step_ranges.append(range(start, stop))
    return step_ranges


def _build_segment(all_steps: Steps, batches: LinkedBatches, step_range: range, time_origin: float) -> TimelineSegment:
    steps = all_steps[step_range.start : step_range.stop]
    delivery_times = steps.delivery_time - time_origin
    next_delivery_times = np.append(delivery_times[1:], np.inf)
    end_times = (delivery_times + steps.compute).clip(max=next_delivery_times)
    # `host_wait` includes the wait for a second training loader, which occurs later in the step.
    previous_end_times = np.append(-np.inf, end_times[:-1])
    request_times = (delivery_times - steps.host_wait).clip(min=previous_end_times)

    batch_start_times = batches.rows["timestamp"] - time_origin
    batch_end_times = batch_start_times + batches.rows["wall"]
    is_consumed = (batches.step_index >= step_range.start) & (batches.step_index < step_range.stop)
    overlaps_segment = (batch_start_times < end_times[-1]) & (batch_end_times > request_times[0])
    extra_indices = np.flatnonzero(overlaps_segment & ~is_consumed)
    max_extra_count = _EXTRA_BATCHES_PER_STEP * len(steps) + _EXTRA_BATCHES_PER_SEGMENT
    extra_indices = extra_indices[np.argsort(batch_start_times[extra_indices])][:max_extra_count]

    batch_indices = np.union1d(np.flatnonzero(is_consumed), extra_indices)
    rows = batches.rows[batch_indices]
    step_indices = batches.step_index[batch_indices]
    return TimelineSegment(
        first_step=int(steps.number[0]) + 1,
        request_time=request_times,
        delivery_time=delivery_times,
        end_time=end_times,
        wait_s=steps.wait,
        epoch=all_steps.epoch_numbers[step_range.start : step_range.stop],
        batch_worker_id=batches.worker_id[batch_indices],
        batch_start_time=batch_start_times[batch_indices],
        batch_end_time=batch_end_times[batch_indices],
        batch_collate_s=np.minimum(rows["collate"], rows["wall"]),
        batch_sample_count=rows["samples"],
        batch_step=np.where(step_indices == UNLINKED, 0, all_steps.number[step_indices] + 1),
    )
