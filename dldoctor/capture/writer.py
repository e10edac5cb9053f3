"""The thread that does all of a session's I/O on the run directory, which may be slow, hung or full."""

import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from dldoctor.capture.compactor import RecordCompactor
from dldoctor.capture.guard import isolate_errors, warning_log
from dldoctor.capture.threads import start_background_thread
from dldoctor.records.paths import EVENTS_FILE, create_run_directory

MAX_BACKLOG_BYTES = 32_000_000
# Events define the loaders and stacks that later rows refer to, so they may exceed the limit by this factor.
_EVENT_BACKLOG_FACTOR = 1.5
_APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


class FileWriter:
    """Appends records to the files in `directory`. What cannot be written stays in a bounded backlog.

    No method waits for I/O without a timeout. Until `start` is called, tasks run on the calling thread.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._backlog: dict[str, bytearray] = {}
        self._backlog_bytes = 0
        self._backlog_lock = threading.Lock()  # Never held during I/O.
        self._compactor = RecordCompactor()
        self._compactor_lock = threading.RLock()  # Never held during I/O.
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_started = False
        self._is_write_scheduled = False
        self._has_directory = False

    def start(self) -> None:
        self._is_started = True
        start_background_thread(self._run_tasks)

    def append(self, chunks: dict[str, bytes]) -> bool:
        """Schedule `chunks`, keyed by file name, for writing. Return False if a full backlog dropped any."""
        with self._compactor_lock:
            is_complete = self._add_to_backlog(self._compactor.process(chunks, perf_counter()))
        if self._backlog and not self._is_write_scheduled:
            self._is_write_scheduled = True
            self.submit(self._write_backlog)
        return is_complete

    def flush(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s` for one attempt to write the backlog. Return whether the attempt finished."""
        return self.submit(self._write_all).wait(timeout_s)

    def submit(self, function: Callable[[], object]) -> threading.Event:
        """Run `function`, which may do file I/O, on the writer thread. The returned event is set when it ends."""
        finished = threading.Event()

        def run_task() -> None:
            with isolate_errors("output"):
                function()
            finished.set()

        if self._is_started:
            self._tasks.put(run_task)
        else:
            run_task()
        return finished

    def _add_to_backlog(self, chunks: dict[str, bytes], *, can_drop: bool = True) -> bool:
        is_complete = True
        with self._backlog_lock:
            backlog_share = self._backlog_bytes / MAX_BACKLOG_BYTES
            for file_name, data in chunks.items():
                if can_drop and backlog_share > (_EVENT_BACKLOG_FACTOR if file_name.endswith(EVENTS_FILE) else 1):
                    is_complete = False
                    continue
                self._backlog.setdefault(file_name, bytearray()).extend(data)
                self._backlog_bytes += len(data)
        return is_complete

    def _write_all(self) -> None:
        """Write the backlog and the rows that await compaction. Those are few, and dropping them would mark no gap."""
        with self._compactor_lock:
            self._add_to_backlog(self._compactor.drain(), can_drop=False)
        self._write_backlog()

    def _run_tasks(self) -> None:
        while True:
            self._tasks.get()()

    def _write_backlog(self) -> None:
        self._is_write_scheduled = False
        try:
            if not self._has_directory:
                create_run_directory(self.directory.parent)
                self.directory.mkdir(exist_ok=True)
                self._has_directory = True
            for file_name in list(self._backlog):
                self._write_file(file_name)
        except OSError as error:
            message = f"cannot write to {self.directory.parent} ({error.strerror}). Training continues, and so will "
            warning_log.warn("disk", message + "recording once writes succeed.")

    def _write_file(self, file_name: str) -> None:
        """Write the backlog of `file_name`. After a partial write the remainder stays, so no record is torn."""
        with self._backlog_lock:
            data = bytes(self._backlog[file_name])
        # Closing the file each time needs one descriptor for any number of files, and publishes the data on NFS.
        descriptor = os.open(self.directory / file_name, _APPEND_FLAGS, 0o666)
        try:
            while data:
                byte_count = os.write(descriptor, data)
                data = data[byte_count:]
                self._remove_from_backlog(file_name, byte_count)
        finally:
            os.close(descriptor)

    def _remove_from_backlog(self, file_name: str, byte_count: int) -> None:
        with self._backlog_lock:
            del self._backlog[file_name][:byte_count]
            self._backlog_bytes -= byte_count
            if not self._backlog[file_name]:
                del self._backlog[file_name]
