"""Bound the bytes that a long run writes. docs/formats.md describes what is retained."""

from collections import defaultdict
from time import perf_counter

import numpy as np

from dldoctor.records import tables
from dldoctor.records.call_compaction import CallCompactor, SampleWindows, compute_period
from dldoctor.records.paths import EVENTS_FILE, get_file_name, parse_file_name
from dldoctor.records.row_compaction import (
    STACK_TABLES,
    TOTALS_TABLES,
    EventFilter,
    merge_phase_rows,
    scale_stack_samples,
    sum_omitted_rows,
)
from dldoctor.records.run import Rows

# A process writes this many bytes unchanged. A step with every table takes about 200.
UNCOMPACTED_BYTES = 24_000_000
COMPACTION_INTERVAL_S = 30
# The interval grows with the number of active loaders beyond this one, because each adds rows to every compaction.
_LOADERS_PER_INTERVAL = 2
_MAX_PENDING_BYTES = 8_000_000
_STACK_SAMPLES_PER_COMPACTION = 16
# The job may be killed soon after these events, so the pending rows are written with them.
_URGENT_TAGS = (b'"HangSeen"', b'"WorkerLost"')
_COMPACTED_TABLES = {
    table.name: table
    for table in (*tables.LOADER_TABLES, *tables.IPC_TABLES, *tables.WORKER_TABLES, *tables.PROCESS_TABLES)
    if table not in (tables.USAGE, tables.GPU_WORK, tables.SETUPS.intervals)  # These have few rows.
}


class RecordCompactor:
    """Passes the first UNCOMPACTED_BYTES of a process through, then compacts its rows periodically. Not thread-safe."""

    def __init__(self) -> None:
        self._byte_count = 0
        self._pending: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._last_compaction_time = perf_counter()
        self._call_compactors: defaultdict[int, CallCompactor] = defaultdict(CallCompactor)
        self._event_filters: defaultdict[int, EventFilter] = defaultdict(EventFilter)

    def process(self, chunks: dict[str, bytes], now: float) -> dict[str, bytes]:
        """Accept `chunks`, keyed by file name, at the perf_counter() time `now`. Return the bytes to write now."""
        if self._byte_count < UNCOMPACTED_BYTES:
            self._count_records(chunks)
            self._last_compaction_time = now
            return chunks
        output = {}
        for file_name, data in chunks.items():
            base_name, loader_id = parse_file_name(file_name)
            if base_name in _COMPACTED_TABLES:
                self._pending[file_name] += data
            elif base_name == EVENTS_FILE and loader_id is not None:
                should_retain = self._event_filters[loader_id].should_retain
                output[file_name] = b"".join(line for line in data.splitlines(keepends=True) if should_retain(line))
            else:
                output[file_name] = data
        if self._is_compaction_due(now) or any(tag in chunks.get(EVENTS_FILE, b"") for tag in _URGENT_TAGS):
            self._last_compaction_time = now
            output |= self.drain()
        return {file_name: data for file_name, data in output.items() if data}

    def drain(self) -> dict[str, bytes]:
        """Compact all pending rows and return them by file name."""
        pending, self._pending = self._pending, defaultdict(bytearray)
        rows_by_file = {name: _parse_rows(name, data) for name, data in pending.items()}
        output: dict[str, Rows] = {}
        windows = {}
        for loader_id in {parse_file_name(file_name)[1] for file_name in pending}:
            if loader_id is not None:
                calls = rows_by_file.pop(get_file_name(tables.CALLS.name, loader_id), np.empty(0, tables.CALLS.dtype))
                windows[loader_id] = self._compact_calls(loader_id, calls, output)
        for table in STACK_TABLES:
            file_names = [name for name in rows_by_file if parse_file_name(name)[0] == table.name]
            output |= _sample_stacks({name: rows_by_file[name] for name in file_names})
        if len(phases := rows_by_file.get(tables.PHASES.name, np.empty(0))):
            output[tables.PHASES.name] = merge_phase_rows(phases, len(phases))
        output |= _select_windows({name: rows for name, rows in rows_by_file.items() if name not in output}, windows)
        return {file_name: rows.tobytes() for file_name, rows in output.items() if len(rows)}

    def _count_records(self, chunks: dict[str, bytes]) -> None:
        for file_name, data in chunks.items():
            self._byte_count += len(data)
            base_name, loader_id = parse_file_name(file_name)
            if base_name == tables.CALLS.name and loader_id is not None:
                kinds = data[tables.CALL_KIND_OFFSET :: tables.CALLS.row_size]
                self._call_compactors[loader_id].step_count += kinds.count(tables.CallKind.DELIVERED)

    def _is_compaction_due(self, now: float) -> bool:
        loader_count = sum(file_name.endswith(tables.CALLS.name) for file_name in self._pending)
        interval_s = COMPACTION_INTERVAL_S * max(loader_count / _LOADERS_PER_INTERVAL, 1)
        pending_bytes = sum(map(len, self._pending.values()))
        return now - self._last_compaction_time >= interval_s or pending_bytes > _MAX_PENDING_BYTES

    def _compact_calls(self, loader_id: int, calls: Rows, output: dict[str, Rows]) -> SampleWindows:
        """Add the compacted `calls` and their summaries to `output`, and return their sample windows."""
        compactor = self._call_compactors[loader_id]
        result = compactor.compact(calls, compute_period(compactor.step_count))
        output[get_file_name(tables.STEP_SUMMARIES.name, loader_id)] = result.summaries
        output[get_file_name(tables.CALLS.name, loader_id)] = result.calls
        return result.windows


def _parse_rows(file_name: str, data: bytearray) -> Rows:
    return np.frombuffer(data, _COMPACTED_TABLES[parse_file_name(file_name)[0]].dtype)


def _sample_stacks(rows_by_file: dict[str, Rows]) -> dict[str, Rows]:
    """Return a random subset of about _STACK_SAMPLES_PER_COMPACTION stack samples over all files."""
    share = min(_STACK_SAMPLES_PER_COMPACTION / (sum(map(len, rows_by_file.values())) or 1), 1)
    generator = np.random.default_rng()  # The job's global generator must not advance.
    return {
        file_name: scale_stack_samples(rows[generator.random(len(rows)) < share], share)
        for file_name, rows in rows_by_file.items()
    }


def _select_windows(rows_by_file: dict[str, Rows], windows: dict[int, SampleWindows]) -> dict[str, Rows]:
    """Return the rows inside their loader's `windows`, and each loader's totals of the omitted rows."""
    output = {}
    omitted_rows = defaultdict(list)
    for file_name, rows in rows_by_file.items():
        base_name, loader_id = parse_file_name(file_name)
        in_window = np.zeros(len(rows), bool)
        for loader_windows in windows.values() if loader_id is None else [windows[loader_id]]:
            in_window |= loader_windows.get_mask(rows["timestamp"])
        output[file_name] = rows[in_window]
        if _COMPACTED_TABLES[base_name] in TOTALS_TABLES:
            omitted_rows[_COMPACTED_TABLES[base_name], loader_id].append(rows[~in_window])
    for (table, loader_id), arrays in omitted_rows.items():
        rows = np.concatenate(arrays)
        totals = sum_omitted_rows(table, rows, np.ones(len(rows), bool))
        output[get_file_name(TOTALS_TABLES[table].name, loader_id)] = totals
    return output
