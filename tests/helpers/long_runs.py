"""Write synthetic processes through the compactor, as a long job does."""

from pathlib import Path

import numpy as np

from dldoctor.capture.compactor import COMPACTION_INTERVAL_S, RecordCompactor
from dldoctor.records.paths import parse_file_name
from dldoctor.records.tables import IPC_TABLES, LOADER_TABLES, WORKER_TABLES
from tests.helpers.factories import START_TIME, save_run

_TABLES = {table.name: table for table in (*LOADER_TABLES, *IPC_TABLES, *WORKER_TABLES)}


def append_chunks(directory, chunks):
    """Append `chunks`, keyed by file name, to the files in `directory`."""
    for file_name, data in chunks.items():
        with Path(directory, file_name).open("ab") as file:
            file.write(data)


def save_compacted_run(run, directory, interval_s=COMPACTION_INTERVAL_S):
    """Save `run` to `directory`, passing the rows of each `interval_s` through a RecordCompactor."""
    save_run(run, directory)
    for process_directory in filter(Path.is_dir, directory.iterdir()):
        rows_by_file = {}
        for path in process_directory.iterdir():
            if table := _TABLES.get(parse_file_name(path.name)[0]):
                rows_by_file[path.name] = np.fromfile(path, table.dtype)
                path.unlink()
        end_time = max(rows["timestamp"][-1] for rows in rows_by_file.values())
        times = np.arange(START_TIME, end_time + interval_s, interval_s)[1:]
        slices = {
            name: np.split(rows, np.searchsorted(rows["timestamp"], times)) for name, rows in rows_by_file.items()
        }
        compactor = RecordCompactor()
        for index, now in enumerate([*times, end_time]):
            chunks = {name: parts[index].tobytes() for name, parts in slices.items() if len(parts[index])}
            append_chunks(process_directory, compactor.process(chunks, now))
        append_chunks(process_directory, compactor.drain())
    return directory
