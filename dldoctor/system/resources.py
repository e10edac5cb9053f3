"""Query the CPU cores and memory available to this process. Linux-only values are None on other platforms."""

import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Container, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import psutil

from dldoctor.system.signals import suppress_errors

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_SHARED_MEMORY_DIRECTORY = "/dev/shm"
# Not every platform reports every field.
_BUSY_CPU_FIELDS = ("user", "nice", "system", "irq", "softirq")
# cgroup v1 reports "no limit" as a number close to 2**63.
_UNLIMITED_MEMORY_THRESHOLD = 2**60


class _MallocInfo(ctypes.Structure):
    """glibc's struct mallinfo2. Only `fordblks`, the total of free heap bytes, is read."""

    _fields_ = (("leading_fields", ctypes.c_size_t * 8), ("fordblks", ctypes.c_size_t), ("keepcost", ctypes.c_size_t))


def get_allowed_cores() -> list[int]:
    """Return the indices of the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(get_host_core_count()))


def get_host_core_count() -> int:
    return os.cpu_count() or 1


def get_busy_cpu_s(cores: Container[int]) -> float:
    """Return the cumulative seconds that all processes and interrupt handlers have run on the CPU indices `cores`."""
    busy_s = 0.0
    for core, cpu_times in enumerate(psutil.cpu_times(percpu=True)):
        if core in cores:
            busy_s += sum(getattr(cpu_times, field, 0) for field in _BUSY_CPU_FIELDS)
    return busy_s


def get_core_quota() -> float | None:
    """Return the smallest CPU quota, in cores, of this process's cgroup and its ancestors, or None if none is set."""
    quotas = []
    for directory in _iter_cgroup_directories("cpu"):
        fields = _read_fields(directory / "cpu.max")
        if not fields:  # cgroup v1
            fields = _read_fields(directory / "cpu.cfs_quota_us") + _read_fields(directory / "cpu.cfs_period_us")
        match fields:
            case [quota_us, period_us] if quota_us.isdecimal():
                quotas.append(int(quota_us) / int(period_us))
    return min(quotas, default=None)


def get_free_memory_bytes() -> int:
    """Return the bytes left before the host or a cgroup limit is exhausted. Reclaimable page cache counts as free."""
    free_bytes = int(psutil.virtual_memory().available)
    for directory in _iter_cgroup_directories("memory"):
        limit = _read_fields(directory / "memory.max") or _read_fields(directory / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal() and int(limit[0]) < _UNLIMITED_MEMORY_THRESHOLD:
            free_bytes = min(free_bytes, int(limit[0]) - _read_unreclaimable_bytes(directory))
    return free_bytes


def get_shared_memory_usage() -> tuple[int, int] | None:
    """Return the used and total bytes of /dev/shm, through which workers send tensors, or None if it is absent."""
    if not os.path.isdir(_SHARED_MEMORY_DIRECTORY):
        return None
    usage = shutil.disk_usage(_SHARED_MEMORY_DIRECTORY)
    return usage.used, usage.total


def get_heap_free_bytes() -> int | None:
    """Return the free bytes in the malloc heap, or None without glibc 2.33 or later."""
    mallinfo2 = _load_mallinfo2()
    return None if mallinfo2 is None else int(mallinfo2().fordblks)


@functools.cache
def _load_mallinfo2() -> Any:
    if sys.platform != "linux":
        return None
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is not None:
        mallinfo2.restype = _MallocInfo
    return mallinfo2


def _read_unreclaimable_bytes(cgroup_directory: Path) -> int:
    """Return the anonymous and shared memory charged to the cgroup at `cgroup_directory`."""
    fields = _read_fields(cgroup_directory / "memory.stat")
    statistics = dict(zip(fields[::2], fields[1::2], strict=False))
    keys = ("anon", "shmem") if "anon" in statistics else ("total_rss", "total_shmem")
    return sum(int(statistics.get(key, 0)) for key in keys)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directory of this process's cgroup for `controller`, then those of its ancestors."""
    for entry in _read_fields(CGROUP_MEMBERSHIP_PATH):
        # An entry is "hierarchy:controllers:path". cgroup v2 lists no controllers.
        controllers, _, path = entry.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            cgroup = PurePosixPath(path.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                yield CGROUP_ROOT / controllers / directory


def _read_fields(path: Path) -> list[str]:
    with suppress_errors(OSError):
        return path.read_text().split()
    return []
