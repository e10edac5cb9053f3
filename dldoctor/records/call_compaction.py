"""Compact the `calls` table of a long run. The writer and the reader share this code.

A step keeps its rows if it is in a sample window, or is among the longest of its block. Windows and blocks are
ranges of step numbers, so they coincide on all ranks. All other steps are summed into `step_summaries` rows.
"""

from dataclasses import dataclass

import numpy as np

from dldoctor.records import tables
from dldoctor.records.run import Rows
from dldoctor.records.tables import CallFlags, CallKind

WINDOW_STEPS = 128
_MIN_PERIOD_STEPS = 1024
# A run has between this many and twice as many sample windows at its final period.
_MIN_WINDOW_COUNT = 64
_BLOCKS_PER_PERIOD = 8
# A wait or compute time is a stall if it exceeds this multiple of the median step.
_STALL_RATIO = 2
_MAX_LONG_WAITS_PER_BLOCK = 4
_MAX_LONG_COMPUTES_PER_BLOCK = 2
_MAX_EPOCH_STARTS_PER_BLOCK = 1
_MEDIAN_STRIDE = 7
_SUMMED_COLUMNS = (
    "step_count",
    "epoch_count",
    "wait",
    "compute",
    "unknown_count",
    "unknown_compute",
    "optimizer_steps",
)


@dataclass(frozen=True)
class SampleWindows:
    """The time intervals in which a loader's other tables keep their rows."""

    starts_inside: bool
    boundaries: Rows
    """The sorted times at which a window starts or ends."""

    def get_mask(self, timestamps: Rows) -> Rows:
        """Return a mask of the `timestamps` that are inside a window."""
        is_inside: Rows = np.searchsorted(self.boundaries, timestamps, "right") % 2 != self.starts_inside
        return is_inside


@dataclass(frozen=True)
class CompactedCalls:
    calls: Rows
    summaries: Rows
    windows: SampleWindows


