"""Time host-to-device copies. On a GPU it uses events: the host's clock would include the kernels queued earlier."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import torch
from torch import cuda

from dldoctor.capture.gpu.batch_mover import BatchMover
from dldoctor.capture.gpu.event_timer import CudaEventTimer, OpenInterval, SamplingRateLimiter
from dldoctor.capture.guard import report_probe_error
from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.probes.step import call_context
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.records.events import CopyTarget
from dldoctor.records.tables import COPIES, CopyFlags

_PROBE_NAME = "transfer timing"
# Collecting the events later costs about as much as recording them.
_TOTAL_COST_FACTOR = 2


class _Copy(NamedTuple):
    start_time: float
    flags: CopyFlags
    is_synchronous: bool
    """The host's clock gives the copy's duration."""
    interval: OpenInterval | None
    begin_cost_s: float


class TransferProbe:
    def __init__(self, sink: RecordSink, timer: CudaEventTimer, optimizer: OptimizerProbe) -> None:
        self._sink = sink
        self._timer = timer
        self._optimizer = optimizer
        self._write_row = sink.open_table(COPIES)
        self._limiter = SamplingRateLimiter()
        self._is_enabled = True
        self._copying_thread_ids: set[int] = set()
        self._target: torch.device | None = None
        self._trains_on_cpu: bool | None = None

    @contextmanager
    def time_copy(self, mover: BatchMover | None = None) -> Iterator[None]:
        """Time the enclosed copy, made by `mover` or else by the job. A nested copy counts as part of it."""
        thread_id = threading.get_ident()
        copy = None
        if self._is_enabled and thread_id not in self._copying_thread_ids:
            try:
                copy = self._begin_copy(mover.device if mover else None)
                self._copying_thread_ids.add(thread_id)
            except Exception as error:
                self._disable(error)
        try:
            yield
        finally:
            if copy:
                self._copying_thread_ids.discard(thread_id)
                try:
                    self._end_copy(copy, mover)
                except Exception as error:
                    self._disable(error)

    def _begin_copy(self, target: torch.device | None) -> _Copy:
        begin_time = perf_counter()
        if target is not None and target != self._target:
            self._target = target
            self._sink.write_event(CopyTarget(timestamp=begin_time, device=str(target)))
        flags = CopyFlags.IN_WAIT if call_context.active_probe else CopyFlags(0)
        if threading.current_thread() is not threading.main_thread():
            flags |= CopyFlags.BESIDE_COMPUTE
        is_synchronous = False
        interval = None
        if target is not None and target.type != "cuda":
            is_synchronous = target.type in ("cpu", "meta")
        elif not cuda.is_initialized():
            is_synchronous = target is None and self._is_training_on_cpu()
        elif self._limiter.should_time_call() and (device := self._timer.get_usable_device()):
            stream = device.get_current_stream()
            if stream != device.default_stream:
                flags |= CopyFlags.BESIDE_COMPUTE
            if target is None or target.index in (None, device.index):
                interval = self._timer.begin_interval(device, [stream])
        start_time = perf_counter()
        return _Copy(start_time, flags, is_synchronous, interval, start_time - begin_time)

    def _end_copy(self, copy: _Copy, mover: BatchMover | None) -> None:
        end_time = perf_counter()
        byte_count = mover.byte_count if mover else math.nan
        pinned_byte_count = mover.pinned_byte_count if mover else math.nan
        flags = copy.flags if math.isnan(byte_count) else copy.flags | CopyFlags.NON_BLOCKING

        def write_device_time(device_s: float) -> None:
            row = COPIES.pack(copy.start_time, device_s, byte_count, pinned_byte_count, flags | CopyFlags.LATE_TIME)
            self._write_row(row)

        host_s = end_time - copy.start_time if copy.is_synchronous else math.nan
        self._write_row(COPIES.pack(copy.start_time, host_s, byte_count, pinned_byte_count, flags))
        if copy.interval and self._timer.end_interval(copy.interval, write_device_time):
            self._limiter.record_cost(_TOTAL_COST_FACTOR * (copy.begin_cost_s + perf_counter() - end_time))

    def _is_training_on_cpu(self) -> bool:
        """Return False for other accelerators, which queue work as CUDA does but cannot be timed with its events."""
        if self._trains_on_cpu is None and self._optimizer.step_count:
            self._trains_on_cpu = all(parameter.is_cpu for parameter in self._optimizer.get_parameters())
        return self._trains_on_cpu is not False

    def _disable(self, error: Exception) -> None:
        report_probe_error(_PROBE_NAME, error)
        self._is_enabled = False
