"""Record the stack samples of one loader in one process."""

import functools
import os
import random
import sys
from time import perf_counter
from types import FrameType
from typing import NamedTuple

from dldoctor.capture import torch_internals
from dldoctor.capture.probes.sample import SampleTimer
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.sampling import stack_recorder
from dldoctor.capture.sampling.frames import FrameOffsets
from dldoctor.capture.sampling.helper_threads import choose_helper_thread, read_sampled_state
from dldoctor.capture.sampling.sampler import SampledThread, SampleWriter
from dldoctor.records.events import Event, HeapUsage
from dldoctor.records.tables import GAPS, STACK_SAMPLES, Table, ThreadState
from dldoctor.system import procfs, resources

_THREAD_COUNT_PERIOD = 32
# The heap is measured each time the run's age has grown by this factor.
_HEAP_AGE_FACTOR = 4 / 3
_MIN_HEAP_INTERVAL_S = 0.5


class _StackSample(NamedTuple):
    stack_id: int
    thread: SampledThread
    helper_id: int | None
    batch_start_time: float
    outlier_start_time: float | None
    """The start of the current dataset sample, if it is already unusually slow."""
    path_candidates: list[str]


class StackProbe:
    """The SamplingTarget for the files of `owner`. `start_time` is when the loader started; samples go to `table`."""

    def __init__(
        self,
        sink: RecordSink,
        owner: tuple[int, int],
        sample_timer: SampleTimer,
        start_time: float,
        table: Table = STACK_SAMPLES,
    ) -> None:
        self.batch_start_time = 0.0
        self.is_first_batch = True
        self.max_thread_count: int | None = None
        """The fetching thread plus the native threads of its process."""
        self._sink = sink
        self._owner = owner
        self._table = table
        self._write_row = sink.open_table(table, *owner)
        self._recorder = stack_recorder.StackRecorder(self._write_event)
        self._sample_timer = sample_timer
        self._start_time = start_time
        self._next_heap_time = self._compute_next_heap_time()
        self._sample_count = 0

    @functools.cached_property
    def _random(self) -> random.Random:
        return random.Random()

    def inspect_stack(
        self, thread: SampledThread, stack: FrameOffsets, other_threads: dict[int, FrameType]
    ) -> SampleWriter | None:
        is_gap = self._table is GAPS.stack_samples
        stack = _get_worker_loop_frames(stack) if is_gap else stack_recorder.get_fetch_frames(stack)
        if not stack:
            return None
        helper = None
        if stack_recorder.is_waiting_for_thread(stack[0][0]):
            helper = choose_helper_thread(other_threads, self._random)
        timer = self._sample_timer
        sample_start_time = timer.start_time
        is_outlier = sample_start_time is not None and timer.is_outlier(perf_counter() - sample_start_time)
        sample = _StackSample(
            stack_id=self._recorder.identify_stack(stack, thread.clocks.thread_id, helper),
            thread=thread,
            helper_id=helper[0] if helper else None,
            batch_start_time=self.batch_start_time,
            outlier_start_time=sample_start_time if is_outlier else None,
            path_candidates=stack_recorder.collect_path_candidates(stack) if is_outlier and not timer.file else [],
        )
        return functools.partial(self._write_sample, sample)

    def _write_event(self, event: Event) -> None:
        self._sink.write_event(event, *self._owner)

    def _write_sample(self, sample: _StackSample, interval_s: float, missed_s: float) -> None:
        now = perf_counter()
        weight_s = interval_s + min(missed_s, max(now - sample.batch_start_time, 0))
        timestamp = max(now - weight_s, sample.batch_start_time)
        # The first batch's page faults load libraries, not data.
        page_fault_state = ThreadState.WAITING if self.is_first_batch else ThreadState.IN_IO
        state = read_sampled_state(sample.thread, sample.helper_id, missed_s, page_fault_state)
        is_outlier = sample.outlier_start_time is not None
        self._write_row(self._table.pack(timestamp, weight_s, sample.stack_id, state, is_outlier))
        self._recorder.write_definitions()
        path = next(filter(os.path.isfile, sample.path_candidates), None)
        if path and self._sample_timer.start_time == sample.outlier_start_time:
            self._sample_timer.file = path
        if self._sample_count % _THREAD_COUNT_PERIOD == 0 and (thread_count := procfs.count_threads()):
            native_thread_count = thread_count - len(sys._current_exceptions())  # One entry per Python thread.
            self.max_thread_count = max(self.max_thread_count or 0, native_thread_count + 1)
        self._sample_count += 1
        if now > self._next_heap_time:
            self._write_heap_usage()

    def _write_heap_usage(self) -> None:
        self._next_heap_time = self._compute_next_heap_time()
        free_bytes = resources.get_heap_free_bytes()
        if free_bytes is not None:
            self._write_event(HeapUsage(timestamp=perf_counter(), free_bytes=free_bytes))

    def _compute_next_heap_time(self) -> float:
        now = perf_counter()
        return max(self._start_time + (now - self._start_time) * _HEAP_AGE_FACTOR, now + _MIN_HEAP_INTERVAL_S)


def _get_worker_loop_frames(stack: FrameOffsets) -> FrameOffsets:
    """Return the part of `stack` that a worker's loop has called."""
    for depth, (frame, _) in enumerate(stack):
        if torch_internals.is_worker_loop_frame(frame):
            return stack[:depth]
    return []
