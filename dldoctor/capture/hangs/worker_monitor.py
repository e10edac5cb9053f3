"""Monitor an iterator's worker processes: collect their records, request stack snapshots, and record abnormal exits."""

import os
import re
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from dldoctor.capture import torch_internals
from dldoctor.capture.hangs.stack_responder import POLL_INTERVAL_S, DumpTrigger, parse_messages
from dldoctor.capture.hangs.thread_snapshot import ThreadSnapshot, capture_thread_snapshot
from dldoctor.capture.probes.step import StepProbe
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.shared_memory.buffer import HAS_MESSAGE_LOG, SharedBuffer
from dldoctor.records.events import HangContext, LoaderInfo, WorkerFailed, WorkerState
from dldoctor.stacks.builder import FrameLocation, is_waiting_for_indices
from dldoctor.system import resources

_RESPONSE_TIMEOUT_S = 3 * POLL_INTERVAL_S
_RESPONSE_POLL_S = 0.1
_DUMP_TIMEOUT_S = 3
_DUMP_POLL_S = 0.25
_MAX_DUMPS = 3
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_WORKER_EXCEPTION = re.compile(r"Caught (\w+) in DataLoader worker process (\d+)")
# A worker that is still running, that ended normally, or that was terminated with the whole job.
_NORMAL_EXIT_CODES = {None, 0, *(-getattr(signal, name, 0) for name in ("SIGTERM", "SIGINT", "SIGHUP"))}

type _Worker = BaseProcess | threading.Thread


class BlockedProcess(NamedTuple):
    state: WorkerState
    snapshot: ThreadSnapshot


class WorkerMonitor:
    """Monitors the workers of `iterator`, which belongs to `probe`, and forwards their records to `sink`."""

    def __init__(self, iterator: Any, probe: StepProbe, worker_count: int, sink: RecordSink) -> None:
        self.probe = probe
        self.buffer = SharedBuffer(worker_count)
        self._sink = sink
        self._slots = [self.buffer.get_slot(worker_id) for worker_id in range(worker_count)]
        self._rings = [self.buffer.get_ring(worker_id) for worker_id in range(worker_count)]
        self._iterator = weakref.ref(iterator)
        self._processes: list[_Worker] = []
        self._failed_worker_ids: set[int] = set()
        self._has_recorded_exception = False
        self._dropped_count = 0
        self._lock = threading.RLock()  # Never held during file I/O.

    @property
    def is_iterator_freed(self) -> bool:
        return self._iterator() is None

    @property
    def max_fetch_s(self) -> float:
        return max(slot.max_fetch_s for slot in self._slots)

    def refresh_processes(self) -> list[_Worker]:
        """Return the worker processes. Call it once they have started, to keep them after the iterator is freed."""
        if not self._processes:
            self._processes = torch_internals.get_worker_processes(self._iterator())
        return self._processes

    def get_pids(self) -> list[int]:
        """Return the pid of each worker that has started. That of a worker thread is this process's."""
        return list(filter(None, map(_get_pid, self.refresh_processes())))

    def collect_records(self) -> bool:
        """Forward the workers' records. Return False if a full ring dropped any since the previous call."""
        with self._lock:
            for ring in self._rings:
                for file_name, data in ring.drain().items():
                    self._sink.open_file(file_name)(data)
            previous_count = self._dropped_count
            self._dropped_count = sum(ring.dropped_count for ring in self._rings)
            return self._dropped_count == previous_count

    def record_exits(self, can_reap: bool = False) -> None:
        """Record the workers that exited abnormally. See `_get_exit_code` for `can_reap`."""
        with self._lock:
            for worker_id, process in enumerate(self.refresh_processes()):
                exit_code = _get_exit_code(process, can_reap)
                if exit_code not in _NORMAL_EXIT_CODES and worker_id not in self._failed_worker_ids:
                    self._failed_worker_ids.add(worker_id)
                    event = self._create_failure_event(self._slots[worker_id].read_state(_get_pid(process) or 0))
                    event.exit_code = exit_code
                    self._sink.write_event(event)

    def record_exception(self, error: BaseException) -> None:
        """Record the cause of `error`, which next() raised. torch re-raises a worker's error without its sample."""
        self.record_exits(can_reap=True)
        match = _WORKER_EXCEPTION.search(str(error.args[:1]))
        if match is None or self._has_recorded_exception:
            return
        for message in parse_messages(self.buffer.read_log()):
            if message.failed_state and (message.error_type, str(message.failed_state.worker)) == match.groups():
                self._has_recorded_exception = True
                event = self._create_failure_event(message.failed_state)
                event.error = message.error_type
                event.out_of_shared_memory = message.out_of_shared_memory
                self._sink.write_event(event)
                return

    def find_blocked_workers(self, wait_s: float, can_signal: bool) -> list[BlockedProcess]:
        """Return the workers that have been on one task for much of the loop's `wait_s`.

        With `can_signal`, a worker that does not respond is made to dump its stack.
        """
        if not HAS_MESSAGE_LOG:
            return []
        has_threads = any(isinstance(worker, threading.Thread) for worker in self.refresh_processes())
        snapshots = {} if has_threads else self._request_snapshots()
        candidates = []
        dump_count = 0
        for slot, process in zip(self._slots, self.refresh_processes(), strict=False):
            pid = _get_pid(process)
            if pid is None or _get_exit_code(process, can_reap=False) is not None:
                continue
            state = slot.read_state(pid)
            snapshot = snapshots.get(pid)
            fetch_s = slot.current_fetch_s
            if isinstance(process, threading.Thread):
                snapshot = capture_thread_snapshot(process.ident)
            if (snapshot and is_waiting_for_indices(snapshot.locations)) or (fetch_s and fetch_s < wait_s / 2):
                continue
            if snapshot is None and can_signal and dump_count < _MAX_DUMPS:
                dump_count += 1
                snapshot = self._dump_stack(pid)
                state.holds_gil = snapshot is not None
            candidates.append(BlockedProcess(state, snapshot or ThreadSnapshot()))
        # A worker that neither fetches nor responds may only be slow to start.
        confirmed = [worker for worker in candidates if worker.state.is_fetching or worker.snapshot.locations]
        return sorted(confirmed, key=lambda worker: not worker.state.is_fetching) or candidates

    def _create_failure_event(self, state: WorkerState) -> WorkerFailed:
        info = self.probe.info
        context = describe_hang_context(info, has_monitor=True)
        return WorkerFailed(timestamp=time.perf_counter(), loader_id=info.loader_id, state=state, context=context)

    def _request_snapshots(self) -> dict[int, ThreadSnapshot]:
        """Return the snapshots of the workers that respond in time, by pid."""
        request_id = self.buffer.request_snapshots()
        deadline = time.monotonic() + _RESPONSE_TIMEOUT_S
        snapshots: dict[int, ThreadSnapshot] = {}
        while len(snapshots) < self.buffer.worker_count and time.monotonic() < deadline:
            time.sleep(_RESPONSE_POLL_S)
            for message in parse_messages(self.buffer.read_log()):
                if message.snapshot and message.request_id == request_id:
                    snapshots[message.pid] = message.snapshot
        return snapshots

    def _dump_stack(self, pid: int) -> ThreadSnapshot | None:
        """Signal the responder thread of worker `pid`, which interrupts none of the job's system calls."""
        initial_log = self.buffer.read_log()
        triggers = {
            message.pid: message.dump_trigger for message in parse_messages(initial_log) if message.dump_trigger
        }
        trigger = triggers.get(pid)
        if trigger is None or not _can_handle_signal(pid, trigger):
            return None
        with suppress(OSError):
            os.kill(trigger.native_thread_id, trigger.signal_number)
        dump = b""
        deadline = time.monotonic() + _DUMP_TIMEOUT_S
        while time.monotonic() < deadline:
            time.sleep(_DUMP_POLL_S)
            previous_dump = dump
            dump = self.buffer.read_log()[len(initial_log) :]
            if dump == previous_dump and b"File" in dump:
                break
        main_thread_text = dump.decode("unicode_escape", "replace").rpartition("(most recent call first)")[2]
        frames = reversed(_DUMPED_FRAME.findall(main_thread_text))
        locations = [FrameLocation(function, file, int(line)) for file, line, function in frames]
        return ThreadSnapshot(locations) if locations else None


