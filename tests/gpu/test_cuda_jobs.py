"""Diagnose jobs with known bottlenecks on real hardware: PYTHONPATH=. pytest tests/gpu"""

import pytest
import torch

from dldoctor.results import FindingId, Verdict
from tests.helpers.processes import ROOT, find_warnings, parse_stdout_json, read_diagnosis, record_job, run_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SCRIPT = "cuda_jobs.py"


def record_scenario(directory, *args, **variables):
    """Run a scenario under `dldoctor run` from the source tree, and require that no probe failed."""
    result = record_job(directory, SCRIPT, *args, PYTHONPATH=str(ROOT), **variables)
    assert [warning for warning in find_warnings(result) if " is disabled " in warning] == []
    return result


@pytest.mark.parametrize("memory", ["pageable", "pinned"])
def test_unlabeled_copy_is_measured(tmp_path, memory):
    copy_ms = parse_stdout_json(record_scenario(tmp_path, "copy_large_batches", memory))
    diagnosis = read_diagnosis(tmp_path)
    assert diagnosis.transfer.pinned is (memory == "pinned")
    assert diagnosis.transfer.blocking is True
    assert diagnosis.transfer.bytes_per_step == pytest.approx(2**28, rel=0.11)
    assert diagnosis.transfer.ms_per_step == pytest.approx(copy_ms, rel=0.3)
    assert diagnosis.findings[0].id == FindingId.SLOW_TRANSFER
    assert ("pin_memory" in diagnosis.findings[0].fix) is (memory == "pageable")
    assert diagnosis.gpu.name == torch.cuda.get_device_name()
    assert diagnosis.gpu.peak_memory_bytes >= 2**28
    assert diagnosis.transfer.location.file.endswith(SCRIPT)
    assert diagnosis.gpu.busy_share is None


def test_profiler_measures_busy_share(tmp_path):
    copy_ms = parse_stdout_json(record_scenario(tmp_path, "copy_large_batches", "pinned", DLDOCTOR_GPU_TRACE="1"))
    assert read_diagnosis(tmp_path).gpu.busy_share == pytest.approx(20 / (20 + copy_ms), abs=0.1)


@pytest.mark.parametrize(
    ("case", "lost_share"),
    [
        ("healthy", 0),
        ("hidden_preprocessing", 0),
        ("offload", 0),
        ("host_preprocessing", 0.5),
        ("device_preprocessing", 0.5),
        ("no_loader", 0.5),
    ],
)
def test_exposed_preparation_is_lost(tmp_path, case, lost_share):
    record_scenario(tmp_path, "train_with_phases", case)
    diagnosis = read_diagnosis(tmp_path)
    assert diagnosis.lost_share == pytest.approx(lost_share, abs=0.05)
    assert [finding.id for finding in diagnosis.findings] == ([FindingId.LOOP_PREPROCESSING] if lost_share else [])


def test_graph_is_captured_and_replayed(tmp_path):
    assert parse_stdout_json(record_scenario(tmp_path, "replay_graph")) == 56
    assert read_diagnosis(tmp_path).lost_share == pytest.approx(0.5, abs=0.05)


def test_peak_memory_survives_reset(tmp_path):
    record_scenario(tmp_path, "reset_peak_memory")
    gpu = read_diagnosis(tmp_path).gpu
    assert gpu.peak_reserved_bytes >= gpu.peak_memory_bytes >= 2**30


@pytest.mark.parametrize(("wait_s", "idle_share"), [(0.03, 0), (0.1, 0.5)], ids=["hidden", "half hidden"])
def test_wait_behind_queued_kernels_is_excluded(tmp_path, wait_s, idle_share):
    record_scenario(tmp_path, "wait_behind_kernels", wait_s, DLDOCTOR_GPU_TRACE="0")
    diagnosis = read_diagnosis(tmp_path)
    assert diagnosis.data_wait_share == pytest.approx(idle_share, abs=0.05)
    assert diagnosis.host_wait_share > 0.5


@pytest.mark.parametrize("trace_setting", ["0", "1"], ids=["events", "trace"])
def test_blocking_copy_excludes_earlier_kernels(tmp_path, trace_setting):
    record_scenario(tmp_path, "copy_after_long_kernel", DLDOCTOR_GPU_TRACE=trace_setting)
    diagnosis = read_diagnosis(tmp_path)
    assert diagnosis.transfer.ms_per_step < 1
    assert diagnosis.verdict == Verdict.COMPUTE_BOUND
    assert diagnosis.findings == []


def test_side_stream_copy_is_not_exposed(tmp_path):
    record_scenario(tmp_path, "copy_on_side_stream")
    diagnosis = read_diagnosis(tmp_path)
    assert diagnosis.transfer.exposed_ms_per_step < 0.1 * diagnosis.transfer.ms_per_step
    assert diagnosis.findings == []


@pytest.mark.parametrize("trace_setting", ["0", "1"], ids=["events", "trace"])
def test_recording_never_synchronizes(tmp_path, trace_setting):
    result = record_scenario(tmp_path, "iterate_during_long_kernel", DLDOCTOR_GPU_TRACE=trace_setting)
    assert parse_stdout_json(result) is False


@pytest.mark.parametrize(("profile_step", "capture_step"), [(12, 20), (20, 12)], ids=["profile first", "capture first"])
def test_user_profiler_and_graph_capture_work(tmp_path, profile_step, capture_step):
    """The profiler window is open at step 12."""
    result = record_scenario(tmp_path, "profile_and_capture", profile_step, capture_step, DLDOCTOR_GPU_TRACE="1")
    assert parse_stdout_json(result) == {"replay_count": 1, "has_cuda_events": True}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_unused_device_gets_no_context(tmp_path):
    result = record_scenario(tmp_path, "train_on_second_device", DLDOCTOR_GPU_TRACE="1")
    assert parse_stdout_json(result) == [False, False]
    assert read_diagnosis(tmp_path).transfer.device == "cuda:1"


def test_launch_bound_overhead_is_under_one_percent(tmp_path):
    result = run_job(tmp_path, SCRIPT, "measure_launch_bound_slowdown", PYTHONPATH=str(ROOT))
    assert parse_stdout_json(result) < 1.01
    assert read_diagnosis(tmp_path).gpu.busy_share is None  # CUPTI, which would slow both loops, was not attached.
