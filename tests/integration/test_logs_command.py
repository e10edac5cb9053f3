"""The output and exit codes of `dldoctor logs`."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from dldoctor.cli import main
from dldoctor.results import FindingId, Verdict

KINETICS_LOG = Path(__file__).parents[2] / "sample_data" / "kinetics-slow.log"
KINETICS_JOB_OPTIONS = ("--gpus", 8, "--batch-size", 16, "--dataset-size", 240_000)


@pytest.fixture
def run_logs_command(capsys):
    def run_logs_command(*arguments):
        argv = ["logs", *map(str, arguments)]
        exit_code = main(argv)
        captured = capsys.readouterr()
        return subprocess.CompletedProcess(argv, exit_code, captured.out, captured.err)

    return run_logs_command


@pytest.fixture
def log_directory(tmp_path):
    for name, data_s in {"fast.log": 0.01, "nested/slow.out": 0.8, "medium.txt": 0.3}.items():
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"step {step} step_time=1.0 data_time={data_s}\n" for step in range(9)))
    (tmp_path / "progress.log").write_text("45/100 [00:12<00:15, 3.6it/s]\n")
    (tmp_path / "job.err").touch()
    (tmp_path / "model.pt").write_bytes(bytes(range(256)))
    return tmp_path


def test_kinetics_report_values(run_logs_command):
    result = run_logs_command(KINETICS_LOG)
    assert result.returncode == 0
    assert max(map(len, result.stdout.splitlines())) <= 80
    text = " ".join(result.stdout.split())
    for value in ("DATA-BOUND", "69%", "3.2x", "3.38 s", "1.05 s", "14.1 h", "4.34 h"):
        assert value in text
    for name in ("MetricLogger", "--dataset-size", "dldoctor run"):
        assert name in text


def test_kinetics_report_matches_json(run_logs_command):
    text = " ".join(run_logs_command(KINETICS_LOG).stdout.split())
    diagnosis = json.loads(run_logs_command(KINETICS_LOG, "--json").stdout)
    (finding,) = diagnosis["findings"]
    assert finding["id"] == FindingId.STRAGGLER_RANK
    assert "845 ms" in finding["evidence"]  # The minimum wait over ranks.
    assert "845 ms" in text
    assert any("burst" in note for note in diagnosis["notes"])
    for note in diagnosis["notes"]:
        assert note in text


def test_kinetics_unsharded(run_logs_command):
    diagnosis = json.loads(run_logs_command(KINETICS_LOG, *KINETICS_JOB_OPTIONS, "--json").stdout)
    assert diagnosis["data_wait_share"] == pytest.approx(0.691, abs=0.001)
    assert [finding["id"] for finding in diagnosis["findings"]] == [FindingId.UNSHARDED_DATA, FindingId.STRAGGLER_RANK]
    assert diagnosis["findings"][0]["speedup"] == 8
    assert diagnosis["stages"] is None
    assert diagnosis["gpu"] is None


def test_directory_sorted_by_share(run_logs_command, log_directory):
    table_rows = run_logs_command(log_directory).stdout.splitlines()[1:5]
    assert [row.split()[-1] for row in table_rows] == ["nested/slow.out", "medium.txt", "fast.log", "progress.log"]


def test_directory_empty_file_skipped(run_logs_command, log_directory):
    result = run_logs_command(log_directory)
    assert result.returncode == 0
    (error_line,) = result.stderr.splitlines()
    assert "job.err" in error_line


def test_invalid_arguments_skipped(run_logs_command, log_directory):
    paths = [log_directory / name for name in ("missing.log", "model.pt", "fast.log")]
    result = run_logs_command(*paths, "--json")
    assert result.returncode == 2
    assert [diagnosis["verdict"] for diagnosis in json.loads(result.stdout)] == [Verdict.COMPUTE_BOUND]
    missing_error, binary_error = result.stderr.splitlines()
    assert "missing.log: No such file" in missing_error
    assert "model.pt" in binary_error


@pytest.mark.parametrize(("name", "expected_code"), [("fast.log", 0), ("medium.txt", 1), ("progress.log", 3), ("", 1)])
def test_fail_over_exit_code(run_logs_command, log_directory, name, expected_code):
    assert run_logs_command(log_directory / name, "--fail-over", 0.2).returncode == expected_code


def test_incomplete_sharding_options_rejected(run_logs_command):
    result = run_logs_command(KINETICS_LOG, "--batch-size", 16)
    assert result.returncode == 2
    assert result.stdout == ""
    assert "--dataset-size" in result.stderr


def test_stdin_without_torch_import():
    command = [sys.executable, "-X", "importtime", "-m", "dldoctor", "logs", "-"]
    result = subprocess.run(command, input=gzip.compress(KINETICS_LOG.read_bytes()), capture_output=True, check=True)
    assert b"69%" in result.stdout
    assert b" torch" not in result.stderr
