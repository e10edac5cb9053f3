"""The worker's side of hang detection: a thread that sends a stack snapshot when the training process requests one."""

import faulthandler
import json
import os
import re
import signal
import threading
import time

import msgspec

from dldoctor.capture.guard import isolate_errors
from dldoctor.capture.hangs.thread_snapshot import ThreadSnapshot, capture_thread_snapshot
from dldoctor.capture.shared_memory.buffer import SharedBuffer
from dldoctor.capture.threads import start_background_thread
from dldoctor.records.events import WorkerState

POLL_INTERVAL_S = 0.5
_START_TIMEOUT_S = 0.1
_MAX_REPORTED_FAILURES = 8
_SHARED_MEMORY_ERROR = re.compile(r"shared memory|file </torch_|\bshm\b")


class DumpTrigger(msgspec.Struct):
    """A thread and the signal on which it writes all stacks to the log, even if another thread holds the GIL."""

    native_thread_id: int
    signal_number: int


class WorkerMessage(msgspec.Struct, omit_defaults=True):
    """One line of the shared buffer's message log."""

    pid: int
    request_id: int = 0
    snapshot: ThreadSnapshot | None = None
    dump_trigger: DumpTrigger | None = None
    failed_state: WorkerState | None = None
    error_type: str | None = None
    out_of_shared_memory: bool = False


class StackResponder:
    """Starts responding to the requests in `buffer`. Create it on the worker's main thread."""

    def __init__(self, buffer: SharedBuffer) -> None:
        self._buffer = buffer
        self._failure_count = 0
        self._main_thread_id = threading.get_ident()
        self._dump_signal: int | None = None
        dump_signal = signal.SIGRTMAX - 3
        if signal.getsignal(dump_signal) == signal.SIG_DFL:
            faulthandler.register(dump_signal, buffer.descriptor, all_threads=True)
            self._dump_signal = dump_signal
        self._is_ready = threading.Event()
        start_background_thread(self._respond, unblocked_signals=[dump_signal])
        self._is_ready.wait(_START_TIMEOUT_S)  # The worker's next call may hang while holding the GIL.

    def report_failure(self, state: WorkerState, error: Exception) -> None:
        """Send the `state` in which the dataset raised `error`. The error's message may contain data."""
        self._failure_count += 1
        if self._failure_count > _MAX_REPORTED_FAILURES:
            return
        message = WorkerMessage(os.getpid(), failed_state=state, error_type=type(error).__name__)
        message.out_of_shared_memory = type(error) is RuntimeError and bool(_SHARED_MEMORY_ERROR.search(str(error)))
        self._send(message)

    def _respond(self) -> None:
        with isolate_errors("stack snapshots of workers"):
            if self._dump_signal:
                trigger = DumpTrigger(threading.get_native_id(), self._dump_signal)
                self._send(WorkerMessage(os.getpid(), dump_trigger=trigger))
            self._is_ready.set()
            last_request_id = 0
            while True:
                time.sleep(POLL_INTERVAL_S)
                if last_request_id != self._buffer.request_id:
                    last_request_id = self._buffer.request_id
                    snapshot = capture_thread_snapshot(self._main_thread_id)
                    self._send(WorkerMessage(os.getpid(), last_request_id, snapshot))

    def _send(self, message: WorkerMessage) -> None:
        # The standard encoder escapes the surrogates that a file name may contain and UTF-8 cannot.
        os.write(self._buffer.descriptor, f"\n{json.dumps(msgspec.to_builtins(message))}\n".encode())


def parse_messages(log: bytes) -> list[WorkerMessage]:
    """Return the complete messages in `log`, skipping the lines of stack dumps."""
    lines = [line for line in log.split(b"\n")[:-1] if line.startswith(b"{")]
    return [msgspec.convert(json.loads(line), WorkerMessage) for line in lines]
