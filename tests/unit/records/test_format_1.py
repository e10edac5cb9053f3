"""Pin run format 1: event tags, keys and defaults, table layouts, and the figures reported from them.

The expected values describe files that users already have, so renaming a class, field or column must not change them.
"""

import json
import struct
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec import inspect

import dldoctor
from dldoctor.records.events import Event
from dldoctor.records.reader import read_run

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "runs" / "format-1-complete"
RUN_NAMES = ["gpu-traced", "gpu-untraced", "hang", "ranks", "worker-error"]
REQUIRED = "<required>"

# A schema maps each on-disk key to its default. The writer omits default values, so they are part of the format.
# For a key that holds structs, it gives their schema, or a tuple of their field types if they are encoded as arrays.
STACK_SCHEMA = {
    "frames": (str, str, str, int),
    "subjects": (),
    "source": None,
    "command": None,
    "label": None,
    "own_name": None,
    "transform": None,
    "operand": (tuple[int, ...], str),
    "in_collate": False,
    "hooked": False,
}
WORKER_STATE_SCHEMA = {
    "pid": REQUIRED,
    "worker": None,
    "is_worker": True,
    "building": True,
    "index": None,
    "batch": [],
    "batch_size": 0,
    "file": None,
    "stack": STACK_SCHEMA,
    "holds_gil": False,
    "on_lock": False,
    "on_cpu": False,
}
HANG_CONTEXT_SCHEMA = {"forked": False, "pyav_in_parent": False, "shared_memory": None, "workers_unseen": False}
EVENT_SCHEMAS = {
    "ProcessStarted": {
        "host": REQUIRED,
        "pid": REQUIRED,
        "started": REQUIRED,
        "script": REQUIRED,
        "python": REQUIRED,
        "torch": REQUIRED,
        "cores": REQUIRED,
        "host_cores": REQUIRED,
        "core_quota": None,
        "shared_memory_limit": None,
        "rendezvous": None,
        "at": REQUIRED,
    },
    "ProcessExited": {"error": None, "at": REQUIRED},
    "LoaderSeen": {
        "loader": REQUIRED,
        "name": REQUIRED,
        "wrapped": False,
        "file": None,
        "line": None,
        "rank": 0,
        "world_size": 1,
        "workers": None,
        "batch_size": None,
        "prefetch_factor": None,
        "persistent": False,
        "pin_memory": False,
        "in_order": True,
        "start_method": None,
        "streaming": False,
        "sampler": None,
        "sampler_shards": False,
        "dataset_length": None,
        "epoch_steps": None,
        "dataset_digest": None,
        "dataset_knows_rank": False,
        "at": REQUIRED,
    },
    "ModelSeen": {"replicas": None, "split": False, "process_groups": 1, "parameters_digest": None, "at": REQUIRED},
    "BatchFreed": {"seconds": REQUIRED, "cpu": REQUIRED, "at": REQUIRED},
    "WorkerStarted": {"pid": REQUIRED, "cores": REQUIRED, "at": REQUIRED},
    "StackSeen": {"id": REQUIRED, "stack": STACK_SCHEMA, "at": REQUIRED},
    "WorkDone": {
        "batch_number": REQUIRED,
        "samples": REQUIRED,
        "batch_samples": REQUIRED,
        "largest_arrays": (tuple[int, ...], str, int, bool),
        "array_count": 0,
        "tensor_count": 0,
        "batch_bytes": 0,
        "content_digest": None,
        "threads": None,
        "torch_threads": 1,
        "library": None,
        "files": [],
        "frames_decoded": 0,
        "keyframes": 0,
        "seeks": 0,
        "frames_returned": 0,
        "images": 0,
        "source_size": None,
        "at": REQUIRED,
    },
    "HeapSeen": {"free_bytes": REQUIRED, "at": REQUIRED},
    "SlowSampleSeen": {"seconds": REQUIRED, "usual_s": REQUIRED, "index": None, "file": None, "at": REQUIRED},
    "GpuSeen": {
        "device": REQUIRED,
        "name": REQUIRED,
        "total_memory": REQUIRED,
        "peak_memory": REQUIRED,
        "at": REQUIRED,
    },
    "CopyTarget": {"device": REQUIRED, "at": REQUIRED},
    "GpuTraced": {"until": REQUIRED, "first": REQUIRED, "last": REQUIRED, "at": REQUIRED},
    "GpuNotTraced": {"reason": REQUIRED, "at": REQUIRED},
    "HangSeen": {
        "loader": REQUIRED,
        "asked_at": REQUIRED,
        "longest_before_s": REQUIRED,
        "stuck": WORKER_STATE_SCHEMA,
        "surroundings": HANG_CONTEXT_SCHEMA,
        "first_batch": False,
        "may_be_starting": False,
        "at": REQUIRED,
    },
    "WorkerLost": {
        "loader": REQUIRED,
        "loading": WORKER_STATE_SCHEMA,
        "surroundings": HANG_CONTEXT_SCHEMA,
        "exit_code": None,
        "error": None,
        "out_of_shared_memory": False,
        "at": REQUIRED,
    },
}