def describe_hang_context(info: LoaderInfo, has_monitor: bool) -> HangContext:
    """Return the facts that distinguish the known causes of a hang in the loader of `info`."""
    has_workers = bool(info.num_workers)
    return HangContext(
        forked=has_workers and info.start_method == "fork",
        pyav_in_parent="av" in sys.modules,
        shared_memory=resources.get_shared_memory_usage(),
        workers_unmonitored=has_workers and not (has_monitor and HAS_MESSAGE_LOG),
    )


def _get_pid(worker: _Worker) -> int | None:
    return os.getpid() if isinstance(worker, threading.Thread) else worker.pid


def _get_exit_code(process: _Worker, can_reap: bool) -> int | None:
    """Return the exit code of `process`. Reaping it before torch does would change the error that torch raises."""
    if isinstance(process, threading.Thread):
        return None if process.is_alive() else 0
    if hasattr(os, "waitid"):
        with suppress(ChildProcessError):  # It is already reaped, or a fork server's child.
            status = os.waitid(os.P_PID, process.pid or 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if status is None:
                return None
            return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
    return process.exitcode if can_reap else None


def _can_handle_signal(pid: int, trigger: DumpTrigger) -> bool:
    """Return whether the thread of `trigger` exists in `pid`, is not stopped, and has a handler for the signal."""
    try:
        status = Path(f"/proc/{pid}/task/{trigger.native_thread_id}/status").read_text(errors="replace")
    except OSError:
        return False
    fields = dict(re.findall(r"^(State|SigCgt|SigBlk):\s+(\w+)", status, re.MULTILINE))
    handled_mask = int(fields.get("SigCgt", "0"), 16) & ~int(fields.get("SigBlk", "0"), 16)
    return fields.get("State") in ("R", "S") and bool(handled_mask >> (trigger.signal_number - 1) & 1)
