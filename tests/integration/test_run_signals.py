"""Signals that are sent to `dldoctor run`, and other behavior that needs no torch in the job."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.helpers.processes import DLDOCTOR, JOBS_DIRECTORY, create_environment, find_warnings, run_command

JOB_EXIT_CODE = 85
TIMEOUT_S = 60


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_S
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def get_status(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def is_stopped(process):
    return get_status(process) == psutil.STATUS_STOPPED


@contextmanager
def start_launcher(directory, *args):
    """Yield the launcher, which leads a process group, and the job's process once its handlers are installed."""
    command = [*DLDOCTOR, "run", JOBS_DIRECTORY / "signal_job.py", *args]
    environment = create_environment(directory)
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0) as launcher:
        job = psutil.Process(int(launcher.stdout.readline()))
        try:
            wait_until(lambda: len(launcher.children()) == 3)  # The job, the guard and the sentinel.
            yield launcher, job
        finally:
            for process in (job, launcher):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.parametrize("args", [[], ["setpgrp"]], ids=["same-group", "own-group"])
def test_each_signal_delivered_once(tmp_path, args):
    with start_launcher(tmp_path, *args) as (launcher, _job):
        for name in ("SIGXCPU", "SIGINT", "SIGWINCH"):
            for send_signal in (os.kill, os.killpg):
                send_signal(launcher.pid, signal.Signals[name])
                assert launcher.stdout.readline().strip() == name
        launcher.send_signal(signal.SIGUSR2)

        assert launcher.stdout.read() == ""
        assert launcher.wait() == JOB_EXIT_CODE


def test_stop_and_continue(tmp_path):
    with start_launcher(tmp_path) as (launcher, job):
        for send_signal in (os.kill, os.killpg):
            for stop_signal in (signal.SIGTSTP, signal.SIGSTOP):
                send_signal(launcher.pid, stop_signal)
                wait_until(lambda: is_stopped(job) and is_stopped(launcher))
                send_signal(launcher.pid, signal.SIGCONT)
                assert launcher.stdout.readline() == "SIGCONT\n"
        launcher.send_signal(signal.SIGUSR2)

        assert launcher.stdout.read() == ""
        assert launcher.wait() == JOB_EXIT_CODE


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
def test_rank_does_not_outlive_killed_launcher(tmp_path, send_signal):
    with start_launcher(tmp_path, "spawn") as (launcher, rank):
        send_signal(launcher.pid, signal.SIGKILL)

        wait_until(lambda: get_status(rank) == psutil.STATUS_ZOMBIE)
        assert launcher.stdout.read() == ""


def test_set_warns_without_loader(tmp_path):
    result = run_command(tmp_path, *DLDOCTOR, "run", "--set", "num_workers=2", "--", "true")

    (warning,) = find_warnings(result)
    assert "--set" in warning
