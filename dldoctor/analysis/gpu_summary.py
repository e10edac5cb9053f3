"""Summarize GPU utilization and host-to-device transfer over the ranks of a recorded run."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from dldoctor.analysis.gpu import get_profiler_windows
from dldoctor.analysis.gpu_activity import GpuActivity, Intervals
from dldoctor.analysis.gpu_copies import summarize_site_copies
from dldoctor.analysis.loops import Rank
from dldoctor.analysis.ranks import AlignedRanks
from dldoctor.analysis.steps import Steps
from dldoctor.analysis.summaries import get_window_mask
from dldoctor.records import tables
from dldoctor.records.events import BatchStatistics, CopyTarget, GpuInfo, GpuNotTraced, GpuTraced
from dldoctor.records.run import LoaderRecords, ProcessRecords, Rows
from dldoctor.records.tables import CallFlags, CallKind, CopyFlags
from dldoctor.results import Gpu, Transfer

_MIN_IMAGE_PIXELS = 32 * 32
_MIN_IMAGE_BATCH_DIMENSIONS = 4
# A loop may widen or decode its batch before the copy, but not by this factor.
_MAX_BATCH_GROWTH = 50
_MIN_OFFLOAD_BYTES = 2e8
# A label that takes this many times as long as the call sites encloses other copies, such as torch.as_tensor's.
_LABEL_COVERAGE_RATIO = 2


@dataclass(frozen=True, kw_only=True)
class SuspectedOffload:
    """Copies far larger than the batches, as when FSDP or DeepSpeed offload weights. No loader change helps."""

    copied_bytes_per_step: float
    batch_bytes: float


@dataclass(frozen=True, kw_only=True)
class GpuSummary:
    """The GPU figures of a run. A field is None if it was not measured or does not apply."""

    transfer: Transfer | None = None
    gpu: Gpu | None = None
    offload: SuspectedOffload | None = None
    weight_bytes_per_step: float = 0
    """Copies of parameters and copies inside the model, which `transfer` excludes."""
    untraced_reason: str | None = None
    """The reason that the first rank recorded for not running the profiler."""


def summarize_gpu_usage(job: AlignedRanks) -> GpuSummary:
    """Return the utilization of the first traced rank of `job`, and the transfer of the rank that copies longest."""
    labeled_transfers = []
    traced_transfers = []
    site_transfers = []
    weight_bytes = 0.0
    utilization = None
    for rank, steps in zip(job.ranks, job.steps, strict=True):
        if site_copies := summarize_site_copies(rank.process, steps):
            weight_bytes = max(weight_bytes, site_copies.weight_bytes)
            if site_copies.transfer:
                site_transfers.append((_add_rank_details(site_copies.transfer, rank), rank))
        copies = rank.process.get_rows(tables.COPIES)
        activity = _build_gpu_activity(rank.process, rank.loop.loader)
        if len(steps) < 2 or not (len(copies) or activity):
            continue
        intervals = _get_training_intervals(rank.process, rank.loop.loader, steps)
        if transfer := _summarize_labeled_copies(copies, intervals):
            labeled_transfers.append(_add_rank_details(transfer, rank))
        if activity:
            utilization = utilization or activity.summarize_gpu(job.step_s or float(intervals.seconds.mean()))
            if transfer := activity.summarize_transfer():
                traced_transfers.append((_add_rank_details(transfer, rank), rank))

    transfer = max(labeled_transfers, key=lambda transfer: transfer.ms_per_step, default=None)
    offload = None
    site_ms = max((site_transfer.ms_per_step for site_transfer, _ in site_transfers), default=0)
    if transfer and transfer.ms_per_step > _LABEL_COVERAGE_RATIO * site_ms:
        site_transfers = []
    # The call sites are preferred: they cover the whole run and exclude weights, which a trace cannot distinguish.
    if candidates := site_transfers or ([] if weight_bytes else traced_transfers):
        slowest_transfer, rank = max(candidates, key=lambda pair: pair[0].ms_per_step)
        offload = _detect_offload(slowest_transfer, rank.process)
        if offload is None:
            transfer = slowest_transfer
        elif transfer is None:
            transfer = replace(slowest_transfer, exposed_ms_per_step=None)

    not_traced = job.ranks[0].process.get_last_event(GpuNotTraced)
    return GpuSummary(
        transfer=transfer,
        gpu=_merge_device_info(utilization or Gpu(), job),
        offload=offload,
        weight_bytes_per_step=weight_bytes,
        untraced_reason=not_traced.reason if not_traced else None,
    )


def _merge_device_info(utilization: Gpu, job: AlignedRanks) -> Gpu | None:
    """Return `utilization` with the name and memory of the fullest GPU in `job`, or None if no rank used a GPU."""
    events = [rank.process.get_last_event(GpuInfo) for rank in job.ranks]
    devices = [event for event in events if event]
    if not devices:
        return None
    fullest = max(devices, key=lambda device: device.peak_memory / max(device.total_memory, 1))
    return replace(
        utilization,
        name=fullest.name,
        total_memory_bytes=fullest.total_memory,
        peak_memory_bytes=fullest.peak_memory,
        peak_reserved_bytes=fullest.peak_reserved_memory or None,
    )


def _detect_offload(transfer: Transfer, process: ProcessRecords) -> SuspectedOffload | None:
    """Return both sizes if `transfer` is too large to consist of the batches of `process`."""
    batch_bytes = 0.0
    for loader in process.loaders:
        batch_bytes += max((event.batch_bytes for event in loader.get_worker_events(BatchStatistics)), default=0)
    copied_bytes = transfer.bytes_per_step or 0
    if not batch_bytes or copied_bytes < max(batch_bytes * _MAX_BATCH_GROWTH, _MIN_OFFLOAD_BYTES):
        return None
    return SuspectedOffload(copied_bytes_per_step=copied_bytes, batch_bytes=batch_bytes)


def _get_training_intervals(process: ProcessRecords, loader: LoaderRecords, loop_steps: Steps) -> Intervals:
    """Return the intervals between `delivery_times` that contain neither a validation pass nor the profiler.

    If none qualifies, allow the profiler first and then validation.
    """
    delivery_times = loop_steps.delivery_time
    calls = loader.get_rows(tables.CALLS)
    validation_times = [calls["timestamp"][calls["flags"] & CallFlags.GRAD_OFF > 0]]
    for other_loader in process.loaders:
        if other_loader is not loader:
            other_calls = other_loader.get_rows(tables.CALLS)
            validation_times.append(other_calls["timestamp"][other_calls["kind"] == CallKind.OPENED])
    step_indices = np.searchsorted(delivery_times, np.concatenate(validation_times))
    is_training = np.bincount(step_indices, minlength=len(delivery_times) + 1)[1:-1] == 0

    if loop_steps.is_summary.any():  # A long run has copies only in its sample windows.
        in_window = get_window_mask(loop_steps.is_summary)
        is_training &= in_window[:-1] & in_window[1:]
    steps = Intervals(delivery_times[:-1], delivery_times[1:])
    is_unprofiled = get_profiler_windows(process).compute_overlap(steps) == 0
    for mask in (is_training & is_unprofiled, is_training):
        if mask.any():
            return steps[mask]
    return steps


def _build_gpu_activity(process: ProcessRecords, loader: LoaderRecords) -> GpuActivity | None:
    """Return the GPU activity of the last profiler window that contains a call to `loader`, if any."""
    calls = loader.get_rows(tables.CALLS)
    work = process.get_rows(tables.GPU_WORK)
    if not len(work):
        return None
    for window in reversed(process.get_events(GpuTraced)):
        start_time = window.complete_start_time
        end_time = window.complete_end_time
        request_times = calls["timestamp"][(calls["timestamp"] >= start_time) & (calls["timestamp"] < end_time)]
        if not len(request_times):
            continue
        waits = Intervals.from_rows(calls)
        for other_loader in process.loaders:
            other_calls = other_loader.get_rows(tables.CALLS)
            waits |= Intervals.from_rows(other_calls[other_calls["flags"] & CallFlags.OFF_MAIN_THREAD == 0])
        # The GPU lags the host increasingly during a window, so work is attributed to the step that enqueued it.
        enqueue_times = np.fmin(work["launch_time"], work["timestamp"])
        in_window = (enqueue_times >= start_time) & (enqueue_times < end_time)
        work_end_time = Intervals.from_rows(work[in_window]).ends.max(initial=end_time)
        boundaries = np.r_[start_time, request_times[1:], work_end_time]
        overlaps_steps = (waits.ends >= boundaries[0]) & (waits.starts <= boundaries[-1])
        return GpuActivity(work, waits[overlaps_steps], Intervals(boundaries[:-1], boundaries[1:]), in_window)
    return None


def _summarize_labeled_copies(rows: Rows, steps: Intervals) -> Transfer | None:
    """Return the mean transfer per step from the `copies` table `rows`, or None if no copy in `steps` was timed."""
    rows = rows[steps.contains(rows["timestamp"])]
    timed_copies = rows[np.isfinite(rows["device_s"])]
    copies = rows[rows["flags"] & CopyFlags.LATE_TIME == 0]
    if not len(timed_copies):
        return None
    # Extrapolate from the timed copies to all copies.
    copy_ms = timed_copies["device_s"].astype(float) * 1e3 * len(copies) / len(timed_copies) / len(steps)
    total_ms = float(copy_ms.sum())
    flags = timed_copies["flags"]
    outside_wait = flags & CopyFlags.IN_WAIT == 0
    # CUDA events on another stream or thread do not show whether compute waited for the copy.
    is_exposure_known = not (flags[outside_wait] & CopyFlags.BESIDE_COMPUTE).any()
    exposed_ms = float(copy_ms[outside_wait].sum()) if is_exposure_known else None

    total_bytes = float(copies["bytes"].sum(dtype=float))
    if not total_bytes > 0:  # Also true for NaN.
        return Transfer(ms_per_step=total_ms, exposed_ms_per_step=exposed_ms)
    bytes_per_step = total_bytes / len(steps)
    return Transfer(
        ms_per_step=total_ms,
        exposed_ms_per_step=exposed_ms,
        bytes_per_step=bytes_per_step,
        gb_per_s=bytes_per_step / total_ms / 1e6 if total_ms else None,
        pinned=bool(copies["pinned_bytes"].sum(dtype=float) * 2 > total_bytes),
        blocking=not (flags & CopyFlags.NON_BLOCKING).all(),
    )


def _add_rank_details(transfer: Transfer, rank: Rank) -> Transfer:
    """Return `transfer` with the device and the batch dtype of the `rank` that it was measured on."""
    target = rank.process.get_last_event(GpuInfo) or rank.process.get_last_event(CopyTarget)
    dtype = transfer.dtype if transfer.location else _get_image_dtype(rank.loop.loader)
    return replace(transfer, device=target.device if target else None, dtype=dtype)


def _get_image_dtype(loader: LoaderRecords) -> str | None:
    """Return the dtype of the image or video array that makes up most of a batch of `loader`, if any."""
    events = loader.get_worker_events(BatchStatistics)
    if not events:
        return None
    statistics = events[-1]
    for array in statistics.largest_arrays:
        is_image = len(array.shape) >= _MIN_IMAGE_BATCH_DIMENSIONS and np.prod(array.shape[1:]) >= _MIN_IMAGE_PIXELS
        if is_image and array.bytes * 2 > statistics.batch_bytes:
            return array.dtype
    return None
