"""Time and sample the work that a fetching thread does outside torch's fetch()."""

import math
from time import perf_counter

from dldoctor.capture.probes.sample import SampleTimer
from dldoctor.capture.probes.stack import StackProbe
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.sampling.sampler import SampledThread, Sampler, SamplingTarget
from dldoctor.records.tables import IntervalTables

# A shorter interval gets no row, and the next one does not read the run-queue delay.
_MIN_INTERVAL_S = 2e-4


class IntervalProbe:
    """Records the intervals between `begin` and `end` in the `tables` of `owner`."""

    def __init__(self, sink: RecordSink, owner: tuple[int, int], sampler: Sampler, tables: IntervalTables) -> None:
        self._sampler = sampler
        self._pack_row = tables.intervals.pack
        self._write_row = sink.open_table(tables.intervals, *owner)
        self._stack_probe = StackProbe(sink, owner, SampleTimer(sink, owner), sampler.start_time, tables.stack_samples)
        self._is_reading_clocks = True
        # The state of the current interval.
        self._thread: SampledThread | None = None
        self._outer_target: SamplingTarget | None = None
        self._start_time = 0.0
        self._start_queued_s = math.nan

    def begin(self) -> None:
        self.end()
        thread = self._sampler.get_current_thread()
        self._start_queued_s = self._read_queued_s(thread)
        self._start_time = self._stack_probe.batch_start_time = perf_counter()
        self._outer_target = thread.target
        self._thread = thread
        self._sampler.begin(thread, self._stack_probe)

    def end(self) -> None:
        """End the current interval, if there is one."""
        thread = self._thread
        if thread is None:
            return
        self._thread = None
        end_time = perf_counter()
        if self._outer_target:
            self._sampler.begin(thread, self._outer_target)
        else:
            self._sampler.end(thread, end_time)
        wall_s = end_time - self._start_time
        if wall_s >= _MIN_INTERVAL_S:
            queued_s = min(self._read_queued_s(thread) - self._start_queued_s, wall_s)
            self._write_row(self._pack_row(self._start_time, wall_s, queued_s))
        self._is_reading_clocks = wall_s >= _MIN_INTERVAL_S

    def _read_queued_s(self, thread: SampledThread) -> float:
        return thread.clocks.read_totals()[1] if self._is_reading_clocks else math.nan
