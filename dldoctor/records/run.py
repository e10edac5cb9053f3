"""A recorded run in memory."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dldoctor.records.events import Event, LoaderInfo, ProcessStarted
from dldoctor.records.tables import Table

Rows = NDArray[Any]


@dataclass(kw_only=True, eq=False)
class Records:
    """The events and tables of one process, loader or worker."""

    events: list[Event] = field(default_factory=list)
    tables: dict[str, Rows] = field(default_factory=dict)

    def get_rows(self, table: Table) -> Rows:
        """Return the rows of `table`, or an empty array if it was not recorded."""
        if table.name in self.tables:
            return self.tables[table.name]
        return np.empty(0, table.dtype)

    def add_rows(self, table: Table, rows: Rows) -> None:
        """Append `rows` to `table`."""
        self.tables[table.name] = np.concatenate([self.tables[table.name], rows]) if table.name in self.tables else rows

    def get_events[E: Event](self, event_type: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, event_type)]

    def get_last_event[E: Event](self, event_type: type[E]) -> E | None:
        return next((event for event in reversed(self.events) if isinstance(event, event_type)), None)


@dataclass(kw_only=True, eq=False)
class LoaderRecords(Records):
    info: LoaderInfo
    workers: dict[int, Records] = field(default_factory=dict)
    """Keyed by worker id. With num_workers=0, worker 0 is the training process."""

    def get_worker_rows(self, table: Table) -> Rows:
        """Return the rows of `table` from all workers, concatenated."""
        worker_rows = [worker.get_rows(table) for worker in self.workers.values()]
        return np.concatenate([np.empty(0, table.dtype), *worker_rows])

    def get_worker_events[E: Event](self, event_type: type[E]) -> list[E]:
        events = []
        for worker in self.workers.values():
            events.extend(worker.get_events(event_type))
        return events


@dataclass(kw_only=True, eq=False)
class ProcessRecords(Records):
    """The records of a process that iterated loaders."""

    info: ProcessStarted
    loaders: list[LoaderRecords] = field(default_factory=list)
    is_running: bool = False

    @property
    def rank(self) -> int:
        return self._get_distributed_loader().rank if self.loaders else 0

    @property
    def world_size(self) -> int:
        return self._get_distributed_loader().world_size if self.loaders else 1

    def _get_distributed_loader(self) -> LoaderInfo:
        """Return the last loader that was iterated in a process group, or else the last loader."""
        infos = [loader.info for loader in reversed(self.loaders)]
        return max(infos, key=lambda info: info.world_size > 1)


@dataclass(kw_only=True, eq=False)
class Run:
    name: str
    processes: list[ProcessRecords]
    notes: list[str] = field(default_factory=list)
    """Messages on which run the reader selected and which records it skipped."""
