"""`dldoctor run` on unmodified jobs, and the command line's handling of bad input and failing streams."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dldoctor import report
from dldoctor.results import Verdict
from tests.helpers.processes import (
    DLDOCTOR,
    JOBS_DIRECTORY,
    ROOT,
    create_environment,
    find_report_verdicts,
    find_warnings,
    parse_stdout_json,
    read_diagnosis,
    record_job,
    run_command,
)

SCRIPT = "run_jobs.py"
JOB_ARGS = ["--steps", "1", "-o", "--", "a b"]
needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture(scope="module")
def echo_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("echo")


@pytest.fixture(scope="module")
def echo_job(echo_directory):
    flags = ["-o", "first"]
    return record_job(echo_directory, SCRIPT, "echo_invocation", *JOB_ARGS, flags=flags, stdin="input", check=False)


def test_invocation_forwarded(echo_job):
    invocation = parse_stdout_json(echo_job)

    assert invocation["args"] == JOB_ARGS
    assert invocation["stdin"] == "input"
    assert invocation["module"] == "__main__"
    assert "bootstrap" not in [Path(entry).name for entry in invocation["path"]]


def test_exit_code_forwarded(echo_job):
    assert echo_job.returncode == 7


def test_report_printed_to_stderr(echo_job):
    assert len(echo_job.stdout.splitlines()) == 1
    assert find_report_verdicts(echo_job.stderr) == [Verdict.DATA_BOUND]


@pytest.mark.usefixtures("echo_job")
def test_existing_run_not_overwritten(echo_directory):
    result = record_job(echo_directory, SCRIPT, "load_batches", flags=["-o", "first"], check=False)

    assert result.returncode == 2
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert report(echo_directory / "first").diagnosis.steps == 10


def test_shell_command_with_user_sitecustomize(tmp_path):
    search_path = os.pathsep.join([str(JOBS_DIRECTORY / "custom_site"), create_environment(tmp_path)["PYTHONPATH"]])
    job_command = shlex.join([sys.executable, str(JOBS_DIRECTORY / SCRIPT), "import_sitecustomize"])
    # The second command stops the shell from replacing itself with the job.
    result = run_command(tmp_path, *DLDOCTOR, "run", "--", "sh", "-c", f"{job_command}; true", PYTHONPATH=search_path)

    assert parse_stdout_json(result) is True
    assert read_diagnosis(tmp_path).steps == 10


def test_steps_counts_training_only(tmp_path):
    result = record_job(tmp_path, SCRIPT, "train_forever", flags=["--steps", "20"])

    assert parse_stdout_json(result) == {"preprocessing_steps": 30, "training_steps": 20}
    assert "Traceback" not in result.stderr


def test_steps_ends_loader_only_loop(tmp_path):
    result = record_job(tmp_path, "loader_only_job.py", flags=["--steps", "9"])

    assert len(result.stdout.splitlines()) == 9


def test_growing_loader_recorded_as_one(tmp_path):
    sample_cpu_s = 0.02
    record_job(tmp_path, SCRIPT, "train_on_growing_dataset", sample_cpu_s, flags=["--steps", "80"])
    diagnosis = read_diagnosis(tmp_path)

    assert diagnosis.steps == 78
    assert diagnosis.other_loaders == []
    # The CPU time of the workers of earlier epochs is included.
    assert diagnosis.resources.cores_used > 0.6 * sample_cpu_s / diagnosis.step_s


def test_set_overrides_wrapped_loader(tmp_path):
    flags = ["--set", "num_workers=2", "--set", "persistent_workers=true"]
    result = record_job(tmp_path, SCRIPT, "count_worker_processes", flags=flags)
    diagnosis = read_diagnosis(tmp_path)

    assert parse_stdout_json(result) == 2
    assert diagnosis.loader.workers == 2
    assert diagnosis.steps == 20
    assert find_report_verdicts(result.stderr) == [diagnosis.verdict]


@pytest.mark.parametrize(
    ("signal_number", "send_signal"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)], ids=["process", "group"]
)
def test_signal_delivered_once(tmp_path, signal_number, send_signal):
    with subprocess.Popen(
        [*DLDOCTOR, "run", JOBS_DIRECTORY / SCRIPT, "count_signals", signal_number.name],
        env=create_environment(tmp_path),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as launcher:
        try:
            launcher.stdout.readline()
            send_signal(launcher.pid, signal_number)
            stdout, stderr = launcher.communicate(timeout=60)
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)

    assert stdout == "1\n"
    assert launcher.returncode == -signal_number
    assert find_report_verdicts(stderr) == [Verdict.DATA_BOUND]


def test_unwritable_output_uses_temporary_directory(tmp_path):
    (tmp_path / "file").touch()
    result = record_job(tmp_path, SCRIPT, "load_batches", flags=["-o", "file/run"], TMPDIR=str(tmp_path))

    assert parse_stdout_json(result) == 12
    assert len(find_warnings(result)) == 1
    assert find_report_verdicts(result.stderr) == [Verdict.DATA_BOUND]


def run_report(directory, stdout, *flags):
    command = [*DLDOCTOR, "report", ROOT / "tests/runs/format-1", *flags]
    return subprocess.run(command, cwd=directory, stdout=stdout, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("format_flags", [[], ["--json"], ["--markdown"]])
def test_broken_pipe_keeps_html_and_exit_code(tmp_path, format_flags):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as broken_pipe:
        result = run_report(tmp_path, broken_pipe, *format_flags, "--html", "page.html", "--fail-over", "0.1")

    assert result.returncode == 1
    assert (tmp_path / "page.html").exists()
    (message,) = result.stderr.splitlines()
    assert "page.html" in message


@needs_dev_full
def test_full_stdout_prints_one_line(tmp_path):
    with open("/dev/full", "wb") as full_device:
        result = run_report(tmp_path, full_device)

    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1


@needs_dev_full
def test_full_stderr_keeps_exit_code(tmp_path):
    command = [*DLDOCTOR, "run", "--", "sh", "-c", "exit 7"]
    with open("/dev/full", "wb") as full_device:
        result = subprocess.run(command, env=create_environment(tmp_path), stderr=full_device)

    assert result.returncode == 7


@pytest.mark.parametrize(
    ("argv", "expected_name"),
    [
        (["run"], "dldoctor run"),
        (["run", "absent.py"], "absent.py"),
        (["run", "--", "no-such-program"], "no-such-program"),
        (["run", "--set", "batch_size=2", "x.py"], "num_workers"),
        (["run", "--steps", "0", "x.py"], "--steps"),
        (["report", "absent"], "absent"),
        (["report", "empty"], "empty"),
        (["whatif", "empty", "--faster", "gpu=2"], "--faster"),
        (["nonsense"], "nonsense"),
    ],
)
def test_bad_input_prints_one_line(tmp_path, argv, expected_name):
    (tmp_path / "empty").mkdir()
    result = run_command(tmp_path, *DLDOCTOR, *argv, check=False)

    assert result.returncode == 2
    assert result.stdout == ""
    (message,) = result.stderr.splitlines()
    assert expected_name in message
