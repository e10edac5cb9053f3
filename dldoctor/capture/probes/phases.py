"""Split the training thread's time into the phases of a step, with or without a loader.

    request batch   batch delivered      first model call      optimizer step ends    next request
         |---- WAIT ----|---- PREPARE ----|------- MODEL -------|------- OTHER -------|

Without a loader, PREPARE runs from the end of a backward pass or an optimizer step to the next model call. These
intervals are exact, and select the candidates. Stack samples then decide which part of each is input work.
"""

import functools
import math
import random
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Protocol

from dldoctor.capture.probes.loop_stack import LoopStackProbe
from dldoctor.capture.probes.model_events import ModelEvents
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.sampling.sampler import SampledThread, Sampler
from dldoctor.records.tables import PHASES, Phase

# Timing a step costs about 0.1 ms, and more on a GPU. So a random step is timed once per period, which is a share
# of the run's age between these limits.
_TIMED_PERIOD_AGE_SHARE = 0.02
_MAX_TIMED_PERIOD_S = 0.2
_MIN_TIMED_PERIOD_S = 0.04
_MIN_GPU_TIMED_PERIOD_S = 0.1
_ALWAYS_TIMED_STEP_COUNT = 48
_MAX_SKIPPED_STEPS = 1000
# A row covers one step at first, and later this share of the run's age, which bounds the table's size.
_ROW_AGE_SHARE = 1e-3
# A loop that requests this many batches without calling a model does not train.
_MAX_REQUESTS_PER_STEP = 8
# A job that leaves its loop, or only inspects one batch, never ends the phase.
_SHORT_INTERVAL_TIMEOUT_S = 3


class DeviceIntervalTimer(Protocol):
    """Measures on the GPU how long an interval of the host delays the GPU's queue."""

    def begin(self) -> object | None:
        """Begin an interval. Return None if there is no GPU, or if it cannot be timed now."""

    def end(self, interval: object, on_complete: Callable[[float], None]) -> None: ...


class _PhaseTotals:
    """The phases of the timed steps since the previous row."""

    def __init__(self, start_time: float) -> None:
        self.start_time = start_time
        self.step_count = 0
        self.host_s = [0.0] * len(Phase)


