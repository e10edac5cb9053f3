"""Measure how long the GPU is idle during each call to the loader.

One event is recorded as the call begins and another as it ends. While earlier kernels still run, the two complete
together; once the queue is empty, each completes at once. The time between them is therefore idle time.
"""

import functools
from collections.abc import Callable
from time import perf_counter

from dldoctor.capture.gpu.event_timer import CudaEventTimer, OpenInterval, SamplingRateLimiter
from dldoctor.capture.guard import report_probe_error
from dldoctor.capture.record_buffer import RowWriter
from dldoctor.records.tables import IDLE

_PROBE_NAME = "GPU timing"


class GpuIdleProbe:
    """The DeviceTimer of one loader. It passes rows of the IDLE table to `write_row`."""

    def __init__(self, timer: CudaEventTimer, write_row: RowWriter, on_pass_boundary: Callable[[], None]) -> None:
        self.idle_s: float | None = None
        """The cumulative idle time, or None if no GPU is being timed."""
        self.on_device_found: Callable[[], None] | None = None
        self._timer = timer
        self._write_row = write_row
        self._on_pass_boundary = on_pass_boundary
        self._limiter = SamplingRateLimiter()
        self._interval: OpenInterval | None = None
        self._begin_cost_s = 0.0
        self._is_mid_epoch = False
        self._is_enabled = True

    def begin_call(self) -> None:
        # An epoch's start is always timed: it is rare, and may contain most of the wait.
        if self._is_enabled and (self._limiter.should_time_call() or not self._is_mid_epoch):
            try:
                self._begin_interval()
            except Exception as error:
                self._disable(error)

    def end_call(self, request_time: float, is_delivered: bool) -> None:
        """End the call whose row in the CALLS table has the timestamp `request_time`."""
        if self._interval:
            try:
                self._end_interval(self._interval, request_time)
            except Exception as error:
                self._disable(error)
        if not is_delivered:
            self._on_pass_boundary()
        self._is_mid_epoch = is_delivered

    def _begin_interval(self) -> None:
        start_time = perf_counter()
        if device := self._timer.get_usable_device():
            self._timer.collect()
            if self.on_device_found:
                self.on_device_found()
                self.on_device_found = None
            # A prefetcher may call the loader under its copy stream, whose idle time says nothing of compute.
            streams = list({device.get_current_stream(), device.default_stream})
            self._interval = self._timer.begin_interval(device, streams)
        self._begin_cost_s = perf_counter() - start_time

    def _end_interval(self, interval: OpenInterval, request_time: float) -> None:
        start_time = perf_counter()
        self._interval = None
        weight = self._limiter.call_count if self._is_mid_epoch else 1
        record = functools.partial(self._record_idle_time, request_time, start_time - request_time, weight)
        self._timer.end_interval(interval, record)
        self._limiter.record_cost(self._begin_cost_s + perf_counter() - start_time)

    def _record_idle_time(self, request_time: float, host_wait_s: float, weight: int, device_s: float) -> None:
        # Time beyond the host's wait is work that the loader queued itself, such as a copy.
        idle_s = min(device_s, host_wait_s)
        self._write_row(IDLE.pack(request_time, idle_s))
        self.idle_s = (self.idle_s or 0) + idle_s * weight

    def _disable(self, error: Exception) -> None:
        self._interval = None
        report_probe_error(_PROBE_NAME, error)
        self._is_enabled = False
        self.idle_s = None
