"""Read the tables of a process. Those of a long run are read in chunks and compacted, so memory is bounded."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dldoctor.records import tables
from dldoctor.records.call_compaction import CallCompactor, SampleWindows, compute_period
from dldoctor.records.paths import get_file_name
from dldoctor.records.row_compaction import (
    STACK_TABLES,
    TOTALS_TABLES,
    merge_phase_rows,
    scale_stack_samples,
    sum_omitted_rows,
)
from dldoctor.records.run import LoaderRecords, Records, Rows

# A `calls` table with more rows is compacted.
MAX_UNCOMPACTED_CALLS = 320_000
_CHUNK_ROWS = 65_536
_MAX_USAGE_ROWS = 32_768
_MAX_PHASE_ROWS = 32_768
_PEAK_USAGE_COLUMNS = ("trainer_memory", "workers_memory", "workers_private_memory", "shared_memory")
# In a compacted run, each worker's stack samples are read in this many evenly spaced blocks.
_STACK_BLOCK_COUNT = 256
_STACK_BLOCK_ROWS = 32
# A row with a timestamp at or above this limit is corrupt.
_MAX_TIMESTAMP_S = 1e10
_DURATION_COLUMNS = {"seconds", "wall", "collate", "weight", "wait", "max_wait", "compute", "unknown_compute"}


class TableReader:
    """Reads valid rows from the process `directory`, and adds the files with invalid ones to `damaged_files`."""

    def __init__(self, directory: Path, damaged_files: set[Path]) -> None:
        self._directory = directory
        self._damaged_files = damaged_files
        self._windows: dict[int, SampleWindows] = {}  # By loader id, for compacted loaders only.

    def read_loader_tables(self, loader: LoaderRecords, requested_tables: list[tables.Table]) -> None:
        """Read `requested_tables` into `loader`. The `calls` table must be the first that is read."""
        loader_id = loader.info.loader_id
        for table, path in self._find_files(requested_tables, loader_id):
            if table is tables.CALLS:
                self._read_calls(path, loader)
            elif loader_id in self._windows and table not in TOTALS_TABLES.values():
                loader.tables[table.name] = self._read_windows(path, table, self._windows[loader_id])
            else:
                loader.add_rows(table, self._read_all(path, table))

    def read_worker_tables(self, loader: LoaderRecords, worker_id: int) -> None:
        """Read the tables of `loader.workers[worker_id]`, and add the sums of omitted rows to `loader`."""
        worker = loader.workers[worker_id]
        windows = self._windows.get(loader.info.loader_id)
        for table, path in self._find_files(tables.WORKER_TABLES, loader.info.loader_id, worker_id):
            if windows is None or table is tables.SETUPS.intervals:
                worker.tables[table.name] = self._read_all(path, table)
            elif table in STACK_TABLES:
                worker.tables[table.name] = self._read_stack_samples(path, table)
            elif table in TOTALS_TABLES:
                for rows in self._iterate_chunks(path, table):
                    in_window = windows.get_mask(rows["timestamp"])
                    worker.add_rows(table, rows[np.flatnonzero(in_window)])
                    loader.add_rows(TOTALS_TABLES[table], sum_omitted_rows(table, rows, ~in_window))
            else:
                worker.tables[table.name] = self._read_windows(path, table, windows)

    def read_process_tables(self, process: Records) -> None:
        """Read the process-wide tables into `process`. Call this after its loaders' `calls` tables are read."""
        for table, path in self._find_files(tables.PROCESS_TABLES):
            if table is tables.USAGE:
                process.tables[table.name] = self._read_usage(path)
            elif table in STACK_TABLES and self._windows:
                process.tables[table.name] = self._read_stack_samples(path, table)
            elif table is tables.PHASES and self._windows:
                group_size = _count_rows(path, table) // _MAX_PHASE_ROWS + 1
                for rows in self._iterate_chunks(path, table):
                    process.add_rows(table, merge_phase_rows(rows, group_size))
            elif table in (tables.COPIES, tables.SITE_COPIES) and self._windows:
                for rows in self._iterate_chunks(path, table):
                    masks = [windows.get_mask(rows["timestamp"]) for windows in self._windows.values()]
                    process.add_rows(table, rows[np.flatnonzero(np.any(masks, axis=0))])
            else:
                process.tables[table.name] = self._read_all(path, table)

    def _find_files(self, requested_tables: list[tables.Table], *owner: int) -> list[tuple[tables.Table, Path]]:
        paths = [(table, self._directory / get_file_name(table.name, *owner)) for table in requested_tables]
        return [(table, path) for table, path in paths if path.is_file()]

    def _read_calls(self, path: Path, loader: LoaderRecords) -> None:
        summaries = np.empty(0, tables.STEP_SUMMARIES.dtype)
        for table, summaries_path in self._find_files([tables.STEP_SUMMARIES], loader.info.loader_id):
            summaries = self._read_all(summaries_path, table)
        call_count = _count_rows(path, tables.CALLS)
        if call_count <= MAX_UNCOMPACTED_CALLS and not len(summaries):
            loader.tables[tables.CALLS.name] = self._read_all(path, tables.CALLS)
            return
        # One period for the whole run makes the windows a uniform sample of it.
        period = compute_period(call_count + int(summaries["step_count"].sum()))
        compactor = CallCompactor()
        boundaries = [np.empty(0)]
        carried_calls = np.empty(0, tables.CALLS.dtype)
        for chunk in self._iterate_chunks(path, tables.CALLS):
            # A summary is compacted together with its placeholder and the calls that follow it.
            calls = np.concatenate([carried_calls, chunk]) if len(carried_calls) else chunk
            end = len(calls) - int(np.argmax(calls["kind"][::-1] != tables.CallKind.SUMMARIZED))
            calls, carried_calls = calls[:end], calls[end:]
            summary_count = np.searchsorted(summaries["timestamp"], calls["timestamp"][-1])
            result = compactor.compact(calls, period, summaries[:summary_count])
            summaries = summaries[summary_count:]
            loader.add_rows(tables.CALLS, result.calls)
            loader.add_rows(tables.STEP_SUMMARIES, result.summaries)
            boundaries.append(result.windows.boundaries)
        loader.add_rows(tables.CALLS, carried_calls)
        self._windows[loader.info.loader_id] = SampleWindows(True, np.concatenate(boundaries))

    def _read_all(self, path: Path, table: tables.Table) -> Rows:
        return self._select_valid_rows(path, np.fromfile(path, table.dtype, _count_rows(path, table)))

    def _iterate_chunks(self, path: Path, table: tables.Table) -> Iterator[Rows]:
        """Yield the valid rows of `path` in nonempty chunks."""
        row_count = _count_rows(path, table)
        for start in range(0, row_count, _CHUNK_ROWS):
            rows = np.fromfile(path, table.dtype, min(_CHUNK_ROWS, row_count - start), offset=start * table.row_size)
            rows = self._select_valid_rows(path, rows)
            if len(rows):
                yield rows

    def _read_ranges(self, path: Path, table: tables.Table, starts: Rows, stops: Rows) -> Rows:
        """Return the valid rows of `path` with indices from each of `starts` to the corresponding `stops`."""
        data = bytearray()
        with path.open("rb", buffering=0) as file:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                file.seek(start * table.row_size)
                data += file.read(max(stop - start, 0) * table.row_size)
        return self._select_valid_rows(path, np.frombuffer(data, table.dtype, len(data) // table.row_size))

    def _read_windows(self, path: Path, table: tables.Table, windows: SampleWindows) -> Rows:
        """Return the rows of `path` inside `windows`, which start inside a window, without reading the others."""
        edges = _search_timestamps(path, table, np.r_[-np.inf, windows.boundaries, np.inf])
        return self._read_ranges(path, table, edges[:-1:2], edges[1::2])

    def _read_stack_samples(self, path: Path, table: tables.Table) -> Rows:
        row_count = _count_rows(path, table)
        retained_count = _STACK_BLOCK_COUNT * _STACK_BLOCK_ROWS
        if row_count <= retained_count:
            return self._read_all(path, table)
        starts = np.linspace(0, row_count - _STACK_BLOCK_ROWS, _STACK_BLOCK_COUNT).astype(int)
        rows = self._read_ranges(path, table, starts, starts + _STACK_BLOCK_ROWS)
        return scale_stack_samples(rows, retained_count / row_count)

    def _read_usage(self, path: Path) -> Rows:
        """Return about _MAX_USAGE_ROWS rows at most, including the memory peaks. The counters are cumulative."""
        stride = _count_rows(path, tables.USAGE) // _MAX_USAGE_ROWS + 1
        retained = [np.empty(0, tables.USAGE.dtype)]
        for rows in self._iterate_chunks(path, tables.USAGE):
            peak_indices = [np.fmax(rows[column], 0).argmax() for column in _PEAK_USAGE_COLUMNS]
            retained.append(rows[np.union1d(np.arange(0, len(rows), stride), [*peak_indices, len(rows) - 1])])
        return np.concatenate(retained)

    def _select_valid_rows(self, path: Path, rows: Rows) -> Rows:
        is_valid = _get_valid_row_mask(rows)
        if is_valid.all():
            return rows
        self._damaged_files.add(path)
        # If half of the nonzero rows are corrupt, the others pass the range check only by chance.
        if 2 * is_valid.sum() <= np.count_nonzero(rows["timestamp"]):
            is_valid[:] = False
        valid_rows: Rows = rows[is_valid]
        return valid_rows


def _count_rows(path: Path, table: tables.Table) -> int:
    return path.stat().st_size // table.row_size


def _search_timestamps(path: Path, table: tables.Table, times: Rows) -> Rows:
    """Return the index of the first row of `path` at or after each of `times`. np.searchsorted would copy the file."""
    row_count = _count_rows(path, table)
    low = np.zeros(len(times), int)
    if not row_count:
        return low
    timestamps = np.memmap(path, table.dtype, "r", shape=row_count)["timestamp"]
    high = np.full(len(times), row_count)
    while (is_open := low < high).any():
        middle = np.minimum((low + high) // 2, row_count - 1)
        is_before = timestamps[middle] < times
        low = np.where(is_open & is_before, middle + 1, low)
        high = np.where(is_open & ~is_before, middle, high)
    return low


def _get_valid_row_mask(rows: Rows) -> Rows:
    """Return a mask of the `rows` whose times are in range. A system crash can leave zeros or garbage in a file."""
    columns = rows.dtype.names or ()
    with np.errstate(invalid="ignore"):
        timestamps = np.ascontiguousarray(rows["timestamp"])
        is_valid: Rows = (timestamps > 0) & (timestamps < _MAX_TIMESTAMP_S)
        for column in _DURATION_COLUMNS.intersection(columns):
            seconds = np.ascontiguousarray(rows[column])
            is_valid &= (seconds >= 0) & (seconds < tables.MAX_DURATION_S)
        if rows.dtype == tables.STEP_SUMMARIES.dtype:
            is_valid &= (rows["step_count"] > 0) & (rows["end_time"] < _MAX_TIMESTAMP_S)
    return is_valid
