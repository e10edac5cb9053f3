"""Run one backend in a subprocess, which isolates its CPU time, memory, crashes and hangs."""

import contextlib
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import psutil

from dldoctor.formatting import format_bytes, format_duration
from dldoctor.video.backends import Backend, FrameSize
from dldoctor.video.benchmark.results import FaultKind
from dldoctor.video.benchmark.validation import Thumbnails, compute_thumbnail
from dldoctor.video.decoding.seek_points import clear_seek_point_cache
from dldoctor.video.errors import summarize_error

_STARTUP_TIMEOUT_S = 120
_EXIT_TIMEOUT_S = 1
_POLL_INTERVAL_S = 0.005
_MAX_IDLE_POLLS = 1000
# The process is idle if it uses less CPU time than this during one poll interval.
_MAX_IDLE_CPU_S = _POLL_INTERVAL_S / 10
_STDOUT_FD = 1
_STDERR_FD = 2


class ReadRequest(NamedTuple):
    path: str
    indices: list[int]
    size: FrameSize | None


class ReadResult(NamedTuple):
    cpu_s: float
    wall_s: float
    shape: tuple[int, ...]
    thumbnails: Thumbnails
    peak_memory_bytes: int


class BackendError(Exception):
    """A backend did not return a valid clip."""

    def __init__(self, kind: FaultKind, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail


class BackendProcess:
    """A subprocess that serves read requests with `backend`, after one untimed `warm_up_request`.

    The process is killed if a read times out, or if its RSS grows by more than `memory_limit_bytes`.
    """

    def __init__(self, backend: Backend, warm_up_request: ReadRequest, memory_limit_bytes: int) -> None:
        self.backend = backend
        self.is_stopped = False
        self._memory_limit_bytes = memory_limit_bytes
        self._baseline_rss = 0
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve_requests, args=(backend, warm_up_request, child_connection), daemon=True
        )
        self._process.start()
        child_connection.close()
        self._psutil_process = psutil.Process(self._process.pid)

    def wait_until_ready(self) -> None:
        """Wait for the warm-up read to finish. Raises `BackendError` if it fails."""
        self._baseline_rss, _ = self._receive_response(_STARTUP_TIMEOUT_S)

    def read_clip(self, request: ReadRequest, timeout_s: float) -> ReadResult:
        """Measure one read. Raises `BackendError` on an exception, a crash, a timeout or the memory limit."""
        with contextlib.suppress(OSError):  # If the process has exited, _receive_response reports the cause.
            self._connection.send(request._replace(path=os.path.abspath(request.path)))
        result, polled_peak_rss = self._receive_response(timeout_s)
        assert isinstance(result, ReadResult)
        peak_rss = max(polled_peak_rss, result.peak_memory_bytes)
        return result._replace(peak_memory_bytes=peak_rss - self._baseline_rss)

    def stop(self) -> None:
        self.is_stopped = True
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _receive_response(self, timeout_s: float) -> tuple[Any, int]:
        """Return the next response, and the peak RSS in bytes that was polled while waiting for it."""
        deadline = time.monotonic() + timeout_s
        peak_rss = self._baseline_rss
        try:
            while not self._connection.poll(_POLL_INTERVAL_S):
                with contextlib.suppress(psutil.Error):
                    peak_rss = max(peak_rss, self._psutil_process.memory_info().rss)
                if peak_rss - self._baseline_rss > self._memory_limit_bytes:
                    self.stop()
                    raise BackendError(FaultKind.MEMORY, f"killed at {format_bytes(peak_rss)} of memory")
                if time.monotonic() > deadline:
                    self.stop()
                    raise BackendError(FaultKind.TIMEOUT, f"timed out after {format_duration(timeout_s)}")
            response = self._connection.recv()
        except EOFError, OSError:
            self._process.join(_EXIT_TIMEOUT_S)
            exit_code = self._process.exitcode or 0
            self.stop()
            raise BackendError(FaultKind.CRASH, _describe_exit_code(exit_code)) from None
        if isinstance(response, BackendError):
            raise response
        return response, peak_rss


def _describe_exit_code(exit_code: int) -> str:
    signal_description = signal.strsignal(-exit_code) if exit_code < 0 else None
    return signal_description or f"exit code {exit_code}"


def _serve_requests(backend: Backend, warm_up_request: ReadRequest, connection: Connection) -> None:
    """Run the subprocess: send the RSS after the warm-up read, then one response per request."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for descriptor in (_STDOUT_FD, _STDERR_FD):  # Native decoders write warnings directly to these descriptors.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # Resizing uses one thread, as in a DataLoader worker. Decoders keep their own thread settings.
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
    warm_up_response = _measure_read(backend, warm_up_request)
    if isinstance(warm_up_response, BackendError):
        connection.send(warm_up_response)
    else:
        connection.send(psutil.Process().memory_info().rss)
    with contextlib.suppress(EOFError):
        while True:
            connection.send(_measure_read(backend, connection.recv()))


def _measure_read(backend: Backend, request: ReadRequest) -> ReadResult | BackendError:
    clear_seek_point_cache()  # No other backend keeps state between reads.
    start_cpu_time = time.process_time()
    start_time = time.perf_counter()
    try:
        clip = backend.read_clip(request.path, request.indices, request.size)
        wall_s = time.perf_counter() - start_time
        _wait_until_idle()
        cpu_s = time.process_time() - start_cpu_time
        rss = psutil.Process().memory_info().rss
        thumbnails = np.stack([compute_thumbnail(frame) for frame in clip])
        return ReadResult(cpu_s, wall_s, clip.shape, thumbnails, peak_memory_bytes=rss)
    except Exception as error:
        return BackendError(FaultKind.ERROR, summarize_error(error))


def _wait_until_idle() -> None:
    """Wait for decoder threads that continue after the read returns. Their CPU time is part of the read's cost."""
    for _ in range(_MAX_IDLE_POLLS):
        start_cpu_time = time.process_time()
        time.sleep(_POLL_INTERVAL_S)
        if time.process_time() - start_cpu_time < _MAX_IDLE_CPU_S:
            return
