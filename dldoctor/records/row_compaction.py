"""Compact the tables other than `calls`, and the events that workers repeat. The writer and the reader share this."""

import heapq
import re
from collections import Counter

import numpy as np

from dldoctor.records import tables
from dldoctor.records.run import Rows

TOTALS_TABLES = {tables.BATCHES: tables.BATCH_TOTALS, tables.LABELS: tables.LABEL_TOTALS}
"""Maps a table to the one that holds the sums of its omitted rows."""
STACK_TABLES = (tables.STACK_SAMPLES, tables.LOOP_SAMPLES, tables.SETUPS.stack_samples, tables.GAPS.stack_samples)
"""The tables whose rows have a `weight`, so that a subset can represent all."""

# The stride between the retained events of one type is their count so far divided by this.
_EVENT_STRIDE_DIVISOR = 128
_MAX_STACK_DEFINITIONS = 10_000
_SLOWEST_SAMPLE_COUNT = 32
_TAG_PATTERN = re.compile(rb'"type": ?"(\w+)"')
_STACK_ID_PATTERN = re.compile(rb'"id": ?(\d+)')
_SECONDS_PATTERN = re.compile(rb'"seconds": ?(\d+(?:\.\d+)?(?:e-?\d+)?)')


def sum_omitted_rows(table: tables.Table, rows: Rows, is_omitted: Rows) -> Rows:
    """Return the sums of the omitted `rows` as one row of the totals table of `table`, or no row if there are none."""
    totals = np.zeros(int(is_omitted.any()), TOTALS_TABLES[table].dtype)
    if not len(totals):
        return totals
    totals["timestamp"] = rows["timestamp"][is_omitted.argmax()]
    for name, _ in TOTALS_TABLES[table].dtype[1:]:
        values = np.ascontiguousarray(rows[name])
        is_summed = is_omitted & (values >= 0) & np.isfinite(values)
        total = float(values.sum(where=is_summed, dtype=np.float64))
        if name == "hooked" and not np.array_equal(is_summed, is_omitted):
            # Some format 1 runs time the decoder calls of only some batches.
            timed_wall_s = float(rows["wall"].sum(where=is_summed, dtype=np.float64))
            total = total * totals["wall"][0] / timed_wall_s if timed_wall_s else np.nan
        totals[name] = total
    return totals


def merge_phase_rows(rows: Rows, group_size: int) -> Rows:
    """Return the `phases` rows with each `group_size` consecutive ones summed into one."""
    starts = np.arange(0, len(rows), group_size)
    merged: Rows = rows[starts]
    for name, _ in tables.PHASES.dtype[1:]:
        merged[name] = np.add.reduceat(rows[name], starts)
    return merged


def scale_stack_samples(rows: Rows, retained_share: float) -> Rows:
    """Return the stack sample `rows`, which are `retained_share` of all, weighted to represent the omitted ones too."""
    scaled = rows.copy()
    scaled["weight"] /= retained_share
    return scaled


class EventFilter:
    """Selects a number of a loader's or worker's events that grows with the logarithm of their count.

    Each stack definition is retained once, and a slow sample always if it is among the slowest so far.
    """

    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._stack_ids: set[bytes] = set()
        self._slowest_seconds = [0.0] * _SLOWEST_SAMPLE_COUNT

    def should_retain(self, line: bytes) -> bool:
        """Return whether to retain the JSON `line`."""
        match = _TAG_PATTERN.search(line)
        tag = match[1] if match else b""
        if tag == b"StackSeen" and (match := _STACK_ID_PATTERN.search(line)):
            if match[1] in self._stack_ids or len(self._stack_ids) >= _MAX_STACK_DEFINITIONS:
                return False
            self._stack_ids.add(match[1])
            return True
        if tag == b"SlowSampleSeen" and (match := _SECONDS_PATTERN.search(line)):
            seconds = float(match[1])
            if heapq.heappushpop(self._slowest_seconds, seconds) < seconds:
                return True
        count = self._counts[tag]
        self._counts[tag] += 1
        # An odd stride does not select the same worker of a round-robin each time.
        return count % (count // _EVENT_STRIDE_DIVISOR | 1) == 0
