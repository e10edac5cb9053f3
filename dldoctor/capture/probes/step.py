"""Time each call that a loop makes to its loader."""

import threading
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from torch import cuda, is_grad_enabled

from dldoctor.capture.guard import remove_wrapper_frame
from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.torch_internals import get_autograd_sequence_number
from dldoctor.records.events import LoaderInfo
from dldoctor.records.tables import CALLS, CallFlags, CallKind

# A full inspection of the loop costs about 15 microseconds, which would show in shorter steps than this.
_FAST_STEP_S = 2e-3
_FAST_PATH_STEP_COUNT = 255
_MIN_STEPS_BEFORE_FAST_PATH = 64
_MAX_OPTIMIZER_STEPS = 255  # The column is one byte.

# Enum arithmetic and attribute lookups are too slow for these paths.
_pack_row = CALLS.pack
_DELIVERED = CallKind.DELIVERED.value
_BUILT_GRAPH = CallFlags.BUILT_GRAPH.value
_GRAD_OFF = CallFlags.GRAD_OFF.value
_OFF_MAIN_THREAD = CallFlags.OFF_MAIN_THREAD.value
_INSIDE_OTHER_LOADER = CallFlags.INSIDE_OTHER_LOADER.value


class _CallContext(threading.local):
    active_probe: StepProbe | None = None
    """The probe of the innermost loader call in progress on this thread."""


call_context = _CallContext()


class DeviceTimer(Protocol):
    """Measures how long the GPU is idle during loader calls."""

    idle_s: float | None

    def begin_call(self) -> None: ...

    def end_call(self, request_time: float, is_delivered: bool) -> None: ...


class LoopObserver(Protocol):
    """Follows the training loop's own loader calls."""

    def begin_request(self, probe: StepProbe, is_next: bool) -> bool:
        """Return whether the step is timed, in which case `end_request` and the next call must be reported too."""

    def end_request(self, is_delivered: bool) -> None: ...


class LoaderCall(NamedTuple):
    """An iter() or next() call in progress."""

    probe: StepProbe
    request_time: float
    flags: int
    optimizer_steps: int
    outer_probe: StepProbe | None


