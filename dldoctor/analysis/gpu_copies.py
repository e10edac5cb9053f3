"""Summarize the host-to-device copies that were timed at their call sites."""

from dataclasses import dataclass

import numpy as np

from dldoctor.analysis.gpu import get_profiler_windows
from dldoctor.analysis.gpu_activity import Intervals
from dldoctor.analysis.steps import Steps
from dldoctor.records import tables
from dldoctor.records.events import CopySite
from dldoctor.records.run import ProcessRecords, Rows
from dldoctor.records.tables import Phase, SiteCopyKind
from dldoctor.results import Location, Transfer

_TIME_TOLERANCE_S = 1e-6


@dataclass(frozen=True, kw_only=True)
class SiteCopies:
    """The copies of one rank's mean timed step."""

    transfer: Transfer | None
    """The copies of input, or None if there were none."""
    delay_s_by_phase: dict[Phase, float]
    """The part of each phase's device time that the copies and their timing account for."""
    weight_bytes: float


def summarize_site_copies(process: ProcessRecords, steps: Steps) -> SiteCopies | None:
    """Return the copies of `process` during `steps`, or None if the call sites were not monitored."""
    rows, step_count = _select_timed_steps(process, steps)
    if not step_count:
        return None
    copies = rows[rows["kind"] == SiteCopyKind.INPUT_COPY]
    weight_bytes = float(rows["bytes"][rows["kind"] == SiteCopyKind.WEIGHT_COPY].sum(dtype=float)) / step_count
    total_s = float(copies["device_s"].sum(dtype=float))
    if not total_s:
        return SiteCopies(transfer=None, delay_s_by_phase=dict.fromkeys(Phase, 0.0), weight_bytes=weight_bytes)

    def is_majority(mask: Rows) -> bool:
        return float(copies["device_s"][mask].sum(dtype=float)) * 2 > total_s

    exposed_s_by_phase = _compute_exposed_seconds(rows, total_s, step_count, float(steps.wait.mean()))
    is_exposure_known = not is_majority(np.isnan(copies["exposed_s"]))
    total_bytes = float(copies["bytes"].sum(dtype=float))
    site_ids, site_indices = np.unique(copies["site"], return_inverse=True)
    slowest_id = site_ids[np.bincount(site_indices, copies["device_s"]).argmax()]
    site = next((site for site in process.get_events(CopySite) if site.id == slowest_id), None)
    transfer = Transfer(
        ms_per_step=total_s / step_count * 1e3,
        exposed_ms_per_step=sum(exposed_s_by_phase.values()) * 1e3 if is_exposure_known else None,
        bytes_per_step=total_bytes / step_count,
        gb_per_s=total_bytes / total_s / 1e9,
        pinned=is_majority(copies["pinned"]),
        blocking=is_majority(copies["blocking"]),
        dtype=site.dtype if site and site.is_image else None,
        location=Location(site.file, site.line) if site and site.file else None,
    )
    overhead_s = np.bincount(copies["phase"], copies["overhead_s"], len(Phase)) / step_count
    delay_s_by_phase = {phase: exposed_s_by_phase[phase] + float(overhead_s[phase]) for phase in Phase}
    return SiteCopies(transfer=transfer, delay_s_by_phase=delay_s_by_phase, weight_bytes=weight_bytes)


def _select_timed_steps(process: ProcessRecords, steps: Steps) -> tuple[Rows, int]:
    """Return the SITE_COPIES rows of the completely recorded `steps`, and the number of those steps."""
    rows = process.get_rows(tables.SITE_COPIES)
    if not len(rows) or not len(steps):
        return rows, 0
    last_start_time = rows["timestamp"][rows["kind"] == SiteCopyKind.STEP].max(initial=-np.inf)
    # A step runs from one request to the next. The last timed step may have copies that are still queued.
    start_times = steps.delivery_time - steps.host_wait
    next_start_times = np.r_[start_times[1:], np.inf]
    end_times = (steps.delivery_time + steps.compute).clip(max=next_start_times)
    intervals = Intervals(start_times, end_times)
    is_complete = intervals.ends <= last_start_time
    is_unprofiled = is_complete & (get_profiler_windows(process).compute_overlap(intervals) == 0)
    intervals = intervals[is_unprofiled if is_unprofiled.any() else is_complete]
    if not len(intervals):
        return rows, 0
    # Timestamps are compared with a tolerance, because `host_wait` and `compute` have single precision.
    indices = np.searchsorted(intervals.starts, rows["timestamp"] + _TIME_TOLERANCE_S, "right") - 1
    is_selected = (indices >= 0) & (rows["timestamp"] + _TIME_TOLERANCE_S < intervals.ends[indices])
    timed_indices = np.unique(indices[is_selected & (rows["kind"] == SiteCopyKind.STEP)])
    return rows[is_selected & np.isin(indices, timed_indices)], len(timed_indices)


def _compute_exposed_seconds(rows: Rows, copy_s: float, step_count: int, wait_s: float) -> dict[Phase, float]:
    """Return the seconds per step by which `rows` delayed the GPU, beyond the loader's wait of `wait_s` per step."""
    seconds = np.bincount(rows["phase"], np.nan_to_num(rows["exposed_s"]), len(Phase))
    # A stream may also wait for a prefetcher's preprocessing, so the total is limited to the copy time `copy_s`.
    seconds = seconds * min(copy_s / (seconds.sum() or 1), 1) / step_count
    seconds[Phase.WAIT] = max(seconds[Phase.WAIT] - wait_s, 0)
    return {phase: float(seconds[phase]) for phase in Phase}