class PhaseProbe:
    def __init__(
        self, sink: RecordSink, sampler: Sampler, model_events: ModelEvents, device_timer: DeviceIntervalTimer
    ) -> None:
        self.phase: Phase | None = None
        """The current phase, or None during a step that is not timed."""
        self._write_row = sink.open_table(PHASES)
        self._sampler = sampler
        self._model_events = model_events
        self._device_timer = device_timer
        self._stack_probe = LoopStackProbe(sink)
        self._random = random.Random()
        self._start_time = perf_counter()
        self._totals: _PhaseTotals | None = None
        self._device_s = {Phase.PREPARE: math.nan, Phase.OTHER: math.nan}
        self._uses_gpu = False
        self._timed_step_count = 0
        self._next_timed_step = 0
        self._previous_timed_step = (0, self._start_time)
        # The state of the step that is being timed.
        self._thread: SampledThread | None = None
        self._first_loader: object | None = None
        self._step_start_time = 0.0
        self._phase_start_time = 0.0
        self._step_s = [0.0] * len(Phase)
        self._delivery_count = 0
        self._has_model_call = False
        self._device_interval: object | None = None

    def begin_request(self, loader: object, has_workers: bool, step: int) -> None:
        """Begin the wait for a batch of `loader`. `step` counts the batches of all loaders."""
        if self.phase is not None:
            if not self._is_timed_thread():
                return
            # Several loaders, or one that is read ahead, may supply a step before the model is called.
            is_same_step = self._first_loader and not self._has_model_call
            if is_same_step and self._delivery_count < _MAX_REQUESTS_PER_STEP:
                self._delivery_count += loader is self._first_loader
                self._stack_probe.follows_helpers = not has_workers
                self._enter(Phase.WAIT)
                return
            self._end_step()
        if step >= self._next_timed_step:
            self._stack_probe.follows_helpers = not has_workers
            self._begin_step(loader, Phase.WAIT, step)

    def end_request(self, is_delivered: bool) -> None:
        if self.phase is not Phase.WAIT or not self._is_timed_thread():
            return
        if is_delivered:
            self._stack_probe.follows_helpers = True
            self._enter(Phase.PREPARE)
        else:
            self.cancel_step()

    def begin_step_without_loader(self, step: int) -> None:
        """End the previous step of a loop that has no loader, and begin step number `step`."""
        if self.phase is not None:
            self._end_step()
        if step >= self._next_timed_step:
            self._stack_probe.follows_helpers = True
            self._begin_step(None, Phase.PREPARE, step)

    def end_model_work(self) -> None:
        """End the model phase, or extend it up to now, because a backward pass or an optimizer step has ended."""
        if self.phase in (None, Phase.WAIT) or not self._is_timed_thread():
            return
        # Without a model call, as with a purely functional model, the start of the model phase is unknown.
        self.phase = Phase.MODEL if self._has_model_call else Phase.UNKNOWN
        self._has_model_call = True
        self._enter(Phase.OTHER if self._first_loader else Phase.PREPARE)

    def cancel_step(self) -> None:
        """Discard the step that is being timed, because an epoch ends or an evaluation begins."""
        if self.phase is not None and self._is_timed_thread():
            self.phase = Phase.UNKNOWN
            self._enter(None)

    def _is_timed_thread(self) -> bool:
        return self._thread is not None and self._thread.clocks.thread_id == get_ident()

    def _begin_step(self, loader: object | None, phase: Phase, step: int) -> None:
        if not self._model_events.install():
            return
        now = perf_counter()
        self._schedule_next_step(step, now)
        self._thread = self._sampler.get_current_thread()
        self._first_loader = loader
        self._step_start_time = now
        self._step_s = [0.0] * len(Phase)
        self._delivery_count = 1
        self._has_model_call = False
        self._model_events.set_backward_listener(self.end_model_work)
        self._enter(phase)

    def _schedule_next_step(self, step: int, now: float) -> None:
        previous_step, previous_time = self._previous_timed_step
        self._previous_timed_step = (step, now)
        self._timed_step_count += 1
        skipped_count = 0.0
        if self._timed_step_count > _ALWAYS_TIMED_STEP_COUNT and now > previous_time:
            period_s = min((now - self._start_time) * _TIMED_PERIOD_AGE_SHARE, _MAX_TIMED_PERIOD_S)
            period_s = max(period_s, _MIN_GPU_TIMED_PERIOD_S if self._uses_gpu else _MIN_TIMED_PERIOD_S)
            skipped_count = min(period_s * (step - previous_step) / (now - previous_time) - 1, _MAX_SKIPPED_STEPS)
        # The count is random, because logging and checkpoints recur with a fixed period.
        self._next_timed_step = step + 1 + round(max(skipped_count, 0) * self._random.uniform(0, 2))

    def _end_step(self) -> None:
        if not self._has_model_call:
            self._step_s[Phase.UNKNOWN] += self._step_s[Phase.PREPARE]
            self._step_s[Phase.PREPARE] = 0
            self.phase = Phase.UNKNOWN
        self._enter(None)
        totals = self._totals = self._totals or _PhaseTotals(self._step_start_time)
        totals.step_count += self._delivery_count
        for phase, seconds in enumerate(self._step_s):
            totals.host_s[phase] += seconds
        now = self._phase_start_time
        if now - totals.start_time >= (now - self._start_time) * _ROW_AGE_SHARE:
            device_s = (self._device_s[Phase.PREPARE], self._device_s[Phase.OTHER])
            self._write_row(PHASES.pack(totals.start_time, totals.step_count, *totals.host_s, *device_s))
            self._totals = None
            self._device_s = dict.fromkeys(self._device_s, 0.0 if self._uses_gpu else math.nan)

    def _begin_model(self, caller: FrameType) -> None:
        self._has_model_call = True
        self._enter(Phase.MODEL)
        self._stack_probe.record_model_call(caller)

    def _enter(self, phase: Phase | None) -> None:
        """End the current phase and begin `phase`. The work between the two clock readings belongs to neither."""
        thread = self._thread
        assert thread is not None
        end_time = perf_counter()
        if self.phase is not None:
            self._step_s[self.phase] += end_time - self._phase_start_time
            self._stack_probe.end_interval(self.phase)
            if self._device_interval and self.phase in self._device_s:
                self._device_timer.end(self._device_interval, functools.partial(self._add_device_time, self.phase))
        self.phase = phase
        self._device_interval = self._device_timer.begin() if phase in self._device_s else None
        self._uses_gpu |= self._device_interval is not None
        if phase is Phase.PREPARE:
            self._model_events.arm(self._begin_model)
        else:
            self._model_events.disarm()
        if phase is None:
            self._model_events.set_backward_listener(None)
        # A loop without a loader may fetch its next batch between the forward and the backward pass.
        if phase is None or (phase is Phase.MODEL and self._first_loader):
            self._sampler.end(thread, end_time)
        else:
            self._stack_probe.begin_interval(phase, end_time)
            self._sampler.begin(thread, self._stack_probe, end_time + _SHORT_INTERVAL_TIMEOUT_S)
        self._phase_start_time = perf_counter()

    def _add_device_time(self, phase: Phase, seconds: float) -> None:
        total_s = self._device_s[phase]
        self._device_s[phase] = seconds if math.isnan(total_s) else total_s + seconds
