"""Find the process's GPU, track its peak memory, and time intervals on it with CUDA events."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from dldoctor.capture.gpu.cuda import CudaDevice, CudaEvent, CudaStream, PeakMemory, get_peak_memory
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.records.events import GpuInfo

# Memory is polled often until the first steps have allocated theirs, so that a short job does not end first.
_MEMORY_INTERVAL_S = 1.0
_GROWING_MEMORY_INTERVAL_S = 0.05
_MEMORY_GROWTH_THRESHOLD = 1.05
_MAX_PENDING_INTERVALS = 256
_TIMING_COST_SHARE = 0.002
_MAX_SKIPPED_CALLS = 1000
# The cost estimate grows by at most this factor per call, so that one preempted call does not inflate it.
_MAX_COST_GROWTH = 1.25
_MIN_COST_S = 1e-6


class SamplingRateLimiter:
    """Selects the calls to time, so that timing takes a fixed small share of even the fastest loop."""

    def __init__(self) -> None:
        self.call_count = 0
        """The calls since the last timed one."""
        self._calls_to_skip = 0
        self._cost_s = math.inf
        self._last_time = perf_counter()
        self._random = random.Random()  # The global generator belongs to the job.

    def should_time_call(self) -> bool:
        self.call_count += 1
        return self.call_count > self._calls_to_skip

    def record_cost(self, cost_s: float) -> None:
        """Schedule the next timed call, given that timing this one took `cost_s`."""
        now = perf_counter()
        self._cost_s = min(cost_s, self._cost_s * _MAX_COST_GROWTH + _MIN_COST_S)
        budget_s = (now - self._last_time) / max(self.call_count, 1) * _TIMING_COST_SHARE
        mean_skipped = min(self._cost_s / budget_s - 1, _MAX_SKIPPED_CALLS) if budget_s else 0
        # The count is random, because stalls recur with a fixed period.
        self._calls_to_skip = round(mean_skipped * self._random.uniform(0, 2))
        self.call_count = 0
        self._last_time = now


class OpenInterval(NamedTuple):
    device: CudaDevice
    streams: Sequence[CudaStream]
    start_events: list[CudaEvent]


class _PendingInterval(NamedTuple):
    interval: OpenInterval
    end_events: list[CudaEvent]
    on_complete: Callable[[list[float]], None]


class CudaEventTimer:
    def __init__(self, sink: RecordSink) -> None:
        self._sink = sink
        self._device: CudaDevice | None = None
        self._peak_memory = PeakMemory()
        self._next_memory_time = 0.0
        self._memory_growth_time = 0.0
        self._pending: deque[_PendingInterval] = deque()

    def get_usable_device(self) -> CudaDevice | None:
        """Return the job's GPU. Return None until the job holds tensors on one, and while it captures a graph."""
        if self._device and self._device.is_capturing():
            return None
        now = perf_counter()
        if now >= self._next_memory_time:
            self.poll_memory()
            if self._device and self._device.is_capturing():
                return None
        return self._device

    def begin_interval(self, device: CudaDevice, streams: Sequence[CudaStream]) -> OpenInterval | None:
        if len(self._pending) >= _MAX_PENDING_INTERVALS:
            return None
        return OpenInterval(device, streams, list(map(device.record_event, streams)))

    def end_interval(self, interval: OpenInterval, on_complete: Callable[[float], None]) -> bool:
        """End `interval`, unless a graph capture began. `collect` passes its shortest duration to `on_complete`."""
        return self.end_stream_intervals(interval, lambda durations: on_complete(min(durations)))

    def end_stream_intervals(self, interval: OpenInterval, on_complete: Callable[[list[float]], None]) -> bool:
        """Like `end_interval`, but `on_complete` receives the seconds on each of the streams of `interval`."""
        if interval.device.is_capturing():
            return False
        end_events = list(map(interval.device.record_event, interval.streams))
        self._pending.append(_PendingInterval(interval, end_events, on_complete))
        return True

    def collect(self) -> None:
        """Report the completed intervals. Call it on the training thread: another thread could break a capture."""
        while self._pending:
            pending = self._pending.popleft()
            device = pending.interval.device
            if not device.are_complete(pending.end_events):
                self._pending.appendleft(pending)
                return
            durations = map(device.consume_elapsed_s, pending.interval.start_events, pending.end_events, strict=True)
            pending.on_complete(list(durations))

    def poll_memory(self) -> None:
        """Record the allocator's peaks if they have grown. It reads only the allocator's counters."""
        now = perf_counter()
        peaks = get_peak_memory()
        peak = max(peaks.values(), default=PeakMemory())
        previous_peak = self._peak_memory
        if peak.allocated_bytes >= previous_peak.allocated_bytes * _MEMORY_GROWTH_THRESHOLD:
            self._memory_growth_time = now
        is_stable = now - self._memory_growth_time > _MEMORY_INTERVAL_S
        self._next_memory_time = now + (_MEMORY_INTERVAL_S if is_stable else _GROWING_MEMORY_INTERVAL_S)
        self._peak_memory = PeakMemory(*map(max, peak, previous_peak, strict=True))
        if self._peak_memory == previous_peak:
            return
        if self._device is None or peak.allocated_bytes > previous_peak.allocated_bytes:
            index = max(peaks, key=peaks.__getitem__)
            if self._device is None or self._device.index != index:
                self._device = CudaDevice(index)
        event = GpuInfo(
            timestamp=now,
            device=f"cuda:{self._device.index}",
            name=self._device.name,
            total_memory=self._device.total_memory,
            peak_memory=self._peak_memory.allocated_bytes,
            peak_reserved_memory=self._peak_memory.reserved_bytes,
        )
        self._sink.write_event(event)
