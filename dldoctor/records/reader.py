"""Read run directories, including truncated ones and those that a job is still writing."""

import functools
import operator
import os
import platform
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import psutil

from dldoctor.errors import InputError
from dldoctor.formatting import format_count
from dldoctor.records import tables
from dldoctor.records.events import ALL_EVENTS, Event, LoaderInfo, ProcessExited, ProcessStarted
from dldoctor.records.paths import EVENTS_FILE, FORMAT_NAME, FORMAT_VERSION, MARKER_FILE, get_file_name
from dldoctor.records.redaction import redact_event
from dldoctor.records.row_compaction import TOTALS_TABLES, EventFilter
from dldoctor.records.run import LoaderRecords, ProcessRecords, Records, Run
from dldoctor.records.table_reader import TableReader

# Worker records are read only for the processes with the longest total wait and, as a baseline, those with the
# shortest. Reading more would add cost but no accuracy.
_MAX_SLOWEST_PROCESSES = 12
_MAX_FASTEST_PROCESSES = 4
# A process on another host is considered running if it wrote a file within this time.
_REMOTE_ACTIVITY_TIMEOUT_S = 60
_CREATE_TIME_TOLERANCE_S = 2
# A larger event file of a loader or worker is filtered.
_MAX_UNFILTERED_EVENT_BYTES = 500_000
# Only format 1 has larger ones, which repeat their events each epoch. They are read in evenly spaced blocks.
_MAX_SCANNED_EVENT_BYTES = 8_000_000
_EVENT_BLOCK_COUNT = 32
_EVENT_BLOCK_BYTES = 64_000

_EVENT_DECODER = msgspec.json.Decoder(functools.reduce(operator.or_, ALL_EVENTS))


class _RunMarker(msgspec.Struct):
    format: str
    version: int


def is_run(path: Path) -> bool:
    """Return whether `path` is a run directory or contains one."""
    return bool(_find_runs(path))


def read_run(paths: Sequence[str | os.PathLike[str]]) -> Run:
    """Read one job from `paths`, one run directory per machine. A directory of runs resolves to its newest run."""
    try:
        return _RunReader().read([Path(path) for path in paths])
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


