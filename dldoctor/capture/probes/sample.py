"""Track which sample is being loaded and from which file, and record the unusually slow ones."""

import heapq
import os
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from dldoctor.capture.record_buffer import RecordSink
from dldoctor.capture.shared_memory.status_slot import SAMPLE_INDEX, StatusSlot, encode_index, format_index
from dldoctor.records.events import SlowSampleDetected
from dldoctor.records.path_redaction import anchor_path, redact_path

_OUTLIER_FACTOR = 4
_MIN_OUTLIER_S = 0.01
_MAX_RECORDED_OUTLIERS = 16
# The baseline starts as the minimum of this many samples, because the first includes imports.
_INITIAL_SAMPLE_COUNT = 3
# It then moves by this factor per sample, which approximates a median.
_BASELINE_STEP = 1.1


class SampleTimer:
    """Times the samples of one loader in one process. A worker also publishes them in its `slot`."""

    def __init__(self, sink: RecordSink, owner: tuple[int, int], slot: StatusSlot | None = None) -> None:
        self.slot = slot
        self.file: str | None = None
        self.start_time: float | None = None
        """The start of the current sample, or None if no sample is being timed."""
        self.has_outliers = False
        self.outlier_s = 0.0
        """The time that the current batch's outliers took above the baseline."""
        self._sink = sink
        self._owner = owner
        self._index: Any = None
        self._sample_count = 0
        self._baseline_s = 0.0
        self._outlier_durations: list[float] = []

    def end_batch(self) -> None:
        self._index = self.file = self.start_time = None

    def begin_sample(self, index: Any) -> None:
        self.end_sample()
        self._index = index
        self.file = None
        self.start_time = perf_counter()

    def end_sample(self) -> None:
        if self.start_time is None:
            return
        duration_s = perf_counter() - self.start_time
        if self.is_outlier(duration_s):
            self._record_outlier(self.start_time, duration_s)
        self._sample_count += 1
        if self._sample_count > _INITIAL_SAMPLE_COUNT:
            self._baseline_s *= _BASELINE_STEP if duration_s > self._baseline_s else 1 / _BASELINE_STEP
        elif self._sample_count == 1 or duration_s < self._baseline_s:
            self._baseline_s = duration_s
        self.start_time = None

    def is_outlier(self, duration_s: float) -> bool:
        return (
            duration_s > _MIN_OUTLIER_S and duration_s > _OUTLIER_FACTOR * self._baseline_s and self._sample_count > 1
        )

    def set_file(self, source: object) -> str | None:
        """Attribute the current sample to `source`, a path or a file object. Return its path, if it has one."""
        path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        if not isinstance(path, str | os.PathLike):
            return None
        name = os.fsdecode(path)
        if not name or name.startswith("<"):
            return None
        self.file = redact_path(name)
        if self.slot:
            self.slot.set_file(anchor_path(self.file))
        return self.file

    def _record_outlier(self, start_time: float, duration_s: float) -> None:
        self.has_outliers = True
        self.outlier_s += duration_s - self._baseline_s
        if len(self._outlier_durations) < _MAX_RECORDED_OUTLIERS:
            heapq.heappush(self._outlier_durations, duration_s)
        elif heapq.heappushpop(self._outlier_durations, duration_s) == duration_s:
            return
        event = SlowSampleDetected(
            timestamp=start_time,
            seconds=duration_s,
            baseline_s=self._baseline_s,
            index=format_index(self._index),
            file=self.file,
        )
        self._sink.write_event(event, *self._owner)


class InstrumentedIndices(list[Any]):
    """A batch's indices, which report each sample as torch iterates over them. The dataset never sees this list."""

    timer: SampleTimer
    has_real_indices: bool
    """False for an iterable dataset, whose indices are placeholders."""
    is_timed: bool

    def __iter__(self) -> Iterator[Any]:
        timer = self.timer
        slot_words = timer.slot.words if timer.slot and self.has_real_indices else None
        for index in super().__iter__():
            if slot_words is not None:
                is_plain = type(index) is int and 0 <= index < 2**63
                slot_words[SAMPLE_INDEX] = index if is_plain else encode_index(index)
            if self.is_timed:
                timer.begin_sample(index if self.has_real_indices else None)
            yield index
