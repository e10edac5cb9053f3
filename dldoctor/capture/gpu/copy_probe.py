"""Time an unedited job's host-to-device copies with CUDA events, during the steps that the phase probe times."""

import functools
import math
import threading
import traceback
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import torch

from dldoctor.capture import torch_internals
from dldoctor.capture.gpu import cuda
from dldoctor.capture.gpu.call_monitor import CallCompletion, CallHook, CallMonitor, TensorCall
from dldoctor.capture.gpu.event_timer import CudaEventTimer, OpenInterval
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.sampling.frames import get_module_name, is_internal_frame
from dldoctor.records.events import CopySite
from dldoctor.records.stack import is_user_file
from dldoctor.records.tables import SITE_COPIES, Phase, SiteCopyKind
from dldoctor.stacks.patterns import FETCHER_MODULE, is_model_frame

# Timing a small copy costs more than the copy, so only this many are timed in a step.
_MAX_SMALL_COPIES = 16
_SMALL_COPY_BYTES = 65536
# The work after a copy costs at most as much as that before it.
_TOTAL_COST_FACTOR = 2
_MIN_IMAGE_DIMENSIONS = 4
_MIN_IMAGE_ELEMENTS = 32 * 32
# DDP and FSDP move a model's inputs in this module, inside their forward().
_INPUT_MOVER_MODULE = "torch.distributed.utils"


class _Origin(NamedTuple):
    """The context of a call. `file` and `line` are those of its innermost frame of user code."""

    file: str | None
    line: int
    phase: Phase
    is_in_model: bool
    is_in_dataset: bool


class _ThreadState(threading.local):
    stream_wait: tuple[OpenInterval, Phase] | None = None


