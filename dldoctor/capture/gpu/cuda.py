"""The calls that dldoctor makes to CUDA."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import cuda

from dldoctor.capture import torch_internals

type CudaEvent = Any
type CudaStream = Any


class CudaDevice:
    """A device on which the job already holds memory."""

    def __init__(self, index: int) -> None:
        properties = cuda.get_device_properties(index)
        self.index = index
        self.name = str(properties.name)
        self.total_memory = int(properties.total_memory)
        self.default_stream = cuda.default_stream(index)
        self._event_pool: list[CudaEvent] = []

    def select(self) -> AbstractContextManager[Any]:
        """Make this device current. A job may use cuda:3 while device 0, which has no context, is current."""
        return cuda.device(self.index)

    def is_capturing(self) -> bool:
        """Return whether the job is capturing a CUDA graph, which recording or querying an event would break."""
        with self.select():
            return bool(cuda.is_current_stream_capturing())

    def holds_tensor(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_cuda and tensor.get_device() == self.index)

    def get_current_stream(self) -> CudaStream:
        return cuda.current_stream(self.index)

    def record_event(self, stream: CudaStream) -> CudaEvent:
        """Return an event that completes when `stream` has finished the work that is queued on it now."""
        try:
            event = self._event_pool.pop()
        except IndexError:
            event = cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def are_complete(self, events: Sequence[CudaEvent]) -> bool:
        with self.select():
            return all(event.query() for event in events)

    def consume_elapsed_s(self, start: CudaEvent, end: CudaEvent) -> float:
        """Return the seconds between two completed events, and return both to the pool."""
        elapsed_s = float(start.elapsed_time(end)) / 1e3
        self._event_pool += (start, end)
        return max(elapsed_s, 0)


class PeakMemory(NamedTuple):
    allocated_bytes: int = 0
    reserved_bytes: int = 0


def get_peak_memory() -> dict[int, PeakMemory]:
    """Return the peaks of each device that holds tensors. Pinning creates a context but no tensor."""
    peaks = {}
    for index in range(cuda.device_count()):
        if torch_internals.has_cuda_context(index):
            statistics = cuda.memory_stats_as_nested_dict(index)
            peak = PeakMemory(
                *(int(statistics.get(name, {}).get("all", {}).get("peak", 0)) for name in PeakMemory._fields)
            )
            if peak.allocated_bytes:
                peaks[index] = peak
    return peaks


def get_peak_reset_functions() -> list[Callable[..., None]]:
    """Return the functions through which a job resets the peaks. The deprecated ones call the first."""
    return [torch.cuda.reset_peak_memory_stats, torch.accelerator.reset_peak_memory_stats]


def get_event_wait_function() -> Callable[..., None]:
    """Return the function that Stream.wait_stream and Stream.wait_event call."""
    return torch.cuda.Event.wait


def is_pinned(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_pinned())
