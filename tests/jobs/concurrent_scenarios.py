"""Run scenarios that mostly wait concurrently, each as a forked job with its own directory, output and exit code."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import run_scenario

TIMEOUT_S = 150


def run_scenarios(namespace):
    """Run each scenario in sys.argv, written as "FUNCTION ARG ...", in a subdirectory named by its index."""
    processes = []
    for index, scenario in enumerate(sys.argv[1:]):
        directory = Path(str(index)).absolute()
        directory.mkdir()
        pid = os.fork()
        if pid == 0:
            _enter_directory(directory)
            sys.argv[1:] = scenario.split()
            run_scenario(namespace)
            return
        processes.append((directory, psutil.Process(pid)))
    deadline = time.monotonic() + TIMEOUT_S
    for directory, process in processes:
        (directory / "exit_code").write_text(str(_wait_or_kill(process, deadline)))


def wait_until(condition):
    """Poll `condition`. The parent process enforces the timeout."""
    while not condition():
        time.sleep(0.02)


def _enter_directory(directory):
    os.chdir(directory)
    os.environ["DLDOCTOR_DIR"] = str(directory / "runs")
    for name in ("stdout", "stderr"):
        with open(name, "a") as file:
            os.dup2(file.fileno(), getattr(sys, name).fileno())


def _wait_or_kill(process, deadline):
    """Return the exit code of `process`. At `deadline`, kill it and its workers."""
    with suppress(psutil.TimeoutExpired):
        return int(process.wait(max(deadline - time.monotonic(), 0)))
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    return int(process.wait())
