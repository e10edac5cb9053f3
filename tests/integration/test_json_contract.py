"""Pin the key paths of every command's `--json` output, and the keys of `Report.scalars()`.

Each file in tests/snapshots lists one key path per line: `a.b` is a nested key, `a[]` a list item and `a.*` a value
of a mapping. A released key is never renamed or removed. A new key is added to its snapshot file manually.
"""

import json
from pathlib import Path

import pytest
from msgspec import inspect

import dldoctor
from dldoctor.cli import main
from dldoctor.demo.runner import FixResult
from dldoctor.diagnosis.comparison import RunComparison
from dldoctor.diagnosis.log import LogDiagnosis
from dldoctor.diagnosis.prediction import Prediction
from dldoctor.results import Diagnosis
from dldoctor.video.benchmark.ranking import BackendComparison

TESTS_DIRECTORY = Path(__file__).parents[1]
RUNS_DIRECTORY = TESTS_DIRECTORY / "runs" / "format-1-complete"
RUNS = [TESTS_DIRECTORY / "runs" / "format-1", *sorted(path.parent for path in RUNS_DIRECTORY.glob("*/run.json"))]
SAMPLE_LOG = TESTS_DIRECTORY.parent / "sample_data" / "kinetics-slow.log"
STAGE_NAMES = {"read", "decode", "augment", "collate", "other"}

# Command -> key prefix -> type of the result under that prefix.
RESULT_TYPES = {
    "report": {"": Diagnosis},
    "attach": {"": Diagnosis},
    "demo": {"": Diagnosis, "fix_tried": FixResult},
    "logs": {"": LogDiagnosis},
    "whatif": {"": Prediction},
    "compare": {"": RunComparison},
    "backends": {"": BackendComparison},
}


def read_snapshot(name):
    return set((TESTS_DIRECTORY / "snapshots" / f"{name}.txt").read_text().splitlines())


def get_expected_paths(command):
    """Return the key paths of `command`. The keys of a diagnosis are listed once, in diagnosis.txt."""
    diagnosis_paths = read_snapshot("diagnosis")
    match command:
        case "report" | "attach":
            return diagnosis_paths
        case "demo" | "logs":
            return diagnosis_paths | read_snapshot(command)
        case "compare":
            before_paths = {f"before.{path}" for path in diagnosis_paths}
            after_paths = {f"after.{path}" for path in diagnosis_paths}
            return before_paths | after_paths | read_snapshot(command)
    return read_snapshot(command)


def join_path(prefix, key):
    return f"{prefix}.{key}" if prefix else key


def iter_type_paths(type_info, prefix=""):
    """Yield every key path that an encoded value of `type_info` can have."""
    match type_info:
        case inspect.StructType(array_like=True) | inspect.NamedTupleType():
            for index, field in enumerate(type_info.fields):
                yield f"{prefix}[{index}]"
                yield from iter_type_paths(field.type, f"{prefix}[{index}]")
        case inspect.StructType() | inspect.DataclassType() | inspect.TypedDictType():
            for field in type_info.fields:
                path = join_path(prefix, field.encode_name)
                yield path
                yield from iter_type_paths(field.type, path)
        case inspect.DictType():
            path = join_path(prefix, "*")
            yield path
            yield from iter_type_paths(type_info.value_type, path)
        case inspect.CollectionType():
            yield from iter_type_paths(type_info.item_type, f"{prefix}[]")
        case inspect.UnionType():
            for member in type_info.types:
                yield from iter_type_paths(member, prefix)


def get_declared_paths(command):
    paths = set()
    for prefix, result_type in RESULT_TYPES[command].items():
        paths |= {prefix, *iter_type_paths(inspect.type_info(result_type), prefix)}
    return paths - {""}


def assert_matches_snapshot(value, expected_paths, prefix=""):
    """Assert that each object in `value` has exactly the keys that `expected_paths` lists under its path."""
    if isinstance(value, list):
        for item in value:
            assert_matches_snapshot(item, expected_paths, f"{prefix}[]" if prefix else "")
    elif isinstance(value, dict):
        expected_keys = {path.rpartition(".")[2] for path in expected_paths if path.rpartition(".")[0] == prefix}
        is_mapping = expected_keys == {"*"}
        if not is_mapping:
            assert set(value) == expected_keys, f"keys under {prefix!r}"
        for key, item in value.items():
            assert_matches_snapshot(item, expected_paths, join_path(prefix, "*" if is_mapping else key))


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command with `--json` and returns the parsed output."""

    def run_command(*args):
        assert main([*map(str, args), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


@pytest.fixture
def trace_path(tmp_path):
    """Write a torch.profiler trace of four 100 ms steps, each with a wait, a host-to-device copy and a kernel."""
    step_events = [
        ("user_annotation", "ProfilerStep#{}", 0, 100),
        ("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 0, 40),
        ("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 40, 10),
        ("kernel", "gemm", 50, 45),
    ]
    events = []
    for step in range(5, 9):
        for category, name, start_ms, duration_ms in step_events:
            events.append(
                {
                    "ph": "X",
                    "cat": category,
                    "name": name.format(step),
                    "pid": 1,
                    "tid": 1,
                    "ts": (step * 100 + start_ms) * 1e3,
                    "dur": duration_ms * 1e3,
                    "args": {"device": 0, "bytes": 5e7},
                }
            )
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize("command", RESULT_TYPES)
def test_result_type_keys(command):
    assert get_declared_paths(command) == get_expected_paths(command)


@pytest.mark.parametrize("run_directory", RUNS, ids=lambda path: path.name)
def test_report_keys_run(run_command, run_directory):
    output = run_command("report", run_directory)

    assert_matches_snapshot(output, get_expected_paths("report"))
    assert set(output["stages"]) == STAGE_NAMES


def test_report_keys_trace(run_command, trace_path):
    output = run_command("report", trace_path)

    assert_matches_snapshot(output, get_expected_paths("report"))
    assert output["source"] == "trace"
    assert output["gpu"] is not None
    assert output["transfer"] is not None


def test_whatif_keys(run_command):
    output = run_command("whatif", RUNS[0], "--gpus", 8, "--batch-size", 4, "--epochs", 2, "--gpu-hour-cost", 3)

    assert_matches_snapshot(output, get_expected_paths("whatif"))
    assert output["curve"]
    assert output["batch"]
    assert output["plans"]


def test_compare_keys(run_command):
    output = run_command("compare", RUNS[0], RUNS_DIRECTORY / "ranks")

    assert_matches_snapshot(output, get_expected_paths("compare"))
    assert output["stages"]
    assert set(output["stages"]) <= STAGE_NAMES


def test_logs_keys_single_file(run_command):
    output = run_command("logs", SAMPLE_LOG)

    assert_matches_snapshot(output, get_expected_paths("logs"))
    assert output["source"] == "log"


def test_logs_keys_directory(run_command, tmp_path):
    for name in ("first.log", "second.log"):
        (tmp_path / name).write_bytes(SAMPLE_LOG.read_bytes())
    output = run_command("logs", tmp_path)

    assert_matches_snapshot(output, get_expected_paths("logs"))
    assert [diagnosis["source"] for diagnosis in output] == ["log", "log"]


def test_scalar_keys():
    keys = set()
    for run_directory in RUNS:
        keys.update(dldoctor.report(run_directory).scalars())

    assert keys == read_snapshot("scalars")
