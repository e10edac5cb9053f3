"""Read thread states, run-queue delays and CPU times. Most of them are available only on Linux."""

import ctypes
import functools
import math
import os
import platform
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from types import NoneType
from typing import NamedTuple

import psutil

from dldoctor.records.tables import ThreadState
from dldoctor.system.signals import is_from_signal_handler, suppress_errors

if sys.platform != "win32":
    import resource

IDLE_CORES_THRESHOLD = 0.03
"""A process that uses fewer CPU seconds per second than this is idle."""


class _SyscallTable(NamedTuple):
    """System call numbers of one architecture."""

    io: tuple[int, ...]
    """Calls that block on a file or a socket."""
    sleep: tuple[int, ...]
    sched_setattr: int


_SYSCALL_TABLES = {
    "x86_64": _SyscallTable(
        io=(0, 2, 4, 5, 6, 7, 17, 19, 21, 23, 42, 45, 47, 73, 217, 257, 262, 270, 271, 295, 332),
        sleep=(35, 230),
        sched_setattr=314,
    ),
    "aarch64": _SyscallTable(
        io=(32, 48, 56, 61, 63, 65, 67, 69, 72, 73, 79, 80, 203, 207, 212, 291),
        sleep=(101, 115),
        sched_setattr=274,
    ),
}
_SYSCALLS = _SYSCALL_TABLES.get(platform.machine())

# Keyed by the first field of /proc/PID/task/TID/syscall.
_STATE_BY_SYSCALL = {b"running": ThreadState.RUNNING}
if _SYSCALLS:
    _STATE_BY_SYSCALL |= {b"%d" % number: ThreadState.IN_IO for number in _SYSCALLS.io}
    _STATE_BY_SYSCALL |= {b"%d" % number: ThreadState.ASLEEP for number in _SYSCALLS.sleep}
_BLOCKED_OUTSIDE_SYSCALL = b"-1"

_READ_SIZE_BYTES = 64
_PR_SET_TIMERSLACK = 29
_TIMER_SLACK_NS = 1
_TIME_SLICE_NS = 200_000
# struct sched_attr: size, policy, flags, nice, priority, runtime, deadline, period.
_SCHED_ATTR = struct.Struct("IIQiIQQQ")


class ThreadFile:
    """The file /proc/`pid`/task/`native_id`/`name`, kept open because opening costs more than reading."""

    def __init__(self, native_id: int | None, name: str, pid: int | str = "self") -> None:
        self._descriptor: int | None = None
        with suppress_errors(OSError):
            self._descriptor = os.open(f"/proc/{pid}/task/{native_id}/{name}", os.O_RDONLY)
            self._close = functools.partial(os.close, self._descriptor)

    def read_fields(self) -> list[bytes]:
        """Return the leading whitespace-separated fields, or an empty list if the file is unreadable."""
        if self._descriptor is None:
            return []
        try:
            return os.pread(self._descriptor, _READ_SIZE_BYTES, 0).split()
        except OSError as error:
            if is_from_signal_handler(error):
                raise
            return []

    # The finalizer is native: Python would discard an exception that a signal handler raised inside a Python one.
    _close: Callable[[], None] = NoneType
    __del__ = property(attrgetter("_close"))


class ThreadClocks:
    """CPU time and run-queue delay of the thread that constructs it."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self._schedstat = ThreadFile(threading.get_native_id(), "schedstat")
        self.syscall_file = ThreadFile(threading.get_native_id(), "syscall")
        # A main thread is charged for its decoder threads. A background thread shares its process with training.
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._get_cpu_s = time.process_time if is_main_thread else time.thread_time

    def read_totals(self) -> tuple[float, float]:
        """Return cumulative CPU seconds, including child processes, and cumulative run-queue delay in seconds."""
        return self._get_cpu_s() + get_children_cpu_s(), read_queue_delay_s(self._schedstat)


def read_queue_delay_s(schedstat: ThreadFile) -> float:
    """Return the cumulative seconds that the thread of `schedstat` has waited for a core, or NaN if unknown."""
    fields = schedstat.read_fields()
    return int(fields[1]) / 1e9 if fields else math.nan


def read_thread_state(syscall_file: ThreadFile, page_fault_state: ThreadState = ThreadState.IN_IO) -> ThreadState:
    """Return the state of the thread of `syscall_file`.

    `page_fault_state` is returned for a thread in a page fault. On a memory-mapped file that is a read.
    """
    fields = syscall_file.read_fields()
    if not fields or _SYSCALLS is None:
        return ThreadState.UNKNOWN
    if fields[0] == _BLOCKED_OUTSIDE_SYSCALL:
        return page_fault_state
    return _STATE_BY_SYSCALL.get(fields[0], ThreadState.WAITING)


def get_thread_state(pid: int, native_id: int) -> ThreadState:
    """Return the state of thread `native_id` of process `pid`."""
    return read_thread_state(ThreadFile(native_id, "syscall", pid))


def request_low_latency_wakeups() -> None:
    """Reduce the timer slack and the scheduler time slice of the calling thread only."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    # By default every timer, including the wait for the GIL, may expire 50 microseconds late.
    libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(_TIMER_SLACK_NS), 0, 0, 0)
    # Since Linux 6.12, a thread with a short time slice preempts a busy core immediately. Its CPU share is unchanged.
    if _SYSCALLS and os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, _TIME_SLICE_NS, 0, 0)
        libc.syscall(ctypes.c_long(_SYSCALLS.sched_setattr), 0, attributes, 0)


def count_threads() -> int | None:
    """Return the number of threads in this process, including native threads, or None outside Linux."""
    if sys.platform != "linux":
        return None
    return os.stat("/proc/self/task").st_nlink - 2  # A directory has two links plus one per subdirectory.


def count_thread_wakeups() -> int:
    """Return how often the calling thread has blocked, or 0 outside Linux."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def get_children_cpu_s() -> float:
    """Return the cumulative CPU seconds of this process's reaped children."""
    if sys.platform == "win32":
        return 0.0
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def get_process_tree_cpu_s(pid: int) -> float:
    """Return the cumulative CPU seconds of process `pid` and its descendants, both running and reaped."""
    total_s = 0.0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s
