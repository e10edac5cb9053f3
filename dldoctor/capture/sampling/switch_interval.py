"""Control how soon the sampler gets the GIL, and restore the job's switch interval afterwards."""

import sys
from collections import deque
from collections.abc import Callable
from itertools import repeat
from operator import itemgetter

# At the default of 5 ms the sampler would get the GIL only where the job releases it, and would miss pure Python.
_MIN_INTERVAL_S = 2e-5
# A short interval slows Python threads that compete with each other, so they get this one.
_CONTENDED_INTERVAL_S = 1e-3
# While a long native call holds the GIL, the waiting sampler wakes once per interval and preempts the job. The
# interval adapts so that this happens about this often per sample. Long calls need no short interval.
_TARGET_WAKEUP_COUNT = 16
_MAX_ADAPTED_INTERVAL_S = 4e-4
_MAX_GROWTH = 2
_DECAY = 0.8
# While the sampler reads frames the job must not run: it could advance, or find an object that it freed still alive.
# The value is unusual so that it cannot be mistaken for the job's.
_EXCLUSIVE_INTERVAL_US = 31_303
# A sampling interval ends in this digit, in microseconds, so that it cannot be mistaken for the job's either.
_MARKER_DIGIT = 3
# CPython truncates the interval to a microsecond.
_ROUNDING_MARGIN_US = 0.1


class SwitchIntervalController:
    def __init__(self) -> None:
        self._adapted_interval_s = _MIN_INTERVAL_S
        self._sampling_interval_s = _mark_interval(_MIN_INTERVAL_S)
        self._job_interval_s = _convert_to_seconds(round(sys.getswitchinterval() * 1e6))
        self._is_sampling = False
        self._displaced_intervals = deque([sys.getswitchinterval()], maxlen=1)
        save_interval = map(self._displaced_intervals.append, iter(sys.getswitchinterval, None))
        set_interval = map(sys.setswitchinterval, repeat(_convert_to_seconds(_EXCLUSIVE_INTERVAL_US)))
        self.prevent_preemption: Callable[[], None] = map(
            itemgetter(1), zip(save_interval, set_interval, strict=True)
        ).__next__
        """Lets the calling thread keep the GIL. It is native, as StackCapture requires."""

    def begin_sampling(self) -> None:
        """Shorten the interval, so that the sampler can interrupt Python code promptly."""
        self._is_sampling = True
        self._apply_interval()

    def end_sampling(self) -> None:
        self._is_sampling = False
        self._apply_interval()

    def adapt(self, wakeup_count: int, is_contended: bool) -> None:
        """Adjust the interval after a sample for which the sampler woke `wakeup_count` times."""
        factor = min(max(wakeup_count / _TARGET_WAKEUP_COUNT, _DECAY), _MAX_GROWTH)
        self._adapted_interval_s = min(max(self._adapted_interval_s * factor, _MIN_INTERVAL_S), _MAX_ADAPTED_INTERVAL_S)
        self._sampling_interval_s = _mark_interval(_CONTENDED_INTERVAL_S if is_contended else self._adapted_interval_s)

    def allow_preemption(self) -> None:
        """Undo `prevent_preemption`."""
        if round(sys.getswitchinterval() * 1e6) == _EXCLUSIVE_INTERVAL_US:
            self._apply_interval()

    def _apply_interval(self) -> None:
        """Set the interval for the current state, after saving one that the job has set."""
        interval_us = round(sys.getswitchinterval() * 1e6)
        if interval_us == _EXCLUSIVE_INTERVAL_US:
            interval_us = round(self._displaced_intervals[0] * 1e6)
        if interval_us % 10 != _MARKER_DIGIT:
            self._job_interval_s = _convert_to_seconds(interval_us)
        sys.setswitchinterval(self._sampling_interval_s if self._is_sampling else self._job_interval_s)


def _mark_interval(interval_s: float) -> float:
    return _convert_to_seconds(round(interval_s * 1e5) * 10 + _MARKER_DIGIT)


def _convert_to_seconds(interval_us: int) -> float:
    return (interval_us + _ROUNDING_MARGIN_US) / 1e6
