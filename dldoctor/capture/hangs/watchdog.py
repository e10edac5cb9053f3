"""Detect, while it happens, that a batch is taking far longer than its loader's earlier batches."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from dldoctor.capture.hangs.thread_snapshot import capture_thread_snapshot
from dldoctor.capture.hangs.worker_monitor import BlockedProcess, WorkerMonitor, describe_hang_context
from dldoctor.capture.probes.step import StepProbe
from dldoctor.capture.threads import get_native_id
from dldoctor.records.events import MAX_BATCH_INDICES, HangDetected, WorkerState
from dldoctor.records.tables import ThreadState
from dldoctor.stacks.builder import StackBuilder, find_last_frame_in_file
from dldoctor.stacks.patterns import FETCHER_FILE
from dldoctor.system import procfs

# A wait is a hang once it exceeds these multiples of the longest earlier wait and of the longest earlier start-up.
_WAIT_FACTOR = 10
_STARTUP_FACTOR = 3
# A longer interval between two checks means that the whole process was suspended, as by Ctrl-Z.
_MAX_CHECK_INTERVAL_S = 3
_GIL_HANDOVER_S = 0.01
# A thread in these modules waits for a person, or for another rank, which may be saving a checkpoint.
_IGNORED_MODULES = ("bdb", "pdb", "pydevd", "_pydevd", "torch.distributed.distributed_c10d")


@dataclass
class HangTimeouts:
    """Minimum waits, in seconds. A first batch may fill a shuffle buffer or build an index, so it gets longer."""

    batch_s: float = 10
    first_batch_on_lock_s: float = 30
    first_batch_idle_s: float = 120
    first_batch_busy_s: float = 1800


class _CpuReading(NamedTuple):
    timestamp: float
    cpu_s: float


@dataclass
class _Wait:
    request_time: float
    is_first_batch: bool
    elapsed_s: float = 0
    next_inspection_s: float = 0
    is_recorded: bool = False
    is_confirmed: bool = False
    has_unresponsive_worker: bool = False
    """A worker on a lock did not respond, so it holds the GIL. Threads that wait for the GIL then use CPU time."""
    cpu_reading: _CpuReading | None = None


class LoaderWatchdog:
    """Watches the calls of `probe`, and passes each possible or confirmed hang to `report_hang`."""

    def __init__(self, probe: StepProbe, timeouts: HangTimeouts, report_hang: Callable[[HangDetected], None]) -> None:
        self.probe = probe
        self._timeouts = timeouts
        self._report_hang = report_hang
        self._steps_per_round = max(probe.info.num_workers or 0, 1)
        self._max_wait_s = 0.0
        self._max_startup_s = 0.0
        self._wait: _Wait | None = None
        self._check_time = perf_counter()
        self._checked_step_count = 0
        self._checked_wait_s = 0.0

    def check(self, monitors: Sequence[WorkerMonitor], can_report: bool = True) -> None:
        """Update the current wait, and inspect it if it is too long. `monitors` are those of the probe's iterators."""
        now = perf_counter()
        request_time = self.probe.request_time
        interval_s = min(now - self._check_time, _MAX_CHECK_INTERVAL_S)
        self._check_time = now
        if self._wait and self._wait.request_time != request_time:
            self._update_maximum(self._wait.elapsed_s, self._wait.is_first_batch)
            self._wait = None
        self._account_for_unobserved_batches(monitors)
        if request_time is None:
            return
        if self._wait is None:
            self._wait = _Wait(request_time, self._is_in_first_round(self.probe.step_count))
        wait = self._wait
        wait.elapsed_s += min(interval_s, now - request_time)
        is_due = wait.elapsed_s >= max(self._compute_timeout_s(wait), wait.next_inspection_s)
        if is_due and can_report and not wait.is_confirmed:
            self._inspect_wait(wait, monitors)

    def _is_in_first_round(self, step: int) -> bool:
        return step - self.probe.pass_start_step < self._steps_per_round

    def _update_maximum(self, wait_s: float, is_first_batch: bool) -> None:
        if is_first_batch:
            self._max_startup_s = max(self._max_startup_s, wait_s)
        else:
            self._max_wait_s = max(self._max_wait_s, wait_s)

    def _account_for_unobserved_batches(self, monitors: Sequence[WorkerMonitor]) -> None:
        """Include batches that no check saw: those that were prefetched, or delivered while the GIL was held."""
        for monitor in monitors:
            self._update_maximum(monitor.max_fetch_s, is_first_batch=False)
        step_count = self.probe.step_count
        wait_s = self.probe.wait_s
        if new_step_count := step_count - self._checked_step_count:
            mean_wait_s = (wait_s - self._checked_wait_s) / new_step_count
            self._update_maximum(mean_wait_s, self._is_in_first_round(self._checked_step_count))
        self._checked_step_count = step_count
        self._checked_wait_s = wait_s

    def _compute_timeout_s(self, wait: _Wait) -> float:
        timeout_s = max(self._timeouts.batch_s, _WAIT_FACTOR * self._max_wait_s)
        # Early in a run the start-up is the only reference, and a plain iterable does not show its epoch starts.
        lacks_history = self.probe.step_count < 2 * self._steps_per_round or self.probe.info.num_workers is None
        if wait.is_first_batch or lacks_history:
            return max(timeout_s, _STARTUP_FACTOR * self._max_startup_s)
        return timeout_s

    def _inspect_wait(self, wait: _Wait, monitors: Sequence[WorkerMonitor]) -> None:
        is_confirmed = not wait.is_first_batch or wait.elapsed_s >= self._compute_first_batch_timeout_s(wait, monitors)
        wait.next_inspection_s = wait.elapsed_s + self._timeouts.batch_s / 2
        if is_confirmed or not wait.is_recorded:
            wait.is_recorded = True
            self._record_hang(wait, monitors, is_confirmed)

    def _compute_first_batch_timeout_s(self, wait: _Wait, monitors: Sequence[WorkerMonitor]) -> float:
        pids = {pid for monitor in monitors for pid in monitor.get_pids()} or {os.getpid()}
        previous = wait.cpu_reading
        current = wait.cpu_reading = _CpuReading(perf_counter(), sum(map(procfs.get_process_tree_cpu_s, pids)))
        is_on_lock = any(self._read_state(pid) == ThreadState.WAITING for pid in pids)
        if is_on_lock and wait.has_unresponsive_worker:
            return self._timeouts.first_batch_on_lock_s
        if previous is None:
            return self._timeouts.first_batch_busy_s
        if abs(current.cpu_s - previous.cpu_s) > procfs.IDLE_CORES_THRESHOLD * (current.timestamp - previous.timestamp):
            return self._timeouts.first_batch_busy_s
        return self._timeouts.first_batch_on_lock_s if is_on_lock else self._timeouts.first_batch_idle_s

    def _record_hang(self, wait: _Wait, monitors: Sequence[WorkerMonitor], is_confirmed: bool) -> None:
        processes = []
        for monitor in monitors:
            processes += monitor.find_blocked_workers(wait.elapsed_s, can_signal=is_confirmed)
        builder = StackBuilder()
        states = [self._complete_state(process, builder) for process in processes or [self._inspect_training_thread()]]
        wait.has_unresponsive_worker = any(state.on_lock and state.stack is None for state in states)
        if self.probe.request_time != wait.request_time or any(map(_is_ignored, states)):
            return
        wait.is_confirmed = is_confirmed
        event = HangDetected(
            timestamp=perf_counter(),
            loader_id=self.probe.info.loader_id,
            request_time=wait.request_time,
            max_previous_wait_s=(self._max_startup_s if wait.is_first_batch else self._max_wait_s) or None,
            blocked_processes=states,
            context=describe_hang_context(self.probe.info, has_monitor=bool(monitors)),
            first_batch=wait.is_first_batch,
            may_be_starting=not is_confirmed,
        )
        self._report_hang(event)

    def _inspect_training_thread(self) -> BlockedProcess:
        snapshot = capture_thread_snapshot(self.probe.thread_id)
        state = WorkerState(
            pid=os.getpid(),
            is_worker=False,
            is_fetching=find_last_frame_in_file(snapshot.locations, FETCHER_FILE) is not None,
            batch_indices=snapshot.batch_indices[:MAX_BATCH_INDICES],
            batch_size=len(snapshot.batch_indices),
        )
        return BlockedProcess(state, snapshot)

    def _complete_state(self, process: BlockedProcess, builder: StackBuilder) -> WorkerState:
        state, snapshot = process
        state.index = state.index or snapshot.index
        state.file = snapshot.line_file or state.file or snapshot.variable_file
        state.stack = builder.build_stack(snapshot.locations) if snapshot.locations else None
        thread_state = self._read_state(state.pid)
        state.on_lock = thread_state == ThreadState.WAITING
        state.on_cpu = thread_state == ThreadState.RUNNING
        return state

    def _read_state(self, pid: int) -> ThreadState:
        """Return the state of the thread that fetches batches in process `pid`."""
        if pid != os.getpid():
            return procfs.get_thread_state(pid, pid)
        time.sleep(_GIL_HANDOVER_S)  # A thread that waits for the GIL would appear to wait on a lock.
        return procfs.get_thread_state(pid, get_native_id(self.probe.thread_id) or 0)


def _is_ignored(state: WorkerState) -> bool:
    frames = state.stack.frames if state.stack else ()
    return any(frame.module.startswith(_IGNORED_MODULES) for frame in frames)
