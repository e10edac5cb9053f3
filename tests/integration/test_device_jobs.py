"""Run real loaders, hooks and clocks, without a GPU or with a simulated one."""

from importlib.util import find_spec

import pytest

from tests.helpers.processes import ROOT, find_warnings, parse_stdout_json, read_diagnosis, record_job, run_job

SCRIPT = "device_jobs.py"
MOVED_BATCHES = {"devices": ["meta"] * 14, "is_cuda_initialized": False}


def test_wrap_times_moved_batches(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "move_batches")
    diagnosis = read_diagnosis(tmp_path)
    assert parse_stdout_json(result) == MOVED_BATCHES
    assert find_warnings(result) == []
    assert diagnosis.transfer.device == "meta"
    assert diagnosis.transfer.bytes_per_step == 8
    assert diagnosis.gpu is None


def test_wrap_moves_batches_when_disabled(tmp_path, fork_server):
    result = fork_server.run_job(tmp_path, SCRIPT, "move_batches", DLDOCTOR_DISABLE="1")
    assert parse_stdout_json(result) == MOVED_BATCHES
    assert not (tmp_path / "runs").exists()


def test_wrap_moves_batches_with_unwritable_run_directory(tmp_path, fork_server):
    (tmp_path / "file").touch()
    result = fork_server.run_job(tmp_path, SCRIPT, "move_batches", DLDOCTOR_DIR="file/runs")
    assert parse_stdout_json(result) == MOVED_BATCHES
    assert any("file/runs" in warning for warning in find_warnings(result))


def test_tracing_does_not_change_compilation(tmp_path):
    result = record_job(tmp_path, SCRIPT, "train_compiled", flags=["--steps", "14"], PYTHONPATH=str(ROOT))
    diagnosis = read_diagnosis(tmp_path)
    assert parse_stdout_json(result) == {"frame_count": 3, "window_count": 1, "violations": []}
    assert find_warnings(result) == []
    assert diagnosis.transfer.ms_per_step == pytest.approx(20, rel=0.15)
    assert diagnosis.gpu.name == "Simulated GPU"


def test_copy_timing_does_not_change_compilation(tmp_path):
    result = record_job(tmp_path, SCRIPT, "copy_around_compiled_code", PYTHONPATH=str(ROOT))
    assert parse_stdout_json(result) == {"frame_count": 3, "violations": []}
    assert find_warnings(result) == []
    assert read_diagnosis(tmp_path).transfer.bytes_per_step == 8


@pytest.mark.skipif(not (find_spec("accelerate") and find_spec("lightning")), reason="needs Accelerate and Lightning")
def test_framework_copies_get_line_of_user_code(tmp_path):
    result = record_job(tmp_path, SCRIPT, "copy_through_frameworks", PYTHONPATH=str(ROOT))
    transfer = read_diagnosis(tmp_path).transfer
    assert parse_stdout_json(result) == []
    assert transfer.bytes_per_step == 2 * 8 * 3 * 64 * 64 * 4
    assert transfer.location.file.endswith(SCRIPT)


def test_window_closes_before_workers_fork(tmp_path):
    result = run_job(tmp_path, SCRIPT, "fork_while_tracing", DLDOCTOR_GPU_TRACE="1", PYTHONPATH=str(ROOT))
    assert parse_stdout_json(result) == {"before_iter": True, "at_fork": False}
