"""Sample one process: its stacks with py-spy, and its main thread's scheduler state from /proc."""

import time
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from dldoctor.records.attach import WorkerProfile
from dldoctor.records.stack import Stack
from dldoctor.records.tables import ThreadState
from dldoctor.sources.attach.process_tree import TargetProcess
from dldoctor.sources.attach.py_spy import PySpyRecording, StackTrace, ThreadSamples
from dldoctor.sources.attach.thread_analysis import count_fetch_samples
from dldoctor.stacks.builder import StackBuilder, find_worker_loop_frame
from dldoctor.system.procfs import ThreadFile, read_thread_state

# An idle worker wakes up every five seconds.
_MAX_IDLE_WAKEUPS_PER_S = 0.5
_WAKEUP_COUNT_MARGIN = 2


class _SchedulerCounters(NamedTuple):
    """The wall clock, followed by the fields of a thread's schedstat file."""

    wall_ns: int
    running_ns: int
    queued_ns: int
    wakeup_count: int


class ProcessSampler:
    """The py-spy `recording` and the /proc readings of `target`."""

    def __init__(self, target: TargetProcess, recording: PySpyRecording) -> None:
        self.target = target
        self.recording = recording
        self.threads: list[ThreadSamples] = []
        """Empty until `collect_samples` is called."""
        self._syscall_file = ThreadFile(target.pid, "syscall", target.pid)
        self._schedstat_file = ThreadFile(target.pid, "schedstat", target.pid)
        self._state_counts = Counter[ThreadState]()
        self._initial_counters: _SchedulerCounters | None = None
        self._counter_deltas: _SchedulerCounters | None = None
        self.poll_thread_state()

    def poll_thread_state(self) -> None:
        """Record the main thread's current state and scheduler counters."""
        state = read_thread_state(self._syscall_file)
        if state != ThreadState.UNKNOWN:
            self._state_counts[state] += 1
        fields = self._schedstat_file.read_fields()
        if not fields:
            return
        counters = _SchedulerCounters(time.perf_counter_ns(), *map(int, fields))
        if self._initial_counters is None:
            self._initial_counters = counters
        else:
            deltas = (current - initial for current, initial in zip(counters, self._initial_counters, strict=True))
            self._counter_deltas = _SchedulerCounters(*deltas)

    def collect_samples(self) -> None:
        """Read the stopped recording into `threads`. The properties below require it."""
        self.threads = self.recording.read_threads()

    @cached_property
    def is_worker(self) -> bool:
        main_thread_traces = set(self.threads[0]) if self.threads else set()
        return any(find_worker_loop_frame(trace) is not None for trace in main_thread_traces)

    @cached_property
    def fetch_sample_counts(self) -> dict[StackTrace, float]:
        return count_fetch_samples(self.threads)

    @property
    def was_scheduled(self) -> bool:
        """Whether the main thread woke up more often than an idle worker does. True if that is unknown."""
        deltas = self._counter_deltas
        if deltas is None:
            return True
        return deltas.wakeup_count > _WAKEUP_COUNT_MARGIN + _MAX_IDLE_WAKEUPS_PER_S * deltas.wall_ns / 1e9

    @property
    def was_active(self) -> bool:
        return bool(self.fetch_sample_counts) or self.was_scheduled

    def build_profile(self, builder: StackBuilder, command: str | None) -> WorkerProfile:
        """Return the profile of the process. `command` is the name of the job's most frequent subprocess."""
        rate_hz = self.recording.rate_hz
        seconds_by_stack: dict[Stack, float] = defaultdict(float)
        for trace, sample_count in self.fetch_sample_counts.items():
            seconds_by_stack[builder.build_stack(trace, command)] += sample_count / rate_hz
        profile = WorkerProfile(
            seconds=len(self.threads[0]) / rate_hz,
            stacks=seconds_by_stack,
            stack_sample_count=round(sum(self.fetch_sample_counts.values())),
            is_worker=self.is_worker,
        )
        if self._state_counts:
            profile.io_share = self._state_counts[ThreadState.IN_IO] / self._state_counts.total()
        if deltas := self._counter_deltas:
            profile.running_share = deltas.running_ns / deltas.wall_ns
            profile.queued_share = deltas.queued_ns / deltas.wall_ns
        return profile
