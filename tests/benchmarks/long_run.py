"""Measure the disk usage of a week-long rank, and the commands on 8 ranks of 3 million steps in format 1.

python -m tests.benchmarks.long_run [--days DAYS] [--only disk|commands]
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from dldoctor.capture.compactor import COMPACTION_INTERVAL_S, UNCOMPACTED_BYTES, RecordCompactor
from dldoctor.records import tables
from dldoctor.records.events import StackDefinition, WorkerStarted
from dldoctor.records.paths import EVENTS_FILE, get_file_name
from tests.benchmarks.commands import measure_command
from tests.helpers.factories import (
    AUGMENT,
    DECODE,
    READ,
    START_TIME,
    make_batch_statistics,
    make_calls,
    make_loader,
    make_process,
    make_rows,
    make_run,
    save_run,
)
from tests.helpers.processes import DLDOCTOR

DAY_S = 86_400
RANK_COUNT = 8
STEP_COUNT = 3_000_000
# Step seconds, workers and steps per epoch.
DISK_CASES = [(0.2, 8, 150), (0.005, 8, 6_000), (0.005, 32, 200)]


def make_interval_chunks(step_s, worker_count, epoch_steps):
    """Return the rows and the event bytes of one compaction interval, by file name. One step in 20 stalls."""
    epoch_count = round(COMPACTION_INTERVAL_S / step_s / epoch_steps)
    waits = np.where(np.arange(epoch_steps) % 20 == 0, 10 * step_s, 0)
    calls = make_calls(waits, step_s - waits.mean() - 1e-6, epochs=epoch_count)
    times = calls["timestamp"][calls["kind"] == tables.CallKind.DELIVERED]
    rows = {
        get_file_name(tables.CALLS.name, 0): calls,
        tables.COPIES.name: make_rows(tables.COPIES, len(times), timestamp=times),
    }
    rows[tables.USAGE.name] = make_rows(tables.USAGE, 1, timestamp=START_TIME)
    for table in (tables.IDLE, *tables.IPC_TABLES):
        rows[get_file_name(table.name, 0)] = make_rows(table, len(times), timestamp=times)
    events = [WorkerStarted(timestamp=1, pid=1, cores=list(range(64))), make_batch_statistics()]
    events += [StackDefinition(timestamp=1, id=index, stack=stack) for index, stack in enumerate((READ, DECODE))]
    event_bytes = {}
    for worker_id in range(worker_count):
        worker_times = times[worker_id::worker_count]
        for table in tables.WORKER_TABLES:
            rows[get_file_name(table.name, 0, worker_id)] = make_rows(table, len(worker_times), timestamp=worker_times)
        event_bytes[get_file_name(EVENTS_FILE, 0, worker_id)] = (
            msgspec.json.Encoder().encode_lines(events) * epoch_count
        )
    return rows, event_bytes


def measure_disk(step_s, worker_count, epoch_steps, days):
    """Print the bytes of one rank. Below 7 `days`, the week is an upper bound: the rate of the last half falls."""
    rows_by_file, event_bytes = make_interval_chunks(step_s, worker_count, epoch_steps)
    compactor = RecordCompactor()
    byte_counts = []
    cpu_s = 0
    for index in range(round(days * DAY_S / COMPACTION_INTERVAL_S)):
        chunks = {file_name: rows.tobytes() for file_name, rows in rows_by_file.items()} | event_bytes
        start_time = time.process_time()
        output = compactor.process(chunks, START_TIME + index * COMPACTION_INTERVAL_S)
        cpu_s = time.process_time() - start_time
        byte_counts.append(sum(map(len, output.values())))
        for rows in rows_by_file.values():
            rows["timestamp"] += COMPACTION_INTERVAL_S
    half = len(byte_counts) // 2
    assert sum(byte_counts[:half]) > UNCOMPACTED_BYTES, "--days is too short to extrapolate"
    week_bytes = sum(byte_counts) + sum(byte_counts[half:]) * 2 * (7 / days - 1)
    print(
        f"{step_s * 1e3:.0f} ms steps, {worker_count} workers, epochs of {epoch_steps}: "
        f"{sum(byte_counts) / 1e6:.0f} MB in {days} days, {week_bytes / 1e6:.0f} MB a week (target: 100 MB), "
        f"{cpu_s * 1e3:.1f} ms of CPU per {COMPACTION_INTERVAL_S} s",
        flush=True,
    )


def measure_commands(directory):
    """Measure the commands on a format 1 run in `directory`. The ranks' tables are hard links to save space."""
    loader = make_loader(
        {DECODE: 1.0, AUGMENT: 0.6}, workers=8, steps=STEP_COUNT // 10, epochs=10, compute_s=0.1, world_size=RANK_COUNT
    )
    save_run(make_run(make_process(loader, cores=128)), directory)
    (directory / "run.json").write_text(json.dumps({"format": "dldoctor-run", "version": 1}))
    events = [json.loads(line) for line in (directory / "node-0" / EVENTS_FILE).read_text().splitlines()]
    for rank in range(1, RANK_COUNT):
        path = shutil.copytree(directory / "node-0", directory / f"node-{rank}", copy_function=os.link) / EVENTS_FILE
        events[1]["rank"] = rank
        path.unlink()
        path.write_bytes(msgspec.json.Encoder().encode_lines(events))
    del loader
    for label, arguments in {
        "report": ["report", directory],
        "report --html": ["report", directory, "--html", directory / "report.html"],
        "whatif": ["whatif", directory],
        "compare": ["compare", directory, directory],
    }.items():
        measure_command(label, [*DLDOCTOR, *arguments], "10 s, 1 GB", round_count=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=7, help="the simulated time for the disk usage")
    parser.add_argument("--only", choices=["disk", "commands"])
    args = parser.parse_args()
    if args.only != "commands":
        for case in DISK_CASES:
            measure_disk(*case, args.days)
    if args.only != "disk":
        with tempfile.TemporaryDirectory() as directory:
            measure_commands(Path(directory))


if __name__ == "__main__":
    main()
