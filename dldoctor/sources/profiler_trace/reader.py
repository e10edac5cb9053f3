"""Find trace files and convert them to ProfilerTrace objects."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from dldoctor.errors import InputError
from dldoctor.records.paths import MARKER_FILE
from dldoctor.records.trace import STEPS, WAITS, ProfilerTrace
from dldoctor.sources.profiler_trace.gpu_work import build_gpu_work
from dldoctor.sources.profiler_trace.kineto import (
    KinetoDevice,
    KinetoEvent,
    KinetoThread,
    build_rows,
    coerce_float,
    decode_file,
)

_COMPLETE_EVENT_PHASE = "X"
_GPU_OPERATION_CATEGORIES = {"kernel", "memcpy", "gpu_memcpy", "memset", "gpu_memset"}
_API_CALL_CATEGORIES = {"runtime", "cuda_runtime", "cuda_driver"}
_STEP_PATTERN = re.compile(r"ProfilerStep#(\d{1,18})$")
# torch's annotation for a DataLoader, and Lightning's for any iterable.
_WAIT_PATTERN = re.compile(r"enumerate\(DataLoader\)#|\[pl\].*\.train_dataloader_next$")
_CUDA_DEVICE_TYPE = 1


@dataclass
class _EventGroups:
    """A trace's complete events, grouped by role."""

    gpu_operations: list[KinetoEvent] = field(default_factory=list)
    api_calls: list[KinetoEvent] = field(default_factory=list)
    steps: list[KinetoEvent] = field(default_factory=list)
    waits: list[KinetoEvent] = field(default_factory=list)
    host_event_counts: Counter[tuple[object, object]] = field(default_factory=Counter)
    """Keyed by (pid, tid)."""


def find_trace_files(path: Path) -> list[Path]:
    """Return `[path]` if it has a trace's suffix or, for a directory, the files of tensorboard_trace_handler."""
    if path.is_dir():
        return sorted([*path.glob("*.pt.trace.json"), *path.glob("*.pt.trace.json.gz")])
    if path.name.lower().endswith((".json", ".gz")) and path.name != MARKER_FILE:
        return [path]
    return []


def read_trace(path: Path) -> ProfilerTrace:
    """Read the trace in `path`. Raise InputError if it is unreadable or has no profiler events."""
    file = decode_file(path)
    groups = _group_events(file.events)
    if not (groups.gpu_operations or groups.host_event_counts):
        raise InputError(f"{path} contains no profiler events; profile at least one complete training step")

    relevant_events = itertools.chain(groups.gpu_operations, groups.api_calls, groups.steps, groups.waits)
    origin_us = min((event.start_us for event in relevant_events), default=0)
    training_thread = _find_training_thread(groups)
    steps = [event for event in groups.steps if event.thread == training_thread]
    waits = [event for event in groups.waits if event.thread == training_thread]
    operation_counts = Counter(map(_get_device_id, groups.gpu_operations))
    active_devices = [device for device in file.devices if str(device.id) in operation_counts]
    busiest_device = max(active_devices, key=lambda device: operation_counts[str(device.id)], default=KinetoDevice())
    return ProfilerTrace(
        name=str(path),
        origin_s=file.base_time_ns / 1e9 + origin_us / 1e6,
        steps=build_rows(STEPS, steps, origin_us, number=[int(event.name.split("#")[1]) for event in steps]),
        waits=build_rows(WAITS, waits, origin_us),
        gpu_work=build_gpu_work(groups.gpu_operations, groups.api_calls, origin_us, training_thread),
        loader_in_background=bool(groups.waits) and not waits,
        loader_in_process=_is_single_process_loader(waits),
        rank=file.distributed.rank,
        world_size=file.distributed.world_size,
        host=file.host_name,
        device_count=len(operation_counts),
        gpu_name=busiest_device.name,
        total_memory=busiest_device.total_memory,
        peak_memory=_compute_peak_memory(file.events),
    )


def _group_events(events: list[KinetoEvent]) -> _EventGroups:
    groups = _EventGroups()
    for event in events:
        if event.phase != _COMPLETE_EVENT_PHASE or event.duration_us < 0 or not math.isfinite(event.end_us):
            continue
        category = (event.category or "").lower()
        if category in _GPU_OPERATION_CATEGORIES:
            groups.gpu_operations.append(event)
        elif category in _API_CALL_CATEGORIES:
            groups.api_calls.append(event)
        elif not category.startswith("gpu_"):  # GPU annotations duplicate the host's annotations.
            groups.host_event_counts[event.pid, event.tid] += 1
            if _STEP_PATTERN.match(event.name):
                groups.steps.append(event)
            elif _WAIT_PATTERN.match(event.name):
                groups.waits.append(event)
    return groups


def _find_training_thread(groups: _EventGroups) -> KinetoThread | None:
    """Return the thread with the most host events among those that marked a step or, if none did, called a loader."""
    candidates = groups.steps or groups.waits
    if not candidates:
        return None
    return max(candidates, key=lambda event: groups.host_event_counts[event.pid, event.tid]).thread


def _get_device_id(operation: KinetoEvent) -> str:
    """Return the device that ran `operation`: its "device" argument, or its pid if it has none."""
    if operation.args.device is None:
        return str(operation.pid)
    return str(operation.args.device)


def _is_single_process_loader(waits: list[KinetoEvent]) -> bool:
    """Return whether the annotations in `waits` that name an iterator class all show num_workers=0."""
    annotations = {event.name for event in waits if "#" in event.name}
    return bool(annotations) and all("_SingleProcess" in annotation for annotation in annotations)


def _compute_peak_memory(events: list[KinetoEvent]) -> int | None:
    """Return the peak allocated GPU memory in bytes, or None if `events` has no GPU memory events."""
    memory_args = [event.args for event in events if event.name == "[memory]"]
    totals = [coerce_float(args.allocated_bytes) for args in memory_args if args.device_type == _CUDA_DEVICE_TYPE]
    return max((int(total) for total in totals if total > 0), default=None)
