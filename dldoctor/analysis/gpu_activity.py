"""Measure idle time, utilization and transfers per step from GPU operations, in a saved trace or a recorded run."""

from dataclasses import dataclass

import numpy as np

from dldoctor.records.run import Rows
from dldoctor.records.tables import GpuWorkKind
from dldoctor.results import Gpu, Transfer

# A trace's clock may place a kernel's start this long before the end of the copy that it waited for.
_CLOCK_JITTER_S = 5e-6
_KERNEL_KINDS = (GpuWorkKind.KERNEL, GpuWorkKind.COLLECTIVE)
_HOST_TO_DEVICE_KINDS = (GpuWorkKind.PINNED_COPY, GpuWorkKind.PAGEABLE_COPY, GpuWorkKind.UNKNOWN_COPY)


@dataclass(frozen=True)
class Intervals:
    """Time intervals in seconds, which may overlap."""

    starts: Rows
    ends: Rows

    @staticmethod
    def from_rows(rows: Rows) -> Intervals:
        """Create intervals from the `timestamp` and `seconds` columns of `rows`."""
        return Intervals(rows["timestamp"], rows["timestamp"] + rows["seconds"])

    def __or__(self, other: Intervals) -> Intervals:
        return Intervals(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Rows | slice) -> Intervals:
        return Intervals(self.starts[index], self.ends[index])

    @property
    def seconds(self) -> Rows:
        return self.ends - self.starts

    def merge_overlaps(self) -> Intervals:
        """Return sorted, disjoint intervals that cover the same time."""
        if not len(self):
            return self
        order = np.argsort(self.starts)
        starts = self.starts[order]
        latest_ends = np.maximum.accumulate(self.ends[order])
        follows_gap = starts[1:] > latest_ends[:-1]
        return Intervals(starts[np.r_[True, follows_gap]], latest_ends[np.r_[follows_gap, True]])

    def compute_overlap(self, steps: Intervals) -> Rows:
        """Return the seconds of each of `steps` that at least one interval covers."""
        if not len(self):
            return np.zeros(len(steps))
        merged = self.merge_overlaps()
        cumulative_s = np.cumsum(merged.seconds)
        boundaries = np.c_[merged.starts, merged.ends].ravel()
        covered_s = np.c_[cumulative_s - merged.seconds, cumulative_s].ravel()
        return np.asarray(np.interp(steps.ends, boundaries, covered_s) - np.interp(steps.starts, boundaries, covered_s))

    def compute_exclusive_overlap(self, other: Intervals, steps: Intervals) -> Rows:
        """Return the seconds of each of `steps` that these intervals cover and `other` does not."""
        return np.asarray(np.maximum((self | other).compute_overlap(steps) - other.compute_overlap(steps), 0))

    def contains(self, times: Rows) -> Rows:
        """Return a mask of the `times` that lie in an interval."""
        merged = self.merge_overlaps()
        return np.asarray(np.searchsorted(merged.starts, times, "right") > np.searchsorted(merged.ends, times, "right"))


class GpuActivity:
    """The GPU operations and the data waits of a sequence of steps."""

    def __init__(self, work: Rows, waits: Intervals, steps: Intervals, selection: Rows | slice = slice(None)) -> None:
        """Attribute `work[selection]` to `steps`. The other rows of `work` can still overlap a copy or a wait."""
        self._work = work[selection]
        self._waits = waits
        self._steps = steps
        compute_work = work[np.isin(work["kind"], (*_KERNEL_KINDS, GpuWorkKind.OTHER_COPY))]
        self._compute_work = compute_work[np.argsort(compute_work["timestamp"])]

    def compute_idle_waits(self) -> Rows:
        """Return the seconds of each step's data wait during which the GPU did not compute."""
        return self._waits.compute_exclusive_overlap(Intervals.from_rows(self._compute_work), self._steps)

    def summarize_gpu(self, step_s: float) -> Gpu:
        """Return kernel time as shares of `step_s`, the step duration without profiler overhead."""

        def compute_share(*kinds: GpuWorkKind) -> float:
            intervals = Intervals.from_rows(self._work[np.isin(self._work["kind"], kinds)])
            return min(float(intervals.compute_overlap(self._steps).mean()) / step_s, 1)

        return Gpu(
            busy_share=compute_share(*_KERNEL_KINDS),  # Like nvidia-smi, count kernels but not copies.
            compute_share=compute_share(GpuWorkKind.KERNEL),
            nccl_share=compute_share(GpuWorkKind.COLLECTIVE),
        )

    def summarize_transfer(self) -> Transfer | None:
        """Return the mean host-to-device transfer per step, or None if the steps contain no copy."""
        is_copy = np.isin(self._work["kind"], _HOST_TO_DEVICE_KINDS)
        copies = self._work[is_copy & self._steps.contains(self._work["timestamp"])]
        total_s = float(copies["seconds"].sum(dtype=float))
        total_bytes = float(copies["bytes"].sum(dtype=float))
        if not total_s:
            return None

        def is_majority(mask: Rows) -> bool:
            return float(copies["seconds"][mask].sum()) * 2 > total_s

        pinned = None
        if not is_majority(copies["kind"] == GpuWorkKind.UNKNOWN_COPY):
            pinned = is_majority(copies["kind"] == GpuWorkKind.PINNED_COPY)
        return Transfer(
            ms_per_step=total_s / len(self._steps) * 1e3,
            exposed_ms_per_step=self._compute_exposed_seconds(copies) * 1e3,
            bytes_per_step=None if np.isnan(total_bytes) else total_bytes / len(self._steps),
            gb_per_s=None if np.isnan(total_bytes) else total_bytes / total_s / 1e9,
            pinned=pinned,
            blocking=is_majority(copies["blocking"]),
        )

    def _compute_exposed_seconds(self, copies: Rows) -> float:
        """Return the mean seconds per step in which `copies` blocked the loop or an already launched kernel."""
        intervals = Intervals.from_rows(copies)
        # Nearly every kernel starts some microseconds after its launch. Only one that starts after a copy ends
        # can have waited for that copy, from its launch onwards.
        earliest_launches = np.minimum.accumulate(np.r_[self._compute_work["launch_time"], np.inf][::-1])[::-1]
        next_kernels = np.searchsorted(self._compute_work["timestamp"], intervals.ends - _CLOCK_JITTER_S)
        block_start_times = earliest_launches[next_kernels]
        is_launched_by_loop = np.isfinite(copies["launch_time"])
        is_synchronous = copies["blocking"] | (copies["kind"] == GpuWorkKind.PAGEABLE_COPY)
        block_start_times[is_launched_by_loop & is_synchronous] = -np.inf

        blocking = Intervals(np.clip(block_start_times, intervals.starts, intervals.ends), intervals.ends)
        compute_or_wait = Intervals.from_rows(self._compute_work) | self._waits
        return round(float(blocking.compute_exclusive_overlap(compute_or_wait, self._steps).mean()), 9)
