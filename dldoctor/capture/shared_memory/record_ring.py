"""A ring buffer that carries one worker's records to the training process, so that workers do no file I/O."""

import functools
import os
import struct
import threading
from collections import defaultdict, deque

from dldoctor.capture.record_buffer import RecordSink, RowWriter

# Header words. The two byte counts only grow; each is written by one process.
_WRITTEN_BYTES, _READ_BYTES, _DROPPED_COUNT = range(3)
_HEADER_BYTES = 64
# Precedes each record: the length of its file name, and its own length.
_RECORD_HEADER = struct.Struct("<BI")


class RecordRing(RecordSink):
    """A single-producer, single-consumer queue in `memory`. A record that does not fit is dropped and counted."""

    def __init__(self, memory: memoryview) -> None:
        self._header = memory[:_HEADER_BYTES].cast("q")
        self._data = memory[_HEADER_BYTES:]
        self._pending: deque[bytes] = deque()
        self._write_lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def dropped_count(self) -> int:
        return self._header[_DROPPED_COUNT]

    def open_file(self, file_name: str) -> RowWriter:
        return functools.partial(self._write_record, file_name.encode())

    def drain(self) -> dict[str, bytes]:
        """Remove the available records and return them by file name. Call it in the training process."""
        start = self._header[_READ_BYTES]
        size = self._header[_WRITTEN_BYTES] - start
        offset = start % len(self._data)
        data = bytes(self._data[offset : offset + size])
        data += self._data[: size - len(data)]
        self._header[_READ_BYTES] = start + size
        records = defaultdict(list)
        offset = 0
        while offset < size:
            name_length, record_length = _RECORD_HEADER.unpack_from(data, offset)
            name_start = offset + _RECORD_HEADER.size
            record_start = name_start + name_length
            offset = record_start + record_length
            records[data[name_start:record_start]].append(data[record_start:offset])
        return {name.decode(): b"".join(parts) for name, parts in records.items()}

    def _write_record(self, file_name: bytes, record: bytes) -> None:
        if os.getpid() != self._pid:  # A child of the worker would be a second producer.
            return
        self._pending.append(_RECORD_HEADER.pack(len(file_name), len(record)) + file_name + record)
        # A thread that finds the lock taken leaves its record to the holder, or to the next write.
        if self._write_lock.locked():
            return
        with self._write_lock:
            while self._pending:
                self._copy_to_ring(self._pending.popleft())

    def _copy_to_ring(self, data: bytes) -> None:
        capacity = len(self._data)
        start = self._header[_WRITTEN_BYTES]
        if start + len(data) - self._header[_READ_BYTES] > capacity:
            self._header[_DROPPED_COUNT] += 1
            return
        offset = start % capacity
        first_part = data[: capacity - offset]
        self._data[offset : offset + len(first_part)] = first_part
        if len(first_part) < len(data):
            self._data[: len(data) - len(first_part)] = data[len(first_part) :]
        self._header[_WRITTEN_BYTES] = start + len(data)
