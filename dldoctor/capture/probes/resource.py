"""Record the CPU, memory and disk use of the training process and its workers, from the monitor thread."""

import math
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import psutil

from dldoctor.capture.record_buffer import RecordSink
from dldoctor.records.tables import USAGE
from dldoctor.system import procfs, resources

# The interval between readings is a share of the run's age: a large one up to the first limit, then a small one.
_EARLY_INTERVAL_SHARE = 0.25
_MAX_EARLY_INTERVAL_S = 3
_INTERVAL_SHARE = 0.05
_MAX_INTERVAL_S = 30
# Measuring private memory walks the page tables, so it gets only this share of the time.
_PRIVATE_MEMORY_TIME_SHARE = 0.0005
_PRIVATE_MEMORY_DELAY_S = 1


@dataclass
class _WorkerUsage:
    is_child: bool = False
    cpu_s: float = 0
    read_bytes: float = 0
    memory_bytes: float = 0


class ResourceProbe:
    def __init__(self, sink: RecordSink) -> None:
        self.new_worker_pids: deque[int] = deque()
        """Any thread may append to this."""
        self._write_row = sink.open_table(USAGE)
        self._process = psutil.Process()
        self._schedstat = procfs.ThreadFile(threading.main_thread().native_id, "schedstat")
        self._cores = resources.get_allowed_cores()
        self._workers: dict[psutil.Process, _WorkerUsage] = {}
        self._exited_workers = _WorkerUsage()
        self._start_time = self._next_time = time.perf_counter()
        self._next_private_memory_time = self._start_time + _PRIVATE_MEMORY_DELAY_S

    def poll(self) -> None:
        """Write a row if one is due."""
        self._add_new_workers()
        now = time.perf_counter()
        if now < self._next_time:
            return
        age_s = now - self._start_time
        early_interval_s = min(age_s * _EARLY_INTERVAL_SHARE, _MAX_EARLY_INTERVAL_S)
        self._next_time = now + min(max(early_interval_s, age_s * _INTERVAL_SHARE), _MAX_INTERVAL_S)
        self._update_workers()
        workers = [self._exited_workers, *self._workers.values()]
        shared_memory = resources.get_shared_memory_usage()
        row = USAGE.pack(
            now,
            time.process_time(),
            procfs.read_queue_delay_s(self._schedstat),
            sum(worker.cpu_s for worker in workers) + procfs.get_children_cpu_s(),
            resources.get_busy_cpu_s(self._cores),
            _read_disk_bytes(self._process) + sum(worker.read_bytes for worker in workers),
            _read_anonymous_memory(self._process),
            sum(worker.memory_bytes for worker in workers),
            self._measure_private_memory(),
            resources.get_free_memory_bytes(),
            shared_memory[0] if shared_memory else math.nan,
        )
        self._write_row(row)

    def _add_new_workers(self) -> None:
        while self.new_worker_pids:
            with suppress(psutil.Error):
                worker = psutil.Process(self.new_worker_pids.popleft())
                self._workers.setdefault(worker, _WorkerUsage(is_child=worker.ppid() == self._process.pid))

    def _update_workers(self) -> None:
        for worker, usage in list(self._workers.items()):
            try:
                times = worker.cpu_times()
                usage.cpu_s = times.user + times.system + times.children_user + times.children_system
                usage.read_bytes = _read_disk_bytes(worker)
                usage.memory_bytes = _read_anonymous_memory(worker)
            except psutil.ZombieProcess:
                continue
            except psutil.Error:
                del self._workers[worker]
                # The kernel adds a reaped child's use to its parent's. A fork server's child keeps its last reading.
                if not usage.is_child:
                    self._exited_workers.cpu_s += usage.cpu_s
                    self._exited_workers.read_bytes += usage.read_bytes

    def _measure_private_memory(self) -> float:
        start_time = time.perf_counter()
        if start_time < self._next_private_memory_time:
            return math.nan
        try:
            private_bytes = sum(worker.memory_full_info().uss for worker in self._workers)
        except psutil.Error:
            return math.nan
        self._next_private_memory_time = start_time + (time.perf_counter() - start_time) / _PRIVATE_MEMORY_TIME_SHARE
        return float(private_bytes)


def _read_anonymous_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _read_disk_bytes(process: psutil.Process) -> float:
    try:
        return float(process.io_counters().read_bytes)
    except AttributeError, ValueError, RuntimeError, FileNotFoundError:  # Not every kernel counts them.
        return math.nan
