"""Trace the GPU for a few steps, which shows every copy and kernel of an unedited job."""

import atexit
import functools
import os
import statistics
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from torch.profiler import ProfilerActivity

from dldoctor.capture import torch_internals
from dldoctor.capture.gpu.cuda import CudaDevice, CudaEvent
from dldoctor.capture.guard import isolate_errors
from dldoctor.capture.probes.step import call_context
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.writer import FileWriter
from dldoctor.errors import InputError
from dldoctor.records.events import GpuTraced
from dldoctor.records.tables import GPU_WORK
from dldoctor.sources.profiler_trace import read_trace

PROBE_NAME = "GPU tracing"
ACTIVITY = ProfilerActivity.CUDA
TRACED_STEP_COUNT = 10
_MIN_STEPS = 2
_MAX_STEPS = 100
_SUFFICIENT_DURATION_S = 5
_CLOSE_TIMEOUT_S = 10
# A window that lasted this much longer than this multiple of its steps could take minutes and gigabytes to save.
_MAX_OVERRUN_S = 30
_MAX_OVERRUN_FACTOR = 4


class _StepBoundary(NamedTuple):
    timestamp: float
    event: CudaEvent


class _CompletedSteps(NamedTuple):
    step_count: int = 0
    start_time: float = 0
    end_time: float = 0


class ProfilerWindow:
    """Starts the profiler. Only the same thread can close it, because torch keeps the profiler's state per thread."""

    def __init__(self, device: CudaDevice, sink: RecordSink, writer: FileWriter) -> None:
        self.has_result: bool | None = None
        """None until the trace is processed."""
        self.has_conflict = False
        """The job started a profiler or a CUDA graph capture of its own."""
        self.closed = threading.Event()
        self._device = device
        self._sink = sink
        self._writer = writer
        self._owner = (os.getpid(), threading.get_ident())
        self._start_time = perf_counter()
        self._boundaries: list[_StepBoundary] = []
        self._first_traced_index: int | None = None
        # A `break` makes no call to the loader, but it frees the iterator unless the workers persist.
        self._iterators = [weakref.ref(iterator, self.interrupt) for iterator in torch_internals.find_live_iterators()]
        with device.select():
            torch_internals.start_profiler(ACTIVITY)
        atexit.register(self.close)  # Registered after the session's handler, so it runs before the last flush.

    def mark_step(self) -> None:
        """Mark a step boundary, and close the window once the GPU has completed enough steps."""
        if not self._is_owner() or self._device.is_capturing():
            return
        boundaries = self._boundaries
        # Work that was queued before the window opened is not traced, so measurement starts once it is complete.
        if self._first_traced_index is None and boundaries and self._device.are_complete([boundaries[0].event]):
            self._first_traced_index = len(boundaries)
        boundaries.append(_StepBoundary(perf_counter(), self._device.record_event(self._device.get_current_stream())))
        steps = self._find_completed_steps()
        is_long_enough = steps.step_count >= _MIN_STEPS and steps.end_time - steps.start_time >= _SUFFICIENT_DURATION_S
        if steps.step_count >= TRACED_STEP_COUNT or is_long_enough or self.has_conflict or len(boundaries) > _MAX_STEPS:
            self.close()

    def interrupt(self, *_: object) -> None:
        """Close before work that is no training step. Inside a loader call, closing would count as wait."""
        if not call_context.active_probe:
            self.close()

    def close_on_conflict(self) -> None:
        """Close for the job's own profiler. On another thread, wait until the training thread has closed it."""
        if self.closed.is_set():
            return
        self.has_conflict = True
        self.close()
        if self._owner[0] == os.getpid():
            self.closed.wait(_CLOSE_TIMEOUT_S)

    def close(self) -> None:
        if self.closed.is_set() or not self._is_owner():
            return
        self._iterators.clear()
        atexit.unregister(self.close)
        try:
            with isolate_errors(PROBE_NAME):
                self._stop_profiler()
        finally:
            self.closed.set()

    def _is_owner(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _stop_profiler(self) -> None:
        try:
            steps = _CompletedSteps() if self._device.is_capturing() else self._find_completed_steps()
        finally:
            with self._device.select():
                save_trace = torch_internals.stop_profiler()
        if steps.step_count < _MIN_STEPS or self._has_overrun():
            self._record_window(None)
        else:
            self._writer.submit(functools.partial(self._process_trace, save_trace, steps))

    def _has_overrun(self) -> bool:
        timestamps = [boundary.timestamp for boundary in self._boundaries]
        step_s = statistics.median(end - start for start, end in pairwise(timestamps))
        return perf_counter() - timestamps[0] > _MAX_OVERRUN_S + _MAX_OVERRUN_FACTOR * len(timestamps) * step_s

    def _find_completed_steps(self) -> _CompletedSteps:
        boundaries = [] if self._first_traced_index is None else self._boundaries[self._first_traced_index :]
        for index in reversed(range(len(boundaries))):
            if self._device.are_complete([boundaries[index].event]):
                return _CompletedSteps(index, boundaries[0].timestamp, boundaries[index].timestamp)
        return _CompletedSteps()

    def _process_trace(self, save_trace: Callable[[str], None], steps: _CompletedSteps) -> None:
        """Record the trace, then end the window, even after an error: parsing holds the GIL and slows the loop."""
        has_work = False
        try:
            has_work = self._record_gpu_work(save_trace, steps)
        finally:
            self._record_window(steps if has_work else None)

    def _record_gpu_work(self, save_trace: Callable[[str], None], steps: _CompletedSteps) -> bool:
        """Write the trace's GPU operations, and return whether any started during `steps`."""
        # Saving holds the GIL, so it must not use the run directory, which may be slow.
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "trace.json")
            save_trace(str(path))
            try:
                trace = read_trace(path)
            except InputError:
                return False
        work = trace.gpu_work
        clock_offset_s = trace.origin_s - time.time() + perf_counter()
        work["timestamp"] += clock_offset_s
        work["launch_time"] += clock_offset_s
        self._sink.open_table(GPU_WORK)(work.tobytes())
        # No work in these steps means that CUPTI was refused or uses another clock, not that the GPU was idle.
        return bool(((work["timestamp"] >= steps.start_time) & (work["timestamp"] < steps.end_time)).any())

    def _record_window(self, steps: _CompletedSteps | None) -> None:
        event = GpuTraced(
            timestamp=self._start_time,
            end_time=perf_counter(),
            complete_start_time=steps.start_time if steps else 0,
            complete_end_time=steps.end_time if steps else 0,
        )
        self._sink.write_event(event)
        self.has_result = steps is not None