class CopyProbe:
    """Writes the SITE_COPIES table. `get_phase` returns the training thread's phase, or None in an untimed step."""

    def __init__(self, sink: RecordSink, timer: CudaEventTimer, get_phase: Callable[[], Phase | None]) -> None:
        self.monitor = CallMonitor(self)
        self.monitor.watch_function(cuda.get_event_wait_function(), self._begin_stream_wait, self._end_stream_wait)
        for reset_function in cuda.get_peak_reset_functions():
            self.monitor.watch_function(reset_function, lambda _frame: timer.poll_memory())
        self._sink = sink
        self._write_row = sink.open_table(SITE_COPIES)
        self._timer = timer
        self._get_phase = get_phase
        self._is_installed: bool | None = None
        self._training_thread_id: int | None = None
        self._small_copy_count = 0
        self._has_side_stream_copy = False
        self._site_ids: dict[tuple[object, ...], int] = {}
        self._thread_state = _ThreadState()

    def mark_interval(self, device: cuda.CudaDevice) -> None:
        """Note that the training thread begins a phase on `device`. The first call starts the monitor."""
        if self._is_installed is None:
            self._is_installed = False  # An error is not retried.
            self._is_installed = self.monitor.install()
        if self._is_installed and self._get_phase() is Phase.PREPARE:
            self._training_thread_id = threading.get_ident()
            self._small_copy_count = 0
            self._write_in_order(device, _pack_row(perf_counter(), SiteCopyKind.STEP, Phase.PREPARE))

    def is_observing(self) -> bool:
        return self._get_phase() is not None

    def create_hook(self, caller: FrameType, tensor: torch.Tensor) -> CallHook | None:
        if tensor.layout != torch.strided or tensor.is_nested:
            return None
        if tensor.nbytes < _SMALL_COPY_BYTES and self._small_copy_count >= _MAX_SMALL_COPIES:
            return None
        hook_time = perf_counter()
        origin = self._find_origin(caller)
        # A copy by the dataset or collate_fn is part of the wait, and has a stage and a line there.
        if origin is None or origin.is_in_dataset:
            return None
        return functools.partial(self._begin_copy, origin, hook_time)

    def _find_origin(self, caller: FrameType) -> _Origin | None:
        phase = self._get_phase()
        if phase is None:
            return None
        file = None
        line = 0
        is_in_model = torch_internals.is_in_backward()
        is_in_dataset = moves_inputs = False
        for frame, frame_line in traceback.walk_stack(caller):
            module = get_module_name(frame)
            moves_inputs |= module == _INPUT_MOVER_MODULE and not is_in_model
            is_in_model |= phase is not Phase.PREPARE and not moves_inputs and is_model_frame(module)
            is_in_dataset |= module == FETCHER_MODULE
            if file is None and is_user_file(frame.f_code.co_filename) and not is_internal_frame(frame):
                file, line = frame.f_code.co_filename, frame_line
        return _Origin(file, line, phase, is_in_model, is_in_dataset)

    def _begin_copy(self, origin: _Origin, hook_time: float, call: TensorCall) -> CallCompletion | None:
        source = call.args[0]
        if call.method_name == "copy_":
            source = call.args[1] if len(call.args) > 1 else call.kwargs.get("other", call.kwargs.get("src"))
        if not (torch_internals.is_eager_tensor(source) and source.is_cpu and source.layout == torch.strided):
            return None
        device = self._timer.get_usable_device()
        if device is None:
            return None
        is_pinned = cuda.is_pinned(source)
        is_weight = origin.is_in_model or issubclass(type(source), torch.nn.Parameter)
        stream = device.get_current_stream()
        is_side_stream = stream != device.default_stream
        is_training_thread = threading.get_ident() == self._training_thread_id
        # The default stream's events show how long it was idle while the training thread made the call.
        streams = [stream, device.default_stream] if is_side_stream and is_training_thread else [stream]
        interval = None if is_weight else self._timer.begin_interval(device, streams)
        start_time = perf_counter()

        def end_copy(result: Any) -> bool:
            if not (issubclass(type(result), torch.Tensor) and device.holds_tensor(result)):
                return False
            self._small_copy_count += source.nbytes < _SMALL_COPY_BYTES
            if is_weight:
                row = _pack_row(start_time, SiteCopyKind.WEIGHT_COPY, origin.phase, byte_count=source.nbytes)
                self._write_in_order(device, row)
            elif interval:
                self._has_side_stream_copy |= is_side_stream
                pack_row = functools.partial(
                    _pack_row,
                    start_time,
                    SiteCopyKind.INPUT_COPY,
                    origin.phase,
                    byte_count=source.nbytes,
                    site_id=self._get_site_id(origin, source),
                    overhead_s=_TOTAL_COST_FACTOR * (start_time - hook_time),
                    is_pinned=is_pinned,
                    is_blocking=not _is_non_blocking(call),
                )
                write_copy = functools.partial(self._write_copy, pack_row, is_training_thread, is_side_stream)
                self._timer.end_stream_intervals(interval, write_copy)
            return True

        return end_copy

    def _write_copy(
        self, pack_row: Callable[..., bytes], is_training_thread: bool, is_side_stream: bool, durations: list[float]
    ) -> None:
        if is_training_thread:
            exposed_s = min(durations)
        elif is_side_stream:
            exposed_s = 0
        else:  # The training thread may queue kernels between another thread's events on the same stream.
            exposed_s = math.nan
        self._write_row(pack_row(device_s=durations[0], exposed_s=exposed_s))

    def _get_site_id(self, origin: _Origin, source: torch.Tensor) -> int:
        is_image = source.ndim >= _MIN_IMAGE_DIMENSIONS and math.prod(source.shape[1:]) >= _MIN_IMAGE_ELEMENTS
        dtype = str(source.dtype).removeprefix("torch.")
        key = (origin.file, origin.line, dtype, is_image)
        if key not in self._site_ids:
            site_id = self._site_ids.setdefault(key, len(self._site_ids) + 1)
            site = CopySite(
                timestamp=perf_counter(), id=site_id, file=origin.file, line=origin.line, dtype=dtype, is_image=is_image
            )
            self._sink.write_event(site)
        return self._site_ids[key]

    def _begin_stream_wait(self, frame: FrameType) -> None:
        """Time how long the default stream stalls in the Event.wait() of `frame`, as it does for a prefetched copy."""
        self._thread_state.stream_wait = None
        if not self._has_side_stream_copy or threading.get_ident() != self._training_thread_id:
            return
        origin = self._find_origin(frame)
        if origin is None or origin.is_in_model:
            return
        device = self._timer.get_usable_device()
        if device and (frame.f_locals.get("stream") or device.get_current_stream()) == device.default_stream:
            interval = self._timer.begin_interval(device, [device.default_stream])
            self._thread_state.stream_wait = (interval, origin.phase) if interval else None

    def _end_stream_wait(self) -> None:
        stream_wait, self._thread_state.stream_wait = self._thread_state.stream_wait, None
        if stream_wait:
            interval, phase = stream_wait
            pack_row = functools.partial(_pack_row, perf_counter(), SiteCopyKind.STREAM_WAIT, phase)
            self._timer.end_interval(interval, lambda stall_s: self._write_row(pack_row(exposed_s=stall_s)))

    def _write_in_order(self, device: cuda.CudaDevice, row: bytes) -> None:
        """Write `row` after the pending copies, so that only the last step in the table can be incomplete."""
        if interval := self._timer.begin_interval(device, []):
            self._timer.end_stream_intervals(interval, lambda _durations: self._write_row(row))


def _is_non_blocking(call: TensorCall) -> bool:
    """Return the `non_blocking` argument of `call`, which is the first Boolean parameter of each method."""
    positional_value = next((argument for argument in call.args if type(argument) is bool), False)
    return bool(call.kwargs.get("non_blocking", positional_value))


def _pack_row(
    timestamp: float,
    kind: SiteCopyKind,
    phase: Phase,
    *,
    site_id: int = 0,
    device_s: float = 0,
    exposed_s: float = 0,
    overhead_s: float = 0,
    byte_count: int = 0,
    is_pinned: bool = False,
    is_blocking: bool = False,
) -> bytes:
    return SITE_COPIES.pack(
        timestamp, kind, phase, site_id, device_s, exposed_s, overhead_s, byte_count, is_pinned, is_blocking
    )