class _RunReader:
    """Accumulate the processes, notes and damaged files of one job."""

    def __init__(self) -> None:
        self._notes: list[str] = []
        self._damaged_files: set[Path] = set()
        self._processes: dict[Path, ProcessRecords] = {}  # Keyed by process directory.

    def read(self, paths: list[Path]) -> Run:
        run_directories = [self._select_run(path) for path in paths]
        for run_directory in run_directories:
            self._processes |= self._read_process_events(run_directory)
        if len(run_directories) == 1:
            self._merge_sibling_runs(run_directories[0])

        table_readers = {directory: TableReader(directory, self._damaged_files) for directory in self._processes}
        for directory, process in self._processes.items():
            for loader in process.loaders:
                loader.events = self._read_events(directory / get_file_name(EVENTS_FILE, loader.info.loader_id))
                table_readers[directory].read_loader_tables(loader, tables.LOADER_TABLES)
            table_readers[directory].read_process_tables(process)

        for directory in self._select_detailed_processes():
            for loader in self._processes[directory].loaders:
                table_readers[directory].read_loader_tables(loader, [*tables.IPC_TABLES, *TOTALS_TABLES.values()])
                self._read_workers(directory, loader, table_readers[directory])

        if self._damaged_files:
            self._notes.append(f"Damaged records were skipped in {format_count(len(self._damaged_files), 'file')}.")
        name = " ".join(map(str, run_directories))
        return Run(name=name, processes=list(self._processes.values()), notes=self._notes)

    def _select_run(self, path: Path) -> Path:
        """Return `path` if it is a run directory, otherwise the newest run in it."""
        if not path.exists():
            raise InputError(f"{path} does not exist; specify a directory that 'dldoctor run' or wrap() recorded")
        runs = _find_runs(path)
        if not runs:
            raise InputError(f"{path} is not a dldoctor run (no {MARKER_FILE}); for a log, use 'dldoctor logs'")
        if len(runs) > 1:
            self._notes.append(f"This is {runs[0].name}, the newest of {len(runs)} runs in {path}.")
        return runs[0]

    def _select_detailed_processes(self) -> list[Path]:
        """Return the directories of the processes whose worker records are read."""
        directories = sorted(self._processes, key=lambda path: _compute_total_wait(self._processes[path]), reverse=True)
        # The processes of earlier attempts must not displace those of the latest one, which is reported.
        by_start = sorted(directories, key=lambda path: self._processes[path].info.create_time)
        latest_directories = set({self._processes[path].rank: path for path in by_start}.values())
        latest = [path for path in directories if path in latest_directories]
        earlier = [path for path in directories if path not in latest_directories]
        del latest[_MAX_SLOWEST_PROCESSES:-_MAX_FASTEST_PROCESSES]
        del earlier[_MAX_SLOWEST_PROCESSES:-_MAX_FASTEST_PROCESSES]
        return latest + earlier

    def _read_process_events(self, run_directory: Path) -> dict[Path, ProcessRecords]:
        """Return the processes of `run_directory`, keyed by directory, with their events but no tables."""
        _check_format(run_directory)
        processes = {}
        for directory in sorted(path for path in run_directory.resolve().iterdir() if path.is_dir()):
            records = Records(events=self._read_events(directory / EVENTS_FILE))
            info = records.get_last_event(ProcessStarted)
            if info is None:
                if any(directory.glob(f"*.{tables.CALLS.name}")):
                    self._damaged_files.add(directory / EVENTS_FILE)
                continue
            latest_loader_infos = {event.loader_id: event for event in records.get_events(LoaderInfo)}
            processes[directory] = ProcessRecords(
                info=info,
                events=records.events,
                loaders=[LoaderRecords(info=loader_info) for loader_info in latest_loader_infos.values()],
                is_running=not records.get_last_event(ProcessExited) and _is_running(info, directory),
            )
        return processes

    def _merge_sibling_runs(self, run_directory: Path) -> None:
        """Add the job's missing ranks from the sibling directories of `run_directory`.

        Every launcher of a multi-node job records a separate run. On a shared file system, these runs are siblings.
        """
        first_process = next(iter(self._processes.values()), None)
        if first_process is None or not first_process.info.rendezvous:
            return
        if len({process.rank for process in self._processes.values()}) >= first_process.world_size:
            return
        # Modification times are comparable across hosts, because the shared file system has one clock.
        start_time = _get_start_time(run_directory)
        end_time = _get_last_write_time(self._processes)
        for sibling_directory in _find_runs(run_directory.resolve().parent):
            try:
                sibling_processes = self._read_process_events(sibling_directory)
            except InputError:
                continue
            known_ranks = {process.rank for process in self._processes.values()}
            is_same_job = all(
                process.info.rendezvous == first_process.info.rendezvous and process.rank not in known_ranks
                for process in sibling_processes.values()
            )
            if not sibling_processes or not is_same_job:
                continue
            if _get_start_time(sibling_directory) <= end_time and _get_last_write_time(sibling_processes) >= start_time:
                self._processes |= sibling_processes

    def _read_workers(self, directory: Path, loader: LoaderRecords, table_reader: TableReader) -> None:
        """Read the worker files in the process `directory` into `loader.workers`."""
        loader_id = loader.info.loader_id
        for path in sorted(directory.glob(f"loader{loader_id}.worker*.{tables.BATCHES.name}")):
            digits = path.name.split(".")[1].removeprefix("worker")
            if not digits.isdecimal():
                continue
            worker_id = int(digits)
            records = Records(events=self._read_events(directory / get_file_name(EVENTS_FILE, loader_id, worker_id)))
            loader.workers[worker_id] = records
            table_reader.read_worker_tables(loader, worker_id)

    def _read_events(self, path: Path) -> list[Event]:
        """Return the valid events in `path`, or an empty list if the file is missing."""
        if not path.is_file():
            return []
        events = []
        for line in filter(None, _read_event_lines(path)):
            try:
                events.append(redact_event(_EVENT_DECODER.decode(line)))
            except msgspec.DecodeError, UnicodeDecodeError:
                self._damaged_files.add(path)
        return events


