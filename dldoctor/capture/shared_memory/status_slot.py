"""The batch, sample and file that a worker is loading.

A worker that was killed, or that is blocked while holding the GIL, cannot respond. Its slot can still be read.
"""

import numbers
import os
from time import perf_counter_ns
from typing import Any

from dldoctor.records.events import MAX_BATCH_INDICES, WorkerState

SLOT_BYTES = 1024
_WORD_BYTES = 8
# Word offsets. The batch's first indices start at _BATCH_INDICES, and the file name follows them.
_STATE, SAMPLE_INDEX, _START_NS, _MAX_FETCH_NS, _BATCH_COUNT, _BATCH_SIZE, _FILE_SAMPLE_INDEX, _FILE_LENGTH = range(8)
_BATCH_INDICES = 8
_FILE_OFFSET = (_BATCH_INDICES + MAX_BATCH_INDICES) * _WORD_BYTES
# Values of the _STATE word. They are plain integers because they are written for every batch.
_IDLE, _FETCHING, _COLLATING = range(3)
_NO_INDEX = -(2**63)


class StatusSlot:
    def __init__(self, memory: memoryview, worker_id: int) -> None:
        self.words = memory[:_FILE_OFFSET].cast("q")
        self._file_name = memory[_FILE_OFFSET:]
        self._worker_id = worker_id

    @property
    def max_fetch_s(self) -> float:
        """The duration of the longest batch so far, except the first."""
        return self.words[_MAX_FETCH_NS] / 1e9

    @property
    def current_fetch_s(self) -> float | None:
        """The time spent on the current batch, or None between batches."""
        if self.words[_STATE] == _IDLE:
            return None
        return (perf_counter_ns() - self.words[_START_NS]) / 1e9

    def begin_batch(self, index: Any, is_batched: bool) -> None:
        """Publish the sampler's `index`, which is a collection of sample indices if `is_batched`."""
        words = self.words
        indices = index
        if type(index) is not list:
            indices = [] if is_batched else [index]
        for offset, sample_index in enumerate(indices[:MAX_BATCH_INDICES], _BATCH_INDICES):
            is_plain = type(sample_index) is int and 0 <= sample_index < -_NO_INDEX
            words[offset] = sample_index if is_plain else encode_index(sample_index)
        words[SAMPLE_INDEX] = words[_BATCH_INDICES] if len(indices) == 1 else _NO_INDEX
        words[_BATCH_SIZE] = len(indices)
        words[_START_NS] = perf_counter_ns()
        words[_STATE] = _FETCHING

    def begin_collate(self) -> None:
        self.words[_STATE] = _COLLATING

    def end_batch(self) -> None:
        words = self.words
        if words[_BATCH_COUNT]:  # The first batch includes one-time setup.
            words[_MAX_FETCH_NS] = max(words[_MAX_FETCH_NS], perf_counter_ns() - words[_START_NS])
        words[_BATCH_COUNT] += 1
        words[_STATE] = _IDLE

    def set_file(self, path: str) -> None:
        """Publish the `path` that the current sample opened. A long path keeps its end."""
        name = os.fsencode(path)[-len(self._file_name) :]
        self.words[_FILE_LENGTH] = 0  # If the worker dies during the write, no mix of two names remains.
        self._file_name[: len(name)] = name
        self.words[_FILE_SAMPLE_INDEX] = self.words[SAMPLE_INDEX]
        self.words[_FILE_LENGTH] = len(name)

    def read_state(self, pid: int) -> WorkerState:
        """Return the published state of the worker whose process id is `pid`."""
        words = self.words.tolist()
        state = WorkerState(pid=pid, worker=self._worker_id, is_fetching=words[_STATE] != _IDLE)
        if not state.is_fetching:
            return state
        state.batch_size = words[_BATCH_SIZE]
        indices = words[_BATCH_INDICES:][: state.batch_size]
        state.batch_indices = [str(index) for index in indices if index != _NO_INDEX]
        if words[_STATE] == _FETCHING or state.batch_size == 1:
            state.index = None if words[SAMPLE_INDEX] == _NO_INDEX else str(words[SAMPLE_INDEX])
            if words[_FILE_SAMPLE_INDEX] == words[SAMPLE_INDEX]:
                state.file = os.fsdecode(bytes(self._file_name[: words[_FILE_LENGTH]])) or None
        return state


def encode_index(index: Any) -> int:
    """Return the slot word for the sample `index`."""
    number = _extract_integer(index)
    return number if number is not None and abs(number) < -_NO_INDEX else _NO_INDEX


def format_index(index: Any) -> str | None:
    """Return the sample `index` as text, or None if it is not an integer."""
    number = _extract_integer(index)
    return None if number is None else str(number)


def _extract_integer(index: Any) -> int | None:
    """Return the integer in `index`. Nothing else is stored: a sampler may yield whole records as indices."""
    if isinstance(index, tuple) and index:
        index = index[0]
    return int(index) if isinstance(index, numbers.Integral) else None
