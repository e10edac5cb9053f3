"""The shared memory of one iterator: a header, then a status slot and a record ring per worker, then a message log.

On Linux it is a memfd, which neither a full disk nor a full /dev/shm affects. Only a memfd has the message log.
"""

import ctypes
import os
import sys
from multiprocessing.heap import Arena
from typing import Any

from dldoctor.capture.shared_memory.record_ring import RecordRing
from dldoctor.capture.shared_memory.status_slot import SLOT_BYTES, StatusSlot

# From the C library, because conda's Python is built without os.memfd_create.
_memfd_create: Any = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
HAS_MESSAGE_LOG = _memfd_create is not None
_MFD_CLOEXEC = 1
_HEADER_BYTES = 64
# About two seconds of records from the fastest possible worker. A page uses memory only once it is written.
_RING_BYTES = 1023 * 1024
_WORKER_BYTES = SLOT_BYTES + _RING_BYTES


class SharedBuffer:
    """Reaches a worker by fork, or by pickling while multiprocessing starts the worker."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._is_closed = False
        size = _HEADER_BYTES + worker_count * _WORKER_BYTES
        self._arena: Any = _create_memfd_arena(size) if HAS_MESSAGE_LOG else Arena(size)

    @property
    def descriptor(self) -> int:
        """Writing to this descriptor appends to the message log."""
        return int(self._arena.fd)

    @property
    def request_id(self) -> int:
        """Increases each time the training process requests stack snapshots."""
        return self._get_header()[0]

    def request_snapshots(self) -> int:
        """Request a stack snapshot from every worker, and return the request's id."""
        self._get_header()[0] += 1
        return self.request_id

    def get_slot(self, worker_id: int) -> StatusSlot:
        return StatusSlot(self._get_worker_memory(worker_id)[:SLOT_BYTES], worker_id)

    def get_ring(self, worker_id: int) -> RecordRing:
        return RecordRing(self._get_worker_memory(worker_id)[SLOT_BYTES:])

    def read_log(self) -> bytes:
        if self._is_closed or not HAS_MESSAGE_LOG:
            return b""
        log_bytes = os.fstat(self.descriptor).st_size - self._arena.size
        return os.pread(self.descriptor, log_bytes, self._arena.size)

    def close(self) -> None:
        """Close the descriptor. The mapping lasts as long as its slots and rings."""
        if HAS_MESSAGE_LOG and not self._is_closed:
            self._is_closed = True
            os.close(self.descriptor)

    def _get_header(self) -> memoryview:
        return memoryview(self._arena.buffer)[:_HEADER_BYTES].cast("q")

    def _get_worker_memory(self, worker_id: int) -> memoryview:
        offset = _HEADER_BYTES + worker_id * _WORKER_BYTES
        return memoryview(self._arena.buffer)[offset : offset + _WORKER_BYTES]


def _create_memfd_arena(size: int) -> Arena:
    import fcntl

    descriptor = _memfd_create(b"dldoctor", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError("memfd_create failed")
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        return Arena(size, descriptor)
    except OSError:
        os.close(descriptor)
        raise
