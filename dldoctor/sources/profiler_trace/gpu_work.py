"""Build the `gpu_work` table by correlating a trace's GPU operations with the CUDA API calls that queued them."""

import math
import re
from collections import Counter, defaultdict

import numpy as np

from dldoctor.records.run import Rows
from dldoctor.records.tables import GPU_WORK, GpuWorkKind
from dldoctor.sources.profiler_trace.kineto import KinetoEvent, KinetoThread, build_rows, coerce_float

_BLOCKING_COPY_PATTERN = re.compile(r"(cuda|hip)Memcpy(WithStream)?$")
_SYNCHRONIZE_PATTERN = re.compile(r"(cuda|hip)(?P<scope>Stream|Device)Synchronize")
_COLLECTIVE_PATTERN = re.compile(r"(void )?[nr]ccl", re.IGNORECASE)
_HOST_TO_DEVICE_KINDS = (GpuWorkKind.PINNED_COPY, GpuWorkKind.PAGEABLE_COPY, GpuWorkKind.UNKNOWN_COPY)
# A thread that launches less than this share of the kernels is a prefetch thread.
_BACKGROUND_LAUNCH_SHARE_THRESHOLD = 0.02


def build_gpu_work(
    operations: list[KinetoEvent], api_calls: list[KinetoEvent], origin_us: float, training_thread: KinetoThread | None
) -> Rows:
    """Return one GPU_WORK row for each of `operations`, with times in seconds after `origin_us`."""
    api_calls = sorted(api_calls, key=lambda call: call.start_us)
    correlation_ids = np.array([operation.correlation_id for operation in operations])
    kinds = np.array([_classify_operation(operation) for operation in operations])

    launch_times_us = _interpolate_launch_times(correlation_ids, api_calls, origin_us)
    launch_times_us = np.minimum(launch_times_us, [operation.start_us for operation in operations])
    is_background = np.isin(correlation_ids, _find_background_copy_ids(api_calls, training_thread))
    launch_times_us[is_background & np.isin(kinds, _HOST_TO_DEVICE_KINDS)] = np.nan

    return build_rows(
        GPU_WORK,
        operations,
        origin_us,
        launch_time=(launch_times_us - origin_us) / 1e6,
        kind=kinds,
        bytes=[coerce_float(operation.args.bytes) for operation in operations],
        blocking=np.isin(correlation_ids, _find_blocking_copy_ids(api_calls, operations)),
    )


def _classify_operation(operation: KinetoEvent) -> GpuWorkKind:
    if operation.name.startswith("Memcpy HtoD"):
        if "Pinned" in operation.name:
            return GpuWorkKind.PINNED_COPY
        if "Pageable" in operation.name:
            return GpuWorkKind.PAGEABLE_COPY
        return GpuWorkKind.UNKNOWN_COPY
    if (operation.category or "").lower() != "kernel":
        return GpuWorkKind.OTHER_COPY
    if _COLLECTIVE_PATTERN.match(operation.name):
        return GpuWorkKind.COLLECTIVE
    return GpuWorkKind.KERNEL


def _interpolate_launch_times(correlation_ids: Rows, api_calls: list[KinetoEvent], origin_us: float) -> Rows:
    """Return the launch time in microseconds for each of `correlation_ids`, or `origin_us` if it is unknown.

    Kineto omits some types of launch call. The ids increase with time, so the neighboring calls give an estimate.
    """
    points = sorted((call.correlation_id, call.start_us) for call in api_calls if call.correlation_id >= 0)
    if not points:
        points = [(math.inf, origin_us)]
    known_ids, known_times_us = np.array(points).T
    launch_times_us = np.interp(correlation_ids, known_ids, known_times_us, left=origin_us)
    return np.asarray(np.nan_to_num(launch_times_us, nan=origin_us))


def _find_background_copy_ids(api_calls: list[KinetoEvent], training_thread: KinetoThread | None) -> list[float]:
    """Return the correlation ids of the copies that a prefetch thread queued."""
    launch_counts = Counter(call.thread for call in api_calls if "Launch" in call.name)
    launch_count_threshold = launch_counts.total() * _BACKGROUND_LAUNCH_SHARE_THRESHOLD
    copy_calls = [call for call in api_calls if "Memcpy" in call.name and call.thread != training_thread]
    return [call.correlation_id for call in copy_calls if launch_counts[call.thread] < launch_count_threshold]


def _find_blocking_copy_ids(api_calls: list[KinetoEvent], operations: list[KinetoEvent]) -> list[float]:
    """Return the correlation ids of the copies that the host waited for. `api_calls` must be sorted by start time."""
    copies = {operation.correlation_id: operation for operation in operations if operation.name.startswith("Memcpy")}
    blocking_ids = []
    # Per thread, the copies queued since its last kernel launch or synchronization.
    pending_by_thread: dict[KinetoThread, list[KinetoEvent]] = defaultdict(list)
    for call in api_calls:
        pending_copies = pending_by_thread[call.thread]
        if _BLOCKING_COPY_PATTERN.match(call.name):
            blocking_ids.append(call.correlation_id)
        elif call.correlation_id in copies:
            pending_copies.append(copies[call.correlation_id])
        elif match := _SYNCHRONIZE_PATTERN.match(call.name):
            awaited_copies = _select_awaited_copies(pending_copies, call, is_device_wide=match["scope"] == "Device")
            blocking_ids.extend(copy.correlation_id for copy in awaited_copies)
            pending_copies.clear()
        if "Launch" in call.name:
            pending_copies.clear()
    return blocking_ids


def _select_awaited_copies(
    pending_copies: list[KinetoEvent], synchronize_call: KinetoEvent, is_device_wide: bool
) -> list[KinetoEvent]:
    """Return the `pending_copies` that `synchronize_call` waits for.

    A blocking .to() is an asynchronous copy followed by a stream synchronization, so it also waits for the unfinished
    copies ahead of it on that stream.
    """
    if not pending_copies:
        return []
    if is_device_wide:
        return [copy for copy in pending_copies if synchronize_call.start_us < copy.end_us]
    *earlier_copies, last_copy = pending_copies
    unfinished_copies = [copy for copy in earlier_copies if synchronize_call.start_us < copy.end_us]
    same_stream_copies = [copy for copy in unfinished_copies if copy.args.stream == last_copy.args.stream]
    return [*same_stream_copies, last_copy]
