"""Forward to the job the signals that reached the launcher but not the job.

The job stays in the launcher's process group, so it shares the terminal as usual and receives group signals directly.
A signal does not say whether it was sent to a process or to its group. An idle sentinel process in the same group
distinguishes the two cases: it reports each signal that it receives.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

# The sentinel starts with all signals blocked. Python writes the number of each signal to the wakeup descriptor.
_SENTINEL_SOURCE = (
    "import os, signal as s; os.set_blocking(1, False); s.set_wakeup_fd(1); "
    "[s.signal(n, lambda *_: None) for n in s.valid_signals() - {s.SIGKILL, s.SIGSTOP}]; "
    "s.pthread_sigmask(s.SIG_SETMASK, []); os.read(0, 1)"
)
# A signal was sent to the group if the launcher and the sentinel both report it within this interval.
_MATCH_INTERVAL_S = 0.2
_READ_SIZE = 4096


class _Receipt(NamedTuple):
    signal_number: int
    expiry_time: float


@contextmanager
def capture_signals() -> Iterator[int]:
    """Catch every catchable signal, and yield a descriptor from which their numbers can be read as bytes."""
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    previous_descriptor = signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
    catchable_signals = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    previous_handlers = {number: signal.signal(number, lambda *_: None) for number in catchable_signals}
    previous_mask = signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        yield read_descriptor
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(previous_descriptor)
        os.close(read_descriptor)
        os.close(write_descriptor)


@contextmanager
def run_sentinel(job_command: list[str]) -> Iterator[int]:
    """Run the sentinel, and yield a descriptor from which the numbers of its signals can be read as bytes.

    Its command line includes `job_command`, so that `pkill -f` selects it whenever it selects the job.
    """
    command = [sys.executable, "-I", "-S", "-c", _SENTINEL_SOURCE, *job_command]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        try:
            yield process.stdout.fileno()
        finally:
            process.kill()


class SignalRelay:
    """Relays signals to `job`. The descriptors come from `capture_signals` and `run_sentinel`."""

    def __init__(self, job: subprocess.Popen[bytes], launcher_descriptor: int, sentinel_descriptor: int) -> None:
        self._job = job
        self._launcher_receipts: deque[_Receipt] = deque()
        self._sentinel_receipts: deque[_Receipt] = deque()
        self._receipts_by_descriptor = {
            launcher_descriptor: self._launcher_receipts,
            sentinel_descriptor: self._sentinel_receipts,
        }
        self._stop_signal: int | None = None
        """A terminal stop signal that takes effect on the launcher once the job has stopped."""

    def wait_for_job(self) -> int:
        """Relay signals until the job ends, and return its return code."""
        while self._job.poll() is None:
            self._read_receipts()
            self._relay_signals()
            if self._stop_signal and not self._launcher_receipts and self._is_job_stopped():
                self._stop_launcher(self._stop_signal)
        return self._job.returncode

    def _read_receipts(self) -> None:
        """Wait for a signal, or until the oldest unmatched one expires. SIGCHLD only ends the wait."""
        timeout_s = None
        if self._launcher_receipts:
            timeout_s = max(self._launcher_receipts[0].expiry_time - time.monotonic(), 0)
        descriptors, _, _ = select.select(list(self._receipts_by_descriptor), [], [], timeout_s)
        now = time.monotonic()
        while not self._launcher_receipts and self._sentinel_receipts and self._sentinel_receipts[0].expiry_time < now:
            self._sentinel_receipts.popleft()
        for descriptor in descriptors:
            signal_numbers = os.read(descriptor, _READ_SIZE)
            self._receipts_by_descriptor[descriptor].extend(
                _Receipt(number, now + _MATCH_INTERVAL_S) for number in signal_numbers if number != signal.SIGCHLD
            )
            if not signal_numbers:  # The sentinel was killed.
                del self._receipts_by_descriptor[descriptor]

    def _relay_signals(self) -> None:
        """Relay the launcher's signals in order, up to the first one that the sentinel may still report."""
        while self._launcher_receipts:
            signal_number, expiry_time = self._launcher_receipts[0]
            matches = [receipt for receipt in self._sentinel_receipts if receipt.signal_number == signal_number]
            if matches:
                self._sentinel_receipts.remove(matches[0])
                self._forward_group_signal(signal_number)
            elif time.monotonic() >= expiry_time:
                self._job.send_signal(signal_number)
            else:
                return
            self._launcher_receipts.popleft()
            if signal_number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
                self._stop_signal = signal_number
            elif signal_number == signal.SIGCONT:
                self._stop_signal = None

    def _forward_group_signal(self, signal_number: int) -> None:
        """Signal the job's own process group, if it created one that would be the launcher's without dldoctor."""
        with suppress(ProcessLookupError, PermissionError):
            if os.getpgrp() == os.getpid() and os.getpgid(self._job.pid) == self._job.pid:
                os.killpg(self._job.pid, signal_number)

    def _is_job_stopped(self) -> bool:
        try:
            return bool(psutil.Process(self._job.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False

    def _stop_launcher(self, signal_number: int) -> None:
        """Stop this process with `signal_number`, so that the shell reports the command as stopped."""
        self._stop_signal = None
        handler = signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
        signal.signal(signal_number, handler)
