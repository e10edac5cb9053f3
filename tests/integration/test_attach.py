"""`dldoctor attach` on jobs that these tests start."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import cv2
import numpy as np
import psutil
import pytest

from dldoctor.cli import main
from dldoctor.diagnosis.attach import diagnose_observation
from dldoctor.sources.attach.observation import observe_job
from dldoctor.sources.attach.process_tree import find_process_tree, get_process_status
from dldoctor.sources.attach.py_spy import dump_main_thread
from tests.helpers.processes import DLDOCTOR, JOBS_DIRECTORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="attach needs Linux")
LOADER_JOBS = JOBS_DIRECTORY / "attach" / "loader_jobs.py"
IDLE_JOB = JOBS_DIRECTORY / "attach" / "idle_job.py"
STATUS_TIMEOUT_S = 60


@contextmanager
def start_process(*command, cwd=None):
    """Run `command` and yield its process after its first line of output."""
    with subprocess.Popen(
        command,
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline()
        yield process


@pytest.fixture(scope="module")
def ptrace_permission():
    with start_process(sys.executable, IDLE_JOB) as job:
        try:
            dump_main_thread(job.pid)
        except PermissionError:
            pytest.skip("this host does not permit py-spy to read other processes")


@pytest.fixture(scope="module")
def job_launcher(ptrace_permission, tmp_path_factory):
    directory = tmp_path_factory.mktemp("jobs")
    pixels = np.random.default_rng(0).integers(0, 9, (900, 900, 3), np.uint8)
    cv2.imwrite(str(directory / "photo.png"), pixels)
    with start_process(sys.executable, LOADER_JOBS, cwd=directory) as process:
        yield process


@pytest.fixture
def start_job(job_launcher):
    def start_named_job(name):
        os.write(job_launcher.stdin.fileno(), f"{name}\n".encode())
        return psutil.Process(int(job_launcher.stdout.readline()))

    yield start_named_job
    for process in psutil.Process(job_launcher.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def run_attach(capsys, pid, duration_s):
    assert main(["attach", str(pid), "--seconds", str(duration_s), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def run_expecting_error(capsys, *argv):
    """Run `dldoctor attach` with `argv` and return its one-line error message."""
    assert main(["attach", *map(str, argv)]) == 2
    output = capsys.readouterr()
    assert not output.out
    (message,) = output.err.splitlines()
    return message


def observe_process(pid, duration_s):
    return observe_job(find_process_tree(pid, retry_command=""), duration_s)


def wait_until_stopped(process):
    deadline = time.monotonic() + STATUS_TIMEOUT_S
    while process.status() != psutil.STATUS_STOPPED:
        assert time.monotonic() < deadline, f"process {process.pid} did not stop"
        time.sleep(0.01)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_native_decoder(start_job, capsys, worker_count):
    job = start_job(f"images_{worker_count}_workers")

    diagnosis = run_attach(capsys, job.pid, 3)

    assert get_process_status(job) is not None
    assert diagnosis["source"] == "attach"
    assert diagnosis["verdict"] == "data-bound"
    assert diagnosis["step_s"] is None
    assert diagnosis["stages"]["decode"]["share"] > 0.6
    assert diagnosis["stages"]["decode"]["detail"] == "OpenCV"
    assert diagnosis["lines"][0]["name"] == "image = cv2.imread(path)"
    assert diagnosis["loader"]["workers"] == worker_count  # The three idle validation workers are excluded.


@pytest.mark.parametrize(
    ("job_name", "loader_name", "is_waiting"),
    [
        ("no_loader", "training loop", False),
        ("feeder_thread", "training loop", True),
        ("loop_preprocessing", "DataLoader", False),
    ],
)
def test_input_work_outside_loader(start_job, capsys, job_name, loader_name, is_waiting):
    diagnosis = run_attach(capsys, start_job(job_name).pid, 4)

    assert diagnosis["verdict"] in ("data-bound", "partly-data-bound")
    assert (diagnosis["data_wait_share"] > diagnosis["lost_share"] / 2) is is_waiting
    assert diagnosis["loader"]["name"] == loader_name
    assert diagnosis["findings"][0]["id"] == "loop-preprocessing"
    assert diagnosis["lines"][0]["name"] == "image = cv2.imread(path)"


def test_logging_is_not_input(start_job, capsys):
    diagnosis = run_attach(capsys, start_job("slow_logging").pid, 3)

    assert diagnosis["verdict"] == "compute-bound"
    assert diagnosis["findings"] == []
    assert "json.dump" in diagnosis["other_lines"][0]["name"]


def test_hang_short_duration(start_job, capsys):
    assert run_attach(capsys, start_job("hanging_sample").pid, 0.3)["verdict"] == "inconclusive"


def test_hang_in_worker(start_job):
    observation = observe_process(start_job("hanging_sample").pid, 2)

    (stalled_process,) = observation.stalled_processes
    assert stalled_process.state.worker == 1
    assert stalled_process.state.index == "37"
    assert stalled_process.state.file == "clips/37.mp4"
    (finding,) = diagnose_observation(observation).findings
    assert finding.id == "hang"
    assert finding.location.file == str(LOADER_JOBS)
    assert "clips/37.mp4" in finding.evidence


def test_hang_dropped_batch(start_job):
    job = start_job("unpicklable_batch")

    observation = observe_process(job.pid, 5)

    (stalled_process,) = observation.stalled_processes
    assert stalled_process.state.pid == job.pid
    assert not stalled_process.state.is_worker
    (finding,) = diagnose_observation(observation).findings
    assert finding.id == "hang"
    assert "/dev/shm" in finding.fix


def test_worker_pid_rejected(start_job, capsys):
    job = start_job("hanging_sample")
    assert run_expecting_error(capsys, job.children()[0].pid).endswith(f" {job.pid}")


def test_thread_id_resolves_to_process(start_job):
    job = start_job("hanging_sample")
    thread_id = next(thread.id for thread in job.threads() if thread.id != job.pid)
    assert find_process_tree(thread_id, retry_command="").root == job


def test_stopped_job_rejected(start_job, capsys):
    job = start_job("hanging_sample")
    job.suspend()
    wait_until_stopped(job)

    message = run_expecting_error(capsys, job.pid)

    assert str(job.pid) in message
    assert "SIGSTOP" in message


def test_forkserver_workers(start_job, capsys):
    job = start_job("images_forkserver")
    worker, _ = set(job.children(recursive=True)) - set(job.children())

    assert run_expecting_error(capsys, worker.pid).endswith(f" {job.pid}")
    assert run_attach(capsys, job.pid, 3)["stages"]["decode"]["detail"] == "OpenCV"


def test_no_loader_under_shell(ptrace_permission, capsys):
    with start_process("sh", "-c", '"$0" "$1"; true', sys.executable, IDLE_JOB) as job:
        diagnosis = run_attach(capsys, job.pid, 0.5)

    assert diagnosis["verdict"] == "inconclusive"
    assert "DataLoader" in diagnosis["reason"]


@pytest.mark.parametrize("pid", ["99999999999", "train.py"])
def test_invalid_pid(capsys, pid):
    assert pid in run_expecting_error(capsys, pid)


def test_non_python_process(capsys):
    with start_process("sh", "-c", "echo; exec cat") as job:
        message = run_expecting_error(capsys, job.pid)

    assert str(job.pid) in message
    assert "Python" in message


def test_duration_above_maximum(capsys):
    with start_process(sys.executable, IDLE_JOB) as job:
        assert "3600" in run_expecting_error(capsys, job.pid, "--seconds", 1e9)


def test_permission_denied():
    drop_capability = []
    if os.geteuid() == 0:
        drop_capability = ["setpriv", "--bounding-set=-sys_ptrace"]
        if not shutil.which("setpriv") or subprocess.call([*drop_capability, "true"]) != 0:
            pytest.skip("root cannot drop SYS_PTRACE on this host")
    with start_process(sys.executable, IDLE_JOB, "--not-dumpable") as job:
        result = subprocess.run([*drop_capability, *DLDOCTOR, "attach", str(job.pid)], capture_output=True, text=True)

    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert str(job.pid) in message
    assert "sudo" in message