# Table name -> (`struct` format of a row, fixture file, row index, values of that row).
TABLE_LAYOUTS = {
    "calls": ("<dfBBB", "ranks/node-1/loader0.calls", 49, (1072.5119, 0.0366398916, 2, 1, 1)),
    "batches": (
        "<dffffffI",
        "ranks/node-1/loader0.worker0.batches",
        30,
        (1070.98717, 0.549267828, 0.00560046593, 0.00561690703, 0.495891303, 0.0334685892, 0.0242457967, 2),
    ),
    "labels": (
        "<dffffff",
        "ranks/node-1/loader0.worker0.labels",
        0,
        (1069.24198, 0.0, 0.0, 0.0165532511, 0.0, 0.0, 0.0),
    ),
    "ticks": ("<dfIBB", "ranks/node-1/loader0.worker0.ticks", 238, (1071.1067, 0.00796687137, 3560790586, 3, 1)),
    "sends": ("<dff", "ranks/node-1/loader0.worker0.sends", 0, (1069.33644, 0.00583015615, 0.00253513409)),
    "receives": ("<dff", "ranks/node-1/loader0.receives", 0, (1069.34298, 0.00694097998, 0.00181403395)),
    "pins": ("<df", "gpu-traced/node-1/loader0.pins", 0, (1054.95223, 6.41610022e-05)),
    "usage": (
        "<ddddddfffff",
        "ranks/node-1/usage",
        3,
        (
            1070.40005,
            3.69349104,
            1.99780339,
            0.400862,
            309.38,
            1875968.0,
            417964032.0,
            425066496.0,
            21336064.0,
            22024634400.0,
            1376256.0,
        ),
    ),
    "idle": ("<df", "gpu-traced/node-1/loader0.idle", 0, (1054.86628, 0.0369185843)),
    "copies": ("<dfffB", "gpu-untraced/node-1/copies", 0, (1079.81069, 0.00561280921, 16.0, 0.0, 4)),
    "gpu_work": (
        "<dfdBf?",
        "gpu-traced/node-1/gpu_work",
        0,
        (1055.46327, 0.00999999978, 1055.46327, 3, 100000000.0, True),
    ),
}

