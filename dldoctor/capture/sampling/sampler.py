"""The one thread per process that samples the stacks of the threads that are fetching a batch."""

import functools
import math
import random
import sys
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from types import FrameType
from typing import Protocol

from dldoctor.capture.guard import report_probe_error
from dldoctor.capture.sampling import switch_interval
from dldoctor.capture.sampling.frames import FrameOffsets, StackCapture
from dldoctor.capture.sampling.schedule import SamplingSchedule
from dldoctor.capture.sampling.stack_recorder import is_idle_thread
from dldoctor.capture.threads import is_background_thread, start_background_thread
from dldoctor.system import procfs

# Reading another thread's frames is unsafe without the GIL.
_IS_SUPPORTED = sys._is_gil_enabled()
_IDLE_TIMEOUT_S = 5
# Intervals vary by this share, so that samples do not alias with the job's period.
_JITTER = 0.4
_CONTENTION_CHECK_PERIOD = 8
_CONTENTION_SMOOTHING = 0.25
_CONTENTION_THRESHOLD = 0.5

type SampleWriter = Callable[[float, float], None]
"""Records a sample, given the interval that it represents and how late it was taken, both in seconds."""


class SamplingTarget(Protocol):
    def inspect_stack(
        self, thread: SampledThread, stack: FrameOffsets, other_threads: dict[int, FrameType]
    ) -> SampleWriter | None:
        """Examine `stack` while the job is paused. The result must not reference the job's frames or objects."""


class SampledThread:
    """The sampler's state for one of the job's threads. Create it on that thread."""

    def __init__(self) -> None:
        self.clocks = procfs.ThreadClocks()
        self.target: SamplingTarget | None = None
        self.selected_id: int | None = None
        """The thread's id while `target` is set."""
        self.select = functools.partial(self.__dict__.get, "selected_id")
        self.end_time = 0.0
        self.short_interval_deadline = math.inf


class Sampler:
    """Samples threads between `begin` and `end`.

    Args:
        worker_count: The number of processes that fetch for the same loader.
        age_s: How long the loader has run, so that each epoch's new workers continue its schedule.
    """

    def __init__(self, worker_count: int = 1, age_s: float = 0) -> None:
        self.switch_interval = switch_interval.SwitchIntervalController()
        self.start_time = perf_counter() - age_s
        self._schedule = SamplingSchedule(worker_count)
        self._random = random.Random()  # The global generator belongs to the job.
        self._local = threading.local()
        self._threads: list[SampledThread] = []
        self._active_threads: set[SampledThread] = set()
        self._can_start = _IS_SUPPORTED
        self._previous_cpu_s = 0.0
        self._sample_count = 0
        self._contention = 0.0
        self._instructions: dict[int, tuple[int, int]] = {}

    def get_current_thread(self) -> SampledThread:
        thread: SampledThread | None = getattr(self._local, "thread", None)
        if thread is None:
            thread = self._local.thread = SampledThread()
            live_ids = {live_thread.ident for live_thread in threading.enumerate()} - {threading.get_ident()}
            self._threads = [other for other in self._threads if other.clocks.thread_id in live_ids] + [thread]
        return thread

    def begin(self, thread: SampledThread, target: SamplingTarget, short_interval_deadline: float = math.inf) -> None:
        """Pass the stack samples of `thread` to `target`.

        At `short_interval_deadline`, the job's switch interval is restored even if `end` was not called.
        """
        thread.short_interval_deadline = short_interval_deadline
        thread.target = target
        thread.selected_id = thread.clocks.thread_id
        self._active_threads.add(thread)
        self.switch_interval.begin_sampling()
        if self._can_start:
            self._can_start = False
            start_background_thread(self._run)

    def end(self, thread: SampledThread, end_time: float) -> None:
        thread.selected_id = thread.target = None
        thread.end_time = end_time
        self._active_threads.discard(thread)
        if not self._active_threads:
            self.switch_interval.end_sampling()

    def _run(self) -> None:
        try:
            procfs.request_low_latency_wakeups()
            self._sample_until_idle()
            self._previous_cpu_s += thread_time()
            self._can_start = True
        except Exception as error:
            report_probe_error("stack sampling", error)
        finally:
            self.switch_interval.allow_preemption()

    def _sample_until_idle(self) -> None:
        deadline = perf_counter()
        # A uniform first delay gives a short-lived worker its fair chance of being sampled.
        jitter = self._random.random()
        while self._active_threads or any(deadline - thread.end_time < _IDLE_TIMEOUT_S for thread in self._threads):
            cpu_s = self._previous_cpu_s + thread_time()
            interval_s = self._schedule.compute_interval_s(deadline - self.start_time, cpu_s)
            deadline += interval_s * jitter
            writers = self._take_samples(deadline)
            # A late sample represents all the intervals that it missed.
            missed_s = max(perf_counter() - deadline, 0) // interval_s * interval_s
            deadline += missed_s
            self.switch_interval.allow_preemption()
            for write_sample in writers:
                write_sample(interval_s, missed_s)
            self._expire_short_interval(deadline)
            self._schedule.count_wakeup(is_hit=bool(writers))
            jitter = self._random.uniform(1 - _JITTER, 1 + _JITTER)

    def _expire_short_interval(self, now: float) -> None:
        deadlines = [thread.short_interval_deadline for thread in self._threads if thread.target]
        if deadlines and now > max(deadlines):
            self.switch_interval.end_sampling()

    def _take_samples(self, deadline: float) -> list[SampleWriter]:
        """Sleep until `deadline`, then inspect each active thread. The frames are released on return."""
        threads = self._threads
        capture = StackCapture([thread.select for thread in threads], self.switch_interval.prevent_preemption)
        previous_wakeup_count = procfs.count_thread_wakeups()
        stacks = capture.run(deadline - perf_counter())
        wakeup_count = procfs.count_thread_wakeups() - previous_wakeup_count
        writers = []
        for thread, stack in zip(threads, stacks, strict=True):
            capture.innermost_frames.pop(thread.clocks.thread_id, None)
            if (
                stack
                and thread.target
                and (writer := thread.target.inspect_stack(thread, stack, capture.innermost_frames))
            ):
                writers.append(writer)
        if writers:
            self._sample_count += 1
            if self._sample_count % _CONTENTION_CHECK_PERIOD == 1:
                self._update_contention(capture.innermost_frames, has_concurrent_fetches=len(writers) > 1)
            self.switch_interval.adapt(wakeup_count, self._contention > _CONTENTION_THRESHOLD)
        return writers

    def _update_contention(self, other_threads: dict[int, FrameType], has_concurrent_fetches: bool) -> None:
        """Estimate how often other Python threads make progress, and so compete for the GIL."""
        is_contended = has_concurrent_fetches
        instructions = {}
        for thread_id, frame in other_threads.items():
            if not is_background_thread(thread_id) and not is_idle_thread(frame):
                instructions[thread_id] = (id(frame.f_code), frame.f_lasti)
                is_contended |= self._instructions.get(thread_id, instructions[thread_id]) != instructions[thread_id]
        self._instructions = instructions
        self._contention += (is_contended - self._contention) * _CONTENTION_SMOOTHING