def compute_period(step_count: int) -> int:
    """Return the steps between sample windows after `step_count` steps. Periods are powers of two, so windows nest."""
    return max(1 << (step_count // _MIN_WINDOW_COUNT).bit_length() >> 1, _MIN_PERIOD_STEPS)


class CallCompactor:
    """Compacts consecutive chunks of one loader's calls. The first and last step of a chunk keep their rows."""

    def __init__(self) -> None:
        self.step_count = 0
        self._is_in_window = True

    def compact(self, calls: Rows, period: int, summaries: Rows | None = None) -> CompactedCalls:
        """Compact `calls` with one window per `period` steps. `summaries` belong to its SUMMARIZED rows."""
        if summaries is None:
            summaries = np.empty(0, tables.STEP_SUMMARIES.dtype)
        kinds = np.ascontiguousarray(calls["kind"])
        last_calls = np.flatnonzero((kinds == CallKind.DELIVERED) | (kinds == CallKind.SUMMARIZED))
        if not len(last_calls):
            return CompactedCalls(calls, summaries, SampleWindows(self._is_in_window, np.empty(0)))
        first_calls = np.r_[0, last_calls[:-1] + 1]
        steps = _describe_steps(calls, kinds, first_calls, last_calls)
        is_delivery = steps["step_count"]
        if not is_delivery.all():  # A placeholder's time is already in its summary.
            steps |= {name: steps[name] * is_delivery for name in _SUMMED_COLUMNS}

        summary_indices = (np.searchsorted(steps["timestamp"], summaries["timestamp"], "right") - 1).clip(0)
        step_counts = steps["step_count"].astype(np.int64)
        np.add.at(step_counts, summary_indices, summaries["step_count"])
        numbers = self.step_count + np.cumsum(step_counts) - step_counts
        self.step_count += int(step_counts.sum())
        in_window = is_delivery & (numbers & (period - 1) < WINDOW_STEPS)
        blocks = numbers // (period // _BLOCKS_PER_PERIOD)
        is_retained = in_window | _get_notable_step_mask(steps, blocks)
        is_retained[[0, -1]] = True
        is_retained &= is_delivery

        starts_group = ~is_retained & np.r_[True, is_retained[:-1] | (blocks[1:] != blocks[:-1])]
        is_retained_call = np.ones(len(calls), bool)
        is_retained_call[: last_calls[-1] + 1] = np.repeat(is_retained, last_calls - first_calls + 1)
        windows = SampleWindows(self._is_in_window, steps["timestamp"][np.diff(in_window, prepend=self._is_in_window)])
        self._is_in_window = bool(in_window[-1])

        # Retained steps form groups too, which avoids copying the columns. Their sums are discarded.
        groups = np.cumsum(starts_group | np.r_[True, is_retained[1:] & ~is_retained[:-1]])
        new_summaries, new_groups = _sum_by_group(steps, groups)
        is_summarized = np.isin(new_groups, groups[starts_group])
        new_summaries = new_summaries[is_summarized]
        if len(summaries):
            combined = np.concatenate([new_summaries, summaries])
            combined_groups = np.r_[new_groups[is_summarized], groups[summary_indices]]
            order = np.lexsort((combined["timestamp"], combined_groups))
            step_counts = combined["step_count"][order]
            has_steps = step_counts > 0
            order = order[has_steps]
            new_summaries, _ = _sum_by_group({name: combined[name][order] for name in steps}, combined_groups[order])
        new_summaries = new_summaries[new_summaries["step_count"] > 0]
        new_summaries = new_summaries[np.argsort(new_summaries["timestamp"], kind="stable")]
        return CompactedCalls(_select_calls(calls, is_retained_call, first_calls[starts_group]), new_summaries, windows)


def _describe_steps(calls: Rows, kinds: Rows, first_calls: Rows, last_calls: Rows) -> dict[str, Rows]:
    """Return the `step_summaries` columns of each step, which consists of the calls from first to last."""
    timestamps = np.ascontiguousarray(calls["timestamp"])
    seconds = calls["seconds"].astype(np.float64)
    flags = np.ascontiguousarray(calls["flags"])
    next_calls = np.minimum(last_calls + 1, len(calls) - 1)
    end_times = timestamps[next_calls]
    compute = np.maximum(end_times - timestamps[last_calls] - seconds[last_calls], 0)
    is_unknown = tables.get_iter_call_mask(calls)[next_calls]
    wait = np.diff(np.cumsum(seconds)[last_calls], prepend=0).clip(0)
    boundary_counts = np.cumsum((kinds == CallKind.OPENED) | (kinds == CallKind.EXHAUSTED), dtype=np.int32)
    graph_flag = np.uint8(CallFlags.BUILT_GRAPH)
    return {
        "timestamp": timestamps[first_calls],
        "end_time": end_times,
        "step_count": kinds[last_calls] == CallKind.DELIVERED,
        "epoch_count": np.diff(boundary_counts[last_calls], prepend=0) > 0,
        "wait": wait,
        "max_wait": wait,
        "compute": compute * ~is_unknown,
        "unknown_count": is_unknown,
        "unknown_compute": compute * is_unknown,
        "optimizer_steps": calls["optimizer_steps"][next_calls],
        "flags": flags[last_calls] & ~graph_flag | flags[next_calls] & graph_flag,
    }


def _get_notable_step_mask(steps: dict[str, Rows], blocks: Rows) -> Rows:
    """Return a mask of the longest stalls and the first epoch start in each of `blocks`."""
    stall_s = _STALL_RATIO * np.median(steps["wait"][::_MEDIAN_STRIDE] + steps["compute"][::_MEDIAN_STRIDE])
    is_notable = np.zeros(len(blocks), bool)
    for column, threshold, max_count in (
        ("wait", stall_s, _MAX_LONG_WAITS_PER_BLOCK),
        ("compute", stall_s, _MAX_LONG_COMPUTES_PER_BLOCK),
        ("epoch_count", 0, _MAX_EPOCH_STARTS_PER_BLOCK),
    ):
        candidates = np.flatnonzero(steps[column] > threshold)
        candidates = candidates[np.lexsort((-steps[column][candidates].astype(float), blocks[candidates]))]
        candidate_blocks = blocks[candidates]
        indices_in_block = np.arange(len(candidates)) - np.searchsorted(candidate_blocks, candidate_blocks)
        is_notable[candidates[indices_in_block < max_count]] = True
    return is_notable


def _sum_by_group(columns: dict[str, Rows], groups: Rows) -> tuple[Rows, Rows]:
    """Return the summaries of the sorted `groups`, and the group of each. Evaluation steps get their own summary."""
    is_evaluation = columns["flags"] & CallFlags.GRAD_OFF.value > 0
    keys = groups * 2 + is_evaluation
    if is_evaluation.any():
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        columns = {name: column[order] for name, column in columns.items()}
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]][: len(keys)])
    summaries = np.zeros(len(starts), tables.STEP_SUMMARIES.dtype)
    summaries["timestamp"] = columns["timestamp"][starts]
    summaries["flags"] = np.bitwise_or.reduceat(columns["flags"], starts)
    for name in ("end_time", "max_wait"):
        summaries[name] = np.maximum.reduceat(columns[name], starts)
    for name in _SUMMED_COLUMNS:
        summaries[name] = np.add.reduceat(columns[name], starts, dtype=summaries.dtype[name])
    return summaries, keys[starts] // 2


def _select_calls(calls: Rows, is_retained: Rows, placeholder_indices: Rows) -> Rows:
    """Return the retained `calls`, and those at `placeholder_indices` as SUMMARIZED rows."""
    indices = np.sort(np.r_[np.flatnonzero(is_retained), placeholder_indices])
    selected: Rows = calls[indices]
    is_placeholder = ~is_retained[indices]
    selected["flags"][is_placeholder & (selected["kind"] == CallKind.OPENED)] |= CallFlags.REPLACES_ITER.value
    selected["kind"][is_placeholder] = CallKind.SUMMARIZED
    selected["seconds"][is_placeholder] = 0
    return selected