# Run name -> JSON key path -> value in `Report.to_dict()`.
REPORT_FIGURES = {
    "gpu-traced": {
        "verdict": "partly-data-bound",
        "steps": 30,
        "step_s": 0.0315915,
        "data_wait_share": 0.0214693,
        "findings.*.id": ["slow-transfer"],
        "findings.*.speedup": [1.46315],
        "host_wait_share": 0.0214694,
        "lost_share": 0.33801,
        "gpu.name": "Simulated GPU",
        "gpu.busy_share": 0.633082,
        "gpu.peak_memory_bytes": 2000000000,
        "gpu.total_memory_bytes": 16000000000,
        "transfer.ms_per_step": 10.0,
        "transfer.bytes_per_step": 100000000.0,
        "transfer.pinned": True,
        "transfer.blocking": True,
        "loader.pin_ms_per_batch": 0.0441275,
    },
    "gpu-untraced": {
        "verdict": "partly-data-bound",
        "steps": 30,
        "step_s": 0.0351687,
        "data_wait_share": 0.109826,
        "findings.*.id": [],
        "findings.*.speedup": [],
        "host_wait_share": 0.109826,
        "gpu.name": "Simulated GPU",
        "gpu.busy_share": None,
        "transfer.device": "cuda:3",
        "transfer.ms_per_step": 0.0707493,
        "transfer.bytes_per_step": 16.0,
    },
    "hang": {
        "verdict": "partly-data-bound",
        "steps": 29,
        "step_s": 0.00741876,
        "data_wait_share": 0.383482,
        "findings.*.id": ["hang", "slow-line"],
        "findings.*.speedup": [None, 1.06552],
        "findings.*.location": [{"file": "/project/train.py", "line": 30}, {"file": "/project/train.py", "line": 34}],
    },
    "ranks": {
        "verdict": "data-bound",
        "steps": 46,
        "step_s": 0.0639412,
        "data_wait_share": 0.841226,
        "findings.*.id": ["unsharded-data", "cpu-oversubscribed", "wasted-decode", "slow-samples", "slow-augment"],
        "findings.*.speedup": [2.0, 1.72958, 1.22836, 1.16316, 1.09557],
        "wait_s": 0.053789,
        "compute_s": 0.0101522,
        "max_speedup": 6.29827,
        "stages.read.share": 0.0,
        "stages.decode.share": 0.544411,
        "stages.augment.share": 0.425629,
        "stages.collate.share": 0.0240014,
        "loader.ms_per_sample": 31.92,
        "loader.busy_share": 0.952387,
        "loader.running_share": 0.301662,
        "loader.queued_share": 0.297895,
        "loader.send_ms_per_batch": 0.406185,
        "loader.receive_ms_per_batch": 2.02118,
        "loader.bytes_per_batch": 393216,
        "loader.stack_samples": 800,
        "loader.location.file": "/project/train.py",
        "loader.location.line": 69,
        "resources.cores_used": 0.68257,
        "resources.peak_memory_bytes": 878567424,
        "ranks.*.rank": [0, 1],
        "ranks.*.wait_s": [0.0136359, 0.053789],
        "slow_samples.*.index": ["61"],
        "slow_samples.*.file": ["clips/clip1.mp4"],
        "slow_samples.*.seconds": [0.519792],
    },
    "worker-error": {
        "verdict": "data-bound",
        "steps": 16,
        "step_s": 0.014574,
        "data_wait_share": 0.683871,
        "findings.*.id": [],
        "findings.*.speedup": [],
        "findings.*.location": [],
    },
}


def read_record_groups(run_name):
    """Return the events and tables of each process, loader and worker, keyed by their files' path prefix."""
    run_directory = FIXTURE_DIRECTORY / run_name
    process_directories = sorted(path for path in run_directory.iterdir() if path.is_dir())
    groups = {}
    for directory, process in zip(process_directories, read_run([run_directory]).processes, strict=True):
        prefix = f"{run_name}/{directory.name}/"
        groups[prefix] = process
        for loader_index, loader in enumerate(process.loaders):
            groups[f"{prefix}loader{loader_index}."] = loader
            for worker_id, worker in loader.workers.items():
                groups[f"{prefix}loader{loader_index}.worker{worker_id}."] = worker
    return groups


@pytest.fixture(scope="module")
def record_groups():
    groups = {}
    for run_name in RUN_NAMES:
        groups |= read_record_groups(run_name)
    return groups


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def get_event_types(base=Event):
    event_types = {}
    for subclass in base.__subclasses__():
        event_types |= {subclass.__struct_config__.tag: subclass} | get_event_types(subclass)
    return event_types