def _find_runs(path: Path) -> list[Path]:
    """Return `[path]` if it is a run directory, otherwise the run directories in it, newest first."""
    if (path / MARKER_FILE).is_file():
        return [path]
    run_directories = [marker_path.parent for marker_path in path.glob(f"*/{MARKER_FILE}")]
    return sorted(run_directories, key=_get_start_time, reverse=True)


def _check_format(run_directory: Path) -> None:
    """Raise InputError unless the marker file of `run_directory` names a supported format version."""
    try:
        marker = msgspec.json.decode((run_directory / MARKER_FILE).read_bytes(), type=_RunMarker)
    except msgspec.DecodeError, UnicodeDecodeError:
        marker = None
    if marker is None or marker.format != FORMAT_NAME:
        raise InputError(
            f"{run_directory} is not a dldoctor run: its {MARKER_FILE} is damaged or belongs to another program"
        )
    if marker.version > FORMAT_VERSION:
        raise InputError(
            f"{run_directory} has run format {marker.version}, and this dldoctor reads {FORMAT_VERSION}; upgrade it"
        )


def _read_event_lines(path: Path) -> Iterable[bytes]:
    """Return the complete lines of `path`, or a bounded selection if it is a large file of a loader or worker."""
    if path.name == EVENTS_FILE or path.stat().st_size <= _MAX_UNFILTERED_EVENT_BYTES:
        # The bytes after the last newline are a record that is truncated or still being written.
        return path.read_bytes().split(b"\n")[:-1]
    return filter(EventFilter().should_retain, _scan_lines(path))


def _scan_lines(path: Path) -> Iterator[bytes]:
    """Yield the complete lines of `path`, or of evenly spaced blocks if it exceeds _MAX_SCANNED_EVENT_BYTES."""
    size = path.stat().st_size
    if size <= _MAX_SCANNED_EVENT_BYTES:
        yield from path.read_bytes().split(b"\n")[:-1]
        return
    with path.open("rb") as file:
        for offset in np.linspace(0, size - _EVENT_BLOCK_BYTES, _EVENT_BLOCK_COUNT).astype(int).tolist():
            file.seek(offset)
            yield from file.read(_EVENT_BLOCK_BYTES).split(b"\n")[1 if offset else 0 : -1]


def _compute_total_wait(process: ProcessRecords) -> float:
    """Return the seconds that `process` spent in calls to its loaders."""
    total_s = 0.0
    for loader in process.loaders:
        total_s += loader.get_rows(tables.CALLS)["seconds"].sum() + loader.get_rows(tables.STEP_SUMMARIES)["wait"].sum()
    return float(total_s)


def _get_start_time(run_directory: Path) -> float:
    """Return the Unix time at which the marker file of `run_directory` was written."""
    return (run_directory / MARKER_FILE).stat().st_mtime


def _get_last_write_time(directories: Iterable[Path]) -> float:
    """Return the latest modification time of any file in `directories`."""
    paths: list[Path] = []
    for directory in directories:
        paths.extend(directory.iterdir())
    return max(path.stat().st_mtime for path in paths)


def _is_running(info: ProcessStarted, directory: Path) -> bool:
    """Return whether the process described by `info`, which writes to `directory`, is still running."""
    if info.host != platform.node():
        return time.time() - _get_last_write_time([directory]) < _REMOTE_ACTIVITY_TIMEOUT_S
    try:
        process = psutil.Process(info.pid)
        is_same_process = abs(process.create_time() - info.create_time) < _CREATE_TIME_TOLERANCE_S
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error, ValueError, OverflowError:
        return False