class StepProbe:
    """Records the calls to the loader that `info` describes."""

    def __init__(
        self,
        info: LoaderInfo,
        sink: RecordSink,
        optimizer: OptimizerProbe,
        device_timer: DeviceTimer,
        loop_observer: LoopObserver | None = None,
    ) -> None:
        self.info = info
        self.device_timer = device_timer
        self.step_count = 0
        self.pass_count = 0
        self.pass_start_step = 0
        self.is_exhausted = False
        self.is_training = False
        """An autograd graph was built, or an optimizer stepped, between two of its batches."""
        self.has_optimizer_steps = False
        self.is_grad_enabled = True
        self.is_background = True
        """A thread other than the training loop's requests its batches."""
        self.thread_id: int | None = None
        self.wait_s = 0.0
        self.compute_s = 0.0
        """The total time between a delivery and the next request."""
        self.request_time: float | None = None
        """The start of the call in progress, or None between calls."""
        self.step_listeners: list[Callable[[StepProbe], None]] = []
        """Called before each next(). They disable the fast path."""
        self.fast_steps_left = 0
        """How many more calls may use `call_next_fast`."""
        self._optimizer = optimizer
        self._loop_observer = loop_observer
        self._is_step_timed = False
        self._write_row = sink.open_table(CALLS, info.loader_id)
        self._main_thread_id = threading.main_thread().ident
        self._sequence_number = 0
        self._optimizer_step_count = optimizer.step_count
        self._delivery_time: float | None = None
        self._flags = 0
        self._builds_graph = False
        self._uses_cuda = False
        self._has_inner_loader = False
        sink.write_event(info)

    @property
    def is_mid_pass(self) -> bool:
        return self._delivery_time is not None

    def begin_call(self, is_next: bool = True) -> LoaderCall:
        """Begin a next() call, or else an iter() call. Pass the result to `end_next_call` or `end_iter_call`."""
        outer_probe = call_context.active_probe
        optimizer_steps = min(self._optimizer.step_count - self._optimizer_step_count, _MAX_OPTIMIZER_STEPS)
        flags = self._inspect_loop(is_next, optimizer_steps)
        if outer_probe is not None:
            flags |= _INSIDE_OTHER_LOADER
            outer_probe._has_inner_loader = True
        if not is_next:
            self.pass_start_step = self.step_count
        elif self.step_listeners:
            for listener in self.step_listeners:
                listener(self)
        if self._loop_observer and outer_probe is None and not self.is_background:
            self._is_step_timed = self._loop_observer.begin_request(self, is_next)
        if not self.is_background and (self._uses_cuda or cuda.is_initialized()):
            self._uses_cuda = True
            self.device_timer.begin_call()
        call_context.active_probe = self
        self.request_time = request_time = perf_counter()
        self.fast_steps_left = 0
        if is_next and self._delivery_time:
            compute_s = request_time - self._delivery_time
            self.compute_s += compute_s
            if compute_s < _FAST_STEP_S and flags == self._flags and self._supports_fast_path():
                self.fast_steps_left = _FAST_PATH_STEP_COUNT
        self._optimizer.next_reported_step = self._optimizer.step_count + self.fast_steps_left
        self._flags = flags
        return LoaderCall(self, request_time, flags, optimizer_steps, outer_probe)

    def end_call(self, call: LoaderCall, kind: int) -> None:
        """Record `call` with the CallKind `kind`."""
        now = perf_counter()
        call_context.active_probe = call.outer_probe
        self.request_time = self._delivery_time = None
        self._write_row(_pack_row(call.request_time, now - call.request_time, kind, call.flags, call.optimizer_steps))
        self.wait_s += now - call.request_time
        self.is_exhausted = kind == CallKind.EXHAUSTED
        self._optimizer_step_count = self._optimizer.step_count
        if kind == _DELIVERED:
            self.step_count += 1
            self._delivery_time = now
        else:
            self.fast_steps_left = self._optimizer.next_reported_step = 0
        if self._uses_cuda and not self.is_background:
            self.device_timer.end_call(call.request_time, kind == _DELIVERED)
        if self._is_step_timed and self._loop_observer and call.outer_probe is None:
            self._loop_observer.end_request(kind == _DELIVERED)

    def record_implicit_step(self) -> None:
        """Record an optimizer step that no loader supplied a batch for, as a delivery without a wait."""
        self._write_row(_pack_row(perf_counter(), 0, _DELIVERED, _BUILT_GRAPH, 1))
        self.step_count += 1
        self.is_training = True

    def cancel_call(self) -> None:
        """Forget a call whose hooks were interrupted, so that it is not mistaken for a hang."""
        self.request_time = None
        if call_context.active_probe is self:
            call_context.active_probe = None

    def call_next_fast(self, advance: Callable[[Any], Any], iterator: Any) -> Any:
        """Time `advance(iterator)` in a fast, steady loop, assuming the flags of the last `begin_call`."""
        optimizer_step_count = self._optimizer.step_count
        optimizer_steps = (optimizer_step_count - self._optimizer_step_count) & _MAX_OPTIMIZER_STEPS
        self._optimizer_step_count = optimizer_step_count
        request_time = perf_counter()
        try:
            self.request_time = request_time
            batch = advance(iterator)
            self.request_time = None
        except BaseException as error:
            self.request_time = None
            remove_wrapper_frame(error)
            call = LoaderCall(self, request_time, self._flags, optimizer_steps, call_context.active_probe)
            end_next_call(call, None, error)
            raise
        now = perf_counter()
        self._write_row(_pack_row(request_time, now - request_time, _DELIVERED, self._flags, optimizer_steps))
        self.compute_s += request_time - (self._delivery_time or request_time)
        self._delivery_time = now
        self.wait_s += now - request_time
        self.step_count += 1
        self.fast_steps_left -= 1
        return batch

    def _inspect_loop(self, is_next: bool, optimizer_steps: int) -> int:
        """Update what is known of the calling loop, and return its CallFlags."""
        thread_id = get_ident()
        sequence_number = get_autograd_sequence_number()
        built_graph = sequence_number != self._sequence_number and thread_id == self.thread_id
        self._sequence_number = sequence_number
        self.thread_id = thread_id
        # During a training pass the grad mode does not change, and reading it costs a microsecond or two.
        if not (built_graph and self._delivery_time and self.is_grad_enabled):
            self.is_grad_enabled = is_grad_enabled()
        flags = _BUILT_GRAPH if built_graph else 0
        if not self.is_grad_enabled:
            flags |= _GRAD_OFF
        elif is_next and self._delivery_time and (built_graph or optimizer_steps):
            self.is_training = True
            self.has_optimizer_steps |= optimizer_steps > 0
            self._builds_graph |= built_graph
        if thread_id == self._main_thread_id:
            self.is_background = False
            return flags
        self.is_background = not self._builds_graph
        return flags | _OFF_MAIN_THREAD

    def _supports_fast_path(self) -> bool:
        if self.step_count <= _MIN_STEPS_BEFORE_FAST_PATH or self.step_listeners or self._is_step_timed:
            return False
        return not (self._uses_cuda or self._has_inner_loader or self.info.pin_memory or self.is_background)


def end_next_call(call: LoaderCall, _batch: object, error: BaseException | None) -> None:
    """Record a next() call that returned a batch or raised `error`."""
    if error is None:
        call.probe.end_call(call, _DELIVERED)
    else:
        call.probe.end_call(call, CallKind.EXHAUSTED if isinstance(error, StopIteration) else CallKind.FAILED)


def end_iter_call(call: LoaderCall, _iterator: object, error: BaseException | None) -> None:
    """Record an iter() call that returned or raised `error`."""
    call.probe.pass_count += 1
    if error is None:
        call.probe.end_call(call, CallKind.OPENED)
    else:
        end_next_call(call, None, error)
