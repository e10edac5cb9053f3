"""Record the stack samples of the training thread outside the model and outside torch's fetcher."""

import functools
import random
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import NamedTuple

from dldoctor.capture import guard
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.sampling import stack_recorder
from dldoctor.capture.sampling.frames import FrameOffsets, get_frame_offsets, get_module_name, is_internal_frame
from dldoctor.capture.sampling.helper_threads import choose_helper_thread, read_sampled_state
from dldoctor.capture.sampling.sampler import SampledThread, SampleWriter
from dldoctor.records.events import ModelCallSite
from dldoctor.records.tables import LOOP_SAMPLES, Phase
from dldoctor.stacks.patterns import SAMPLER_CALLER, is_model_frame

# The first call may be a warm-up or a shape check outside the training loop.
_CALL_SITE_STEPS = (1, 3)


@dataclass
class _Interval:
    phase: Phase
    start_time: float
    rows: list[bytes] = field(default_factory=list)
    is_confirmed: bool = False


class _LoopSample(NamedTuple):
    stack_id: int
    thread: SampledThread
    helper_id: int | None
    interval: _Interval


class LoopStackProbe:
    """The SamplingTarget for the training loop."""

    def __init__(self, sink: RecordSink) -> None:
        self.follows_helpers = True
        """False during a wait for workers, which sample themselves. Only the loader's sampler is then recorded."""
        self._sink = sink
        self._write_row = sink.open_table(LOOP_SAMPLES)
        self._recorder = stack_recorder.StackRecorder(sink.write_event)
        self._random = random.Random()
        self._model_call_count = 0
        self._interval = _Interval(Phase.UNKNOWN, 0)

    def begin_interval(self, phase: Phase, start_time: float) -> None:
        self._interval = _Interval(phase, start_time)

    def end_interval(self, phase: Phase) -> None:
        """Write the samples of the current interval, unless it has turned out to belong to another `phase`."""
        interval = self._interval
        if interval.phase is phase:
            interval.is_confirmed = True
            self._write_rows(interval)

    def record_model_call(self, caller: FrameType) -> None:
        """Record the stack from which `caller` calls the model, which shows what precedes that call in the source."""
        self._model_call_count += 1
        if self._model_call_count in _CALL_SITE_STEPS:
            frames = stack_recorder.build_frames(get_frame_offsets(caller))
            self._sink.write_event(ModelCallSite(timestamp=perf_counter(), frames=frames))

    def inspect_stack(
        self, thread: SampledThread, stack: FrameOffsets, other_threads: dict[int, FrameType]
    ) -> SampleWriter | None:
        innermost_frame = stack[0][0]
        helper = None
        if self.follows_helpers and stack_recorder.is_waiting_for_thread(innermost_frame):
            helper = choose_helper_thread(other_threads, self._random)
        elif not self.follows_helpers and not any(frame.f_code.co_name == SAMPLER_CALLER for frame, _ in stack):
            return None
        if is_internal_frame(innermost_frame) and not guard.is_wrapper_frame(innermost_frame):
            return None
        if self._interval.phase is Phase.MODEL and any(is_model_frame(get_module_name(frame)) for frame, _ in stack):
            return None
        # An innermost wrapper represents the native function that it calls. The others are loader hooks.
        stack = stack[:1] + [entry for entry in stack[1:] if not is_internal_frame(entry[0])]
        stack_id = self._recorder.identify_stack(stack, thread.clocks.thread_id, helper)
        sample = _LoopSample(stack_id, thread, helper[0] if helper else None, self._interval)
        return functools.partial(self._write_sample, sample)

    def _write_sample(self, sample: _LoopSample, interval_s: float, missed_s: float) -> None:
        now = perf_counter()
        weight_s = interval_s + min(missed_s, max(now - sample.interval.start_time, 0))
        timestamp = max(now - weight_s, sample.interval.start_time)
        state = read_sampled_state(sample.thread, sample.helper_id, missed_s)
        is_helper = sample.helper_id is not None
        interval = sample.interval
        interval.rows.append(LOOP_SAMPLES.pack(timestamp, weight_s, sample.stack_id, state, interval.phase, is_helper))
        if interval.is_confirmed:
            self._write_rows(interval)
        self._recorder.write_definitions()

    def _write_rows(self, interval: _Interval) -> None:
        rows = interval.rows
        if rows:
            interval.rows = []
            self._write_row(b"".join(rows))
