"""Where probes put their records. Adding a record never blocks and does no I/O."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

import msgspec

from dldoctor.records.events import Event
from dldoctor.records.paths import EVENTS_FILE, get_file_name
from dldoctor.records.tables import Table

# About ten seconds of the fastest possible loop. The session drains the buffer several times a second.
_MAX_PENDING_RECORDS = 200_000

type RowWriter = Callable[[bytes], None]


class RecordSink(ABC):
    """Accepts records from any thread. `owner` is empty for the process, or a loader id and then a worker id."""

    @abstractmethod
    def open_file(self, file_name: str) -> RowWriter:
        """Return the function that appends whole records to `file_name`."""

    def open_table(self, table: Table, *owner: int) -> RowWriter:
        """Return the function that appends packed rows to `table`."""
        return self.open_file(get_file_name(table.name, *owner))

    def write_event(self, event: Event, *owner: int) -> None:
        line = json.dumps(msgspec.to_builtins(event), ensure_ascii=False, separators=(",", ":")) + "\n"
        self.open_file(get_file_name(EVENTS_FILE, *owner))(line.encode(errors="replace"))


class RecordBuffer(RecordSink):
    """The bounded in-memory queues of a training process, one per file."""

    def __init__(self) -> None:
        self.has_overflowed = False
        self._queues: dict[str, deque[bytes]] = {}

    def open_file(self, file_name: str) -> RowWriter:
        if file_name not in self._queues:
            self._queues.setdefault(file_name, deque(maxlen=_MAX_PENDING_RECORDS))
        return self._queues[file_name].append

    def drain(self) -> dict[str, bytes]:
        """Remove the pending records and return them by file name. Set `has_overflowed` if a queue dropped some."""
        chunks = {}
        self.has_overflowed = False
        for file_name, queue in list(self._queues.items()):
            if record_count := len(queue):
                self.has_overflowed |= record_count == _MAX_PENDING_RECORDS
                chunks[file_name] = b"".join([queue.popleft() for _ in range(record_count)])
        return chunks
