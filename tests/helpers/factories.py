"""Factories for synthetic runs with exactly known timings, in memory or on disk."""

import json

import msgspec
import numpy as np
import pytest

from dldoctor.records import tables
from dldoctor.records.events import (
    ArrayInfo,
    BatchStatistics,
    LoaderInfo,
    ProcessExited,
    ProcessStarted,
    StackDefinition,
    WorkerStarted,
)
from dldoctor.records.paths import EVENTS_FILE, create_run_directory, get_file_name
from dldoctor.records.run import LoaderRecords, ProcessRecords, Records, Run
from dldoctor.records.stack import Frame, Operand, Stack
from dldoctor.records.tables import CallFlags, CallKind, ThreadState

START_TIME = 1000.0
_STACK_SAMPLED_BATCHES_PER_WORKER = 200


def make_rows(table, count, **columns):
    """Return `count` rows of `table`, with zeros in all but the given `columns`."""
    rows = np.zeros(count, table.dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows


def make_stack(referenced_name, line=10, source="work()", operand=None, **fields):
    """Return a stack in a dataset's __getitem__ that calls `referenced_name`. `operand` is a (shape, dtype) pair."""
    return Stack(
        frames=(Frame("dataset", "__getitem__", "/project/dataset.py", line),),
        referenced_names=(referenced_name,),
        source=source,
        operand=Operand(*operand) if operand else None,
        **fields,
    )


DECODE = make_stack("av.packet.Packet.decode", 11, "frames = list(container.decode(video=0))")
AUGMENT = make_stack("torch.Tensor.float", 12, "clip = clip.float() / 255")
READ = make_stack("socket.socket.recv", 13, "body = connection.recv(size)")
COLLECT = make_stack("gc.collect", 14, "gc.collect()")


def make_calls(waits, compute_s, *, epochs=1, iter_s=0.0, gap_s=0.0, flags=CallFlags.BUILT_GRAPH, start=START_TIME):
    """Return the `calls` rows of `epochs` complete epochs.

    `waits` and `compute_s` are each step's wait and compute seconds; `compute_s` may be a scalar. iter() takes `iter_s`
    seconds, and `gap_s` seconds pass between epochs. A step that builds a graph also steps the optimizer.
    """
    waits = np.asarray(waits, float)
    call_seconds = np.tile(np.r_[iter_s, waits, 0], epochs)
    seconds_after_call = np.tile(np.r_[0, np.broadcast_to(compute_s, waits.shape), gap_s], epochs)
    kinds = np.tile(np.r_[CallKind.OPENED, np.full(len(waits), CallKind.DELIVERED), CallKind.EXHAUSTED], epochs)
    follows_delivery = np.roll(kinds, 1) == CallKind.DELIVERED
    return make_rows(
        tables.CALLS,
        len(kinds),
        timestamp=start + np.r_[0, np.cumsum(call_seconds + seconds_after_call)[:-1]],
        seconds=call_seconds,
        kind=kinds,
        flags=flags,
        optimizer_steps=follows_delivery if flags & CallFlags.BUILT_GRAPH else 0,
    )


def make_loop(call_rows, loader_id=0, workers=0, **info):
    """Return a loader with `loader_id` that has `call_rows` and no worker records. `info` sets its LoaderInfo."""
    defaults = {"name": "Clips", "num_workers": workers, "batch_size": 1, "file": "/project/train.py", "line": 5}
    loader_info = LoaderInfo(timestamp=START_TIME, loader_id=loader_id, **defaults | info)
    return LoaderRecords(info=loader_info, tables={tables.CALLS.name: call_rows})


def make_loader(
    costs,
    *,
    compute_s=0.01,
    workers=2,
    steps=100,
    epochs=1,
    iter_s=0.0,
    queued_share=0.0,
    statistics=None,
    cores=None,
    **info,
):
    """Return a steady-state loader with worker records.

    `costs` maps stacks to wall seconds per batch. READ is blocked time, and `queued_share` is the share of the rest
    spent in the run queue. `statistics` is each worker's BatchStatistics event and `cores` its affinity mask.
    """
    wall_s = sum(costs.values())
    wait_s = max(wall_s / workers - compute_s, 0) if workers else wall_s
    calls = make_calls(np.full(steps, wait_s), compute_s, epochs=epochs, iter_s=iter_s)
    loader = make_loop(calls, workers=workers, prefetch_factor=2 if workers else None, start_method="fork", **info)

    epoch_start_times = calls["timestamp"][calls["kind"] == CallKind.OPENED] + iter_s
    batch_start_times = (epoch_start_times[:, None] + 1e-6 + np.arange(steps) * (wait_s + compute_s)).ravel()
    runnable_s = wall_s - costs.get(READ, 0)
    process_count = max(workers, 1)
    for worker_id in range(process_count):
        start_times = batch_start_times[worker_id::process_count]
        batches = make_rows(
            tables.BATCHES,
            len(start_times),
            timestamp=start_times,
            wall=wall_s,
            collate=sum(seconds for stack, seconds in costs.items() if stack.in_collate),
            cpu=runnable_s * (1 - queued_share),
            queued=runnable_s * queued_share,
            samples=loader.info.batch_size,
        )
        events = [StackDefinition(timestamp=START_TIME, id=index, stack=stack) for index, stack in enumerate(costs)]
        if statistics:
            events.append(statistics)
        if cores:
            events.append(WorkerStarted(timestamp=START_TIME, pid=1, cores=cores))
        loader.workers[worker_id] = Records(
            events=events,
            tables={tables.BATCHES.name: batches, tables.STACK_SAMPLES.name: _make_stack_samples(costs, start_times)},
        )
    return loader


def _make_stack_samples(costs, batch_start_times):
    """Return one stack sample per entry of `costs` for each of an evenly spaced subset of `batch_start_times`."""
    stride = max(len(batch_start_times) // _STACK_SAMPLED_BATCHES_PER_WORKER, 1)
    timestamps = batch_start_times[::stride]
    states = [ThreadState.IN_IO if stack is READ else ThreadState.RUNNING for stack in costs]
    return make_rows(
        tables.STACK_SAMPLES,
        len(timestamps) * len(costs),
        timestamp=np.repeat(timestamps, len(costs)),
        weight=np.tile(list(costs.values()), len(timestamps)),
        stack=np.tile(np.arange(len(costs)), len(timestamps)),
        state=np.tile(states, len(timestamps)),
    )


def make_batch_statistics(shape=(1, 8, 3, 112, 112), dtype="float32", **fields):
    """Return the BatchStatistics of a batch that is one tensor of `shape` and `dtype`."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    defaults = {
        "batch_number": 1,
        "sample_count": shape[0],
        "batch_size": shape[0],
        "tensor_count": 1,
        "batch_bytes": byte_count,
    }
    arrays = [ArrayInfo(shape, dtype, byte_count, is_tensor=True)]
    return BatchStatistics(timestamp=START_TIME, largest_arrays=arrays, **defaults | fields)


def make_process(*loaders, cores=2, events=(), usage=None, exited=True, **info):
    """Return a training process with `loaders` on `cores` cores. `info` sets its ProcessStarted event."""
    defaults = {
        "host": "node",
        "host_cores": cores,
        "pid": 1,
        "create_time": 0,
        "script": "train.py",
        "python": "3.11",
        "torch": "2.4",
    }
    start_event = ProcessStarted(timestamp=START_TIME, cores=list(range(cores)), **defaults | info)
    all_events = [start_event, *(loader.info for loader in loaders), *events]
    if exited:
        all_events.append(ProcessExited(timestamp=START_TIME))
    process_tables = {} if usage is None else {tables.USAGE.name: usage}
    return ProcessRecords(info=start_event, loaders=list(loaders), events=all_events, tables=process_tables)


def make_run(*processes):
    return Run(name="synthetic", processes=list(processes))


def save_run(made, directory):
    """Write the run `made` to `directory` in the run format, and return `directory`.

    `made` may also be an iterable of processes, so that a large run need not fit in memory.
    """
    create_run_directory(directory)
    processes = made.processes if isinstance(made, Run) else made
    for index, process in enumerate(processes):
        process_directory = directory / f"{process.info.host}-{index}"
        process_directory.mkdir()
        _save_records(process, process_directory)
        for loader in process.loaders:
            _save_records(loader, process_directory, loader.info.loader_id)
            for worker_id, worker in loader.workers.items():
                _save_records(worker, process_directory, loader.info.loader_id, worker_id)
    return directory


def _save_records(records, directory, *owner_ids):
    """Write `records` under the file names for `owner_ids`: none, a loader id, or a loader id and a worker id."""
    if records.events:
        lines = [json.dumps(msgspec.to_builtins(event)) + "\n" for event in records.events]
        (directory / get_file_name(EVENTS_FILE, *owner_ids)).write_text("".join(lines))
    for name, rows in records.tables.items():
        rows.tofile(directory / get_file_name(name, *owner_ids))


def get_speedups(found):
    """Return the speedups of the findings of the diagnosis `found`, by finding id."""
    return {finding.id: finding.speedup for finding in found.findings}


def approx_speedup(value):
    return pytest.approx(value, rel=0.03)
