"""A job gets the same batches, random numbers, exceptions and object lifetimes with and without dldoctor."""

import errno
import os
import re

import pytest

from dldoctor.records.events import ProcessExited
from dldoctor.records.reader import read_run
from dldoctor.results import Verdict
from tests.helpers.processes import find_warnings, parse_stdout_json, read_diagnosis, record_job, run_job

SCRIPT = "unchanged_jobs.py"


@pytest.fixture(scope="module")
def bare_observations(tmp_path_factory, fork_server):
    result = fork_server.run_job(tmp_path_factory.mktemp("bare"), SCRIPT, "observe_all_loaders", "bare")
    observations = parse_stdout_json(result)
    assert len(observations) == 14
    return observations


@pytest.mark.parametrize("mode", ["wrap", "run"])
def test_batches_and_random_state_unchanged(tmp_path, fork_server, bare_observations, mode):
    launch_job = fork_server.run_job if mode == "wrap" else record_job
    result = launch_job(tmp_path, SCRIPT, "observe_all_loaders", mode)

    assert parse_stdout_json(result) == bare_observations
    assert find_warnings(result) == []
    (process,) = read_run([tmp_path / "runs"]).processes
    assert {loader.info.start_method for loader in process.loaders} == {None, "fork", "spawn", "forkserver"}
    for loader in process.loaders:
        assert len(loader.workers) == max(loader.info.num_workers, 1)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_exception_traceback_unchanged(tmp_path, fork_server, num_workers):
    bare = fork_server.run_job(tmp_path, SCRIPT, "raise_in_dataset", num_workers, "bare", check=False)
    wrapped = fork_server.run_job(tmp_path, SCRIPT, "raise_in_dataset", num_workers, "wrap", check=False)

    assert wrapped.returncode == bare.returncode == 1
    assert "no such sample" in bare.stderr
    assert wrapped.stderr.startswith(bare.stderr)
    (process,) = read_run([tmp_path / "runs"]).processes
    assert process.get_last_event(ProcessExited).error == "KeyError"
    assert any(re.search(r"KeyError.*\b3\b|\b3\b.*KeyError", note) for note in read_diagnosis(tmp_path).notes)


def test_sampler_keeps_no_locals_alive(tmp_path, fork_server):
    freed_share = parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "delete_sampled_locals"))

    # A `del` can coincide with the short interval in which the sampler reads the frame.
    assert freed_share >= 0.9


def test_abandoned_stream_closed(tmp_path, fork_server):
    assert parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "abandon_stream")) is True


def test_iterator_freed_without_gc(tmp_path, fork_server):
    is_freed = parse_stdout_json(fork_server.run_job(tmp_path, SCRIPT, "delete_iterators"))

    assert is_freed == {"exhausted": True, "abandoned": True, "abandoned_without_workers": True, "failed": True}


def test_signal_handler_exception_propagates(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "raise_in_signal_handler")

    assert parse_stdout_json(result) is True
    assert find_warnings(result) == []


@pytest.mark.parametrize(
    ("fault", "expected_cause"),
    [
        ("unwritable_directory", os.strerror(errno.ENOTDIR)),
        ("full_disk", os.strerror(errno.EFBIG)),
        ("unknown_torch_layout", "AttributeError"),
        ("stack_sampling", "RuntimeError"),
        ("resource_polling", "RuntimeError"),
    ],
)
def test_fault_warns_once(tmp_path, fork_server, fault, expected_cause):
    # The file size limit would also truncate bytecode files and the fork server's output files.
    launch_job = run_job if fault == "full_disk" else fork_server.run_job
    result = launch_job(tmp_path, SCRIPT, "train_with_fault", fault, PYTHONDONTWRITEBYTECODE="1")

    assert parse_stdout_json(result) == 120
    warning, *other_warnings = find_warnings(result)
    assert expected_cause in warning
    # The training process and the first worker each sample their own stacks.
    assert other_warnings in ([[], [warning]] if fault == "stack_sampling" else [[]])
    assert "Traceback" not in result.stderr


def test_unknown_torch_layout_times_wait(tmp_path, fork_server):
    fork_server.run_job(tmp_path, SCRIPT, "train_with_unknown_torch_layout")
    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.verdict == Verdict.DATA_BOUND
    assert all(stage.ms_per_sample is None for stage in diagnosis.stages.values())


def test_disabled_records_nothing(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "train_wrapped", DLDOCTOR_DISABLE="1")

    assert parse_stdout_json(result) == 12
    assert result.stderr == ""
    assert not (tmp_path / "runs").exists()


def test_run_contains_no_secrets(tmp_path):
    record_job(tmp_path, SCRIPT, "load_secrets", "--key=hunter2", TOKEN="s3cr3t-value")

    contents = b"".join(path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file())
    assert b"SecretDataset" in contents
    assert not re.search(b"s3cr3t|t3rc3s|hunter2", contents)


def test_heavy_imports_are_lazy(tmp_path):
    recording_modules = parse_stdout_json(run_job(tmp_path, SCRIPT, "list_imported_modules"))
    reader_output = parse_stdout_json(run_job(tmp_path, "read_report_job.py"))

    assert "av" not in recording_modules
    assert reader_output["steps"] == 10
    assert {"torch", "numpy", "av", "decord", "rich"} & set(reader_output["after_import"]) == set()
    assert {"torch", "av", "decord"} & set(reader_output["after_report"]) == set()


def test_no_full_collection_in_worker(tmp_path):
    assert parse_stdout_json(record_job(tmp_path, SCRIPT, "count_full_collections")) == 0