def find_nested_struct(type_info):
    match type_info:
        case inspect.StructType():
            return type_info
        case inspect.CollectionType():
            return find_nested_struct(type_info.item_type)
        case inspect.UnionType():
            return next(filter(None, map(find_nested_struct, type_info.types)), None)
    return None


def get_default(field):
    if field.required:
        return REQUIRED
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def describe_struct(struct_type):
    """Return the on-disk schema of `struct_type` in the notation of EVENT_SCHEMAS."""
    fields = msgspec.structs.fields(struct_type)
    if struct_type.__struct_config__.array_like:
        return tuple(field.type for field in fields)
    schema = {}
    for field in fields:
        nested = find_nested_struct(inspect.type_info(field.type))
        schema[field.encode_name] = describe_struct(nested.cls) if nested else get_default(field)
    return schema


def remove_new_optional_keys(schema, pinned_schema):
    """Return `schema` without the keys that `pinned_schema` lacks and that have a default, at any depth."""
    if not (isinstance(schema, dict) and isinstance(pinned_schema, dict)):
        return schema
    return {
        key: remove_new_optional_keys(value, pinned_schema.get(key))
        for key, value in schema.items()
        if key in pinned_schema or value == REQUIRED
    }


def get_value(document, key_path):
    """Return the value at the dot-separated `key_path`, in which `*` maps the remaining path over a list."""
    key, _, remainder = key_path.partition(".")
    if key == "*":
        return [get_value(item, remainder) for item in document]
    return get_value(document[key], remainder) if remainder else document[key]


def approximate_floats(expected, relative_tolerance):
    if isinstance(expected, list | tuple):
        return [approximate_floats(item, relative_tolerance) for item in expected]
    return pytest.approx(expected, rel=relative_tolerance) if isinstance(expected, float) else expected


def test_fixture_contains_every_event_type():
    tags = set()
    for path in FIXTURE_DIRECTORY.rglob("*events.jsonl"):
        tags.update(event["type"] for event in read_json_lines(path))

    assert tags == set(EVENT_SCHEMAS)
    assert len(tags) == 16


def test_fixture_contains_every_table():
    names = {path.name.rpartition(".")[2] for path in FIXTURE_DIRECTORY.glob("*/*/*") if path.suffix != ".jsonl"}

    assert names == set(TABLE_LAYOUTS)
    assert len(names) == 11


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_events_round_trip(run_name, record_groups):
    paths = sorted((FIXTURE_DIRECTORY / run_name).rglob("*events.jsonl"))

    assert paths
    for path in paths:
        prefix = path.relative_to(FIXTURE_DIRECTORY).as_posix().removesuffix("events.jsonl")
        assert json.loads(msgspec.json.encode(record_groups[prefix].events)) == read_json_lines(path), path


@pytest.mark.parametrize("tag", EVENT_SCHEMAS)
def test_event_schema_unchanged(tag):
    schema = describe_struct(get_event_types()[tag])

    assert remove_new_optional_keys(schema, EVENT_SCHEMAS[tag]) == EVENT_SCHEMAS[tag]


@pytest.mark.parametrize("table_name", TABLE_LAYOUTS)
def test_table_layout_unchanged(table_name, record_groups):
    row_format, file_name, row_index, expected_row = TABLE_LAYOUTS[table_name]
    rows = record_groups[file_name.removesuffix(table_name)].tables[table_name]
    column_types = [rows.dtype[index] for index in range(len(rows.dtype))]

    assert column_types == [np.dtype(f"<{code}") for code in row_format.removeprefix("<")]
    assert rows.itemsize == struct.calcsize(row_format)
    assert rows.nbytes == (FIXTURE_DIRECTORY / file_name).stat().st_size
    assert list(rows[row_index].item()) == approximate_floats(expected_row, 1e-8)


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_report_figures_unchanged(run_name):
    report = dldoctor.report(FIXTURE_DIRECTORY / run_name).to_dict()

    for key_path, expected in REPORT_FIGURES[run_name].items():
        assert get_value(report, key_path) == approximate_floats(expected, 1e-4), key_path
